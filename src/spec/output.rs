//! The files of `log=`, `trace=` and `report=`. Many processes may inherit one path, and none loses its output to another.
//!
//! A writer holds its file's lock, so a process that runs beside it takes another name. One that starts later cannot be
//! told from a rerun, whose user expects the name that was given. So it takes that name, and keeps the old contents.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use fs4::fs_std::FileExt;
use parking_lot::Mutex;

use crate::error::{DeviceId, Error, Result};

/// The files that devices have had, each with its process, since a forked child inherits this.
static TAKEN: Mutex<BTreeSet<(u32, PathBuf)>> = Mutex::new(BTreeSet::new());

pub(crate) struct Output {
    pub path: PathBuf,
    pub file: File,
    /// Whether other writers may have it too, as they may a pipe. It can then only be appended to.
    pub is_shared: bool,
}

impl Output {
    /// Opens `path` as an empty file. If another device of this process has had it, the name gets this device's number,
    /// as in `run.dev2.csv`. If another process has it now, the name gets this one's id, as in `run.pid4711.csv`.
    pub fn create(mut path: PathBuf, device: DeviceId) -> Result<Self> {
        let failure = |error: io::Error, path: &Path| {
            Error::from(error).context(format_args!("cannot create {}", path.display()))
        };
        if is_stream(&path) {
            let file =
                File::options().append(true).open(&path).map_err(|error| failure(error, &path))?;
            return Ok(Self { path, file, is_shared: true });
        }
        let (mut taken, process) = (TAKEN.lock(), std::process::id());
        loop {
            let key = || path.canonicalize().map(|file| (process, file));
            if key().is_ok_and(|key| taken.contains(&key)) {
                path = tagged(&path, &format!("dev{}", device.0));
            } else if let Some(file) = claim(&path).map_err(|error| failure(error, &path))? {
                taken.extend(key());
                return Ok(Self { path, file, is_shared: false });
            } else {
                path = tagged(&path, &format!("pid{process}"));
            }
        }
    }
}

/// Whether all writers share `path`: a pipe, a device, or one of the process's descriptors, even if that leads to a file.
fn is_stream(path: &Path) -> bool {
    let descriptors = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"];
    descriptors.iter().any(|start| path.starts_with(start))
        || path.metadata().is_ok_and(|found| !found.is_file())
}

/// Locks and empties the file. `None` means that another process has it.
fn claim(path: &Path) -> io::Result<Option<File>> {
    let (file, is_new) = match File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            (File::options().write(true).create(true).truncate(false).open(path)?, false)
        }
        created => (created?, true),
    };
    // Some clusters' file systems have no locks. There only a new file is known to have no other writer.
    if !file.try_lock_exclusive().unwrap_or(is_new) {
        return Ok(None);
    }
    if file.metadata()?.len() > 0 {
        keep_contents(path)?;
        file.set_len(0)?;
    }
    Ok(Some(file))
}

/// Copies the file to the first free name of `run.old1.csv`, `run.old2.csv` and so on. Renaming it would take the lock
/// along, and break a link.
fn keep_contents(path: &Path) -> io::Result<()> {
    for number in 1_u64.. {
        let kept = tagged(path, &format!("old{number}"));
        let copied = match File::create_new(&kept) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
            created => created
                .and_then(|_| fs::copy(path, &kept).inspect_err(|_| _ = fs::remove_file(&kept))),
        };
        return copied.map(drop).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot keep its contents in {}: {error}", kept.display()),
            )
        });
    }
    unreachable!("a folder has fewer files than that")
}

/// Puts `tag` in front of the extension.
fn tagged(path: &Path, tag: &str) -> PathBuf {
    let mut extension = OsString::from(tag);
    extension.extend(path.extension().into_iter().flat_map(|old| [".".as_ref(), old]));
    path.with_extension(extension)
}
