//! A folder for a device's files, whose reads or writes can be made to fail.

use std::cell::RefCell;
use std::fs::{self, File};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::faults::Faulty;

pub struct Files {
    folder: TempDir,
    /// Each descriptor of the library's that has been replaced, with its old file.
    replaced: RefCell<Vec<(ManuallyDrop<OwnedFd>, OwnedFd)>>,
}

/// Bytes that differ from their neighbours, near and far.
pub fn contents(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 253) as u8 ^ (at >> 12) as u8).collect()
}

impl Files {
    /// The folder is on the build's disk, since the usual temporary one may be in memory.
    pub fn new() -> Self {
        let parent = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let folder = if parent.is_dir() { TempDir::new_in(parent) } else { TempDir::new() };
        Self { folder: folder.unwrap(), replaced: RefCell::default() }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Puts this folder in the place of `FOLDER`.
    pub fn options(&self, options: &str) -> String {
        options.replace("FOLDER", self.path().to_str().unwrap())
    }

    /// Makes a file that is dated in the past, so that mapping it need not wait for the clock.
    pub fn create(&self, name: &str, bytes: &[u8]) -> PathBuf {
        let path = self.path().join(name);
        fs::write(&path, bytes).unwrap();
        File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        path
    }

    /// The process's descriptors of files in the folder, as paths.
    pub fn open_files(&self) -> Vec<PathBuf> {
        let folder = self.path().canonicalize().unwrap();
        let all = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
        all.filter(|link| link.read_link().is_ok_and(|it| it.starts_with(&folder))).collect()
    }

    /// Makes all reads or all writes fail, by giving each open file a descriptor that allows only the others.
    pub fn refuse(&self, reads: bool) {
        self.allow();
        for link in self.open_files() {
            let number = link.file_name().unwrap().to_str().unwrap().parse().unwrap();
            // SAFETY: the library keeps the descriptor open until `allow`, and it is never closed here.
            let mut own = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
            let old = own.try_clone().unwrap();
            let limited = File::options().read(!reads).write(reads).open(link).unwrap();
            rustix::io::dup2(limited, &mut own).unwrap();
            self.replaced.borrow_mut().push((own, old));
        }
    }

    /// Returns whether anything was refused.
    pub fn allow(&self) -> bool {
        let replaced = self.replaced.take();
        let was_refusing = !replaced.is_empty();
        for (mut own, old) in replaced {
            rustix::io::dup2(old, &mut own).unwrap();
        }
        was_refusing
    }
}

/// Fails a driver's calls, the files' reads and their writes, in turn.
pub struct FailingFiles<'a>(pub &'a Files, pub Option<&'a dyn Faulty>);

impl Faulty for FailingFiles<'_> {
    fn fail_call(&self, skipped: u64) {
        self.cancel_failure();
        match self.1 {
            Some(driver) if skipped.is_multiple_of(3) => driver.fail_call(skipped),
            _ => self.0.refuse(skipped.is_multiple_of(2)),
        }
    }

    fn cancel_failure(&self) -> bool {
        self.0.allow() | self.1.is_some_and(Faulty::cancel_failure)
    }

    fn live_objects(&self) -> u64 {
        self.1.map_or(0, Faulty::live_objects)
    }

    fn fail_next_command_later(&self) -> bool {
        self.1.is_some_and(Faulty::fail_next_command_later)
    }
}
