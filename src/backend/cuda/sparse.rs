//! Reserved addresses, mapped page by page through the driver's virtual memory calls.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationProp_st__bindgen_ty_1,
    CUmemAllocationType, CUmemLocation, CUmemLocation_st__bindgen_ty_1, CUmemLocationType,
    CUresult,
};
use parking_lot::Mutex;

use super::context::Context;
use super::driver;
use super::queue::CudaQueue;
use crate::backend::{Buffer, Place, Queue, RawHandle};
use crate::error::{Error, Result};
use crate::sync::assert_may_wait;

pub(super) struct SparseMemory {
    addresses: Range<u64>,
    pub page_bytes: u64,
    /// The driver unmaps only whole mappings, so each page is one.
    mapped: Mutex<BTreeSet<u64>>,
    /// Given to each page; see [`access_of`].
    access: Vec<CUmemAccessDesc>,
    /// Zeroes new pages, behind no other work.
    queue: CudaQueue,
    context: Arc<Context>,
}

fn location(index: i32) -> CUmemLocation {
    let device = CUmemLocation_st__bindgen_ty_1 { id: index };
    CUmemLocation {
        type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        __bindgen_anon_1: device,
    }
}

fn device_memory(context: &Context) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location: location(context.facts.index),
        win32HandleMetaData: std::ptr::null_mut(),
        // SAFETY: the struct holds only integers.
        allocFlags: unsafe { std::mem::zeroed::<CUmemAllocationProp_st__bindgen_ty_1>() },
    }
}

/// Access for the owner and for every GPU that can reach it. Enabling peer access does not cover mapped pages, and
/// granting it at a peer's first copy would make that copy wait.
fn access_of(context: &Context) -> Result<Vec<CUmemAccessDesc>> {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let mut access = Vec::new();
    for index in 0..driver::load()?.devices {
        if index == context.facts.index || context.facts.is_reachable_from(index)? {
            access.push(CUmemAccessDesc { location: location(index), flags });
        }
    }
    Ok(access)
}

impl SparseMemory {
    pub fn new(context: Arc<Context>, len_bytes: u64) -> Result<Self> {
        let access = access_of(&context)?;
        let (queue, mut start, mut page) = (CudaQueue::create(context.clone())?, 0, 0);
        let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: each call writes one integer.
        let reserved = context.run(|| unsafe {
            cu!(cuMemGetAllocationGranularity(&mut page, &device_memory(&context), least))?;
            let len = (len_bytes as usize).next_multiple_of(page);
            cu!(cuMemAddressReserve(&mut start, len, page, 0, 0)).map(|()| len as u64)
        });
        let len_bytes = reserved.map_err(|error| {
            if driver::is(&error, CUresult::CUDA_ERROR_NOT_SUPPORTED) {
                Error::unsupported(format!("the device has no virtual memory management: {error}"))
            } else {
                error
            }
        })?;
        let (addresses, page_bytes) = (start..start + len_bytes, page as u64);
        Ok(Self { addresses, page_bytes, mapped: Mutex::default(), access, queue, context })
    }

    /// # Safety
    ///
    /// `start` is a page of this buffer, and the context is current.
    unsafe fn map(&self, start: u64) -> Result<()> {
        let (mut memory, len) = (0, self.page_bytes as usize);
        // A page stays mapped if the driver has failed to unmap it.
        if self.mapped.lock().contains(&start) {
            return Ok(());
        }
        // SAFETY: the first call writes one handle. The mapping keeps the memory once that is released.
        unsafe {
            cu!(cuMemCreate(&mut memory, len, &device_memory(&self.context), 0))?;
            let mapped = cu!(cuMemMap(start, len, 0, memory, 0));
            let _ = cu!(cuMemRelease(memory));
            mapped.map(|()| _ = self.mapped.lock().insert(start))
        }
    }
}

impl Buffer for SparseMemory {
    fn handle(&self) -> RawHandle {
        RawHandle(self.addresses.start)
    }

    unsafe fn commit_pages(&self, addresses: Range<u64>) -> Result<()> {
        let (start, len_bytes) = (addresses.start, addresses.end - addresses.start);
        // SAFETY: the caller vouches for the pages, which are all mapped before they are made accessible and filled.
        let committed = self.context.run(|| unsafe {
            addresses
                .clone()
                .step_by(self.page_bytes as usize)
                .try_for_each(|page| self.map(page))?;
            cu!(cuMemSetAccess(
                start,
                len_bytes as usize,
                self.access.as_ptr(),
                self.access.len()
            ))?;
            self.queue.fill(Place { buffer: RawHandle(start), offset: 0 }, &[0], len_bytes)
        });
        committed.and_then(|()| self.queue.finish()).inspect_err(|_| {
            // SAFETY: no command knows of the pages but the fill, which has ended.
            let _ = unsafe { self.release_pages(addresses) };
        })
    }

    unsafe fn release_pages(&self, addresses: Range<u64>) -> Result<()> {
        assert_may_wait();
        let mut mapped = self.mapped.lock();
        for page in Vec::from_iter(mapped.range(addresses).copied()) {
            // SAFETY: the page is one whole mapping, and the caller vouches that it is unused.
            let unmap = || unsafe { cu!(cuMemUnmap(page, self.page_bytes as usize)) };
            if self.context.run(unmap).is_ok() {
                mapped.remove(&page);
            }
        }
        Ok(())
    }
}

impl Drop for SparseMemory {
    fn drop(&mut self) {
        assert_may_wait();
        let (Range { start, end }, page_bytes) = (self.addresses.clone(), self.page_bytes as usize);
        let mapped = std::mem::take(self.mapped.get_mut());
        // SAFETY: the addresses are ours, each page is one whole mapping, and their work has ended.
        self.context.release(move || unsafe {
            mapped.into_iter().for_each(|page| _ = cu!(cuMemUnmap(page, page_bytes)));
            cu!(cuMemAddressFree(start, (end - start) as usize))
        });
    }
}
