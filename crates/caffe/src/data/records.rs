//! The records from which a layer makes its batches.

use vaddr::Result;

use crate::files::proto::Datum;

/// At least one image with its label.
pub trait Records: Send {
    fn count(&self) -> u64;

    /// A record whose pixels are decoded. An error does not name it.
    fn read(&mut self, index: u64) -> Result<Datum>;

    /// The words that lead a user to a record.
    fn name(&self, index: u64) -> String;
}
