//! Two-dimensional copies. One is a single command where each side lies in one buffer and the backend has such a command.
//! Otherwise it goes in bands of rows that do, or row by row.

use std::ops::Range;

use bytemuck::Pod;

use super::allocation::Allocation;
use super::bands::band_of;
use super::operand::Operand;
use super::stream::{Stream, blame_side};
use super::submit::Submission;
use super::transfer::{Host, Queued};
use crate::addr::{AsVPtr, VAddr};
use crate::backend::host_block::no_host_memory;
use crate::backend::{Rows, Side};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Access;
use crate::ranges::{gaps_in, pieces_of, range_at};
use crate::schedule::{Operation, Stride};

/// The bands in which a rectangle is tried again that a backend has refused.
const BAND_BYTES: u64 = 2 << 20;
const LEAST_BAND_ROWS: u64 = 16;

impl Stream {
    /// Queues a copy of some rows within the device. The bytes between the rows stay as they are.
    ///
    /// The two sides may overlap. The copy then goes through a temporary allocation, or waits and goes through the host.
    ///
    /// ```
    /// let stream = vaddr::Device::open("opencl")?.stream()?;
    /// let (matrix, column) = (stream.upload(&[1, 2, 3, 4, 5, 6])?, stream.allocate::<i32>(2)?);
    /// stream.copy_2d(&column, &matrix + 1, vaddr::Rows { width_bytes: 4, height: 2, dst_pitch_bytes: 4, src_pitch_bytes: 12 })?;
    /// assert_eq!(stream.read_vec(&column, 2)?, [2, 5]);
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidInput` if a pitch is less than the width, a bad range on either side, or a driver failure.
    pub fn copy_2d<D, S>(&self, dst: D, src: S, rows: Rows) -> Result<()>
    where
        D: AsVPtr,
        S: AsVPtr<Element = D::Element>,
    {
        let (dst, src, [dst_bytes, src_bytes]) =
            (dst.as_vptr().addr(), src.as_vptr().addr(), extents(&rows)?);
        self.check(dst, dst_bytes).map_err(|error| blame_side(0, error))?;
        self.check(src, src_bytes).map_err(|error| blame_side(1, error))?;
        if let Some(len_bytes) = as_one_row(&rows) {
            return self.copy_bytes(dst, src, len_bytes);
        } else if dst < src + src_bytes && src < dst + dst_bytes {
            return self.copy_overlapping_rows(dst, src, rows);
        }
        if let Some(dst) = self.in_one_buffer(dst, dst_bytes, Access::ReadWrite)
            && let Some(src) = self.in_one_buffer(src, src_bytes, Access::Read)
        {
            let submission = self.shared().submit(self.timeline(), &[dst, src], blame_side);
            let copied = submission.and_then(|mut it| {
                // SAFETY: the submission checked both extents, which do not overlap.
                it.enqueue(Operation::Copy, |queue, at| unsafe {
                    queue.copy_2d(Side::Device(at[0]), Side::Device(at[1]), &rows)
                })?;
                it.limit_to_rows(&Stride::of(&rows));
                Ok(())
            });
            // A backend may take smaller rectangles, which saves much where rows are short.
            let is_refused =
                copied.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported);
            let most_rows = BAND_BYTES / rows.width_bytes;
            if is_refused && (LEAST_BAND_ROWS..rows.height).contains(&most_rows) {
                let bands = (0..rows.height)
                    .step_by(most_rows as usize)
                    .map(|first| first..rows.height.min(first + most_rows));
                return self.copy_bands([dst.addr, src.addr], &rows, bands.collect());
            } else if !rows_may_do(&copied) {
                return copied;
            }
        }
        match self.bands([Some(dst), Some(src)], &rows) {
            Some(bands) => self.copy_bands([dst, src], &rows, bands),
            None => self.copy_rows_by_parts(dst, src, rows),
        }
    }

    fn copy_bands(
        &self,
        [dst, src]: [VAddr; 2],
        rows: &Rows,
        bands: Vec<Range<u64>>,
    ) -> Result<()> {
        self.write_bands(dst, rows, bands, |[to, from], band| {
            self.copy_2d(dst + to, src + from, band)
        })
        .map(drop)
    }

    /// Like [`Stream::write`], for some rows.
    ///
    /// # Errors
    ///
    /// Also `InvalidInput` if a pitch is less than the width, or `src` is too short.
    pub fn write_2d<P: AsVPtr>(&self, dst: P, src: &[P::Element], rows: Rows) -> Result<()> {
        let (dst, [dst_bytes, src_bytes]) = (dst.as_vptr().addr(), extents(&rows)?);
        self.check(dst, dst_bytes).and_then(|()| check_host(src, src_bytes))?;
        if let Some(bands) = self.bands([Some(dst), None], &rows) {
            let src = bytemuck::cast_slice::<_, u8>(src);
            let write =
                |[to, from]: [u64; 2], band| self.write_2d(dst + to, &src[from as usize..], band);
            return self
                .write_bands(dst, &rows, bands, write)?
                .map_or(Ok(()), Submission::complete_alone);
        }
        // SAFETY: `src` has its extent, and is borrowed until `complete_alone` has waited.
        let started = unsafe { self.start_rows(dst, Host::Source(src.as_ptr().cast()), &rows) }?;
        started.map_or(Ok(()), |write| self.complete_alone(&write))
    }

    /// Like [`Stream::read`], for some rows. The bytes of `dst` between them stay as they are.
    ///
    /// # Errors
    ///
    /// Also `InvalidInput` if a pitch is less than the width, or `dst` is too short.
    pub fn read_2d<P: AsVPtr>(&self, dst: &mut [P::Element], src: P, rows: Rows) -> Result<()> {
        let (src, [dst_bytes, src_bytes]) = (src.as_vptr().addr(), extents(&rows)?);
        self.check(src, src_bytes).and_then(|()| check_host(dst, dst_bytes))?;
        if let Some(bands) = self.bands([None, Some(src)], &rows) {
            let dst = bytemuck::cast_slice_mut::<_, u8>(dst);
            return bands.iter().try_for_each(|band| {
                let ([to, from], band) = band_of(&rows, band);
                self.read_2d(&mut dst[to as usize..], src + from, band)
            });
        }
        let host = Host::Destination(dst.as_mut_ptr().cast());
        // SAFETY: `dst` has its extent, takes any bytes, and is borrowed until `complete` has waited.
        let started = unsafe { self.start_rows(src, host, &rows) }?;
        started.map_or(Ok(()), |read| self.complete(&read))
    }

    /// Queues the transfer of checked rows, for a caller that is going to wait.
    ///
    /// # Safety
    ///
    /// As [`Self::start`], for the host's extent.
    unsafe fn start_rows(&self, addr: VAddr, host: Host, rows: &Rows) -> Result<Option<Queued>> {
        if let Some(len_bytes) = as_one_row(rows) {
            // SAFETY: the caller's promises are passed on.
            return unsafe { self.start_blocking(addr, host, len_bytes as usize) };
        }
        let (side, access) = match host {
            Host::Source(_) => (0, Access::ReadWrite),
            Host::Destination(_) => (1, Access::Read),
        };
        let is_download = access == Access::Read;
        if !(is_download && self.shared().is_spilled(addr))
            && let Some(operand) = self.in_one_buffer(addr, rows.extents()[side], access)
        {
            let operand = Operand { is_download, ..operand };
            let whole = self.await_turn_of(operand).and_then(|()| {
                // SAFETY: the submission checks the device's extent, and the caller vouches for the host's.
                self.start_command(operand, Some(Stride::of(rows)[side]), |queue, at| unsafe {
                    match host {
                        Host::Source(src) => {
                            queue.copy_2d(Side::Device(at), Side::Host(src.cast_mut()), rows)
                        }
                        Host::Destination(dst) => {
                            queue.copy_2d(Side::Host(dst), Side::Device(at), rows)
                        }
                    }
                })
            });
            if !rows_may_do(&whole) {
                return whole.map(Some);
            }
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { self.start_by_parts(addr, host, *rows, true) }.map(Some)
    }

    /// The operand for a checked extent, unless it lies in a reserved range and would have to get storage or be merged.
    fn in_one_buffer(&self, addr: VAddr, len_bytes: u64, access: Access) -> Option<Operand> {
        let claims_block = self.device().capabilities().whole_buffer_handles;
        let (heap, addresses) = (&self.shared().heap, addr.get()..addr.get() + len_bytes);
        let is_stored = |range| {
            gaps_in(heap, &range, &addresses).is_empty()
                && pieces_of(heap, &range, &addresses, false).len() == 1
        };
        range_at(heap, addr)
            .is_none_or(is_stored)
            .then(|| Operand { claims_block, ..Operand::new(addr, len_bytes, access) })
    }

    #[cold]
    fn copy_overlapping_rows(&self, dst: VAddr, src: VAddr, rows: Rows) -> Result<()> {
        let len_bytes = rows.width_bytes * rows.height;
        let len = usize::try_from(len_bytes).unwrap_or(usize::MAX);
        let (packing, unpacking) = (
            Rows { dst_pitch_bytes: rows.width_bytes, ..rows },
            Rows { src_pitch_bytes: rows.width_bytes, ..rows },
        );
        let through = |packed: Allocation<u8>| {
            self.copy_2d(&packed, src, packing)?;
            self.copy_2d(dst, &packed, unpacking)
        };
        match self.allocate_temporary(len_bytes)?.map(through) {
            Some(copied) if !copied.as_ref().is_err_and(Error::is_shortage) => copied,
            _ => {
                let mut packed =
                    bytemuck::try_zeroed_vec(len).map_err(|()| no_host_memory(len_bytes))?;
                self.read_2d(&mut packed, src, packing)?;
                self.write_2d(dst, &packed, unpacking)
            }
        }
    }
}

/// Checks the pitches, which count only where there is a second row.
fn extents(rows: &Rows) -> Result<[u64; 2]> {
    let Rows { width_bytes, height, dst_pitch_bytes, src_pitch_bytes } = *rows;
    match [dst_pitch_bytes, src_pitch_bytes]
        .iter()
        .position(|&pitch| pitch < width_bytes && height > 1)
    {
        Some(side) => {
            let pitch = [dst_pitch_bytes, src_pitch_bytes][side];
            Err(blame_side(
                side,
                Error::invalid(format!("rows of {width_bytes} bytes cannot start {pitch} apart")),
            ))
        }
        None => Ok(rows.extents()),
    }
}

/// The length of checked rows that have nothing between them.
fn as_one_row(rows: &Rows) -> Option<u64> {
    let len_bytes = rows.width_bytes * rows.height;
    (rows.extents() == [len_bytes; 2]).then_some(len_bytes)
}

fn check_host<T: Pod>(memory: &[T], extent_bytes: u64) -> Result<()> {
    let len_bytes = size_of_val(memory);
    if extent_bytes <= len_bytes as u64 {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the rows reach {extent_bytes} bytes, and the host's memory has {len_bytes}"
    )))
}

/// Whether the backend has no command for the whole, or the device no room for it.
fn rows_may_do<T>(whole: &Result<T>) -> bool {
    whole
        .as_ref()
        .is_err_and(|error| matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::OutOfMemory))
}
