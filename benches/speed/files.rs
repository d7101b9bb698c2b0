//! Reading a mapped file in order with a cold cache, beside plain reads of the file into one buffer.

use std::fs::File;
use std::io::{Read, Write};

use rustix::fs::{Advice, fadvise};
use vaddr::{Access, Stream, VPtr};

use crate::open;
use crate::table::{Peer, Table, Target, timed};

const FILE_BYTES: usize = 512 << 20;
const PART_BYTES: usize = 4 << 20;

pub fn run(table: &mut Table) {
    type Use = fn(&Stream, VPtr<u8>, &mut [u8]);
    let uses: [(&str, Use); 2] = [
        ("a mapped file, read to the host", |stream, part, buffer| {
            stream.read(buffer, part).unwrap()
        }),
        ("a mapped file, brought to the device", |stream, part, buffer| {
            drop(stream.pin(part, buffer.len(), Access::Read).unwrap());
        }),
    ];
    let uses = Vec::from_iter(uses.into_iter().filter(|(name, _)| table.wants(name)));
    if uses.is_empty() {
        return;
    }
    let mut file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut part = Vec::from_iter((0..PART_BYTES).map(|_| fastrand::u8(..)));
    (0..FILE_BYTES / PART_BYTES).for_each(|_| file.write_all(&part).unwrap());
    file.as_file().sync_all().unwrap();
    let forget = || fadvise(file.as_file(), 0, None, Advice::DontNeed).unwrap();

    let (stream, mut buffer) =
        (open("opencl,budget=64MiB,spill=on").stream().unwrap(), part.clone());
    let mut plain = || {
        forget();
        let mut file = File::open(file.path()).unwrap();
        timed(|| (0..FILE_BYTES / PART_BYTES).for_each(|_| file.read_exact(&mut buffer).unwrap()))
    };
    for (name, use_part) in uses {
        let mut ours = || {
            forget();
            timed(|| {
                let all = stream.device().map_file::<u8>(file.path(), 0, FILE_BYTES).unwrap();
                let starts = (0..FILE_BYTES).step_by(PART_BYTES);
                starts.for_each(|start| use_part(&stream, &all + start, &mut part));
                stream.sync().unwrap();
            })
        };
        table.compare_slow(name, &mut ours, Peer("plain reads", Target::FasterBy(0.8), &mut plain));
    }
}
