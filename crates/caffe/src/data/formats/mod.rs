//! Image files, decoded to the samples and the channels that OpenCV gives Caffe.

mod jpeg;
mod pnm;
mod tiff;

use std::fmt::Display;
use std::io::Cursor;

use image::codecs::bmp::BmpDecoder;
use image::codecs::png::PngDecoder;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, Limits};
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
    pub fn read(file: &[u8]) -> Result<Self> {
        match image::guess_format(file) {
            Ok(ImageFormat::Jpeg) => jpeg::read(file),
            Ok(ImageFormat::Png) => read_png(file),
            Ok(ImageFormat::Bmp) => read_bmp(file),
            Ok(ImageFormat::Pnm) => pnm::read(file),
            Ok(ImageFormat::Tiff) => tiff::read(file),
            // `image` does not know the signatures of BigTIFF.
            _ if file.starts_with(b"II+\0") || file.starts_with(b"MM\0+") => tiff::read(file),
            _ => Err(unreadable("its first bytes are those of none of them")),
        }
    }

    fn decode(mut decoder: impl ImageDecoder) -> Result<Self> {
        check_size(decoder.dimensions())?;
        decoder.set_limits(Limits::default()).map_err(unreadable)?;
        let orientation = decoder.orientation().map_err(unreadable)?;
        let image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
        Ok(Self { image, orientation, is_truncated: false })
    }

    fn into_gray(self) -> Self {
        let is_16_bit = self.image.color().bytes_per_pixel() > self.image.color().channel_count();
        let image = if is_16_bit {
            self.image.into_luma16().into()
        } else {
            self.image.into_luma8().into()
        };
        Self { image, ..self }
    }
}

fn unreadable(cause: impl Display) -> Error {
    invalid(format_args!(
        "it is no JPEG, PNG, BMP, TIFF or PNM image that can be decoded ({})",
        cause.to_string().trim_end()
    ))
}

fn check_size((width, height): (u32, u32)) -> Result<()> {
    require!(
        (1..=MAX_PIXELS).contains(&(u64::from(height) * u64::from(width))),
        "it has {width} by {height} pixels, and the limit is {MAX_PIXELS}"
    );
    Ok(())
}

/// A gray PNG has one channel, even if one of its levels is marked as transparent.
fn read_png(file: &[u8]) -> Result<Stored> {
    /// The header has a fixed place, and this byte of it is 0 for gray without an alpha channel.
    const COLOUR_TYPE: usize = 25;
    let decoder = PngDecoder::with_limits(Cursor::new(file), Limits::default());
    let stored = Stored::decode(decoder.map_err(unreadable)?)?;
    Ok(if file.get(COLOUR_TYPE) == Some(&0) { stored.into_gray() } else { stored })
}

/// BMP stores gray as a palette of grays.
fn read_bmp(file: &[u8]) -> Result<Stored> {
    let decoder = BmpDecoder::new(Cursor::new(file)).map_err(unreadable)?;
    let is_gray = decoder.get_palette().is_some_and(|palette| {
        palette.iter().all(|&[red, green, blue]| red == green && green == blue)
    });
    let stored = Stored::decode(decoder)?;
    Ok(if is_gray { stored.into_gray() } else { stored })
}
