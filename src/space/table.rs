//! The lock-free mirror of a space's live slots.
//!
//! ```text
//!  pages[class] -> Page { entries[slot number % entries.len()] } -> the smaller page before it
//!  Entry { tag | len_bytes | offset | buffer, record }
//!  tag = base address + the cursor's lap in the low 19 bits; the top bit is cleared once freed
//! ```
//!
//! - R1: only the holder of the heap lock writes. Readers take no lock and write nothing.
//! - R2: an entry's other words change only while its tag is not live, and it comes back to life
//!   under another tag. So a reader that sees one live tag before and after read one allocation
//!   in one place.
//! - R3: a page is replaced by a larger copy, is never written again, and is freed only with the
//!   table. A reader that still holds it sees a state that was current during its call.

use std::ptr;

use super::layout::{CLASSES, Class, MAX_ALIGNMENT};
use super::mapping::{BufferId, Mapping};
use crate::sync::{AtomicPtr, AtomicU64, Ordering, fence};

/// Set in every pseudo-pointer.
const LIVE: u64 = 1 << 63;

/// Clear in every base. A large class's bases recur soon, and the lap keeps their tags apart.
const LAP: u64 = MAX_ALIGNMENT - 1;

/// What a move adds to a tag's lap. It is odd, and far from every small multiple of itself, so a few moves
/// never give the tag of a few laps.
const MOVE_STEP: u64 = 324_027;

/// Aligned so that the lines which every reader loads are never shared with anything written.
#[repr(align(128))]
pub(crate) struct Table {
    pages: [AtomicPtr<Page>; CLASSES],
}

#[repr(align(128))]
struct Page {
    slot_shift: u32,
    /// A power of two of them.
    entries: Box<[Entry]>,
    replaced: *mut Page,
}

#[derive(Default)]
#[repr(align(32))]
struct Entry {
    tag: AtomicU64,
    len_bytes: AtomicU64,
    offset: AtomicU64,
    buffer_and_record: AtomicU64,
}

impl Entry {
    /// For the writer's assertions. They stay out of loom's way, which remembers only an atomic's last access.
    fn is_live(&self) -> bool {
        self.tag.load(Ordering::Relaxed) & LIVE != 0
    }

    /// Relaxed: the caller holds the heap lock, or checks the tag again afterwards (R2).
    #[inline]
    fn mapping(&self, tag: u64) -> Mapping {
        let ids = self.buffer_and_record.load(Ordering::Relaxed);
        Mapping {
            base: tag & !LAP,
            len_bytes: self.len_bytes.load(Ordering::Relaxed),
            offset: self.offset.load(Ordering::Relaxed),
            buffer: BufferId(ids as u32),
            record: (ids >> 32) as u32,
            generation: 0,
        }
    }

    #[inline]
    fn store_words(&self, mapping: &Mapping) {
        let ids = u64::from(mapping.buffer.0) | u64::from(mapping.record) << 32;
        self.buffer_and_record.store(ids, Ordering::Relaxed);
        self.len_bytes.store(mapping.len_bytes, Ordering::Relaxed);
        self.offset.store(mapping.offset, Ordering::Relaxed);
    }

    #[inline]
    fn store(&self, tag: u64, mapping: &Mapping) {
        // Release: pairs with the fence in `lookup`. A reader that sees any word below also sees
        // that the previous tag was retracted.
        fence(Ordering::Release);
        self.store_words(mapping);
        // Release: pairs with the first tag load in `lookup`; makes the words above visible.
        self.tag.store(tag, Ordering::Release);
    }
}

impl Page {
    #[inline]
    fn entry(&self, addr: u64) -> &Entry {
        let index = (addr >> self.slot_shift) as usize & (self.entries.len() - 1);
        // SAFETY: `grow` makes no empty page, and the mask keeps the index below the length.
        unsafe { self.entries.get_unchecked(index) }
    }
}

impl Table {
    pub fn new() -> Self {
        Self { pages: std::array::from_fn(|_| AtomicPtr::new(ptr::null_mut())) }
    }

    #[inline]
    fn page(&self, class: Class) -> Option<&Page> {
        // Acquire: pairs with the swap in `grow`; makes the page and its entries visible.
        let page = self.pages[class.0].load(Ordering::Acquire);
        // SAFETY: it is null or came from `Box::into_raw`, and lives as long as the table (R3).
        unsafe { page.as_ref() }
    }

    #[inline]
    fn entry(&self, addr: u64) -> Option<&Entry> {
        Some(self.page(Class::of_addr(addr))?.entry(addr))
    }

    /// The live allocation that holds `addr` or ends at it.
    #[inline]
    pub fn lookup(&self, addr: u64) -> Option<Mapping> {
        let entry = self.entry(addr)?;
        // Acquire: pairs with the tag store in `Entry::store`.
        let tag = entry.tag.load(Ordering::Acquire);
        let mapping = entry.mapping(tag);
        // Acquire: pairs with the fence in `Entry::store`; keeps the second look after the words.
        fence(Ordering::Acquire);
        let unchanged = entry.tag.load(Ordering::Relaxed) == tag;
        // The base holds the window and the whole slot number, so one range check tests them too.
        (unchanged && tag & LIVE != 0 && mapping.covers(addr, 0)).then_some(mapping)
    }

    /// The last allocation in the entry that `addr` selects, and whether it lives. For writers.
    pub(super) fn occupant(&self, addr: u64) -> Option<(Mapping, bool)> {
        let entry = self.entry(addr)?;
        let tag = entry.tag.load(Ordering::Relaxed);
        (tag != 0).then(|| (entry.mapping(tag | LIVE), tag & LIVE != 0))
    }

    /// Relaxed: it is for the writer.
    pub fn live_bases(&self) -> impl Iterator<Item = u64> {
        let pages = (0..CLASSES).filter_map(|class| self.page(Class(class)));
        let tags =
            pages.flat_map(|page| &page.entries).map(|entry| entry.tag.load(Ordering::Relaxed));
        tags.filter(|tag| tag & LIVE != 0).map(|tag| tag & !LAP)
    }

    /// Makes an allocation decodable. Its entry must exist, and must not be live.
    #[inline]
    pub(super) fn publish(&self, mapping: &Mapping, lap: u64) {
        let entry = self.entry(mapping.base).expect("the span grew its page");
        debug_assert!(cfg!(loom) || !entry.is_live(), "R2: a live entry was rewritten");
        entry.store(mapping.base | lap & LAP, mapping);
    }

    /// Gives a live allocation another place. A reader that comes in between finds nothing, and so asks
    /// again under the heap lock.
    pub fn republish(&self, mapping: &Mapping) {
        let entry = self.entry(mapping.base).expect("the allocation was published");
        // Relaxed: this is the writer.
        let lap = (entry.tag.load(Ordering::Relaxed) & LAP) + MOVE_STEP;
        self.retract(mapping.base);
        self.publish(mapping, lap);
    }

    /// Ends an allocation, and leaves its words for error messages until the entry is reused.
    #[inline]
    pub(super) fn retract(&self, base: u64) {
        let entry = self.entry(base).expect("the allocation was published");
        debug_assert!(
            cfg!(loom) || entry.tag.load(Ordering::Relaxed) & !LAP == base,
            "a stale base"
        );
        // Relaxed: it publishes nothing, and the fence in `Entry::store` orders it before reuse.
        entry.tag.store(base & !LIVE, Ordering::Relaxed);
    }

    /// Replaces the page of `class` by one with `capacity` entries, a larger power of two, and
    /// reports each live base. Returns `None` if the host has no room.
    pub(super) fn grow(
        &self,
        class: Class,
        capacity: usize,
        mut live: impl FnMut(u64),
    ) -> Option<()> {
        assert!(capacity.is_power_of_two());
        let mut entries = Vec::new();
        entries.try_reserve_exact(capacity).ok()?;
        entries.resize_with(capacity, Entry::default);
        let page = Page {
            slot_shift: class.slot_shift(),
            entries: entries.into_boxed_slice(),
            replaced: self.pages[class.0].load(Ordering::Relaxed),
        };
        // Slots that differ modulo the old size differ modulo a multiple of it, so none collide.
        for entry in self.page(class).iter().flat_map(|old| &old.entries) {
            let tag = entry.tag.load(Ordering::Relaxed);
            if tag != 0 {
                // Relaxed: no reader has the new page before the swap below.
                let copy = page.entry(tag);
                copy.store_words(&entry.mapping(tag));
                copy.tag.store(tag, Ordering::Relaxed);
            }
            if tag & LIVE != 0 {
                live(tag);
            }
        }
        let replaced = page.replaced;
        // Release: pairs with the load in `page`.
        let previous = self.pages[class.0].swap(Box::into_raw(Box::new(page)), Ordering::Release);
        assert_eq!(previous, replaced, "R1: two writers");
        Some(())
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        for newest in &self.pages {
            // A read-modify-write sees the last store even where loom cannot see `Arc`'s ordering.
            let mut page = newest.swap(ptr::null_mut(), Ordering::Acquire);
            while !page.is_null() {
                // SAFETY: each page came from `Box::into_raw` and is in one chain once, and
                // `&mut self` shows that no reader is left.
                page = unsafe { Box::from_raw(page) }.replaced;
            }
        }
    }
}
