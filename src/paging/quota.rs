//! Chooses the allocations to spill, among candidates in the forecast's order.

use crate::space::Mapping;

/// A candidate of this many times the quota is passed over, if smaller ones can meet that.
const TOO_LARGE: u64 = 8;

/// Such a candidate is spilled all the same once others have made up this part of its size, or it could keep them from ever fitting.
const SPARED_PART: u64 = 4;

/// How many large candidates are passed over at most, and how many small ones.
const MOST_SPARED: usize = 32;
const MOST_PASSED: usize = 1024;

/// An allocation that could be spilled.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub mapping: Mapping,
    /// The part of the host's budget that spilling it would take.
    pub host_bytes: u64,
    /// The bytes that have been spilled in its stead since its last use.
    pub spared_bytes: u64,
    /// Whether its size gives it a block of its own.
    pub is_dedicated: bool,
}

pub(crate) struct Choice {
    pub victims: Vec<Candidate>,
    /// Better candidates that were passed over for their size.
    pub spared: Vec<Candidate>,
}

/// How much to spill.
#[derive(Clone, Copy)]
pub(crate) struct Quota {
    /// With less than this, the request fails.
    pub needed_bytes: u64,
    /// Spilling a little more than is needed saves later rounds.
    pub wanted_bytes: u64,
    /// How many bytes of allocations in shared blocks are passed over, since spilling those would only leave gaps.
    pub passed_bytes: u64,
}

fn total(candidates: &[Candidate]) -> u64 {
    candidates.iter().map(|it| it.mapping.len_bytes).sum()
}

impl Quota {
    /// `short_bytes` is 0 if there is room for `request_bytes`, but in several gaps.
    pub fn new(short_bytes: u64, request_bytes: u64, reserved_bytes: u64) -> Self {
        let wanted_bytes = if short_bytes > 0 { short_bytes } else { request_bytes / 4 };
        Self {
            needed_bytes: short_bytes,
            wanted_bytes: wanted_bytes.max(reserved_bytes / 256).max(1),
            passed_bytes: 0,
        }
    }

    /// For a need that is only expected.
    pub fn ahead(wanted_bytes: u64) -> Self {
        Self { needed_bytes: 0, wanted_bytes, passed_bytes: 0 }
    }

    /// For a request that needs a block of its own. Small allocations go for it only once many are due to.
    pub fn of_whole_blocks(self, reserved_bytes: u64) -> Self {
        Self { passed_bytes: reserved_bytes / 32, ..self }
    }

    /// Takes the first candidates that meet the quota, as far as their copies fit in `host_bytes`.
    pub fn choose(
        self,
        candidates: &mut dyn Iterator<Item = Candidate>,
        host_bytes: u64,
    ) -> Choice {
        let (mut seen, mut spared) = (Vec::new(), Vec::new());
        let (mut passed, mut passed_bytes) = (0, 0);
        let mut modest = candidates.inspect(|&it| seen.push(it)).filter(|it| {
            let len_bytes = it.mapping.len_bytes;
            if !it.is_dedicated {
                (passed, passed_bytes) = (passed + 1, passed_bytes + len_bytes);
                if passed < MOST_PASSED && passed_bytes < self.passed_bytes {
                    return false;
                }
            }
            let is_spared = it.host_bytes > 0
                && len_bytes / TOO_LARGE > self.wanted_bytes
                && len_bytes / SPARED_PART > it.spared_bytes
                && spared.len() < MOST_SPARED;
            spared.extend(is_spared.then_some(*it));
            !is_spared
        });
        let victims = self.take(&mut modest, host_bytes);
        if total(&victims) >= self.needed_bytes.max(1) {
            return Choice { victims, spared };
        }
        let mut victims = self.take(&mut seen.iter().copied(), host_bytes);
        if total(&victims) < self.needed_bytes {
            // A small early candidate may have left the host no space for a large one.
            seen.sort_by_key(|it| std::cmp::Reverse(it.mapping.len_bytes));
            victims = self.take(&mut seen.into_iter(), host_bytes);
        }
        Choice { victims, spared: Vec::new() }
    }

    fn take(
        self,
        candidates: &mut dyn Iterator<Item = Candidate>,
        mut host_bytes: u64,
    ) -> Vec<Candidate> {
        let (mut victims, mut total) = (Vec::new(), 0);
        while total < self.wanted_bytes
            && let Some(candidate) = candidates.next()
        {
            if let Some(left_bytes) = host_bytes.checked_sub(candidate.host_bytes) {
                (host_bytes, total) = (left_bytes, total + candidate.mapping.len_bytes);
                victims.push(candidate);
            }
        }
        // A late victim may be so large that earlier ones can stay.
        for index in (0..victims.len()).rev() {
            let rest = total - victims[index].mapping.len_bytes;
            if rest >= self.wanted_bytes {
                total = rest;
                victims.remove(index);
            }
        }
        victims
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::space::{BufferId, Mapping, Origin};

    fn chosen(quota: Quota, sizes: &[u64], spared_bytes: u64, host_bytes: u64) -> Vec<u64> {
        let candidate = |&len_bytes| Candidate {
            mapping: Mapping {
                base: 0,
                len_bytes,
                buffer: BufferId(0),
                offset: 0,
                record: 0,
                generation: 0,
                origin: Origin::HEAP,
            },
            host_bytes: len_bytes,
            spared_bytes,
            is_dedicated: len_bytes >= 10,
        };
        let choice = quota.choose(&mut sizes.iter().map(candidate), host_bytes);
        choice.victims.iter().map(|victim| victim.mapping.len_bytes).collect()
    }

    fn short(len_bytes: u64) -> Quota {
        Quota::new(len_bytes, len_bytes, 0)
    }

    #[test]
    fn victims_meet_the_quota_within_the_hosts_budget() {
        assert_eq!(chosen(short(25), &[10, 20, 30], 0, u64::MAX), [10, 20]);
        assert_eq!(
            chosen(Quota::new(5, 5, 256 * 55), &[10, 20, 30, 40], 0, u64::MAX),
            [10, 20, 30]
        );
        assert_eq!(chosen(short(25), &[10, 50, 20], 0, 40), [10, 20]);
        assert_eq!(chosen(short(45), &[10, 50], 0, 55), [50]);
    }

    #[test]
    fn a_few_small_allocations_do_not_go_for_a_block() {
        let quota = short(10).of_whole_blocks(32 * 8);
        assert_eq!(chosen(quota, &[3, 4, 10], 0, u64::MAX), [10]);
        assert_eq!(chosen(quota, &[3, 4, 5, 5, 10], 0, u64::MAX), [5, 5]);
        assert_eq!(chosen(quota, &[3, 4, 3], 0, u64::MAX), [3, 4, 3]);
    }

    #[test]
    fn no_victim_is_needless_or_far_too_large() {
        assert_eq!(chosen(short(25), &[10, 30], 0, u64::MAX), [30]);
        assert_eq!(chosen(short(2), &[40, 2], 0, u64::MAX), [2]);
        assert_eq!(chosen(short(2), &[40, 1], 0, u64::MAX), [40]);
        assert_eq!(chosen(short(2), &[40, 2], 10, u64::MAX), [40]);
    }
}
