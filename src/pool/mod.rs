//! Places allocations in blocks, within a byte budget. The pool knows no driver: others create the blocks that the pool
//! plans, and release the blocks and pages that it gives up.

mod bins;
mod blocks;
mod chunks;
mod fit;
mod holes;
mod idle;
mod layout;
mod limits;
mod pages;
mod release;
mod walk;

pub(crate) use blocks::{Pool, Taken};
pub(crate) use chunks::{Arena, ChunkId};
pub(crate) use fit::Search;
pub(crate) use limits::{BlockSize, Limits, SMALL_BYTES};
pub(crate) use release::IdlePages;
pub(crate) use walk::ChunkInfo;
