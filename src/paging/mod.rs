//! Finds device memory for allocations, and keeps the operands of calls resident.
//!
//! | File | Job |
//! |---|---|
//! | `allocate.rs`, `reuse.rs` | find free space, and prefer space that no other stream works on |
//! | `growth.rs` | creates blocks |
//! | `committing.rs`, `merging.rs` | give reserved ranges new storage, and put what a call names in one segment |
//! | `sparse.rs` | commits and releases the pages of ranges of real pointers |
//! | `release.rs` | gives idle blocks and pages back |
//! | `residence.rs` | brings operands back, and starts moves ahead of need |
//! | `pressure.rs` | decides between compacting and evicting when growth fails |
//! | `eviction.rs`, `compaction.rs` | choose what moves; they are pure, and need no device |
//! | `mover.rs` | the right to move memory, and how its holder waits |
//! | `transit.rs`, `lanes.rs` | queue moves to and from the host |
//! | `evacuation.rs` | carries out a compaction |

mod allocate;
mod committing;
mod compaction;
mod evacuation;
mod eviction;
mod growth;
mod lanes;
mod merging;
mod mover;
mod pager;
mod pressure;
mod release;
mod residence;
mod reuse;
mod securing;
mod shortage;
mod sparse;
mod transit;

pub(crate) use allocate::{RESERVE_HINT, WaitPolicy};
pub(crate) use pager::{DEVICE_ARENA, Pager, arena_of};
