//! A failure follows the data.

use vaddr::job::{JobBuilder, Profile};
use vaddr::{Access, Allocation, Arg, Device, ErrorKind, Grid, Rows, Stream};
use vaddr_testkit::{Sim, Stall};

use crate::assert_clean;
use crate::common::{add_kernel, assert_refused, items};

const ELSEWHERE: &str = "failed work on another stream";

fn with_streams(options: &str, body: impl FnOnce(&Sim, &Device, [Stream; 3], [Allocation<u8>; 3])) {
    let sim = Sim::new();
    let device = sim.open(options).unwrap();
    let streams = [(); 3].map(|()| device.stream().unwrap());
    let memory = [1, 2, 3].map(|value| streams[0].upload(&[value; 8]).unwrap());
    body(&sim, &device, streams, memory);
    drop(device);
    assert_clean(&sim);
}

#[test]
fn only_the_bytes_of_a_failed_write_are_refused_until_they_are_written_again() {
    with_streams("", |sim, _, [writer, reader, _], [x, before, after]| {
        let stall = Stall::new(&writer).unwrap();
        writer.fill(&before, 4, 8).unwrap();
        sim.fail_next_command_later();
        writer.fill(&x + 2, 9, 4).unwrap();
        writer.fill(&after, 5, 8).and(writer.set(&x + 5, 6)).unwrap();
        let read = reader.read_async(writer.device().host_buffer(8).unwrap(), &x).unwrap();
        drop(stall);
        assert_refused(read.wait().map_err(Into::into), ErrorKind::Execution, ELSEWHERE);
        reader.sync().unwrap();
        assert_refused(writer.sync(), ErrorKind::Execution, "injected");

        assert_refused(reader.get(&x + 4), ErrorKind::Execution, ELSEWHERE);
        assert_eq!(
            [&before + 0, &after + 0, &x + 1, &x + 5].map(|p| reader.get(p).unwrap()),
            [4, 5, 1, 6]
        );
        assert_eq!(writer.get(&x + 4).unwrap(), 1, "its own stream has reported it");
        writer.fill(&x + 2, 9, 3).unwrap();
        assert_eq!(reader.read_vec(&x, 8).unwrap(), [1, 1, 9, 9, 9, 6, 1, 1]);
    });
}

#[test]
fn it_passes_through_copies_kernels_and_dropped_streams() {
    with_streams("", |sim, device, [first, second, third], [x, y, z]| {
        sim.fail_next_command_later();
        first.fill(&x, 9, 8).and(first.copy(&y, &x, 8)).unwrap();
        drop((first, x));
        second.copy(&z, &y, 8).unwrap();
        // SAFETY: there are eight bytes.
        unsafe { second.launch(&add_kernel(device).unwrap(), items(8), (1u8, &z)) }.unwrap();
        assert_refused(third.get(&z), ErrorKind::Execution, ELSEWHERE);
        assert_refused(second.sync(), ErrorKind::Execution, ELSEWHERE);
        second.sync().unwrap();
    });
}

#[test]
fn it_stays_with_memory_that_is_spilled() {
    with_streams("budget=64KiB,spill=on", |sim, device, [writer, reader, _], [x, y, _z]| {
        sim.fail_next_command_later();
        writer.fill(&x, 9, 8).unwrap();
        drop(device.allocate::<u8>(64 << 10).unwrap());
        assert_eq!(reader.get(&y).unwrap(), 2);
        assert_refused(reader.get(&x), ErrorKind::Execution, ELSEWHERE);
    });
}

#[test]
fn a_failed_read_damages_nothing_and_a_kernel_that_is_run_again_repairs() {
    with_streams("", |sim, device, [first, second, _], [x, y, _z]| {
        sim.fail_next_command_later();
        assert_refused(first.get(&x), ErrorKind::Execution, "injected");
        assert_eq!(second.get(&x).unwrap(), 1);

        let add = add_kernel(device).unwrap();
        // SAFETY: there are eight bytes.
        let launch =
            || unsafe { first.launch(&add, items(8), (1u8, &y)) }.and_then(|()| first.sync());
        sim.fail_next_command_later();
        assert_refused(launch(), ErrorKind::Execution, "injected");
        launch().unwrap();
        assert_eq!(second.get(&y).unwrap(), 3);
    });
}

#[test]
fn a_new_allocation_at_the_same_real_pointer_is_undamaged() {
    let device = Device::open("cpu,budget=64").unwrap();
    let faulty = device.host_kernel("faulty", |_: &Grid, _: *mut u8| panic!("broken")).unwrap();
    let writer = device.stream().unwrap();
    let (old, stall) = (writer.allocate::<u8>(8).unwrap(), Stall::new(&writer).unwrap());
    // SAFETY: the kernel touches no memory.
    unsafe { writer.launch(&faulty, 1, (&old,)) }.unwrap();
    let reader = device.stream().unwrap();
    let (read, addr) =
        (reader.read_async(device.host_buffer(8).unwrap(), &old).unwrap(), old.addr());
    drop(old);
    let new = writer.allocate::<u8>(8).unwrap();
    let next = device.stream().unwrap().read_async(device.host_buffer(8).unwrap(), &new).unwrap();
    drop(stall);
    assert_eq!(new.addr(), addr);
    next.wait().unwrap();
    assert_refused(read.wait().map_err(Into::into), ErrorKind::Execution, "broken");
}

#[test]
fn it_crosses_to_another_device_even_after_the_first_has_closed() {
    for closes in [false, true] {
        let (sim, there) = (Sim::new(), Device::open("cpu").unwrap().stream().unwrap());
        let here = sim.open("").unwrap().stream().unwrap();
        let (x, y) = (here.upload(&[1u8; 8]).unwrap(), there.upload(&[2u8; 16]).unwrap());
        sim.fail_next_command_later();
        here.fill(&x, 9, 8).and(there.copy_from_async(&y, &here, &x, 8)).unwrap();
        let _kept = (!closes).then_some((x, here));
        let other = there.device().stream().unwrap();
        assert_eq!(other.get(&y + 8).unwrap(), 2);
        assert_refused(other.get(&y), ErrorKind::Execution, "the source of a copy, on device ");
        assert_refused(there.sync(), ErrorKind::Execution, "injected");
    }
}

#[test]
fn a_kernel_that_may_write_anywhere_in_an_allocation_repairs_none_of_it() {
    with_streams("", |sim, device, [first, second, _], [x, _y, _z]| {
        sim.fail_next_command_later();
        first.fill(&x, 9, 4).unwrap();
        let tail = Arg::pointer(x.addr() + 4, None, Some(Access::Write));
        // SAFETY: there are four bytes.
        unsafe { second.launch(&add_kernel(device).unwrap(), items(4), (1u8, tail)) }.unwrap();
        assert_refused(second.get(&x), ErrorKind::Execution, ELSEWHERE);
    });
}

#[test]
fn a_job_is_refused_only_if_it_reads_damage() {
    with_streams("", |sim, _, [writer, lowerer, _], [x, y, _z]| {
        sim.fail_next_command_later();
        writer.fill(&x, 9, 8).unwrap();
        let lower = |memory| {
            let mut builder = JobBuilder::new(Profile::UNLIMITED);
            builder.range(memory, 8, Access::Read);
            builder.lower(&lowerer)
        };
        lower(&y).unwrap().finish();
        assert_refused(lower(&x), ErrorKind::Execution, ELSEWHERE);
    });
}

#[test]
fn a_copy_of_rows_repairs_those_and_not_the_bytes_between() {
    // The CPU has a command for rows.
    let device = Device::open("cpu").unwrap();
    let [writer, other] = [(); 2].map(|()| device.stream().unwrap());
    let x = writer.upload(&[0u8; 6]).unwrap();
    let failing = device.host_kernel("failing", |_: &Grid, _: *mut u8| panic!("injected")).unwrap();
    let column = Rows { width_bytes: 1, height: 2, dst_pitch_bytes: 3, src_pitch_bytes: 1 };
    // SAFETY: the kernel touches no memory.
    unsafe { writer.launch(&failing, 1, (&x,)) }.unwrap();
    assert_refused(writer.sync(), ErrorKind::Execution, "injected");
    writer.write_2d(&x, &[1, 4], column).and(other.write_2d(&x + 2, &[3, 6], column)).unwrap();
    assert_eq!([0, 2, 3, 5].map(|at| other.get(&x + at).unwrap()), [1, 3, 4, 6]);
    assert_refused(other.get(&x + 1), ErrorKind::Execution, ELSEWHERE);
}
