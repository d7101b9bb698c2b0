//! The caller's host memory on the CPU.

use vaddr::{Access, Device, ErrorKind, External, RawHandle, Result, VAddr};
use vaddr_testkit::Stall;

use crate::common::{add_kernel, assert_refused, items};

fn adopt(device: &Device, start: *mut u8, len_bytes: usize) -> Result<VAddr> {
    // SAFETY: each test's memory outlives its device, and is left alone while work is queued.
    unsafe { device.adopt(External::Host { start, len_bytes }) }
}

#[test]
fn neighbouring_ranges_are_checked_and_leave_the_budget_alone() {
    let mut own = [1u8; 20];
    let (start, device) = (own.as_mut_ptr(), Device::open("cpu,budget=0").unwrap());
    let (stream, add) = (device.stream().unwrap(), add_kernel(&device).unwrap());
    let [first, second] = [1, 8].map(|at| adopt(&device, start.wrapping_add(at), 7).unwrap());
    assert_eq!((first.get(), second), (start.addr() as u64 + 1, first + 7));
    assert_eq!([0, 7].map(|offset| device.resolve(second + offset).unwrap().base), [second; 2]);
    assert_refused(stream.fill(first + 3, 0, 5), ErrorKind::OutOfBounds, "7 bytes");
    assert_refused(
        adopt(&device, start.wrapping_add(14), 2),
        ErrorKind::InvalidInput,
        "already has an address",
    );
    // SAFETY: there are three bytes.
    unsafe { stream.launch(&add, items(3), (4u8, first + 4)) }.unwrap();
    stream.copy(second + 1, first + 5, 2).unwrap();
    let stats = device.stats();
    assert_eq!((stats.adopted_bytes, stats.live_bytes, stats.reserved_bytes), (14, 0, 0));
    device.free(first).unwrap();
    assert_eq!(stream.get(second + 2).unwrap(), 5);
    device.free(second).unwrap();
    stream.sync().unwrap();
    assert_eq!((device.stats().adopted_bytes, device.stats().driver_frees), (0, 0));
    assert_eq!(own[..12], [1, 1, 1, 1, 1, 5, 5, 5, 1, 5, 5, 1]);
}

#[test]
fn memory_that_is_adopted_again_keeps_its_order() {
    let mut own = [0u8; 8];
    let (start, device) = (own.as_mut_ptr(), Device::open("cpu").unwrap());
    let (first, second) = (device.stream().unwrap(), device.stream().unwrap());
    let (addr, stall) = (adopt(&device, start, 8).unwrap(), Stall::new(&first).unwrap());
    first.fill(addr, 1, 8).unwrap();
    let pinned = first.pin(addr, 8, Access::Read).unwrap();
    device.free(addr).unwrap();
    assert_refused(adopt(&device, start, 8), ErrorKind::InvalidInput, "already has an address");
    drop(pinned);
    for _ in 0..300 {
        let addr = adopt(&device, start, 8).unwrap();
        first.fill(addr, 1, 8).and(device.free(addr)).unwrap();
    }
    let again = adopt(&device, start.wrapping_add(4), 4).unwrap();
    second.fill(again, 2, 4).unwrap();
    drop(stall);
    first.sync().and(second.sync()).unwrap();
    assert_eq!(own, [1, 1, 1, 1, 2, 2, 2, 2]);
}

#[test]
fn what_is_no_host_memory_is_refused() {
    let device = Device::open("cpu").unwrap();
    let pooled = device.allocate::<u8>(8).unwrap();
    let pooled = RawHandle(pooled.addr().get()).as_ptr().cast();
    assert_refused(adopt(&device, pooled, 8), ErrorKind::InvalidInput, "already has an address");
    assert_refused(
        adopt(&device, std::ptr::null_mut(), 8),
        ErrorKind::InvalidInput,
        "no host memory",
    );
    assert_refused(adopt(&device, &mut 0, 0), ErrorKind::InvalidInput, "no host memory");
    assert_refused(adopt(&device, &mut 0, usize::MAX), ErrorKind::InvalidInput, "no host memory");
    // SAFETY: null handles are allowed.
    let (memory, queue) =
        unsafe { (device.adopt(External::ClMem(RawHandle(0))), device.adopt_stream(RawHandle(0))) };
    assert_refused(memory, ErrorKind::Unsupported, "only host memory");
    assert_refused(queue, ErrorKind::Unsupported, "no queue");
}
