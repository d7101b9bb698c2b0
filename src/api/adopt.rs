//! Takes in a runtime's own context and memory, so that it can move over one call site at a time.

use super::device::Device;
use crate::addr::VAddr;
use crate::backend::opencl;
use crate::backend::{External, RawHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::space::MAX_LEN_BYTES;
use crate::spec::DeviceSpec;

impl Device {
    /// Opens a device on the caller's `cl_context` and `cl_device_id`, and holds a reference to
    /// each until it closes. `options` are those of [`Device::open`], and may be empty.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a null handle, a bad option, or a device that is not in the context.
    ///
    /// # Safety
    ///
    /// Each handle is null, or a live OpenCL object of its kind.
    pub unsafe fn adopt_opencl(
        context: RawHandle,
        device: RawHandle,
        options: &str,
    ) -> Result<Self> {
        let spec: DeviceSpec = format!("adopted-opencl,{options}").parse()?;
        // SAFETY: the caller's promises are passed on.
        Self::with_backend(&spec, unsafe { opencl::adopt(&spec, context, device) }?)
    }

    /// Gives the caller's memory an address: a `cl_mem` on OpenCL, a device pointer on CUDA, host memory on the CPU, a
    /// descriptor on `dmabuf`. Adopted memory counts towards neither the budget nor the live bytes.
    ///
    /// Work that is already queued on an adopted stream's queue is ordered before any use of the
    /// address. Work on other queues must have finished.
    ///
    /// [`Device::free`] ends the address. The reference to a `cl_mem` or a descriptor is released then, or if work
    /// on it may still be queued, by a later sync or trim.
    ///
    /// ```
    /// # use vaddr::{Device, External};
    /// let stream = Device::open("cpu")?.stream()?;
    /// let mut own = [0u8; 4];
    /// // SAFETY: `own` is left alone until the address is freed and the stream is idle.
    /// let addr = unsafe { stream.device().adopt(External::Host { start: own.as_mut_ptr(), len_bytes: 4 }) }?;
    /// stream.fill(addr + 1, 7, 2)?;
    /// stream.device().free(addr)?;
    /// stream.sync()?;
    /// assert_eq!(own, [0, 7, 7, 0]);
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Unsupported` for memory of another kind of device, `Foreign` for another context's buffer,
    /// `OutOfBounds` beyond the CUDA driver's allocation, `InvalidInput` if it is null or empty, or
    /// overlaps memory that already has an address.
    ///
    /// # Safety
    ///
    /// A handle is null or a live OpenCL memory object. A descriptor is open, and its file will not shrink. Host memory
    /// is initialised. Host memory and CUDA memory stay valid until the address is freed and its queued work has ended.
    /// Meanwhile other code uses the memory only under a [pin](crate::Stream::pin), while no stream has work on it, or
    /// on the queue of the one stream that has.
    pub unsafe fn adopt(&self, memory: External) -> Result<VAddr> {
        self.check_process()?;
        // SAFETY: the caller's promises are passed on.
        let adopted = unsafe { self.0.backend.adopt_buffer(memory) };
        let addr = adopted.and_then(|adopted| match adopted.range.end - adopted.range.start {
            ..=MAX_LEN_BYTES => self.0.pager.allocator.adopt(adopted),
            len_bytes => Err(Error::new(
                ErrorKind::TooLarge,
                format!("{len_bytes} bytes exceed {MAX_LEN_BYTES}"),
            )),
        });
        addr.map_err(|error| error.context(format_args!("cannot adopt memory on {self}")))
    }
}
