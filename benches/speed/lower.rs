//! Lowering a job of 16 ranges and finishing it, beside the cost of a dedicated buffer.

use std::hint::black_box;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use vaddr::Access;
use vaddr::job::{JobBuilder, Profile};

use crate::open;
use crate::table::{Peer, Table, Target, timed};

const ROUNDS: usize = 200;

pub fn run(table: &mut Table) {
    let stream = open("dmabuf,source=memfd").stream().unwrap();
    // Sixteen allocations in two blocks.
    let all = [(); 16].map(|()| stream.allocate::<u8>(1 << 20).unwrap());
    let mut builder = JobBuilder::new(Profile::VISCONTI_DNN);
    builder.regions(all[..10].iter().map(|input| (input + 64, 4096)), Access::Read);
    builder.regions(all[10..].iter().map(|output| (output + 64, 4096)), Access::Write);
    let ours = || (0..ROUNDS).for_each(|_| black_box(builder.lower(&stream).unwrap()).finish());

    // The page is never touched, which would cost the peer more.
    let memfd = || {
        for _ in 0..ROUNDS {
            let fd = memfd_create("peer", MemfdFlags::CLOEXEC).unwrap();
            ftruncate(&fd, 4096).unwrap();
            black_box(memmap2::MmapOptions::new().len(4096).map_raw(&fd).unwrap());
        }
    };
    let peers =
        &mut [Peer("memfd create, map and close", Target::TimeAtMost(0.1), &mut || timed(memfd))];
    table.compare("lower 16 ranges", ROUNDS, &mut || timed(ours), peers);
}
