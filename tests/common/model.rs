//! A state machine that runs random calls on a device and on a plain model.

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::sample::Index;
use vaddr::{Access, Device, ErrorKind, Kernel, Pinned, Request, Stream, VAddr};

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
    Allocate { len: usize, alignment: u64, through_stream: bool },
    Free(Index),
    Write(Part, u8),
    Fill(Part, [u8; 3]),
    Copy { dst: Part, src: Part },
    Add(Part, u8),
    Read(Part),
    Pin(Part, bool),
    Unpin(Index),
    ReplaceStream,
    Sync,
    Trim,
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
        2 => (part(), any::<u8>()).prop_map(|(part, seed)| Step::Write(part, seed)),
        2 => (part(), any::<[u8; 3]>()).prop_map(|(part, value)| Step::Fill(part, value)),
        2 => (part(), part()).prop_map(|(dst, src)| Step::Copy { dst, src }),
        2 => (part(), any::<Index>())
            .prop_map(|(dst, start)| Step::Copy { dst, src: Part { start, ..dst } }),
        3 => (part(), any::<u8>()).prop_map(|(part, amount)| Step::Add(part, amount)),
        2 => part().prop_map(Step::Read),
        1 => (part(), any::<bool>()).prop_map(|(part, writes)| Step::Pin(part, writes)),
        1 => any::<Index>().prop_map(Step::Unpin),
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
    /// Each pin, with the storage that it keeps from reuse.
    pins: Vec<(Pinned, VAddr, vaddr::Resolved)>,
}

/// Runs the steps, and leaves the device with nothing allocated or reserved.
pub fn run(device: &Device, add: &Kernel, steps: Vec<(usize, Step)>) {
    let streams = std::array::from_fn(|_| device.stream().unwrap());
    let mut machine =
        Machine { device, add, streams, live: Vec::new(), freed: HashSet::new(), pins: Vec::new() };
    for (stream, step) in steps {
        machine.take(stream, step);
        machine.check_layout();
    }
    machine.pins.clear();
    for (addr, bytes) in &machine.live {
        assert!(
            machine.streams[0].read_vec(*addr, bytes.len()).unwrap() == *bytes,
            "contents were lost"
        );
        device.free(*addr).unwrap();
    }
    device.trim().unwrap();
    let stats = device.stats();
    assert_eq!((stats.live_bytes, stats.reserved_bytes), (0, 0));
    assert_eq!(stats.driver_allocations, stats.driver_frees);
}

impl Machine<'_> {
    /// The allocation's index, and a range within it.
    fn locate(&self, part: Part) -> (usize, usize, usize) {
        let index = part.allocation.index(self.live.len());
        let total = self.live[index].1.len();
        let start = part.start.index(total + 1);
        (index, start, part.len.index(total - start + 1))
    }

    fn part(&mut self, part: Part) -> (VAddr, &mut [u8]) {
        let (index, start, len) = self.locate(part);
        let (base, bytes) = &mut self.live[index];
        (*base + start as u64, &mut bytes[start..start + len])
    }

    fn take(&mut self, number: usize, step: Step) {
        let (stream, add) = (self.streams[number].clone(), self.add);
        match step {
            Step::Allocate { len, alignment, through_stream } => {
                self.allocate(&stream, len, alignment, through_stream);
            }
            Step::ReplaceStream => self.streams[number] = self.device.stream().unwrap(),
            Step::Sync => stream.sync().unwrap(),
            Step::Trim => self.device.trim().unwrap(),
            Step::Unpin(index) if !self.pins.is_empty() => {
                drop(self.pins.remove(index.index(self.pins.len())))
            }
            Step::Unpin(_) => {}
            _ if self.live.is_empty() => {}
            Step::Free(index) => {
                let (addr, _) = self.live.swap_remove(index.index(self.live.len()));
                self.device.free(addr).unwrap();
                self.freed.insert(addr);
            }
            Step::Write(part, seed) => {
                let (addr, bytes) = self.part(part);
                bytes.iter_mut().enumerate().for_each(|(index, byte)| *byte = seed ^ index as u8);
                stream.write(addr, bytes).unwrap();
            }
            Step::Fill(part, value) => {
                let (addr, bytes) = self.part(part);
                bytes.chunks_exact_mut(3).for_each(|element| element.copy_from_slice(&value));
                stream.fill(addr.cast(), value, bytes.len() / 3).unwrap();
            }
            Step::Copy { dst, src } => {
                let (from, source) = self.part(src);
                let source = source.to_vec();
                let (to, bytes) = self.part(dst);
                let len = source.len().min(bytes.len());
                bytes[..len].copy_from_slice(&source[..len]);
                stream.copy(to, from, len).unwrap();
            }
            Step::Add(part, amount) => {
                let (addr, bytes) = self.part(part);
                bytes.iter_mut().for_each(|byte| *byte = byte.wrapping_add(amount));
                // SAFETY: there is a byte for each work-item.
                unsafe { stream.launch(add, items(bytes.len()), (amount, addr)) }.unwrap();
            }
            Step::Read(part) => {
                let (addr, bytes) = self.part(part);
                assert!(stream.read_vec(addr, bytes.len()).unwrap() == bytes, "a read differs");
            }
            Step::Pin(part, writes) => {
                let (addr, len) = (self.part(part).0, self.locate(part).2);
                let pinned = stream
                    .pin(addr, len, if writes { Access::Write } else { Access::Read })
                    .unwrap();
                let base = self.device.resolve(addr).unwrap().base;
                self.pins.push((pinned, base, self.device.resolve(base).unwrap()));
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
                        assert!(stats.reserved_bytes + needed > stats.budget_bytes)
                    }
                    _ => panic!("{error}"),
                }
                return assert_eq!(stats.live_bytes, before.live_bytes);
            }
        };
        assert_eq!(addr.get() % alignment, 0);
        assert!(!self.freed.remove(&addr) || !addr.is_pseudo(), "{addr} came back");
        let bytes = vec![self.live.len() as u8; len];
        stream.fill(addr, self.live.len() as u8, len).unwrap();
        self.live.push((addr, bytes));
    }

    /// Exact decoding, no overlap in addresses or in storage, and counts that add up.
    fn check_layout(&self) {
        let (mut addresses, mut storage) = (Vec::new(), Vec::new());
        for (base, bytes) in &self.live {
            let (len, start) = (bytes.len() as u64, self.device.resolve(*base).unwrap());
            for inset in [0, len / 2, len] {
                let found = self.device.resolve(*base + inset).unwrap();
                assert_eq!((found.base, found.len_bytes), (*base, len));
                assert_eq!((found.buffer, found.offset), (start.buffer, start.offset + inset));
            }
            assert_eq!(
                self.device.resolve(*base + len + 1).unwrap_err().kind(),
                ErrorKind::OutOfBounds
            );
            addresses.push((base.get(), base.get() + len));
            storage.push((start.buffer, start.offset, start.offset + len));
        }
        let freed_but_pinned = self.pins.iter().filter(|pin| self.freed.contains(&pin.1));
        storage.extend(
            freed_but_pinned
                .map(|(.., kept)| (kept.buffer, kept.offset, kept.offset + kept.len_bytes))
                .collect::<HashSet<_>>(),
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
            stats.live_bytes <= stats.reserved_bytes
                && stats.peak_reserved_bytes <= stats.budget_bytes
        );
    }
}
