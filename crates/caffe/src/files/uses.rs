//! The files that a command reads and writes, which must be kept apart.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};

use file_id::{FileId, get_file_id};
use vaddr::Result;

use super::outputs::{Outputs, is_stream, resolve};
use super::temporary::remove_leftovers;
use crate::{invalid, require};

type Listing<'a> = Box<dyn Fn() -> Vec<PathBuf> + 'a>;

/// Checks a command's outputs, before its work begins, against its inputs and against each other. A file is recognised
/// under any spelling, and through symbolic and hard links.
#[derive(Default)]
pub struct FileUses<'a> {
    inputs: Vec<Listing<'a>>,
    /// Filled only once an output is found to exist, since a list can name a million images.
    input_ids: OnceCell<HashMap<FileId, PathBuf>>,
    /// Resolved.
    outputs: BTreeSet<PathBuf>,
}

impl<'a> FileUses<'a> {
    /// Adds inputs, which need not exist.
    pub fn read(&mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) {
        let paths: Vec<PathBuf> = paths.into_iter().map(Into::into).collect();
        self.read_lazily(move || paths.clone());
    }

    /// Adds inputs that take time to list.
    pub(crate) fn read_lazily(&mut self, list: impl Fn() -> Vec<PathBuf> + 'a) {
        self.inputs.push(Box::new(list));
        self.input_ids.take();
    }

    /// The input that writing to `output` would replace.
    pub(crate) fn input_at(&self, output: &Path) -> Option<&Path> {
        let id = resolve(output).and_then(get_file_id).ok()?;
        let inputs = self.input_ids.get_or_init(|| {
            let paths = self.inputs.iter().flat_map(|list| list());
            paths.filter_map(|path| Some((get_file_id(&path).ok()?, path))).collect()
        });
        inputs.get(&id).map(PathBuf::as_path)
    }

    /// Adds an output that is written in place, as a device's log is.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if it is an input or an earlier output.
    pub fn claim(&mut self, output: &Path) -> Result<()> {
        if is_stream(output) {
            return Ok(());
        }
        if let Some(input) = self.input_at(output) {
            return Err(invalid(format_args!(
                "the input {} would be overwritten by the output {}",
                input.display(),
                output.display()
            )));
        }
        // A path that does not resolve fails with a better message when it is written.
        let Ok(resolved) = resolve(output) else { return Ok(()) };
        // The paths that lie within a folder sort right after it.
        let next = self.outputs.range(resolved.clone()..).next();
        require!(
            !next.is_some_and(|other| other.starts_with(&resolved))
                && !resolved.ancestors().any(|folder| self.outputs.contains(folder)),
            "{} collides with another output of the command",
            output.display()
        );
        self.outputs.insert(resolved);
        Ok(())
    }

    /// Adds files that will be written through [`Outputs`], and checks that they are writable. Also removes the hidden
    /// folders that killed processes left on the way to them.
    ///
    /// # Errors
    ///
    /// Those of [`FileUses::claim`] and [`Outputs::add`].
    pub fn write(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        let (mut trial, mut swept) = (Outputs::default(), HashSet::new());
        for path in paths {
            let path = path.as_ref();
            self.claim(path)?;
            // A draft lies in the nearest folder that existed at its time, which may be any of these.
            for folder in resolve(path).unwrap_or_default().ancestors().skip(1) {
                if swept.insert(folder.to_owned()) {
                    remove_leftovers(folder);
                }
            }
            trial.add(path)?;
        }
        Ok(())
    }
}

impl fmt::Debug for FileUses<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileUses").field("outputs", &self.outputs).finish_non_exhaustive()
    }
}
