//! Caffe's files: text definitions, binary weights, and folders of arrays.

mod arrays;
mod definition;
mod layer_kind;
mod outputs;
mod refusals;
mod temporary;
mod text;
mod unknown;
mod uses;
mod weights;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use prost::Message;
use vaddr::{Error, Result};

pub use arrays::{array_path, array_paths, write_arrays};
pub use definition::upgraded;
pub use layer_kind::LayerKind;
pub use outputs::Outputs;
pub use refusals::Refusals;
pub use temporary::abandon_outputs;
pub use text::read_text;
pub use uses::FileUses;
pub use weights::{blob_of, read_weights, shape_of, values_of};

use crate::{invalid, not_implemented, require};

#[allow(clippy::all, reason = "generated")]
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/caffe.rs"));
}

/// Protobuf's own limit, and so Caffe's.
pub const MAX_BINARY_BYTES: u64 = i32::MAX as u64;

/// Names `path` in an error.
pub fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |error| error.context(path.display())
}

pub fn read_bytes(path: &Path, most_bytes: u64) -> Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    let mut len_bytes = file.metadata()?.len();
    if len_bytes <= most_bytes {
        // A pipe states no size.
        len_bytes = file.take(most_bytes + 1).read_to_end(&mut bytes)? as u64;
    }
    require!(len_bytes <= most_bytes, "it is larger than the limit of {most_bytes} bytes");
    Ok(bytes)
}

/// A text file, whose lines end in `\n` or `\r\n`. Without a byte order mark its bytes stay as they are, since names of
/// files need not be UTF-8.
pub fn read_lines(path: &Path, most_bytes: u64) -> Result<Vec<u8>> {
    let mut text = read_bytes(path, most_bytes)?;
    if let Some((encoding, _)) = encoding_rs::Encoding::for_bom(&text) {
        text = encoding.decode(&text).0.into_owned().into_bytes();
    }
    Ok(if text.contains(&b'\n') { text } else { text.replace("\r", "\n") })
}

/// The path that a file spells with `bytes`. On Unix, any bytes are kept.
pub fn path_of(bytes: &[u8]) -> PathBuf {
    bytes.to_path_lossy().into_owned()
}

pub fn read_net(path: &Path) -> Result<proto::NetParameter> {
    upgraded(read_text(path, "NetParameter")?).map_err(in_file(path))
}

/// `kind` is the expected type of file, such as `.caffemodel`.
pub fn read_binary<M: Message + Default>(path: &Path, kind: &str) -> Result<M> {
    let read = || {
        let bytes = read_bytes(path, MAX_BINARY_BYTES)?;
        if bytes.starts_with(b"\x89HDF") {
            return Err(not_implemented("the HDF5 format"));
        }
        M::decode(&bytes[..]).map_err(|error| {
            invalid(format_args!("it is truncated, damaged or no {kind} file ({error})"))
        })
    };
    read().map_err(in_file(path))
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn encode(message: &impl Message) -> Result<Vec<u8>> {
    let len_bytes = message.encoded_len() as u64;
    require!(len_bytes <= MAX_BINARY_BYTES, "{len_bytes} bytes are more than protobuf allows");
    Ok(message.encode_to_vec())
}
