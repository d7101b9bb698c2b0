//! Finds breaches of OpenCL's rules for shared buffers from the order of commands alone, with vector clocks.
//! Real drivers let these pass, and a run's timing does not matter here.
//!
//! A command uses the whole of each buffer or sub-buffer that it is given, whatever bytes it touches. Two queues may
//! use one, a buffer and its sub-buffer, or two that overlap, only if both read or if they are ordered.

use std::collections::HashMap;
use std::ops::Range;

/// For each queue, how many of its commands are known to have ended.
#[derive(Clone, Default)]
pub struct Clock(HashMap<u64, u64>);

impl Clock {
    fn join(&mut self, other: &Self) {
        for (&queue, &count) in &other.0 {
            let own = self.0.entry(queue).or_default();
            *own = count.max(*own);
        }
    }

    fn includes(&self, earlier: &Use) -> bool {
        self.0.get(&earlier.queue).is_some_and(|&count| count >= earlier.number)
    }
}

struct Use {
    queue: u64,
    number: u64,
    bytes: Range<u64>,
    writes: bool,
}

#[derive(Default)]
pub struct Hazards {
    host: Clock,
    queues: HashMap<u64, Clock>,
    /// Each buffer's uses that the host has not seen end.
    buffers: HashMap<u64, Vec<Use>>,
    pub found: Vec<String>,
}

impl Hazards {
    /// Notes a command that uses these bytes of these buffers, each with whether it writes.
    pub fn command(&mut self, queue: u64, operands: &[(u64, Range<u64>, bool)]) {
        let clock = self.queues.entry(queue).or_default();
        clock.join(&self.host);
        let number = *clock.0.entry(queue).and_modify(|count| *count += 1).or_insert(1);
        for (buffer, bytes, writes) in operands.iter().cloned() {
            let Some(uses) = self.buffers.get_mut(&buffer) else {
                self.found
                    .push(format!("queue {queue} uses buffer {buffer}, which does not exist"));
                continue;
            };
            uses.retain(|it| {
                !self.host.includes(it)
                    && (it.queue, &it.bytes, it.writes) != (queue, &bytes, writes)
            });
            let overlapping =
                uses.iter().filter(|it| it.bytes.start < bytes.end && bytes.start < it.bytes.end);
            for earlier in overlapping.filter(|it| (writes || it.writes) && !clock.includes(it)) {
                self.found
                    .push(format!("queues {} and {queue} race on buffer {buffer}", earlier.queue));
            }
            uses.push(Use { queue, number, bytes, writes });
        }
    }

    /// Whether the host has seen all of `mark` end.
    pub fn has_ended(&self, mark: &Clock) -> bool {
        mark.0.iter().all(|(queue, count)| self.host.0.get(queue).is_some_and(|seen| seen >= count))
    }

    pub fn release_queue(&mut self, queue: u64) {
        let last = self.queues.remove(&queue).unwrap_or_default();
        if last.0.get(&queue) > self.host.0.get(&queue) {
            self.found.push(format!("queue {queue} was released while it may have work"));
        }
    }

    /// The commands that will have ended once the queue has run all that it holds now.
    pub fn mark(&self, queue: u64) -> Clock {
        self.queues.get(&queue).cloned().unwrap_or_default()
    }

    pub fn queue_waits(&mut self, queue: u64, mark: &Clock) {
        self.queues.entry(queue).or_default().join(mark);
    }

    pub fn host_saw(&mut self, mark: &Clock) {
        self.host.join(mark);
    }

    pub fn create(&mut self, buffer: u64) {
        self.buffers.insert(buffer, Vec::new());
    }

    pub fn release(&mut self, buffer: u64) {
        let uses = self.buffers.remove(&buffer).unwrap_or_default();
        for busy in uses.iter().filter(|earlier| !self.host.includes(earlier)) {
            self.found.push(format!(
                "buffer {buffer} was released while queue {} may use it",
                busy.queue
            ));
        }
    }
}
