//! `pointers=pseudo` on a backend that has real ones.

use vaddr::{Access, Device, ErrorKind, External, Grid};

use crate::common::{assert_conforms, assert_refused, merged};

#[test]
fn the_cpu_conforms() {
    for base in ["pointers=pseudo", "pointers=pseudo,guard=on,spill=on,budget=16MiB"] {
        assert_conforms(&|options| Device::open(&format!("cpu,{}", merged(base, options))), 1);
    }
}

#[test]
fn spilling_with_real_pointers_names_the_option() {
    assert_refused(Device::open("cpu,spill=on"), ErrorKind::Unsupported, "pointers=pseudo");
}

#[test]
fn a_pin_lends_a_real_pointer() {
    let stream = Device::open("cpu,pointers=pseudo").unwrap().stream().unwrap();
    let x = stream.upload(&[1u32, 2, 3]).unwrap();
    let pinned = stream.pin(&x + 2, 1, Access::Read).unwrap();
    let pointer = pinned.buffer().as_ptr().wrapping_byte_add(pinned.offset() as usize);
    // SAFETY: the element is pinned, and the upload has waited.
    assert_eq!(unsafe { *pointer.cast::<u32>() }, 3);
}

#[test]
fn a_kernel_never_gets_a_misaligned_pointer_into_adopted_memory() {
    let device = Device::open("cpu,pointers=pseudo").unwrap();
    let (stream, mut own) = (device.stream().unwrap(), [0u32; 8]);
    // SAFETY: each launch gives it one element.
    let set = device.host_kernel("set", |_: &Grid, x: *mut u32| unsafe { *x = 7 }).unwrap();
    let start = own.as_mut_ptr().cast::<u8>();
    // SAFETY: `own` is left alone until the stream is idle.
    let adopt =
        |at, len_bytes| unsafe { device.adopt(External::Host { start: start.add(at), len_bytes }) };
    let (even, odd) = (adopt(0, 8).unwrap(), adopt(9, 16).unwrap());
    assert!(even.is_pseudo());
    assert_refused(adopt(4, 8), ErrorKind::InvalidInput, "already has an address");
    // SAFETY: each has an element there.
    let launch = |addr: vaddr::VAddr| unsafe { stream.launch(&set, 1, (addr.cast::<u32>(),)) };
    launch(even + 4).unwrap();
    assert_refused(launch(odd), ErrorKind::Misaligned, "not aligned to 4 bytes");
    stream.fill(odd.cast(), u32::from_ne_bytes([0, 0, 0, 5]), 1).unwrap();
    stream.sync().unwrap();
    assert_eq!(own[..4], [0, 7, 0, u32::from_ne_bytes([5, 0, 0, 0])]);
}
