//! Chooses the slots of one size class.
//!
//! A cursor walks round the span and takes the next slot whose table entry is vacant. Addresses so
//! keep advancing while entries are reused, and the table follows the peak live count. Slots are named here by
//! their number in the cursor's order, which [`Class::scatter`] turns into their place.
//!
//! A freed slot is not taken again before the cursor has passed half of the span. At most half of
//! the entries are live and at most an eighth of the slots rest, so that takes at least
//! `slots / 8` allocations: 2^24 in the smallest class.

use std::collections::BTreeSet;

use super::layout::Class;
use super::table::Table;
use crate::headroom::Headroom;

/// Small under loom, so that a model reaches reuse and growth in a few steps.
const FIRST_CAPACITY: u64 = if cfg!(loom) { 2 } else { 256 };

/// The part of a span that outlives its device, so that reopening does not repeat addresses.
#[derive(Default)]
pub(super) struct Cursor {
    /// Slots passed so far. The slot number is this modulo the span's slots.
    pub passed: u64,
    /// The values of `passed` to skip: slots that were freed less than half a lap ahead.
    resting: BTreeSet<u64>,
}

impl Cursor {
    #[cold]
    fn must_skip(&mut self, position: u64) -> bool {
        while self.resting.first().is_some_and(|&first| first < position) {
            self.resting.pop_first();
        }
        self.resting.remove(&position)
    }
}

pub(super) struct Span {
    pub class: Class,
    pub cursor: Cursor,
    live: u64,
    /// The table page's entries; 0 before the first allocation.
    capacity: u64,
    /// A bit for each live entry.
    occupied: Vec<u64>,
}

impl Span {
    pub fn new(class: Class, cursor: Cursor) -> Self {
        Self { class, cursor, live: 0, capacity: 0, occupied: Vec::new() }
    }

    /// Takes a slot, and returns how many the cursor passed before it. `None` at
    /// [`Class::max_live`] or if the table cannot grow.
    #[inline]
    pub fn take(&mut self, table: &Table) -> Option<u64> {
        if self.live * 2 >= self.capacity {
            self.grow(table)?;
        }
        loop {
            let entry = self.cursor.passed & (self.capacity - 1);
            let word = &mut self.occupied[(entry / 64) as usize];
            let busy_run = (*word >> (entry % 64)).trailing_ones();
            if busy_run > 0 {
                self.cursor.passed += u64::from(busy_run);
                continue;
            }
            let position = self.cursor.passed;
            self.cursor.passed += 1;
            if self.cursor.resting.is_empty() || !self.cursor.must_skip(position) {
                *word |= 1 << (entry % 64);
                self.live += 1;
                return Some(position);
            }
        }
    }

    #[inline]
    pub fn release(&mut self, slot: u64) {
        let entry = slot & (self.capacity - 1);
        self.occupied[(entry / 64) as usize] &= !(1 << (entry % 64));
        self.live -= 1;
        let ahead = self.class.slots() - 1 - self.age(slot);
        if ahead < self.class.slots() / 2 {
            self.cursor.resting.insert(self.cursor.passed + ahead);
        }
    }

    /// How many slots the cursor has passed since it last passed `slot`.
    #[inline]
    pub fn age(&self, slot: u64) -> u64 {
        self.cursor.passed.wrapping_sub(slot + 1) & (self.class.slots() - 1)
    }

    pub fn is_full(&self) -> bool {
        self.live >= self.class.max_live()
    }

    #[cold]
    fn grow(&mut self, table: &Table) -> Option<()> {
        if self.is_full() {
            return None;
        }
        let headroom = Headroom::hold().ok()?;
        let capacity = (self.capacity * 2).max(FIRST_CAPACITY).min(self.class.max_live() * 2);
        let (mut occupied, words) = (Vec::new(), capacity.div_ceil(64) as usize);
        headroom.reserve(&mut occupied, words).ok()?;
        occupied.resize(words, 0);
        table.grow(self.class, capacity as usize, |base| {
            let entry = self.class.number_of(base) & (capacity - 1);
            occupied[(entry / 64) as usize] |= 1 << (entry % 64);
        })?;
        (self.capacity, self.occupied) = (capacity, occupied);
        Some(())
    }
}
