//! Places allocations in large blocks, within a byte budget. It knows no driver: others create the blocks
//! that the pool plans, and release those that it gives up.

mod bins;
mod blocks;
mod chunks;
mod walk;

pub(crate) use blocks::{BlockSize, Limits, Plan, Pool, Search};
pub(crate) use chunks::{Arena, ChunkId};
pub(crate) use walk::Piece;
