//! Runs a job on a **stand-in** accelerator: a second process that gets only descriptors and the encoded job.
//!
//! `cargo run --example accelerator [SPEC]`. The example then shows a stand-in that dies or hangs.

mod driver;
mod stand_in;

use std::error::Error;
use std::time::Duration;

use vaddr::job::{JobBuilder, Profile};
use vaddr::{Access, Device, Stream};

use driver::Accelerator;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The stand-in needs no contiguous memory. Real Visconti hardware does.
const SPEC: &str = "dmabuf,profile=visconti,contiguous=off";

const WIDTH: usize = 640;
const REGION_LEN: usize = 48;
const CORNERS: [(usize, usize); 3] = [(17, 3), (301, 200), (592, 479)];

/// Has the accelerator scale three regions of a frame, and checks every result.
fn scale_regions(stream: &Stream, mut accelerator: Accelerator, time_out: Duration) -> Result<()> {
    let pixels: Vec<u8> = (0..WIDTH * 480).map(|at| (at % 251) as u8).collect();
    let (frame, gain) = (stream.upload(&pixels)?, 3);
    let configuration = stream.upload(&[REGION_LEN as u32, gain])?;
    let results = stream.allocate::<u32>(CORNERS.len() * REGION_LEN)?;
    let starts = CORNERS.map(|(x, y)| y * WIDTH + x);

    let mut builder = JobBuilder::new(Profile::VISCONTI_DNN);
    builder.range(&configuration, 2, Access::Read);
    builder.regions(starts.map(|start| (&frame + start, REGION_LEN)), Access::Read);
    let outputs = (0..starts.len()).map(|region| (&results + region * REGION_LEN, REGION_LEN));
    builder.regions(outputs, Access::Write);
    let job = builder.lower(stream)?;

    let ended = accelerator.start(&job).and_then(|done| done.wait(time_out));
    // Only an accelerator that has ended or been stopped is sure to leave the memory alone.
    drop(accelerator);
    job.finish();
    ended?;

    let inputs = starts.iter().flat_map(|&start| &pixels[start..][..REGION_LEN]);
    let expected: Vec<u32> = inputs.map(|&pixel| u32::from(pixel) * gain).collect();
    assert_eq!(stream.read_vec(&results, results.len())?, expected);
    Ok(())
}

fn open_descriptors() -> Result<usize> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count())
}

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    if let [flag, fault] = &args[..]
        && flag == stand_in::FLAG
    {
        return stand_in::serve(fault);
    }
    let stream = Device::open(args.first().map_or(SPEC, String::as_str))?.stream()?;
    let (device, descriptors) = (stream.device(), open_descriptors()?);
    println!("memory: {}", vaddr::dmabuf::source(device)?);

    scale_regions(&stream, Accelerator::spawn("none")?, Duration::from_secs(60))?;
    println!("the stand-in accelerator scaled {} regions correctly", CORNERS.len());

    for (fault, milliseconds, cause) in [("die", 60_000, "died"), ("hang", 200, "timed out")] {
        let time_out = Duration::from_millis(milliseconds);
        let error = scale_regions(&stream, Accelerator::spawn(fault)?, time_out).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        println!("told to {fault}: {error}");
    }

    device.trim()?;
    assert_eq!((device.stats().reserved_bytes, open_descriptors()?), (0, descriptors));
    println!("no memory and no descriptor is left");
    Ok(())
}
