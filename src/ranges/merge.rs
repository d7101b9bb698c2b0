//! Gives a call's windows the segments that they need, where that means moving bytes.

use std::ops::Range;

use super::merge_plan::{Merge, Source};
use super::windows::Window;
use crate::alloc::DEVICE_ARENA;
use crate::error::{ErrorKind, Result};
use crate::heap::{len_of, overlap};
use crate::kernel::Access;
use crate::paging::{Command, Direction, Held, Mover, Need, Operands, Patience, Wanted, only_read};
use crate::pool::ChunkId;
use crate::schedule::Use;
use crate::space::{BufferId, Mapping};

/// `None` if there was no memory.
fn unless_short<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
        result => result.map(Some),
    }
}

impl<'a> Mover<'a> {
    /// Makes each window lie in one segment. They are all of pseudo-pointers.
    pub fn merge_all(&mut self, windows: &mut [Window]) -> Result<()> {
        // A part of a transfer can be carried out on the host instead, so it never strains the host's budget.
        self.may_exchange = !windows.iter().any(|window| window.is_part);
        while !windows.is_empty() && !self.between_calls(|heap| heap.locate(windows, false)) {
            for window in windows.iter().filter(|window| window.lack.is_some()) {
                self.merge(&window.range, &window.run)?;
            }
        }
        Ok(())
    }

    /// Cuts from the segments of a call's windows all that it does not name. Returns whether there was any.
    pub fn cut_to_size(&mut self, windows: &mut [Window]) -> Result<bool> {
        let oversized = |windows: &[Window]| {
            let storage = windows
                .iter()
                .filter_map(|it| it.storage.filter(|storage| storage.addresses() != it.run));
            Vec::from_iter(storage.map(|storage| storage.base))
        };
        self.merge_all(windows)?;
        self.await_transfers(oversized(windows), Direction::ToDevice)?;
        if self.between_calls(|heap| heap.cut_to_size(windows)) {
            return Ok(true);
        }
        // What cannot be cut on the device can be on the host.
        let hold = |base| self.between_calls(|heap| heap.hold_resident(base));
        let leaving = Vec::from_iter(oversized(windows).into_iter().filter_map(hold));
        self.move_to_host(&leaving, true)?;
        drop(leaving);
        Ok(self.between_calls(|heap| heap.cut_to_size(windows)))
    }

    /// After a failure every byte is where it was, or on the host.
    fn merge(&mut self, range: &Mapping, run: &Range<u64>) -> Result<()> {
        self.await_transfers(self.heap.segments_in(run), Direction::ToDevice)?;
        let Some(mut merge) = self.between_calls(|heap| heap.begin_merge(range, run))? else {
            return Ok(());
        };
        let (patience, mut staged) = (self.patience, Vec::new());
        let merged = self.carry_out(&mut merge, range, &mut staged);
        let left = Vec::from_iter(staged.iter().map(|held| held.mapping.addresses()));
        drop((merge, staged));
        // A device that does not spill keeps nothing on the host. What cannot come back now does so at its next use.
        for addresses in left.iter().filter(|_| !self.heap.limits().spills) {
            for base in self.heap.segments_in(addresses) {
                let _ = self.restore_all(&only_read(base), true);
            }
        }
        (self.patience, self.exchanged_bytes) = (patience, 0);
        merged
    }

    fn carry_out(
        &mut self,
        merge: &mut Merge<'a>,
        range: &Mapping,
        staged: &mut Vec<Held<'a>>,
    ) -> Result<()> {
        let (chunk, target) = match merge.target_in_place() {
            Some(target) => (None, target),
            None => {
                // Waiting first saves making space again after each new start.
                let resident =
                    merge.parts.iter().filter(|held| held.mapping.buffer != BufferId::SPILLED);
                self.wait_until_idle(|session| {
                    resident
                        .for_each(|held| session.add_use(Use::of_move(held.mapping, Access::Read)))
                })?;
                let chunk = self.make_space_to_merge(merge, range, staged)?;
                (Some(chunk), merge.target_in(chunk))
            }
        };
        let sources = merge.sources(&target);
        if let Err(error) = self.run(&gather(&target, &sources)) {
            chunk.into_iter().for_each(|chunk| self.heap.release_chunk(chunk));
            return Err(error);
        }
        let (spills, filled) =
            (self.heap.limits().spills, sources.last().map(|it| it.addresses.end));
        self.heap.count(|traffic| {
            for Source { addresses, on_host, .. } in &sources {
                match on_host {
                    Some(_) if spills => traffic.restored_bytes += len_of(addresses),
                    _ => traffic.moved_bytes += len_of(addresses),
                }
            }
        });
        drop(sources);
        self.between_calls(|_| merge.commit(chunk, filled))
    }

    /// A chunk beside the parts if there is room for both, and otherwise one in their stead, while they wait on the host.
    fn make_space_to_merge(
        &mut self,
        merge: &mut Merge<'a>,
        range: &Mapping,
        staged: &mut Vec<Held<'a>>,
    ) -> Result<ChunkId> {
        let (heap, Range { start, end }) = (self.heap, merge.addresses.clone());
        let (limits, description) =
            (heap.limits(), heap.describe(range, &(start..end)) + ", must lie in one buffer");
        // What comes back leaves room on the host for what makes way.
        let mut operands = Operands::default();
        operands.host_bytes = self.exchange(merge.absent_bytes());
        let operands = &operands;
        let need = |Range { start, end }| Need {
            padded_bytes: limits.padded(end - start + limits.padding(start), 1),
            arena: DEVICE_ARENA,
            victims: Wanted { operands, wait: 0, are_further: false },
            description: &description,
        };
        let roomy = need(start..merge.capacity_end);
        let has_spare = merge.capacity_end > end;
        let beside = match has_spare && !limits.spills {
            // A compaction would take the spare capacity of other ranges, which would each have to move again.
            true => self.fit(roomy.padded_bytes, DEVICE_ARENA)?,
            false => unless_short(self.make_space(&roomy))?,
        };
        if let Some(chunk) = beside {
            return Ok(chunk);
        }

        *staged = merge.take_movable();
        self.wait_until_idle(|session| {
            staged
                .iter()
                .for_each(|held| session.add_use(Use::of_move(held.mapping, Access::Write)))
        })?;
        self.patience = Patience::Stays;
        if limits.spills {
            // The bytes that the new segment takes leave the host again.
            let within =
                |held: &Held<'_>| len_of(&overlap(&held.mapping.addresses(), &(start..end)));
            self.exchange(operands.host_bytes + staged.iter().map(within).sum::<u64>());
        }
        let is_staged = unless_short(self.move_to_host(staged, limits.spills))?.is_some();

        // Without spilling, what is left of the parts must come back too, so space is kept for that first.
        let (mut kept, whole) = (Vec::new(), staged.iter().map(|held| held.mapping.addresses()));
        let left = whole.flat_map(|whole| [whole.start..start, end..whole.end]);
        let mut left = left.filter(|left| is_staged && !limits.spills && !left.is_empty());
        let chunk = left
            .try_for_each(|left| self.make_space(&need(left)).map(|chunk| kept.push(chunk)))
            .and_then(|()| {
                let roomy = if is_staged && has_spare {
                    unless_short(self.make_space(&roomy))?
                } else {
                    None
                };
                roomy.map_or_else(|| self.make_space(&need(start..end)), Ok)
            });
        kept.into_iter().for_each(|chunk| heap.release_chunk(chunk));
        chunk
    }
}

/// The commands that fill `target` up to the end of its last source.
fn gather(target: &Mapping, sources: &[Source]) -> Vec<Command> {
    let (mut commands, mut at) = (Vec::new(), target.base);
    let part = |mapping: &Mapping, addresses: &Range<u64>, access| {
        Use::of_move(*mapping, access).part(addresses.start - mapping.base, len_of(addresses))
    };
    for Source { addresses, segment, on_host } in sources {
        if at < addresses.start {
            commands.push(Command::Zero(part(target, &(at..addresses.start), Access::Write)));
        }
        let to = part(target, addresses, Access::Write);
        commands.push(match on_host {
            Some(bytes) => Command::Write(to, bytes.clone(), addresses.start - segment.base),
            None => Command::Copy([to, part(segment, addresses, Access::Read)]),
        });
        at = addresses.end;
    }
    commands
}
