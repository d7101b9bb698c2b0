//! Gathers one offer from each member. The last to arrive acts on them all, and the others wait for its outcome.
//!
//! A member has one offer out at a time, so no new round can fill up before everyone has taken the last outcome.

use crate::error::Result;
use crate::sync::{Condvar, LockRank, Mutex};

pub(super) struct Rendezvous<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    offers: Vec<Option<T>>,
    /// For each member, until it has taken it.
    outcomes: Vec<Option<Result<()>>>,
    /// The first member that has left. No round can fill up after that.
    absent: Option<usize>,
}

impl<T> Rendezvous<T> {
    pub fn new(size: usize) -> Self {
        let state = State {
            offers: (0..size).map(|_| None).collect(),
            outcomes: vec![None; size],
            absent: None,
        };
        Self { state: Mutex::new(LockRank::Leaf, state), changed: Condvar::new() }
    }

    /// Returns the outcome of `act`, or else the member that has left.
    pub fn attend(
        &self,
        rank: usize,
        offer: T,
        act: impl FnOnce(Vec<T>) -> Result<()>,
    ) -> Result<Result<()>, usize> {
        let mut state = self.state.lock();
        state.offers[rank] = Some(offer);
        if state.offers.iter().all(Option::is_some) {
            let offers = state.offers.iter_mut().filter_map(Option::take).collect();
            drop(state);
            let outcome = act(offers);
            state = self.state.lock();
            state.outcomes.fill(Some(outcome));
            self.changed.notify_all();
        }
        loop {
            // The outcome comes first, since a quicker member may have taken its own and left.
            if let Some(outcome) = state.outcomes[rank].take() {
                return Ok(outcome);
            }
            if let Some(absent) = state.absent {
                state.offers[rank] = None;
                return Err(absent);
            }
            state = self.changed.wait(state);
        }
    }

    pub fn leave(&self, rank: usize) {
        self.state.lock().absent.get_or_insert(rank);
        self.changed.notify_all();
    }
}
