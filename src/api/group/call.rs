//! The parameters that all members of a collective must agree on.

use std::any::type_name;
use std::fmt;
use std::ops::Range;

use super::reduce::{Combiner, Reduce, Reducible};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pattern {
    AllReduce(Reduce),
    ReduceScatter(Reduce),
    AllGather,
    Broadcast { root: usize },
}

#[derive(Clone, Copy)]
pub(super) struct Call {
    pub pattern: Pattern,
    pub len: usize,
    pub element: &'static str,
    pub element_bytes: u64,
    /// For a pattern that combines elements.
    pub combiner: Option<Combiner>,
}

impl Call {
    pub fn moving<T>(pattern: Pattern, len: usize) -> Self {
        Self {
            pattern,
            len,
            element: type_name::<T>(),
            element_bytes: size_of::<T>() as u64,
            combiner: None,
        }
    }

    pub fn reducing<T: Reducible>(pattern: fn(Reduce) -> Pattern, op: Reduce, len: usize) -> Self {
        Self { combiner: Some(Combiner::of::<T>(op)), ..Self::moving::<T>(pattern(op), len) }
    }

    pub fn agrees_with(&self, other: &Self) -> bool {
        let facts = |call: &Self| (call.pattern, call.len, call.element, call.element_bytes);
        facts(self) == facts(other)
    }

    /// The description of a call, on which all processes must agree.
    /// Languages name types differently, so elements that are only moved count by their size.
    pub fn terms(&self) -> String {
        match self.pattern {
            Pattern::AllGather => {
                format!("{} of {} elements of {} bytes", self.pattern, self.len, self.element_bytes)
            }
            Pattern::Broadcast { .. } => format!("{} of {} bytes", self.pattern, self.len_bytes()),
            Pattern::AllReduce(_) | Pattern::ReduceScatter(_) => self.to_string(),
        }
    }

    /// Whether it matters to the caller which member has which elements.
    pub fn goes_by_shares(&self) -> bool {
        matches!(self.pattern, Pattern::ReduceScatter(_) | Pattern::AllGather)
    }

    /// The size saturates, so that an overflow fails the check of the range.
    pub fn len_bytes(&self) -> u64 {
        (self.len as u64).saturating_mul(self.element_bytes)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Pattern::AllReduce(op) => write!(f, "an all-reduce ({op:?})"),
            Pattern::ReduceScatter(op) => write!(f, "a reduce-scatter ({op:?})"),
            Pattern::AllGather => write!(f, "an all-gather"),
            Pattern::Broadcast { root } => write!(f, "a broadcast from member {root}"),
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} {}", self.pattern, self.len, self.element)
    }
}

/// The elements of `len` that belong to one of `size` members.
pub(super) fn share(rank: usize, size: usize, len: usize) -> Range<usize> {
    let start = |rank: usize| (len as u128 * rank.min(size) as u128 / size as u128) as usize;
    start(rank)..start(rank.saturating_add(1))
}
