//! Finds a pseudo-pointer's entry with no lock.
//!
//! ```text
//!  current[class] -> Page { entries[slot number % entries.len()] }
//!  Entry { tag | len_bytes | offset, origin | buffer, record }
//!  tag = base address + the cursor's lap in the low 19 bits; the top bit is cleared once freed
//! ```
//!
//! - R3: a class changes to a page of another size only once that page holds all its live entries. No page is freed
//!   before the table. A reader that still holds an earlier one finds nothing there, or an entry that was valid at some
//!   moment of its call.

use std::ptr;
use std::sync::OnceLock;

use super::entry::{Entry, LIVE, Words};
use super::layout::{CLASSES, Class, MAX_ALIGNMENT};
use super::mapping::{BufferId, Mapping};
use crate::pages::Zeroed;
use crate::sync::{AtomicPtr, Ordering};

/// Clear in every base. A large class's bases recur soon, and the lap keeps their tags apart.
const LAP: u64 = MAX_ALIGNMENT - 1;

/// The step that a move or a copy adds to a tag's lap. The step is odd, and far from every small multiple of itself, so
/// a few moves never give the tag of a few laps.
const MOVE_STEP: u64 = 324_027;

const PAGE_SIZES: usize = Class(0).max_capacity().ilog2() as usize + 1;

/// Aligned so that the lines which every reader loads are never shared with anything written.
#[repr(align(128))]
pub(super) struct SlotTable {
    current: [AtomicPtr<Page>; CLASSES],
    /// By class, and by the logarithm of their size.
    pages: [[OnceLock<Box<Page>>; PAGE_SIZES]; CLASSES],
}

#[repr(align(128))]
pub(super) struct Page {
    slot_shift: u32,
    /// One less than their number, which is a power of two.
    mask: usize,
    entries: Zeroed<Entry>,
}

#[inline]
fn mapping(Words { tag, len_bytes, offset, origin, rest }: Words) -> Mapping {
    let (buffer, record) = (BufferId(rest as u32), (rest >> 32) as u32);
    Mapping { base: tag & !LAP, len_bytes, offset, buffer, record, generation: 0, origin }
}

impl Page {
    #[inline]
    fn entry(&self, addr: u64) -> &Entry {
        let index = (addr >> self.slot_shift) as usize & self.mask;
        // SAFETY: `page` makes no empty page, and the mask keeps the index below the length.
        unsafe { self.entries.get_unchecked(index) }
    }

    pub fn clear(&self) {
        self.entries.clear();
    }
}

impl SlotTable {
    pub fn new() -> Self {
        let current = std::array::from_fn(|_| AtomicPtr::new(ptr::null_mut()));
        Self { current, pages: Default::default() }
    }

    #[inline]
    fn current(&self, class: Class) -> Option<&Page> {
        // Acquire: pairs with the store in `change_page`; makes the page and its entries visible.
        let page = self.current[class.0].load(Ordering::Acquire);
        // SAFETY: the pointer is null or one of `pages`, which are boxed and live as long as the table (R3).
        unsafe { page.as_ref() }
    }

    #[inline]
    pub fn entry(&self, addr: u64) -> Option<&Entry> {
        Some(self.current(Class::of_addr(addr))?.entry(addr))
    }

    /// The live allocation that holds `addr` or ends at it.
    #[inline]
    pub fn lookup(&self, addr: u64) -> Option<Mapping> {
        // The base holds the zone and the whole slot number, so one range check tests them too.
        self.entry(addr)?.read().map(mapping).filter(|mapping| mapping.covers(addr, 0))
    }

    /// The last allocation in the entry that `addr` selects, and whether it lives. For writers.
    pub fn occupant(&self, addr: u64) -> Option<(Mapping, bool)> {
        let words = self.entry(addr)?.peek();
        let last = mapping(Words { tag: words.tag | LIVE, ..words });
        (words.tag != 0).then_some((last, words.tag & LIVE != 0))
    }

    /// Makes an allocation decodable. The entry must exist, and must not be live.
    #[inline]
    pub fn publish(&self, mapping: &Mapping, lap: u64) {
        let Mapping { base, len_bytes, offset, origin, buffer, record, .. } = *mapping;
        let (tag, rest) = (base | lap & LAP, u64::from(buffer.0) | u64::from(record) << 32);
        let entry = self.entry(base).expect("the span has a page");
        entry.write(Words { tag, len_bytes, offset, origin, rest });
    }

    /// Gives a live allocation another place. A reader that comes in between finds nothing, and so asks
    /// again under the heap lock.
    pub fn republish(&self, mapping: &Mapping) {
        let entry = self.entry(mapping.base).expect("the allocation was published");
        let lap = (entry.peek().tag & LAP) + MOVE_STEP;
        entry.retract(mapping.base);
        self.publish(mapping, lap);
    }

    /// The page of `capacity` entries, a power of two. `None` if the host has no room for it.
    pub fn page(&self, class: Class, capacity: u64) -> Option<&Page> {
        let page = &self.pages[class.0][capacity.ilog2() as usize];
        if page.get().is_none() {
            let entries = Zeroed::new(capacity as usize)?;
            page.get_or_init(|| {
                Box::new(Page { slot_shift: class.slot_shift(), mask: entries.len() - 1, entries })
            });
        }
        page.get().map(Box::as_ref)
    }

    /// Copies the current entry that `addr` selects, and returns its base if it is live.
    pub fn copy_entry(&self, addr: u64, to: &Page) -> Option<u64> {
        let words = self.entry(addr).map(Entry::peek).filter(|words| words.tag != 0)?;
        let copy = to.entry(words.tag);
        copy.retract(0);
        // The page may have held this entry before it was cleared, and a reader may still be there (R2).
        copy.write(Words {
            tag: words.tag & !LAP | words.tag.wrapping_add(MOVE_STEP) & LAP,
            ..words
        });
        (words.tag & LIVE != 0).then_some(words.tag & !LAP)
    }

    /// Makes the page of `capacity` entries the current one (R3).
    pub fn change_page(&self, class: Class, capacity: u64) {
        let page: &Page = self.page(class, capacity).expect("it has been filled");
        // Release: pairs with the load in `current`.
        self.current[class.0].store(ptr::from_ref(page).cast_mut(), Ordering::Release);
    }
}
