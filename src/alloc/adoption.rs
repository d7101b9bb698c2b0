//! Gives addresses to memory that the caller owns.

use super::allocator::{Allocator, DEVICE_ARENA};
use super::growth::block_start;
use super::release::Which;
use super::request::PoolRequest;
use crate::addr::VAddr;
use crate::backend::Adopted;
use crate::error::{Error, Result};
use crate::heap::{Holder, State, len_of};
use crate::space::Origin;

impl Allocator {
    pub fn adopt(&self, memory: Adopted) -> Result<VAddr> {
        let heap = &*self.heap;
        let start = block_start(&*memory.buffer, &heap.limits);
        let len_bytes = len_of(&memory.range);
        let mut growth = self.growth();
        // Memory that was adopted and freed may be coming back.
        growth.release_empty_blocks(Which::Spent);
        growth.reserve_tables()?;
        // Two addresses for one byte would not be ordered against each other.
        let is_new = !heap.lock().space.has_buffer_in(&memory.range);
        let block = if is_new { self.scheduler.session().add_adopted_block(memory) } else { None };
        let block = block.ok_or_else(|| Error::invalid("some of it already has an address"))?;

        let request = PoolRequest::plain(len_bytes, DEVICE_ARENA, &heap.limits);
        let request = PoolRequest { holder: Holder::Raw, origin: Origin::ADOPTED, ..request };
        let mut state = heap.lock();
        let chunk = state.pool.add_adopted_block(block, start..start + len_bytes);
        let grant = state.grant_taken(heap, chunk, &request, &State::grant)?;
        state.space.add_buffer(start..start + len_bytes, block, Some(grant.record));
        Ok(grant.base)
    }
}
