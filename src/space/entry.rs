//! An allocation as readers see it, who take no lock and write nothing.
//!
//! - R1: an entry has one writer at a time. That is the cache that holds it in a batch or has issued it, while the
//!   cache is open, and otherwise the holder of the heap lock.
//! - R2: an entry's other words change only while its tag is not live, and it comes back to life
//!   under another tag. So a reader that sees one live tag before and after read one allocation
//!   in one place. The [`Origin`] alone may be cleared at any time, while its cache is locked or closed.

use super::mapping::Origin;
use crate::pages::{SharedZero, Zero};
use crate::sync::{AtomicU64, Ordering, fence};

/// Set in the tag of a live allocation, as in every pseudo-pointer.
pub(super) const LIVE: u64 = 1 << 63;

#[derive(Default)]
#[repr(align(32))]
pub(super) struct Entry {
    tag: AtomicU64,
    len_bytes: AtomicU64,
    offset_and_origin: AtomicU64,
    rest: AtomicU64,
}

/// An entry's contents. Each kind of address has its own use for `tag` and `rest`.
#[derive(Clone, Copy)]
pub(super) struct Words {
    pub tag: u64,
    pub len_bytes: u64,
    pub offset: u64,
    pub origin: Origin,
    pub rest: u64,
}

impl Entry {
    /// Relaxed: it is for the writer, or for a reader that checks the tag again afterwards (R2).
    #[inline]
    fn words_with(&self, tag: u64) -> Words {
        let packed = self.offset_and_origin.load(Ordering::Relaxed);
        Words {
            tag,
            len_bytes: self.len_bytes.load(Ordering::Relaxed),
            offset: packed >> Origin::BITS,
            origin: Origin::from_bits(packed),
            rest: self.rest.load(Ordering::Relaxed),
        }
    }

    /// The contents, live or not. Only the writer may rely on them.
    #[inline]
    pub fn peek(&self) -> Words {
        self.words_with(self.tag.load(Ordering::Relaxed))
    }

    /// The contents of a live entry.
    #[inline]
    pub fn read(&self) -> Option<Words> {
        // Acquire: pairs with the tag store in `write`.
        let tag = self.tag.load(Ordering::Acquire);
        let words = self.words_with(tag);
        // Acquire: pairs with the fence in `write`; keeps the second look after the words.
        fence(Ordering::Acquire);
        let unchanged = self.tag.load(Ordering::Relaxed) == tag;
        (unchanged && tag & LIVE != 0).then_some(words)
    }

    /// The entry must not be live.
    #[inline]
    pub fn write(&self, Words { tag, len_bytes, offset, origin, rest }: Words) {
        // Loom remembers only an atomic's last access, so the assertion stays out of its way.
        debug_assert!(cfg!(loom) || self.peek().tag & LIVE == 0, "R2: a live entry was rewritten");
        // Release: pairs with the fence in `read`. A reader that sees any word below also sees
        // that the previous tag was retracted.
        fence(Ordering::Release);
        self.rest.store(rest, Ordering::Relaxed);
        self.len_bytes.store(len_bytes, Ordering::Relaxed);
        self.offset_and_origin.store(offset << Origin::BITS | origin.bits(), Ordering::Relaxed);
        // Release: pairs with the first tag load in `read`; makes the words above visible.
        self.tag.store(tag, Ordering::Release);
    }

    /// Ends the allocation, and leaves `tag` and the other words for error messages.
    #[inline]
    pub fn retract(&self, tag: u64) {
        // Relaxed: it publishes nothing, and the fence in `write` orders it before reuse.
        self.tag.store(tag & !LIVE, Ordering::Relaxed);
    }

    pub fn clear_origin(&self, offset: u64) {
        // Relaxed: the offset stays, and the cache's lock orders the origin (R2).
        self.offset_and_origin.store(offset << Origin::BITS, Ordering::Relaxed);
    }
}

// SAFETY: an entry is four atomic integers.
unsafe impl Zero for Entry {}
// SAFETY: as above.
unsafe impl SharedZero for Entry {
    fn clear(&self) {
        self.retract(0);
    }
}
