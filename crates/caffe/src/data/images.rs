//! Image files as Caffe's records: planes of bytes, with blue first.

use std::io::Cursor;

use image::codecs::jpeg::JpegEncoder;
use image::imageops::interpolate_bilinear;
use image::{DynamicImage, GrayImage, ImageBuffer, ImageFormat, Luma, Pixel};
use vaddr::Result;

use super::formats::{MAX_PIXELS, Stored};
use crate::files::proto::Datum;
use crate::{invalid, require};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Colours {
    /// One channel for gray, three for colour, and four with transparency.
    AsStored,
    Gray,
    Bgr,
}

#[derive(Clone, Copy)]
pub struct Decoding {
    colours: Colours,
    /// The height and the width.
    size: Option<[u32; 2]>,
}

impl Decoding {
    /// Sides of 0 keep each image's own.
    pub fn new(colours: Colours, height: u32, width: u32) -> Result<Self> {
        require!(
            (height == 0) == (width == 0),
            "give both the new height and the new width, or neither"
        );
        require!(
            u64::from(height) * u64::from(width) <= MAX_PIXELS,
            "an image may have at most {MAX_PIXELS} pixels"
        );
        Ok(Self { colours, size: (height > 0).then_some([height, width]) })
    }

    /// Refuses a file that lacks a part of its image.
    pub fn decode(&self, file: &[u8]) -> Result<DynamicImage> {
        let stored = Stored::read(file)?;
        require!(!stored.is_truncated, "it is truncated");
        Ok(self.apply(stored))
    }

    /// The result follows OpenCV, which Caffe uses: in the orientation, the weights of gray, and resizing without a blur.
    pub fn apply(&self, Stored { mut image, orientation, .. }: Stored) -> DynamicImage {
        if self.colours != Colours::AsStored {
            image.apply_orientation(orientation);
        }
        image = with_high_bytes(image);
        match (self.colours, image.color().has_color(), image.color().has_alpha()) {
            (Colours::AsStored, _, true) => self.resized(image.into_rgba8()).into(),
            (Colours::Bgr, ..) | (Colours::AsStored, true, _) => {
                self.resized(image.into_rgb8()).into()
            }
            (_, false, _) => self.resized(image.into_luma8()).into(),
            (Colours::Gray, true, _) => {
                let image = image.into_rgb8();
                let gray = |x, y| {
                    let [red, green, blue] = image[(x, y)].0.map(u32::from);
                    Luma([((299 * red + 587 * green + 114 * blue + 500) / 1000) as u8])
                };
                self.resized(GrayImage::from_fn(image.width(), image.height(), gray)).into()
            }
        }
    }

    /// A file that holds `image`, which was decoded from `file`.
    pub fn encode(&self, image: &DynamicImage, file: Vec<u8>) -> Result<Vec<u8>> {
        // OpenCV's releases disagree on the other formats, and Caffe refuses 16 bits, which never equal `image`.
        let format = image::guess_format(&file).map_err(invalid)?;
        if self.size.is_none()
            && matches!(format, ImageFormat::Jpeg | ImageFormat::Png | ImageFormat::Bmp)
            && Stored::read(&file)?.image == *image
        {
            return Ok(file);
        }
        let mut encoded = Vec::new();
        let written = if format == ImageFormat::Jpeg {
            image.write_with_encoder(JpegEncoder::new_with_quality(&mut encoded, 95))
        } else {
            image.write_to(&mut Cursor::new(&mut encoded), ImageFormat::Png)
        };
        written.map(|()| encoded).map_err(invalid)
    }

    fn resized<P: Pixel<Subpixel = u8>>(
        &self,
        image: ImageBuffer<P, Vec<u8>>,
    ) -> ImageBuffer<P, Vec<u8>> {
        let Some([height, width]) = self.size else { return image };
        let source = |at: u32, old: u32, new: u32| {
            ((at as f32 + 0.5) * old as f32 / new as f32 - 0.5).clamp(0.0, (old - 1) as f32)
        };
        ImageBuffer::from_fn(width, height, |x, y| {
            let (x, y) = (source(x, image.width(), width), source(y, image.height(), height));
            interpolate_bilinear(&image, x, y).expect("the point is within the image")
        })
    }
}

/// OpenCV drops the low byte of a 16-bit sample, where `image` would round.
fn with_high_bytes(mut image: DynamicImage) -> DynamicImage {
    let samples: &mut [u16] = match &mut image {
        DynamicImage::ImageLuma16(buffer) => buffer,
        DynamicImage::ImageLumaA16(buffer) => buffer,
        DynamicImage::ImageRgb16(buffer) => buffer,
        DynamicImage::ImageRgba16(buffer) => buffer,
        _ => &mut [],
    };
    // A sample with two equal bytes rounds to that byte.
    samples.iter_mut().for_each(|sample| *sample = (*sample >> 8) * 0x101);
    image
}

/// `image` comes from [`Decoding::decode`].
pub fn datum_of(image: &DynamicImage, label: i32) -> Datum {
    let (channels, mut planes) =
        (usize::from(image.color().channel_count()), Vec::with_capacity(image.as_bytes().len()));
    for &channel in if channels == 1 { &[0][..] } else { &[2, 1, 0, 3][..channels] } {
        planes.extend(image.as_bytes().chunks_exact(channels).map(|pixel| pixel[channel]));
    }
    let [channels, height, width] =
        [channels as u32, image.height(), image.width()].map(|len| Some(len as i32));
    Datum { channels, height, width, data: Some(planes), label: Some(label), ..Datum::default() }
}
