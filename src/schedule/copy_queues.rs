//! The timelines of moves. A queue runs in order, so a move that waits for one stream must not be in front of a move
//! that need not. Each copy queue therefore carries moves that go the same way and wait for the same timelines.

use super::scheduler::Timeline;
use super::track::{Marker, Receipt};
use super::uses::TimelineId;
use crate::error::Result;
use crate::heap::Direction;

/// Beyond this many in one direction, moves share a copy queue even if they wait for different timelines.
const MOST_QUEUES: usize = 8;

pub(crate) struct CopyQueue {
    pub timeline: Timeline,
    /// The receipt of the queue's latest move.
    pub latest: Option<Receipt>,
    awaited: Vec<TimelineId>,
}

/// The copy queues, each opened when it is first needed.
#[derive(Default)]
pub(crate) struct CopyQueues {
    /// By direction.
    to_and_from_host: [Vec<CopyQueue>; 2],
    /// Those of the plan, whose moves must keep their order.
    in_order: [Option<CopyQueue>; 2],
    pub within_device: Option<Timeline>,
    pub for_files: Option<Timeline>,
}

impl CopyQueues {
    /// Whether the moves of this copy queue wait for no other timeline.
    pub fn is_clear(&self, timeline: TimelineId) -> bool {
        let mut queues = self.to_and_from_host.iter().flatten();
        queues.any(|queue| queue.timeline.id() == timeline && queue.awaited.is_empty())
    }

    /// The copy queue for a move that will wait for `obstacles`, or with `None` for a move of the plan.
    pub fn choose(
        &mut self,
        direction: Direction,
        obstacles: Option<&[Marker]>,
        open: impl FnOnce() -> Result<Timeline>,
    ) -> Result<&mut CopyQueue> {
        let Some(obstacles) = obstacles else {
            return Ok(match &mut self.in_order[direction as usize] {
                Some(queue) => queue,
                none => {
                    none.insert(CopyQueue { timeline: open()?, latest: None, awaited: Vec::new() })
                }
            });
        };
        let queues = &mut self.to_and_from_host[direction as usize];
        let awaited = Vec::from_iter(obstacles.iter().map(Marker::timeline));
        let is_idle = |queue: &CopyQueue| queue.latest.as_ref().is_none_or(Receipt::is_settled);
        let alike = queues.iter().position(|queue| queue.awaited == awaited);
        match alike.or_else(|| queues.iter().position(is_idle)) {
            Some(position) => {
                queues[position].awaited = awaited;
                Ok(&mut queues[position])
            }
            None if queues.len() < MOST_QUEUES => {
                queues.push(CopyQueue { timeline: open()?, latest: None, awaited });
                Ok(queues.last_mut().expect("it was just added"))
            }
            None => Ok(&mut queues[MOST_QUEUES - 1]),
        }
    }
}
