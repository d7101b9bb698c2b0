//! Lists of image files, each with its label.

mod parser;
mod rows;

use std::path::{Path, PathBuf};

use vaddr::Result;

use super::images::{Colours, Decoding, datum_of};
use super::records::Records;
use crate::files::proto::Datum;
use crate::files::{in_file, read_bytes, read_lines};
use crate::require;
use parser::Entry;

const MAX_LIST_BYTES: u64 = 1 << 30;
const MAX_IMAGE_BYTES: u64 = 256 << 20;

pub struct ImageList {
    path: PathBuf,
    pub entries: Vec<Entry>,
    pub decoding: Decoding,
}

impl ImageList {
    /// Every file must be there, so that a wrong name is refused before any work.
    pub fn read(path: &Path, root: &Path, decoding: Decoding) -> Result<Self> {
        let text = read_lines(path, MAX_LIST_BYTES).map_err(in_file(path))?;
        require!(
            !text.contains(&0),
            "{}: this is a binary file, and a list of images is needed",
            path.display()
        );
        let entries = parser::parse(&text, root)
            .map_err(|(line, error)| error.context(format_args!("{}:{line}", path.display())))?;
        require!(!entries.is_empty(), "{}: it lists no images", path.display());
        Ok(Self { path: path.to_owned(), entries, decoding })
    }

    /// The images of a list, or none if it is broken.
    pub fn files_in(path: &Path, root: &Path) -> Vec<PathBuf> {
        let list = Decoding::new(Colours::AsStored, 0, 0).and_then(|it| Self::read(path, root, it));
        list.into_iter().flat_map(|list| list.entries).map(|entry| entry.file).collect()
    }

    pub fn file(&self, index: u64) -> Result<Vec<u8>> {
        read_bytes(&self.entries[index as usize].file, MAX_IMAGE_BYTES)
    }
}

impl Records for ImageList {
    fn count(&self) -> u64 {
        self.entries.len() as u64
    }

    fn read(&mut self, index: u64) -> Result<Datum> {
        Ok(datum_of(&self.decoding.decode(&self.file(index)?)?, self.entries[index as usize].label))
    }

    fn name(&self, index: u64) -> String {
        let Entry { file, line, .. } = &self.entries[index as usize];
        format!("{}:{line}: {file:?}", self.path.display())
    }
}
