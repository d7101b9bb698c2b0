//! A decoded image, and the size limit and the error that all formats share.

use std::fmt::Display;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, Limits};
use vaddr::{Error, Result};

use crate::{invalid, require};

pub const MAX_PIXELS: u64 = 64 << 20;

/// The image of a file, with 8 or 16 bits in a sample.
pub struct Stored {
    pub image: DynamicImage,
    /// The turn that is yet to be applied.
    pub orientation: Orientation,
    /// Only a JPEG can be decoded in part.
    pub is_truncated: bool,
}

impl Stored {
    pub(super) fn decode(mut decoder: impl ImageDecoder) -> Result<Self> {
        check_size(decoder.dimensions())?;
        decoder.set_limits(Limits::default()).map_err(unreadable)?;
        let orientation = decoder.orientation().map_err(unreadable)?;
        let image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
        Ok(Self { image, orientation, is_truncated: false })
    }

    pub(super) fn into_gray(self) -> Self {
        let is_16_bit = self.image.color().bytes_per_pixel() > self.image.color().channel_count();
        let image = if is_16_bit {
            self.image.into_luma16().into()
        } else {
            self.image.into_luma8().into()
        };
        Self { image, ..self }
    }
}

pub fn unreadable(cause: impl Display) -> Error {
    invalid(format_args!(
        "it is no JPEG, PNG, BMP, TIFF or PNM image that can be decoded ({})",
        cause.to_string().trim_end()
    ))
}

pub fn check_size((width, height): (u32, u32)) -> Result<()> {
    require!(
        (1..=MAX_PIXELS).contains(&(u64::from(height) * u64::from(width))),
        "it has {width} by {height} pixels, and the limit is {MAX_PIXELS}"
    );
    Ok(())
}
