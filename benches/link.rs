//! The two costs that paging depends on: the link to the host, and a new driver buffer. The argument is a device, and the
//! default is `opencl`. `scripts/gpu-check` takes it to a GPU.

use std::time::Instant;

use vaddr::{Device, Result, Stream};

const ROUNDS: usize = 7;

/// The median time of `work` in seconds. A first round only warms up.
fn seconds(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        work()?;
        times.push(start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    Ok(times[ROUNDS / 2])
}

/// The rates to the device and back, in GB/s.
fn rates(stream: &Stream, host: &mut [u8]) -> Result<[f64; 2]> {
    let memory = stream.allocate::<u8>(host.len())?;
    host.fill(7);
    let to_device = seconds(|| stream.write(&memory, host).and_then(|()| stream.sync()))?;
    host.fill(0);
    let to_host = seconds(|| stream.read(host, &memory))?;
    assert!(host.iter().all(|&byte| byte == 7), "the bytes did not come back");
    Ok([to_device, to_host].map(|time| host.len() as f64 / time / 1e9))
}

fn link(stream: &Stream) -> Result<()> {
    println!(
        "\n| Host memory | KiB | To the device, GB/s | To the host, GB/s |\n|---|---|---|---|"
    );
    for len in [64 << 10, 2 << 20, 64 << 20] {
        let row = |kind, [to_device, to_host]: [f64; 2]| {
            println!("| {kind} | {} | {to_device:.1} | {to_host:.1} |", len >> 10);
        };
        row("ordinary", rates(stream, &mut vec![0; len])?);
        let mut locked = stream.device().host_buffer::<u8>(len)?;
        if locked.is_page_locked() {
            row("page-locked", rates(stream, &mut locked)?);
        } else {
            println!("NOT RUN: the link from page-locked memory, since the device gives none");
        }
    }
    Ok(())
}

/// A driver may put off its work until the first use, so each buffer is filled, and timed beside one that is reused.
fn new_buffers(stream: &Stream) -> Result<()> {
    println!("\n| MiB | Create, fill and release a buffer, µs | Fill alone, µs |\n|---|---|---|");
    for len in [2 << 20, 32 << 20, 128 << 20] {
        let fill = |memory: &_| stream.fill(memory, 1u8, len).and_then(|()| stream.sync());
        let (device, kept) = (stream.device(), stream.allocate::<u8>(len)?);
        let before = device.stats().driver_allocations;
        let new = seconds(|| fill(&stream.allocate::<u8>(len)?).and_then(|()| device.trim()))?;
        assert!(device.stats().driver_allocations > before + ROUNDS as u64, "a buffer was reused");
        println!("| {} | {:.0} | {:.0} |", len >> 20, new * 1e6, seconds(|| fill(&kept))? * 1e6);
    }
    Ok(())
}

fn main() -> Result<()> {
    let spec = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
    let device = Device::open(&format!("{},pool=off", spec.as_deref().unwrap_or("opencl")))?;
    println!("{} ({})", device.properties().name, device.properties().driver);
    let stream = device.stream()?;
    link(&stream)?;
    new_buffers(&stream)
}
