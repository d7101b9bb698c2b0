//! A runtime's own context, queue and buffers.

use std::ptr;

use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::types::CL_TRUE;
use vaddr::{Access, Device, ErrorKind, External, RawHandle, Result, VAddr};

use crate::common::{add_kernel, assert_refused, items};
use crate::open;

struct Runtime {
    buffer: Buffer<u8>,
    queue: CommandQueue,
    context: Context,
}

impl Runtime {
    fn new() -> Self {
        let device = opencl3::device::Device::new(open("").properties().raw_device.as_ptr());
        let context = Context::from_device(&device).unwrap();
        // SAFETY: no host pointer is passed.
        let buffer =
            unsafe { Buffer::create(&context, CL_MEM_READ_WRITE, 1024, ptr::null_mut()) }.unwrap();
        Self { buffer, queue: queue_of(&context), context }
    }

    fn adopt(&self) -> Device {
        let [context, device] =
            [self.context.get(), self.context.default_device()].map(RawHandle::from_ptr);
        // SAFETY: both are live.
        unsafe { Device::adopt_opencl(context, device, "budget=1MiB") }.unwrap()
    }

    fn references(&self) -> [u32; 3] {
        [
            self.context.reference_count(),
            self.queue.reference_count(),
            self.buffer.reference_count(),
        ]
        .map(Result::unwrap)
    }
}

fn queue_of(context: &Context) -> CommandQueue {
    CommandQueue::create_default(context, 0).unwrap()
}

fn adopt(device: &Device, buffer: &Buffer<u8>) -> Result<VAddr> {
    // SAFETY: the buffer is live, and the tests use it only on the adopted queue.
    unsafe { device.adopt(External::ClMem(RawHandle::from_ptr(buffer.get()))) }
}

#[test]
fn old_and_new_call_sites_share_a_queue_and_a_buffer() {
    let mut runtime = Runtime::new();
    let device = runtime.adopt();
    // SAFETY: the queue is live.
    let stream = unsafe { device.adopt_stream(RawHandle::from_ptr(runtime.queue.get())) }.unwrap();
    let (addr, add, mut found) =
        (adopt(&device, &runtime.buffer).unwrap(), add_kernel(&device).unwrap(), [0; 6]);
    // SAFETY: every range lies in the buffer.
    unsafe {
        runtime.queue.enqueue_fill_buffer(&mut runtime.buffer, &[1], 0, 1024, &[]).unwrap();
        stream.launch(&add, items(3), (4u8, addr + 1001)).unwrap();
        runtime.queue.enqueue_read_buffer(&runtime.buffer, CL_TRUE, 1000, &mut found, &[]).unwrap();
    }
    assert_eq!(found, [1, 5, 5, 5, 1, 1]);
    assert_eq!(device.stream().unwrap().get(addr + 1003).unwrap(), 5);
    assert_refused(stream.get(addr + 1024), ErrorKind::OutOfBounds, "1024 bytes");
    let pinned = stream.pin(addr + 77, 1, Access::Read).unwrap();
    assert_eq!(
        (pinned.buffer().as_ptr(), pinned.offset(), pinned.queue().as_ptr()),
        (runtime.buffer.get(), 77, runtime.queue.get())
    );
}

#[test]
fn work_queued_before_adoption_is_ordered() {
    let mut runtime = Runtime::new();
    let device = runtime.adopt();
    // SAFETY: the queue is live, and both ranges lie in the buffer.
    let _theirs = unsafe {
        runtime.queue.enqueue_write_buffer(&mut runtime.buffer, CL_TRUE, 0, &[0], &[]).unwrap();
        (1..=200).for_each(|byte| {
            drop(runtime.queue.enqueue_fill_buffer(&mut runtime.buffer, &[byte], 0, 1024, &[]))
        });
        device.adopt_stream(RawHandle::from_ptr(runtime.queue.get())).unwrap()
    };
    assert_eq!(
        device.stream().unwrap().get(adopt(&device, &runtime.buffer).unwrap()).unwrap(),
        200
    );
}

#[test]
fn two_devices_of_one_context_copy_without_host_memory() {
    let runtime = Runtime::new();
    let [to, from] = [(); 2].map(|()| runtime.adopt().stream().unwrap());
    let _neighbours = [&to, &from].map(|stream| stream.upload(&[0u8]).unwrap());
    let (x, y) = (from.upload(&[1u32, 2, 3, 4]).unwrap(), to.upload(&[9u32; 4]).unwrap());
    to.copy_from_async(&y + 1, &from, &x + 2, 2).and(from.fill(&x, 0, 4)).unwrap();
    assert_eq!(to.device().stats().staging_bytes, 0);
    assert_eq!(to.read_vec(&y, 4).unwrap(), [9, 3, 4, 9]);
}

#[test]
fn references_are_taken_and_given_back() {
    let runtime = Runtime::new();
    let before = runtime.references();
    let device = runtime.adopt();
    // SAFETY: the queue is live.
    let stream = unsafe { device.adopt_stream(RawHandle::from_ptr(runtime.queue.get())) }.unwrap();
    let addr = adopt(&device, &runtime.buffer).unwrap();
    assert!(runtime.references().iter().zip(before).all(|(now, before)| *now > before));
    device.free(addr).unwrap();
    stream.sync().unwrap();
    assert_eq!(runtime.references()[2], before[2]);
    adopt(&device, &runtime.buffer).unwrap();
    drop((stream, device));
    // PoCL's queue keeps its last event, which holds the queue and the context, until the queue goes.
    assert_eq!(runtime.references()[2], before[2]);
    let Runtime { buffer, queue, context } = runtime;
    drop((buffer, queue));
    // The driver's threads release a finished command a moment later.
    let is_last = |_| {
        std::thread::sleep(std::time::Duration::from_millis(2));
        context.reference_count().unwrap() == 1
    };
    assert!((0..1000).any(is_last), "something still holds the context");
}

#[test]
fn objects_that_do_not_fit_are_refused() {
    let (runtime, other) = (Runtime::new(), Runtime::new());
    let device = runtime.adopt();
    assert_refused(adopt(&device, &other.buffer), ErrorKind::Foreign, "another OpenCL context");
    // SAFETY: each handle is live or null.
    unsafe {
        assert_refused(
            device.adopt_stream(RawHandle::from_ptr(other.queue.get())),
            ErrorKind::Foreign,
            "another",
        );
        assert_refused(device.adopt_stream(RawHandle(0)), ErrorKind::InvalidInput, "null");
        assert_refused(
            Device::adopt_opencl(RawHandle(0), RawHandle(0), ""),
            ErrorKind::InvalidInput,
            "null",
        );
    }
    let part = |origin| {
        // SAFETY: each part lies in the buffer.
        unsafe { runtime.buffer.create_sub_buffer(CL_MEM_READ_WRITE, origin, 256) }.unwrap()
    };
    let (first, second, straddling) = (part(0), part(256), part(128));
    adopt(&device, &first).and(adopt(&device, &second)).unwrap();
    for overlapping in [&first, &straddling, &runtime.buffer] {
        assert_refused(
            adopt(&device, overlapping),
            ErrorKind::InvalidInput,
            "already has an address",
        );
    }
}

#[test]
fn an_overlapping_copy_can_be_longer_than_the_largest_buffer() {
    let owner = crate::open("pool=off").stream().unwrap();
    let mut expected = Vec::from_iter(0..4000u32);
    let x = owner.upload(&expected).unwrap();
    let pinned = owner.pin(&x, x.len(), vaddr::Access::ReadWrite).unwrap();
    let vaddr::Properties { raw_context, raw_device, .. } = *owner.device().properties();
    // SAFETY: the owner keeps all three objects alive, and does nothing meanwhile.
    let (device, addr) = unsafe {
        let device = Device::adopt_opencl(raw_context, raw_device, "max-buffer=4KiB").unwrap();
        let addr = device.adopt(External::ClMem(pinned.buffer())).unwrap();
        (device, addr.cast::<u32>())
    };
    let stream = device.stream().unwrap();
    stream.copy(addr + 1, addr, 3000).unwrap();
    expected.copy_within(..3000, 1);
    assert_eq!(stream.read_vec(addr, 4000).unwrap(), expected);
}
