//! Divides a two-dimensional copy on reserved ranges into *bands*: runs of rows that lie in one segment on each side.

use std::ops::Range;

use super::stream::Stream;
use super::submit::Submission;
use crate::addr::VAddr;
use crate::backend::Rows;
use crate::error::Result;
use crate::kernel::Access;
use crate::ranges::clean_bytes_in;
use crate::schedule::{Rest, run_in_turn};

/// Where a band starts in the destination and in the source, and its rows.
pub(super) fn band_of(rows: &Rows, band: &Range<u64>) -> ([u64; 2], Rows) {
    let starts = [rows.dst_pitch_bytes, rows.src_pitch_bytes].map(|pitch| band.start * pitch);
    (starts, Rows { height: band.end - band.start, ..*rows })
}

impl Stream {
    /// The bands of checked rows, given the destination and the source where those are on the device. A row that lies across two
    /// segments is a band by itself. `None` if there would be one band, or if some bytes have no storage or are a mapped
    /// file's, since a band needs the bytes between its rows too.
    pub(super) fn bands(&self, sides: [Option<VAddr>; 2], rows: &Rows) -> Option<Vec<Range<u64>>> {
        let (pitches, mut cuts) = ([rows.dst_pitch_bytes, rows.src_pitch_bytes], Vec::new());
        if rows.extents() == [rows.width_bytes * rows.height; 2] {
            return None;
        }
        for ((side, extent_bytes), pitch) in sides.into_iter().zip(rows.extents()).zip(pitches) {
            let Some(addr) = side.filter(|&addr| self.is_reserved(addr)) else { continue };
            let extent = addr.get()..addr.get() + extent_bytes;
            if clean_bytes_in(&self.shared().heap, &[extent]) > 0 {
                return None;
            }
            self.coalesce(addr, extent_bytes);
            let mut start = 0;
            for piece in self.pieces(addr, extent_bytes, Access::Read) {
                if piece.is_gap {
                    return None;
                }
                cuts.extend((start % pitch < rows.width_bytes).then_some(start / pitch));
                cuts.push(start.div_ceil(pitch));
                start += piece.len_bytes;
            }
        }
        cuts.push(rows.height);
        cuts.sort_unstable();
        cuts.dedup();
        (cuts.len() > 2).then(|| cuts.windows(2).map(|pair| pair[0]..pair[1]).collect())
    }

    /// Runs `write` for each band. The call breaks off as one [by parts](Self::write_parts) does.
    pub(super) fn write_bands(
        &self,
        dst: VAddr,
        rows: &Rows,
        bands: Vec<Range<u64>>,
        write: impl Fn([u64; 2], Rows) -> Result<()>,
    ) -> Result<Option<Submission<'_>>> {
        self.secure(dst, &Rows::single(rows.extents()[0]), true)?;
        let write = |band: &Range<u64>| {
            let (starts, band) = band_of(rows, band);
            write(starts, band)
        };
        match run_in_turn(bands.into_iter(), write) {
            None => Ok(None),
            Some(Rest { error, has_begun: false, .. }) => Err(error),
            Some(Rest { error, parts, .. }) => {
                let starts =
                    parts.into_iter().flatten().map(|row| dst.get() + row * rows.dst_pitch_bytes);
                let rest = Vec::from_iter(starts.map(|start| start..start + rows.width_bytes));
                self.break_off(&rest, "a write", &error).map(Some)
            }
        }
    }
}
