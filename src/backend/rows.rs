//! The shape of a two-dimensional copy.

/// The rows of a [two-dimensional copy](crate::Stream::copy_2d). All but the height is in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// The bytes to copy from each row.
    pub width_bytes: u64,
    /// The number of rows.
    pub height: u64,
    /// From the start of one row of the destination to that of the next. At least the width.
    pub dst_pitch_bytes: u64,
    /// The same for the source.
    pub src_pitch_bytes: u64,
}

impl Rows {
    /// The shape of a call that has one dimension.
    pub(crate) fn single(len_bytes: u64) -> Self {
        Self {
            width_bytes: len_bytes,
            height: 1,
            dst_pitch_bytes: len_bytes,
            src_pitch_bytes: len_bytes,
        }
    }

    /// The bytes from the first to the last of the destination, and of the source. Both saturate.
    pub fn extents(&self) -> [u64; 2] {
        [self.dst_pitch_bytes, self.src_pitch_bytes].map(|pitch| match self.height.checked_sub(1) {
            Some(steps) if self.width_bytes > 0 => {
                steps.saturating_mul(pitch).saturating_add(self.width_bytes)
            }
            _ => 0,
        })
    }
}
