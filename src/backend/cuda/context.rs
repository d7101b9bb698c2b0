//! A device's facts and its primary context, which is current only for the length of a call.

use std::any::Any;
use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;
use std::thread::Builder;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute};
use parking_lot::Mutex;

use super::driver;
use crate::backend::disk_cache::DiskCache;
use crate::backend::{Addressing, Backend, Callback, KernelSupport, Properties, RawHandle};
use crate::error::Result;

/// The alignment of `cuMemAlloc`'s results.
pub(super) const ALIGNMENT: u64 = 256;

/// The driver rounds up to 2 MiB, so a block and its gap together are a multiple of that.
const BLOCK_BYTES: u64 = (32 << 20) - ALIGNMENT;

/// The most shared memory that a block may use unless its kernel opts in to more.
pub(super) const DEFAULT_SHARED_BYTES: usize = 48 << 10;

pub(super) struct Facts {
    pub index: i32,
    device: CUdevice,
    pub properties: Properties,
    /// The architecture, such as `90` for compute capability 9.0.
    pub architecture: i32,
    pub max_shared_bytes: usize,
}

impl Facts {
    pub fn query(index: i32) -> Result<Self> {
        use CUdevice_attribute::*;
        let (mut device, mut name, mut memory_bytes) = (0, [0u8; 256], 0);
        // SAFETY: each output has the size that is given or declared. The name keeps its last NUL.
        unsafe {
            cu!(cuDeviceGet(&mut device, index))?;
            cu!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
            cu!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the call writes one integer.
            unsafe { cu!(cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value)
        };
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let max_shared_bytes = DEFAULT_SHARED_BYTES.max(shared_bytes as usize);
        let properties = Properties {
            driver: format!("{}, compute capability {major}.{minor}", driver::load()?.name()),
            kernels: KernelSupport::Cuda,
            compute_units: Some(attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u64),
            // The same on every device since compute capability 2.0.
            max_group_items: Some(1024),
            max_group_sizes: Some([1024, 1024, 64]),
            local_memory_bytes: Some(max_shared_bytes as u64),
            alignment: ALIGNMENT,
            max_buffer_bytes: memory_bytes as u64,
            memory_bytes: Some(memory_bytes as u64),
            block_bytes: BLOCK_BYTES,
            raw_device: RawHandle(device as u64),
            ..Properties::new(name, Addressing::Real)
        };

        Ok(Self { index, device, properties, architecture: 10 * major + minor, max_shared_bytes })
    }

    /// Whether the GPU with this index can access this one's memory directly.
    pub fn is_reachable_from(&self, index: i32) -> Result<bool> {
        let (mut other, mut possible) = (0, 0);
        // SAFETY: each writes one integer.
        unsafe {
            cu!(cuDeviceGet(&mut other, index))?;
            cu!(cuDeviceCanAccessPeer(&mut possible, other, self.device))?;
        }
        Ok(possible != 0)
    }
}

/// A reference to the primary context, which the CUDA runtime and its users share.
pub(super) struct Context {
    pub handle: CUcontext,
    pub facts: Facts,
    pub cache: Option<DiskCache>,
    /// The devices for which direct access has been tried.
    peers: Mutex<Vec<CUdevice>>,
}

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(facts: Facts, cache: Option<DiskCache>) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the call writes one handle.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut handle, facts.device)) }?;
        Ok(Self { handle, facts, cache, peers: Mutex::default() })
    }

    /// Runs `calls` with this context current, and leaves the thread's as it was.
    #[inline]
    pub fn run<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        struct PopOnDrop;
        impl Drop for PopOnDrop {
            fn drop(&mut self) {
                // SAFETY: the call writes one handle, and fails only once the driver has shut down.
                let _ = unsafe { cu!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
            }
        }
        let mut current = ptr::null_mut();
        // SAFETY: the call writes one handle.
        unsafe { cu!(cuCtxGetCurrent(&mut current)) }?;
        let _pushed = if current == self.handle {
            None
        } else {
            // SAFETY: the context is retained.
            Some(unsafe { cu!(cuCtxPushCurrent_v2(self.handle)) }.map(|()| PopOnDrop)?)
        };
        calls()
    }

    /// Runs `calls` that release something of this context. No caller is left to report a failure to.
    ///
    /// Such a call may wait for all of the context's work, and so for a callback that drops a handle. There it gets a thread
    /// of its own, and leaks if none can be started.
    #[inline]
    pub fn release(self: &Arc<Self>, calls: impl FnOnce() -> Result<()> + Send + 'static) {
        if Callback::is_running() {
            let (context, thread) = (self.clone(), Builder::new().name("vaddr-release".into()));
            let _ = thread.spawn(move || context.run(calls));
        } else {
            let _ = self.run(calls);
        }
    }

    /// Runs a call that waits for work. If the call fails, this waits for the whole context instead.
    pub fn wait(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        self.run(call).inspect_err(|_| self.finish())
    }

    /// Waits for all of the context's work. If that fails, the context runs nothing any more.
    pub fn finish(&self) {
        // SAFETY: the call takes no arguments.
        let _ = self.run(|| unsafe { cu!(cuCtxSynchronize()) });
    }

    /// Lets copies from `peer` go over the bus, where that is possible. Otherwise the driver sends
    /// them through the host, so a failure here costs only speed. This context must be current.
    pub fn try_direct_access(&self, peer: &Self) {
        let mut tried = self.peers.lock();
        if tried.contains(&peer.facts.device) {
            return;
        }
        tried.push(peer.facts.device);
        if peer.facts.is_reachable_from(self.facts.index).unwrap_or(false) {
            // SAFETY: `peer` is retained.
            let _ = unsafe { cu!(cuCtxEnablePeerAccess(peer.handle, 0)) };
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this is the reference that `retain` took. No caller is left to report a failure to.
        let _ = unsafe { cu!(cuDevicePrimaryCtxRelease_v2(self.facts.device)) };
    }
}

/// The context as a [`Backend`], defined here so that a queue can find the context of a peer.
pub(super) struct CudaBackend(pub Arc<Context>);

impl CudaBackend {
    pub fn of(backend: &dyn Backend) -> Option<&Self> {
        (backend as &dyn Any).downcast_ref()
    }
}
