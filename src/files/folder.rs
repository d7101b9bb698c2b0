//! The file in `spill-dir`, and the space in it. The file has no name, so it vanishes with the process.
//!
//! Space is promised by the disk before it is handed out. An extent may have several runs, so the file grows only when all of
//! it is in use.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rangemap::RangeSet;
use smallvec::{SmallVec, smallvec};

use super::system;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::{Arc, assert_may_wait};

/// The file grows by at least this part of its size, if the disk allows, so that small allocations rarely need a call.
const GROWTH_PART: u64 = 32;

const FILE_BYTES: Range<u64> = 0..i64::MAX as u64;

type Runs = SmallVec<[Range<u64>; 1]>;

pub(crate) struct Folder {
    path: PathBuf,
    file: File,
    /// The unused bytes that have space on the disk, and their number. Nothing is locked or called under this lock, so loom
    /// need not see it.
    gaps: Mutex<(RangeSet<u64>, u64)>,
    /// The bytes that have no space. The lock is held while the file grows or shrinks.
    holes: Mutex<RangeSet<u64>>,
    /// Relaxed: it is a statistic.
    disk_bytes: AtomicU64,
}

/// Some bytes of the folder's file, which become a gap when this is dropped.
pub(crate) struct Extent {
    folder: Arc<Folder>,
    runs: Runs,
    /// Whether its parts now own these bytes. Relaxed: only `drop` reads it, which the last reference orders.
    is_divided: AtomicBool,
}

/// The first `len_bytes` of some runs.
fn first_of<'a>(runs: impl Iterator<Item = &'a Range<u64>>, mut len_bytes: u64) -> Runs {
    let cut = |&Range { start, end }: &Range<u64>| {
        let end = end.min(start.saturating_add(len_bytes));
        len_bytes -= end - start;
        (start < end).then_some(start..end)
    };
    runs.map_while(cut).collect()
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        let create = || {
            // The superuser could write there all the same.
            if path.metadata()?.permissions().readonly() {
                return Err(io::Error::other("it is read-only"));
            }
            let file = tempfile::tempfile_in(path)?;
            // A file system with no modes, such as FAT, refuses this.
            #[cfg(unix)]
            let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600));
            Ok(file)
        };
        let file = create().map_err(|error| {
            Error::system(
                ErrorKind::Io,
                Some(format!("cannot use spill-dir {}", path.display())),
                error,
            )
        })?;
        let (gaps, disk_bytes) = Default::default();
        let holes = Mutex::new(RangeSet::from_iter([FILE_BYTES]));
        Ok(Self { path: path.to_owned(), file, gaps, holes, disk_bytes })
    }

    pub fn is_in_memory(&self) -> bool {
        system::is_in_memory(&self.file)
    }

    pub fn disk_bytes(&self) -> u64 {
        self.disk_bytes.load(Relaxed)
    }

    /// How many bytes could be taken now.
    pub fn room_bytes(&self) -> u64 {
        let gap_bytes = self.gaps.lock().1;
        system::available_bytes(&self.file, self.disk_bytes()).saturating_add(gap_bytes)
    }

    /// Takes at least one byte, with any contents.
    pub fn take(self: &Arc<Self>, len_bytes: u64) -> Result<Extent> {
        loop {
            self.reserve(len_bytes)?;
            let (gaps, gap_bytes) = &mut *self.gaps.lock();
            if *gap_bytes >= len_bytes {
                let runs = match gaps.iter().find(|gap| gap.end - gap.start >= len_bytes) {
                    Some(gap) => smallvec![gap.start..gap.start + len_bytes; 1],
                    None => first_of(gaps.iter(), len_bytes),
                };
                runs.iter().for_each(|run| gaps.remove(run.clone()));
                *gap_bytes -= len_bytes;
                return Ok(Extent::new(self, runs));
            }
        }
    }

    /// Makes sure that `len_bytes` can be taken.
    pub fn reserve(&self, len_bytes: u64) -> Result<()> {
        assert_may_wait();
        let holes = &mut *self.holes.lock();
        let lacking_bytes = len_bytes.saturating_sub(self.gaps.lock().1);
        if lacking_bytes == 0 {
            return Ok(());
        }
        self.grow(holes, lacking_bytes.max(self.disk_bytes() / GROWTH_PART))
            .or_else(|_| self.grow(holes, lacking_bytes))
            .map_err(|error| self.error(&format!("find {lacking_bytes} more bytes in"), error))
    }

    fn grow(&self, holes: &mut RangeSet<u64>, len_bytes: u64) -> io::Result<()> {
        let runs = first_of(holes.iter(), len_bytes);
        if let Err(error) = runs.iter().try_for_each(|run| system::allocate(&self.file, run)) {
            // A refused call may have taken all that the disk had.
            self.release(holes, &runs);
            return Err(error);
        }
        runs.iter().for_each(|run| holes.remove(run.clone()));
        self.disk_bytes.fetch_add(len_bytes, Relaxed);
        self.give_back(&runs);
        Ok(())
    }

    /// Gives the space of all gaps back to the disk.
    pub fn trim(&self) {
        assert_may_wait();
        let holes = &mut *self.holes.lock();
        let (gaps, gap_bytes) = std::mem::take(&mut *self.gaps.lock());
        self.disk_bytes.fetch_sub(gap_bytes, Relaxed);
        self.release(holes, &Vec::from_iter(gaps));
    }

    fn release(&self, holes: &mut RangeSet<u64>, runs: &[Range<u64>]) {
        for run in runs {
            system::deallocate(&self.file, run);
            holes.insert(run.clone());
        }
        // A failure costs only space.
        let _ = holes.last().map(|tail| self.file.set_len(tail.start));
    }

    fn give_back(&self, runs: &[Range<u64>]) {
        let (gaps, gap_bytes) = &mut *self.gaps.lock();
        for run in runs {
            gaps.insert(run.clone());
            *gap_bytes += run.end - run.start;
        }
    }

    fn error(&self, action: &str, error: io::Error) -> Error {
        use io::ErrorKind::{FileTooLarge, OutOfMemory, QuotaExceeded, StorageFull};
        let kind = match error.kind() {
            StorageFull | QuotaExceeded | FileTooLarge | OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Io,
        };
        Error::system(
            kind,
            Some(format!("cannot {action} spill-dir {}", self.path.display())),
            error,
        )
    }
}

impl Extent {
    fn new(folder: &Arc<Folder>, runs: Runs) -> Self {
        Self { folder: folder.clone(), runs, is_divided: false.into() }
    }

    pub fn path(&self) -> &Path {
        &self.folder.path
    }

    /// The runs of the file that hold some of the extent's bytes.
    fn runs_of(&self, bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let mut before = 0;
        self.runs.iter().filter_map(move |run| {
            let within = |at: u64| run.start + at.saturating_sub(before).min(run.end - run.start);
            let part = within(bytes.start)..within(bytes.end);
            before += run.end - run.start;
            (!part.is_empty()).then_some(part)
        })
    }

    /// The bytes before `at`, and the rest. Nothing may use the whole from here on.
    pub fn divide(&self, at: u64) -> [Self; 2] {
        self.is_divided.store(true, Relaxed);
        [0..at, at..u64::MAX].map(|bytes| Self::new(&self.folder, self.runs_of(bytes).collect()))
    }

    /// Seeks to each run of `len_bytes` from `start` on, and calls `transfer` with their positions among those bytes.
    fn for_each_run(
        &self,
        (start, len_bytes): (u64, usize),
        mut transfer: impl FnMut(&File, Range<usize>) -> io::Result<()>,
    ) -> io::Result<()> {
        assert_may_wait();
        let (mut file, mut done) = (&self.folder.file, 0..0);
        self.runs_of(start..start + len_bytes as u64).try_for_each(|run| {
            done = done.end..done.end + (run.end - run.start) as usize;
            file.seek(SeekFrom::Start(run.start))?;
            transfer(file, done.clone())
        })
    }

    pub fn read(&self, start: u64, bytes: &mut [u8]) -> Result<()> {
        self.for_each_run((start, bytes.len()), |mut file, part| file.read_exact(&mut bytes[part]))
            .map_err(|error| self.folder.error("read from", error))
    }

    pub fn write(&self, start: u64, bytes: &[u8]) -> Result<()> {
        self.for_each_run((start, bytes.len()), |mut file, part| file.write_all(&bytes[part]))
            .map_err(|error| self.folder.error("write to", error))
    }

    pub fn read_ahead(&self, len_bytes: u64) {
        self.runs_of(0..len_bytes).for_each(|run| system::read_ahead(&self.folder.file, run));
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        if !*self.is_divided.get_mut() {
            self.folder.give_back(&self.runs);
        }
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn extents_keep_their_bytes_and_the_file_reuses_its_space() {
    let folder = Arc::new(Folder::open(&std::env::temp_dir()).unwrap());
    let (mut random, mut extents) = (fastrand::Rng::with_seed(1), Vec::<(Extent, Vec<u8>)>::new());
    let mut peak_bytes = 0;
    for step in 0..3000 {
        if extents.len() <= random.usize(..40) {
            let bytes = Vec::from_iter((0..random.usize(1..3000)).map(|_| random.u8(..)));
            let extent = folder.take(bytes.len() as u64).unwrap();
            extent.write(0, &bytes).unwrap();
            extents.push((extent, bytes));
        } else {
            let (extent, mut bytes) = extents.swap_remove(random.usize(..extents.len()));
            let at = random.usize(..bytes.len());
            let mut found = vec![0; bytes.len() - at];
            extent.read(at as u64, &mut found).unwrap();
            assert_eq!(found, bytes[at..]);
            if at > 0 && random.bool() {
                let ([head, tail], rest) = (extent.divide(at as u64), bytes.split_off(at));
                extents.extend([(head, bytes), (tail, rest)]);
            }
        }
        if step % 500 == 0 {
            folder.trim();
        }
        peak_bytes = peak_bytes.max(extents.iter().map(|it| it.1.len() as u64).sum());
        assert!(folder.file.metadata().unwrap().len() <= peak_bytes + peak_bytes / GROWTH_PART);
    }
    extents.clear();
    folder.trim();
    assert_eq!((folder.disk_bytes(), folder.file.metadata().unwrap().len()), (0, 0));
}
