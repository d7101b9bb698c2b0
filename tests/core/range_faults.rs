//! Reserved ranges under failures, and on several threads.

use std::sync::atomic::{AtomicBool, Ordering};

use vaddr::{Access, Arg, Device, ErrorKind, VAddr};
use vaddr_testkit::{Sim, Stall};

use crate::assert_clean;
use crate::common::{add_kernel, assert_refused};
use crate::ranges::{MIB, Rig};

#[test]
fn damage_survives_a_merge_and_ends_with_a_discard() {
    let rig = Rig::new("");
    let (flat, other) = (rig.reserve(MIB), rig.device.stream().unwrap());
    rig.sim.fail_next_command_later();
    other.fill(&flat + 5000, 2, 100).unwrap();
    rig.stream.set(&flat + 4000, 1).unwrap();
    drop(rig.stream.pin(&flat, 10_000, Access::Read).unwrap());
    assert!(other.sync().is_err() && rig.stream.sync().is_err());
    assert_refused(rig.stream.read_vec(&flat + 5050, 1), ErrorKind::Execution, "another stream");
    assert_eq!(rig.stream.get(&flat + 4000).unwrap(), 1);
    other.discard(&flat, MIB).unwrap();
    drop(rig.stream.pin(&flat + 5000, 10, Access::Read).unwrap());
    assert_eq!(rig.stream.read_vec(&flat + 5000, 100).unwrap(), [0; 100]);
}

#[test]
fn a_fill_that_breaks_off_is_reported_and_damages_its_rest() {
    let rig = Rig::new("max-buffer=1MiB");
    let (flat, other) = (rig.reserve(3 * MIB), rig.device.stream().unwrap());
    rig.stream.write(&flat, &vec![1; 3 * MIB]).unwrap();
    rig.sim.fail_call(1, ErrorKind::Driver);
    rig.stream.fill(&flat, 2, 3 * MIB).unwrap();
    assert_refused(rig.stream.sync(), ErrorKind::Execution, "broke off");
    assert_eq!(other.get(&flat + (MIB - 1)).unwrap(), 2);
    assert_refused(other.get(&flat + (3 * MIB - 1)), ErrorKind::Execution, "broke off");
}

#[test]
fn threads_merge_and_discard_in_one_range() {
    for options in ["max-buffer=64KiB", "budget=128KiB,spill=on", "cpu"] {
        let sim = Sim::new();
        let device =
            if options == "cpu" { Device::open("cpu") } else { sim.open(options) }.unwrap();
        let base = device.reserve_raw(1 << 30).unwrap();
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let device = &device;
                scope.spawn(move || use_every_fourth_tensor(device, base, thread));
            }
        });
        drop(device);
        assert_clean(&sim);
    }
}

/// This thread's windows take in the other threads' tensors too, though its kernels change only its own.
fn use_every_fourth_tensor(device: &Device, base: VAddr, thread: u64) {
    let (stream, add, mut random) =
        (device.stream().unwrap(), add_kernel(device).unwrap(), fastrand::Rng::with_seed(thread));
    let (len, mut expected) = (5003, [0u8; 16]);
    for _ in 0..crate::rounds(1500) {
        let tensor = random.usize(..expected.len());
        let (addr, value) =
            (base + (4 * tensor as u64 + thread) * len as u64, &mut expected[tensor]);
        match random.u8(..5) {
            0 => stream.discard(addr, len).map(|()| *value = 0),
            1 => stream.fill(addr, 9, len).map(|()| *value = 9),
            2 => stream.read_vec(addr, len).map(|found| assert!(found == vec![*value; len])),
            // SAFETY: the extent has a byte for each work-item.
            _ => unsafe {
                stream.launch(&add, len, (1u8, Arg::writes(addr, random.usize(len..4 * len))))
            }
            .map(|()| *value = value.wrapping_add(1)),
        }
        .unwrap();
    }
}

#[test]
fn storage_that_failed_to_be_zeroed_is_never_read() {
    let rig = Rig::new("");
    drop(rig.stream.upload(&[0x55u8; 4096]).unwrap());
    let flat = rig.reserve(MIB);
    rig.sim.fail_next_command_later();
    drop(rig.stream.pin(&flat, 4096, Access::Read).unwrap());
    assert!(rig.stream.sync().is_err());
    for _ in 0..2 {
        assert_refused(rig.stream.read_vec(&flat, 4), ErrorKind::Execution, "was not zeroed");
    }
    rig.stream.discard(&flat, 4096).unwrap();
    assert_eq!(rig.stream.read_vec(&flat, 4).unwrap(), [0; 4]);
}

#[test]
fn the_rest_of_a_broken_fill_is_damaged_even_where_it_has_no_storage() {
    let mut broken = 0;
    for skipped in 0..10 {
        let rig = Rig::new("max-buffer=1MiB");
        let (flat, other) = (rig.reserve(4 * MIB), rig.device.stream().unwrap());
        rig.sim.fail_call(skipped, ErrorKind::Driver);
        let filled = rig.stream.fill(&flat, 2, 3 * MIB);
        if rig.sim.cancel_failure() || filled.is_err() {
            continue;
        }
        let last = &flat + (3 * MIB - 1);
        assert_refused(other.get(last), ErrorKind::Execution, "broke off");
        assert_refused(
            rig.device.stream().unwrap().copy(&flat + 3 * MIB, last, 1),
            ErrorKind::Execution,
            "broke off",
        );
        let third = rig.device.stream().unwrap();
        drop(third.pin(last, 1, Access::Read).unwrap());
        assert_refused(third.sync(), ErrorKind::Execution, "broke off");
        broken += 1;
    }
    assert!(broken > 0);
}

#[test]
fn a_slow_earlier_write_does_not_repair_what_a_broken_fill_has_left() {
    let rig = Rig::new("max-buffer=1MiB");
    let (flat, slow) = (rig.reserve(2 * MIB), rig.device.stream().unwrap());
    rig.stream.write(&flat, &vec![1; 2 * MIB]).unwrap();
    let stall = Stall::new(&slow).unwrap();
    slow.fill(&flat + MIB, 2, MIB).unwrap();
    rig.sim.fail_call(1, ErrorKind::Driver);
    rig.stream.fill(&flat, 3, 2 * MIB).unwrap();
    std::thread::scope(|scope| {
        let synced = scope.spawn(|| rig.stream.sync());
        // Time for a sync that does not wait for the slow stream to end first.
        std::thread::sleep(std::time::Duration::from_millis(50));
        drop(stall);
        assert_refused(synced.join().unwrap(), ErrorKind::Execution, "broke off");
    });
    assert_refused(slow.get(&flat + MIB), ErrorKind::Execution, "broke off");
}

#[test]
fn a_read_racing_a_discard_of_pages_sees_all_of_it_or_none() {
    let device = Device::open("cpu").unwrap();
    let (flat, is_done) = (device.reserve::<u8>(MIB).unwrap(), AtomicBool::new(false));
    let [writer, reader] = [(); 2].map(|()| device.stream().unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..1000 {
                writer.fill(&flat, 1, MIB).and_then(|()| writer.discard(&flat, MIB)).unwrap();
            }
            is_done.store(true, Ordering::Relaxed);
        });
        while !is_done.load(Ordering::Relaxed) {
            let found = reader.read_vec(&flat, MIB).unwrap();
            assert!(found.iter().all(|&byte| byte == found[0]));
        }
    });
}
