//! PBM, PGM, PPM and PAM. `image` stretches samples from the file's maximum to the full range. OpenCV leaves them as they
//! are, which label maps rely on, except in a text file of 8 bits.

use std::io::Read;

use image::DynamicImage;
use image::codecs::pnm::{
    ArbitraryHeader, ArbitraryTuplType, GraymapHeader, PixmapHeader, PnmDecoder, PnmHeader,
    SampleEncoding,
};
use vaddr::Result;

use super::stored::{Stored, unreadable};

/// `None` for black and white, whose bits do stand for the full range.
fn with_full_range(header: &PnmHeader) -> Option<PnmHeader> {
    let full = if header.maximal_sample() > 0xff { 0xffff } else { 0xff };
    if let Some(&gray) = header.as_graymap() {
        return Some(GraymapHeader { maxwhite: full, ..gray }.into());
    }
    if let Some(&colour) = header.as_pixmap() {
        return Some(PixmapHeader { maxval: full, ..colour }.into());
    }
    let any = header.as_arbitrary()?;
    match any.tupltype {
        Some(ArbitraryTuplType::BlackAndWhite | ArbitraryTuplType::BlackAndWhiteAlpha) => None,
        _ => Some(ArbitraryHeader { maxval: full, ..any.clone() }.into()),
    }
}

pub fn read(file: &[u8]) -> Result<Stored> {
    let (samples, header) = PnmDecoder::new(file).map_err(unreadable)?.into_inner();
    let Some(widened) = with_full_range(&header) else {
        return Stored::decode(PnmDecoder::new(file).map_err(unreadable)?);
    };
    let mut start = Vec::new();
    widened.write(&mut start)?;
    let mut stored = Stored::decode(PnmDecoder::new(start.chain(samples)).map_err(unreadable)?)?;
    if header.subtype().sample_encoding() == SampleEncoding::Ascii {
        let most = header.maximal_sample();
        let bytes: &mut [u8] = match &mut stored.image {
            DynamicImage::ImageLuma8(buffer) => buffer,
            DynamicImage::ImageRgb8(buffer) => buffer,
            _ => &mut [],
        };
        bytes.iter_mut().for_each(|byte| *byte = (u32::from(*byte).min(most) * 255 / most) as u8);
    }
    Ok(stored)
}
