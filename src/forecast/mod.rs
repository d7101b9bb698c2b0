//! Predicts when each allocation will be used next, so that the one needed last can be spilled, and the one needed next
//! can be fetched. The forecast knows no device.
//!
//! Time is counted in ticks, and passes with each use. A large allocation's takes more, as its kernel is likely to.
//! `history.rs` predicts the wait after one use, `order.rs` sorts the allocations by that, and
//! `move_schedule.rs` says when their moves must start.

mod history;
mod move_schedule;
mod order;

pub(crate) use move_schedule::{Arrival, MoveSchedule};
pub(crate) use order::{Forecast, Idle, Stage, UsageId};
