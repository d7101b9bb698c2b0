//! The hot paths allocate nothing on the Rust heap. This test counts with a global allocator of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use vaddr::{Device, Grid, KernelSupport};

struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The heap allocations of `work` on this thread, once it is warm.
fn allocations_when_warm(work: impl Fn()) -> u64 {
    (0..20).for_each(|_| work());
    let before = ALLOCATIONS.get();
    (0..100).for_each(|_| work());
    ALLOCATIONS.get() - before
}

#[test]
fn the_counter_counts() {
    assert_eq!(allocations_when_warm(|| drop(std::hint::black_box(Box::new(1)))), 100);
}

#[test]
fn a_launch_allocates_nothing() {
    for spec in ["cpu", "opencl"] {
        let device = Device::open(spec).unwrap();
        let kernel = match device.properties().kernels {
            KernelSupport::Host => {
                device.host_kernel("k", |_: &Grid, _: u32, _: *const f32, _: *mut f32| {})
            }
            _ => device.compile(
                "kernel void k(uint n, constant float *x, global float *y) {}",
                "",
                "k",
            ),
        };
        let (kernel, stream) = (kernel.unwrap(), device.stream().unwrap());
        let x = device.allocate::<f32>(16).unwrap();
        let launch = || {
            // SAFETY: the kernel touches no memory.
            unsafe { stream.launch(&kernel, 1, (1u32, &x + 3, &x + 7)) }.unwrap();
            stream.sync().unwrap();
        };
        assert_eq!(allocations_when_warm(launch), 0, "{spec}");
    }
}

#[test]
fn allocate_free_and_failed_lookups_of_pseudo_pointers_allocate_nothing() {
    let (device, other) = (Device::open("opencl").unwrap(), Device::open("opencl").unwrap());
    let labelled = device.allocate::<u8>(8).unwrap().labelled("kept");
    let work = || {
        let freed = device.allocate::<u8>(100).unwrap().addr();
        assert!(device.resolve(freed).is_err() && device.resolve(&labelled + 9).is_err());
        assert!(other.resolve(&labelled).is_err());
    };
    assert_eq!(allocations_when_warm(work), 0);
}

#[test]
fn a_warm_cache_allocates_nothing() {
    for spec in ["cpu", "opencl"] {
        let stream = Device::open(spec).unwrap().stream().unwrap();
        let work = || (0..1000).for_each(|len| drop(stream.allocate::<u32>(len).unwrap()));
        assert_eq!(allocations_when_warm(work), 0, "{spec}");
    }
}
