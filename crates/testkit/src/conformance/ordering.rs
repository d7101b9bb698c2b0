//! Calls that use the same memory run in order, whatever their streams.

use vaddr::{Device, Error, KernelSupport, Stream};

use super::kernels::Delay;
use super::rig::{Check, Rig, Verdict, same, same_elements};

pub(super) const CHECKS: &[Check] = &[
    ("reads and writes on two streams run in the order submitted", two_streams),
    ("a queued read sees the old data after its source is freed and reused", reuse_after_free),
    ("a dropped stream's work still runs, and is still waited for", dropped_stream),
    ("events order streams, also of two devices", events),
    ("a queued copy between devices is ordered on both", queued_copies),
];

const LEN: usize = 1000;

/// Returns a way to make `stream` lag. A device without kernels is checked without the lag.
fn lag(rig: &Rig<'_>, stream: &Stream) -> Verdict<impl Fn() -> Verdict + use<>> {
    let delay = match rig.device.properties().kernels {
        KernelSupport::None => None,
        _ => Some(Delay::new(rig.kernels()?, stream)?),
    };
    Ok(move || Ok(delay.as_ref().map_or(Ok(()), Delay::queue)?))
}

fn two_streams(rig: &Rig<'_>) -> Verdict {
    let (slow, fast) = (rig.device.stream()?, &rig.stream);
    let lag = lag(rig, &slow)?;
    let (x, y) = (fast.upload(&[0u32; LEN])?, fast.upload(&[0u32; LEN])?);
    lag()?;
    slow.fill(&x, 1, LEN)?;
    same_elements("a read after a write", &fast.read_vec(&x, LEN)?, &[1; LEN])?;
    lag()?;
    slow.copy(&y, &x, LEN)?;
    fast.fill(&x, 2, LEN)?;
    same_elements("a write after a read", &slow.read_vec(&y, LEN)?, &[1; LEN])?;
    lag()?;
    slow.fill(&x, 3, LEN)?;
    fast.fill(&x, 4, LEN)?;
    slow.sync()?;
    same_elements("a write after a write", &fast.read_vec(&x, LEN)?, &[4; LEN])
}

fn reuse_after_free(rig: &Rig<'_>) -> Verdict {
    let slow = rig.device.stream()?;
    let (lag, buffer) = (lag(rig, &slow)?, rig.device.host_buffer(LEN)?);
    let old = rig.device.allocate::<u32>(LEN)?;
    slow.fill(&old, 1, LEN)?;
    lag()?;
    let read = slow.read_async(buffer, &old).map_err(Error::from)?;
    drop(old);
    let new = rig.device.allocate::<u32>(LEN)?;
    rig.stream.fill(&new, 2, LEN)?;
    same_elements("the new allocation", &rig.stream.read_vec(&new, LEN)?, &[2; LEN])?;
    same_elements("the queued read", &read.wait().map_err(Error::from)?, &[1; LEN])
}

fn dropped_stream(rig: &Rig<'_>) -> Verdict {
    let x = rig.stream.upload(&[0u32; LEN])?;
    let slow = rig.device.stream()?;
    lag(rig, &slow)?()?;
    slow.fill(&x, 5, LEN)?;
    drop(slow);
    same_elements("read on a newer stream", &rig.device.stream()?.read_vec(&x, LEN)?, &[5; LEN])
}

fn events(rig: &Rig<'_>) -> Verdict {
    let slow = rig.device.stream()?;
    let lag = lag(rig, &slow)?;
    [rig.stream.clone(), (rig.open)("")?.stream()?].iter().try_for_each(|waiter| {
        lag()?;
        let event = slow.record()?;
        waiter.wait_for(&event)?;
        waiter.record()?.wait()?;
        same("the awaited event is done", event.is_done()?, true)
    })
}

fn queued_copies(rig: &Rig<'_>) -> Verdict {
    // More than one piece of the ring, at odd offsets.
    const LEN: usize = (1 << 19) + 3;
    let ramp: Vec<u32> = (0..=LEN as u32).collect();
    let (slow, x) = (rig.device.stream()?, rig.stream.upload(&ramp)?);
    let lag = lag(rig, &slow)?;
    [(rig.open)("")?, Device::open("cpu")?].iter().try_for_each(|other| {
        let there = other.stream()?;
        let y = there.upload(&vec![0u32; LEN + 1])?;
        rig.stream.write(&x, &ramp)?;
        lag()?;
        slow.set(&x + 1, 77)?;
        there.copy_from_async(&y, &rig.stream, &x + 1, LEN)?;
        slow.fill(&x, 9, LEN + 1)?;
        there.set(&y + 1, 88)?;
        lag()?;
        slow.copy_from_async(&x + 1, &there, &y, LEN)?;
        there.fill(&y, 0, LEN)?;
        let expected = [&[9, 77, 88], &ramp[3..]].concat();
        same_elements("there and back", &rig.stream.read_vec(&x, LEN + 1)?, &expected)
    })
}
