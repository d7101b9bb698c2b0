//! Work on several streams and devices, beside the same work alone.

use std::hint::black_box;
use std::time::Duration;

use vaddr::{Allocation, Device, Grid, Stream};
use vaddr_testkit::Sim;

use crate::open;
use crate::table::{Peer, Table, Target, timed};

/// Two CPU streams run kernels on small allocations that lie side by side.
fn two_streams(table: &mut Table) {
    const LAUNCHES: usize = 100;
    let device = open("cpu");
    let work = |_: &Grid, p: *mut u64| {
        let hash = (0..200_000u64).fold(1u64, |hash, i| black_box(hash.wrapping_mul(31) ^ i));
        // SAFETY: each launch passes an element.
        unsafe { *p = hash };
    };
    let kernel = device.host_kernel("work", work).unwrap();
    let streams = [(); 2].map(|()| device.stream().unwrap());
    let memory = [(); 2].map(|()| device.allocate::<u64>(32).unwrap());
    let run = |count: usize| {
        for launch in 0..LAUNCHES {
            // SAFETY: there is an element.
            unsafe { streams[launch % count].launch(&kernel, 1, (&memory[launch % 2],)) }.unwrap();
        }
        streams.iter().for_each(|stream| stream.sync().unwrap());
    };
    let peers = &mut [Peer("one stream", Target::FasterBy(1.8), &mut || timed(|| run(1)))];
    table.compare("overlap: two CPU streams", LAUNCHES, &mut || timed(|| run(2)), peers);
}

/// Batches are uploaded, computed on and downloaded, on three streams with two buffers on each side. The link
/// and the kernel take their time by sleeping, so that two cores can stand in for three engines.
fn pipeline(table: &mut Table) {
    const BATCHES: usize = 40;
    const LEN: usize = 64 << 10;
    let sim = Sim::new();
    // A transfer takes 2 ms, and the kernel 2.5 ms.
    sim.limit_link(500 * LEN as u64);
    let device = sim.open("").unwrap();
    let work = |_: &Grid, _: *const u8, _: *mut u8| std::thread::sleep(Duration::from_micros(2500));
    let kernel = device.host_kernel("work", work).unwrap();
    let [up, compute, down] = [(); 3].map(|()| device.stream().unwrap());
    let [inputs, outputs] = [(); 2].map(|()| [(); 2].map(|()| device.allocate::<u8>(LEN).unwrap()));
    let run = |transfers: bool| {
        let mut buffers: Vec<_> =
            (0..2 * BATCHES).map(|_| device.host_buffer(LEN).unwrap()).collect();
        let mut pending = Vec::new();
        timed(|| {
            for batch in 0..BATCHES {
                let (input, output) = (&inputs[batch % 2], &outputs[batch % 2]);
                pending.extend(
                    transfers.then(|| up.write_async(input, buffers.pop().unwrap()).unwrap()),
                );
                // SAFETY: the kernel touches no memory.
                unsafe { compute.launch(&kernel, 1, (input, output)) }.unwrap();
                pending.extend(
                    transfers.then(|| down.read_async(buffers.pop().unwrap(), output).unwrap()),
                );
            }
            compute.sync().and(down.sync()).unwrap();
        })
    };
    let peers = &mut [Peer("the kernels alone", Target::TimeAtMost(1.1), &mut || run(false))];
    table.compare("overlap: upload, compute and download", BATCHES, &mut || run(true), peers);
}

fn between_devices(table: &mut Table, name: &str, to: &Device, from: &Device) {
    const LEN: usize = 64 << 20;
    let (to, from) = (to.stream().unwrap(), from.stream().unwrap());
    let filled = |stream: &Stream| -> Allocation<u8> { stream.upload(&vec![1; LEN]).unwrap() };
    let (dst, near, far) = (filled(&to), filled(&to), filled(&from));
    let within = || to.copy(&dst, &near, LEN).and_then(|()| to.sync()).unwrap();
    let across = || to.copy_from_async(&dst, &from, &far, LEN).and_then(|()| to.sync()).unwrap();
    let peers =
        &mut [Peer("a copy within the device", Target::TimeAtMost(2.2), &mut || timed(within))];
    table.compare(name, 1, &mut || timed(across), peers);
}

pub fn run(table: &mut Table) {
    two_streams(table);
    pipeline(table);
    between_devices(
        table,
        "overlap: 64 MiB between two OpenCL devices",
        &open("opencl"),
        &open("opencl"),
    );
    between_devices(table, "overlap: 64 MiB from the CPU to OpenCL", &open("opencl"), &open("cpu"));
    between_devices(table, "overlap: 64 MiB between two CPU devices", &open("cpu"), &open("cpu"));
}
