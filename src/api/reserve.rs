//! Reserved ranges and mapped files, their regions, and giving their storage back.

use std::path::Path;

use bytemuck::Pod;

use super::allocation::Allocation;
use super::device::Device;
use super::stream::Stream;
use crate::addr::{AsVPtr, VAddr, bytes_of};
use crate::error::{Error, ErrorKind, Result};
use crate::files::MappedFile;
use crate::heap::{Grant, Holder};
use crate::kernel::Access;
use crate::ranges::{declare_region, decode_reserved, discard_storage, map_file, reserve_range};
use crate::space::MAX_LEN_BYTES;

impl Device {
    /// Reserves addresses for `len` elements, up to 2 TiB, with no storage. The elements read as zero, and get storage
    /// as calls use them, so the range may be larger than the device.
    ///
    /// Transfers, fills and copies can have any size. A [launch](Stream::launch) needs only the bytes that its kernel
    /// touches, and a pin or a job those that it states.
    ///
    /// ```
    /// let stream = vaddr::Device::open("opencl,budget=1MiB")?.stream()?;
    /// let flat = stream.device().reserve::<f32>(1 << 28)?;
    /// stream.write(&flat + 200_000_000, &[1.0, 2.0])?;
    /// assert_eq!(stream.read_vec(&flat + 199_999_999, 3)?, [0.0, 1.0, 2.0]);
    /// assert_eq!(stream.device().stats().live_bytes, 8);
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `TooLarge` above 2 TiB, `OutOfMemory` if the device has no addresses left, and `Unsupported` for a backend with
    /// real pointers that has no [sparse buffers](crate::backend::Backend::create_sparse_buffer).
    pub fn reserve<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        Ok(Allocation::new(self, self.reserve_for(Holder::Handle, bytes_of::<T>(len))?, len))
    }

    /// Like [`Device::reserve`], for a range that stays until [`Device::free`], or until the device closes.
    ///
    /// # Errors
    ///
    /// As [`Device::reserve`].
    pub fn reserve_raw(&self, len_bytes: u64) -> Result<VAddr> {
        Ok(self.reserve_for(Holder::Raw, len_bytes)?.base)
    }

    /// Like [`Device::reserve`], for a range that starts with `len` elements of a file, from any offset in bytes on. Writes
    /// never reach the file.
    ///
    /// A part is read when a call first uses it. With `spill=on`, a part that has not been written is dropped when room runs
    /// out, and is read again later, so the file may be larger than the host's memory. With real pointers, which a program can
    /// dereference with no call, all of it is read at once.
    ///
    /// The file may be renamed or deleted meanwhile. If it is shortened or changed, each call that has to read it fails with `Io`.
    ///
    /// ```
    /// # let file = tempfile::NamedTempFile::new().unwrap();
    /// # let path = file.path();
    /// std::fs::write(path, b"header:abcd").unwrap();
    /// let stream = vaddr::Device::open("cpu,pointers=pseudo")?.stream()?;
    /// let text = stream.device().map_file::<u8>(path, 7, 4)?;
    /// stream.set(&text + 1, b'B')?;
    /// assert_eq!(stream.read_vec(&text, 4)?, b"aBcd");
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Io` if the file cannot be opened, `InvalidInput` if it is too short or is no regular file, and those of [`Device::reserve`].
    pub fn map_file<T: Pod>(
        &self,
        path: impl AsRef<Path>,
        offset_bytes: u64,
        len: usize,
    ) -> Result<Allocation<T>> {
        self.with_file(path.as_ref(), offset_bytes, bytes_of::<T>(len), |file| {
            let range = self.reserve::<T>(len)?;
            self.fill_with(range.addr(), file).map(|()| range)
        })
    }

    /// Like [`Device::map_file`], for a range that stays until [`Device::free`], or until the device closes.
    ///
    /// # Errors
    ///
    /// As [`Device::map_file`].
    pub fn map_file_raw(
        &self,
        path: impl AsRef<Path>,
        offset_bytes: u64,
        len_bytes: u64,
    ) -> Result<VAddr> {
        self.with_file(path.as_ref(), offset_bytes, len_bytes, |file| {
            let base = self.reserve_raw(len_bytes)?;
            self.fill_with(base, file).map(|()| base).inspect_err(|_| _ = self.free(base))
        })
    }

    fn with_file<R>(
        &self,
        path: &Path,
        offset_bytes: u64,
        len_bytes: u64,
        map: impl FnOnce(MappedFile) -> Result<R>,
    ) -> Result<R> {
        self.check_process()?;
        self.0.heap.open_files.open(path, offset_bytes, len_bytes).and_then(map).map_err(|error| {
            let path = path.display();
            error.context(format_args!(
                "cannot map {len_bytes} bytes at offset {offset_bytes} of {path}"
            ))
        })
    }

    fn fill_with(&self, base: VAddr, file: MappedFile) -> Result<()> {
        let range = decode_reserved(&self.0.heap, base, 0, "`map_file`")?;
        if range.len_bytes == 0 { Ok(()) } else { map_file(&self.0.pager, &range, file) }
    }

    fn reserve_for(&self, holder: Holder, len_bytes: u64) -> Result<Grant> {
        self.check_process()?;
        let reserved = match len_bytes {
            ..=MAX_LEN_BYTES => reserve_range(&self.0.pager, len_bytes, holder),
            _ => Err(Error::new(
                ErrorKind::TooLarge,
                format!("a range has at most {MAX_LEN_BYTES} bytes"),
            )),
        };
        reserved.map_err(|error| {
            error.context(format_args!("cannot reserve {len_bytes} bytes on {self}"))
        })
    }

    /// Declares `len` elements of a reserved range to be one region, for as long as the range lives. Errors and reports
    /// use its label, and segments tend to end where it does. It does not limit what a kernel can reach, except
    /// that with the real pointers of the CPU and CUDA, a pointer with no extent and an unknown footprint commits only its
    /// region's pages.
    ///
    /// # Errors
    ///
    /// A bad range, and `InvalidInput` if it is empty, overlaps another region, or is not from [`Device::reserve`].
    pub fn set_region<P: AsVPtr>(&self, ptr: P, len: usize, label: Option<&str>) -> Result<()> {
        declare_region(&self.0.heap, ptr.as_vptr().addr(), bytes_of::<P::Element>(len), label)
    }
}

impl Stream {
    /// Releases the storage of `len` elements of a reserved range, which then read as zero again. The discard is
    /// ordered as a write is, so work that is already queued is not affected.
    ///
    /// With real pointers it waits for that work, and releases whole pages only. Pinned bytes keep their storage, and
    /// are zeroed.
    ///
    /// # Errors
    ///
    /// A bad range, `InvalidInput` if it is not from [`Device::reserve`], or a driver failure.
    pub fn discard<P: AsVPtr>(&self, ptr: P, len: usize) -> Result<()> {
        let (addr, len_bytes) = (ptr.as_vptr().addr(), bytes_of::<P::Element>(len));
        if len_bytes == 0 {
            return self.check(addr, 0);
        }
        let (shared, addresses) = (self.shared(), addr.get()..addr.get().wrapping_add(len_bytes));
        let range = decode_reserved(&shared.heap, addr, len_bytes, "`discard`")?;
        let discarded = discard_storage(&shared.pager, self.timeline(), &range, &addresses);
        if let (Some(trace), Ok(())) = (&shared.heap.trace, &discarded) {
            trace.call(("call", "discard"), self.timeline().id(), [(addresses, Access::Write)], "");
        }
        shared.heap.flush_outputs();
        discarded
    }
}
