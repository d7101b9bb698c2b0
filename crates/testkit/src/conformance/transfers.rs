//! Writes, reads, fills and copies, each at odd offsets between canaries.

use bytemuck::Pod;
use vaddr::{Allocation, Error, ErrorKind, Stream, VAddr};

use super::rig::{Check, Rig, Verdict, refused, same, same_elements};

pub(super) const CHECKS: &[Check] = &[
    ("writes and reads keep to their range at any byte offset", writes_and_reads),
    ("fills of any element size keep to their range at any byte offset", fills),
    ("copies keep to their range, and may overlap", copies),
    ("overlapping copies work with no memory to spare", copies_in_a_full_device),
    ("copies between devices keep both offsets", copies_between_devices),
    ("asynchronous transfers give their buffer back, also on failure", asynchronous_transfers),
];

const OFFSETS: [usize; 7] = [0, 1, 3, 4, 127, 128, 131];

/// Device bytes, and their expected values. The bytes around each operation are its canaries.
struct Mirror<'a> {
    stream: &'a Stream,
    device: Allocation<u8>,
    host: Vec<u8>,
}

impl<'a> Mirror<'a> {
    fn new(stream: &'a Stream, len: usize) -> Verdict<Self> {
        let host: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
        Ok(Self { stream, device: stream.upload(&host)?, host })
    }

    fn at(&self, offset: usize) -> VAddr {
        (&self.device + offset).addr()
    }

    fn expect(&mut self, offset: usize, bytes: &[u8]) {
        self.host[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn compare(&self, what: &str) -> Verdict {
        same_elements(what, &self.stream.read_vec(&self.device, self.host.len())?, &self.host)
    }

    fn fill<T: Pod>(&mut self, offset: usize, value: T, len: usize) -> Verdict {
        self.stream.fill(self.at(offset).cast(), value, len)?;
        self.expect(offset, bytemuck::cast_slice(&vec![value; len]));
        self.compare(&format!("a fill of {} at {offset}", std::any::type_name::<T>()))
    }

    fn copy(&mut self, dst: usize, src: usize, len: usize) -> Verdict {
        self.stream.copy(self.at(dst), self.at(src), len)?;
        self.host.copy_within(src..src + len, dst);
        self.compare(&format!("a copy of {len} bytes from {src} to {dst}"))
    }
}

fn writes_and_reads(rig: &Rig<'_>) -> Verdict {
    let mut mirror = Mirror::new(&rig.stream, 300)?;
    for offset in OFFSETS {
        let words = [offset as u32, 0xdead_beef, 7];
        rig.stream.write(mirror.at(offset).cast(), &words)?;
        mirror.expect(offset, bytemuck::cast_slice(&words));
        same(
            "read back",
            rig.stream.read_vec(mirror.at(offset).cast::<u32>(), 3)?,
            words.to_vec(),
        )?;
        rig.stream.set(mirror.at(offset + 20).cast(), 1.5f64)?;
        mirror.expect(offset + 20, &1.5f64.to_ne_bytes());
        same("one element", rig.stream.get(mirror.at(offset + 20).cast::<f64>())?, 1.5)?;
        mirror.compare("after a write")?;
    }
    refused("an overrun", rig.stream.write(mirror.at(290), &[0; 11]), ErrorKind::OutOfBounds, &[])?;
    mirror.compare("after a refused write")
}

fn fills(rig: &Rig<'_>) -> Verdict {
    let mut mirror = Mirror::new(&rig.stream, 1200)?;
    OFFSETS.into_iter().try_for_each(|offset| {
        mirror.fill(offset, 0xa5u8, 33)?;
        mirror.fill(offset, -1.25f32, 17)?;
        mirror.fill(offset, 0u64, 5)?;
        mirror.fill(offset, [1u8, 2, 3], 21)?;
        mirror.fill(offset, [7u16, 7, 7], 9)?;
        mirror.fill(offset, std::array::from_fn::<u64, 16, _>(|index| index as u64), 3)?;
        mirror.fill(offset, std::array::from_fn::<u8, 256, _>(|index| index as u8), 4)
    })
}

fn copies(rig: &Rig<'_>) -> Verdict {
    let mut mirror = Mirror::new(&rig.stream, 1000)?;
    for offset in OFFSETS {
        mirror.copy(500 + offset, 1, 211)?;
        mirror.copy(offset, 5, 700)?;
        mirror.copy(5, offset, 700)?;
        mirror.copy(offset, offset, 50)?;
    }
    let source = rig.stream.upload(&[9u8; 40])?;
    rig.stream.copy(mirror.at(3), &source + 7, 33)?;
    mirror.expect(3, &[9; 33]);
    refused(
        "a short source",
        rig.stream.copy(mirror.at(0), &source, 41),
        ErrorKind::OutOfBounds,
        &["source"],
    )?;
    mirror.compare("a copy between allocations")
}

fn copies_in_a_full_device(rig: &Rig<'_>) -> Verdict {
    let stream = (rig.open)("max-buffer=1MiB,budget=1MiB,spill=off,guard=off")?.stream()?;
    let mut mirror = Mirror::new(&stream, 1 << 20)?;
    mirror.copy(3, 0, (1 << 20) - 3)?;
    mirror.copy(0, 77, (1 << 20) - 77)
}

fn copies_between_devices(rig: &Rig<'_>) -> Verdict {
    let other = (rig.open)("")?.stream()?;
    let (mut ours, theirs) = (Mirror::new(&rig.stream, 500)?, Mirror::new(&other, 500)?);
    for offset in OFFSETS {
        rig.stream.copy_from(ours.at(offset), &other, theirs.at(40), 101)?;
        ours.expect(offset, &theirs.host[40..141]);
        ours.compare("the destination")?;
    }
    let swapped = rig.stream.copy_from(theirs.at(0), &other, ours.at(0), 1);
    refused("swapped devices", swapped, ErrorKind::Foreign, &["destination"])?;
    theirs.compare("the source")
}

fn asynchronous_transfers(rig: &Rig<'_>) -> Verdict {
    let mut mirror = Mirror::new(&rig.stream, 300)?;
    let mut buffer = rig.device.host_buffer::<u8>(100)?;
    same_elements("a new host buffer", &buffer, &[0; 100])?;
    buffer.fill(0xee);
    let (error, buffer) = match rig.stream.write_async(mirror.at(201), buffer) {
        Ok(_) => return refused("an overrun", Ok(()), ErrorKind::OutOfBounds, &[]),
        Err(failed) => failed.into_parts(),
    };
    same("an overrun", error.kind(), ErrorKind::OutOfBounds)?;
    let write = rig.stream.write_async(mirror.at(131), buffer).map_err(Error::from)?;
    mirror.expect(131, &[0xee; 100]);
    let read =
        rig.stream.read_async(rig.device.host_buffer(60)?, mirror.at(101)).map_err(Error::from)?;
    same_elements("the read", &read.wait().map_err(Error::from)?, &mirror.host[101..161])?;
    same("the earlier write is done", write.is_done()?, true)?;
    drop(
        rig.stream
            .write_async(mirror.at(3), write.wait().map_err(Error::from)?)
            .map_err(Error::from)?,
    );
    mirror.expect(3, &[0xee; 100]);
    mirror.compare("after a transfer was dropped")
}
