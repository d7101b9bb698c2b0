//! A state machine that runs random calls on a device and on a plain model.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};

use proptest::prelude::*;
use proptest::sample::Index;
use rangemap::RangeSet;
use vaddr::{
    Access, Addressing, Arg, BufferId, Device, ErrorKind, Kernel, Pinned, Request, Stream, VAddr,
};

use super::faults::Faulty;
use super::items;

const STREAMS: usize = 3;

/// Part of some live allocation.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    allocation: Index,
    start: Index,
    len: Index,
}

#[derive(Clone, Debug)]
pub enum Step {
    Allocate {
        len: usize,
        alignment: u64,
        through_stream: bool,
    },
    Free(Index),
    /// Enough small allocations that the stream begins to cache them.
    WarmUp(u64),
    Write(Part, u8),
    Fill(Part, [u8; 3]),
    Copy {
        dst: Part,
        src: Part,
    },
    Add(Part, u8),
    Read(Part),
    Pin(Part, bool),
    Unpin(Index),
    ReplaceStream,
    Sync,
    Trim,
    Compact(u64),
    Prefetch(Part),
    /// Where the driver can be told to.
    FailCall(u64),
    /// Like `Add`, after a prefetch or not. The first command that this queues fails later, and it may be a move.
    AddWithFailure(Part, bool),
    /// Enough rounds over all allocations that moves begin ahead of need.
    Loop,
}

/// Steps, each with the stream that takes it.
pub fn steps(most: usize) -> impl Strategy<Value = Vec<(usize, Step)>> {
    let part =
        || any::<[Index; 3]>().prop_map(|[allocation, start, len]| Part { allocation, start, len });
    let len = prop_oneof![4 => 0..300usize, 3 => 0..20_000usize, 1 => (7..18).prop_map(|bit| 1usize << bit)];
    let alignment = prop_oneof![6 => Just(1u64), 1 => (7..13).prop_map(|bit| 1u64 << bit)];
    let step = prop_oneof![
        8 => (len, alignment, any::<bool>())
            .prop_map(|(len, alignment, through_stream)| Step::Allocate { len, alignment, through_stream }),
        6 => any::<Index>().prop_map(Step::Free),
        1 => any::<u64>().prop_map(Step::WarmUp),
        2 => (part(), any::<u8>()).prop_map(|(part, seed)| Step::Write(part, seed)),
        2 => (part(), any::<[u8; 3]>()).prop_map(|(part, value)| Step::Fill(part, value)),
        2 => (part(), part()).prop_map(|(dst, src)| Step::Copy { dst, src }),
        2 => (part(), any::<Index>())
            .prop_map(|(dst, start)| Step::Copy { dst, src: Part { start, ..dst } }),
        3 => (part(), any::<u8>()).prop_map(|(part, amount)| Step::Add(part, amount)),
        2 => part().prop_map(Step::Read),
        1 => (part(), any::<bool>()).prop_map(|(part, writes)| Step::Pin(part, writes)),
        1 => any::<Index>().prop_map(Step::Unpin),
        1 => prop_oneof![(0..300_000u64).prop_map(Step::Compact), part().prop_map(Step::Prefetch)],
        1 => prop_oneof![3 => (part(), any::<bool>()).prop_map(|(part, prefetches)| Step::AddWithFailure(part, prefetches)), 1 => Just(Step::Loop)],
        2 => (0..12u64).prop_map(Step::FailCall),
        1 => prop_oneof![Just(Step::ReplaceStream), Just(Step::Sync), Just(Step::Trim)],
    ];
    prop::collection::vec((0..STREAMS, step), 1..most)
}

struct Machine<'a> {
    device: &'a Device,
    add: &'a Kernel,
    streams: [Stream; STREAMS],
    live: Vec<(VAddr, Vec<u8>)>,
    freed: HashSet<VAddr>,
    /// The bytes that each live allocation takes in its block. Beyond that, compaction must waste nothing.
    rooms: HashMap<VAddr, u64>,
    /// Each pin, with the storage that it keeps from reuse.
    pins: RefCell<Vec<(Pinned, VAddr, Kept)>>,
    driver: Option<&'a dyn Faulty>,
}

/// Runs the steps, and leaves the device with nothing allocated or reserved.
pub fn run(device: &Device, add: &Kernel, steps: Vec<(usize, Step)>) {
    run_with_failures(device, add, steps, None);
}

pub fn run_with_failures(
    device: &Device,
    add: &Kernel,
    steps: Vec<(usize, Step)>,
    driver: Option<&dyn Faulty>,
) {
    let streams = std::array::from_fn(|_| device.stream().unwrap());
    let mut machine = Machine {
        device,
        add,
        streams,
        live: Vec::new(),
        freed: HashSet::new(),
        rooms: HashMap::new(),
        pins: RefCell::default(),
        driver,
    };
    for (stream, step) in steps {
        machine.take(stream, step);
        machine.check_layout();
    }
    machine.pins.take();
    driver.map(Faulty::cancel_failure);
    for (addr, bytes) in &machine.live {
        assert!(
            machine.streams[0].read_vec(*addr, bytes.len()).unwrap() == *bytes,
            "contents were lost"
        );
        device.free(*addr).unwrap();
    }
    device.trim().unwrap();
    let stats = device.stats();
    assert_eq!(
        [stats.live_bytes, stats.reserved_bytes, stats.host_bytes, stats.disk_bytes],
        [0; 4]
    );
    assert_eq!(stats.driver_allocations, stats.driver_frees);
}

impl Machine<'_> {
    /// A call may meet the injected failure, or pins that leave spilled operands no room. The call must then
    /// have changed nothing, and work at the next try.
    #[track_caller]
    fn insist<T>(&self, mut call: impl FnMut() -> vaddr::Result<T>) -> T {
        let mut has_failed = false;
        loop {
            match call() {
                Ok(result) => return result,
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    assert!(
                        self.device.stats().absent_bytes > 0 && !self.pins.take().is_empty(),
                        "{error}"
                    );
                }
                Err(error) => {
                    // A file goes on failing until it is told to stop.
                    let is_injected = self.driver.is_some_and(|driver| {
                        error.kind() == ErrorKind::Driver
                            || error.kind() == ErrorKind::Io && driver.cancel_failure()
                    });
                    assert!(is_injected && !has_failed, "{error}");
                    has_failed = true;
                }
            }
        }
    }

    /// The allocation's index, and a range within it.
    fn locate(&self, part: Part) -> (usize, usize, usize) {
        let index = part.allocation.index(self.live.len());
        let total = self.live[index].1.len();
        let start = part.start.index(total + 1);
        // One call cannot have all of an allocation that exceeds the device.
        let room = self.device.room();
        let most = if room.holds([total as u64]) { total } else { room.part_bytes as usize / 2 };
        (index, start, part.len.index((total - start).min(most) + 1))
    }

    fn part(&mut self, part: Part) -> (VAddr, &mut [u8]) {
        let (index, start, len) = self.locate(part);
        let (base, bytes) = &mut self.live[index];
        (*base + start as u64, &mut bytes[start..start + len])
    }

    /// A kernel's pointer, which states its extent only in an allocation that exceeds the device.
    fn pointer(&self, addr: VAddr, len: usize) -> Arg<'static> {
        let fits = self.device.room().holds([self.device.resolve(addr).unwrap().len_bytes]);
        if fits { addr.into() } else { Arg::writes(addr, len) }
    }

    fn take(&mut self, number: usize, step: Step) {
        let (stream, add) = (self.streams[number].clone(), self.add);
        match step {
            Step::Allocate { len, alignment, through_stream } => {
                self.allocate(&stream, len, alignment, through_stream);
            }
            Step::ReplaceStream => self.streams[number] = self.insist(|| self.device.stream()),
            Step::WarmUp(seed) => self.warm_up(&stream, seed),
            Step::Sync => self.insist(|| stream.sync()),
            Step::Trim => self.insist(|| self.device.trim()),
            Step::Compact(most_bytes) => {
                assert!(self.insist(|| self.device.compact(most_bytes)) <= most_bytes)
            }
            Step::FailCall(skipped) => {
                self.driver.iter().for_each(|driver| driver.fail_call(skipped))
            }
            Step::Unpin(index) => {
                let pins = self.pins.get_mut();
                drop((!pins.is_empty()).then(|| pins.remove(index.index(pins.len()))));
            }
            _ if self.live.is_empty() => {}
            Step::Free(index) => {
                let (addr, _) = self.live.swap_remove(index.index(self.live.len()));
                self.device.free(addr).unwrap();
                self.freed.insert(addr);
                self.rooms.remove(&addr);
            }
            Step::Write(part, seed) => {
                let (addr, bytes) = self.part(part);
                bytes.iter_mut().enumerate().for_each(|(index, byte)| *byte = seed ^ index as u8);
                let bytes = bytes.to_vec();
                self.insist(|| stream.write(addr, &bytes));
            }
            Step::Fill(part, value) => {
                let (addr, bytes) = self.part(part);
                bytes.chunks_exact_mut(3).for_each(|element| element.copy_from_slice(&value));
                let len = bytes.len() / 3;
                self.insist(|| stream.fill(addr.cast(), value, len));
            }
            Step::Copy { dst, src } => {
                let (from, source) = self.part(src);
                let source = source.to_vec();
                let (to, bytes) = self.part(dst);
                let len = source.len().min(bytes.len());
                bytes[..len].copy_from_slice(&source[..len]);
                self.insist(|| stream.copy(to, from, len));
            }
            Step::Add(part, amount) => {
                let (addr, bytes) = self.part(part);
                bytes.iter_mut().for_each(|byte| *byte = byte.wrapping_add(amount));
                let len = bytes.len();
                let pointer = self.pointer(addr, len);
                // SAFETY: there is a byte for each work-item.
                self.insist(|| unsafe { stream.launch(add, items(len), (amount, pointer)) });
                if self.driver.is_some() {
                    // With guards, a failure after the kernel is kept for the next sync.
                    let _ = stream.sync();
                }
            }
            Step::Read(part) => {
                let (addr, bytes) = self.part(part);
                let bytes = bytes.to_vec();
                assert!(
                    self.insist(|| stream.read_vec(addr, bytes.len())) == bytes,
                    "a read differs"
                );
            }
            Step::AddWithFailure(part, prefetches) => {
                self.add_with_failure(&stream, part, prefetches)
            }
            Step::Loop => {
                for (round, index) in (0..6)
                    .flat_map(|round| (0..self.live.len()).map(move |index| (round, index)))
                    .collect::<Vec<_>>()
                {
                    let (addr, bytes) = &mut self.live[index];
                    if let (addr, Some(first)) = (*addr, bytes.first_mut()) {
                        *first = round;
                        self.insist(|| stream.set(addr, round));
                    }
                }
            }
            Step::Prefetch(part) => {
                let addr = self.part(part).0;
                self.insist(|| stream.prefetch(addr));
            }
            Step::Pin(part, writes) => {
                let (addr, len) = (self.part(part).0, self.locate(part).2);
                let pinned = self.insist(|| {
                    stream.pin(addr, len, if writes { Access::Write } else { Access::Read })
                });
                // A pin keeps all of an allocation in place, unless that is paged by parts.
                let whole = self.device.resolve(addr).unwrap();
                let is_whole = self.segments(whole.base).is_none();
                let (first, len) =
                    if is_whole { (whole.base, whole.len_bytes) } else { (addr, len as u64) };
                let mut place = self.device.resolve(first).unwrap();
                place.len_bytes = len;
                self.pins.get_mut().push((pinned, whole.base, (first, place)));
            }
        }
    }

    /// The storage of an allocation that is paged by parts.
    fn segments(&self, base: VAddr) -> Option<Vec<vaddr::SegmentReport>> {
        // A report is slow, and only a large allocation of a device that spills can have segments.
        let (room, len_bytes) = (self.device.room(), self.device.resolve(base).unwrap().len_bytes);
        if room.total_bytes == u64::MAX || len_bytes <= room.window_bytes.min(64 << 10) {
            return None;
        }
        let mut all = self.device.report().allocations.into_iter();
        all.find(|it| it.base == base && it.is_reserved).map(|it| it.segments)
    }

    /// The kernel has run or is reported, and nothing else has changed.
    fn add_with_failure(&mut self, stream: &Stream, part: Part, prefetches: bool) {
        let (index, start, len) = self.locate(part);
        let (base, old) = self.live[index].clone();
        let Some(driver) = self.driver else { return };
        if len == 0 {
            return;
        }
        driver.cancel_failure();
        self.pins.take();
        if !driver.fail_next_command_later() {
            return;
        }
        if prefetches {
            stream.prefetch(base).unwrap();
        }
        let pointer = self.pointer(base + start as u64, len);
        // SAFETY: there is a byte for each work-item.
        let launched = unsafe { stream.launch(self.add, items(len), (1u8, pointer)) };
        let has_run = launched.and(stream.sync()).is_ok();
        // Trimming completes a failed move of another allocation.
        self.device.trim().unwrap();
        let (mut new, found) = (old.clone(), stream.read_vec(base, old.len()).unwrap());
        new[start..start + len].iter_mut().for_each(|byte| *byte = byte.wrapping_add(1));
        assert!(found == new || !has_run && found == old, "a failure lost contents");
        // Other streams refuse damaged memory.
        stream.write(base, &found).unwrap();
        self.live[index].1 = found;
    }

    fn warm_up(&self, stream: &Stream, seed: u64) {
        let (mut random, before) = (fastrand::Rng::with_seed(seed), self.device.stats());
        for round in 0..1100 {
            let request = Request::bytes(random.u64(..20_000) >> random.u8(..8));
            // Other steps check failures. Without the pool nothing is cached, and this would take long.
            let Ok(addr) = stream.allocate_raw(request) else { return };
            self.device.free(addr).unwrap();
            if round == 8 && self.device.stats().driver_allocations > before.driver_allocations + 8
            {
                return;
            }
        }
    }

    fn allocate(&mut self, stream: &Stream, len: usize, alignment: u64, through_stream: bool) {
        let (request, before) =
            (Request::bytes(len as u64).aligned(alignment), self.device.stats());
        let addr = match if through_stream {
            stream.allocate_raw(request)
        } else {
            self.device.allocate_raw(request)
        } {
            Ok(addr) => addr,
            Err(error) => {
                let (needed, stats) = (len.max(1) as u64 + alignment - 1, self.device.stats());
                match error.kind() {
                    ErrorKind::TooLarge => {
                        assert!(needed > self.device.properties().max_buffer_bytes)
                    }
                    ErrorKind::OutOfMemory => {
                        // Only runs with failures have guards, whose room `needed` leaves out.
                        let guards = if self.driver.is_some() { 2048 } else { 0 };
                        assert!(stats.reserved_bytes + needed + guards > stats.budget_bytes);
                        let is_stuck = self.device.properties().addressing == Addressing::Real
                            || !self.pins.borrow().is_empty();
                        assert!(
                            is_stuck
                                || self.rooms.values().sum::<u64>() + needed > stats.budget_bytes,
                            "{error}"
                        );
                    }
                    ErrorKind::Driver | ErrorKind::Io if self.driver.is_some() => {}
                    _ => panic!("{error}"),
                }
                return assert_eq!(stats.live_bytes, before.live_bytes);
            }
        };
        assert_eq!(addr.get() % alignment, 0);
        assert!(!self.freed.remove(&addr) || !addr.is_pseudo(), "{addr} came back");
        // A call of several commands may break off, which the model in `windows.rs` follows and this one does not.
        if self.driver.is_some() && self.segments(addr).is_some() {
            assert_eq!(self.device.stats().live_bytes, before.live_bytes + len as u64);
            return self.device.free(addr).unwrap();
        }
        let bytes = vec![self.live.len() as u8; len];
        self.insist(|| stream.fill(addr, self.live.len() as u8, len));
        let unit = self.device.properties().alignment;
        self.rooms.insert(
            addr,
            (len as u64 + alignment.saturating_sub(unit)).max(1).next_multiple_of(unit),
        );
        self.live.push((addr, bytes));
    }

    /// Exact decoding, no overlap in addresses or in storage, and counts that add up.
    fn check_layout(&self) {
        let (mut addresses, mut storage) = (Vec::new(), Vec::new());
        for (base, bytes) in &self.live {
            let (len, start) = (bytes.len() as u64, self.device.resolve(*base).unwrap());
            let segments = self.segments(*base);
            for offset in [0, len / 2, len] {
                let found = self.device.resolve(*base + offset).unwrap();
                assert_eq!((found.base, found.len_bytes), (*base, len));
                if segments.is_none() {
                    assert_eq!((found.buffer, found.offset), (start.buffer, start.offset + offset));
                }
            }
            assert_eq!(
                self.device.resolve(*base + len + 1).unwrap_err().kind(),
                ErrorKind::OutOfBounds
            );
            addresses.push((base.get(), base.get() + len));
            let places =
                segments.map_or(vec![(start.buffer, start.offset, start.offset + len)], |all| {
                    Vec::from_iter(
                        all.iter().map(|it| (it.buffer, it.offset, it.offset + it.len_bytes)),
                    )
                });
            storage.extend(places.into_iter().filter(|place| place.0 != BufferId::SPILLED));
        }
        let pins = self.pins.borrow();
        for (_, _, (first, place)) in
            pins.iter().filter(|pin| pin.1.is_pseudo() && !self.freed.contains(&pin.1))
        {
            let now = self.device.resolve(*first).unwrap();
            assert!(
                place.len_bytes == 0 || (now.buffer, now.offset) == (place.buffer, place.offset),
                "pinned memory moved"
            );
        }
        let freed_but_pinned = pins.iter().filter(|pin| self.freed.contains(&pin.1));
        // Two pins on one allocation may overlap.
        let mut kept = BTreeMap::<_, RangeSet<u64>>::new();
        for (_, _, (_, place)) in freed_but_pinned.filter(|pin| pin.2.1.len_bytes > 0) {
            kept.entry(place.buffer)
                .or_default()
                .insert(place.offset..place.offset + place.len_bytes);
        }
        storage.extend(
            kept.iter()
                .flat_map(|(buffer, runs)| runs.iter().map(|it| (*buffer, it.start, it.end))),
        );
        addresses.sort_unstable();
        storage.sort_unstable();
        assert!(addresses.windows(2).all(|pair| pair[0].1 < pair[1].0), "addresses touch");
        assert!(
            storage.windows(2).all(|pair| pair[0].0 != pair[1].0 || pair[0].2 <= pair[1].1),
            "storage overlaps"
        );
        for addr in self.freed.iter().filter(|addr| addr.is_pseudo()) {
            assert_eq!(self.device.resolve(*addr).unwrap_err().kind(), ErrorKind::Freed);
        }
        let stats = self.device.stats();
        let live_bytes: usize = self.live.iter().map(|(_, bytes)| bytes.len()).sum();
        assert_eq!(
            (stats.live_allocations, stats.live_bytes),
            (self.live.len() as u64, live_bytes as u64)
        );
        assert!(
            stats.live_bytes - stats.absent_bytes <= stats.reserved_bytes
                && stats.peak_reserved_bytes <= stats.budget_bytes
        );
    }
}

/// The first address that a pin keeps in place, with its place and the length of the run.
type Kept = (VAddr, vaddr::Resolved);
