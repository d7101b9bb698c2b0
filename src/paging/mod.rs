//! Finds device memory for allocations, and keeps the operands of calls resident.
//!
//! | File | Job |
//! |---|---|
//! | `allocate.rs`, `reuse.rs` | find free space, and prefer space that no other stream works on |
//! | `growth.rs` | creates blocks |
//! | `release.rs` | gives idle blocks and pages back |
//! | `pressure.rs` | decides between compacting and evicting when growth fails |
//! | `eviction.rs`, `compaction.rs` | choose what moves; they are pure, and need no device |
//! | `mover.rs` | copies the bytes |

mod allocate;
mod compaction;
mod eviction;
mod growth;
mod mover;
mod pager;
mod pressure;
mod release;
mod reuse;
mod shortage;

pub(crate) use allocate::WaitPolicy;
pub(crate) use pager::{DEVICE_ARENA, Pager, arena_of};
