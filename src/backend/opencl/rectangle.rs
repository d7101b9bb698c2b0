//! Two-dimensional copies, which OpenCL calls rectangles.

use std::ptr;
use std::sync::Arc;

use super::cl::{self, CL_FALSE};
use super::commands::OpenClQueue;
use super::memory::root_of;
use crate::backend::{Fence, Place, Rows, Side};
use crate::error::{Error, Result};

const COPY: &str = "clEnqueueCopyBufferRect";
const MOST_DETOUR_BYTES: u64 = 4 << 20;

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
                let (mut src, mut src_at, mut from) = (src, src_at, from);
                let copy = |[dst, src]: [_; 2],
                            [dst_at, src_at]: [[usize; 3]; 2],
                            [to, from]: [usize; 2]| {
                    let (src_at, dst_at) = (src_at.as_ptr(), dst_at.as_ptr());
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
                    )
                };
                // Rectangles in one buffer must have the same pitch.
                let detour =
                    (dst == src && to != from).then(|| detour_for(queue, rows)).transpose()?;
                if let Some(detour) = detour {
                    let (packed, width) = (detour.cast(), rows.width_bytes as usize);
                    let packing = copy([packed, src], [[0; 3], src_at], [width, from]);
                    queue.track(COPY, refusing(COPY, packing)?)?;
                    (src, src_at, from) = (packed, [0; 3], width);
                }
                (COPY, copy([dst, src], [dst_at, src_at], [to, from]))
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
    queue.track_transfer(call, refusing(call, queued)?)
}

/// The library has checked the extents. Drivers may count whole pitches, or see an overlap where rows wrap round.
fn refusing<T>(call: &str, queued: Result<T, i32>) -> Result<Result<T, i32>> {
    if let Err(cl::CL_INVALID_VALUE | cl::CL_MEM_COPY_OVERLAP) = queued {
        return Err(Error::unsupported(format!("{call} refused the rectangle")));
    }
    Ok(queued)
}

/// The queue's buffer for packed rows, which its commands use in turn. No budget counts it, so it is small.
fn detour_for(queue: &OpenClQueue, rows: &Rows) -> Result<cl::cl_mem> {
    let len_bytes = rows.width_bytes * rows.height;
    if len_bytes > MOST_DETOUR_BYTES {
        return Err(Error::unsupported("rectangles in one buffer need the same pitch"));
    }
    let mut detour = queue.detour.lock();
    if let Some((buffer, _)) = detour.as_ref().filter(|it| it.1 >= len_bytes) {
        return Ok(buffer.0);
    }
    // The driver keeps a smaller one until its commands have ended.
    let len_bytes = len_bytes.next_power_of_two();
    let buffer = queue.context.create_committed_buffer(len_bytes as usize)?;
    Ok(detour.insert((buffer, len_bytes)).0.0)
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
