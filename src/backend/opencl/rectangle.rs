//! Two-dimensional copies, which OpenCL calls rectangles.

use std::ptr;
use std::sync::Arc;

use super::cl::{self, CL_FALSE};
use super::commands::OpenClQueue;
use super::memory::root_of;
use crate::backend::{Fence, Place, Rows, Side};
use crate::error::{Error, Result};

/// # Safety
///
/// As [`Queue::copy_2d`](crate::backend::Queue::copy_2d). With real pointers the call has the blocks to itself.
pub(super) unsafe fn copy(
    queue: &OpenClQueue,
    dst: Side,
    src: Side,
    rows: &Rows,
) -> Result<Arc<dyn Fence>> {
    let (region, zero) = ([rows.width_bytes as usize, rows.height as usize, 1], [0; 3]);
    let (region, zero, to, from) = (
        region.as_ptr(),
        zero.as_ptr(),
        rows.dst_pitch_bytes as usize,
        rows.src_pitch_bytes as usize,
    );
    let locate = |place, pitch: usize| {
        let Place { buffer, offset } = queue.context.in_buffer(place);
        (buffer.as_ptr(), [offset as usize % pitch, offset as usize / pitch, 0])
    };
    let handle = queue.handle.0;
    // SAFETY: each list has three sizes, and the caller vouches for both extents.
    let (call, queued) = unsafe {
        match (dst, src) {
            (Side::Device(dst), Side::Device(src)) => {
                let (dst, src) = (without_sub_buffer(queue, dst)?, without_sub_buffer(queue, src)?);
                let ((dst, dst_at), (src, src_at)) = (locate(dst, to), locate(src, from));
                if dst == src && to != from {
                    return Err(Error::unsupported("rectangles in one buffer need the same pitch"));
                }
                let (src_at, dst_at) = (src_at.as_ptr(), dst_at.as_ptr());
                (
                    "clEnqueueCopyBufferRect",
                    cl::enqueue_copy_buffer_rect(
                        handle,
                        src,
                        dst,
                        src_at,
                        dst_at,
                        region,
                        from,
                        0,
                        to,
                        0,
                        0,
                        ptr::null(),
                    ),
                )
            }
            (Side::Device(dst), Side::Host(src)) => {
                let ((dst, at), src) = (locate(dst, to), src.cast());
                let waits = queue.wait_list()?;
                (
                    "clEnqueueWriteBufferRect",
                    cl::enqueue_write_buffer_rect(
                        handle,
                        dst,
                        CL_FALSE,
                        at.as_ptr(),
                        zero,
                        region,
                        to,
                        0,
                        from,
                        0,
                        src,
                        waits.len(),
                        waits.as_ptr(),
                    ),
                )
            }
            (Side::Host(dst), Side::Device(src)) => {
                let ((src, at), dst) = (locate(src, from), dst.cast());
                let waits = queue.wait_list()?;
                (
                    "clEnqueueReadBufferRect",
                    cl::enqueue_read_buffer_rect(
                        handle,
                        src,
                        CL_FALSE,
                        at.as_ptr(),
                        zero,
                        region,
                        from,
                        0,
                        to,
                        0,
                        dst,
                        waits.len(),
                        waits.as_ptr(),
                    ),
                )
            }
            (Side::Host(_), Side::Host(_)) => unreachable!("one side is on the device"),
        }
    };
    // The library has checked the extents. Drivers may count whole pitches, or see an overlap where rows wrap round.
    if let Err(cl::CL_INVALID_VALUE | cl::CL_MEM_COPY_OVERLAP) = queued {
        return Err(Error::unsupported(format!("{call} refused the rectangle")));
    }
    queue.track_transfer(call, queued)
}

/// PoCL 3.1 crashes on a rectangle between sub-buffers. Before version 7 it turns them into their parents anyway.
fn without_sub_buffer(queue: &OpenClQueue, place: Place) -> Result<Place> {
    if queue.context.svm.is_some()
        || queue.context.facts.pocl_version().is_none_or(|major| major >= 7)
    {
        return Ok(place);
    }
    root_of(place.buffer).map(|(buffer, start)| Place { buffer, offset: start + place.offset })
}
