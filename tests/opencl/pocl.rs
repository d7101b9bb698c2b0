//! Tests that need PoCL's speed, threads or devices.

use std::thread;

use opencl3::command_queue::enqueue_barrier_with_wait_list;
use opencl3::event::{CL_COMPLETE, create_user_event, release_event, set_user_event_status};
use proptest::test_runner::TestRunner;
use vaddr::{Arg, Device, ErrorKind, Grid};

use crate::common::{
    add_kernel, assert_conforms, assert_refused, items, model, seeded, stress, windows,
};
use crate::{in_child, open, specs};

#[test]
fn two_devices_and_their_sub_devices_conform() {
    in_child(
        &[("POCL_DEVICES", "pthread pthread".as_ref()), ("POCL_MAX_PTHREAD_COUNT", "2".as_ref())],
        || {
            // The first query of the process, from several threads at once.
            let found = thread::scope(|scope| {
                [(); 4].map(|()| scope.spawn(specs)).map(|query| query.join().unwrap())
            });
            assert!(found.iter().all(|specs| specs.len() == 2), "{found:?}");
            let [first, second] = [&found[0][0], &found[0][1]];
            for pair in
                [[first.clone(), second.clone()], [format!("{first}.1"), format!("{first}.0")]]
            {
                // The suite's first device is one of the pair, and its other devices are the other.
                let opened = std::cell::Cell::new(0);
                let open =
                    |options: &str| Device::open(&format!("{},{options}", pair[opened.replace(1)]));
                assert_conforms(&open, 0);
            }
            let [to, from] = [0, 1]
                .map(|part| Device::open(&format!("{first}.{part}")).unwrap().stream().unwrap());
            let (x, y) = (from.upload(&[1, 2, 3]).unwrap(), to.allocate::<i32>(2).unwrap());
            to.copy_from_async(&y, &from, &x + 1, 2).unwrap();
            assert_eq!(
                (to.read_vec(&y, 2).unwrap(), to.device().stats().staging_bytes),
                (vec![2, 3], 0)
            );
            assert_refused(
                Device::open(&format!("{first}.2")),
                ErrorKind::NoDevice,
                "has 2 sub-devices",
            );
            assert_refused(
                Device::open("opencl:99"),
                ErrorKind::NoDevice,
                "the last OpenCL device",
            );
        },
    );
}

#[test]
fn follows_the_model() {
    for options in ["", "pool=off", "budget=200KiB,max-buffer=100000"] {
        let device = open(options);
        let add = add_kernel(&device).unwrap();
        let run = |steps| {
            model::run(&device, &add, steps);
            Ok(())
        };
        TestRunner::new(seeded(40)).run(&model::steps(150), run).unwrap();
    }
}

#[test]
fn windows_follow_a_byte_array() {
    for (options, streams) in [("max-buffer=100000", 1), ("budget=300KiB,spill=on", 3)] {
        let device = open(options);
        let (add, spills) = (&add_kernel(&device).unwrap(), options.contains("spill"));
        let setup = windows::Setup {
            device: &device,
            add,
            spills,
            host_budget: None,
            streams,
            scale: 1,
            driver: None,
        };
        let run = |steps| {
            windows::run(setup, steps);
            Ok(())
        };
        TestRunner::new(seeded(15)).run(&windows::steps(80), run).unwrap();
    }
}

#[test]
fn threads_share_a_device() {
    stress::run(&open("budget=256KiB"), 500);
    stress::run(&open("budget=12KiB,spill=on"), 200);
}

/// A wrapper around such a kernel goes wrong only with many items on several workers.
#[test]
fn local_arrays_are_right_for_millions_of_items() {
    const LEN: usize = 1 << 22;
    let source = "
        #define REVERSE(T) kernel void reverse_##T(global const T *in, global T *const out, local T *spare) { \
            local T tile[64]; size_t l = get_local_id(0), i = get_global_id(0); \
            tile[l] = in[i]; barrier(CLK_LOCAL_MEM_FENCE); \
            spare[l] = tile[63 - l]; barrier(CLK_LOCAL_MEM_FENCE); out[i] = spare[l ^ 1]; }
        REVERSE(uint)";
    let device = open("");
    let (stream, kernel) =
        (device.stream().unwrap(), device.compile(source, "", "reverse_uint").unwrap());
    let input = stream.upload(&(0..=LEN as u32).collect::<Vec<_>>()).unwrap();
    let output = stream.allocate::<u32>(LEN + 3).unwrap();
    for _ in 0..3 {
        stream.fill(&output, 0, LEN + 3).unwrap();
        let args = (&input + 1, &output + 3, Arg::local::<u32>(64));
        // SAFETY: both pointers have `LEN` elements.
        unsafe { stream.launch(&kernel, Grid::new([LEN]).with_local([64]), args) }.unwrap();
        let found = stream.read_vec(&output + 3, LEN).unwrap();
        assert_eq!((0..LEN).filter(|&i| found[i] != 1 + (i as u32 ^ 62)).count(), 0);
    }
}

#[test]
fn offsets_beyond_four_gibibytes_reach_the_kernel() {
    const FAR: usize = (1 << 32) + 13;
    // Only the pages that are touched cost memory.
    in_child(&[], || {
        let device = open("budget=8GiB");
        let (stream, add) = (device.stream().unwrap(), add_kernel(&device).unwrap());
        let x = device.allocate::<u8>(FAR + 4).expect("this needs a machine with over 16 GiB");
        stream.write(&x + 13, &[1, 2, 3, 4]).unwrap();
        stream.copy(&x + FAR, &x + 13, 4).unwrap();
        stream.fill(&x + FAR + 3, 9, 1).unwrap();
        // SAFETY: there are four bytes.
        unsafe { stream.launch(&add, items(4), (10u8, &x + FAR)) }.unwrap();
        assert_eq!(stream.read_vec(&x + FAR, 4).unwrap(), [11, 12, 13, 19]);
        assert_eq!(stream.read_vec(&x + 13, 4).unwrap(), [1, 2, 3, 4]);
    });
}

#[test]
fn a_collective_comes_after_the_owners_work_on_an_adopted_queue() {
    for is_one_device in [true, false] {
        let device = open("");
        let (other, theirs) =
            (if is_one_device { device.clone() } else { open("") }, device.stream().unwrap());
        // SAFETY: the queue is live.
        let adopted = unsafe { device.adopt_stream(theirs.raw_queue()) }.unwrap();
        let streams = [adopted, other.stream().unwrap(), other.stream().unwrap()];
        let all = streams.each_ref().map(|stream| stream.upload(&[1u8; 9]).unwrap());
        let (group, gate) = (
            vaddr::Group::new(&streams).unwrap(),
            create_user_event(device.properties().raw_context.as_ptr()).unwrap(),
        );
        // SAFETY: the queue and the event are live, and the barrier's event is released once.
        unsafe {
            release_event(
                enqueue_barrier_with_wait_list(theirs.raw_queue().as_ptr(), 1, &gate).unwrap(),
            )
        }
        .unwrap();
        group.broadcast(&all.each_ref(), 9, 0).unwrap();
        let arrived = streams[2].record().unwrap();
        thread::sleep(std::time::Duration::from_millis(50));
        let overtook = arrived.is_done().unwrap();
        set_user_event_status(gate, CL_COMPLETE).unwrap();
        assert!(!overtook && arrived.wait().is_ok());
    }
}

#[test]
fn a_stalled_read_sees_the_old_data_after_free_and_reuse() {
    // With no other space in the budget, the busy space is reused.
    let device = open("budget=512");
    let (first, second) = (device.stream().unwrap(), device.stream().unwrap());
    let (old, buffer) = (device.allocate::<u32>(100).unwrap(), device.host_buffer(100).unwrap());
    first.fill(&old, 1, 100).unwrap();
    let gate = create_user_event(device.properties().raw_context.as_ptr()).unwrap();
    // SAFETY: the queue and the event are live, and the barrier's event is released once.
    unsafe {
        release_event(enqueue_barrier_with_wait_list(first.raw_queue().as_ptr(), 1, &gate).unwrap())
    }
    .unwrap();
    let read = first.read_async(buffer, &old).unwrap();
    drop(old);
    let new = device.allocate::<u32>(100).unwrap();
    second.fill(&new, 2, 100).unwrap();
    let filled = second.record().unwrap();
    thread::sleep(std::time::Duration::from_millis(50));
    let overtook = filled.is_done().unwrap();
    set_user_event_status(gate, CL_COMPLETE).unwrap();
    assert!(!overtook);
    assert_eq!(*read.wait().unwrap(), [1; 100]);
    assert_eq!(second.read_vec(&new, 100).unwrap(), [2; 100]);
    // SAFETY: this is the one reference.
    unsafe { release_event(gate) }.unwrap();
}

#[test]
fn build_errors_have_the_users_line_numbers() {
    let source =
        "#if 1\n#define A\n#endif\nkernel void k(global int *p) {\n  p[0] = undeclared;\n}";
    assert_refused(open("").compile(source, "", "k"), ErrorKind::Build, ":5:10: use of undeclared");
    assert_refused(
        open("").compile("kernel void k() {}", "-no-such-option", "k"),
        ErrorKind::Build,
        "options",
    );
}

#[test]
fn threads_share_the_basic_device() {
    in_child(&[("POCL_DEVICES", "basic".as_ref())], || {
        let device = open("");
        let churn = || (0..2000).all(|_| device.host_buffer::<u8>(64).unwrap().is_page_locked());
        assert_eq!(
            thread::scope(|scope| [(); 4].map(|()| scope.spawn(churn)).map(|t| t.join().unwrap())),
            [true; 4]
        );
    });
}

#[test]
fn a_sampler_behind_a_typedef_is_refused() {
    let source = "typedef sampler_t S; kernel void k(S s) {}";
    assert_refused(open("").compile(source, "", "k"), ErrorKind::Unsupported, "`sampler_t`");
}

#[test]
fn guards_find_an_overrun() {
    crate::common::assert_guards_find_an_overrun(&open("guard=on"));
}

#[test]
fn every_reduction_runs_beside_the_cpu_and_real_pointers() {
    let devices = [open(""), Device::open("cpu").unwrap(), open("pointers=real")];
    crate::common::groups::assert_every_reduction(&devices.map(|device| device.stream().unwrap()));
}

#[test]
fn a_trace_has_the_moves() {
    crate::common::traces::assert_traces_paging(crate::try_open);
}

/// The rows of the first shape lie in one block, and are too many to be packed at once.
#[test]
fn rows_are_right_within_one_buffer_and_across_segments() {
    let (device, mut random) = (Device::open("opencl").unwrap(), fastrand::Rng::with_seed(9));
    let stream = device.stream().unwrap();
    for round in 0..40 {
        let (width, height) =
            if round == 0 { (100, 50_000) } else { (random.usize(1..40), random.usize(2..300)) };
        let [to, from] = [(); 2].map(|()| width + random.usize(..20));
        let (middle, len) = (height * to, height * (to + from));
        let mut model = Vec::from_iter((0..len).map(|_| random.u8(..)));
        let memory = device.reserve::<u8>(len).unwrap();
        let mut ends = Vec::from_iter((0..round % 7).map(|_| random.usize(..len)).chain([0, len]));
        ends.sort();
        // Each write that lies before the last makes a segment of its own.
        ends.windows(2)
            .rev()
            .for_each(|it| stream.write(&memory + it[0], &model[it[0]..it[1]]).unwrap());
        let rows = |to: usize, from: usize| vaddr::Rows {
            width_bytes: width as u64,
            height: height as u64,
            dst_pitch_bytes: to as u64,
            src_pitch_bytes: from as u64,
        };
        let (given, mut found) =
            (Vec::from_iter((0..width * height).map(|_| random.u8(..))), vec![0; width * height]);
        stream.write_2d(&memory + middle, &given, rows(from, width)).unwrap();
        stream.copy_2d(&memory, &memory + middle, rows(to, from)).unwrap();
        stream.read_2d(&mut found, &memory, rows(width, to)).unwrap();
        for (row, bytes) in given.chunks(width).enumerate() {
            model[row * to..][..width].copy_from_slice(bytes);
            model[middle + row * from..][..width].copy_from_slice(bytes);
        }
        assert!(found == given && stream.read_vec(&memory, len).unwrap() == model, "round {round}");
    }
}
