//! The first page of a TIFF. `image` refuses palettes, YCbCr and gray with alpha, so those are converted here.

use std::io::Cursor;

use bstr::ByteSlice;
use image::codecs::tiff::TiffDecoder;
use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, RgbImage};
use tiff::ColorType;
use tiff::decoder::{Decoder, DecodingResult};
use tiff::tags::{ByteOrder, ExtraSamples, PhotometricInterpretation, Tag};
use vaddr::Result;

use super::stored::{Stored, check_size, unreadable};

type Tiff<'a> = Decoder<Cursor<&'a [u8]>>;

pub fn read(file: &[u8]) -> Result<Stored> {
    let mut tiff = Decoder::new(Cursor::new(file)).map_err(unreadable)?;
    let (width, height) = tiff.dimensions().map_err(unreadable)?;
    check_size((width, height))?;
    let pixels = width as usize * height as usize;
    let has_palette = number(&mut tiff, Tag::PhotometricInterpretation)
        == Some(PhotometricInterpretation::RGBPalette.to_u16());
    let image = match tiff.colortype() {
        _ if has_palette => {
            RgbImage::from_raw(width, height, through_palette(&mut tiff, file)?).map(Into::into)
        }
        Ok(ColorType::YCbCr(8)) => {
            let samples = interleaved(&mut tiff, 3 * pixels)?;
            let colours = samples.as_chunks().0.iter().flat_map(rgb_of);
            RgbImage::from_raw(width, height, colours.collect()).map(Into::into)
        }
        Ok(ColorType::Multiband { bit_depth: 8, num_samples: 2 }) => {
            let grays = interleaved(&mut tiff, 2 * pixels)?.into_iter().step_by(2);
            GrayImage::from_raw(width, height, grays.collect()).map(Into::into)
        }
        _ => Some(plain(&mut tiff, file)?),
    };
    let mut image: DynamicImage = image.ok_or_else(|| unreadable("it has too few samples"))?;
    // OpenCV turns a TIFF even when it is asked for the image as stored.
    let turn = number(&mut tiff, Tag::Orientation).and_then(|it| Orientation::from_exif(it as u8));
    image.apply_orientation(turn.unwrap_or(Orientation::NoTransforms));
    Ok(Stored { image, orientation: Orientation::NoTransforms, is_truncated: false })
}

fn number(tiff: &mut Tiff<'_>, tag: Tag) -> Option<u16> {
    tiff.find_tag_unsigned_vec(tag).ok()??.first().copied()
}

fn decode(file: &[u8]) -> Result<DynamicImage> {
    Ok(Stored::decode(TiffDecoder::new(Cursor::new(file)).map_err(unreadable)?)?.image)
}

/// Under OpenCV, libtiff rounds colours of 16 bits and multiplies them by their alpha.
fn plain(tiff: &mut Tiff<'_>, file: &[u8]) -> Result<DynamicImage> {
    Ok(match decode(file)? {
        DynamicImage::ImageRgb32F(_) | DynamicImage::ImageRgba32F(_) => {
            return Err(unreadable("its samples are floating-point numbers"));
        }
        image if image.color().has_alpha() => {
            let mut image = image.into_rgba8();
            if number(tiff, Tag::ExtraSamples) == Some(ExtraSamples::UnassociatedAlpha.to_u16()) {
                for [colours @ .., alpha] in image.pixels_mut().map(|pixel| &mut pixel.0) {
                    let weighted = |colour| (u16::from(colour) * u16::from(*alpha) + 127) / 255;
                    *colours = colours.map(|colour| weighted(colour) as u8);
                }
            }
            image.into()
        }
        image if image.color().has_color() => image.into_rgb8().into(),
        gray => gray,
    })
}

fn interleaved(tiff: &mut Tiff<'_>, len: usize) -> Result<Vec<u8>> {
    match tiff.read_image().map_err(unreadable)? {
        DecodingResult::U8(samples) if samples.len() == len => Ok(samples),
        _ => Err(unreadable("its samples are not interleaved bytes")),
    }
}

/// The conversion of JPEG, which is also TIFF's default.
fn rgb_of(&[luma, blue, red]: &[u8; 3]) -> [u8; 3] {
    let (luma, blue, red) = (f32::from(luma), f32::from(blue) - 128.0, f32::from(red) - 128.0);
    [1.402 * red, -0.344136 * blue - 0.714136 * red, 1.772 * blue]
        .map(|offset| (luma + offset).round() as u8)
}

/// The decoder refuses to read indices, so it gets a copy of the file that calls them gray.
fn through_palette(tiff: &mut Tiff<'_>, file: &[u8]) -> Result<Vec<u8>> {
    let palette = tiff.get_tag_u16_vec(Tag::ColorMap).map_err(unreadable)?;
    // The entry of the directory has its tag, the type SHORT, a count of 1, and then the value, whose low byte is wanted.
    let (entry, low_byte) = match tiff.byte_order() {
        ByteOrder::LittleEndian => ([6, 1, 3, 0, 1, 0, 0, 0, 3, 0], 8),
        ByteOrder::BigEndian => ([1, 6, 0, 3, 0, 0, 0, 1, 0, 3], 9),
    };
    let directory = tiff.ifd_pointer().map_or(0, |pointer| pointer.0 as usize);
    let found = file.get(directory..).and_then(|entries| entries.find(entry));
    let (Some(found), 768) = (found, palette.len()) else {
        return Err(unreadable("a palette needs 8 bits, in a classic TIFF"));
    };
    let mut as_gray = file.to_vec();
    as_gray[directory + found + low_byte] = PhotometricInterpretation::BlackIsZero.to_u16() as u8;
    // Some old writers store colours of 8 bits, where the format asks for 16.
    let shift = if palette.iter().all(|&level| level < 256) { 0 } else { 8 };
    let colour =
        |&index: &u8| [0, 256, 512].map(|at| (palette[at + usize::from(index)] >> shift) as u8);
    Ok(decode(&as_gray)?.into_luma8().iter().flat_map(colour).collect())
}
