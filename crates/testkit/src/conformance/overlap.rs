//! A stream waits for no work that it does not need.

use std::sync::mpsc;
use std::time::Duration;

use parking_lot::Mutex;
use vaddr::backend::Sharing;
use vaddr::{Addressing, Allocation, Device, Event, Grid, Stream};

use super::kernels::Delay;
use super::rig::{Check, Outcome, Rig, Verdict, holds, same_elements};

pub(super) const CHECKS: &[Check] = &[
    ("streams that share no written memory do not wait for each other", independent_streams),
    (
        "a stream waits for the command that it conflicts with, and for no later one",
        nearest_command,
    ),
];

const LEN: usize = 64;

/// A held stream goes on by itself after this, so that a check which wrongly waits fails and does not hang.
const LONGEST_HOLD: Duration = Duration::from_secs(20);

/// Stalls a stream with a one-byte copy from a stalled CPU stream, which takes no processor time. A device that cannot
/// wait for another gets slow kernels instead.
struct Holder {
    stream: Stream,
    cpu: Stream,
    bytes: [Allocation<u8>; 2],
    delay: Option<Delay>,
}

struct Held {
    end: Event,
    _release_on_drop: mpsc::Sender<()>,
}

impl Holder {
    fn new(rig: &Rig<'_>) -> Verdict<Self> {
        let capabilities = rig.device.capabilities();
        if capabilities.sharing == Sharing::WholeBuffers {
            return Err(Outcome::NotApplicable("the backend lets no two streams share a buffer"));
        }
        let (stream, cpu) = (rig.device.stream()?, Device::open("cpu,guard=off")?.stream()?);
        let bytes = [stream.upload(&[0])?, cpu.upload(&[0])?];
        let delay = if capabilities.foreign_fences {
            None
        } else {
            Some(Delay::new(rig.kernels()?, &stream)?)
        };
        let holder = Self { stream, cpu, bytes, delay };
        // The first copy sets things up, and the second shows whether the driver returns from a held call.
        holder.hold(Duration::ZERO)?;
        if holder.hold(Duration::from_secs(2))?.end.is_done()? {
            return Err(Outcome::NotApplicable(
                "the driver runs commands inside the calls that queue them",
            ));
        }
        holder.stream.sync()?;
        Ok(holder)
    }

    fn hold(&self, longest: Duration) -> Verdict<Held> {
        let (sender, receiver) = mpsc::channel::<()>();
        if let Some(delay) = &self.delay {
            (0..50).try_for_each(|_| delay.queue())?;
        } else {
            let receiver = Mutex::new(receiver);
            let wait = move |_: &Grid| _ = receiver.lock().recv_timeout(longest);
            // SAFETY: the kernel touches no memory.
            unsafe { self.cpu.launch(&self.cpu.device().host_kernel("hold", wait)?, 1, ()) }?;
            self.stream.copy_from_async(&self.bytes[0], &self.cpu, &self.bytes[1], 1)?;
        }
        Ok(Held { end: self.stream.record()?, _release_on_drop: sender })
    }
}

fn independent_streams(rig: &Rig<'_>) -> Verdict {
    let (holder, free) = (Holder::new(rig)?, &rig.stream);
    let (slow, allocate) = (&holder.stream, || rig.device.allocate::<u32>(LEN));
    let (weights, theirs, ours, temporary, halves) =
        (allocate()?, allocate()?, allocate()?, allocate()?, allocate()?);
    let has_real_pointers = rig.device.properties().addressing == Addressing::Real;
    free.write(&weights, &[7; LEN])?;
    rig.device.compact(u64::MAX)?;

    let held = holder.hold(LONGEST_HOLD)?;
    slow.copy(&theirs, &weights, LEN)?;
    slow.fill(&temporary, 1, LEN)?;
    slow.fill(&halves, 2, LEN / 2)?;
    let finishes = |what: &str, memory, value: u32, len| {
        same_elements(what, &free.read_vec(memory, len)?, &vec![value; len])
    };
    free.fill(&ours, 3, LEN)?;
    finishes("a neighbouring allocation", ours.ptr(), 3, LEN)?;
    free.copy(&ours, &weights, LEN)?;
    finishes("a copy of what both streams only read", ours.ptr(), 7, LEN)?;
    if has_real_pointers {
        free.fill(&halves + LEN / 2, 4, LEN / 2)?;
        finishes("the other half of an allocation", &halves + LEN / 2, 4, LEN / 2)?;
    }
    holds("work on other memory ran beside the held stream", !held.end.is_done()?)?;
    drop(temporary);
    let next = allocate()?;
    free.fill(&next, 5, LEN)?;
    finishes("memory allocated after busy memory was freed", next.ptr(), 5, LEN)?;
    holds("work on new memory ran beside the held stream", !held.end.is_done()?)?;
    drop(held);
    same_elements("the held stream's copy", &free.read_vec(&theirs, LEN)?, &[7; LEN])?;
    same_elements("the held stream's fill", &free.read_vec(&halves, LEN / 2)?, &[2; LEN / 2])
}

fn nearest_command(rig: &Rig<'_>) -> Verdict {
    let holder = Holder::new(rig)?;
    let (first, second) = (rig.device.allocate::<u32>(LEN)?, rig.device.allocate::<u32>(LEN)?);
    holder.stream.fill(&first, 1, LEN)?;
    let held = holder.hold(LONGEST_HOLD)?;
    holder.stream.fill(&second, 2, LEN)?;
    same_elements("the first buffer", &rig.stream.read_vec(&first, LEN)?, &[1; LEN])?;
    holds("it was read while its stream was held", !held.end.is_done()?)?;
    drop(held);
    same_elements("the second buffer", &rig.stream.read_vec(&second, LEN)?, &[2; LEN])
}
