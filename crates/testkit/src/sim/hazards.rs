//! Finds breaches of OpenCL's whole-buffer rules from the order of commands alone, with vector
//! clocks. Real drivers let these pass, and a run's timing does not matter here.

use std::collections::HashMap;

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
    writes: bool,
}

#[derive(Default)]
pub struct Hazards {
    host: Clock,
    queues: HashMap<u64, Clock>,
    /// Each buffer's latest read and write by each queue.
    buffers: HashMap<u64, Vec<Use>>,
    pub found: Vec<String>,
}

impl Hazards {
    /// Notes a command that uses these buffers, each with whether it writes.
    pub fn command(&mut self, queue: u64, buffers: &[(u64, bool)]) {
        let clock = self.queues.entry(queue).or_default();
        clock.join(&self.host);
        let number = *clock.0.entry(queue).and_modify(|count| *count += 1).or_insert(1);
        for &(buffer, writes) in buffers {
            let Some(uses) = self.buffers.get_mut(&buffer) else {
                self.found
                    .push(format!("queue {queue} uses buffer {buffer}, which does not exist"));
                continue;
            };
            for earlier in
                uses.iter().filter(|earlier| (writes || earlier.writes) && !clock.includes(earlier))
            {
                self.found
                    .push(format!("queues {} and {queue} race on buffer {buffer}", earlier.queue));
            }
            uses.retain(|earlier| (earlier.queue, earlier.writes) != (queue, writes));
            uses.push(Use { queue, number, writes });
        }
    }

    /// What will have ended when the queue has run all that it holds now.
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
