//! Hidden folders, which hold outputs until they are whole.
//!
//! A folder's name ends in a checksum of its random part, which tells it from a user's folder from the moment that it exists.
//! The owning process holds a lock in the folder, so a folder whose lock is free was left by a process that has died.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use fs4::fs_std::FileExt;
use parking_lot::{Mutex, MutexGuard};
use sha2::{Digest, Sha256};

const PREFIX: &str = ".vaddr-";
const LOCK: &str = "lock";
const CONTENTS: &str = "new";

/// The folders that this process owns.
static OWNED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub struct TemporaryFolder {
    path: PathBuf,
    _lock: File,
}

fn name_of(random: &str) -> String {
    format!("{PREFIX}{random}-{:.16x}", Sha256::digest(random))
}

fn is_ours(name: &str) -> bool {
    let parts = name.strip_prefix(PREFIX).and_then(|rest| rest.split_once('-'));
    parts.is_some_and(|(random, _)| name == name_of(random))
}

/// The lock goes last, so that a process which is killed here leaves a folder that is still recognised.
fn remove(folder: &Path) -> io::Result<()> {
    let _ = fs::remove_dir_all(folder.join(CONTENTS));
    fs::remove_dir_all(folder)
}

impl TemporaryFolder {
    pub fn new_in(parent: &Path) -> io::Result<Self> {
        let mut owned = OWNED.lock();
        loop {
            let path = parent.join(name_of(&format!("{:016x}", fastrand::u64(..))));
            match fs::create_dir(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                created => created?,
            }
            // Until the folder is locked, another process may take it for a leftover and remove it.
            let lock = match File::create_new(path.join(LOCK)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened.inspect_err(|_| drop(fs::remove_dir(&path)))?,
            };
            // A file system without locks has no leftovers either, since no one can take this lock.
            let _ = lock.lock_exclusive();
            if path.join(LOCK).exists() {
                owned.push(path.clone());
                return Ok(Self { path, _lock: lock });
            }
        }
    }

    /// The folder for the caller's files, which may have any names.
    pub fn contents(&self) -> PathBuf {
        self.path.join(CONTENTS)
    }
}

impl Drop for TemporaryFolder {
    fn drop(&mut self) {
        let mut owned = OWNED.lock();
        let _ = remove(&self.path);
        owned.retain(|path| *path != self.path);
    }
}

/// Makes [`abandon_outputs`] wait until the guard is dropped.
pub fn delay_abandoning() -> MutexGuard<'static, Vec<PathBuf>> {
    OWNED.lock()
}

/// Removes every unfinished output of this process, for a thread that is about to end the process on a signal.
/// Other threads block for ever when they start, finish or drop an output.
pub fn abandon_outputs() {
    for path in MutexGuard::leak(OWNED.lock()) {
        let _ = remove(path);
    }
}

fn remove_if_free(folder: &Path) -> io::Result<()> {
    let path = folder.join(LOCK);
    if !path.symlink_metadata().is_ok_and(|lock| lock.is_file()) {
        // The owner did not get as far as the lock, so the folder is empty.
        return fs::remove_dir(folder);
    }
    let lock = File::options().write(true).open(path)?;
    if lock.try_lock_exclusive()? { remove(folder) } else { Err(io::ErrorKind::WouldBlock.into()) }
}

/// Removes the temporary folders that killed processes have left in `folder`.
pub fn remove_leftovers(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_name().to_str().is_some_and(is_ours)
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
            && remove_if_free(&path).is_ok()
        {
            log::info!("Removed {}, which an interrupted run had left", path.display());
        }
    }
}
