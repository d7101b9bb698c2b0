//! With no budget, the reserved bytes follow the live ones (P16), and no layout makes a call take many commands.

use std::time::Duration;

use vaddr::{Allocation, Arg, Device, Grid, Kernel, Stream, VPtr};
use vaddr_testkit::{Sim, Stall};

const MIB: usize = 1 << 20;

struct Rig {
    sim: Sim,
    device: Device,
    stream: Stream,
    /// Adds 1 to its first byte, after sleeping for some milliseconds.
    kernel: Kernel,
}

impl Rig {
    fn new(options: &str) -> Self {
        let sim = Sim::new();
        let device = sim.open(options).unwrap();
        let kernel = device.host_kernel("bump", |_: &Grid, millis: u32, first: *mut u8| {
            std::thread::sleep(Duration::from_millis(millis.into()));
            // SAFETY: each launch states a byte or more.
            unsafe { *first = (*first).wrapping_add(1) };
        });
        Self { sim, stream: device.stream().unwrap(), kernel: kernel.unwrap(), device }
    }

    fn touch(&self, start: VPtr<u8>, len: usize, millis: u32) {
        // SAFETY: the kernel touches only the first byte.
        unsafe { self.stream.launch(&self.kernel, 1, (millis, Arg::writes(start, len))) }.unwrap();
    }

    #[track_caller]
    fn assert_peak_within(&self, times: u64) {
        let (stats, block_bytes) = (self.device.stats(), self.device.properties().block_bytes);
        assert!(
            stats.peak_reserved_bytes <= times * stats.peak_live_bytes + 2 * block_bytes + 4096,
            "{stats:?}"
        );
        assert_eq!(self.sim.violations(), [""; 0]);
    }

    fn calls_of(&self, work: impl FnOnce()) -> u64 {
        self.stream.sync().unwrap();
        let before = self.sim.calls();
        work();
        self.sim.calls() - before
    }
}

#[test]
fn remnants_of_windows_keep_no_blocks_at_either_end_with_or_without_syncs() {
    for (window, keeps_head, syncs) in [
        (4 * MIB, true, true),
        (4 * MIB, false, false),
        (3 * MIB / 2, true, false),
        (9 * MIB, false, true),
    ] {
        let (rig, kept) = (Rig::new(""), 4096);
        let range = rig.device.reserve::<u8>(40 * window).unwrap();
        let remnant =
            |step: usize| &range + (step * window + if keeps_head { 0 } else { window - kept });
        for step in 0..40 {
            rig.touch(&range + step * window, window, 1);
            rig.stream.fill(remnant(step), step as u8, kept).unwrap();
            rig.stream
                .discard(
                    &range + (step * window + if keeps_head { kept } else { 0 }),
                    window - kept,
                )
                .unwrap();
            if syncs {
                rig.stream.sync().unwrap();
            }
        }
        (0..40).for_each(|step| {
            assert_eq!(rig.stream.read_vec(remnant(step), kept).unwrap(), vec![step as u8; kept])
        });
        rig.assert_peak_within(2);
    }
}

#[test]
fn a_trim_gathers_the_remnants_of_windows_that_were_live_together() {
    let rig = Rig::new("");
    let range = rig.device.reserve::<u8>(80 * MIB).unwrap();
    let starts = (0..20).map(|step| &range + step * 4 * MIB);
    starts.clone().for_each(|start| rig.touch(start, 4 * MIB, 0));
    starts.clone().for_each(|start| rig.stream.discard(start + 4096, 4 * MIB - 4096).unwrap());
    rig.device.trim().unwrap();
    assert!(rig.device.stats().reserved_bytes <= 2 * 20 * 4096, "{:?}", rig.device.stats());
    starts.for_each(|start| assert_eq!(rig.stream.get(start).unwrap(), 1));
}

#[test]
fn windows_that_grow_or_slide_in_either_direction_stay_in_proportion() {
    const STEP: usize = MIB / 4;
    for (slides, is_backward) in [(false, false), (false, true), (true, false), (true, true)] {
        let rig = Rig::new("");
        let range = rig.device.reserve::<u8>(60 * STEP).unwrap();
        let place = |steps: std::ops::Range<usize>| {
            (
                &range + STEP * if is_backward { 60 - steps.end } else { steps.start },
                steps.len() * STEP,
            )
        };
        for end in 1..=60usize {
            let first = if slides { end.saturating_sub(16) } else { 0 };
            let (gone, window) = (place(0..first), place(first..end));
            rig.stream.discard(gone.0, gone.1).unwrap();
            rig.touch(window.0, window.1, 0);
        }
        // A window that moves has its old place and its slack beside it for a moment.
        rig.assert_peak_within(3);
    }
}

fn changing_sizes(is_rising: bool) -> impl Iterator<Item = usize> {
    let mut random = fastrand::Rng::with_seed(5);
    (0..60)
        .map(move |step| if is_rising { MIB + step * MIB / 4 } else { random.usize(MIB..16 * MIB) })
}

#[test]
fn temporaries_of_changing_sizes_stay_in_proportion_however_far_the_host_runs_ahead() {
    for is_rising in [false, true] {
        let rig = Rig::new("");
        for len in changing_sizes(is_rising) {
            let temporary = rig.stream.allocate(len).unwrap();
            rig.touch(temporary.ptr(), len, 2);
        }
        rig.assert_peak_within(2);
    }
}

#[test]
fn a_stream_that_is_held_back_stops_no_allocation_and_leaves_few_blocks() {
    for is_rising in [false, true] {
        let rig = Rig::new("");
        let _stall = Stall::new(&rig.stream).unwrap();
        for len in changing_sizes(is_rising) {
            let temporary = rig.stream.allocate(len).unwrap();
            rig.touch(temporary.ptr(), len, 0);
        }
        rig.assert_peak_within(5);
    }
}

#[test]
fn busy_streams_share_a_block_without_waiting_for_each_other() {
    let rig = Rig::new("");
    let streams = Vec::from_iter((0..50).map(|_| rig.device.stream().unwrap()));
    let mut stalls = Vec::new();
    for stream in &streams {
        stalls.push(Stall::new(stream).unwrap());
        stream.fill(&stream.allocate::<u8>(1000).unwrap(), 1, 1000).unwrap();
    }
    stalls.pop();
    streams[49].sync().unwrap();
    assert_eq!(rig.device.stats().driver_allocations, 1);
}

#[test]
fn sliding_windows_that_fit_move_no_more_where_they_could_spill() {
    let [off, on] = ["off", "on"].map(|spill| {
        let rig = Rig::new(&format!("budget=16MiB,spill={spill}"));
        let (window, row) = (MIB / 4, 1024);
        let caches = Vec::from_iter((0..56).map(|_| rig.device.reserve::<u8>(MIB).unwrap()));
        for (step, cache) in (0..100).flat_map(|step| caches.iter().map(move |cache| (step, cache)))
        {
            rig.stream.discard(cache, step * row).unwrap();
            rig.touch(cache + step * row, window, 0);
        }
        rig.device.stats().moved_bytes + rig.device.stats().spilled_bytes
    });
    assert!(on <= 2 * off, "{on} and {off}");
}

#[test]
fn rows_that_were_written_in_any_order_come_to_take_few_commands() {
    let (rig, mut order) = (Rig::new(""), Vec::from_iter((0..2000).rev()));
    for _ in 0..2 {
        let range: Allocation<u32> = rig.device.reserve(2000 * 64).unwrap();
        order.iter().for_each(|&row| rig.stream.fill(&range + row * 64, row as u32, 64).unwrap());
        let read = || {
            assert!(
                rig.stream
                    .read_vec(&range, 2000 * 64)
                    .unwrap()
                    .into_iter()
                    .eq((0..2000 * 64).map(|at| at / 64))
            )
        };
        rig.calls_of(read);
        assert!(rig.calls_of(read) < 20);
        fastrand::Rng::with_seed(1).shuffle(&mut order);
    }
}

#[test]
fn a_loop_over_many_small_allocations_comes_to_make_no_sub_buffers() {
    let rig = Rig::new("");
    let all = Vec::from_iter((0..400).map(|_| rig.device.allocate::<u8>(100).unwrap()));
    let calls_over = |used: &[Allocation<u8>]| {
        rig.calls_of(|| used.iter().cycle().take(400).for_each(|it| rig.touch(it.ptr(), 1, 0)))
    };
    let calls = Vec::from_iter((0..4).map(|_| calls_over(&all)));
    assert!(calls[3] + 300 < calls[0] && calls[3] <= calls_over(&all[..1]) + 20, "{calls:?}");
}
