//! Lowering to a table of buffers, on the simulated device.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::sample::Index;
use vaddr::job::{JobBuilder, Location, Profile};
use vaddr::{Access, Allocation, Device, ErrorKind, Stream, VAddr};
use vaddr_testkit::{Sim, Stall};

use crate::assert_clean;
use crate::common::{assert_refused, seeded};

fn open(options: &str) -> Stream {
    Sim::new().open(options).unwrap().stream().unwrap()
}

fn reading(profile: Profile, all: &[Allocation<u8>]) -> JobBuilder {
    let mut builder = JobBuilder::new(profile);
    builder.regions(all.iter().map(|memory| (memory, memory.len())), Access::Read);
    builder
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_job_agrees_with_pins(
        options in prop::sample::select(vec!["", "pool=off", "max-buffer=1KiB"]),
        ranges in prop::collection::vec((any::<[Index; 2]>(), 0..3usize), 0..80),
    ) {
        let stream = open(options);
        let all: Vec<_> = (0..40).map(|n| stream.allocate::<u8>(n * 20).unwrap()).collect();
        let (mut builder, mut pins) = (JobBuilder::new(Profile::UNLIMITED), Vec::new());
        let mut merged = HashMap::new();
        for ([which, start], access) in ranges {
            let (memory, access) = (which.get(&all), [Access::Read, Access::Write, Access::ReadWrite][access]);
            let start = start.index(memory.len() + 1);
            prop_assert_eq!(builder.range(memory + start, memory.len() - start, access), pins.len());
            let pin = stream.pin(memory + start, 0, access).unwrap();
            let (reads, writes) = merged.entry(pin.buffer()).or_insert((false, false));
            (*reads, *writes) = (*reads || access != Access::Write, *writes || access.writes());
            pins.push(pin);
        }
        let job = builder.lower(&stream).unwrap();
        prop_assert_eq!((job.table().len(), job.locations().len()), (merged.len(), pins.len()));
        for (pin, &Location { index, offset, .. }) in pins.iter().zip(job.locations()) {
            let entry = job.table()[index];
            prop_assert_eq!((entry.buffer, offset), (pin.buffer(), pin.offset()));
            prop_assert_eq!((entry.access != Access::Write, entry.access.writes()), merged[&entry.buffer]);
        }
    }
}

#[test]
fn a_refused_job_names_the_range_and_pins_nothing() {
    use ErrorKind::{Freed, Null, OutOfBounds, TooLarge};
    let stream = open("pool=off");
    let all: Vec<_> = (0..16).map(|_| stream.allocate::<u8>(100).unwrap()).collect();
    let (huge, freed) =
        (stream.allocate::<u8>(300 << 20).unwrap(), stream.upload(&[0u8]).unwrap().addr());
    for (buffers, addr, len, kind, naming) in [
        (2, all[0].addr() + 1, 100, OutOfBounds, "range 2: 100 bytes"),
        (2, VAddr::NULL, 0, Null, "range 2"),
        (3, freed, 1, Freed, "range 3"),
        (
            15,
            all[15].addr(),
            1,
            TooLarge,
            "range 15: it needs a further buffer, but the Visconti DNN profile allows at most 15",
        ),
        (1, huge.addr() + (1 << 28), 1, TooLarge, "offset 268435456 exceeds 268435455"),
    ] {
        let mut builder = reading(Profile::VISCONTI_DNN, &all[..buffers]);
        builder.range(addr, len, Access::Write);
        assert_refused(builder.lower(&stream), kind, naming);
    }
    let full = reading(Profile::VISCONTI, &all).lower(&stream).unwrap();
    assert_eq!(full.table().len(), 16);
    assert_refused(full.encode(), ErrorKind::Unsupported, "no file descriptors");
    assert_refused(reading(Profile::new(3, 0), &all).lower(&stream), TooLarge, "at most 3");
    let unlimited = reading(Profile::UNLIMITED, &all).lower(&stream).unwrap();
    assert_refused(unlimited.encode(), ErrorKind::Unsupported, "Visconti");
    drop((all, huge, full, unlimited));
    stream.device().trim().unwrap();
    assert_eq!(stream.device().stats().reserved_bytes, 0);

    let cpu = Device::open("cpu").unwrap().stream().unwrap();
    let real = JobBuilder::new(Profile::UNLIMITED).lower(&cpu);
    assert_refused(real, ErrorKind::Unsupported, "real pointers");
}

#[test]
fn lowering_waits_for_another_streams_write() {
    let sim = Sim::new();
    let stream = sim.open("").unwrap().stream().unwrap();
    let (slow, x) = (stream.device().stream().unwrap(), [stream.upload(&[0u8]).unwrap()]);
    let stall = Stall::new(&slow).unwrap();
    slow.set(&x[0], 1).unwrap();
    let written = slow.record().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _job = reading(Profile::UNLIMITED, &x).lower(&stream).unwrap();
            assert!(written.is_done().unwrap());
        });
        std::thread::sleep(std::time::Duration::from_millis(50));
        drop(stall);
    });
    drop((stream, slow, x, written));
    assert_clean(&sim);
}

#[test]
fn a_job_brings_spilled_memory_back_and_keeps_it() {
    let stream = open("budget=64KiB,spill=on");
    let all: Vec<_> = (0..4u8).map(|n| stream.upload(&[n; 30_000]).unwrap()).collect();
    let job = reading(Profile::UNLIMITED, &all[..2]).lower(&stream).unwrap();
    assert_refused(stream.set(&all[2], 2), ErrorKind::OutOfMemory, "back from the host");
    assert_eq!(stream.device().resolve(&all[1]).unwrap().offset, job.locations()[1].offset);
    job.finish();
    stream.set(&all[2], 2).unwrap();
    let too_much = reading(Profile::UNLIMITED, &all).lower(&stream);
    assert_refused(too_much, ErrorKind::OutOfMemory, "back from the host");
}
