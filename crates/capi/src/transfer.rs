//! Asynchronous transfers. C has no moves, so one handle is both the buffer and its transfer.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use vaddr::{Error, HostBuffer, Result, Stream, Transfer, TransferError, VAddr};

use crate::device::{device_of, vaddr_device};
use crate::status::{guard, produce, release, required};
use crate::stream::{count, stream_of, vaddr_stream};
use crate::vaddr_t;

/// Host memory for one transfer at a time, page-locked where the driver offers that. One thread
/// at a time may use the handle.
pub struct vaddr_host_buffer {
    data: *mut c_void,
    /// Exactly one of these two is there.
    idle: Option<HostBuffer<u8>>,
    busy: Option<Transfer<u8>>,
}

impl vaddr_host_buffer {
    /// Keeps the buffer of a failed transfer.
    fn recover<T>(&mut self, outcome: Result<T, TransferError<u8>>) -> Result<T> {
        outcome.map_err(|failed| {
            let (error, buffer) = failed.into_parts();
            self.idle = Some(buffer);
            error
        })
    }
}

type Begin = fn(&Stream, VAddr, HostBuffer<u8>) -> Result<Transfer<u8>, TransferError<u8>>;

fn start(
    stream: Option<&vaddr_stream>,
    addr: vaddr_t,
    buffer: Option<&mut vaddr_host_buffer>,
    bytes: u64,
    begin: Begin,
) -> c_int {
    guard(|| {
        let (stream, buffer) = (stream_of(stream)?, required(buffer, "buffer")?);
        let in_use = || {
            Error::invalid("the host buffer is in a transfer; call vaddr_host_buffer_wait first")
        };
        buffer.idle.as_mut().ok_or_else(in_use)?.set_len(count(bytes)?)?;
        let begun = begin(stream, VAddr::new(addr), buffer.idle.take().ok_or_else(in_use)?);
        buffer.busy = Some(buffer.recover(begun)?);
        Ok(())
    })
}

/// Allocates zeroed host memory. It works with any device, and may outlive this one.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_host_buffer_create(
    device: Option<&vaddr_device>,
    bytes: u64,
    out: Option<&mut MaybeUninit<Box<vaddr_host_buffer>>>,
) -> c_int {
    produce(out, || {
        let mut buffer = device_of(device)?.host_buffer::<u8>(count(bytes)?)?;
        Ok(Box::new(vaddr_host_buffer {
            data: buffer.as_mut_ptr().cast(),
            idle: Some(buffer),
            busy: None,
        }))
    })
}

/// The memory, aligned to 64 bytes. It never moves. Leave it alone from the start of a transfer
/// until vaddr_host_buffer_wait.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_host_buffer_data(
    buffer: Option<&vaddr_host_buffer>,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    produce(out, || Ok(required(buffer, "buffer")?.data))
}

/// Queues a write of the buffer's first `bytes`.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_write_async(
    stream: Option<&vaddr_stream>,
    dst: vaddr_t,
    buffer: Option<&mut vaddr_host_buffer>,
    bytes: u64,
) -> c_int {
    start(stream, dst, buffer, bytes, Stream::write_async)
}

/// Queues a read into the buffer's first `bytes`.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_read_async(
    stream: Option<&vaddr_stream>,
    buffer: Option<&mut vaddr_host_buffer>,
    src: vaddr_t,
    bytes: u64,
) -> c_int {
    start(stream, src, buffer, bytes, |stream, src, buffer| stream.read_async(buffer, src))
}

/// Gives 1 if vaddr_host_buffer_wait would return at once, else 0.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_host_buffer_is_done(
    buffer: Option<&vaddr_host_buffer>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> c_int {
    produce(out, || {
        Ok(required(buffer, "buffer")?.busy.as_ref().map_or(Ok(true), Transfer::is_done)?.into())
    })
}

/// Waits for the buffer's transfer, if it has one, and reports its stream's queued failures. The
/// buffer is idle afterwards, also on failure.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_host_buffer_wait(buffer: Option<&mut vaddr_host_buffer>) -> c_int {
    guard(|| {
        let buffer = required(buffer, "buffer")?;
        if let Some(transfer) = buffer.busy.take() {
            buffer.idle = Some(buffer.recover(transfer.wait())?);
        }
        Ok(())
    })
}

/// Releases the buffer without waiting. A transfer in flight still completes.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_host_buffer_destroy(buffer: Option<Box<vaddr_host_buffer>>) -> c_int {
    release(buffer)
}
