//! Reserved ranges. The conformance suite checks the properties that hold on every backend.

use proptest::prelude::*;
use vaddr::job::{JobBuilder, Profile};
use vaddr::{Access, Allocation, Arg, BufferId, Device, ErrorKind, Grid, Kernel, Result, Stream};
use vaddr_testkit::{Sim, Stall};

use crate::assert_clean;
use crate::common::windows::{self, Setup};
use crate::common::{add_kernel, assert_refused, seeded};
use crate::failures::Failing;

pub const MIB: usize = 1 << 20;

pub struct Rig {
    pub sim: Sim,
    pub device: Device,
    pub stream: Stream,
    pub add: Kernel,
}

impl Rig {
    pub fn new(options: &str) -> Self {
        let sim = Sim::new();
        let device = sim.open(options).unwrap();
        Self { stream: device.stream().unwrap(), add: add_kernel(&device).unwrap(), device, sim }
    }

    pub fn reserve(&self, len: usize) -> Allocation<u8> {
        self.device.reserve(len).unwrap().labelled("flat")
    }

    /// Names `len` bytes, and adds 1 to the first.
    pub fn touch(&self, flat: &Allocation<u8>, start: usize, len: usize) -> Result<()> {
        // SAFETY: the extent has a byte.
        unsafe { self.stream.launch(&self.add, 1, (1u8, Arg::writes(flat + start, len))) }
    }
}

fn sim_options() -> impl Strategy<Value = &'static str> {
    prop::sample::select(vec![
        "",
        "max-buffer=100000",
        "budget=700KiB",
        "budget=900001,max-buffer=128KiB",
        "budget=100KiB,spill=on",
        "budget=300001,spill=on,max-buffer=99999",
        "budget=1MiB,spill=on",
        "budget=200KiB,spill=on,pool=off",
        "budget=200KiB,spill=on,guard=on",
        "budget=200KiB,spill=on,host-budget=300000",
        "budget=300001,spill=on,host-budget=700000",
        "budget=500KiB,spill=on,host-budget=40000",
    ])
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn windows_follow_a_byte_array(options in sim_options(), streams in 1..4usize, fails: bool, steps in windows::steps(120)) {
        let sim = Sim::new();
        let (device, failing) = (sim.open(options).unwrap(), Failing(sim.clone(), ErrorKind::Driver));
        let (spills, driver) = (options.contains("spill"), fails.then_some(&failing as _));
        let host_budget = options.split_once("host-budget=").map(|(_, size)| size.parse().unwrap());
        windows::run(Setup { device: &device, add: &add_kernel(&device).unwrap(), spills, host_budget, streams, scale: 1, driver }, steps);
        drop(device);
        assert_clean(&sim);
    }

    #[test]
    fn windows_of_real_pointers_follow_a_byte_array(is_tight: bool, steps in windows::steps(80)) {
        let device = Device::open(if is_tight { "cpu,budget=700KiB" } else { "cpu" }).unwrap();
        let add = &add_kernel(&device).unwrap();
        windows::run(Setup { device: &device, add, spills: false, host_budget: None, streams: 2, scale: 1, driver: None }, steps);
    }
}

#[test]
fn two_tebibytes_take_no_memory_and_more_is_refused() {
    for device in
        [Sim::new().open("budget=1MiB").unwrap(), Device::open("cpu,budget=1MiB").unwrap()]
    {
        let (stream, len) =
            (device.stream().unwrap(), if usize::BITS < 64 { 1 << 29 } else { 2 << 40 });
        // More than the address space would hold, if a freed range kept its addresses.
        for _ in 0..100 {
            let base = device.reserve_raw(len).unwrap();
            assert_eq!((device.stats().live_bytes, device.stats().reserved_bytes), (0, 0));
            stream.write(base + (len - 2), &[1, 2]).unwrap();
            assert_eq!(stream.read_vec(base + (len - 3), 3).unwrap(), [0, 1, 2]);
            assert_eq!(device.resolve(base + len).unwrap().base, base);
            assert_refused(device.resolve(base + len + 1), ErrorKind::OutOfBounds, "outside");
            assert_refused(device.free(base + 1), ErrorKind::Interior, "not the start");
            device.free(base).unwrap();
            assert!(stream.get(base).is_err());
            device.trim().unwrap();
        }
        assert_refused(device.reserve_raw((2 << 40) + 1), ErrorKind::TooLarge, "2199023255552");
    }
}

#[test]
fn an_empty_range_and_an_empty_extent_reach_a_kernel() {
    for device in [Sim::new().open("").unwrap(), Device::open("cpu").unwrap()] {
        let stream = device.stream().unwrap();
        let kernel =
            device.host_kernel("any", |_: &Grid, p: *mut u8| assert!(!p.is_null())).unwrap();
        let [empty, flat] = [0, 100].map(|len| device.reserve::<u8>(len).unwrap());
        for pointer in [
            (&empty).into(),
            Arg::writes(&flat + 100, 0),
            Arg::writes(&flat + 7, 0),
            (&flat + 100).into(),
        ] {
            // SAFETY: the kernel touches nothing.
            unsafe { stream.launch(&kernel, 1, (pointer,)) }.unwrap();
        }
        drop(stream.pin(&empty, 0, Access::Read).unwrap());
        assert_eq!(stream.read_vec(&flat, 100).unwrap(), [0; 100]);
        device.trim().unwrap();
    }
}

#[test]
fn what_cannot_fit_is_refused_with_its_size_and_the_limit() {
    let rig = Rig::new("budget=8MiB,max-buffer=2MiB");
    let flat = rig.reserve(100 * MIB);
    rig.device.set_region(&flat + MIB, 3 * MIB, Some("fc6")).unwrap();
    rig.stream.fill(&flat, 5, 2 * MIB).unwrap();
    let (before, calls) = (rig.device.report(), rig.sim.calls());
    for naming in ["3145728 bytes", "\"fc6\"", "\"flat\"", "is 2097152 bytes", "argument 1"] {
        assert_refused(rig.touch(&flat, MIB, 3 * MIB), ErrorKind::TooLarge, naming);
    }
    // SAFETY: the range has a byte there.
    let unstated = unsafe { rig.stream.launch(&rig.add, 1, (1u8, &flat + 5)) };
    assert_refused(unstated, ErrorKind::TooLarge, "state an extent");
    assert_refused(rig.stream.fill(&flat, 6, 9 * MIB), ErrorKind::OutOfMemory, "budget of 8388608");
    assert_refused(
        rig.stream.fill(&flat, 6, 9 * MIB),
        ErrorKind::OutOfMemory,
        "\"fc6\" (1048576 bytes)",
    );
    assert_refused(
        rig.stream.fill(&flat + MIB, 6, 100 * MIB),
        ErrorKind::OutOfBounds,
        "region \"fc6\"",
    );
    assert_eq!((rig.device.report(), rig.sim.calls()), (before, calls));

    assert_refused(rig.device.allocate::<u8>(3 * MIB), ErrorKind::TooLarge, "`reserve`");
    assert_refused(
        Rig::new("budget=1MiB").device.allocate::<u8>(3 * MIB),
        ErrorKind::OutOfMemory,
        "`reserve`",
    );
    let ordinary = rig.device.allocate::<u8>(10).unwrap();
    assert_refused(rig.stream.discard(&ordinary, 10), ErrorKind::InvalidInput, "`reserve`");
    assert_refused(
        rig.device.set_region(&ordinary, 10, None),
        ErrorKind::InvalidInput,
        "`reserve`",
    );
    assert_refused(rig.device.set_region(&flat, 0, None), ErrorKind::InvalidInput, "empty");
    assert_refused(
        rig.device.set_region(&flat + 99 * MIB, 2 * MIB, None),
        ErrorKind::OutOfBounds,
        "overrun",
    );
}

#[test]
fn a_write_beyond_the_host_budget_is_refused_whole() {
    let rig = Rig::new("budget=1MiB,spill=on,host-budget=2MiB");
    let flat = rig.reserve(100 * MIB);
    assert_refused(rig.stream.fill(&flat, 1, 4 * MIB), ErrorKind::OutOfMemory, "host-budget");
    assert_eq!(rig.device.stats().live_bytes, 0);
    rig.stream.fill(&flat, 1, 5 * MIB / 2).unwrap();
}

#[test]
fn a_launch_that_finds_no_room_for_its_second_window_keeps_no_first() {
    for device in
        [Sim::new().open("budget=4MiB").unwrap(), Device::open("cpu,budget=4MiB").unwrap()]
    {
        let rig = Rig { stream: device.stream().unwrap(), device, ..Rig::new("") };
        let (flat, both) = (
            rig.reserve(100 * MIB),
            rig.device.host_kernel("both", |_: &Grid, _: *mut u8, _: *mut u8| {}),
        );
        let windows = (Arg::writes(&flat, 3 * MIB), Arg::writes(&flat + 50 * MIB, 3 * MIB));
        // SAFETY: the kernel touches nothing.
        assert_refused(
            unsafe { rig.stream.launch(&both.unwrap(), 1, windows) },
            ErrorKind::OutOfMemory,
            "argument 1",
        );
        assert_eq!(rig.device.stats().live_bytes, 0);
    }
}

#[test]
fn a_report_names_regions_and_lists_segments() {
    let rig = Rig::new("");
    let flat = rig.reserve(MIB);
    rig.device.set_region(&flat + 100, 1000, Some("a \"b\"")).unwrap();
    rig.stream.fill(&flat, 1, 300).unwrap();
    let report = rig.device.report();
    let labels = Vec::from_iter(
        report.labels.iter().map(|it| (it.label.as_deref().unwrap(), it.live_bytes)),
    );
    assert_eq!(labels, [("a \"b\"", 200), ("flat", 100)]);
    let [range] = &report.allocations[..] else { panic!("{report:?}") };
    assert_eq!(
        (range.is_reserved, range.buffer, range.len_bytes),
        (true, BufferId::RESERVED, MIB as u64)
    );
    assert_eq!(Vec::from_iter(range.segments.iter().map(|it| it.len_bytes)), [100, 200]);
    let region = format!(
        r#""regions": [{{"base": "{}", "len_bytes": 1000, "label": "a \"b\""}}]"#,
        flat.addr() + 100
    );
    assert!(report.to_json().contains(&region), "{}", report.to_json());
}

#[test]
fn a_log_has_the_storage_of_a_range_as_allocations_and_frees() {
    let path = std::env::temp_dir().join(format!("vaddr-range-{}.csv", std::process::id()));
    let rig = Rig::new(&format!("log={}", path.display()));
    let flat = rig.reserve(MIB);
    for (start, len) in [(0, 1000), (500_000, 3000), (0, 1100), (900, 600_000)] {
        rig.touch(&flat, start, len).unwrap();
    }
    rig.stream.discard(&flat + 2000, 5000).unwrap();
    let mut live = std::collections::HashMap::new();
    for row in std::fs::read_to_string(&path).unwrap().lines().skip(1) {
        let [_, _, action, pointer, size, _] = row.split(',').collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        let (pointer, size) = (pointer.to_owned(), size.parse::<u64>().unwrap());
        match action {
            "allocate" => assert_eq!(live.insert(pointer, size), None),
            _ => assert_eq!(live.remove(&pointer), Some(size)),
        }
    }
    std::fs::remove_file(path).unwrap();
    assert_eq!([live.values().sum(), rig.device.stats().live_bytes], [595_900; 2]);
}

#[test]
fn ranges_that_grow_row_by_row_fill_the_budget_and_move_little() {
    for (ranges, row, has_temporary) in
        [(1, 3001, false), (1, 40_000, true), (2, 4096, false), (12, 1000, true)]
    {
        let rig = Rig::new("budget=16MiB");
        let flats = Vec::from_iter((0..ranges).map(|_| rig.reserve(1 << 30)));
        let (rows, mut temporary) = (16 * MIB / 100 * 85 / ranges / row, None);
        for done in 0..rows {
            for flat in &flats {
                rig.stream.fill(flat + done * row, done as u8, row).unwrap();
                rig.touch(flat, 0, (done + 1) * row).unwrap();
            }
            temporary.replace(has_temporary.then(|| rig.stream.allocate::<u8>(300_000).unwrap()));
        }
        let (moved_bytes, final_bytes) =
            (rig.device.stats().moved_bytes, (ranges * rows * row) as u64);
        assert!(
            moved_bytes <= 4 * final_bytes,
            "{ranges} ranges moved {moved_bytes} for {final_bytes}"
        );
        let mut expected = Vec::from_iter((0..rows * row).map(|at| (at / row) as u8));
        expected[0] = rows as u8;
        assert!(
            flats.iter().all(|flat| rig.stream.read_vec(flat, rows * row).unwrap() == expected)
        );
    }
}

#[test]
fn spare_capacity_makes_way_for_an_allocation() {
    let rig = Rig::new("budget=16MiB");
    let flats = [(); 2].map(|()| rig.reserve(1 << 30));
    for (rows, flat) in (1..=5).flat_map(|rows| flats.iter().map(move |flat| (rows, flat))) {
        rig.touch(flat, 0, rows * MIB).unwrap();
    }
    assert!(rig.device.stats().reserved_bytes > 11 * MIB as u64);
    drop(rig.device.allocate::<u8>(6 * MIB).unwrap());
    assert_eq!(flats.map(|flat| rig.stream.get(&flat).unwrap()), [5, 5]);
}

#[test]
fn windows_that_repeat_stop_moving_if_some_layout_suits_them_all() {
    let cases = [("max-buffer=4MiB", 0, true), ("", 1000, true), ("max-buffer=4MiB", 1000, false)];
    for ((options, halo, stops), is_falling) in
        cases.into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let (rig, len) = (Rig::new(options), 200_001);
        let flat = rig.reserve(16 * MIB);
        (0..16).for_each(|part| rig.stream.fill(&flat + part * MIB, 1, MIB).unwrap());
        let pass = || {
            let before = rig.device.stats().moved_bytes;
            for window in (0..80).map(|it| if is_falling { 79 - it } else { it }) {
                rig.touch(&flat, window * len, len + halo).unwrap();
            }
            rig.device.stats().moved_bytes - before
        };
        let moved = Vec::from_iter((0..14).map(|_| pass()));
        assert!(moved.iter().all(|&it| it <= 3 * flat.len() as u64), "{moved:?}");
        assert_eq!(moved[12..] == [0, 0], stops, "{options}, {halo}, {is_falling}: {moved:?}");
    }
}

#[test]
fn only_the_named_part_of_a_large_segment_comes_back() {
    let rig = Rig::new("budget=16MiB,spill=on");
    let flat = rig.reserve(1 << 30);
    rig.touch(&flat, 0, 12 * MIB).unwrap();
    rig.touch(&flat, 100 * MIB, 12 * MIB).unwrap();
    rig.touch(&flat, 0, MIB).unwrap();
    assert_eq!(rig.device.stats().restored_bytes, MIB as u64);
    assert_eq!(rig.stream.get(&flat).unwrap(), 2);
}

#[test]
fn windows_run_together_although_their_segments_do_not_fit_together() {
    for options in ["", "pool=off", "guard=on"] {
        let rig = Rig::new(&format!("budget=16MiB,spill=on,{options}"));
        let flat = rig.reserve(1 << 30);
        rig.touch(&flat, 0, 14 * MIB).unwrap();
        rig.touch(&flat, 100 * MIB, 14 * MIB).unwrap();
        let both = rig.device.host_kernel("both", |_: &Grid, _: *mut u8, _: *mut u8| {}).unwrap();
        let windows =
            (Arg::writes(&flat + 5, 7 * MIB), Arg::writes(&flat + (103 * MIB + 1), 8 * MIB));
        // SAFETY: the kernel touches nothing.
        unsafe { rig.stream.launch(&both, 1, windows) }.unwrap();
        assert_eq!([0, 100 * MIB].map(|at| rig.stream.get(&flat + at).unwrap()), [1, 1]);
    }
}

#[test]
fn a_loop_over_windows_is_paged_as_one_over_allocations_is() {
    let rig = Rig::new("budget=16MiB,spill=on");
    let flat = rig.reserve(20 * MIB);
    rig.stream.fill(&flat, 1, flat.len()).unwrap();
    let pass = || {
        let before = rig.device.stats().restored_bytes;
        (0..80).for_each(|window| rig.touch(&flat, window * MIB / 4, MIB / 4).unwrap());
        rig.device.stats().restored_bytes - before
    };
    // The pass in which the loop gets its plan, and its one block, fetches everything. So may a later one, since times are real.
    while rig.device.report().blocks.len() > 1 {
        pass();
    }
    let mut restored = Vec::from_iter((0..10).map(|_| pass()));
    restored.sort_unstable();
    // The least is 4 MiB, and spilling the least recently used would bring back all 20.
    assert!(restored[6] <= 7 * MIB as u64, "{restored:?}");
}

#[test]
fn a_sliding_window_keeps_only_what_it_has_not_discarded() {
    let rig = Rig::new("budget=4MiB");
    let (flat, row) = (rig.reserve(1 << 30), 10_001);
    for rows in 1..3000usize {
        let first = rows.saturating_sub(100);
        rig.stream.fill(&flat + (rows - 1) * row, 1, row).unwrap();
        rig.stream.discard(&flat, first * row).unwrap();
        rig.touch(&flat, first * row, (rows - first) * row).unwrap();
        assert_eq!(rig.device.stats().live_bytes, ((rows - first) * row) as u64);
    }
    assert!(rig.device.stats().moved_bytes <= 2 * 3000 * row as u64, "{:?}", rig.device.stats());
}

#[test]
fn a_pin_keeps_its_own_bytes_in_place_and_no_others() {
    let rig = Rig::new("max-buffer=1MiB");
    let flat = rig.reserve(4 * MIB);
    rig.stream.fill(&flat, 1, flat.len()).unwrap();
    let pinned = rig.stream.pin(&flat + (MIB - 1000), 500, Access::Read).unwrap();
    assert_refused(rig.touch(&flat, MIB - 501, 1000), ErrorKind::Owned, "is pinned");
    rig.touch(&flat, MIB - 500, 1000).unwrap();
    rig.stream.discard(&flat, MIB - 600).unwrap();
    assert_eq!(rig.stream.read_vec(&flat + (MIB - 601), 2).unwrap(), [0, 1]);
    drop(pinned);
    rig.touch(&flat, MIB - 501, 1000).unwrap();
}

#[test]
fn a_job_gets_each_range_in_one_buffer_at_its_alignment() {
    let rig = Rig::new("");
    let (flat, mut builder) = (rig.reserve(MIB), JobBuilder::new(Profile::UNLIMITED));
    for at in [5000, 3000] {
        rig.stream.set(&flat + at, 1).unwrap();
    }
    builder.regions([(&flat + 2051, 2000), (&flat + 4000, 2000)], Access::ReadWrite);
    let job = builder.lower(&rig.stream).unwrap();
    let [first, second] = job.locations() else { panic!("{job:?}") };
    assert_eq!(
        (first.index, first.offset % 128, second.offset - first.offset),
        (second.index, 3, 1949)
    );
}

#[test]
fn streams_on_one_segment_wait_only_for_what_they_name() {
    let rig = Rig::new("");
    let (flat, other) = (rig.reserve(MIB), rig.device.stream().unwrap());
    rig.stream.write(&flat, &vec![1; MIB]).unwrap();
    let stall = Stall::new(&other).unwrap();
    other.fill(&flat, 2, 1024).unwrap();
    rig.touch(&flat, 1024, 1024).unwrap();
    assert_eq!(rig.stream.get(&flat + 1024).unwrap(), 2);
    // A discard does not wait for the fill, and yet comes after it.
    rig.stream.discard(&flat, 512).unwrap();
    drop(stall);
    assert_eq!(rig.stream.read_vec(&flat + 511, 2).unwrap(), [0, 2]);
}

#[test]
fn a_copy_between_devices_can_be_larger_than_either() {
    let [from, to] = ["budget=1MiB,spill=on", "budget=700KiB,spill=on"].map(Rig::new);
    let (cpu, len) = (Device::open("cpu").unwrap().stream().unwrap(), 6 * MIB);
    let (src, via, dst) =
        (from.reserve(len), cpu.device().reserve::<u8>(len).unwrap(), to.reserve(len + 3));
    let mut expected = Vec::from_iter((0..len).map(|at| (at % 253) as u8));
    from.stream.write(&src, &expected).unwrap();
    from.stream.discard(&src + MIB, 2 * MIB + 1).unwrap();
    expected[MIB..=3 * MIB].fill(0);
    to.stream.fill(&dst, 9, len).unwrap();
    to.stream.copy_from_async(&dst + 3, &from.stream, &src, len).unwrap();
    cpu.copy_from(&via, &to.stream, &dst + 3, len).unwrap();
    assert!(cpu.read_vec(&via, len).unwrap() == expected);
}

#[test]
fn the_host_can_use_a_range_of_the_cpu_directly() {
    let stream = Device::open("cpu").unwrap().stream().unwrap();
    let flat = stream.device().reserve::<u8>(100 * MIB).unwrap();
    let byte = (flat.addr().get() as usize + 50 * MIB) as *mut u8;
    // SAFETY: the byte is in the range, and the stream is idle.
    unsafe { byte.write(7) };
    assert_eq!(stream.get(&flat + 50 * MIB).unwrap(), 7);
    stream.discard(&flat + 1, 60 * MIB).unwrap();
    assert_eq!(stream.get(&flat + 50 * MIB).unwrap(), 0);
}

#[test]
fn a_discard_on_the_cpu_keeps_only_the_pages_that_are_pinned() {
    let stream = Device::open("cpu").unwrap().stream().unwrap();
    let flat = stream.device().reserve::<u8>(100 * MIB).unwrap();
    stream.fill(&flat, 1, 10 * MIB).unwrap();
    let _pinned = stream.pin(&flat + 5, 1, Access::Read).unwrap();
    stream.discard(&flat, flat.len()).unwrap();
    assert!(stream.read_vec(&flat, 10 * MIB).unwrap().iter().all(|&byte| byte == 0));
    assert!((1..=64 << 10).contains(&stream.device().stats().live_bytes));
}

#[test]
fn a_small_pin_holds_neither_its_whole_segment_nor_what_an_earlier_pin_did() {
    let rig = Rig::new("budget=16MiB,spill=on");
    let flat = rig.reserve(100 * MIB);
    rig.touch(&flat, 0, 14 * MIB).unwrap();
    let _pinned = rig.stream.pin(&flat, 1, Access::Read).unwrap();
    rig.touch(&flat, 50 * MIB, 4 * MIB).unwrap();

    let rig = Rig::new("max-buffer=1MiB");
    let flat = rig.reserve(4 * MIB);
    rig.stream.fill(&flat, 1, flat.len()).unwrap();
    let _pinned = rig.stream.pin(&flat, 1, Access::Read).unwrap();
    drop(rig.stream.pin(&flat + (MIB - 10), 1, Access::Read).unwrap());
    rig.touch(&flat, MIB - 100, 1000).unwrap();
}

#[test]
fn a_merge_that_leaves_no_room_for_the_rest_of_its_parts_is_refused() {
    let rig = Rig::new("budget=128KiB");
    let flat = rig.reserve(MIB);
    // Together they fill the budget, and a window that ends within a unit of alignment takes one more.
    [0, 64 << 10].into_iter().rev().for_each(|at| rig.touch(&flat, at, 64 << 10).unwrap());
    assert_refused(rig.touch(&flat, 0, (64 << 10) + 1), ErrorKind::OutOfMemory, "in one buffer");
    assert_eq!(rig.device.stats().absent_bytes, 0);
    assert_eq!([0, 64 << 10].map(|at| rig.stream.get(&flat + at).unwrap()), [1, 1]);
}

#[test]
fn a_merge_exchanges_memory_with_a_host_that_is_nearly_full() {
    let rig = Rig::new("budget=1MiB,spill=on,host-budget=1MiB");
    let flat = rig.reserve(100 * MIB);
    rig.stream.fill(&flat, 1, 1792 << 10).unwrap();
    rig.touch(&flat, 0, 512 << 10).unwrap();
    assert!(rig.device.stats().host_bytes <= MIB as u64);
}

#[test]
fn what_is_discarded_of_a_segment_can_be_allocated() {
    for options in ["", "pool=off", "guard=on"] {
        let rig = Rig::new(&format!("budget=16MiB,{options}"));
        let flat = rig.reserve(100 * MIB);
        rig.touch(&flat, 0, 14 * MIB).unwrap();
        rig.stream.discard(&flat + MIB, 13 * MIB).unwrap();
        let _large = rig.device.allocate::<u8>(14 * MIB).unwrap();
        assert_eq!(rig.stream.get(&flat).unwrap(), 1);
    }
}
