//! Finds the loop that a program repeats exactly, plans where each of its tensors lies and when it moves, and follows that
//! plan. Nothing here knows a device. A plan is only advice: each call still checks that its operands are resident.
//!
//! | File | Job |
//! |---|---|
//! | `log.rs` | keeps the recent calls, and finds their period |
//! | `follower.rs` | knows where in its round the program is |
//! | `planner.rs`, `job.rs` | decide when to measure and to plan, and plan on a thread of their own |
//! | `rates.rs` | estimates the link from timed moves |
//! | `round.rs` | the planner's input; it and all the files below are pure |
//! | `search.rs` | tries several plans, and keeps the best |
//! | `evictions.rs`, `stays.rs`, `packing.rs` | choose when tensors leave, and where they lie in between |
//! | `simulation.rs` | times a plan, and finds the call before which each move is queued |

mod evictions;
mod follower;
mod job;
mod log;
mod packing;
mod planner;
mod rates;
mod round;
mod search;
mod simulation;
mod stays;

pub(crate) use job::Activity;
pub(crate) use log::Touch;
pub(crate) use planner::{Chore, Planner, Sample, Space};
pub(crate) use round::Effect;
pub(crate) use search::{Action, Spot};
