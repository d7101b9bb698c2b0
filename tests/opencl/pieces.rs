//! Launches in pieces and allocations that become ranges. The tests with threads are the counterpart of the loom models.

use std::sync::Barrier;
use std::thread;

use vaddr::job::{JobBuilder, Profile};
use vaddr::{Access, Allocation, Arg, Device, Grid, Kernel, Stream};

use crate::open;

const TIGHT: &str = "budget=256KiB,spill=on";

/// The elements between those of two work-items.
const STRIDE: usize = 512;

/// Elements of four bytes, of which the budget holds one allocation and not two.
const LARGE: usize = 40 << 10;

fn adder(device: &Device) -> Kernel {
    let source = "kernel void add(global uint *dst, global const uint *src) {
        size_t i = get_global_id(0) * 512;
        dst[i] += src[i] + 1;
    }";
    device.compile(source, "", "add").unwrap()
}

fn add(stream: &Stream, kernel: &Kernel, dst: &Allocation<u32>, src: &Allocation<u32>) {
    let grid = Grid::new(dst.len() / STRIDE).with_local(4);
    // SAFETY: both have the same length, and there is a work-item for every 512th element.
    unsafe { stream.launch(kernel, grid, (dst, src)) }.unwrap();
}

/// Runs `work` on threads that start together, each with its number and a stream of its own.
fn race(device: &Device, threads: usize, work: impl Fn(usize, &Stream) + Sync) {
    let (start, work) = (&Barrier::new(threads), &work);
    thread::scope(|scope| {
        for number in 0..threads {
            let stream = device.stream().unwrap();
            scope.spawn(move || {
                start.wait();
                work(number, &stream);
                stream.sync().unwrap();
            });
        }
    });
}

#[test]
fn racing_launches_in_pieces_are_ordered_as_whole_calls() {
    let device = open(TIGHT);
    let (kernel, stream) = (adder(&device), device.stream().unwrap());
    let [x, y, zeros, u, v] = [(); 5].map(|()| device.reserve::<u32>(128 << 10).unwrap());
    race(&device, 4, |number, stream| {
        let (dst, src) = [(&x, &y), (&y, &x), (&u, &zeros), (&v, &zeros)][number];
        (0..8).for_each(|_| add(stream, &kernel, dst, src));
    });
    // The sums depend on the order of the launches, so all pieces must have run in the same one.
    for range in [&x, &y, &u, &v] {
        let found = stream.read_vec(range, range.len()).unwrap();
        assert!(found[0] >= 8 && found.iter().step_by(STRIDE).all(|it| *it == found[0]));
    }
}

#[test]
fn allocations_become_ranges_while_other_threads_use_them() {
    let device = open(TIGHT);
    let stream = device.stream().unwrap();
    for _ in 0..50 {
        let [a, b] = [1u32, 2].map(|value| stream.upload(&vec![value; LARGE]).unwrap());
        race(&device, 4, |number, stream| match number {
            0 | 1 => stream.copy(&b + number, &a + number, 1).unwrap(),
            2 => {
                assert_eq!(stream.get(&a + 9000).unwrap(), 1);
                stream.set(&b + 9000, 3).unwrap();
            }
            _ => {
                let mut builder = JobBuilder::new(Profile::UNLIMITED);
                builder.range(&a + 20_000, 1, Access::Read);
                builder.lower(stream).unwrap().finish();
            }
        });
        let mut expected = vec![2; LARGE];
        (expected[0], expected[1], expected[9000]) = (1, 1, 3);
        assert!(stream.read_vec(&b, LARGE).unwrap() == expected);
        assert!(stream.read_vec(&a, LARGE).unwrap() == vec![1; LARGE]);
        assert_eq!(device.stats().live_bytes, 8 * LARGE as u64);
    }
}

#[test]
fn a_copy_of_most_of_two_allocations_goes_by_parts() {
    let stream = open(TIGHT).stream().unwrap();
    let [a, b] = [1u32, 2].map(|value| stream.upload(&vec![value; LARGE]).unwrap());
    stream.copy(&b, &a, LARGE - 1).unwrap();
    let expected = (1..=LARGE).map(|it| if it < LARGE { 1 } else { 2 });
    assert!(stream.read_vec(&b, LARGE).unwrap().into_iter().eq(expected));
}

#[test]
fn a_large_allocation_can_be_used_whole_while_a_part_is_pinned() {
    let device = open("budget=4MiB,spill=on");
    let (kernel, stream) = (adder(&device), device.stream().unwrap());
    let large = stream.upload(&vec![1u32; 512 << 10]).unwrap();
    let _pinned = stream.pin(&large + 100_000, 10, Access::Read).unwrap();
    add(&stream, &kernel, &large, &large);
    assert_eq!(stream.get(&large + STRIDE).unwrap(), 3);
}

#[test]
fn a_prefetch_brings_back_all_parts_of_an_allocation() {
    let device = open("budget=4MiB,spill=on");
    let stream = device.stream().unwrap();
    let large = stream.upload(&vec![1u32; 512 << 10]).unwrap();
    drop(stream.upload(&vec![0u8; 3 << 20]).unwrap());
    // Reading one element cuts the allocation in three.
    assert_eq!(stream.get(&large + 100_000).unwrap(), 1);
    assert!(device.stats().absent_bytes > 1 << 20);
    stream.prefetch(&large).unwrap();
    stream.sync().unwrap();
    assert_eq!(device.stats().absent_bytes, 0);
}

#[test]
fn pieces_need_no_more_room_for_an_operand_that_is_pinned() {
    let device = open(TIGHT);
    let (kernel, stream) = (adder(&device), device.stream().unwrap());
    let (src, dst) = (stream.upload(&vec![1u32; LARGE]).unwrap(), device.reserve(LARGE).unwrap());
    let _pinned = stream.pin(&src, LARGE, Access::Read).unwrap();
    add(&stream, &kernel, &dst, &src);
    assert!(stream.read_vec(&dst, LARGE).unwrap().iter().step_by(STRIDE).all(|it| *it == 2));
}

#[test]
fn a_piece_does_not_claim_to_overwrite_all_of_a_small_output() {
    let device = open(TIGHT);
    let source = "kernel void pick(global uint *dst, global const uint *src) {
        dst[get_global_id(0)] = src[get_global_id(0) * 512] + 1;
    }";
    let (kernel, stream) = (device.compile(source, "", "pick").unwrap(), device.stream().unwrap());
    let src = device.reserve::<u32>(1 << 20).unwrap();
    let dst = stream.upload(&[0u32; (1 << 20) / STRIDE]).unwrap();
    race(&device, 2, |number, stream| {
        for round in 0..if number == 0 { 8 } else { 400 } {
            if number == 1 {
                drop(device.allocate::<u8>(256 << 10));
                continue;
            }
            stream.fill(&src, round, src.len()).unwrap();
            // SAFETY: there is a work-item for each element of `dst`, and for every 512th of `src`.
            unsafe { stream.launch(&kernel, dst.len(), (Arg::overwrites(&dst, dst.len()), &src)) }
                .unwrap();
            assert!(stream.read_vec(&dst, dst.len()).unwrap().iter().all(|it| *it == round + 1));
        }
    });
}
