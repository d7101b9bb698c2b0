//! NumPy's `.npy` files.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::Path;

use ndarray::ArrayD;
use ndarray_npy::npy::header::Header;
use ndarray_npy::{ReadNpyExt, ReadableElement, WriteNpyExt};
use vaddr::{Error, ErrorKind, Result};

use super::Tensor;
use crate::context::Context;
use crate::element::Element;
use crate::layout::Layout;

const MAGIC: &[u8] = b"\x93NUMPY";

/// A header of plain numbers takes about 128 bytes, and has two brackets.
const MAX_HEADER_BYTES: usize = 4096;

impl<T: Element> Tensor<T> {
    /// Reads a file of integers, booleans, `float32` or `float64`, in either order and endianness.
    ///
    /// Other types than `T` are converted. A float `T` rounds; for an integer `T`, a value that it
    /// cannot hold is an error.
    pub fn read_npy(context: &Context, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read(path)
            .and_then(|array| Self::from_ndarray(context, &array))
            .map_err(|error| error.context(path.display()))
    }

    /// Writes a file, in row-major order.
    pub fn write_npy(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, array) = (path.as_ref(), self.to_ndarray()?);
        let write = || -> Result<()> {
            let mut file = BufWriter::new(File::create(path)?);
            array
                .write_npy(&mut file)
                .map_err(|error| Error::new(ErrorKind::Io, error.to_string()))?;
            Ok(file.flush()?)
        };
        write().map_err(|error| error.context(path.display()))
    }
}

/// Like [`Tensor::read_npy`], into host memory: the shape, and the elements in row-major order.
///
/// # Errors
///
/// `Io` or `InvalidInput`, with the path and the cause.
pub fn read_npy<T: Element>(path: impl AsRef<Path>) -> Result<(Vec<usize>, Vec<T>)> {
    let array = read(path.as_ref()).map_err(|error| error.context(path.as_ref().display()))?;
    Ok((array.shape().to_vec(), array.iter().copied().collect()))
}

/// The size is checked against the file's before anything is allocated for it.
fn read<T: Element>(path: &Path) -> Result<ArrayD<T>> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    (&mut file).take(MAX_HEADER_BYTES as u64).read_to_end(&mut bytes)?;
    let (header, header_bytes) = parse_header(&bytes)?;
    let (shape, descriptor) =
        (&header.shape, header.type_descriptor.as_string().map_or("a record", String::as_str));
    let len = Layout::dense(shape)?.len();

    macro_rules! by_type {
        ($($code:literal: $stored:ty => $convert:expr,)*) => {
            match descriptor.trim_start_matches(['<', '>', '|', '=']) {
                $($code => {
                    let expected = (len as u64).saturating_mul(size_of::<$stored>() as u64);
                    file.take(expected.saturating_add(1)).read_to_end(&mut bytes)?;
                    check_size(shape, expected, (bytes.len() - header_bytes) as u64)?;
                    convert::<$stored, T>(&bytes, |value| $convert(value.into()))
                })*
                _ => Err(Error::invalid(format!("its type is {descriptor}; integers, float32 and float64 can be read"))),
            }
        };
    }
    by_type! {
        "f4": f32 => T::from_float,
        "f8": f64 => T::from_float,
        "b1": bool => T::from_integer,
        "u1": u8 => T::from_integer,
        "i1": i8 => T::from_integer,
        "u2": u16 => T::from_integer,
        "i2": i16 => T::from_integer,
        "u4": u32 => T::from_integer,
        "i4": i32 => T::from_integer,
        "u8": u64 => T::from_integer,
        "i8": i64 => T::from_integer,
    }
}

/// The parser trusts the header's length, and recurses at each bracket, so both are checked first.
fn parse_header(start: &[u8]) -> Result<(Header, usize)> {
    let end = match start.strip_prefix(MAGIC) {
        Some(&[1, _, a, b, ..]) => 10 + usize::from(u16::from_le_bytes([a, b])),
        Some(&[_, _, a, b, c, d, ..]) => {
            (u32::from_le_bytes([a, b, c, d]) as usize).saturating_add(12)
        }
        _ if start.starts_with(b"PK") => {
            return Err(Error::invalid("it is an .npz archive; unzip it first"));
        }
        _ => return Err(Error::invalid("it is no .npy file")),
    };
    let cut = || {
        Error::invalid(format!("its header is cut short, or longer than {MAX_HEADER_BYTES} bytes"))
    };
    let mut text = start.get(..end).ok_or_else(cut)?;
    if text[10..].iter().filter(|byte| b"([{".contains(byte)).count() > 3 {
        return Err(Error::invalid(
            "its type is a record; integers, float32 and float64 can be read",
        ));
    }
    let header = Header::from_reader(&mut text)
        .map_err(|error| Error::invalid(format!("its header is broken: {error}")))?;
    Ok((header, end))
}

fn check_size(shape: &[usize], expected: u64, found: u64) -> Result<()> {
    match found.cmp(&expected) {
        std::cmp::Ordering::Equal => Ok(()),
        std::cmp::Ordering::Less => Err(Error::invalid(format!(
            "the shape {shape:?} needs {expected} bytes, and it has {found}"
        ))),
        std::cmp::Ordering::Greater => Err(Error::invalid(format!(
            "it goes on after the {expected} bytes of the shape {shape:?}"
        ))),
    }
}

fn convert<Stored: ReadableElement + Copy + Display, T: Element>(
    file: &[u8],
    to_element: impl Fn(Stored) -> Option<T>,
) -> Result<ArrayD<T>> {
    let stored =
        ArrayD::<Stored>::read_npy(file).map_err(|error| Error::invalid(error.to_string()))?;
    if let Some(unfit) = stored.iter().find(|&&value| to_element(value).is_none()) {
        return Err(Error::invalid(format!(
            "{} cannot hold its value {unfit}",
            std::any::type_name::<T>()
        )));
    }
    Ok(stored.mapv(|value| to_element(value).unwrap_or(T::ZERO)))
}
