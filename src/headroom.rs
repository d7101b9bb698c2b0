//! Turns a host that is short of memory into an error, where Rust would abort.
//!
//! Large tables grow through the functions here. Small allocations, such as a tree's nodes or an error's text, cannot
//! report failure. So any code that takes much of the host's memory holds a [`Headroom`] meanwhile, which leaves that
//! much for them afterwards.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use slab::Slab;

use crate::error::{Error, ErrorKind, Result};

/// How many entries a table may gain between two checks of the headroom.
pub(crate) const ENTRIES_PER_CHECK: usize = 256;

/// Enough for that many entries, and to plan the compaction of a block of small allocations. The memory is held in
/// several small allocations, which a fragmented heap can still supply.
const MEBIBYTES: usize = 4;

/// Untouched host memory that is set aside until this is dropped.
pub(crate) struct Headroom([Vec<u8>; MEBIBYTES]);

fn set_aside(len_bytes: usize) -> Result<Vec<u8>> {
    let mut memory = Vec::new();
    memory.try_reserve_exact(len_bytes).map_err(|_| no_memory_for_tables())?;
    // The compiler removes an allocation that it knows to be unused.
    Ok(std::hint::black_box(memory))
}

/// Checks that the host has `len_bytes` for lists that the caller is about to make.
pub(crate) fn check_room(len_bytes: usize) -> Result<()> {
    set_aside(len_bytes).map(drop)
}

impl Headroom {
    pub fn hold() -> Result<Self> {
        let mut headroom = Self(Default::default());
        for part in &mut headroom.0 {
            *part = set_aside(1 << 20)?;
        }
        Ok(headroom)
    }

    pub fn reserve<T>(&self, table: &mut Vec<T>, more: usize) -> Result<()> {
        table.try_reserve(more).map_err(|_| no_memory_for_tables())
    }

    /// Makes sure that the queue can hold `len` items in all.
    pub fn reserve_queue<T>(&self, queue: &mut VecDeque<T>, len: usize) -> Result<()> {
        queue.try_reserve(len - queue.len()).map_err(|_| no_memory_for_tables())
    }

    /// Makes sure that the table can be extended to hold `index`.
    pub fn reserve_index<T>(&self, table: &mut Vec<T>, index: usize) -> Result<()> {
        self.reserve(table, (index + 1).saturating_sub(table.len()))
    }

    pub fn reserve_map<K: Eq + Hash, V>(
        &self,
        table: &mut HashMap<K, V>,
        more: usize,
    ) -> Result<()> {
        table.try_reserve(more).map_err(|_| no_memory_for_tables())
    }

    /// A slab has no growth that can fail, so the memory is tried first.
    pub fn reserve_slab<T>(&self, table: &mut Slab<T>, more: usize) -> Result<()> {
        if table.capacity() - table.len() < more {
            let capacity = (2 * table.capacity()).max(table.len() + more);
            check_room(capacity.saturating_mul(size_of::<(usize, T)>()))?;
            table.reserve_exact(capacity - table.len());
        }
        Ok(())
    }
}

#[cold]
pub(crate) fn no_memory_for_tables() -> Error {
    Error::new(ErrorKind::OutOfMemory, "the host has no memory left for the library's tables")
}
