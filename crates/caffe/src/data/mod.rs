//! Databases of images: making them, reading them, and preparing their records.

mod idx;
mod lmdb;
mod transform;

pub use idx::convert_idx;
pub use lmdb::Records;
pub use transform::Transform;
