//! Allocates and frees.

mod adoption;
mod allocator;
mod caching;
mod free;
mod growth;
mod idle;
mod release;
mod reuse;
mod search;
mod shortage;

pub(crate) use allocator::{DEVICE_ARENA, Pager, arena_of};
pub(crate) use caching::Exit;
pub(crate) use growth::{Growth, Which};
pub(crate) use idle::Taken;
pub(crate) use search::{RESERVE_HINT, WaitPolicy};
pub(crate) use shortage::out_of_memory;
