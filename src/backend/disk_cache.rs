//! Keeps compiled kernels on disk, for later processes.
//!
//! An entry is one file, named by the hash of its key. The file is renamed into place once it is whole, so processes
//! need no lock, and it starts with a checksum. The cache only saves time, so any failure counts as a miss.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use borsh::{BorshDeserialize, BorshSerialize};
use sha2::{Digest, Sha256};

use crate::spec::{CacheFolder, Options};

const DEFAULT_BYTES: u64 = 256 << 20;

/// Only files with this ending are ever removed, since the folder may be a user's own.
const SUFFIX: &str = ".vaddr-kernels";

#[derive(Clone)]
pub(super) struct DiskCache {
    folder: PathBuf,
    most_bytes: u64,
}

/// The place of one key, whether or not anything is there.
pub(super) struct Entry {
    name: String,
    cache: DiskCache,
}

impl DiskCache {
    /// `None` if it is turned off, or the user has no folder for caches.
    pub fn new(options: &Options) -> Option<Self> {
        let folder = match &options.cache {
            CacheFolder::Usual => dirs::cache_dir()?.join("vaddr"),
            CacheFolder::At(folder) => std::path::absolute(folder).ok()?,
            CacheFolder::None => return None,
        };
        Some(Self { folder, most_bytes: options.cache_bytes.unwrap_or(DEFAULT_BYTES) })
    }

    /// `key` must have all that the value depends on, and a name for the value's format.
    pub fn entry(&self, key: &[&str]) -> Entry {
        let mut hash = Sha256::new_with_prefix(env!("CARGO_PKG_VERSION"));
        for part in key {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        Entry { name: format!("{:x}{SUFFIX}", hash.finalize()), cache: self.clone() }
    }

    /// Removes the entries that were used longest ago, and with them any files that a killed process has left half
    /// written.
    fn trim(&self) -> io::Result<()> {
        let describe = |file: io::Result<fs::DirEntry>| {
            let file =
                file.ok().filter(|file| file.file_name().to_string_lossy().ends_with(SUFFIX))?;
            let facts = file.metadata().ok()?;
            Some((facts.modified().ok()?, facts.len(), file.path()))
        };
        let mut files: Vec<_> = fs::read_dir(&self.folder)?.filter_map(describe).collect();
        files.sort_unstable_by(|a, b| b.cmp(a));
        let mut kept_bytes = 0;
        for (_, len_bytes, path) in files {
            kept_bytes += len_bytes;
            if kept_bytes > self.most_bytes {
                // Another process may have been quicker.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

impl Entry {
    fn path(&self) -> PathBuf {
        self.cache.folder.join(&self.name)
    }

    /// The checksum covers the name too, so that a file under the wrong name is refused.
    fn checksum(&self, content: &[u8]) -> [u8; 32] {
        Sha256::new_with_prefix(&self.name).chain_update(content).finalize().into()
    }

    pub fn load<T: BorshDeserialize>(&self) -> Option<T> {
        let path = self.path();
        fs::metadata(&path)
            .ok()
            .filter(|facts| facts.is_file() && facts.len() <= self.cache.most_bytes)?;
        let bytes = fs::read(&path).ok()?;
        let (_, content) =
            bytes.split_first_chunk().filter(|(sum, content)| **sum == self.checksum(content))?;
        // In a folder that is only readable, the entry just keeps its age.
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        borsh::from_slice(content).ok()
    }

    pub fn store(&self, value: &impl BorshSerialize) {
        let _ = borsh::to_vec(value).and_then(|content| self.write(&content));
    }

    fn write(&self, content: &[u8]) -> io::Result<()> {
        let (DiskCache { folder, most_bytes }, checksum) = (&self.cache, self.checksum(content));
        if (checksum.len() + content.len()) as u64 <= *most_bytes {
            create_private_folder(folder)?;
            let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(folder)?;
            file.write_all(&checksum).and_then(|()| file.write_all(content))?;
            file.persist(self.path())?;
        }
        self.cache.trim()
    }
}

/// Whoever can write there can make this process run code.
fn create_private_folder(folder: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn cache(folder: &Path, most_bytes: u64) -> DiskCache {
        DiskCache { folder: folder.into(), most_bytes }
    }

    #[test]
    fn any_damage_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let [entry, other] =
            [["ab", "c"], ["a", "bc"]].map(|key| cache(folder.path(), 1000).entry(&key));
        entry.store(&"value");
        assert_eq!((entry.load(), other.load::<String>()), (Some("value".to_owned()), None));
        let whole = fs::read(entry.path()).unwrap();
        fs::write(other.path(), &whole).unwrap();
        assert_eq!(other.load::<String>(), None);
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &whole[..at]] {
                fs::write(entry.path(), damaged).unwrap();
                assert_eq!(entry.load::<String>(), None);
            }
        }
    }

    #[test]
    fn the_least_recently_used_go_and_other_files_stay() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("notes.txt"), [0; 5000]).unwrap();
        let entries = ["a", "b", "c", "d"].map(|key| cache(folder.path(), 3 * 132).entry(&[key]));
        for (age, entry) in entries[..3].iter().enumerate() {
            entry.store(&[7u8; 100]);
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(age as u64);
            File::open(entry.path()).unwrap().set_modified(time).unwrap();
        }
        entries[0].load::<[u8; 100]>().unwrap();
        entries[3].store(&[7u8; 100]);
        entries[1].store(&[7u8; 400]);
        assert_eq!(entries.map(|entry| entry.path().exists()), [true, false, true, true]);
        assert!(folder.path().join("notes.txt").exists());
    }

    #[test]
    fn readers_see_a_whole_entry_while_others_write_it() {
        let folder = tempfile::tempdir().unwrap();
        let entry = &cache(folder.path(), 1 << 20).entry(&["key"]);
        entry.store(&vec![0u8; 50_000]);
        std::thread::scope(|scope| {
            for byte in 1..=3u8 {
                scope.spawn(move || {
                    (0..50).for_each(|_| {
                        entry.store(&vec![byte; 50_000]);
                        let found: Vec<u8> = entry.load().unwrap();
                        assert_eq!(found, vec![found[0]; 50_000]);
                    })
                });
            }
        });
    }
}
