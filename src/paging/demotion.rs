//! Shares the host's memory out on a device that has a folder. The copies that are needed last make way, by going to the folder.

use super::mover::{Mover, Obstacle, Step};
use crate::error::{ErrorKind, Result};
use crate::files::Folder;
use crate::forecast::Stage;
use crate::heap::{HostBytes, Medium, State, Stored};
use crate::space::RecordId;
use crate::sync::Arc;

/// Bytes on their way between a discrete device and the folder may displace copies that are needed sooner, if they have at most
/// this part of the host pool.
const PASSING_PART: u64 = 8;

/// A copy in the host pool. The greatest is the first to make way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Occupant {
    is_unneeded: bool,
    wait: u64,
    len_bytes: u64,
    record: RecordId,
}

/// The occupants in their order. They are listed when first needed, and then serve a whole batch of victims.
pub(super) type Occupants = Option<Vec<Occupant>>;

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

    fn occupants(&self) -> Vec<Occupant> {
        let stored =
            self.residency.records_with_copies().filter(|&id| self.stored_copy(id).is_some());
        let mut occupants = Vec::from_iter(stored.map(|record| Occupant {
            is_unneeded: self.has_unneeded_copy(record),
            wait: self.wait_of(record),
            len_bytes: self.records[record].len_bytes,
            record,
        }));
        occupants.sort_unstable();
        occupants
    }
}

impl Mover<'_> {
    pub(super) fn folder(&self) -> Option<Arc<Folder>> {
        self.heap.lock().residency.folder.clone()
    }

    /// Host memory for bytes that are needed again after `wait`. `None` if they should rather go to the folder.
    ///
    /// A discrete device's bytes pass through the host pool even then, since only such a transfer can be queued behind a kernel.
    pub(super) fn find_host_memory(
        &self,
        (len_bytes, wait): (u64, u64),
        occupants: &mut Occupants,
    ) -> Step<Option<Stored>> {
        let (most_bytes, is_discrete) =
            (self.most_host_bytes(), self.heap.lock().residency.is_discrete);
        let may_pass = is_discrete && len_bytes <= most_bytes / PASSING_PART;
        let makes_way = |it: &Occupant| it.is_unneeded || may_pass || it.wait > wait;
        while len_bytes <= most_bytes {
            if let Some(stored) = self.take_within_budget(len_bytes)? {
                return Ok(Some(stored));
            }
            let listed = occupants.get_or_insert_with(|| self.heap.lock().occupants());
            let mut found_bytes = most_bytes.saturating_sub(self.heap.host_pool.usage().used_bytes);
            let is_enough = listed.iter().rev().take_while(|it| makes_way(it)).any(|it| {
                found_bytes += it.len_bytes;
                found_bytes >= len_bytes
            });
            if let Some(occupant) = listed.pop_if(|_| is_enough) {
                self.demote(occupant.record)?;
                continue;
            }
            let completion = self.scheduler.session().transfers().next().map(|it| it.1.clone());
            let Some(completion) = completion.filter(|_| is_discrete) else { break };
            self.wait_for([Obstacle::AnyOutcome(completion)])?;
            *occupants = None;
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

    /// Space in the folder. If the disk is full, the copies of resident memory make way.
    pub(super) fn take_extent(&self, len_bytes: u64) -> Result<HostBytes> {
        let folder = self.folder().expect("the caller checked");
        let extent = folder.take(len_bytes).or_else(|error| {
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            self.heap.lock().drop_copies_in_folder();
            folder.take(len_bytes)
        });
        extent.map(HostBytes::InFolder)
    }
}

impl State {
    /// Drops the folder's copies of resident memory that no mover holds.
    pub(super) fn drop_copies_in_folder(&mut self) {
        let is_unneeded =
            |id| self.medium_of(id) == Some(Medium::Folder) && !self.records[id].is_held;
        for id in Vec::from_iter(self.residency.records_with_copies().filter(|&id| is_unneeded(id)))
        {
            self.drop_copy(id);
        }
    }
}
