//! Memory straight from the operating system. Such memory reads as zeros, costs nothing until it is touched, and can be
//! given back under addresses that stay valid.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use memmap2::{MmapOptions, MmapRaw};

pub(crate) struct Pages(MmapRaw);

impl Pages {
    /// `None` if the host has no memory or no addresses for them.
    pub fn new(len_bytes: usize) -> Option<Self> {
        MmapOptions::new().len(len_bytes).map_anon().ok().map(|map| Self(map.into()))
    }

    /// Like [`Self::new`], for far more than the host could give. The system promises no memory for them.
    pub fn sparse(len_bytes: usize) -> io::Result<Self> {
        MmapOptions::new().len(len_bytes).no_reserve_swap().map_anon().map(|map| Self(map.into()))
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }
}

/// The size of the pages that [`release`] takes, or `None` on a system where it does not work.
pub(crate) fn page_bytes() -> Option<u64> {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    return Some(rustix::param::page_size() as u64);
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    None
}

/// Gives pages back to the system. The pages read as zeros afterwards.
///
/// # Safety
///
/// `bytes` starts at a page and is the caller's own private memory, which may be zeroed at this moment.
pub(crate) unsafe fn release(bytes: Range<*mut u8>) -> io::Result<()> {
    let (start, len_bytes) = (bytes.start, bytes.end.addr() - bytes.start.addr());
    #[cfg(any(target_os = "linux", target_os = "android"))]
    {
        use rustix::mm::{Advice, madvise};
        // SAFETY: the caller allows these bytes to be zeroed, which is all that the process can observe.
        Ok(unsafe { madvise(start.cast(), len_bytes, Advice::LinuxDontNeed) }?)
    }
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    {
        let _ = (start, len_bytes);
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Asks for huge pages under memory that is about to be filled. Faulting in small ones takes several times as long as the copy.
pub(crate) fn prefer_huge(start: *mut u8, len_bytes: usize) {
    const HUGE_BYTES: usize = 2 << 20;
    let padding = start.align_offset(HUGE_BYTES);
    let (start, len_bytes) =
        (start.wrapping_add(padding), len_bytes.saturating_sub(padding) / HUGE_BYTES * HUGE_BYTES);
    #[cfg(any(target_os = "linux", target_os = "android"))]
    if len_bytes > 0 {
        // SAFETY: the advice changes no contents, and a refusal costs only speed.
        let _ = unsafe {
            rustix::mm::madvise(start.cast(), len_bytes, rustix::mm::Advice::LinuxHugepage)
        };
    }
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    let _ = (start, len_bytes);
}

/// The types that a [`Zeroed`] array can hold.
///
/// # Safety
///
/// Outside loom, all-zero bytes are a valid value, and it needs no drop.
pub(crate) unsafe trait Zero: Default {}

// SAFETY: these are integers.
unsafe impl Zero for u8 {}
// SAFETY: as above.
unsafe impl Zero for u16 {}
// SAFETY: as above.
unsafe impl Zero for u32 {}
// SAFETY: as above.
unsafe impl Zero for u64 {}

/// A [`Zero`] that threads share.
///
/// # Safety
///
/// The type consists of atomics alone.
pub(crate) unsafe trait SharedZero: Zero + Sync {
    /// Makes it read as empty, where its page cannot be released.
    fn clear(&self);
}

/// An array that is made in constant time, however long it is.
pub(crate) struct Zeroed<T> {
    items: NonNull<[T]>,
    /// Loom's atomics are not all-zero, so there the items are boxed.
    #[cfg(loom)]
    _memory: Vec<T>,
    #[cfg(not(loom))]
    _memory: Option<Pages>,
}

// SAFETY: the array owns its items as a `Box` would.
unsafe impl<T: Send> Send for Zeroed<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Zeroed<T> {}

impl<T: Zero> Zeroed<T> {
    /// `None` if the host has no room.
    pub fn new(len: usize) -> Option<Self> {
        #[cfg(loom)]
        let (start, _memory) = {
            let mut items: Vec<T> = std::iter::repeat_with(T::default).take(len).collect();
            (items.as_mut_ptr(), items)
        };
        #[cfg(not(loom))]
        let (start, _memory) = {
            let pages = Pages::new(len.checked_mul(size_of::<T>())?)?;
            (pages.start().cast(), Some(pages))
        };
        Some(Self { items: NonNull::slice_from_raw_parts(NonNull::new(start)?, len), _memory })
    }
}

impl<T: SharedZero> Zeroed<T> {
    /// Empties every item and gives the memory back. Other threads may be reading.
    pub fn clear(&self) {
        let Range { start, end } = self.as_ptr_range();
        // SAFETY: the pages are this array's alone, and its atomics may become zero at any moment.
        if cfg!(loom) || unsafe { release(start as *mut u8..end as *mut u8) }.is_err() {
            self.iter().for_each(T::clear);
        }
    }
}

impl<T> Default for Zeroed<T> {
    fn default() -> Self {
        Self {
            items: NonNull::slice_from_raw_parts(NonNull::dangling(), 0),
            _memory: Default::default(),
        }
    }
}

impl<T> Deref for Zeroed<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the items are valid (`Zero`), aligned as a page is, and live as long as `_memory`.
        unsafe { self.items.as_ref() }
    }
}

impl<T> DerefMut for Zeroed<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `&mut self` is the only way to them.
        unsafe { self.items.as_mut() }
    }
}

/// The machine's memory, if the system tells.
pub(crate) fn host_memory_bytes() -> Option<u64> {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    {
        let machine = rustix::system::sysinfo();
        #[allow(clippy::useless_conversion, reason = "the type differs between targets")]
        u64::from(machine.totalram).checked_mul(machine.mem_unit.into())
    }
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    None
}

/// Has the C library give back the free pages of its heap. A driver for a CPU takes its buffers from there, and glibc keeps them.
pub(crate) fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu", not(loom), not(miri)))]
    {
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}
