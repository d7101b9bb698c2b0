//! The timelines of moves. A queue runs in order, so a move that waits for one stream must not be in front of a move
//! that need not. Each lane therefore carries moves that go the same way and wait for the same timelines.

use super::host_room::Direction;
use crate::error::Result;
use crate::schedule::{Marker, Receipt, Timeline, TimelineId};

/// Beyond this many in one direction, moves share a lane whatever they wait for.
const MOST_LANES: usize = 8;

pub(crate) struct Lane {
    pub timeline: Timeline,
    /// Of its latest move.
    pub latest: Option<Receipt>,
    awaited: Vec<TimelineId>,
}

/// They are opened as they are first needed.
#[derive(Default)]
pub(crate) struct Lanes {
    /// By direction.
    to_and_from_host: [Vec<Lane>; 2],
    pub within_device: Option<Timeline>,
}

impl Lanes {
    /// Whether the moves of this lane wait for no other timeline.
    pub fn is_clear(&self, timeline: TimelineId) -> bool {
        let mut lanes = self.to_and_from_host.iter().flatten();
        lanes.any(|lane| lane.timeline.id() == timeline && lane.awaited.is_empty())
    }

    /// The lane for a move that will wait for `obstacles`.
    pub fn choose(
        &mut self,
        direction: Direction,
        obstacles: &[Marker],
        open: impl FnOnce() -> Result<Timeline>,
    ) -> Result<&mut Lane> {
        let lanes = &mut self.to_and_from_host[direction as usize];
        let awaited = Vec::from_iter(obstacles.iter().map(Marker::timeline));
        let is_idle = |lane: &Lane| lane.latest.as_ref().is_none_or(Receipt::is_settled);
        let alike = lanes.iter().position(|lane| lane.awaited == awaited);
        match alike.or_else(|| lanes.iter().position(is_idle)) {
            Some(position) => {
                lanes[position].awaited = awaited;
                Ok(&mut lanes[position])
            }
            None if lanes.len() < MOST_LANES => {
                lanes.push(Lane { timeline: open()?, latest: None, awaited });
                Ok(lanes.last_mut().expect("it was just added"))
            }
            None => Ok(&mut lanes[MOST_LANES - 1]),
        }
    }
}
