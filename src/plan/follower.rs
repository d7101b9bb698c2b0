//! Follows a program through its round, and says which moves of the plan are due.
//!
//! A call that the round does not have is a *stray*, and is paged like any call of a program with no loop. The program may also
//! leave out a few calls. Too many strays end the following.

use std::collections::VecDeque;

use super::log::{Event, Found, Identity, Log};
use super::round::{Effect, Round, Use};
use super::search::{Action, Move, Plan, Spot};

/// How many calls in a row may be left out.
const MOST_SKIPPED: usize = 16;

/// A stray adds this much doubt, and a call of the round takes away 1. The loop is given up above the most.
const STRAY_DOUBT: usize = 8;
const MOST_DOUBT: usize = 32 * STRAY_DOUBT;

pub(super) struct Follower {
    pub round: Round,
    /// The first use of each call, and then the end.
    starts: Vec<usize>,
    /// The present identity and base of each tensor.
    tensors: Vec<(Identity, u64)>,
    /// The call that is expected next.
    cursor: usize,
    doubt: usize,
    /// The plan, once the device has its blocks.
    pub plan: Option<Plan>,
    due: VecDeque<Move>,
    /// The places of the latest call's operands, by their bases, until each has been tried.
    pub wanted: Vec<(u64, Spot)>,
}

impl Follower {
    pub fn new(Found { round, tensors, .. }: Found) -> Self {
        let first_of = |call| round.uses.partition_point(|used| used.call < call);
        let starts = (0..=round.nanos.len()).map(first_of).collect();
        let (plan, due, wanted) = Default::default();
        Self { round, starts, tensors, cursor: 0, doubt: 0, plan, due, wanted }
    }

    pub fn uses_of(&self, call: usize) -> &[Use] {
        &self.round.uses[self.starts[call]..self.starts[call + 1]]
    }

    pub fn is_lost(&self) -> bool {
        self.doubt > MOST_DOUBT
    }

    pub fn note_stray(&mut self) {
        self.doubt += STRAY_DOUBT;
    }

    /// Returns which call of the round has these events.
    pub fn follow<'a>(&mut self, events: impl Iterator<Item = &'a Event> + Clone) -> Option<usize> {
        let calls = self.round.nanos.len();
        let is_call = |skipped: &usize| {
            let uses = self.uses_of((self.cursor + skipped) % calls);
            let is_use = |(event, used): (&Event, &Use)| {
                let is_tensor = match used.effect {
                    // A size alone is too weak a sign to skip calls on.
                    Effect::Allocate => {
                        *skipped == 0 && event.touch.len_bytes == self.round.sizes[used.tensor]
                    }
                    _ => event.tensor == self.tensors[used.tensor].0,
                };
                is_tensor && event.touch.effect == used.effect
            };
            events.clone().count() == uses.len() && events.clone().zip(uses).all(is_use)
        };
        let Some(skipped) = (0..calls.min(MOST_SKIPPED + 1)).find(is_call) else {
            self.note_stray();
            return None;
        };
        let call = (self.cursor + skipped) % calls;
        self.doubt = self.doubt.saturating_sub(1);
        self.wanted.clear();
        for (index, event) in (self.starts[call]..).zip(events) {
            self.tensors[self.round.uses[index].tensor] = (event.tensor, event.touch.base);
            let spot = self.plan.as_ref().and_then(|plan| plan.spots[index]);
            self.wanted.extend(spot.map(|spot| (event.touch.base, spot)));
        }
        for _ in 0..=skipped {
            self.cursor = (self.cursor + 1) % calls;
            if let Some(Plan { moves, .. }) = &self.plan {
                let moves = &moves[moves.partition_point(|it| it.call < self.cursor)..];
                self.due.extend(moves.iter().take_while(|it| it.call == self.cursor));
            }
        }
        // Moves that a whole round has left undone are of no use any more.
        let most = self.plan.as_ref().map_or(0, |plan| plan.moves.len());
        self.due.drain(..self.due.len().saturating_sub(most));
        Some(call)
    }

    /// The place of the next allocation, if it has this size.
    pub fn spot_for(&self, len_bytes: u64) -> Option<Spot> {
        let index = self.starts[self.cursor];
        let Use { tensor, effect, .. } = self.round.uses[index];
        let is_expected = effect == Effect::Allocate && self.round.sizes[tensor] == len_bytes;
        self.plan.as_ref().filter(|_| is_expected)?.spots[index]
    }

    /// The first move that is due, with its tensor's base. It stays due until [`Self::finish_move`].
    pub fn next_move(&mut self, log: &Log) -> Option<(u64, Action)> {
        loop {
            let Move { tensor, action, .. } = *self.due.front()?;
            let (identity, base) = self.tensors[tensor];
            if log.is_live(identity, base) {
                return Some((base, action));
            }
            self.finish_move();
        }
    }

    pub fn finish_move(&mut self) {
        self.due.pop_front();
    }

    pub fn has_due_moves(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn set_plan(&mut self, plan: Option<Plan>) {
        self.plan = plan;
        self.due.clear();
        self.wanted.clear();
    }
}
