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
//! | `pressure.rs` | decides between compacting and spilling when growth fails |
//! | `eviction.rs`, `compaction.rs` | choose what moves; they are pure, and need no device |
//! | `mover.rs` | the right to move memory, and how its holder waits |
//! | `transit.rs`, `copy_queues.rs` | queue moves to and from the host |
//! | `evacuation.rs` | carries out a compaction |

mod compaction;
mod evacuation;
mod holding;
mod host_room;
mod mover;
mod on_host;
mod operands;
mod pressure;
mod quota;
mod residence;
mod transfers;
mod victims;

pub(crate) use evacuation::Command;
pub(crate) use holding::Held;
pub(crate) use host_room::{Direction, Transfer};
pub(crate) use mover::{Mover, Patience};
pub(crate) use on_host::HostAccess;
pub(crate) use operands::{OperandUse, Operands};
pub(crate) use pressure::Need;
pub(crate) use residence::only_read;
pub(crate) use victims::Wanted;
