//! A state machine that runs random calls on windows of reserved ranges, and on plain byte arrays.

use std::ops::Range;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use vaddr::{
    Access, Allocation, Arg, BufferId, Device, ErrorKind, Kernel, Pinned, Result, Rows, Stream,
    VAddr,
};

use super::faults::Faulty;
use super::items;

/// The size of a range, and the most that a launch or a pin uses. Both are multiplied by a run's scale.
pub const RANGE_BYTES: usize = 600_000;
const WINDOW_BYTES: usize = 90_000;

/// Some bytes of one of the two ranges.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    range: usize,
    start: usize,
    len: usize,
}

/// Some rows of a window: how many there are, and how many sixteenths of each pitch they take.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    height: usize,
    sixteenths: usize,
}

#[derive(Clone, Debug)]
pub enum Step {
    WriteRows(Window, Shape, u8),
    CopyRows(Window, Window, Shape),
    ReadRows(Window, Shape),
    Write(Window, u8),
    Fill(Window, Vec<u8>),
    Copy(Window, Window),
    /// A copy to a place nearby.
    Shift(Window, i16),
    Add(Window),
    /// Declares a region, or launches on the one that is in its way.
    Region(Window),
    /// Appends rows, and launches on all of them after each.
    Grow(Window, usize),
    Read(Window),
    Discard(Window),
    Pin(Window),
    Unpin,
    Prefetch(Window),
    Renew(usize),
    Allocate(usize),
    Free(Index),
    Compact,
    Trim,
    FailCall(u64),
    /// The first command of a launch fails after it was queued. It may be a move, or the zeroing of new storage.
    AddWithFailure(Window),
}

impl Step {
    /// A launch that is refused may leave the host over its budget, and these may not.
    fn is_transfer(&self) -> bool {
        use Step::*;
        matches!(
            self,
            Write(..)
                | Fill(..)
                | Copy(..)
                | Shift(..)
                | Read(_)
                | WriteRows(..)
                | CopyRows(..)
                | ReadRows(..)
        )
    }

    #[allow(dead_code, reason = "not every test program leaves those out")]
    pub fn launches(&self) -> bool {
        matches!(self, Self::Add(_) | Self::Region(_) | Self::Grow(..))
    }
}

/// Steps, each with the stream that takes it.
pub fn steps(most: usize) -> impl Strategy<Value = Vec<(usize, Step)>> {
    let window = |most: usize| {
        let start = prop_oneof![0..RANGE_BYTES, (0..18usize).prop_map(|it| it << 15), 0..3000usize];
        let len = prop_oneof![0..300usize, 0..most / 8, 0..most, Just(1 << 15)];
        (0..2usize, start, len).prop_map(|(range, start, len)| Window {
            range,
            start,
            len: len.min(RANGE_BYTES - start),
        })
    };
    let (any_size, one_buffer) = (|| window(RANGE_BYTES), || window(WINDOW_BYTES));
    let pattern = prop::sample::select(vec![1, 3, 4, 16])
        .prop_flat_map(|len| prop::collection::vec(any::<u8>(), len));
    let shape =
        || (1..40usize, 1..=16usize).prop_map(|(height, sixteenths)| Shape { height, sixteenths });
    let rows = prop_oneof![
        2 => (any_size(), shape(), any::<u8>()).prop_map(|(window, shape, seed)| Step::WriteRows(window, shape, seed)),
        2 => (any_size(), any_size(), shape()).prop_map(|(dst, src, shape)| Step::CopyRows(dst, src, shape)),
        1 => (any_size(), shape()).prop_map(|(window, shape)| Step::ReadRows(window, shape)),
    ];
    let step = prop_oneof![
        4 => rows,
        4 => (any_size(), any::<u8>()).prop_map(|(window, seed)| Step::Write(window, seed)),
        2 => (any_size(), pattern).prop_map(|(window, pattern)| Step::Fill(window, pattern)),
        2 => (any_size(), any_size()).prop_map(|(dst, src)| Step::Copy(dst, src)),
        1 => (any_size(), any::<i16>()).prop_map(|(window, by)| Step::Shift(window, by)),
        6 => one_buffer().prop_map(Step::Add),
        2 => one_buffer().prop_map(Step::Region),
        1 => (one_buffer(), 1..12usize).prop_map(|(window, rows)| Step::Grow(window, rows)),
        3 => any_size().prop_map(Step::Read),
        3 => any_size().prop_map(Step::Discard),
        2 => prop_oneof![one_buffer().prop_map(Step::Pin), Just(Step::Unpin)],
        1 => prop_oneof![4 => one_buffer().prop_map(Step::Prefetch), 1 => (0..2usize).prop_map(Step::Renew)],
        2 => prop_oneof![(0..WINDOW_BYTES).prop_map(Step::Allocate), any::<Index>().prop_map(Step::Free)],
        1 => prop_oneof![Just(Step::Compact), Just(Step::Trim)],
        3 => (0..12u64).prop_map(Step::FailCall),
        1 => one_buffer().prop_map(Step::AddWithFailure),
    ];
    prop::collection::vec((0..3usize, step), 1..most)
}

struct Flat {
    base: VAddr,
    bytes: Vec<u8>,
    regions: Vec<Range<usize>>,
}

/// The device and the settings of a run.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub device: &'a Device,
    pub add: &'a Kernel,
    pub spills: bool,
    /// That of the device, if it is so small that calls may be refused although memory spills.
    pub host_budget: Option<u64>,
    pub streams: usize,
    /// Multiplies every window, so that they span a driver's pages.
    pub scale: usize,
    pub driver: Option<&'a dyn Faulty>,
}

/// The files of a run.
#[derive(Clone, Copy, Default)]
pub struct Tiers<'a> {
    /// The file whose last bytes the first range starts with.
    pub mapped: Option<&'a Path>,
    /// The host's budget, if a folder takes all that passes it.
    pub most_host_bytes: Option<u64>,
}

struct Machine<'a> {
    setup: Setup<'a>,
    tiers: Tiers<'a>,
    flats: [Flat; 2],
    others: Vec<Allocation<u8>>,
    pins: Vec<(Pinned, VAddr, usize)>,
}

/// Runs the steps, and leaves the device with nothing allocated or reserved.
pub fn run(setup: Setup<'_>, steps: Vec<(usize, Step)>) {
    run_in_tiers(setup, Tiers::default(), steps);
}

pub fn run_in_tiers(setup: Setup<'_>, tiers: Tiers<'_>, steps: Vec<(usize, Step)>) {
    let Setup { device, driver, .. } = setup;
    let streams = Vec::from_iter((0..setup.streams).map(|_| device.stream().unwrap()));
    let flats = [tiers.mapped, None].map(|file| Flat::new(setup, file));
    // The file must stay open while its reads are made to fail, also if the steps overwrite all of the range.
    let keeps_file = tiers.mapped.map(|path| device.map_file::<u8>(path, 0, 1).unwrap());
    let mut machine = Machine { setup, tiers, flats, others: Vec::new(), pins: Vec::new() };
    for (stream, step) in steps {
        let spilled_bytes = || {
            let stats = device.stats();
            stats.host_bytes - stats.staging_bytes
        };
        let (before, is_transfer) = (spilled_bytes(), step.is_transfer());
        machine.take(&streams[stream % streams.len()], step);
        if let Some(host_budget) = setup.host_budget
            && is_transfer
            && driver.is_none()
        {
            assert!(spilled_bytes() <= host_budget.max(before), "{:?}", device.stats());
        }
        assert!(
            spilled_bytes() <= tiers.most_host_bytes.unwrap_or(u64::MAX),
            "{:?}",
            device.stats()
        );
        machine.check_layout();
    }
    driver.map(Faulty::cancel_failure);
    (machine.pins, machine.others) = Default::default();
    drop(keeps_file);
    for Flat { base, bytes, .. } in &machine.flats {
        assert!(streams[0].read_vec(*base, bytes.len()).unwrap() == *bytes, "contents were lost");
        device.free(*base).unwrap();
    }
    device.trim().unwrap();
    let stats = device.stats();
    assert_eq!(
        (stats.live_allocations, stats.live_bytes, stats.reserved_bytes, stats.host_bytes),
        (0, 0, 0, 0)
    );
    assert_eq!([stats.folder_bytes, stats.mapped_bytes, stats.disk_bytes], [0; 3]);
}

fn copy_rows(dst: &mut [u8], src: &[u8], rows: Rows) {
    for row in 0..rows.height {
        let [to, from] = [rows.dst_pitch_bytes, rows.src_pitch_bytes].map(|it| (row * it) as usize);
        let width = rows.width_bytes as usize;
        dst[to..][..width].copy_from_slice(&src[from..][..width]);
    }
}

impl Flat {
    fn new(Setup { device, scale, .. }: Setup<'_>, file: Option<&Path>) -> Self {
        let len = RANGE_BYTES * scale;
        let (base, bytes) = match file {
            None => (device.reserve_raw(len as u64), vec![0; len]),
            Some(path) => {
                let mut all = std::fs::read(path).unwrap();
                let bytes = all.split_off(all.len() - len);
                (device.map_file_raw(path, all.len() as u64, len as u64), bytes)
            }
        };
        Self { base: base.unwrap(), bytes, regions: Vec::new() }
    }
}

impl Machine<'_> {
    fn scaled(&self, Window { range, start, len }: Window) -> (usize, Range<usize>) {
        (range, start * self.setup.scale..(start + len) * self.setup.scale)
    }

    fn addr(&self, range: usize, bytes: &Range<usize>) -> VAddr {
        self.flats[range].base + bytes.start as u64
    }

    /// Repeats a call until it succeeds, and runs `failed` after each failure. `None` if `len` more bytes do not fit.
    #[track_caller]
    fn insist<T>(
        &mut self,
        len: usize,
        mut call: impl FnMut() -> Result<T>,
        failed: impl Fn(&mut Self, ErrorKind),
    ) -> Option<T> {
        let mut errors = Vec::new();
        for _ in 0..3 {
            let live_bytes = self.setup.device.stats().live_bytes;
            let error = match call() {
                Ok(result) => return Some(result),
                Err(error) => error,
            };
            match error.kind() {
                ErrorKind::OutOfMemory | ErrorKind::Owned if !self.pins.is_empty() => {
                    self.pins.clear()
                }
                ErrorKind::OutOfMemory => {
                    // Each piece of storage has its alignment and its guards, and real pointers cannot be packed.
                    let stats = self.setup.device.stats();
                    let is_full = match self.setup.host_budget {
                        // A call may have to exchange up to the device's whole contents with the host.
                        Some(host_budget) => live_bytes + len as u64 > host_budget,
                        None => {
                            !self.setup.spills
                                && (live_bytes + len as u64).max(stats.reserved_bytes)
                                    > stats.budget_bytes / 4 * 3
                        }
                    };
                    assert!(is_full && stats.live_bytes <= live_bytes, "{error}");
                    failed(self, error.kind());
                    return None;
                }
                // A file goes on failing until it is told to stop.
                ErrorKind::Io | ErrorKind::Execution
                    if error.to_string().contains("Bad file descriptor")
                        && self.setup.driver.is_some_and(Faulty::cancel_failure) => {}
                ErrorKind::Driver | ErrorKind::Execution if self.setup.driver.is_some() => {}
                _ => panic!("{error}"),
            }
            failed(self, error.kind());
            errors.push(error.to_string());
        }
        panic!("a call went on failing: {errors:#?}");
    }

    #[track_caller]
    fn compare(&mut self, stream: &Stream, range: usize, bytes: &Range<usize>) {
        let addr = self.addr(range, bytes);
        let found = self
            .insist(0, || stream.read_vec(addr, bytes.len()), |_, _| {})
            .expect("a read needs no room");
        let expected = &self.flats[range].bytes[bytes.clone()];
        let first =
            (found != expected).then(|| (0..found.len()).find(|&at| found[at] != expected[at]));
        assert_eq!(first, None, "a read of {bytes:?} differs");
    }

    /// Runs a call that is to change some bytes to `new`. If it is refused, they must be as they were.
    #[track_caller]
    fn change(
        &mut self,
        stream: &Stream,
        (range, bytes): (usize, Range<usize>),
        new: Vec<u8>,
        call: impl Fn(VAddr) -> Result<()>,
    ) {
        let addr = self.addr(range, &bytes);
        if self
            .insist(bytes.len(), || call(addr), |machine, _| machine.compare(stream, range, &bytes))
            .is_none()
        {
            return;
        }
        // Only a driver's failure may break a call off. Without one, a later read finds any damage.
        if self.setup.driver.is_some() && stream.sync().is_err() {
            let is_zero = new.iter().all(|&byte| byte == 0);
            let repair =
                || if is_zero { stream.discard(addr, new.len()) } else { stream.write(addr, &new) };
            self.insist(0, repair, |_, _| {}).expect("the call had room");
        }
        self.flats[range].bytes[bytes].copy_from_slice(&new);
    }

    fn add(&mut self, stream: &Stream, (range, bytes): (usize, Range<usize>), states_extent: bool) {
        let (add, len) = (self.setup.add, bytes.len());
        let is_host = self.setup.device.properties().kernels == vaddr::KernelSupport::Host;
        let new = self.flats[range].bytes[bytes.clone()]
            .iter()
            .map(|byte| byte.wrapping_add(1))
            .collect();
        self.change(stream, (range, bytes), new, |addr| {
            // Without an extent, a host function of a device with pseudo-pointers needs all of the range.
            let pointer = if states_extent || addr.is_pseudo() && is_host {
                Arg::writes(addr, len)
            } else {
                addr.into()
            };
            // SAFETY: there is a byte for each work-item, in the extent or the range.
            unsafe { stream.launch(add, items(len), (1u8, pointer)) }
        });
    }

    fn write(&mut self, stream: &Stream, (range, bytes): (usize, Range<usize>), seed: u8) {
        let (addr, new) = (
            self.addr(range, &bytes),
            Vec::from_iter(bytes.clone().map(|at| (at % 251) as u8 ^ seed)),
        );
        // If it is the wait that fails, the data may have arrived.
        let check = |machine: &mut Self, kind| {
            if kind == ErrorKind::OutOfMemory {
                machine.compare(stream, range, &bytes);
            }
        };
        if self.insist(bytes.len(), || stream.write(addr, &new), check).is_some() {
            self.flats[range].bytes[bytes].copy_from_slice(&new);
        }
    }

    fn copy(&mut self, stream: &Stream, dst: Window, src: Window) {
        let len = dst.len.min(src.len);
        let (dst, (range, src)) =
            (self.scaled(Window { len, ..dst }), self.scaled(Window { len, ..src }));
        let (from, len, new) =
            (self.addr(range, &src), src.len(), self.flats[range].bytes[src].to_vec());
        self.change(stream, dst, new, |addr| stream.copy(addr, from, len));
    }

    /// The rows of two windows, which have the same width and height.
    fn rows(&self, dst: Window, src: Window, Shape { height, sixteenths }: Shape) -> Rows {
        let [dst_pitch_bytes, src_pitch_bytes] =
            [dst, src].map(|window| (window.len * self.setup.scale / height) as u64);
        let width_bytes = dst_pitch_bytes.min(src_pitch_bytes) * sixteenths as u64 / 16;
        Rows { width_bytes, height: height as u64, dst_pitch_bytes, src_pitch_bytes }
    }

    /// Runs a call that is to copy some rows of `source` to a window. Whatever fails, the bytes between the rows stay readable.
    fn change_rows(
        &mut self,
        stream: &Stream,
        (window, rows): (Window, Rows),
        source: &[u8],
        call: impl Fn(VAddr) -> Result<()>,
    ) {
        let (range, bytes) = self.scaled(window);
        let addr = self.addr(range, &bytes);
        let check = |machine: &mut Self, kind| {
            if kind == ErrorKind::OutOfMemory {
                machine.compare(stream, range, &bytes);
            }
        };
        // The call may need a temporary, and its storage is padded for each row.
        let needed = 2 * bytes.len() + 1024 * rows.height as usize;
        if self.insist(needed, || call(addr), check).is_none() {
            return;
        }
        if self.setup.driver.is_some() && stream.sync().is_err() {
            self.insist(0, || stream.write_2d(addr, source, rows), |_, _| {})
                .expect("the call had room");
        }
        copy_rows(&mut self.flats[range].bytes[bytes.clone()], source, rows);
    }

    fn take(&mut self, stream: &Stream, step: Step) {
        let Setup { device, driver, .. } = self.setup;
        match step {
            Step::WriteRows(window, shape, seed) => {
                let rows = self.rows(window, window, shape);
                let source =
                    Vec::from_iter(self.scaled(window).1.map(|at| (at % 241) as u8 ^ seed));
                self.change_rows(stream, (window, rows), &source, |addr| {
                    stream.write_2d(addr, &source, rows)
                });
            }
            Step::CopyRows(dst, src, shape) => {
                let (rows, (range, bytes)) = (self.rows(dst, src, shape), self.scaled(src));
                let (from, source) =
                    (self.addr(range, &bytes), self.flats[range].bytes[bytes].to_vec());
                // A copy that has failed may have overwritten its own source, so it is not tried again.
                if dst.range == src.range {
                    driver.map(Faulty::cancel_failure);
                }
                self.change_rows(stream, (dst, rows), &source, |addr| {
                    stream.copy_2d(addr, from, rows)
                });
            }
            Step::ReadRows(window, shape) => {
                let (rows, (range, bytes)) =
                    (self.rows(window, window, shape), self.scaled(window));
                let (addr, mut found) = (self.addr(range, &bytes), vec![0xaa; bytes.len()]);
                let mut expected = found.clone();
                copy_rows(&mut expected, &self.flats[range].bytes[bytes], rows);
                self.insist(0, || stream.read_2d(&mut found, addr, rows), |_, _| {})
                    .expect("a read needs no room");
                assert!(found == expected, "a read of {rows:?} differs");
            }
            Step::Write(window, seed) => self.write(stream, self.scaled(window), seed),
            Step::Fill(window, pattern) => {
                let (range, bytes) = self.scaled(window);
                let new = pattern.repeat(bytes.len() / pattern.len());
                let (len, bytes) = (new.len() as u64, bytes.start..bytes.start + new.len());
                self.change(stream, (range, bytes), new, |addr| {
                    stream.fill_bytes(addr, &pattern, len)
                });
            }
            Step::Copy(dst, src) => self.copy(stream, dst, src),
            Step::Shift(src, by) => {
                let start = src.start.saturating_add_signed(by.into()).min(RANGE_BYTES - src.len);
                self.copy(stream, Window { start, ..src }, src);
            }
            Step::Add(window) => self.add(stream, self.scaled(window), true),
            Step::Region(window) => {
                let (range, bytes) = self.scaled(window);
                let declared = device.set_region(self.addr(range, &bytes), bytes.len(), None);
                let regions = &mut self.flats[range].regions;
                let earlier =
                    regions.iter().find(|it| it.start < bytes.end && bytes.start < it.end).cloned();
                assert_eq!(declared.is_ok(), earlier.is_none() && !bytes.is_empty());
                regions.extend(declared.ok().map(|()| bytes));
                earlier.into_iter().for_each(|it| {
                    self.add(stream, (range, it.start + it.len() / 3..it.end), false)
                });
            }
            Step::Grow(window, rows) => {
                let ((range, all), row) =
                    (self.scaled(window), window.len * self.setup.scale / rows);
                for end in (1..=rows).map(|rows| all.start + rows * row) {
                    self.write(stream, (range, end - row..end), 7);
                    self.add(stream, (range, all.start..end), true);
                }
            }
            Step::Read(window) => self.compare(stream, window.range, &self.scaled(window).1),
            Step::Discard(window) => {
                let len = self.scaled(window).1.len();
                self.change(stream, self.scaled(window), vec![0; len], |addr| {
                    stream.discard(addr, len)
                });
            }
            Step::Pin(window) => {
                let (range, bytes) = self.scaled(window);
                let addr = self.addr(range, &bytes);
                let pinned = self.insist(
                    bytes.len(),
                    || stream.pin(addr, bytes.len(), Access::ReadWrite),
                    |_, _| {},
                );
                self.pins.extend(pinned.map(|pinned| (pinned, addr, bytes.len())));
            }
            Step::Unpin => drop(self.pins.pop()),
            Step::Prefetch(window) => {
                stream.prefetch(self.addr(window.range, &self.scaled(window).1)).unwrap()
            }
            Step::Renew(range) => {
                driver.map(Faulty::cancel_failure);
                device.free(self.flats[range].base).unwrap();
                self.flats[range] = Flat::new(self.setup, self.tiers.mapped.filter(|_| range == 0));
            }
            Step::Allocate(len) => {
                let other = self.insist(len, || stream.upload(&vec![0xee; len]), |_, _| {});
                self.others.extend(other);
            }
            Step::Free(index) if !self.others.is_empty() => {
                drop(self.others.remove(index.index(self.others.len())))
            }
            Step::Free(_) => {}
            Step::Compact => _ = self.insist(0, || device.compact(u64::MAX), |_, _| {}),
            Step::Trim => _ = self.insist(0, || device.trim(), |_, _| {}),
            Step::FailCall(skipped) => driver.iter().for_each(|driver| driver.fail_call(skipped)),
            Step::AddWithFailure(window) => self.add_with_failure(stream, window),
        }
    }

    /// The kernel has run or is reported, and nothing outside its window has changed.
    fn add_with_failure(&mut self, stream: &Stream, window: Window) {
        let ((range, bytes), Setup { device, add, driver, spills, .. }) =
            (self.scaled(window), self.setup);
        let Some(driver) = driver else { return };
        if !spills || bytes.is_empty() {
            return;
        }
        // A refused launch would leave the failure to some later command.
        if self.setup.host_budget.is_some() {
            return;
        }
        driver.cancel_failure();
        self.pins.clear();
        if !driver.fail_next_command_later() {
            return;
        }
        let addr = self.addr(range, &bytes);
        // SAFETY: there is a byte for each work-item.
        let launched = unsafe {
            stream.launch(add, items(bytes.len()), (1u8, Arg::writes(addr, bytes.len())))
        };
        let has_run = launched.and(stream.sync()).is_ok();
        // Trimming completes a failed move of other memory.
        device.trim().unwrap();
        let bytes = &mut self.flats[range].bytes[bytes];
        if has_run {
            bytes.iter_mut().for_each(|byte| *byte = byte.wrapping_add(1));
        } else {
            stream.write(addr, bytes).unwrap();
        }
    }

    /// Segments that overlap neither in addresses nor in storage, pins that stay, and counts that add up.
    fn check_layout(&self) {
        let report = self.setup.device.report();
        let (stats, mut storage, mut live_bytes) = (report.stats, Vec::new(), 0);
        for allocation in &report.allocations {
            assert!(
                allocation.segments.windows(2).all(|it| it[0].base + it[0].len_bytes <= it[1].base)
            );
            let whole = (!allocation.is_reserved).then_some((
                allocation.buffer,
                allocation.offset,
                allocation.len_bytes,
            ));
            for place in allocation
                .segments
                .iter()
                .map(|it| (it.buffer, it.offset, it.len_bytes))
                .chain(whole)
            {
                live_bytes += place.2;
                storage.extend((place.0 != BufferId::SPILLED).then_some(place));
            }
        }
        storage.sort_unstable();
        assert!(
            storage.windows(2).all(|it| it[0].0 != it[1].0 || it[0].1 + it[0].2 <= it[1].1),
            "storage overlaps"
        );
        for &(ref pinned, addr, len) in
            self.pins.iter().filter(|pin| pin.1.is_pseudo() && pin.2 > 0)
        {
            let Some(range) = report
                .allocations
                .iter()
                .find(|it| (it.base..it.base + it.len_bytes).contains(&addr))
            else {
                continue;
            };
            let segment = range.segments.iter().rfind(|it| it.base <= addr).unwrap();
            assert!(
                addr + len as u64 <= segment.base + segment.len_bytes,
                "pinned bytes were taken"
            );
            assert_eq!(
                segment.offset + (addr.get() - segment.base.get()),
                pinned.offset(),
                "pinned bytes moved"
            );
        }
        assert_eq!(stats.live_bytes, live_bytes);
        assert!(stats.folder_bytes + stats.mapped_bytes <= stats.absent_bytes);
        assert!(stats.folder_bytes <= stats.disk_bytes);
        assert_eq!(stats.live_bytes, report.labels.iter().map(|it| it.live_bytes).sum::<u64>());
        assert!(
            stats.live_bytes - stats.absent_bytes <= stats.reserved_bytes
                && stats.peak_reserved_bytes <= stats.budget_bytes
        );
    }
}
