//! Lends CLBlast a temporary from the pool. By itself it would create a buffer in each large product, outside the budget.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use libloading::Library;
use vaddr::{Access, Pinned, Result, Stream};

type Handle = *mut c_void;

const CL_BUFFER_CREATE_TYPE_REGION: u32 = 0x1220;

/// OpenCL's functions to create and release a sub-buffer.
pub(super) struct SubBuffers {
    create: unsafe extern "system" fn(Handle, u64, u32, *const [usize; 2], *mut c_int) -> Handle,
    release: unsafe extern "system" fn(Handle) -> c_int,
}

/// The `cl_mem`s of one product. Queued work keeps them alive.
pub(super) struct Buffers<'a> {
    /// Each with its offset in bytes.
    pub operands: [(Handle, u64); 3],
    /// Null if CLBlast has to make its own.
    pub temporary: Handle,
    created: Vec<(Handle, &'a SubBuffers)>,
    _pin: Option<Pinned>,
}

impl SubBuffers {
    /// `None` where a library does not show the symbols of those that it needs.
    ///
    /// # Safety
    ///
    /// `library` links to OpenCL, and outlives the result.
    pub unsafe fn find(library: &Library) -> Option<Self> {
        // SAFETY: the types are those of OpenCL's header.
        unsafe {
            let create = *library.get("clCreateSubBuffer").ok()?;
            Some(Self { create, release: *library.get("clReleaseMemObject").ok()? })
        }
    }
}

impl<'a> Buffers<'a> {
    /// The pinned operands have `lens` bytes.
    pub fn new(
        stream: &Stream,
        functions: Option<&'a SubBuffers>,
        (pins, lens): (&[Pinned; 3], [u64; 3]),
        temporary_bytes: usize,
    ) -> Result<Self> {
        let operands = pins.each_ref().map(|pin| (pin.buffer().as_ptr(), pin.offset()));
        let lend = || {
            stream.pin(&stream.allocate::<u8>(temporary_bytes)?, temporary_bytes, Access::ReadWrite)
        };
        let pin = match (temporary_bytes > 0).then(lend).transpose() {
            Err(error) if error.is_shortage() => None,
            pin => pin?,
        };
        let place = pin.as_ref().map(|pin| (pin.buffer().as_ptr(), pin.offset()));
        let mut buffers = Self { operands, temporary: null_mut(), created: Vec::new(), _pin: pin };
        match (place, functions) {
            (Some((block, 0)), _) => buffers.temporary = block,
            (Some((block, start)), Some(functions)) => {
                _ = buffers.divide(functions, block, start..start + temporary_bytes as u64, lens)
            }
            _ => {}
        }
        Ok(buffers)
    }

    /// CLBlast takes no offset for its temporary, and a kernel must not write both a buffer and a sub-buffer of it. So `block` is
    /// used as two sub-buffers, of which the second starts with the temporary. `None` if the driver refuses one.
    fn divide(
        &mut self,
        functions: &'a SubBuffers,
        block: Handle,
        bytes: Range<u64>,
        lens: [u64; 3],
    ) -> Option<()> {
        let sharers = self.operands.iter().zip(lens).filter(|(it, _)| it.0 == block);
        let end = sharers.map(|(it, len_bytes)| it.1 + len_bytes).fold(bytes.end, u64::max);
        let [Some(lower), Some(upper)] = [0..bytes.start, bytes.start..end].map(|part| {
            let region = [part.start as usize, (part.end - part.start) as usize];
            // SAFETY: the block is pinned, and is no sub-buffer since the pool made it. The region lies in it, and starts at the
            // block's start or at an allocation's, which is aligned.
            let created = unsafe {
                (functions.create)(block, 0, CL_BUFFER_CREATE_TYPE_REGION, &region, null_mut())
            };
            self.created.extend((!created.is_null()).then_some((created, functions)));
            (!created.is_null()).then_some(created)
        }) else {
            return None;
        };
        for operand in self.operands.iter_mut().filter(|it| it.0 == block) {
            *operand = operand
                .1
                .checked_sub(bytes.start)
                .map_or((lower, operand.1), |offset| (upper, offset));
        }
        self.temporary = upper;
        Some(())
    }
}

impl Drop for Buffers<'_> {
    fn drop(&mut self) {
        for (buffer, functions) in &self.created {
            // SAFETY: this is the one reference that `divide` got.
            unsafe { (functions.release)(*buffer) };
        }
    }
}
