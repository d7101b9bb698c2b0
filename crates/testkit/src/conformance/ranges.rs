//! Reserved ranges: storage that follows use, regions, and growth in place.

use vaddr::{Access, Allocation, Arg, Device, ErrorKind};

use super::rig::{
    Check, Outcome, Rig, Verdict, holds, kernels_of, ramp, refused, same, same_elements,
};

pub(super) const CHECKS: &[Check] = &[
    ("a reserved range reads as zero, and has storage only where it is written", sparse_storage),
    ("transfers, fills and copies span the parts of a reserved range", spanning),
    ("a kernel gets its window of a reserved range in one piece, whatever the regions", windows),
    ("a reserved range grows at the same address, and keeps its contents", growth),
    ("a part of a reserved range that cannot fit is refused, and changes nothing", refusal),
];

/// More than a page of any driver holds.
const FAR: usize = 1 << 20;

fn reserve(device: &Device, len: usize) -> Verdict<Allocation<f32>> {
    match device.reserve(len) {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            Err(Outcome::NotApplicable("the device has real pointers and no sparse buffers"))
        }
        reserved => Ok(reserved?),
    }
}

fn sparse_storage(rig: &Rig<'_>) -> Verdict {
    let (stream, p) = (&rig.stream, reserve(&rig.device, 64 * FAR)?);
    let live_bytes = || rig.device.stats().live_bytes;
    same_elements("unwritten", &stream.read_vec(&p + FAR, 100)?, &[0.0; 100])?;
    same("live bytes before a write", live_bytes(), 0)?;
    stream.write(&p + (60 * FAR + 1), &[1.0, 2.0])?;
    same_elements(
        "around a write",
        &stream.read_vec(&p + (60 * FAR - 1), 5)?,
        &[0.0, 0.0, 1.0, 2.0, 0.0],
    )?;
    holds("little is live", (8..=4 * FAR as u64).contains(&live_bytes()))?;
    stream.discard(&p + (60 * FAR + 2), 1)?;
    same_elements("after a small discard", &stream.read_vec(&p + 60 * FAR, 3)?, &[0.0, 1.0, 0.0])?;
    stream.discard(&p, p.len())?;
    same("live bytes after a discard", live_bytes(), 0)?;
    stream.set(&p + 60 * FAR, 3.0)?;
    same_elements("written again", &stream.read_vec(&p + 60 * FAR, 3)?, &[3.0, 0.0, 0.0])?;
    refused(
        "an overrun",
        stream.fill(&p + (p.len() - 1), 0.0, 2),
        ErrorKind::OutOfBounds,
        &["8 bytes"],
    )
}

fn spanning(rig: &Rig<'_>) -> Verdict {
    let (stream, p) = (&rig.stream, reserve(&rig.device, 3 * FAR)?);
    let (mut expected, values) = (vec![0.0f32; p.len()], ramp::<f32>(300));
    for at in [2 * FAR + 7, 500, 100, 2 * FAR - 200] {
        stream.write(&p + at, &values)?;
        expected[at..at + 300].copy_from_slice(&values);
    }
    stream.fill((&p + 90).cast(), [5.0f32, 6.0], 100)?;
    expected[90..290].chunks_mut(2).for_each(|pair| pair.copy_from_slice(&[5.0, 6.0]));
    for (dst, src, len) in [(130, 50, 900), (2 * FAR - 290, 2 * FAR - 250, 700), (2 * FAR, FAR, 20)]
    {
        stream.copy(&p + dst, &p + src, len)?;
        expected.copy_within(src..src + len, dst);
    }
    same_elements("all of it", &stream.read_vec(&p, p.len())?, &expected)
}

fn windows(rig: &Rig<'_>) -> Verdict {
    let (stream, kernels, p) = (&rig.stream, rig.kernels()?, reserve(&rig.device, 64 * FAR)?);
    stream.write(&p + 9, &[1.0; 3])?;
    stream.write(&p + 5, &[2.0; 2])?;
    rig.device.set_region(&p + (FAR + 1), 4, Some("bias"))?;
    // SAFETY: each pointer has as many elements as the grid.
    unsafe {
        stream.launch(&kernels.add_one, 10, (Arg::writes(&p + 3, 10),))?;
        stream.launch(
            &kernels.axpy,
            3,
            (2.0f32, Arg::reads(&p + 4, 3), Arg::writes(&p + (FAR + 2), 3)),
        )?;
    }
    let expected = [0.0, 1.0, 1.0, 3.0, 3.0, 1.0, 1.0, 2.0, 2.0, 2.0, 1.0, 0.0];
    same_elements("in the extent", &stream.read_vec(&p + 2, 12)?, &expected)?;
    same_elements(
        "in the region",
        &stream.read_vec(&p + FAR, 6)?,
        &[0.0, 0.0, 2.0, 6.0, 6.0, 0.0],
    )?;
    holds("little is live", rig.device.stats().live_bytes <= 8 * FAR as u64)?;
    let small = reserve(&rig.device, 30)?;
    rig.device.set_region(&small, 10, None)?;
    // SAFETY: the range has an element for each work-item.
    unsafe { stream.launch(&kernels.add_one, 28, (&small + 2,)) }?;
    same_elements("beyond a region", &stream.read_vec(&small + 2, 28)?, &[1.0; 28])?;
    let overlapping = rig.device.set_region(&p + FAR, 2, Some("weights"));
    refused("an overlapping region", overlapping, ErrorKind::InvalidInput, &["bias", "weights"])
}

fn growth(rig: &Rig<'_>) -> Verdict {
    let (stream, p, row) = (&rig.stream, reserve(&rig.device, 4 * FAR)?, 17_001);
    let mut expected = Vec::new();
    for rows in 1..=40 {
        stream.fill(&p + expected.len(), rows as f32, row)?;
        expected.resize(rows * row, rows as f32);
        drop(stream.pin(&p, expected.len(), Access::Read)?);
    }
    same_elements("all rows", &stream.read_vec(&p, expected.len())?, &expected)?;
    same("the start", rig.device.resolve(&p + expected.len())?.base, p.addr())
}

fn refusal(rig: &Rig<'_>) -> Verdict {
    let device = (rig.open)("budget=16MiB,max-buffer=32MiB,spill=off")?;
    let (stream, p) = (device.stream()?, reserve(&device, 5 * FAR)?.labelled("flat"));
    stream.set(&p + 1, 7.0)?;
    let live_bytes = device.stats().live_bytes;
    let pinned = stream.pin(&p, p.len(), Access::Read);
    refused("a pin", pinned, ErrorKind::OutOfMemory, &["20971520 bytes", "flat", "16777216"])?;
    if let Ok(kernels) = kernels_of(&device) {
        // SAFETY: the range has an element for each work-item.
        let launched = unsafe { stream.launch(&kernels.add_one, p.len(), (&p,)) };
        refused(
            "a launch on all of it",
            launched,
            ErrorKind::OutOfMemory,
            &["add_one", "20971520 bytes"],
        )?;
    }
    same("live bytes", device.stats().live_bytes, live_bytes)?;
    same_elements("the contents", &stream.read_vec(&p, 3)?, &[0.0, 7.0, 0.0])
}
