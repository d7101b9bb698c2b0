//! JPEG. `image` hides that a file ends early, so this calls its decoder directly.

use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, RgbImage};
use vaddr::Result;
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::stored::{Stored, check_size, unreadable};

/// The decoder has no variant for a scan that a marker cuts short, only a message.
fn ends_early(error: &DecodeErrors) -> bool {
    error.is_recoverable_eof() || error.to_string().contains("Premature")
}

pub fn read(file: &[u8]) -> Result<Stored> {
    // Strict mode would refuse stray bytes between segments, which many photographs have.
    let options = DecoderOptions::default()
        .set_strict_mode(false)
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options);
    decoder.decode_headers().map_err(unreadable)?;
    let (width, height) = decoder.dimensions().expect("the headers are decoded");
    let (width, height) = (width as u32, height as u32);
    check_size((width, height))?;
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    let is_gray = decoder.input_colorspace() == Some(ColorSpace::Luma);

    let colours = if is_gray { ColorSpace::Luma } else { ColorSpace::RGB };
    let options = options.jpeg_set_out_colorspace(colours);
    // Only strict mode reports that a scan ends early. Its other complaints are about files that libjpeg reads too.
    decoder.set_options(options.set_strict_mode(true));
    let strict = decoder.decode();
    let is_truncated = strict.as_ref().is_err_and(ends_early);
    let samples =
        strict.or_else(|_| JpegDecoder::new_with_options(ZCursor::new(file), options).decode());
    let samples = samples.map_err(unreadable)?;
    let image = if is_gray {
        GrayImage::from_raw(width, height, samples).map(DynamicImage::from)
    } else {
        RgbImage::from_raw(width, height, samples).map(DynamicImage::from)
    };
    Ok(Stored {
        image: image.ok_or_else(|| unreadable("it has too few samples"))?,
        orientation: orientation.unwrap_or(Orientation::NoTransforms),
        is_truncated,
    })
}
