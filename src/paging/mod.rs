//! Moves memory within a device, and between it and the host: to make space, and to keep the operands of calls resident.
//! `heap/placement.rs` has the rules.
//!
//! | File | Job |
//! |---|---|
//! | `allocation.rs` | allocates, and moves memory if nothing else makes space |
//! | `operands.rs`, `residence.rs` | find which operands of a call are absent, and bring them back |
//! | `prefetch.rs` | starts moves ahead of need |
//! | `mover.rs`, `holding.rs` | the right to move memory, and the allocations that are being moved |
//! | `pressure.rs` | decides between compacting and spilling |
//! | `victims.rs`, `quota.rs` | choose the allocations to spill |
//! | `compaction.rs`, `evacuation.rs` | choose the blocks to empty, and empty them |
//! | `relocation.rs` | copies bytes to new places and waits, for compaction, merging and recovery |
//! | `transfers.rs`, `host_room.rs` | queue copies to and from the host, within its budget |
//! | `on_host.rs` | reads and writes spilled bytes where they are |

mod allocation;
mod compaction;
mod evacuation;
mod holding;
mod host_room;
mod mover;
mod on_host;
mod operands;
mod pager;
mod prefetch;
mod pressure;
mod quota;
mod relocation;
mod residence;
mod transfers;
mod victims;

pub(crate) use holding::Held;
pub(crate) use mover::{Mover, Step};
pub(crate) use on_host::HostAccess;
pub(crate) use operands::{OperandUse, Operands};
pub(crate) use pager::Pager;
pub(crate) use pressure::Need;
pub(crate) use relocation::{Purpose, Relocation, Source};
pub(crate) use residence::{Call, Readiness};
pub(crate) use victims::Wanted;
