//! Typed requests, the numbers and sources of errors, and the peaks.

use std::error::Error as _;

use vaddr::{Device, DeviceSpec, ErrorKind, Request};
use vaddr_testkit::Sim;

use crate::common::assert_refused;

const MIB: u64 = 1 << 20;

#[test]
fn a_typed_request_has_its_alignment_label_and_length() {
    let device = Sim::new().open("").unwrap();
    let (stream, _first) = (device.stream().unwrap(), device.allocate::<u8>(1).unwrap());
    let request = Request::array::<f32>(10).aligned(1 << 16).labelled("bias");
    for bias in [device.allocate_with::<f32>(request), stream.allocate_with(request)] {
        let bias = bias.unwrap();
        assert_eq!((device.resolve(&bias).unwrap().offset % (1 << 16), bias.len()), (0, 10));
        assert_refused(stream.get(&bias + 10), ErrorKind::OutOfBounds, "\"bias\"");
    }
    let refusal = |request| device.allocate_with::<[f32; 3]>(request);
    assert_refused(
        refusal(Request::bytes(16)),
        ErrorKind::InvalidInput,
        "16 bytes are no array of",
    );
    assert_refused(refusal(Request::bytes(12).aligned(3)), ErrorKind::InvalidInput, "alignment 3");
    assert_refused(
        refusal(Request::bytes(3 << 40)).map(drop),
        if cfg!(target_pointer_width = "64") {
            ErrorKind::TooLarge
        } else {
            ErrorKind::InvalidInput
        },
        "bytes",
    );
    assert_eq!(device.stats().live_allocations, 1);
}

#[test]
fn a_shortage_has_its_numbers() {
    let device = Sim::new().open("budget=4MiB,max-buffer=3MiB").unwrap();
    let held = device.allocate_raw(Request::bytes(3 * MIB)).unwrap();
    let numbers = |len_bytes| {
        let error = device.allocate_raw(Request::bytes(len_bytes)).unwrap_err();
        let it = error.context("a layer").without_context().shortage().unwrap();
        [it.short_bytes, it.limit_bytes, it.live_bytes, it.pinned_bytes, it.reserved_bytes]
    };
    assert_eq!(numbers(2 * MIB), [MIB, 4 * MIB, 3 * MIB, 0, 3 * MIB]);
    assert_eq!(numbers(5 * MIB), [2 * MIB, 3 * MIB, 0, 0, 0]);
    assert_eq!(device.free(held + 1u64).unwrap_err().shortage(), None);
}

#[test]
fn a_failed_file_is_the_source() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("a, b");
    std::fs::write(&file, "").unwrap();
    let (spec, below) =
        (DeviceSpec::cpu().with_real_pointers(false).with_spill(true), file.join("c"));
    for spec in [spec.clone().with_log(&below), spec.with_spill_dir(&below)] {
        let error = Device::open_spec(&spec.unwrap()).unwrap_err();
        let source = error.source().unwrap().downcast_ref::<std::io::Error>().unwrap();
        assert_eq!(source.kind(), std::io::ErrorKind::NotADirectory, "{error}");
        assert!(error.to_string().contains("a, b"), "{error}");
    }
    assert!(Device::open("cpu,pool=maybe").unwrap_err().source().is_none());
}

#[test]
fn peaks_restart_from_the_current_counts() {
    for device in [Sim::new().open("").unwrap(), Device::open("cpu").unwrap()] {
        // Enough small allocations that a cache serves them.
        let small = || Vec::from_iter((0..2000).map(|_| device.allocate::<u8>(1024).unwrap()));
        drop((device.allocate::<u8>(64 << 20).unwrap(), small()));
        let _kept = device.allocate::<u8>(1000).unwrap();
        device.trim().unwrap();
        drop(small());
        device.reset_peaks();
        let start = device.stats();
        assert_eq!(
            (start.peak_live_bytes, start.peak_reserved_bytes),
            (1000, start.reserved_bytes)
        );
        drop(small());
        assert_eq!(device.stats().peak_live_bytes, 1000 + 2000 * 1024);
        drop(device.allocate::<u8>(8 << 20).unwrap());
        device.trim().unwrap();
        let end = device.stats();
        assert_eq!(end.peak_live_bytes, 1000 + 8 * MIB);
        assert!((8 * MIB..64 * MIB).contains(&end.peak_reserved_bytes), "{end:?}");
    }
}

#[test]
fn a_reset_does_not_change_what_the_pool_keeps() {
    let driver_calls = |resets: bool| {
        let device = Sim::new().open("").unwrap();
        for step in 0..200 {
            drop(Vec::from_iter(
                (0..4).map(|_| device.allocate::<u8>((1 + step * 7 % 11) << 20).unwrap()),
            ));
            if resets {
                device.reset_peaks();
            }
        }
        (device.stats().driver_allocations, device.stats().driver_frees)
    };
    assert_eq!(driver_calls(true), driver_calls(false));
}
