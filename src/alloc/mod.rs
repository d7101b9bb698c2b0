//! Finds space for allocations without moving any: in the streams' caches, in the pool's free space, and in new blocks. It
//! also gives idle memory back to the driver.

mod adoption;
mod allocator;
mod caching;
mod free;
mod growth;
mod proportion;
mod release;
mod request;
mod reuse;
mod search;
mod shortage;
mod slack;

pub(crate) use allocator::{Allocator, DEVICE_ARENA, arena_of};
pub(crate) use caching::Exit;
pub(crate) use growth::Growth;
pub(crate) use release::Which;
pub(crate) use request::{Granter, PoolRequest};
pub(crate) use search::{Effort, Grown, Miss};
pub(crate) use shortage::{RESERVE_HINT, out_of_memory};
