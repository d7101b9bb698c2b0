//! Shares the host's memory out on a device that has a folder. The copies that are needed last make way, by going to the folder.

use super::mover::{Mover, Obstacle, Step};
use crate::error::{ErrorKind, Result};
use crate::files::Folder;
use crate::forecast::Stage;
use crate::heap::{Heap, HostBytes, Medium, Occupant, State, Stored};
use crate::space::RecordId;
use crate::sync::Arc;

/// Bytes on their way between a discrete device and the folder may displace copies that are needed sooner, if they have at most
/// this part of the host pool.
const PASSING_PART: u64 = 8;

/// Listing the occupants visits every copy, so a list serves one move for each such number of copies.
const COPIES_PER_MOVE: usize = 256;

impl State {
    /// Lists a held record as leaving, so that its new copy is not taken for an unneeded one. Returns its wait.
    pub(super) fn note_leaving(&mut self, id: RecordId) -> u64 {
        let record = &self.records[id];
        if !record.is_live() || record.location().is_spilled() {
            return 0;
        }
        if let Some(forecast) = &mut self.residency.forecast
            && !forecast.is_leaving(record.usage)
        {
            forecast.sort();
            forecast.set_stage(record.usage, Stage::Leaving);
        }
        self.wait_of(id)
    }

    /// How long a live record is expected to stay unused.
    fn wait_of(&self, id: RecordId) -> u64 {
        self.residency.forecast.as_ref().map_or(0, |it| it.wait_of(self.records[id].usage))
    }

    /// Whether a live record's copy is of resident bytes that are not about to leave.
    fn has_unneeded_copy(&self, id: RecordId) -> bool {
        let (record, forecast) = (&self.records[id], self.residency.forecast.as_ref());
        !record.is_held
            && !record.location().needs_copy()
            && !forecast.is_some_and(|it| it.is_leaving(record.usage))
    }

    fn stored_copy(&self, id: RecordId) -> Option<Arc<HostBytes>> {
        let copy = self.residency.copy_of(id).filter(|it| it.stored().is_some())?;
        let record = &self.records[id];
        (record.is_live() && record.location().has_complete_copy()).then_some(copy)
    }

    /// Takes out the next occupants that `make_way`, if they have `len_bytes` between them.
    fn take_occupants(
        &mut self,
        len_bytes: u64,
        make_way: impl Fn(&Occupant) -> bool,
    ) -> Vec<Occupant> {
        let count = |occupants: &[Occupant]| {
            let mut found_bytes = 0;
            occupants.iter().rev().take_while(|it| make_way(it)).position(|it| {
                found_bytes += it.len_bytes;
                found_bytes >= len_bytes
            })
        };
        self.residency.occupants_age += 1;
        let is_old = self.residency.occupants_age > self.residency.copies.len() / COPIES_PER_MOVE;
        if is_old {
            let stored =
                self.residency.records_with_copies().filter(|&id| self.stored_copy(id).is_some());
            let mut occupants = Vec::from_iter(stored.map(|record| Occupant {
                is_unneeded: self.has_unneeded_copy(record),
                wait: self.wait_of(record),
                len_bytes: self.records[record].len_bytes,
                record,
            }));
            occupants.sort_unstable();
            (self.residency.occupants, self.residency.occupants_age) = (occupants, 0);
        }
        let occupants = &mut self.residency.occupants;
        occupants.split_off(occupants.len() - count(occupants).map_or(0, |last| last + 1))
    }
}

impl Mover<'_> {
    pub(super) fn folder(&self) -> Option<Arc<Folder>> {
        self.heap.lock().residency.folder.clone()
    }

    /// Host memory for bytes that are needed again after `wait`. `None` if they should rather go to the folder.
    ///
    /// A discrete device's bytes pass through the host pool even then, since only such a transfer can be queued behind a kernel.
    pub(super) fn find_host_memory(&self, len_bytes: u64, wait: u64) -> Step<Option<Stored>> {
        let (most_bytes, is_discrete) =
            (self.most_host_bytes(), self.heap.lock().residency.is_discrete);
        let may_pass = is_discrete && len_bytes <= most_bytes / PASSING_PART;
        let makes_way = |it: &Occupant| it.is_unneeded || may_pass || it.wait > wait;
        if len_bytes > most_bytes {
            return Ok(None);
        }
        loop {
            if let Some(stored) = self.take_within_budget(len_bytes)? {
                return Ok(Some(stored));
            }
            // If the unused bytes would do, they lie in several gaps.
            let unused_bytes = most_bytes.saturating_sub(self.heap.host_pool.usage().used_bytes);
            let lacking_bytes = len_bytes.saturating_sub(unused_bytes);
            let leaving = self.heap.lock().take_occupants(lacking_bytes, makes_way);
            if !leaving.is_empty() {
                match leaving.iter().rev().try_for_each(|it| self.demote(it.record)) {
                    // These bytes may need less of a full disk, or none.
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => break,
                    demoted => demoted?,
                }
                continue;
            }
            let completion = self.scheduler.session().transfers().next().map(|it| it.1.clone());
            let Some(completion) = completion.filter(|_| is_discrete) else { break };
            self.wait_for([Obstacle::AnyOutcome(completion)])?;
        }
        Ok(None)
    }

    /// Frees the host memory of a record's copy. The record may have been freed, cut or written since it was listed, and
    /// may be so while its bytes are written.
    fn demote(&self, id: RecordId) -> Result<()> {
        let mut state = self.heap.lock();
        let Some(old) = state.stored_copy(id) else { return Ok(()) };
        if state.has_unneeded_copy(id) {
            state.drop_copy(id);
            return Ok(());
        }
        let len_bytes = state.records[id].len_bytes;
        drop(state);
        let (new, stored) = (self.take_extent(len_bytes)?, old.stored().expect("it was checked"));
        // SAFETY: `old` keeps its slab, and bytes that it loses meanwhile are written again only by a mover. Nothing else
        // knows the new copy, which is as long.
        unsafe {
            let bytes = std::slice::from_raw_parts(stored.as_mut_ptr(), len_bytes as usize);
            self.write_copy(&new, 0, bytes)?;
        }
        self.heap.lock().replace_copy(id, &old, Arc::new(new));
        Ok(())
    }

    pub(super) fn take_extent(&self, len_bytes: u64) -> Result<HostBytes> {
        let folder = self.folder().expect("the caller checked");
        self.heap.with_folder_space(|| folder.take(len_bytes)).map(HostBytes::InFolder)
    }
}

impl Heap {
    /// Runs a call that needs space in the folder. If the disk is full, the copies of resident memory make way.
    pub fn with_folder_space<T>(&self, call: impl Fn() -> Result<T>) -> Result<T> {
        call().or_else(|error| {
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            let mut state = self.lock();
            let is_unneeded =
                |&id: &_| state.medium_of(id) == Some(Medium::Folder) && !state.records[id].is_held;
            for id in Vec::from_iter(state.residency.records_with_copies().filter(is_unneeded)) {
                state.drop_copy(id);
            }
            drop(state);
            call()
        })
    }
}
