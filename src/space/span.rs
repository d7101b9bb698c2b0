//! Chooses the slots of one size class, and the size of its table page.
//!
//! A cursor walks round the span and takes the next slot whose table entry is vacant. Addresses so keep advancing while
//! entries are reused, and the table follows the peak live count. Slots are identified here by their number in the
//! cursor's order, which [`Class::scatter`] turns into their place.
//!
//! A freed slot is not taken again before the cursor has passed half of the span. At most half of the entries are live
//! or in a batch, and at most an eighth of the slots rest, so that takes at least `slots / 8` allocations: 2^24 in the
//! smallest class.
//!
//! A page that is half full is copied to a larger one, a few entries with each allocation. Until that is done every
//! change goes to both, and no batch is handed out.
//!
//! A slot of a batch that is never issued would shorten that distance. So batches survive the page's growth, and a page
//! shrinks only if they are few beside the allocations that made it grow.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rangemap::RangeSet;

use super::batch::{AddressBatch, STRIPE};
use super::layout::Class;
use super::mapping::CacheId;
use super::occupancy::Occupancy;
use super::slot_table::SlotTable;

/// These are small under loom, so that a model reaches reuse, growth and shrinking in a few steps.
const FIRST_CAPACITY: u64 = if cfg!(loom) { 2 } else { 256 };
const COPIED_AT_ONCE: u64 = if cfg!(loom) { 2 } else { 128 };
const SHRINKS_FROM: u64 = if cfg!(loom) { 8 } else { 1 << 14 };

/// Pages of the smallest class with fewer entries are kept sparse enough for caches to avoid the lines of live entries.
const SPARSE_BELOW: u64 = 1 << 17;

/// How many stripes may wait for the cache that used them last, before others take its stripes over.
const MOST_SET_ASIDE: usize = 8;

/// The part of a span that outlives its device, so that reopening does not repeat addresses.
#[derive(Default)]
pub(super) struct Cursor {
    /// Slots passed so far. The slot number is this modulo the span's slots.
    pub passed: u64,
    /// The values of `passed` to skip: slots that were freed less than half a lap ahead.
    resting: BTreeSet<u64>,
}

impl Cursor {
    /// Moves on to `end`, and reports the resting positions on the way.
    #[inline]
    fn advance(&mut self, end: u64, mut rests: impl FnMut(u64)) {
        while !self.resting.is_empty() && self.resting.first() < Some(&end) {
            self.resting.pop_first().into_iter().for_each(&mut rests);
        }
        self.passed = end;
    }
}

pub(super) struct Span {
    pub class: Class,
    pub cursor: Cursor,
    /// The slots that are live or in a batch, or whose freeing a cache has yet to report.
    taken: u64,
    occupancy: Occupancy,
    /// The page that is being filled, and how many of the current entries have been copied there.
    larger: Option<(Occupancy, u64)>,
    /// The occupancies of earlier pages. Unmapping a large one would be a pause, so they wait for a trim.
    outgrown: Vec<Occupancy>,
    /// The batches that no cache holds at present.
    set_aside: BTreeMap<CacheId, VecDeque<AddressBatch>>,
    /// The positions of the first lap that were put in a batch and never issued.
    revoked: RangeSet<u64>,
    /// Where the cursor was when the page last shrank.
    shrunk_at: u64,
}

impl Span {
    pub fn new(class: Class, cursor: Cursor) -> Self {
        Self {
            class,
            cursor,
            taken: 0,
            occupancy: Occupancy::default(),
            larger: None,
            outgrown: Vec::new(),
            set_aside: BTreeMap::new(),
            revoked: RangeSet::new(),
            shrunk_at: 0,
        }
    }

    /// Whether taking `slots` more would fill over half of the page, or a quarter of one that costs little.
    #[inline]
    pub fn is_crowded(&self, slots: u64) -> bool {
        let is_small = !cfg!(loom) && self.class.0 == 0 && self.occupancy.capacity < SPARSE_BELOW;
        (self.taken + slots) * if is_small { 4 } else { 2 } > self.occupancy.capacity
    }

    #[inline]
    pub fn is_growing(&self) -> bool {
        self.larger.is_some()
    }

    pub fn is_full(&self) -> bool {
        self.taken >= self.class.max_live()
    }

    /// Takes a slot, and returns how many the cursor passed before it. `None` at [`Class::max_live`] or if the
    /// table cannot grow. If the span [is crowded](Self::is_crowded), no cache may be open.
    #[inline]
    pub fn take(&mut self, table: &SlotTable) -> Option<u64> {
        if self.is_crowded(1) || self.is_growing() {
            self.grow(table);
            if self.is_crowded(1) && !self.is_growing() {
                return None;
            }
        }
        loop {
            let (position, mut rests) = (self.occupancy.next_vacant(self.cursor.passed), false);
            self.cursor.advance(position + 1, |resting| rests |= resting == position);
            if !rests {
                self.occupancy.take(position);
                if let Some((larger, _)) = &mut self.larger {
                    larger.take(position);
                }
                self.taken += 1;
                return Some(position);
            }
        }
    }

    #[inline]
    fn vacate(&mut self, slot: u64) {
        self.occupancy.vacate(slot);
        if let Some((larger, _)) = &mut self.larger {
            larger.vacate(slot);
        }
        self.taken -= 1;
    }

    #[inline]
    pub fn release(&mut self, slot: u64) {
        self.vacate(slot);
        if let Some(position) = self.rest_of(slot) {
            self.cursor.resting.insert(position);
        }
    }

    /// Ends the span's use. No cache may be open.
    pub fn release_all(&mut self, table: &SlotTable) {
        let mut resting = std::mem::take(&mut self.cursor.resting);
        resting
            .extend(self.bases(table).filter_map(|base| self.rest_of(self.class.number_of(base))));
        self.cursor.resting = resting;
    }

    /// The position at which the cursor must skip a slot that is freed now, if it comes there too soon.
    #[inline]
    fn rest_of(&self, slot: u64) -> Option<u64> {
        let ahead = self.class.slots() - 1 - self.age(slot);
        (ahead < self.class.slots() / 2).then_some(self.cursor.passed + ahead)
    }

    /// How many slots the cursor has passed since it last passed `slot`.
    #[inline]
    fn age(&self, slot: u64) -> u64 {
        self.cursor.passed.wrapping_sub(slot + 1) & (self.class.slots() - 1)
    }

    /// Whether the cursor skipped `slot`, given the live slot that has its entry. Before the page last shrank, the
    /// two may have had an entry each.
    pub fn was_skipped(&self, slot: u64, occupant: u64) -> bool {
        self.age(slot) < self.age(occupant).min(self.cursor.passed - self.shrunk_at)
    }

    /// The bases of the live allocations. No cache may be open.
    pub fn bases(&self, table: &SlotTable) -> impl Iterator<Item = u64> {
        let occupants = self.occupancy.entries().map(|entry| self.class.probe(entry));
        occupants.filter_map(|addr| table.occupant(addr).filter(|it| it.1)).map(|it| it.0.base)
    }

    /// Slots for a cache. The cache gets the stripes that it had before where it can, so that two threads seldom write
    /// one line of the table. `None` if the page must grow first.
    pub fn batch(&mut self, cache: CacheId) -> Option<AddressBatch> {
        if let Some(batch) = self.set_aside.entry(cache).or_default().pop_front() {
            return Some(batch);
        }
        while !self.is_crowded(STRIPE) && !self.is_growing() {
            let mut batch =
                AddressBatch::starting_at(self.occupancy.next_vacant(self.cursor.passed));
            self.cursor.advance(batch.first + STRIPE, |resting| batch.remove(resting));
            // Half of the entries must stay in use, or addresses would recur too soon.
            let is_sparse = !cfg!(loom) && self.taken * 4 <= self.occupancy.capacity;
            self.occupancy.take_batch(&mut batch, is_sparse);
            self.taken += batch.len();
            let last_cache = self.occupancy.last_cache(batch.first);
            match self.set_aside.get_mut(last_cache) {
                _ if batch.len() == 0 => {}
                Some(waiting) if *last_cache != cache && waiting.len() < MOST_SET_ASIDE => {
                    waiting.push_back(batch)
                }
                _ => {
                    *last_cache = cache;
                    return Some(batch);
                }
            }
        }
        None
    }

    /// Keeps the rest of a batch for when its cache opens again.
    pub fn set_aside(&mut self, cache: CacheId, batch: AddressBatch) {
        if batch.len() > 0 {
            self.set_aside.entry(cache).or_default().push_front(batch);
        }
    }

    /// Whether the cursor has passed `slot` once, for a batch that has not issued it. No cache may be open.
    pub fn is_unissued(&self, slot: u64) -> bool {
        let is_first_lap = self.cursor.passed <= self.class.slots() + slot;
        (is_first_lap && self.revoked.contains(&slot))
            || self.set_aside.values().flatten().any(|batch| batch.has(slot))
    }

    /// No cache may be open.
    fn revoke_batches(&mut self) {
        for mut batch in std::mem::take(&mut self.set_aside).into_values().flatten() {
            while let Some(position) = batch.take() {
                self.vacate(position);
                if position < self.class.slots() {
                    self.revoked.insert(position..position + 1);
                }
            }
        }
    }

    /// Takes one step towards a page of twice the size, if there can be one. No cache may be open.
    #[cold]
    pub fn grow(&mut self, table: &SlotTable) -> Option<()> {
        let (class, old_capacity) = (self.class, self.occupancy.capacity);
        let capacity = (old_capacity * 2).max(FIRST_CAPACITY).min(class.max_capacity());
        let page = if capacity > old_capacity { table.page(class, capacity) } else { None };
        let Some(page) = page else {
            self.revoke_batches();
            return None;
        };
        let (larger, copied) = match &mut self.larger {
            Some(larger) => larger,
            none => {
                let mut larger = Occupancy::new(capacity)?;
                self.set_aside
                    .values_mut()
                    .flatten()
                    .for_each(|batch| larger.take_batch(batch, false));
                none.insert((larger, 0))
            }
        };
        // Slots that differ modulo the old size differ modulo a multiple of it, so none collide.
        for entry in (*copied..old_capacity).take(COPIED_AT_ONCE as usize) {
            if let Some(base) = table.copy_entry(class.slot_start(0, entry), page) {
                larger.take(class.number_of(base));
            }
        }
        *copied += COPIED_AT_ONCE;
        if *copied >= old_capacity {
            table.change_page(class, capacity);
            let (larger, _) = self.larger.take()?;
            self.outgrown.push(std::mem::replace(&mut self.occupancy, larger));
        }
        Some(())
    }

    /// Repeats a change to the entry of `base` in the page that is being filled.
    #[inline]
    pub fn note_change(&self, table: &SlotTable, base: u64) {
        if let Some((larger, _)) = &self.larger {
            table.copy_entry(base, table.page(self.class, larger.capacity).expect("it was made"));
        }
    }

    /// Gives back the pages that are out of use, and changes to a smaller one if little is live. No cache may
    /// be open.
    pub fn shrink(&mut self, table: &SlotTable) {
        let class = self.class;
        let clear = |old: Occupancy| {
            if old.capacity > 0 {
                table.page(class, old.capacity).expect("it was in use").clear();
            }
        };
        self.outgrown.drain(..).for_each(clear);
        let batched: u64 = self.set_aside.values().flatten().map(AddressBatch::len).sum();
        let (live, capacity) = (self.taken - batched, self.occupancy.capacity);
        if capacity < SHRINKS_FROM || live * 8 + batched * 16 > capacity {
            return;
        }
        // Survivors that would share an entry need a larger page than their number does.
        let least = (live * 4).next_power_of_two().max(FIRST_CAPACITY);
        let fits = |capacity| {
            let mut smaller = Occupancy::new(capacity)?;
            let are_apart = self.bases(table).all(|base| smaller.take(class.number_of(base)));
            are_apart.then_some(smaller)
        };
        let sizes = (least.ilog2()..capacity.ilog2()).map(|bits| 1 << bits);
        let Some(smaller) = sizes.filter_map(fits).next() else { return };
        let Some(page) = table.page(class, smaller.capacity) else { return };
        self.revoke_batches();
        self.bases(table).for_each(|base| _ = table.copy_entry(base, page));
        table.change_page(class, smaller.capacity);
        self.shrunk_at = self.cursor.passed;
        clear(std::mem::replace(&mut self.occupancy, smaller));
        self.larger.take().into_iter().for_each(|(larger, _)| clear(larger));
    }
}
