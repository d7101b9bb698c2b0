//! The traits that a driver implements. Implement them in your own crate to add a kind of device,
//! and open it with [`Device::with_backend`](crate::Device::with_backend).
//!
//! The library checks every address and argument, pools memory and orders streams. A backend only carries out commands,
//! and reports the failures that the library cannot foresee. In return it may rely on this:
//!
//! - Every [`Place`] and range lies within a live buffer of this backend, and no range is empty.
//! - A buffer, a queue or host memory is dropped only once the work that uses it has finished.
//! - Commands and markers are submitted to one backend by one thread at a time. Waiting is not.
//! - Two queues never use one buffer at the same time, unless both only read.
//!
//! The last rule makes streams wait for each other whenever their allocations share a buffer. A backend that
//! does not need it says so through [`Backend::capabilities`].

mod buffer;
pub(crate) mod callback;
mod capabilities;
pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg_attr(not(feature = "disk-cache"), path = "no_disk_cache.rs")]
mod disk_cache;
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) mod dmabuf;
pub(crate) mod host_block;
pub(crate) mod opencl;
pub(crate) mod profile;
mod program_scope;
mod properties;
mod rows;
mod shared_library;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::addr::VAddr;
use crate::error::{Error, Result};
use crate::kernel::{Access, Grid, HostFunction, Param};

pub use crate::addr::RawHandle;
pub use crate::kernel::Analysis;
pub use buffer::{Adopted, Buffer, External, HostMemory, Place, Side, Sparse};
pub use callback::Callback;
pub use capabilities::{Capabilities, Sharing};
pub use properties::{Addressing, KernelSupport, Properties};
pub use rows::Rows;

/// A kernel argument that has been checked and decoded.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum BoundArg<'a> {
    /// A pointer into device memory.
    #[non_exhaustive]
    Pointer {
        /// Where the pointer points, less `shift_bytes`. The place lies in the kernel's window, or at its end.
        place: Place,
        /// The part of the window that lies before the place.
        behind_bytes: u64,
        /// The rest of the window. May be 0.
        len_bytes: u64,
        /// How far the pointer lies outside its window. It is 0 unless the kernel has an [analysis](Function::analysis).
        shift_bytes: i64,
        /// The kernel's access to those bytes.
        access: Access,
    },
    /// A real pointer that is neither checked nor ordered; see [`Capabilities::unknown_pointers`].
    Unknown(VAddr),
    /// A null pointer.
    Null,
    /// The bytes of a value.
    Value(&'a [u8]),
    /// This many bytes of local memory for each work-group.
    Local(usize),
    /// An image or a sampler.
    Handle(RawHandle),
}

/// An open device of some driver.
///
/// # Safety
///
/// Safe code reaches host memory through these traits, so all of this must hold:
///
/// - A queue runs its commands in order, and each touches only the ranges that it was given.
/// - A command that returns an error has not been queued.
/// - Once [`Queue::finish`] or [`Fence::wait`] returns, *even with an error*, or
///   [`Fence::is_done`] says so, the work before that point no longer touches memory.
/// - [`Queue::read`] writes only initialised bytes, also from a buffer that was never written or a page that was released.
/// - With [`Addressing::Real`], created buffers have the stated alignment and are disjoint, and that many
///   bytes after each one are in no other buffer.
/// - With [`KernelSupport::OpenClC`] or [`KernelSupport::Cuda`], a [`Queue::handle`] or
///   [`Properties::raw_context`] that is not 0 means that all handles are that driver's, in this process.
/// - The claims of [`Backend::capabilities`] are true, and a fence of [`Queue::fence_after`] ends no earlier than it
///   says.
/// - A [`Sparse`] buffer is as its fields and methods say, and keeps its addresses until it is dropped, even after the backend is.
/// - [`HostMemory`] is valid and stays in place until it is dropped, even after the backend is. It is initialised if it says so.
pub unsafe trait Backend: Any + Send + Sync {
    /// The device's facts. Read once, when it opens.
    fn properties(&self) -> Properties;

    /// Creates a buffer of at least one byte. A driver that commits memory lazily should be made
    /// to do so here, so that a shortage is reported as `OutOfMemory` now.
    fn create_buffer(&self, len_bytes: u64) -> Result<Box<dyn Buffer>>;

    /// The backend's optional features, and the [rules](self) that it does not need. Capabilities are no part of
    /// [`Properties`], so that a backend which passes on another's properties does not claim one unawares.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// Creates a buffer that stands for some `bytes` of another, for [`Sharing::SubBuffers`]. The call must not wait.
    /// Unlike other buffers, a sub-buffer may be dropped while work on it is queued, which must then go on.
    ///
    /// # Safety
    ///
    /// `buffer` came from [`Backend::create_buffer`] and outlives the result. `bytes` lie in it, are not empty,
    /// and start at a multiple of [`Properties::alignment`].
    unsafe fn create_sub_buffer(
        &self,
        buffer: RawHandle,
        bytes: Range<u64>,
    ) -> Result<Box<dyn Buffer>> {
        let _ = (buffer, bytes);
        Err(Error::unsupported("this kind of device has no sub-buffers"))
    }

    /// Reserves at least `len_bytes` of addresses with no memory, for [`Device::reserve`](crate::Device::reserve). Only
    /// a backend with [`Addressing::Real`] is asked. The addresses overlap no other buffer, and start at a page.
    fn create_sparse_buffer(&self, len_bytes: u64) -> Result<Sparse> {
        let _ = len_bytes;
        Err(Error::unsupported("this kind of device has real pointers and no sparse buffers"))
    }

    /// The place that a [pin](crate::Stream::pin) lends for a place in a whole buffer, if foreign code knows the buffer
    /// by another handle.
    fn lend(&self, place: Place) -> Place {
        place
    }

    /// Creates an in-order queue.
    fn create_queue(&self) -> Result<Box<dyn Queue>>;

    /// Like [`Backend::create_queue`], for a queue that will be asked to [time its commands](Queue::time_submission).
    fn create_timed_queue(&self) -> Result<Box<dyn Queue>> {
        self.create_queue()
    }

    /// Creates page-locked host memory of at least one byte, or returns `None` if there is no
    /// such thing on this device.
    fn create_host_memory(&self, len_bytes: usize) -> Result<Option<Box<dyn HostMemory>>> {
        let _ = len_bytes;
        Ok(None)
    }

    /// Takes a reference to the caller's memory.
    ///
    /// # Safety
    ///
    /// As [`Device::adopt`](crate::Device::adopt).
    unsafe fn adopt_buffer(&self, memory: External) -> Result<Adopted> {
        let _ = memory;
        Err(Error::unsupported("this kind of device adopts no memory"))
    }

    /// Takes a reference to the caller's in-order queue.
    ///
    /// # Safety
    ///
    /// As [`Device::adopt_stream`](crate::Device::adopt_stream).
    unsafe fn adopt_queue(&self, queue: RawHandle) -> Result<Box<dyn Queue>> {
        let _ = queue;
        Err(Error::unsupported("this kind of device adopts no queue"))
    }

    /// Compiles source text.
    fn compile(&self, source: &str, options: &str) -> Result<Box<dyn Program>> {
        let _ = (source, options);
        Err(Error::unsupported("this kind of device does not compile kernels"))
    }

    /// Makes a kernel of a host function.
    fn host_function(&self, params: Vec<Param>, run: HostFunction) -> Result<Box<dyn Function>> {
        let _ = (params, run);
        Err(Error::unsupported("this kind of device does not run host functions"))
    }

    /// Whether this backend's queues can wait for the fences of `other`, and the reverse, and can
    /// [copy from](Queue::copy_from_peer) its buffers.
    fn shares_memory_with(&self, other: &dyn Backend) -> bool {
        let _ = other;
        false
    }
}

/// Compiled source.
pub trait Program: Send + Sync {
    /// The kernel of this name, which must keep working after the program is dropped.
    fn function(&self, name: &str) -> Result<Box<dyn Function>>;

    /// Whether the same source and options would give this program again. If not, as when a header has changed, the
    /// library compiles anew.
    fn is_current(&self) -> bool {
        true
    }

    /// Whether the program's kernels share variables. The library then keeps the program until the device closes.
    fn has_variables(&self) -> bool {
        false
    }
}

/// A kernel, which may be dropped while launches of it are still queued.
pub trait Function: Any + Send + Sync {
    /// The signature that arguments are checked against, if the driver knows it.
    fn params(&self) -> Option<&[Param]>;

    /// Whether a size of local memory may follow the arguments, as CUDA's dynamic shared memory.
    fn takes_trailing_local(&self) -> bool {
        false
    }

    /// The most work-items in one of its groups, if known.
    fn max_group_items(&self) -> Option<u64> {
        None
    }

    /// The analysis of its source. A kernel without one needs all of a range for each pointer that states no extent.
    fn analysis(&self) -> Option<&Analysis> {
        None
    }
}

/// A point in a queue.
pub trait Fence: Any + Send + Sync {
    /// Whether the work before it has ended, well or badly. Never blocks.
    fn is_done(&self) -> Result<bool>;

    /// Blocks until the work before it has ended. A failed command is for
    /// [`Queue::take_failures`] to report.
    fn wait(&self) -> Result<()>;

    /// The device's time since `earlier`, or zero if that ended later. Both are this backend's, are from
    /// [`Queue::mark_timed`], and have ended.
    fn elapsed_since(&self, earlier: &dyn Fence) -> Result<Duration> {
        let _ = earlier;
        Err(Error::unsupported("this kind of device has no clock"))
    }
}

/// An in-order queue. Commands return without waiting for earlier ones, and a returned fence must
/// complete without any further call.
pub trait Queue: Any + Send + Sync {
    /// The driver's queue (`cl_command_queue`, `CUstream`); 0 if there is none.
    fn handle(&self) -> RawHandle {
        RawHandle(0)
    }

    /// Copies from the host.
    ///
    /// # Safety
    ///
    /// The [module's rules](self) hold, and `src` stays readable until the fence is done.
    unsafe fn write(&self, dst: Place, src: *const u8, len_bytes: usize) -> Result<Arc<dyn Fence>>;

    /// Copies to the host.
    ///
    /// # Safety
    ///
    /// The [module's rules](self) hold, `dst` is initialised, and nothing else touches it until the fence
    /// is done.
    unsafe fn read(&self, dst: *mut u8, src: Place, len_bytes: usize) -> Result<Arc<dyn Fence>>;

    /// Repeats a pattern, whose length is a power of two up to 128 and divides `len_bytes`, and
    /// the offset or, with real pointers, the address.
    ///
    /// # Safety
    ///
    /// The [module's rules](self) hold.
    unsafe fn fill(&self, dst: Place, pattern: &[u8], len_bytes: u64) -> Result<()>;

    /// Copies within the device. The ranges overlap only with
    /// [`Capabilities::overlapping_copies`].
    ///
    /// # Safety
    ///
    /// The [module's rules](self) hold.
    unsafe fn copy(&self, dst: Place, src: Place, len_bytes: u64) -> Result<()>;

    /// Copies at least two rows. At least one side is on the device, and the extents do not overlap. After `Unsupported`,
    /// the library copies the rows one by one.
    ///
    /// # Safety
    ///
    /// As [`Queue::write`], [`Queue::read`] or [`Queue::copy`], for both [extents](Rows::extents).
    unsafe fn copy_2d(&self, dst: Side, src: Side, rows: &Rows) -> Result<Arc<dyn Fence>> {
        let _ = (dst, src, rows);
        Err(Error::unsupported("this kind of device copies one row at a time"))
    }

    /// Copies from a buffer of another backend, for which [`Backend::shares_memory_with`] holds.
    ///
    /// # Safety
    ///
    /// The [module's rules](self) hold, for `src` as if this were a queue of `peer`.
    unsafe fn copy_from_peer(
        &self,
        dst: Place,
        peer: &dyn Backend,
        src: Place,
        len_bytes: u64,
    ) -> Result<()> {
        let _ = (dst, peer, src, len_bytes);
        Err(Error::unsupported("this kind of device has no peers"))
    }

    /// Runs one of this backend's kernels over a grid that is not empty.
    ///
    /// # Safety
    ///
    /// The [module's rules](self) hold, `args` fit [`Function::params`], and the kernel keeps to
    /// its ranges.
    unsafe fn launch(
        &self,
        kernel: &dyn Function,
        grid: &Grid,
        args: &[BoundArg<'_>],
    ) -> Result<()> {
        let _ = (kernel, grid, args);
        Err(Error::unsupported("this kind of device does not run kernels"))
    }

    /// Marks the end of all that has been queued, also by foreign code.
    fn mark(&self) -> Result<Arc<dyn Fence>>;

    /// Like [`Queue::mark`], for a fence that [notes the time](Fence::elapsed_since). Needs
    /// [`Capabilities::timed_fences`].
    fn mark_timed(&self) -> Result<Arc<dyn Fence>> {
        Err(Error::unsupported("this kind of device has no clock"))
    }

    /// Has another thread run `callback` as a command, whose error is a failure of queued work. Needs
    /// [`Capabilities::callbacks`].
    fn call(&self, callback: &Callback) -> Result<()> {
        let _ = callback;
        Err(Error::unsupported("this kind of device queues no callbacks"))
    }

    /// Makes later commands wait for a fence of this backend or a peer, without blocking the caller.
    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()>;

    /// Like [`Queue::wait_for`], for a fence of any backend. Needs [`Capabilities::foreign_fences`].
    fn wait_for_foreign(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        let _ = fence;
        Err(Error::unsupported("this kind of device cannot wait for another's work"))
    }

    /// Says that the commands and waits that follow belong to the submission with this number. Numbers rise,
    /// and a submission may have no commands.
    fn begin_submission(&self, number: u64) {
        let _ = number;
    }

    /// Asks for the times of the commands that follow in this [submission](Queue::begin_submission), waits apart. If the queue
    /// answers no, the library puts [timed fences](Queue::mark_timed) around them, or else reads the host's clock.
    fn time_submission(&self) -> bool {
        false
    }

    /// Reports the submission, start and end of each timed command that [`Queue::take_failures`] has seen end, and forgets
    /// them. The times are in nanoseconds, on any clock that the backend's queues share.
    fn take_times(&self, report: &mut dyn FnMut(u64, Range<u64>)) {
        let _ = report;
    }

    /// The earliest fence that the queue has after a submission, and after all foreign work before it, or `None` to
    /// have a marker made. The fence must complete without any further call.
    fn fence_after(&self, number: u64) -> Result<Option<Arc<dyn Fence>>> {
        let _ = number;
        Ok(None)
    }

    /// Reports each failure among the commands that have ended, with its submission if that is known, and forgets them. An
    /// error means that the driver did not answer.
    fn take_failures(&self, report: &mut dyn FnMut(Option<u64>, Error)) -> Result<()>;

    /// Blocks until all that has been queued has ended.
    fn finish(&self) -> Result<()>;

    /// Says that the queue's stream has been dropped. Only marks, waits of the host, [`Queue::fence_after`],
    /// [`Queue::take_failures`] and [`Queue::take_times`] follow.
    fn close(&self) {}

    /// Whether the caller is the thread that runs this queue, and so must not wait for it.
    fn runs_on_this_thread(&self) -> bool {
        false
    }
}
