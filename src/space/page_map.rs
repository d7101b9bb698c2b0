//! Finds a real pointer's entry with no lock, through a radix tree like a processor's page table.
//!
//! ```text
//!  root -> Node -> Node -> Node        a slot of the lowest level stands for one unit of addresses
//!            |       |       |
//!            +-------+-------+-> entries[record]     a slot that belongs to one chunk holds its record
//!  Entry { generation, buffer | len_bytes | offset, origin | base }
//! ```
//!
//! - R4: the tree is only a hint, and the entry that it leads to decides. So a reader may follow stale slots and
//!   reused nodes, and an unused slot can name any record. The slots above a live allocation do not change.
//!
//! The root spans no more addresses than it must, and only the holder of the heap lock changes the tree.

use std::ops::Range;

use super::entry::{Entry, LIVE, Words};
use super::mapping::{BufferId, Mapping, Origin, RecordId};
use crate::pages::{SharedZero, Zero};
use crate::stable_slab::{Mirror, StableSlab, UNUSED_ID_BIT};
use crate::sync::{AtomicU32, AtomicU64, Ordering};

const LEVEL_BITS: u32 = if cfg!(loom) { 3 } else { 8 };
const SLOTS: usize = 1 << LEVEL_BITS;

/// Marks a slot that holds a node's id, and not a record's.
const NODE: u32 = UNUSED_ID_BIT;

/// The most nodes that one range can need: one for each end on each level, and the roots above the old one.
const NODES_PER_RANGE: usize = 3 * u64::BITS.div_ceil(LEVEL_BITS) as usize;

/// The reading side.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct PageMap {
    /// A slot, below the logarithm of the bytes that each slot of its node stands for.
    root: AtomicU64,
    nodes: Mirror<Node>,
    pub entries: Mirror<Entry>,
}

struct Node([AtomicU32; SLOTS]);

impl Default for Node {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU32::default()))
    }
}

// SAFETY: a node is an array of atomic integers.
unsafe impl Zero for Node {}
// SAFETY: as above.
unsafe impl SharedZero for Node {
    /// Only a node with no nodes below it is given up, and stale records do no harm (R4).
    fn clear(&self) {}
}

impl PageMap {
    /// The record that `addr` belongs to, if it belongs to any (R4).
    #[inline]
    pub fn hint(&self, addr: u64) -> Option<RecordId> {
        // Acquire: pairs with the store in `set_root`; makes the node visible.
        let root = self.root.load(Ordering::Acquire);
        let (mut slot, mut shift) = (root as u32, (root >> 32) as u32);
        while slot & NODE != 0 {
            // Reused nodes could lead in a circle, but the shift runs out.
            let index = addr.checked_shr(shift)? as usize % SLOTS;
            // Acquire: pairs with the stores in `fill`; makes the node or the entry visible.
            slot = self.nodes.get(slot)?.0[index].load(Ordering::Acquire);
            shift = shift.wrapping_sub(LEVEL_BITS);
        }
        Some(slot)
    }

    /// The live allocation of a record.
    #[inline]
    pub fn get(&self, record: RecordId) -> Option<Mapping> {
        let Words { tag, len_bytes, offset, origin, rest } = self.entries.get(record)?.read()?;
        let (buffer, generation) = (BufferId(tag as u32), ((tag & !LIVE) >> 32) as u32);
        Some(Mapping { base: rest, len_bytes, offset, buffer, record, generation, origin })
    }

    /// The live allocation that the slot of `slot_addr` refers to, if it holds `addr`, or ends at it and has a gap.
    #[inline]
    pub fn lookup(&self, slot_addr: u64, addr: u64) -> Option<Mapping> {
        let found = self.get(self.hint(slot_addr)?);
        found.filter(|it| it.covers(addr, (it.origin == Origin::ADOPTED).into()))
    }

    /// Makes an allocation decodable. The entry must exist, and must not be live.
    #[inline]
    pub fn publish(&self, mapping: &Mapping) {
        let Mapping { base, len_bytes, offset, origin, buffer, record, generation } = *mapping;
        let tag = LIVE | u64::from(generation) << 32 | u64::from(buffer.0);
        let entry = self.entries.get(record).expect("the entry was reserved");
        entry.write(Words { tag, len_bytes, offset, origin, rest: base });
    }
}

/// The writing side of the tree.
pub(super) struct Tree {
    /// The logarithm of a unit's bytes.
    unit_shift: u32,
    /// `None` while the tree is empty.
    root: Option<Level>,
    /// How many of each node's slots are in use.
    used: StableSlab<u16>,
}

/// A node, with its first address and the logarithm of the bytes that each of its slots stands for.
#[derive(Clone, Copy)]
struct Level {
    node: u32,
    start: u64,
    shift: u32,
}

impl Level {
    /// The node of slots of `shift` that spans `addr`.
    fn around(node: u32, addr: u64, shift: u32) -> Self {
        Self { node, start: addr & u64::MAX.unbounded_shl(shift + LEVEL_BITS), shift }
    }

    fn spans(self, addr: u64) -> bool {
        Self::around(self.node, addr, self.shift).start == self.start
    }

    fn index(self, addr: u64) -> usize {
        (addr >> self.shift) as usize % SLOTS
    }

    fn slots(self, map: &PageMap) -> &[AtomicU32; SLOTS] {
        &map.nodes.get(self.node).expect("the node was reserved").0
    }
}

impl Tree {
    pub fn new(unit_bytes: u64) -> Self {
        Self { unit_shift: unit_bytes.ilog2(), root: None, used: StableSlab::default() }
    }

    /// The whole units in `addresses`, if there are any.
    fn units(&self, addresses: Range<u64>) -> Option<Range<u64>> {
        let unit = 1 << self.unit_shift;
        Some(addresses.start.checked_next_multiple_of(unit)?..addresses.end & !(unit - 1))
            .filter(|units| !units.is_empty())
    }

    /// Makes the whole units in `addresses` refer to `record`. The units must be unassigned. `None` if the host has no
    /// room.
    pub fn insert(&mut self, map: &PageMap, addresses: Range<u64>, record: RecordId) -> Option<()> {
        let Some(units) = self.units(addresses) else { return Some(()) };
        if self.used.room() < NODES_PER_RANGE {
            self.used.reserve_mirrored(NODES_PER_RANGE, &map.nodes)?;
        }
        let mut root = match self.root {
            Some(root) => root,
            None => Level::around(self.used.insert(0), units.start, self.unit_shift),
        };
        while !(root.spans(units.start) && root.spans(units.end - 1)) {
            let shift = root.shift + LEVEL_BITS;
            if self.used[root.node] == 0 {
                root = Level::around(root.node, root.start, shift);
                continue;
            }
            let above = Level::around(self.used.insert(1), root.start, shift);
            // Release: as in `fill`. A reader may hold this node from an earlier use.
            above.slots(map)[above.index(root.start)].store(NODE | root.node, Ordering::Release);
            root = above;
        }
        self.fill(map, root, units, Some(record));
        self.set_root(map, Some(root));
        Some(())
    }

    /// Undoes an [`Self::insert`] of the same addresses.
    pub fn remove(&mut self, map: &PageMap, addresses: Range<u64>) {
        if let Some((units, root)) = self.units(addresses).zip(self.root) {
            self.fill(map, root, units, None);
            if self.used[root.node] == 0 {
                self.used.remove(root.node);
                self.set_root(map, None);
            }
        }
    }

    fn set_root(&mut self, map: &PageMap, root: Option<Level>) {
        let word = |root: Option<Level>| {
            root.map_or(0, |root| u64::from(root.shift) << 32 | u64::from(NODE | root.node))
        };
        // Every reader loads this line, so it is written only for a change.
        if word(root) != word(std::mem::replace(&mut self.root, root)) {
            // Release: pairs with the first load in `hint`.
            map.root.store(word(root), Ordering::Release);
        }
    }

    /// Sets or gives up the slots for `units`, which `level` spans. A slot that is given up keeps its stale record (R4).
    fn fill(&mut self, map: &PageMap, level: Level, units: Range<u64>, record: Option<RecordId>) {
        let (slots, mask) = (level.slots(map), (1 << level.shift) - 1);
        let whole = units.start.saturating_add(mask) & !mask..units.end & !mask;
        let count = (whole.end.saturating_sub(whole.start) >> level.shift) as usize;
        if let Some(record) = record {
            for slot in &slots[level.index(whole.start)..][..count] {
                // Release: pairs with the load of a slot in `hint`.
                slot.store(record, Ordering::Release);
            }
        }
        let used = &mut self.used[level.node];
        *used = if record.is_some() { *used + count as u16 } else { *used - count as u16 };

        let head = units.start..whole.start.min(units.end);
        for part in [whole.end.max(head.end)..units.end, head] {
            if part.is_empty() {
                continue;
            }
            // Relaxed: this is the writer.
            let slot = &slots[level.index(part.start)];
            let found = slot.load(Ordering::Relaxed);
            let node = if found & NODE == 0 { self.used.insert(0) } else { found & !NODE };
            self.fill(map, Level::around(node, part.start, level.shift - LEVEL_BITS), part, record);
            if found & NODE == 0 {
                slot.store(NODE | node, Ordering::Release);
                self.used[level.node] += 1;
            } else if self.used[node] == 0 {
                slot.store(0, Ordering::Release);
                self.used.remove(node);
                self.used[level.node] -= 1;
            }
        }
    }

    pub fn shrink(&mut self, map: &PageMap) {
        self.used.shrink(&map.nodes);
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn every_unit_names_its_record_at_any_scale_and_nothing_is_left_behind() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (alignment, map) = (1 << random.u32(..=16), PageMap::default());
        let (mut tree, mut live) = (Tree::new(alignment), Vec::<(Range<u64>, u32)>::new());
        let origin = random.u64(..) >> random.u32(..32);
        for record in 1..100 {
            let mut size = || (random.u64(..) >> random.u32(8..64)).next_multiple_of(alignment);
            let start = (origin & !(alignment - 1)).wrapping_add(size());
            let Some(end) = start.checked_add(size().max(alignment)) else { continue };
            live.retain(|(other, _)| {
                let is_apart = other.end <= start || end <= other.start;
                is_apart || {
                    tree.remove(&map, other.clone());
                    false
                }
            });
            tree.insert(&map, start..end, record).unwrap();
            live.push((start..end, record));
            for (range, record) in &live {
                for addr in [range.start, random.u64(range.clone()), range.end - 1] {
                    assert_eq!(map.hint(addr), Some(*record), "seed {seed}");
                }
            }
        }
        live.into_iter().for_each(|(range, _)| tree.remove(&map, range));
        assert!(tree.root.is_none() && tree.used.ids().all(|node| tree.used[node] == 0));
    }
}
