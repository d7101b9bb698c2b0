//! Living beside other users of the driver, for whom raw calls stand here.

use std::ptr;

use cudarc::driver::sys::{self, CUcontext, CUstream};
use vaddr::{Access, Arg, Device, ErrorKind, External, RawHandle, VAddr, VPtr};

use crate::common::{add_kernel, assert_refused};
use crate::{open, with_driver};

pub fn current_context() -> CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: the call writes one handle.
    unsafe { sys::cuCtxGetCurrent(&mut context) }.result().unwrap();
    context
}

/// A runtime with its primary context current, a stream, and 4,096 zeroed bytes.
pub struct Runtime {
    index: i32,
    pub stream: CUstream,
    pub memory: VAddr,
}

impl Runtime {
    pub fn start(index: i32) -> Self {
        let (mut context, mut stream, mut memory) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: each call writes one handle, or uses those before it.
        unsafe {
            sys::cuInit(0).result().unwrap();
            sys::cuDevicePrimaryCtxRetain(&mut context, index).result().unwrap();
            sys::cuCtxPushCurrent_v2(context).result().unwrap();
            sys::cuStreamCreate(&mut stream, 1).result().unwrap();
            sys::cuMemAlloc_v2(&mut memory, 4096).result().unwrap();
        }
        let runtime = Self { index, stream, memory: VAddr::new(memory) };
        runtime.fill(runtime.memory, 0, 4096);
        runtime.read(runtime.memory, 1);
        runtime
    }

    pub fn fill(&self, dst: VAddr, byte: u8, len: usize) {
        // SAFETY: the tests keep within their memory.
        unsafe { sys::cuMemsetD8Async(dst.get(), byte, len, self.stream) }.result().unwrap();
    }

    pub fn read(&self, src: VAddr, len: usize) -> Vec<u8> {
        let mut bytes = vec![0u8; len];
        // SAFETY: the tests keep within their memory, and the copy is waited for.
        unsafe {
            sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), src.get(), len, self.stream)
                .result()
                .unwrap();
            sys::cuStreamSynchronize(self.stream).result().unwrap();
        }
        bytes
    }

    pub fn lend(&self, offset: u64, len_bytes: u64) -> External {
        External::Cuda { start: self.memory + offset, len_bytes }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // SAFETY: all of these are its own.
        unsafe {
            sys::cuStreamSynchronize(self.stream).result().unwrap();
            sys::cuStreamDestroy_v2(self.stream).result().unwrap();
            sys::cuMemFree_v2(self.memory.get()).result().unwrap();
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()).result().unwrap();
            sys::cuDevicePrimaryCtxRelease_v2(self.index).result().unwrap();
        }
    }
}

#[test]
fn an_address_is_the_device_pointer_in_the_primary_context() {
    with_driver(|| {
        let (device, stream) = open();
        let x = stream.upload(&[1u8, 2, 3, 4]).unwrap();
        assert!(current_context().is_null(), "a context was left current");

        let runtime = Runtime::start(0);
        assert_eq!(RawHandle::from_ptr(current_context()), device.properties().raw_context);
        assert_eq!(runtime.read(x.addr() + 1, 3), [2, 3, 4]);
        let pinned = stream.pin(&x + 2, 2, Access::Read).unwrap();
        assert_eq!(pinned.buffer().0 + pinned.offset(), (&x + 2).addr().get());
        drop((pinned, x, stream, device));
        assert_eq!(runtime.read(runtime.memory, 2), [0, 0], "closing took the context away");
    });
}

#[test]
fn a_launch_passes_unknown_pointers_and_refuses_those_that_cannot_work() {
    with_driver(|| {
        let ((device, stream), runtime) = (open(), Runtime::start(0));
        let add = add_kernel(&device).unwrap();
        // SAFETY: the kernel adds to two bytes, which the one launch that is accepted has.
        let launch = |pointer: Arg<'_>| unsafe { stream.launch(&add, 2, (5u8, pointer)) };
        launch((runtime.memory + 1).into()).unwrap();
        stream.sync().unwrap();
        assert_eq!(runtime.read(runtime.memory, 4), [0, 5, 5, 0]);

        assert_refused(launch(Arg::writes(runtime.memory, 2)), ErrorKind::Unallocated, "adopted");
        assert_refused(stream.fill(runtime.memory, 0, 2), ErrorKind::Unallocated, "cuda:0");
        let opaque = vaddr_testkit::Sim::new().open("").unwrap();
        let pseudo = opaque.allocate::<u8>(2).unwrap();
        assert_refused(launch((&pseudo).into()), ErrorKind::Foreign, "pseudo-pointer");
        let forged = VAddr::new(0xbff8_0000_0000_0100);
        assert_refused(launch(forged.into()), ErrorKind::Unallocated, "pseudo-pointer");
        let host = Device::open("cpu").unwrap().allocate::<u8>(2).unwrap();
        assert_refused(launch((&host).into()), ErrorKind::Foreign, "cpu:0");

        let words = device.compile("kernel void k(global int *p) {}", "", "k").unwrap();
        // SAFETY: the kernel touches nothing.
        let misaligned = unsafe { stream.launch(&words, 1, (runtime.memory + 2,)) };
        assert_refused(misaligned, ErrorKind::Misaligned, "4 bytes");
    });
}

#[test]
fn memory_just_after_a_block_is_not_taken_for_ours() {
    with_driver(|| {
        let device = crate::try_open("pool=off").unwrap();
        let (stream, add) = (device.stream().unwrap(), add_kernel(&device).unwrap());
        let ours = device.allocate::<u8>(4096 - 256).unwrap();
        let runtime = Runtime::start(0);
        assert!(crate::is_on_hardware() || runtime.memory == ours.addr() + 4096);
        // SAFETY: the runtime has this byte.
        unsafe { stream.launch(&add, 1, (5u8, runtime.memory)) }.unwrap();
        stream.sync().unwrap();
        assert_eq!(runtime.read(runtime.memory, 1), [5]);
    });
}

#[test]
fn adopted_memory_is_checked_and_ordered_after_the_callers_work() {
    with_driver(|| {
        let ((device, ours), runtime) = (open(), Runtime::start(0));
        // SAFETY: the runtime outlives the stream and the addresses, and uses its own stream only.
        let (theirs, adopt) = unsafe {
            let stream = device.adopt_stream(RawHandle::from_ptr(runtime.stream)).unwrap();
            (stream, |memory| device.adopt(memory))
        };
        runtime.fill(runtime.memory, 7, 4096);
        let addr = adopt(runtime.lend(3, 100)).unwrap();
        assert_eq!((addr, device.stats().adopted_bytes), (runtime.memory + 3, 100));
        ours.fill((addr + 4).cast(), 0x0102_0304u32, 1).unwrap();
        ours.fill((addr + 9).cast(), 0x0506_0708u32, 1).unwrap();
        let expected = [7, 7, 7, 7, 4, 3, 2, 1, 7, 8, 7, 6, 5, 7];
        assert_eq!(theirs.read_vec(addr, 14).unwrap(), expected);

        assert_refused(ours.fill(addr, 0, 101), ErrorKind::OutOfBounds, "100 bytes");
        assert_refused(adopt(runtime.lend(102, 8)), ErrorKind::InvalidInput, "already has");
        assert_refused(adopt(runtime.lend(200, 1 << 40)), ErrorKind::OutOfBounds, "overrun");
        assert_refused(
            adopt(runtime.lend(200, u64::MAX)),
            ErrorKind::InvalidInput,
            "no device memory",
        );
        assert_refused(adopt(runtime.lend(200, 0)), ErrorKind::InvalidInput, "no device memory");
        let start = VAddr::new(expected.as_ptr() as u64);
        assert_refused(
            adopt(External::Cuda { start, len_bytes: 4 }),
            ErrorKind::InvalidInput,
            "no device memory",
        );
        assert_refused(
            adopt(External::ClMem(RawHandle(0))),
            ErrorKind::Unsupported,
            "device pointers",
        );

        // Once freed it is unknown again, and can be adopted again.
        device.free(addr).unwrap();
        // SAFETY: the runtime has this byte.
        unsafe { theirs.launch(&add_kernel(&device).unwrap(), 1, (1u8, addr)) }.unwrap();
        let again = adopt(runtime.lend(0, 4096)).unwrap();
        assert_eq!(ours.get(again + 3).unwrap(), 8);
        device.free(again).unwrap();
        drop(theirs);
    });
}

#[test]
fn the_caller_may_destroy_its_stream_once_ours_is_dropped() {
    with_driver(|| {
        let (device, ours) = open();
        let x = ours.upload(&[0u8; 8]).unwrap();
        let runtime = Runtime::start(0);
        // SAFETY: the runtime outlives the stream.
        let theirs = unsafe { device.adopt_stream(RawHandle::from_ptr(runtime.stream)) }.unwrap();
        theirs.fill(&x, 1, 8).unwrap();
        // This leaves an early marker that is being polled.
        device.trim().and_then(|()| theirs.record()).unwrap();
        theirs.fill(&x + 4, 2, 4).unwrap();
        drop(theirs);
        drop(runtime);
        assert_eq!(ours.read_vec(&x, 8).unwrap(), [1, 1, 1, 1, 2, 2, 2, 2]);
    });
}

#[test]
fn the_legacy_default_stream_is_adopted_and_the_per_thread_one_refused() {
    with_driver(|| {
        let (device, ours) = open();
        // SAFETY: default streams always exist.
        let adopt = |handle| unsafe { device.adopt_stream(RawHandle(handle)) };
        let x = device.allocate::<u16>(3).unwrap();
        for handle in [0, 1] {
            adopt(handle).unwrap().fill(&x, 300 + handle as u16, 3).unwrap();
            assert_eq!(ours.read_vec(&x, 3).unwrap(), [300 + handle as u16; 3]);
        }
        assert_refused(adopt(2), ErrorKind::Unsupported, "per-thread");
        assert_refused(ours.get(VPtr::<u8>::NULL), ErrorKind::Null, "cuda:0");
    });
}
