//! Gives reserved ranges their addresses, and new storage where they have none.

use std::ops::Range;

use rangemap::RangeSet;

use super::windows::{Lack, Window};
use crate::alloc::{Pager, WaitPolicy, out_of_memory};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Grant, Holder, PoolRequest, len_of};
use crate::pool::Arena;
use crate::space::{Mapping, Origin};

impl Pager {
    pub fn reserve(&self, len_bytes: u64, holder: Holder) -> Result<Grant> {
        match self.can_move() {
            true => self.heap.reserve(len_bytes, holder, None),
            false => self.reserve_sparse(len_bytes, holder),
        }
    }

    /// Refuses new storage that would not fit however memory were moved. `need` says what it is for.
    pub(crate) fn check_room(&self, new_bytes: u64, need: impl FnOnce() -> String) -> Result<()> {
        let counts = self.heap.counts();
        let host_bytes = if self.heap.limits().spills { counts.host_budget_bytes } else { 0 };
        match (counts.live_bytes + new_bytes)
            .saturating_sub(counts.budget_bytes.saturating_add(host_bytes))
        {
            0 => Ok(()),
            short_bytes => Err(out_of_memory(&self.heap, &need(), short_bytes, None)),
        }
    }

    /// Refuses located windows that can never be on the device, before anything is changed for them.
    pub(crate) fn check_fit(
        &self,
        windows: &[Window],
        blame: &dyn Fn(usize, Error) -> Error,
    ) -> Result<()> {
        let (mut new, mut new_bytes) = (RangeSet::new(), 0);
        for window in windows.iter().filter(|it| it.lack.is_some_and(|lack| lack != Lack::Turn)) {
            for gap in self.heap.gaps(&window.range, &window.run) {
                new_bytes += new.gaps(&gap).map(|it| len_of(&it)).sum::<u64>();
                new.insert(gap);
            }
            self.check_window(window, new_bytes).map_err(|error| blame(window.position, error))?;
        }
        Ok(())
    }

    /// `new_bytes` is the storage that it and the call's earlier windows lack.
    fn check_window(&self, window: &Window, new_bytes: u64) -> Result<()> {
        let (heap, limits, Window { range, run, .. }) = (&self.heap, self.heap.limits(), window);
        let names_all = window.extent_bytes.is_none() && window.addresses == range.addresses();
        let hint =
            if names_all { " (state an extent or declare a region, to need less)" } else { "" };
        let need = || format!("{}, are needed at once{hint}", heap.describe(range, run));
        let padded_bytes = limits.padded(len_of(run) + limits.padding(run.start), 1);
        if self.can_move() && padded_bytes > limits.max_buffer_bytes {
            let (device, limit) = (heap.device(), limits.max_buffer_bytes);
            let padding = match padded_bytes - len_of(run) {
                0 => String::new(),
                more => format!(" with {more} more for alignment or guards"),
            };
            let message =
                format!("{}{padding}, and the largest buffer of {device} is {limit} bytes", need());
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        if len_of(run) > limits.budget_bytes {
            return Err(out_of_memory(heap, &need(), len_of(run) - limits.budget_bytes, None));
        }
        self.check_room(new_bytes, need)
    }

    /// Makes a blank segment, unless another thread gives those addresses storage first.
    pub(crate) fn commit_segment(
        &self,
        range: &Mapping,
        addresses: &Range<u64>,
        arena: Arena,
    ) -> Result<()> {
        if self.heap.gaps(range, addresses).first() != Some(addresses) {
            return Ok(());
        }
        let limits = self.heap.limits();
        let len_bytes = len_of(addresses) + limits.padding(addresses.start);
        let request = PoolRequest {
            len_bytes,
            alignment: 1,
            padded_bytes: limits.padded(len_bytes, 1),
            arena,
            holder: Holder::Handle,
            label: None,
            origin: Origin::HEAP,
            segment: Some(addresses.start),
        };
        let granted = self.allocate(&request, WaitPolicy::MayWait);
        self.heap.flush_log();
        granted.map(drop).map_err(|error| error.context(self.heap.describe(range, addresses)))
    }

    /// Undoes what was committed in some `runs` for a call that has failed.
    pub fn release_unwritten(&self, runs: &[Range<u64>]) {
        let session = self.scheduler.session();
        runs.iter().for_each(|run| self.heap.release_unwritten(run));
        drop(session);
        self.heap.flush_log();
    }
}
