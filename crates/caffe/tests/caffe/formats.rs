//! The pixels of each image format. The expected values are those of OpenCV 4.6.

use std::io::Cursor;

use image::{DynamicImage, GrayImage, ImageBuffer, ImageFormat, Luma, Rgb, RgbImage};
use prost::Message;
use vaddr::ErrorKind::InvalidInput;
use vaddr_caffe::Phase;

use crate::data::{database, next, reader};
use crate::images::{convert, listed};
use crate::{Folder, assert_refused};

#[derive(Message)]
struct EncodedDatum {
    #[prost(bytes, tag = "4")]
    data: Vec<u8>,
    #[prost(bool, tag = "7")]
    encoded: bool,
}

fn bytes_of(values: Vec<f32>) -> Vec<u8> {
    values.into_iter().map(|value| value as u8).collect()
}

/// The planes that a Data layer makes of a record that holds `file`.
fn as_stored(file: &[u8]) -> Vec<u8> {
    let folder = database(&[EncodedDatum { data: file.into(), encoded: true }.encode_to_vec()]);
    bytes_of(next(&mut reader(&folder, 1, "", Phase::Test).unwrap(), "x"))
}

/// The planes that ImageData makes of `file`, which `convert` must store too.
#[track_caller]
fn from_list(file: &[u8], is_color: bool) -> Vec<u8> {
    let folder = Folder::new();
    folder.write("image", file);
    let stored = [false, true].map(|encoded| {
        convert(&folder, "image 0", |it| (it.gray, it.encoded) = (!is_color, encoded)).unwrap();
        next(&mut reader(&folder, 1, "", Phase::Test).unwrap(), "x")
    });
    let found = next(&mut listed(&folder, &format!("is_color: {is_color}")).unwrap(), "x");
    assert_eq!(stored, [&found[..]; 2]);
    bytes_of(found)
}

fn saved(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// One row of `width` pixels, whose tags are shorts.
fn tiff(width: u16, tags: &[(u16, &[u16])], samples: &[u8]) -> Vec<u8> {
    let (width, len) = ([width], [samples.len() as u16]);
    let mut tags = [&[(256, &width[..]), (257, &[1]), (273, &[8]), (279, &len)], tags].concat();
    tags.sort();
    let mut data = samples.to_vec();
    let mut directory = (tags.len() as u16).to_le_bytes().to_vec();
    for (tag, values) in tags {
        let mut value = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
        if value.len() > 4 {
            let offset = 8 + data.len() as u32;
            data.append(&mut value);
            value.extend(offset.to_le_bytes());
        }
        value.resize(4, 0);
        directory.extend([tag, 3, values.len() as u16, 0].map(u16::to_le_bytes).concat());
        directory.extend(value);
    }
    [&b"II*\0"[..], &(8 + data.len() as u32).to_le_bytes(), &data, &directory, &[0; 4]].concat()
}

/// One row of two pixels.
fn png(depth: png::BitDepth, colour: png::ColorType, transparent: &[u8], row: &[u8]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, 2, 1);
    encoder.set_depth(depth);
    encoder.set_color(colour);
    if !transparent.is_empty() {
        encoder.set_trns(transparent);
    }
    encoder.write_header().unwrap().write_image_data(row).unwrap();
    file
}

#[test]
fn only_a_pnm_in_text_with_eight_bits_is_stretched_to_its_maximum() {
    let grays: [(&[u8], [u8; 4]); 9] = [
        (b"P5 4 1 20\n\x00\x01\x07\x14", [0, 1, 7, 20]),
        (b"P5 4 1 1\n\x00\x01\x01\x00", [0, 1, 1, 0]),
        (b"P5 4 1 1023\n\x00\xff\x01\x00\x02\xff\x03\xff", [0, 1, 2, 3]),
        (b"P5 4 1 65535\n\x00\xff\x01\xff\x80\x00\xff\x00", [0, 1, 128, 255]),
        (b"P2\n# a comment\n4 1 20 0 1 7 21\n", [0, 12, 89, 255]),
        (b"P2 4 1 1023 255 256 767 1023\n", [0, 1, 2, 3]),
        (b"P1 4 1 0 1 1 0\n", [255, 0, 0, 255]),
        (b"P4 4 1\n\x60", [255, 0, 0, 255]),
        (
            b"P7\nWIDTH 4\nHEIGHT 1\nDEPTH 1\nMAXVAL 20\nTUPLTYPE GRAYSCALE\nENDHDR\n\x00\x01\x07\x14",
            [0, 1, 7, 20],
        ),
    ];
    for (file, expected) in grays {
        assert_eq!([from_list(file, false), as_stored(file)], [expected; 2]);
        assert_eq!(from_list(file, true), expected.repeat(3));
    }
    assert_eq!(from_list(b"P6 1 1 20\n\x01\x07\x14", true), [20, 7, 1]);
    assert_eq!(from_list(b"P6 1 1 1023\n\x01\xff\x02\x00\x03\xff", true), [3, 2, 1]);
    assert_eq!(from_list(b"P3 1 1 20 1 7 20\n", true), [255, 89, 12]);
}

#[test]
fn sixteen_bits_keep_their_high_byte_except_in_a_colour_tiff() {
    let gray = ImageBuffer::from_pixel(1, 1, Luma([0x01ffu16]));
    let colour = ImageBuffer::from_pixel(1, 1, Rgb([0x01ffu16, 0x8000, 0xff00]));
    for (format, expected) in
        [(ImageFormat::Png, [255, 128, 1]), (ImageFormat::Tiff, [254, 128, 2])]
    {
        assert_eq!(from_list(&saved(gray.clone(), format), false), [1]);
        assert_eq!(from_list(&saved(colour.clone(), format), true), expected);
    }
}

#[test]
fn an_encoded_gray_image_has_one_channel() {
    use png::{BitDepth, ColorType};

    let gray = GrayImage::from_pixel(2, 1, Luma([85]));
    for format in [ImageFormat::Bmp, ImageFormat::Png, ImageFormat::Tiff, ImageFormat::Jpeg] {
        assert_eq!(as_stored(&saved(gray.clone(), format)), [85, 85], "{format:?}");
    }
    for file in [
        png(BitDepth::Two, ColorType::Grayscale, &[0, 1], &[0b0110_0000]),
        png(BitDepth::Eight, ColorType::Grayscale, &[0, 85], &[85, 170]),
        png(BitDepth::Sixteen, ColorType::Grayscale, &[85, 255], &[85, 255, 170, 0]),
        tiff(2, &[(258, &[8, 8]), (262, &[1]), (277, &[2]), (338, &[2])], &[85, 9, 170, 9]),
    ] {
        assert_eq!(as_stored(&file), [85, 170]);
    }
    // OpenCV spreads gray over the colours where a PNG has an alpha channel, and a BMP of 24 bits is in colour.
    let with_alpha = png(BitDepth::Eight, ColorType::GrayscaleAlpha, &[], &[85, 1, 170, 2]);
    assert_eq!(as_stored(&with_alpha), [85, 170, 85, 170, 85, 170, 1, 2]);
    assert_eq!(as_stored(&saved(DynamicImage::from(gray).into_rgb8(), ImageFormat::Bmp)), [85; 6]);
}

#[test]
fn a_tiff_may_have_a_palette_alpha_ycbcr_or_a_turn() {
    let palette = Vec::from_iter((0..768).map(|at: u16| (at % 256 + 10 * (at / 256)) % 256 * 257));
    let indexed = tiff(2, &[(258, &[8]), (262, &[3]), (320, &palette)], &[1, 200]);
    assert_eq!(from_list(&indexed, true), [21, 220, 11, 210, 1, 200]);
    let with_alpha = [(258, &[8; 4][..]), (262, &[2]), (277, &[4]), (338, &[2])];
    assert_eq!(from_list(&tiff(1, &with_alpha, &[30, 7, 13, 138]), true), [7, 4, 16]);
    let ycbcr = [(258, &[8; 3][..]), (262, &[6]), (277, &[3]), (530, &[1, 1])];
    assert_eq!(from_list(&tiff(1, &ycbcr, &[100, 128, 178]), true), [100, 64, 170]);
    let turned = tiff(2, &[(258, &[8]), (262, &[1]), (274, &[3])], &[1, 2]);
    assert_eq!([from_list(&turned, false), as_stored(&turned)], [[2, 1]; 2]);
}

fn noise() -> RgbImage {
    let mut random = fastrand::Rng::with_seed(1);
    RgbImage::from_fn(24, 24, |_, _| Rgb([(); 3].map(|()| random.u8(..))))
}

#[test]
fn a_truncated_image_is_refused_in_every_format() {
    use ImageFormat::{Bmp, Jpeg, Png, Pnm, Tiff};

    let folder = Folder::new();
    for format in [Jpeg, Png, Bmp, Tiff, Pnm] {
        let whole = saved(noise(), format);
        // The last 16 bytes of a PNG or a TIFF hold no pixel.
        for len in (0..whole.len() - 20).rev().step_by(97) {
            folder.write("cut", &whole[..len]);
            assert_refused(convert(&folder, "cut 0", |_| ()), InvalidInput, &["list:1: ", "cut"]);
        }
    }
    // A tool may have closed the cut file with the marker for its end.
    let jpeg = saved(noise(), Jpeg);
    for ending in [&b""[..], b"\xff\xd9"] {
        folder.write("cut", [&jpeg[..jpeg.len() - 200], ending].concat());
        assert_refused(listed(&folder, ""), InvalidInput, &["list:1: ", "truncated"]);
    }
}

#[test]
fn stray_bytes_leave_a_jpeg_whole_and_a_database_keeps_a_truncated_one() {
    let jpeg = saved(noise(), ImageFormat::Jpeg);
    let expected = as_stored(&jpeg);
    let end = jpeg.len() - 2;
    for at in [20, end, jpeg.len()] {
        assert_eq!(from_list(&[&jpeg[..at], &[1; 9], &jpeg[at..]].concat(), true), expected);
    }
    let cut = as_stored(&jpeg[..jpeg.len() - 200]);
    assert!(cut[..24] == expected[..24] && cut != expected);
}
