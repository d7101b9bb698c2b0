//! Images with labels: making databases of them, reading them, and preparing batches.

mod convert;
mod database;
mod feed;
mod formats;
mod idx;
mod images;
mod list;
mod lmdb;
mod records;
mod transform;

pub use convert::{ConvertOptions, convert_images};
pub use database::Database;
pub use feed::{Feed, Feeds, Schedule};
pub use idx::convert_idx;
pub use images::{Colours, Decoding};
pub use list::ImageList;
pub use records::Records;
