//! Moves memory within a device, and between it and the host: to make space, and to keep the operands of calls resident.
//! `heap/placement.rs` has the rules.
//!
//! | File | Job |
//! |---|---|
//! | `allocation.rs` | allocates, and moves memory if nothing else makes space |
//! | `operands.rs`, `residence.rs` | find which operands of a call are absent, and bring them back |
//! | `planned.rs` | carries out the plan of a loop that repeats exactly |
//! | `prefetch.rs` | starts moves ahead of need where there is no plan |
//! | `mover.rs`, `holding.rs` | the right to move memory, and the allocations that are being moved |
//! | `pressure.rs` | decides between compacting and spilling |
//! | `victims.rs`, `quota.rs` | choose the allocations to spill |
//! | `tails.rs` | spills only the end of a large victim |
//! | `compaction.rs`, `evacuation.rs` | choose the blocks to empty, and empty them |
//! | `relocation.rs` | copies bytes to new places and waits, for compaction, merging and recovery |
//! | `transfers.rs`, `host_room.rs` | queue copies to and from the host, within its budget |
//! | `host_memory.rs` | gets and releases the host's memory |
//! | `demotion.rs` | chooses between the host's memory and the folder |
//! | `file_transfers.rs` | reads and writes files, and carries bytes between them and the device |
//! | `budget.rs` | gives memory back to the driver on demand |
//! | `proportion.rs` | keeps the reserved bytes near the live ones where there is no budget |
//! | `on_host.rs` | reads, writes and fills spilled bytes where they are |

mod allocation;
mod budget;
mod compaction;
mod demotion;
mod evacuation;
mod file_transfers;
mod holding;
mod host_memory;
mod host_room;
mod mover;
mod on_host;
mod operands;
mod pager;
mod planned;
mod prefetch;
mod pressure;
mod proportion;
mod quota;
mod relocation;
mod residence;
mod tails;
mod transfers;
mod victims;

pub(crate) use holding::Held;
pub(crate) use mover::{Mover, Step};
pub(crate) use on_host::HostAccess;
pub(crate) use operands::{OperandUse, Operands};
pub(crate) use pager::Pager;
pub(crate) use pressure::Need;
pub(crate) use proportion::Occasion;
pub(crate) use relocation::{Purpose, Relocation, Source};
pub(crate) use residence::{Call, Readiness};
pub(crate) use victims::Wanted;
