//! Asynchronous transfers. C has no moves, so one handle is both the buffer and its transfers.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::rc::Rc;

use rangemap::RangeMap;
use vaddr::{Error, HostBuffer, Result, Stream, Transfer, VAddr};

use crate::device::{device_of, vaddr_device};
use crate::status::{guard, produce, release, required};
use crate::stream::{count, stream_of, vaddr_stream};
use crate::vaddr_t;

/// Host memory for transfers, page-locked where the driver offers that. One thread at a time may use the handle.
pub struct vaddr_host_buffer {
    data: *mut c_void,
    /// The whole buffer is never dereferenced or transferred itself.
    whole: HostBuffer<u8>,
    started: Vec<Lane>,
}

/// The transfers of one stream in one direction that have not been waited for. A stream runs in order, so the latest
/// transfer of a byte stands for the earlier ones. The stream still reports a dropped transfer's failure.
struct Lane {
    stream: Stream,
    direction: Direction,
    latest: RangeMap<usize, Started>,
}

#[derive(Clone)]
struct Started(Rc<Transfer<u8>>);

impl PartialEq for Started {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Started {}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    ToDevice,
    FromDevice,
}

impl vaddr_host_buffer {
    fn start(
        &mut self,
        stream: &Stream,
        addr: vaddr_t,
        [offset, bytes]: [u64; 2],
        direction: Direction,
    ) -> Result<()> {
        let bytes = count(offset)?..count(offset.saturating_add(bytes))?;
        let conflicts = |lane: &Lane| {
            !bytes.is_empty() && [lane.direction, direction].contains(&Direction::FromDevice)
        };
        for lane in self.started.iter().filter(|lane| conflicts(lane)) {
            for (taken, earlier) in lane.latest.overlapping(&bytes) {
                if !earlier.0.is_done()? {
                    return Err(Error::invalid(format!(
                        "the host buffer's bytes {taken:?} are still in a transfer"
                    )));
                }
            }
        }
        // SAFETY: the unfinished transfers that have some of these bytes only read them, and so does this one then.
        let part = unsafe { self.whole.share(bytes.clone()) }?;
        let transfer = match direction {
            Direction::ToDevice => stream.write_async(VAddr::new(addr), part),
            Direction::FromDevice => stream.read_async(part, VAddr::new(addr)),
        }?;
        for lane in self.started.iter_mut().filter(|lane| conflicts(lane)) {
            lane.latest.remove(bytes.clone());
        }
        self.started.retain(|lane| !lane.latest.is_empty());
        let own = self
            .started
            .iter()
            .position(|lane| (&lane.stream, lane.direction) == (stream, direction));
        let own = own.unwrap_or_else(|| {
            self.started.push(Lane { stream: stream.clone(), direction, latest: RangeMap::new() });
            self.started.len() - 1
        });
        if !bytes.is_empty() {
            self.started[own].latest.insert(bytes, Started(Rc::new(transfer)));
        }
        Ok(())
    }

    fn start_alone(
        &mut self,
        stream: &Stream,
        addr: vaddr_t,
        bytes: u64,
        direction: Direction,
    ) -> Result<()> {
        if !self.started.is_empty() {
            return Err(Error::invalid(
                "the host buffer is in a transfer; call vaddr_host_buffer_wait first",
            ));
        }
        self.start(stream, addr, [0, bytes], direction)
    }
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
            whole: buffer,
            started: Vec::new(),
        }))
    })
}

/// The memory, aligned to 64 bytes. It never moves. Leave the bytes of a transfer alone from its start
/// until vaddr_host_buffer_wait.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_host_buffer_data(
    buffer: Option<&vaddr_host_buffer>,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    produce(out, || Ok(required(buffer, "buffer")?.data))
}

/// Queues a write of the first `bytes` of a buffer that has no other transfer.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_write_async(
    stream: Option<&vaddr_stream>,
    dst: vaddr_t,
    buffer: Option<&mut vaddr_host_buffer>,
    bytes: u64,
) -> c_int {
    guard(|| {
        required(buffer, "buffer")?.start_alone(stream_of(stream)?, dst, bytes, Direction::ToDevice)
    })
}

/// Queues a read into the first `bytes` of a buffer that has no other transfer.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_read_async(
    stream: Option<&vaddr_stream>,
    buffer: Option<&mut vaddr_host_buffer>,
    src: vaddr_t,
    bytes: u64,
) -> c_int {
    guard(|| {
        required(buffer, "buffer")?.start_alone(
            stream_of(stream)?,
            src,
            bytes,
            Direction::FromDevice,
        )
    })
}

/// Queues a write of `bytes` at `offset` in the buffer. A buffer can be in any number of transfers at once, on any
/// streams, as long as none of them has bytes that an unfinished read is to fill.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_write_async_at(
    stream: Option<&vaddr_stream>,
    dst: vaddr_t,
    buffer: Option<&mut vaddr_host_buffer>,
    offset: u64,
    bytes: u64,
) -> c_int {
    guard(|| {
        required(buffer, "buffer")?.start(
            stream_of(stream)?,
            dst,
            [offset, bytes],
            Direction::ToDevice,
        )
    })
}

/// Queues a read into `bytes` at `offset` in the buffer, which no unfinished transfer may have.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_read_async_at(
    stream: Option<&vaddr_stream>,
    buffer: Option<&mut vaddr_host_buffer>,
    offset: u64,
    src: vaddr_t,
    bytes: u64,
) -> c_int {
    guard(|| {
        required(buffer, "buffer")?.start(
            stream_of(stream)?,
            src,
            [offset, bytes],
            Direction::FromDevice,
        )
    })
}

/// Gives 1 if vaddr_host_buffer_wait would return at once, else 0.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_host_buffer_is_done(
    buffer: Option<&vaddr_host_buffer>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> c_int {
    produce(out, || {
        let mut started =
            required(buffer, "buffer")?.started.iter().flat_map(|lane| lane.latest.iter());
        Ok(started
            .try_fold(true, |all, (_, it)| it.0.is_done().map(|is_done| all && is_done))?
            .into())
    })
}

/// Waits for the buffer's transfers, and reports the first queued failure of their streams. The
/// buffer is idle afterwards, also on failure.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_host_buffer_wait(buffer: Option<&mut vaddr_host_buffer>) -> c_int {
    guard(|| {
        let started = required(buffer, "buffer")?.started.drain(..).flat_map(|lane| lane.latest);
        // A transfer that a later one has divided is waited for at its last part.
        let outcomes =
            started.filter_map(|(_, it)| Rc::into_inner(it.0)).map(|it| it.wait().map(drop));
        // Every transfer is waited for, even if another has failed.
        Ok(Vec::from_iter(outcomes).into_iter().collect::<Result<(), _>>()?)
    })
}

/// Releases the buffer without waiting. Queued transfers still complete.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_host_buffer_destroy(buffer: Option<Box<vaddr_host_buffer>>) -> c_int {
    release(buffer)
}
