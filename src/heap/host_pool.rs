//! The host memory that spilled bytes are kept in. Locking pages costs more than copying them, and so does the first touch
//! of ordinary ones, so the memory comes in slabs that are used again and again. Movers add and release the slabs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use parking_lot::Mutex;

use crate::backend::{HostMemory, RawHandle};

/// A run starts at a multiple of this, which copy engines and `memcpy` are fastest with.
const ALIGNMENT: u64 = if cfg!(loom) { 1 } else { 64 };

pub(crate) type SlabId = usize;

pub(crate) struct Slab {
    pub memory: Box<dyn HostMemory>,
    pub len_bytes: u64,
    pub is_locked: bool,
}

/// Some bytes of a slab that have been taken.
#[derive(Clone)]
pub(super) struct Run {
    pub slab: SlabId,
    pub bytes: Range<u64>,
    /// The slab's first address.
    pub origin: RawHandle,
    pub is_locked: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct HostUsage {
    /// The size of all slabs, and of those that are page-locked.
    pub held_bytes: u64,
    pub locked_bytes: u64,
    pub used_bytes: u64,
    pub peak_used_bytes: u64,
}

/// Nothing is locked or called under its lock, so each method is one step, and loom need not see it.
#[derive(Default)]
pub(crate) struct HostPool(Mutex<Slabs>);

#[derive(Default)]
struct Slabs {
    /// Each with its used bytes.
    all: slab::Slab<(Slab, u64)>,
    /// The end of each gap by its start, and the gaps by the bytes that they can supply.
    gaps: BTreeMap<(SlabId, u64), u64>,
    by_size: BTreeSet<(u64, SlabId, u64)>,
    usage: HostUsage,
}

fn usable_bytes(gap: &Range<u64>) -> u64 {
    gap.end.saturating_sub(gap.start.next_multiple_of(ALIGNMENT))
}

impl Slabs {
    fn add_gap(&mut self, slab: SlabId, gap: Range<u64>) {
        if !gap.is_empty() {
            self.by_size.insert((usable_bytes(&gap), slab, gap.start));
            self.gaps.insert((slab, gap.start), gap.end);
        }
    }

    /// Returns the gap's end.
    fn remove_gap(&mut self, slab: SlabId, start: u64) -> Option<u64> {
        let end = self.gaps.remove(&(slab, start))?;
        self.by_size.remove(&(usable_bytes(&(start..end)), slab, start));
        Some(end)
    }

    fn take_from(&mut self, slab: SlabId, gap_start: u64, len_bytes: u64) -> Run {
        let gap_end = self.remove_gap(slab, gap_start).expect("the gap is listed");
        let start = gap_start.next_multiple_of(ALIGNMENT);
        self.add_gap(slab, gap_start..start);
        self.add_gap(slab, start + len_bytes..gap_end);
        self.usage.used_bytes += len_bytes;
        self.usage.peak_used_bytes = self.usage.peak_used_bytes.max(self.usage.used_bytes);
        let (Slab { memory, is_locked, .. }, used_bytes) = &mut self.all[slab];
        *used_bytes += len_bytes;
        let origin = RawHandle::from_ptr(memory.as_mut_ptr());
        Run { slab, bytes: start..start + len_bytes, origin, is_locked: *is_locked }
    }
}

impl HostPool {
    pub fn usage(&self) -> HostUsage {
        self.0.lock().usage
    }

    /// Takes at least one byte from the smallest gap that has enough.
    pub(super) fn take(&self, len_bytes: u64) -> Option<Run> {
        let mut slabs = self.0.lock();
        let &(_, slab, start) = slabs.by_size.range((len_bytes, 0, 0)..).next()?;
        Some(slabs.take_from(slab, start, len_bytes))
    }

    /// Adds a slab, and takes its first bytes.
    pub(super) fn add(&self, slab: Slab, len_bytes: u64) -> Run {
        let (mut slabs, all) = (self.0.lock(), 0..slab.len_bytes);
        slabs.usage.held_bytes += slab.len_bytes;
        slabs.usage.locked_bytes += if slab.is_locked { slab.len_bytes } else { 0 };
        let id = slabs.all.insert((slab, 0));
        slabs.add_gap(id, all);
        slabs.take_from(id, 0, len_bytes)
    }

    pub(super) fn give_back(&self, &Run { slab, bytes: Range { start, end }, .. }: &Run) {
        let mut slabs = self.0.lock();
        slabs.usage.used_bytes -= end - start;
        slabs.all[slab].1 -= end - start;
        let before = slabs.gaps.range((slab, 0)..(slab, start)).next_back();
        let start = before.filter(|it| *it.1 == start).map_or(start, |it| it.0.1);
        slabs.remove_gap(slab, start);
        let end = slabs.remove_gap(slab, end).unwrap_or(end);
        slabs.add_gap(slab, start..end);
    }

    /// Takes out unused slabs, the smallest first, until at most `most_bytes` are held. Dropping them may call the driver, so
    /// the caller holds no lock that other calls need.
    pub fn shed(&self, most_bytes: u64) -> Vec<Slab> {
        let slabs = &mut *self.0.lock();
        if slabs.usage.held_bytes <= most_bytes {
            return Vec::new();
        }
        let unused = slabs.all.iter().filter(|(_, it)| it.1 == 0);
        let mut unused = Vec::from_iter(unused.map(|(id, it)| (it.0.len_bytes, id)));
        unused.sort_unstable();
        let remove = |(len_bytes, id)| {
            (slabs.usage.held_bytes > most_bytes).then(|| {
                slabs.remove_gap(id, 0);
                let (slab, _) = slabs.all.remove(id);
                slabs.usage.held_bytes -= len_bytes;
                slabs.usage.locked_bytes -= if slab.is_locked { len_bytes } else { 0 };
                slab
            })
        };
        unused.into_iter().map_while(remove).collect()
    }

    /// The slabs that are partly used, each with its size and its unused bytes. The emptiest comes first.
    pub fn sparse_slabs(&self) -> Vec<(SlabId, u64, u64)> {
        let slabs = self.0.lock();
        let sparse = slabs.all.iter().filter(|(_, it)| (1..it.0.len_bytes).contains(&it.1));
        let mut sparse =
            Vec::from_iter(sparse.map(|(id, it)| (id, it.0.len_bytes, it.0.len_bytes - it.1)));
        sparse.sort_by_key(|it| std::cmp::Reverse(it.2));
        sparse
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn runs_never_overlap_and_their_slabs_come_back_whole() {
    let (pool, mut random) = (HostPool::default(), fastrand::Rng::with_seed(1));
    let mut runs = Vec::<Run>::new();
    for _ in 0..2000 {
        if runs.len() > random.usize(..60) {
            pool.give_back(&runs.swap_remove(random.usize(..runs.len())));
            continue;
        }
        let len_bytes = random.u64(1..3000);
        let run = pool.take(len_bytes).unwrap_or_else(|| {
            let memory = Box::new(crate::backend::host_block::HostBlock::new(5000, 1).unwrap());
            pool.add(Slab { memory, len_bytes: 5000, is_locked: false }, len_bytes)
        });
        assert!(run.bytes.end <= 5000 && run.bytes.start.is_multiple_of(ALIGNMENT));
        assert!(
            !runs.iter().any(|it| it.slab == run.slab && super::overlaps(&it.bytes, &run.bytes))
        );
        runs.push(run);
    }
    assert!(pool.usage().held_bytes <= 2 * pool.usage().peak_used_bytes);
    runs.iter().for_each(|run| pool.give_back(run));
    assert!(pool.sparse_slabs().is_empty() && !pool.shed(0).is_empty());
    assert_eq!((pool.usage().held_bytes, pool.0.lock().by_size.len()), (0, 0));
}
