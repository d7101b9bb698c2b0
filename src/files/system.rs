//! The calls on files that differ between systems.

#[cfg(any(target_os = "linux", target_os = "android"))]
pub(super) use linux::*;
#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub(super) use other::*;

#[cfg(any(target_os = "linux", target_os = "android"))]
mod linux {
    use std::fs::File;
    use std::io;
    use std::num::NonZero;
    use std::ops::Range;

    use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate, fstatfs, fstatvfs};
    use rustix::io::{Errno, retry_on_intr};
    use rustix::process::{Resource, getrlimit};

    /// Passing this limit would raise SIGXFSZ.
    fn most_file_bytes() -> u64 {
        getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
    }

    /// By how much a file of `len_bytes` could grow now.
    pub fn available_bytes(file: &File, len_bytes: u64) -> u64 {
        let free_bytes = fstatvfs(file).map_or(0, |it| it.f_bavail.saturating_mul(it.f_frsize));
        free_bytes.min(most_file_bytes().saturating_sub(len_bytes))
    }

    /// Has the disk promise space for some bytes, where its file system can.
    pub fn allocate(file: &File, &Range { start, end }: &Range<u64>) -> io::Result<()> {
        if end > most_file_bytes() {
            return Err(Errno::FBIG.into());
        }
        match retry_on_intr(|| fallocate(file, FallocateFlags::empty(), start, end - start)) {
            Err(Errno::OPNOTSUPP) => file.set_len(end.max(file.metadata()?.len())),
            allocated => Ok(allocated?),
        }
    }

    /// Gives the space of some bytes back to the disk, where its file system can.
    pub fn deallocate(file: &File, &Range { start, end }: &Range<u64>) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(file, flags, start, end - start);
    }

    /// Has the system start to read some bytes into its cache.
    pub fn read_ahead(file: &File, bytes: Range<u64>) {
        // Linux reads no more for one call than the disk takes in one request.
        const STEP_BYTES: u64 = 256 << 10;
        for start in bytes.clone().step_by(STEP_BYTES as usize) {
            let len_bytes = NonZero::new(STEP_BYTES.min(bytes.end - start));
            let _ = fadvise(file, start, len_bytes, Advice::WillNeed);
        }
    }

    pub fn is_in_memory(file: &File) -> bool {
        const TMPFS: u32 = 0x0102_1994;
        const RAMFS: u32 = 0x8584_58f6;
        fstatfs(file).is_ok_and(|it| [TMPFS, RAMFS].contains(&(it.f_type as u32)))
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod other {
    use std::fs::File;
    use std::io;
    use std::ops::Range;

    pub fn allocate(file: &File, bytes: &Range<u64>) -> io::Result<()> {
        file.set_len(bytes.end.max(file.metadata()?.len()))
    }

    pub fn available_bytes(_: &File, _: u64) -> u64 {
        0
    }

    pub fn deallocate(_: &File, _: &Range<u64>) {}

    pub fn read_ahead(_: &File, _: Range<u64>) {}

    pub fn is_in_memory(_: &File) -> bool {
        false
    }
}
