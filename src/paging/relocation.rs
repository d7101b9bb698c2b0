//! Copies held bytes to new places on the device, for compaction, merging and recovery. Each needs the old places next,
//! or must know that the bytes have arrived, and so waits for the copies (M3).

use std::borrow::Borrow;
use std::ops::Range;

use super::holding::Held;
use super::mover::{Mover, Step, WaitPolicy, cannot_move};
use super::operands::Operands;
use super::victims::Wanted;
use crate::error::Result;
use crate::heap::{Direction, HostBytes, HostCopy, Location, Medium, State, len_of};
use crate::kernel::Access;
use crate::pool::ChunkId;
use crate::schedule::{Operation, Use};
use crate::space::Mapping;
use crate::sync::{Arc, without_waiting};

/// Why bytes cross the link to the host, which decides how `Stats` counts them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// They are spilled or restored.
    Paging,
    /// They only wait there on the way to another place on the device.
    Staging,
}

/// Some bytes of an allocation or a segment that are to be copied.
pub(crate) struct Source {
    pub addresses: Range<u64>,
    pub storage: Mapping,
    /// All the bytes of `storage`, if they are only on the host.
    pub on_host: Option<Arc<HostBytes>>,
}

/// A place to fill up to the end of its last source. The sources are in order, and the bytes between them become zero.
pub(crate) struct Relocation {
    pub target: Mapping,
    pub sources: Vec<Source>,
}

/// A command within the device. It writes its first use, which is not empty.
enum Command<'a> {
    Copy([Use; 2]),
    /// From a host copy that starts at this address.
    Write(Use, &'a HostBytes, u64),
    Zero(Use),
}

impl Source {
    pub fn new(state: &State, storage: Mapping, addresses: Range<u64>) -> Self {
        let is_on_host = state.records[storage.record].location().needs_copy();
        let on_host = if is_on_host { state.residency.copy_of(storage.record) } else { None };
        Self { addresses, storage, on_host }
    }
}

impl Relocation {
    /// The commands for all but the sources that lie in files.
    fn commands(&self) -> Vec<Command<'_>> {
        let (mut commands, mut at) = (Vec::new(), self.target.base);
        for Source { addresses, storage, on_host } in &self.sources {
            if at < addresses.start {
                commands
                    .push(Command::Zero(Use::of_written_part(self.target, &(at..addresses.start))));
            }
            let to = Use::of_written_part(self.target, addresses);
            let start = addresses.start - storage.base;
            commands.extend(match on_host {
                Some(bytes) if bytes.medium() != Medium::Memory => None,
                Some(bytes) => Some(Command::Write(to, bytes, storage.base)),
                None => Some(Command::Copy([
                    to,
                    Use::of_move(*storage, Access::Read).part(start, len_of(addresses)),
                ])),
            });
            at = addresses.end;
        }
        commands
    }
}

impl Command<'_> {
    fn uses(&self) -> &[Use] {
        match self {
            Self::Copy(uses) => uses,
            Self::Write(to, ..) | Self::Zero(to) => std::slice::from_ref(to),
        }
    }
}

impl<'a> Mover<'a> {
    /// Copies from held memory into taken chunks. When this returns, the copies have all ended.
    pub fn relocate(&mut self, relocations: &[Relocation], purpose: Purpose) -> Step<()> {
        let commands = Vec::from_iter(relocations.iter().flat_map(Relocation::commands));
        let from_files =
            Vec::from_iter(relocations.iter().flat_map(|Relocation { target, sources }| {
                sources.iter().filter_map(|source| {
                    let copy =
                        source.on_host.as_deref().filter(|it| it.medium() != Medium::Memory)?;
                    Some((*target, source, copy))
                })
            }));
        // Waiting for all at once keeps a new start from reading a file twice.
        let filled = from_files.iter().map(|it| Use::of_written_part(it.0, &it.1.addresses));
        self.wait_until_idle(commands.iter().flat_map(Command::uses).copied().chain(filled))?;
        for (target, Source { storage, addresses, .. }, copy) in from_files {
            self.copy_from_file((copy, storage.base), target, addresses)?;
        }
        if !commands.is_empty() {
            self.run_commands(&commands, purpose)?;
        }
        let mut state = self.heap.lock();
        for Source { addresses, on_host, .. } in relocations.iter().flat_map(|it| &it.sources) {
            match on_host.as_deref() {
                Some(HostBytes::Repeated(_)) => {}
                Some(copy) if purpose == Purpose::Paging || copy.medium() == Medium::MappedFile => {
                    state.note_paged(&self.heap.table, Direction::ToDevice, addresses)
                }
                _ => state.residency.traffic.moved_bytes += len_of(addresses),
            }
        }
        Ok(())
    }

    fn run_commands(&mut self, commands: &[Command<'_>], purpose: Purpose) -> Result<()> {
        let (allocator, scheduler) = (self.growth.allocator, self.scheduler);
        let timeline = match &mut self.growth.copy_queues.within_device {
            Some(timeline) => timeline,
            none => none.insert(Self::open_copy_queue(scheduler)?),
        };
        let queued = commands.iter().try_for_each(|command| {
            let len_bytes = command.uses()[0].reach.stated_bytes();
            let mut session = scheduler.session();
            command.uses().iter().for_each(|&used| session.add_use(used));
            let operation = match command {
                Command::Write(_, HostBytes::Repeated(_), _) => Operation::Refill,
                Command::Write(..) if purpose == Purpose::Paging => Operation::Recover,
                _ => Operation::Relocate,
            };
            // SAFETY: the sources are held and the targets are taken, so both stay (M2), and they are apart. A host copy is
            // complete, and its relocation keeps it until after the wait below.
            session.submit(timeline, operation, |queue, at| unsafe {
                match *command {
                    Command::Copy(_) => queue.copy(at[0], at[1], len_bytes),
                    Command::Write(to, bytes, base) => {
                        without_waiting(|| bytes.write_to((queue, at[0]), base, to.addresses()))
                            .map(drop)
                    }
                    Command::Zero(_) => queue.fill(at[0], &[0], len_bytes),
                }
            })
        });
        let finished = allocator.waiting(|| scheduler.sync(timeline));
        finished.and(queued).map_err(|error| cannot_move(self.heap, error))
    }

    /// Moves each allocation into the chunk that has been taken for it. After a failure all are where they were, and the
    /// chunks are free.
    pub(super) fn relocate_whole<'h>(
        &mut self,
        moves: &[(impl Borrow<Held<'h>>, ChunkId)],
        purpose: Purpose,
    ) -> Step<()> {
        let moves = Vec::from_iter(moves.iter().map(|(held, chunk)| (held.borrow(), *chunk)));
        let state = self.heap.lock();
        let relocations = Vec::from_iter(moves.iter().filter(|(held, _)| held.is_written).map(
            |(held, chunk)| Relocation {
                target: state.mapping_in(&held.mapping, *chunk),
                sources: vec![Source::new(&state, held.mapping, held.mapping.addresses())],
            },
        ));
        drop(state);
        let relocated = self.relocate(&relocations, purpose);
        let session = self.scheduler.session();
        for (held, chunk) in moves {
            if relocated.is_err() {
                self.heap.lock().pool.release(chunk);
                continue;
            }
            held.place(&session, &mut self.heap.lock(), chunk, |location| match location {
                Location::Host => Location::device(chunk).with_copy(HostCopy::Complete),
                _ => location.in_chunk(chunk),
            });
        }
        relocated
    }

    /// Moves allocations to the host, to wait there for new places. They must not be left there, so from here on the mover
    /// waits in place.
    pub fn stage(&mut self, staged: &[Held<'_>], purpose: Purpose) -> Step<()> {
        self.wait_until_idle(staged.iter().map(|held| Use::of_move(held.mapping, Access::Write)))?;
        self.policy = WaitPolicy::Block;
        if !self.heap.limits.spills {
            // Such a device reads a mapped file's bytes only once, so that they outlast a change of the file.
            let mut state = self.heap.lock();
            for id in staged.iter().map(|held| held.mapping.record) {
                if state.medium_of(id) == Some(Medium::MappedFile) {
                    state.drop_copy(id);
                }
            }
        }
        self.move_to_host(staged, purpose)
    }

    /// Brings back those of the allocations at `bases` that a failed move has left on the host.
    pub fn recover(&mut self, bases: &[u64]) -> Step<()> {
        for &base in bases {
            let Some(held) = self.hold_absent(base) else { continue };
            // A compaction that makes way for it may take its room on the host meanwhile.
            self.exchange(held.mapping.len_bytes);
            let chunk = self.make_space_to_restore(&held, Wanted::now(&Operands::default()))?;
            self.relocate_whole(&[(held, chunk)], Purpose::Paging)?;
        }
        Ok(())
    }

    /// The bases of the spilled allocations, but for those of mapped files.
    pub(super) fn spilled_bases(&self) -> Vec<u64> {
        let mut bases = Vec::new();
        let state = self.heap.lock();
        state.for_each_mapping(&self.heap.table, |mapping, record| {
            let is_left = record.location().is_spilled() && !state.is_only_mapped(mapping.record);
            bases.extend(is_left.then_some(mapping.base));
        });
        bases
    }
}
