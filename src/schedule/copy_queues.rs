//! The timelines of moves. A queue runs in order, so a move that waits for one stream must not be in front of a move
//! that need not. Each copy_queue therefore carries moves that go the same way and wait for the same timelines.

use super::scheduler::Timeline;
use super::track::{Marker, Receipt};
use super::uses::TimelineId;
use crate::error::Result;
use crate::paging::Direction;

/// Beyond this many in one direction, moves share a copy_queue whatever they wait for.
const MOST_QUEUES: usize = 8;

pub(crate) struct CopyQueue {
    pub timeline: Timeline,
    /// Of its latest move.
    pub latest: Option<Receipt>,
    awaited: Vec<TimelineId>,
}

/// They are opened as they are first needed.
#[derive(Default)]
pub(crate) struct CopyQueues {
    /// By direction.
    to_and_from_host: [Vec<CopyQueue>; 2],
    pub within_device: Option<Timeline>,
}

impl CopyQueues {
    /// Whether the moves of this copy_queue wait for no other timeline.
    pub fn is_clear(&self, timeline: TimelineId) -> bool {
        let mut copy_queues = self.to_and_from_host.iter().flatten();
        copy_queues
            .any(|copy_queue| copy_queue.timeline.id() == timeline && copy_queue.awaited.is_empty())
    }

    /// The copy_queue for a move that will wait for `obstacles`.
    pub fn choose(
        &mut self,
        direction: Direction,
        obstacles: &[Marker],
        open: impl FnOnce() -> Result<Timeline>,
    ) -> Result<&mut CopyQueue> {
        let copy_queues = &mut self.to_and_from_host[direction as usize];
        let awaited = Vec::from_iter(obstacles.iter().map(Marker::timeline));
        let is_idle =
            |copy_queue: &CopyQueue| copy_queue.latest.as_ref().is_none_or(Receipt::is_settled);
        let alike = copy_queues.iter().position(|copy_queue| copy_queue.awaited == awaited);
        match alike.or_else(|| copy_queues.iter().position(is_idle)) {
            Some(position) => {
                copy_queues[position].awaited = awaited;
                Ok(&mut copy_queues[position])
            }
            None if copy_queues.len() < MOST_QUEUES => {
                copy_queues.push(CopyQueue { timeline: open()?, latest: None, awaited });
                Ok(copy_queues.last_mut().expect("it was just added"))
            }
            None => Ok(&mut copy_queues[MOST_QUEUES - 1]),
        }
    }
}
