//! Reads and writes the copies that lie in files, and carries their bytes to and from the device.
//!
//! Such a move passes through a ring of a few slices, so it needs no more memory however long it is. The mover waits for it, and
//! meanwhile works on one slice while the device copies others.

use std::collections::VecDeque;
use std::ops::Range;

use super::holding::Held;
use super::mover::{Mover, Step, cannot_move};
use crate::backend::host_block::HostBlock;
use crate::error::Result;
use crate::heap::{Direction, HostBytes, HostCopy, Medium, Slab, Stored, len_of};
use crate::kernel::Access;
use crate::schedule::{Completion, Operation, Use};
use crate::space::Mapping;
use crate::sync::{Arc, without_waiting};
use crate::trace::{Quoted, Track, now};

/// Waking a driver's thread takes as long as copying a slice, so two would leave both sides waiting.
const SLICES: u64 = if cfg!(loom) { 2 } else { 4 };

/// The size of a ring that lasts for one move, where the host's budget has no room to keep one.
const BRIEF_RING_BYTES: u64 = if cfg!(loom) { 8 } else { 512 << 10 };

/// The most bytes of files that wait in the host pool for a discrete device, and that the system is asked to read ahead.
const AHEAD_BYTES: u64 = 64 << 20;

impl Mover<'_> {
    /// Runs one read or write of a copy, and records it if that lies in a file.
    fn record(
        &self,
        copy: &HostBytes,
        (access, len_bytes): (Access, usize),
        run: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(path) = copy.path() else { return run() };
        let start = now();
        run()?;
        if let Some(trace) = &self.heap.trace {
            let name = match copy.medium() {
                Medium::MappedFile => "read mapped file",
                _ if access.writes() => "write folder",
                _ => "read folder",
            };
            let path = path.to_string_lossy();
            let (path, times) = (Quoted(&*path), start..now());
            trace.span(
                Track::Thread,
                "file",
                name,
                times,
                format_args!(r#""path":{path},"bytes":{len_bytes}"#),
            );
        }
        let traffic = &mut self.heap.lock().residency.traffic;
        *if access.writes() {
            &mut traffic.file_written_bytes
        } else {
            &mut traffic.file_read_bytes
        } += len_bytes as u64;
        Ok(())
    }

    /// # Safety
    ///
    /// As [`HostBytes::read`].
    pub(super) unsafe fn read_copy(
        &self,
        (copy, base): (&HostBytes, u64),
        addr: u64,
        bytes: &mut [u8],
    ) -> Result<()> {
        // SAFETY: the caller's promises are passed on.
        self.record(copy, (Access::Read, bytes.len()), || unsafe { copy.read(base, addr, bytes) })
    }

    /// # Safety
    ///
    /// As [`HostBytes::write`].
    pub(super) unsafe fn write_copy(
        &self,
        copy: &HostBytes,
        start: u64,
        bytes: &[u8],
    ) -> Result<()> {
        // SAFETY: the caller's promises are passed on.
        self.record(copy, (Access::Write, bytes.len()), || unsafe { copy.write(start, bytes) })
    }

    /// Copies some `addresses` of a file's copy, which starts at `base`, to an idle place that no call can use meanwhile.
    pub fn copy_from_file(
        &mut self,
        (copy, base): (&HostBytes, u64),
        target: Mapping,
        addresses: &Range<u64>,
    ) -> Result<()> {
        assert!(copy.medium() != Medium::Memory);
        let to = Use::of_written_part(target, addresses);
        self.read_ahead();
        // SAFETY: a copy in a file is reached with checked calls.
        self.by_slices((to, Operation::Restore), |mover, addr, bytes| unsafe {
            mover.read_copy((copy, base), addr, bytes)
        })
    }

    /// Gives a held allocation a complete copy in the folder, and returns whether it lacked one.
    pub(super) fn copy_to_folder(
        &mut self,
        held: &Held<'_>,
        operation: Operation<'_>,
    ) -> Step<bool> {
        let Mapping { base, len_bytes, record, .. } = held.mapping;
        let from = Use::of_move(held.mapping, Access::Read);
        // An arrival that fails takes the allocation's place from it (M4).
        self.await_transfers([base], Direction::ToHost)?;
        if !held.lacks_copy(&self.heap.lock()) {
            return Ok(false);
        }
        self.wait_until_idle([from])?;
        let copy = self.take_extent(len_bytes)?;
        // SAFETY: a copy in a file is reached with checked calls.
        self.by_slices((from, operation), |mover, addr, bytes| unsafe {
            mover.write_copy(&copy, addr - base, bytes)
        })?;
        let mut state = self.heap.lock();
        let location = state.records[record].location().with_copy(HostCopy::Complete);
        state.set_location(record, location, Some(Arc::new(copy)));
        Ok(true)
    }

    /// Moves the idle bytes of `used` through the ring. `serve` fills each slice that the device is to get, or empties each that
    /// it has given. When this returns, the device no longer uses the ring.
    fn by_slices(
        &mut self,
        (used, operation): (Use, Operation<'_>),
        mut serve: impl FnMut(&Self, u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let (scheduler, addresses) = (self.scheduler, used.addresses());
        let is_inbound = used.access.writes();
        let timeline = match self.growth.copy_queues.for_files.take() {
            Some(timeline) => timeline,
            None => Self::open_copy_queue(scheduler)?,
        };
        let moved = self.with_ring(len_of(&addresses), |ring| {
            let slice_bytes = ring.len_bytes / SLICES;
            let slice = |addr: u64| {
                let first = (addr - addresses.start) % ring.len_bytes;
                let len_bytes = slice_bytes.min(addresses.end - addr);
                let first = ring.memory.as_mut_ptr().wrapping_add(first as usize);
                std::ptr::slice_from_raw_parts_mut(first, len_bytes as usize)
            };
            let mut starts = addresses.clone().step_by(slice_bytes as usize);
            let mut queued = VecDeque::<(u64, Completion)>::new();
            let complete = |Completion { receipt, fence }: &Completion| {
                scheduler.complete_alone(receipt, &**fence).map_err(|it| cannot_move(self.heap, it))
            };
            let mut run = || loop {
                if queued.len() < SLICES as usize
                    && let Some(addr) = starts.next()
                {
                    let bytes = slice(addr);
                    if is_inbound {
                        // SAFETY: the ring is initialised, and the transfer that last used this slice has ended.
                        serve(self, addr, unsafe { &mut *bytes })?;
                    }
                    let mut session = scheduler.session();
                    session.add_use(used.part(addr - addresses.start, bytes.len() as u64));
                    let fence = session.submit(&timeline, operation, |queue, at| {
                        // SAFETY: the place stays (M2), and nothing touches the slice until this transfer has ended.
                        without_waiting(|| unsafe {
                            if is_inbound {
                                queue.write(at[0], bytes.cast(), bytes.len())
                            } else {
                                queue.read(bytes.cast(), at[0], bytes.len())
                            }
                        })
                    });
                    let fence = fence.map_err(|error| cannot_move(self.heap, error))?;
                    queued.push_back((
                        addr,
                        Completion { receipt: session.receipt(&timeline), fence },
                    ));
                    continue;
                }
                let Some((addr, completion)) = queued.pop_front() else { return Ok(()) };
                complete(&completion)?;
                if !is_inbound {
                    // SAFETY: as above.
                    serve(self, addr, unsafe { &mut *slice(addr) })?;
                }
            };
            let moved = run();
            queued.iter().for_each(|(_, completion)| _ = complete(completion));
            moved
        });
        self.growth.copy_queues.for_files = Some(timeline);
        moved
    }

    /// Lends `run` a ring for a move of `len_bytes`. Its size is a multiple of [`SLICES`].
    fn with_ring(&self, len_bytes: u64, run: impl FnOnce(&Slab) -> Result<()>) -> Result<()> {
        let mut state = self.heap.lock();
        let (kept, ring_bytes) = (state.residency.ring.take(), state.residency.ring_bytes);
        drop(state);
        if ring_bytes == 0 {
            let len_bytes = BRIEF_RING_BYTES.min(SLICES * len_bytes);
            let memory = Box::new(HostBlock::new(len_bytes, 1)?);
            return run(&Slab { memory, len_bytes, is_locked: false });
        }
        let ring = kept.map_or_else(|| self.create_slab(ring_bytes), Ok)?;
        let outcome = run(&ring);
        self.heap.lock().residency.ring = Some(ring);
        outcome
    }

    /// Reads a held allocation from its file into the host pool, so that a discrete device can fetch it without the mover waiting.
    /// `None` if the device is not such, or there is no room.
    pub(super) fn stage_from_file(
        &self,
        held: &Held<'_>,
        copy: &HostBytes,
    ) -> Step<Option<Stored>> {
        let Mapping { base, len_bytes, .. } = held.mapping;
        let session = self.scheduler.session();
        let inbound = session.transfers().filter(|it| it.0.direction == Direction::ToDevice);
        let ahead_bytes = len_bytes + inbound.map(|it| it.0.mapping.len_bytes).sum::<u64>();
        drop(session);
        let is_discrete = self.heap.lock().residency.is_discrete;
        if !(is_discrete && self.heap.limits.spills) || ahead_bytes > AHEAD_BYTES {
            return Ok(None);
        }
        let stored = match self.folder() {
            Some(_) => self.find_host_memory(len_bytes, u64::MAX)?,
            None if self.has_spare_host_room(len_bytes) => self.take_within_budget(len_bytes)?,
            None => None,
        };
        if let Some(stored) = &stored {
            self.read_ahead();
            // SAFETY: the new memory is this long and initialised, and nothing else knows it.
            unsafe {
                let bytes = std::slice::from_raw_parts_mut(stored.as_mut_ptr(), len_bytes as usize);
                self.read_copy((copy, base), base, bytes)?;
            }
        }
        Ok(stored)
    }

    fn has_spare_host_room(&self, len_bytes: u64) -> bool {
        let residency = &self.heap.lock().residency;
        residency.host_bytes + len_bytes <= residency.host_budget_bytes
    }

    /// Has the system read the files' bytes that are needed next into its cache, which takes none of the budgets.
    fn read_ahead(&self) {
        let mut state = self.heap.lock();
        let (mut bases, mut new) = (Vec::new(), Vec::new());
        let mut left_bytes = AHEAD_BYTES.min(self.heap.limits.budget_bytes() / 2);
        let next = state.residency.forecast.as_mut().map(|it| it.next_fetched());
        for base in next.unwrap_or_default() {
            if let Some(mapping) = state.ranges.storage_of(&self.heap.table, base)
                && let Some(copy) = state.residency.copy_of(mapping.record)
                && copy.medium() != Medium::Memory
            {
                let len_bytes = mapping.len_bytes.min(left_bytes);
                if len_bytes < mapping.len_bytes && !bases.is_empty() {
                    break;
                }
                left_bytes -= len_bytes;
                bases.push(base);
                if state.residency.read_ahead.binary_search(&base).is_err() {
                    new.push((copy, base, len_bytes));
                }
            }
        }
        bases.sort_unstable();
        state.residency.read_ahead = bases;
        drop(state);
        new.into_iter().for_each(|(copy, base, len_bytes)| copy.read_ahead(base, len_bytes));
    }
}
