//! The CPU's commands, and how each one runs. A batch keeps its capacity, so queueing a command
//! allocates nothing once the queue has been that deep.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;

use crate::backend::callback::catching;
use crate::backend::{BoundArg, Fence, Place, Side};
use crate::error::Result;
use crate::kernel::{Grid, HostFunction};

/// Memory that the library keeps valid, and free of conflicting use, until its command has run.
#[derive(Clone, Copy)]
pub(crate) struct Pointer(pub *mut u8);

impl Pointer {
    /// For closures, which would capture the field alone, and so not be `Send`.
    pub fn get(self) -> *mut u8 {
        self.0
    }
}

// SAFETY: only the command that holds it uses it, under the guarantee above.
unsafe impl Send for Pointer {}

impl From<Place> for Pointer {
    fn from(place: Place) -> Self {
        Self(place.buffer.as_ptr().cast::<u8>().wrapping_add(place.offset as usize))
    }
}

impl From<Side> for Pointer {
    fn from(side: Side) -> Self {
        match side {
            Side::Device(place) => place.into(),
            Side::Host(start) => Self(start),
        }
    }
}

pub(super) enum Command {
    Copy { dst: Pointer, src: Pointer, len_bytes: usize },
    Fill { dst: Pointer, pattern_cell: usize, pattern_bytes: usize, len_bytes: usize },
    Launch { run: HostFunction, grid: Grid, args: Range<usize> },
    Wait(Arc<dyn Fence>),
    Run(Box<dyn FnOnce() -> Result<()> + Send>),
}

#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Cell([u8; 16]);

// SAFETY: a `Cell` is 16 plain bytes with no padding.
unsafe impl Zeroable for Cell {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Cell {}

#[derive(Default)]
pub(super) struct Batch {
    /// Each with whether it is timed.
    pub commands: Vec<(Command, bool)>,
    pub values: Values,
}

/// The patterns and arguments of a batch's commands.
#[derive(Default)]
pub(super) struct Values {
    cells: Vec<Cell>,
    /// Each argument's first cell.
    args: Vec<usize>,
}

impl Values {
    /// Returns the first cell.
    pub fn store(&mut self, bytes: &[u8]) -> usize {
        let first = self.cells.len();
        self.cells.resize(first + bytes.len().div_ceil(size_of::<Cell>()), Cell::zeroed());
        bytemuck::cast_slice_mut(&mut self.cells[first..])[..bytes.len()].copy_from_slice(bytes);
        first
    }

    pub fn store_args(&mut self, args: &[BoundArg<'_>]) -> Range<usize> {
        let first = self.args.len();
        for arg in args {
            let word = match *arg {
                BoundArg::Value(bytes) => Err(bytes),
                BoundArg::Pointer { place, .. } => Ok(Pointer::from(place).0.expose_provenance()),
                BoundArg::Unknown(addr) => Ok(addr.get() as usize),
                BoundArg::Null => Ok(0),
                BoundArg::Local(len_bytes) => Ok(len_bytes),
                BoundArg::Handle(handle) => Ok(handle.0 as usize),
            };
            let word = word.map(usize::to_ne_bytes);
            let cell = self.store(word.as_ref().map_or_else(|bytes| *bytes, |word| &word[..]));
            self.args.push(cell);
        }
        first..self.args.len()
    }

    pub fn clear(&mut self) {
        self.cells.clear();
        self.args.clear();
    }
}

impl Command {
    /// Runs the command and drops it. `pointers` is scratch space.
    ///
    /// # Safety
    ///
    /// The command's memory is as [`Pointer`] describes, and `values` is its batch's.
    pub unsafe fn run(self, values: &Values, pointers: &mut Vec<*const c_void>) -> Result<()> {
        match self {
            // SAFETY: the caller vouches for both ranges, and `copy_from` lets them overlap.
            Self::Copy { dst, src, len_bytes } => unsafe { dst.0.copy_from(src.0, len_bytes) },
            Self::Fill { dst, pattern_cell, pattern_bytes, len_bytes } => {
                let pattern = &bytemuck::cast_slice(&values.cells[pattern_cell..])[..pattern_bytes];
                // SAFETY: the caller vouches for the range.
                unsafe { fill(dst.get(), len_bytes, pattern) };
            }
            Self::Launch { run, grid, args } => {
                pointers.clear();
                let cells = values.args[args].iter();
                pointers.extend(cells.map(|&cell| values.cells[cell..].as_ptr().cast::<c_void>()));
                // SAFETY: `store_args` laid out arguments that the launch had checked. The function
                // moves into the closure, so that a panic in its destructor is caught as well.
                let call = move || unsafe { { run }.call(&grid, pointers) };
                return catching("a host kernel", call);
            }
            Self::Wait(fence) => return fence.wait(),
            Self::Run(work) => return work(),
        }
        Ok(())
    }
}

/// The fill makes no Rust reference, since another process may have the memory mapped.
///
/// # Safety
///
/// `dst` has `len_bytes` to write, which are one or more whole patterns.
pub(crate) unsafe fn fill(dst: *mut u8, len_bytes: usize, pattern: &[u8]) {
    // Doubling stops while the source still fits the first-level cache.
    const MAX_STEP_BYTES: usize = 16 << 10;
    // SAFETY: every step stays within the range, and copies from the part before it.
    unsafe {
        if let [byte] = pattern {
            return dst.write_bytes(*byte, len_bytes);
        }
        dst.copy_from_nonoverlapping(pattern.as_ptr(), pattern.len());
        let mut filled = pattern.len();
        while filled < len_bytes {
            let step = filled.min(MAX_STEP_BYTES).min(len_bytes - filled);
            dst.add(filled).copy_from_nonoverlapping(dst, step);
            filled += step;
        }
    }
}
