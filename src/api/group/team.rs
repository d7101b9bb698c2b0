//! The members of a group, in this process and in others.

use std::ops::Range;

use super::call::Call;
use super::processes::{Bridge, Transport};
use super::ring::Ring;
use crate::addr::VAddr;
use crate::api::stream::Stream;
use crate::error::{Error, Result};
use crate::fork::ProcessBound;

pub(super) struct Team {
    /// `None` if all members are in this process.
    bridge: Option<ProcessBound<Bridge>>,
    pub ring: Ring,
}

impl Team {
    pub fn new(streams: &[Stream]) -> Result<Self> {
        Ok(Self { bridge: None, ring: Ring::new(streams)? })
    }

    pub fn join(streams: &[Stream], transport: Box<dyn Transport>) -> Result<Self> {
        let (ring, bridge) = Bridge::join(streams, transport)?;
        Ok(Self { bridge: bridge.map(ProcessBound::new), ring })
    }

    pub fn size(&self) -> usize {
        self.bridge.as_ref().map_or(self.ring.size(), |bridge| bridge.members())
    }

    pub fn local_ranks(&self) -> Range<usize> {
        self.ring.first_rank..self.ring.first_rank + self.ring.size()
    }

    pub fn run(&self, call: &Call, addrs: &[VAddr]) -> Result<()> {
        match self.bridge() {
            Some(bridge) => bridge.run(&self.ring, call, addrs),
            // In a forked child, this refuses the devices.
            None => self.ring.run(call, addrs),
        }
    }

    pub fn decline(&self, reason: &Error) {
        self.bridge().iter().for_each(|bridge| bridge.decline(&self.ring, reason));
    }

    pub fn leave(&self) {
        self.bridge().iter().for_each(|bridge| bridge.leave());
    }

    fn bridge(&self) -> Option<&Bridge> {
        self.bridge.as_ref().filter(|it| ProcessBound::maker(it).is_current()).map(|it| &**it)
    }
}
