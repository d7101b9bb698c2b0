//! A user's file that a range starts with. Each read checks afterwards that the file is still as it was mapped.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

use super::system;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::{Arc, Weak, assert_may_wait};

/// The longest tick of the clock that dates files, where their times have fractions of a second and where they have none.
const FINE_TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);

/// The facts of a file by which a change is noticed.
#[derive(Clone, PartialEq, Eq)]
struct Stamp {
    len_bytes: u64,
    modified: Option<SystemTime>,
    /// The device and the inode.
    identity: [u64; 2],
    /// Unlike `modified` this time cannot be set back, but it also follows the file's names and permissions.
    changed: [i64; 2],
    links_and_permissions: [u64; 4],
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let (identity, changed, links_and_permissions) = {
            use std::os::unix::fs::MetadataExt;
            let it = metadata;
            let others = [it.nlink(), it.mode().into(), it.uid().into(), it.gid().into()];
            ([it.dev(), it.ino()], [it.ctime(), it.ctime_nsec()], others)
        };
        #[cfg(not(unix))]
        let (identity, changed, links_and_permissions) = Default::default();
        let (len_bytes, modified) = (metadata.len(), metadata.modified().ok());
        Self { len_bytes, modified, identity, changed, links_and_permissions }
    }

    /// A second write within one tick of the first would leave the same times, so this waits for the tick to end.
    fn await_next_tick(&self) {
        let Some(modified) = self.modified else { return };
        let is_coarse = modified.duration_since(UNIX_EPOCH).is_ok_and(|it| it.subsec_nanos() == 0);
        let tick = if is_coarse { COARSE_TICK } else { FINE_TICK };
        if let Ok(age) = modified.elapsed() {
            std::thread::sleep(tick.saturating_sub(age));
        }
    }
}

struct OpenFile {
    path: PathBuf,
    file: File,
    /// The latest stamp, and whether the path still led to the file then. `None` once the file has changed.
    known: Mutex<Option<(Stamp, bool)>>,
}

impl OpenFile {
    /// Renaming the file, deleting it and changing its permissions leave its contents, so those are no change.
    fn is_unchanged(&self) -> io::Result<bool> {
        let (new, mut known) = (Stamp::of(&self.file.metadata()?), self.known.lock());
        if let Some((old, was_at_path)) = known.take_if(|(old, _)| *old != new) {
            let is_at_path =
                self.path.metadata().is_ok_and(|it| Stamp::of(&it).identity == new.identity);
            let is_explained = old.links_and_permissions != new.links_and_permissions
                || !(was_at_path && is_at_path);
            if is_explained && (old.len_bytes, old.modified) == (new.len_bytes, new.modified) {
                *known = Some((new, is_at_path));
            }
        }
        Ok(known.is_some())
    }
}

/// A device's mapped files. A program may map each tensor of a file by itself, so those ranges share a descriptor.
#[derive(Default)]
pub(crate) struct OpenFiles(Mutex<Vec<Weak<OpenFile>>>);

impl OpenFiles {
    /// Opens the file, and checks that it has `len_bytes` at `offset`.
    pub fn open(&self, path: &Path, offset: u64, len_bytes: u64) -> Result<MappedFile> {
        let failed = |error: io::Error| Error::system(ErrorKind::Io, None, error);
        // Opening a pipe would wait for its writer.
        if !path.metadata().map_err(failed)?.is_file() {
            return Err(Error::invalid("it is not a regular file"));
        }
        let file = File::open(path).map_err(failed)?;
        let stamp = Stamp::of(&file.metadata().map_err(failed)?);
        if offset.checked_add(len_bytes).is_none_or(|end| end > stamp.len_bytes) {
            return Err(Error::invalid(format!("it has only {} bytes", stamp.len_bytes)));
        }
        stamp.await_next_tick();
        let mut all = self.0.lock();
        all.retain(|it| it.strong_count() > 0);
        let is_same = |it: &Arc<OpenFile>| {
            it.path == path && it.known.lock().as_ref().is_some_and(|it| it.0 == stamp)
        };
        let file = all.iter().filter_map(Weak::upgrade).find(is_same).unwrap_or_else(|| {
            let known = Mutex::new(Some((stamp, true)));
            let file = Arc::new(OpenFile { path: path.to_owned(), file, known });
            all.push(Arc::downgrade(&file));
            file
        });
        Ok(MappedFile { file, shift: offset })
    }
}

/// A file whose bytes are found by their addresses.
pub(crate) struct MappedFile {
    file: Arc<OpenFile>,
    /// A byte's offset in the file, less its address.
    shift: u64,
}

impl MappedFile {
    /// Gives the first mapped byte the address `base`.
    pub fn at(self, base: u64) -> Self {
        Self { shift: self.shift.wrapping_sub(base), ..self }
    }

    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn read(&self, addr: u64, bytes: &mut [u8]) -> Result<()> {
        assert_may_wait();
        let (mut file, offset) = (&self.file.file, addr.wrapping_add(self.shift));
        let read = file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(bytes));
        // A writer dates the file before it changes any byte, so a check after the read covers all that was read.
        let checked = self.file.is_unchanged().and_then(|is_unchanged| {
            if is_unchanged {
                return read;
            }
            Err(io::Error::other("it has been shortened or changed since it was mapped"))
        });
        checked.map_err(|error| {
            Error::system(
                ErrorKind::Io,
                Some(format!("cannot read {}", self.path().display())),
                error,
            )
        })
    }

    pub fn read_ahead(&self, Range { start, end }: Range<u64>) {
        let [start, end] = [start, end].map(|addr| addr.wrapping_add(self.shift));
        system::read_ahead(&self.file.file, start..end);
    }
}
