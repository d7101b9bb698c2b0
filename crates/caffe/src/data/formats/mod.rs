//! Image files, decoded to the samples and the channels that OpenCV gives Caffe.

mod jpeg;
mod pnm;
mod stored;
mod tiff;

use std::io::Cursor;

use image::codecs::bmp::BmpDecoder;
use image::codecs::png::PngDecoder;
use image::{ImageFormat, Limits};
use vaddr::Result;

pub use stored::{MAX_PIXELS, Stored};

use stored::unreadable;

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
