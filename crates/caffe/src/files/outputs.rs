//! Output files, which get their names together once all of them are whole.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};

use tempfile::TempPath;
use vaddr::{Error, Result};

use super::temporary::{TemporaryFolder, delay_abandoning};
use super::{folder_of, in_file};
use crate::require;

/// Files that are being written in hidden folders beside their destinations. Nothing is replaced before
/// [`commit`](Outputs::commit), and dropping them leaves no trace.
#[derive(Debug, Default)]
pub struct Outputs {
    /// By the folder that each lies in.
    folders: HashMap<PathBuf, TemporaryFolder>,
    files: Vec<Output>,
}

#[derive(Debug)]
struct Output {
    draft: PathBuf,
    destination: PathBuf,
    delivery: Delivery,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Delivery {
    Replace,
    /// The destination must not exist.
    Create,
    /// The destination is a device or a pipe, such as `/dev/stdout`, which a rename would destroy.
    Copy,
}

/// The absolute path without links that writing to `path` would reach, once its missing folders were made.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let missing = match path.canonicalize() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => error,
        resolved => return resolved,
    };
    if let Ok(target) = path.read_link() {
        return resolve(&folder_of(path).join(target));
    }
    match path.components().next_back() {
        Some(Component::Normal(name)) => {
            // After a missing folder and a `..`, the name may exist after all.
            let joined = resolve(folder_of(path))?.join(name);
            Ok(joined.canonicalize().unwrap_or(joined))
        }
        Some(Component::ParentDir) => Ok(folder_of(&resolve(folder_of(path))?).to_owned()),
        _ => Err(missing),
    }
}

/// Whether `path` is a device or a pipe, where writing replaces nothing.
pub fn is_stream(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir())
}

impl Outputs {
    /// Returns an empty file to write in place of `path`. A link at `path` is followed, and missing folders are made
    /// at the commit.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if `path` is a folder or a read-only file, and `Io` if its folder cannot be written.
    pub fn add(&mut self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        let delivery = if is_stream(path) { Delivery::Copy } else { Delivery::Replace };
        self.draft(path, delivery).map_err(in_file(path))
    }

    /// Adds a file with its contents.
    ///
    /// # Errors
    ///
    /// Those of [`Outputs::add`].
    pub fn write(&mut self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
        fs::write(self.add(&path)?, bytes).map_err(|error| in_file(path.as_ref())(error.into()))
    }

    /// As [`Outputs::add`], for a file that must not replace another.
    pub(crate) fn add_new(&mut self, path: &Path) -> Result<PathBuf> {
        self.draft(path, Delivery::Create).map_err(in_file(path))
    }

    fn draft(&mut self, path: &Path, delivery: Delivery) -> Result<PathBuf> {
        let cannot_write = |error: io::Error| {
            Error::from(error)
                .context(format_args!("cannot write in {}", folder_of(path).display()))
        };
        if delivery == Delivery::Copy {
            let name = self.files.len().to_string();
            let draft = self.create(&std::env::temp_dir().join(name))?;
            self.files.push(Output { draft: draft.clone(), destination: path.into(), delivery });
            return Ok(draft);
        }
        let destination = resolve(path).map_err(cannot_write)?;
        require!(
            !destination.is_dir() && !path.as_os_str().as_encoded_bytes().ends_with(b"/"),
            "it is a folder, and the name of a file is needed"
        );
        require!(
            !destination.metadata().is_ok_and(|old| old.permissions().readonly()),
            "it is read-only, so it is not replaced"
        );
        let draft = self.create(&destination).map_err(cannot_write)?;
        self.files.retain(|output| output.destination != destination);
        self.files.push(Output { draft: draft.clone(), destination, delivery });
        Ok(draft)
    }

    /// The draft has the name and the missing folders of the absolute `path`, so a name that the file system refuses fails now.
    fn create(&mut self, path: &Path) -> io::Result<PathBuf> {
        let parent = path.ancestors().skip(1).find(|it| it.exists());
        let parent = parent.ok_or(io::ErrorKind::NotFound)?;
        let folder = match self.folders.entry(parent.to_owned()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(TemporaryFolder::new_in(parent)?),
        };
        let draft = folder.contents().join(path.strip_prefix(parent).expect("it is an ancestor"));
        let _guard = delay_abandoning();
        fs::create_dir_all(folder_of(&draft))?;
        File::create(&draft).map(|_| draft)
    }

    /// Gives the files their names, in the order in which they were added.
    ///
    /// # Errors
    ///
    /// `Io` with the path.
    pub fn commit(self) -> Result<()> {
        let each = |step: fn(&Output) -> io::Result<()>| {
            self.files.iter().try_for_each(|output| {
                step(output).map_err(|error| in_file(&output.destination)(error.into()))
            })
        };
        each(Output::prepare)?;
        let _guard = delay_abandoning();
        each(Output::rename)
    }
}

impl Output {
    /// Does the part of a commit that is slow or likely to fail.
    fn prepare(&self) -> io::Result<()> {
        let mut draft = File::options().read(true).write(true).open(&self.draft)?;
        if self.delivery == Delivery::Copy {
            return io::copy(&mut draft, &mut File::create(&self.destination)?).map(drop);
        }
        if let Ok(old) = self.destination.metadata() {
            // Some file systems have no permissions to keep.
            let _ = draft.set_permissions(old.permissions());
        }
        draft.sync_all()?;
        fs::create_dir_all(folder_of(&self.destination))
    }

    fn rename(&self) -> io::Result<()> {
        match self.delivery {
            Delivery::Replace => fs::rename(&self.draft, &self.destination),
            Delivery::Create => {
                Ok(TempPath::try_from_path(&self.draft)?.persist_noclobber(&self.destination)?)
            }
            Delivery::Copy => Ok(()),
        }
    }
}
