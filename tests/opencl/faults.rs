//! The OpenCL backend on PoCL behind `shim.c`, which fails calls and counts references.

use std::process::Command;
use std::time::Duration;

use libloading::Library;
use opencl3::command_queue::enqueue_barrier_with_wait_list;
use opencl3::event::{create_user_event, release_event, set_user_event_status};
use vaddr::{Access, Device, ErrorKind, External, Properties, Rows};

use crate::common::faults::{Faulty, Retry, every_operation, fail_each_call};
use crate::common::{add_kernel, assert_conforms, assert_refused};
use crate::{in_child, is_child, open, specs, try_open};

const CL_MEM_OBJECT_ALLOCATION_FAILURE: i64 = -4;
const CL_OUT_OF_RESOURCES: i64 = -5;

pub struct Shim(Library);

impl Shim {
    fn variable(&self, name: &str) -> *mut i64 {
        // SAFETY: the shim's variables are all `int64_t`.
        unsafe { *self.0.get::<*mut i64>(format!("shim_{name}").as_bytes()).unwrap() }
    }

    pub fn set(&self, name: &str, value: i64) -> i64 {
        // SAFETY: only this thread uses the shim.
        unsafe { self.variable(name).replace(value) }
    }
}

impl Faulty for Shim {
    fn fail_call(&self, skipped: u64) {
        self.set("failure_code", CL_OUT_OF_RESOURCES);
        self.set("calls_until_failure", skipped as i64);
    }

    fn cancel_failure(&self) -> bool {
        self.set("calls_until_failure", -1) >= 0
    }

    fn live_objects(&self) -> u64 {
        // SAFETY: only this thread uses the shim.
        unsafe { *self.variable("live_objects") }.try_into().expect("something was released twice")
    }
}

/// Runs `body` in a process whose OpenCL library is the shim. Afterwards nothing may be left.
pub fn behind_shim(as_32_bit_gpu: bool, body: impl FnOnce(&Shim)) {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("shim.so");
    if !is_child() {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/opencl/shim.c");
        let flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", source, "-ldl", "-o"];
        assert!(Command::new("cc").args(flags).arg(&library).status().unwrap().success());
    }
    in_child(&[("OPENCL_DYLIB_PATH", library.as_os_str())], || {
        // SAFETY: the shim runs no code when it is loaded.
        let shim =
            Shim(unsafe { Library::new(std::env::var_os("OPENCL_DYLIB_PATH").unwrap()) }.unwrap());
        shim.set("pose_as_32_bit_gpu", as_32_bit_gpu.into());
        body(&shim);
        assert_eq!((shim.live_objects(), shim.set("staged_too_soon", 0)), (0, 0));
    });
}

#[test]
fn every_call_of_opening_and_compiling_can_fail() {
    behind_shim(false, |shim| {
        let source = "typedef int number; kernel void k(global number *p) { *p = 7; }";
        // The process keeps its first good list of devices, so this part needs no second try.
        let listed = (0..).find(|&call| {
            shim.fail_call(call);
            let listed = vaddr::devices()[1].devices.is_ok();
            shim.cancel_failure();
            listed
        });
        assert!(listed > Some(10));
        // The cache would count some failures as misses, and go on.
        let spec = specs().remove(0) + ",cache=off";
        let scenario = |retry: &Retry| {
            let device = retry.run(|| Device::open(&spec));
            assert_eq!(retry.run(|| device.compile(source, "", "k")).params().unwrap().len(), 1);
        };
        let (calls, errors) = fail_each_call(shim, scenario, || {});
        assert!(calls > 40 && errors == calls, "{calls} calls and {errors} errors");
    });
}

fn fail_every_operation(shim: &Shim) {
    let device = open("budget=64KiB");
    let add = add_kernel(&device).unwrap();
    let settle = || device.trim().unwrap();
    let (calls, errors) =
        fail_each_call(shim, |retry| every_operation(&device, &add, retry), settle);
    assert!(calls > 100 && errors > 50, "only {calls} calls and {errors} errors");
}

#[test]
fn every_call_of_every_operation_can_fail_on_a_cpu() {
    behind_shim(false, fail_every_operation);
}

#[test]
fn every_call_of_every_operation_can_fail_on_a_gpu() {
    behind_shim(true, fail_every_operation);
}

#[test]
fn a_32_bit_device_conforms() {
    behind_shim(true, |_| {
        assert_conforms(&try_open, 0);
        assert_refused(open("").allocate::<u8>(1 << 32), ErrorKind::TooLarge, "largest buffer");
    });
}

#[test]
fn a_gpu_that_spills_leaves_some_of_its_memory_to_others() {
    behind_shim(true, |_| {
        let [all, safe] = ["", "spill=on"].map(|options| open(options).stats().budget_bytes);
        assert_eq!(safe, all / 20 * 17);
    });
}

#[test]
fn a_buffer_that_fails_at_first_use_is_out_of_memory() {
    behind_shim(true, |shim| {
        let stream = open("").stream().unwrap();
        let before = shim.live_objects();
        for (status, name) in [
            (CL_MEM_OBJECT_ALLOCATION_FAILURE, "ALLOCATION_FAILURE"),
            (CL_OUT_OF_RESOURCES, "OUT_OF_RESOURCES"),
        ] {
            shim.set("command_status", status);
            assert_refused(stream.allocate::<u8>(4 << 20), ErrorKind::OutOfMemory, name);
        }
        shim.set("command_status", 0);
        assert_eq!((shim.live_objects(), stream.device().stats().reserved_bytes), (before, 0));
        assert_eq!(stream.get(&stream.upload(&[3]).unwrap()).unwrap(), 3);
    });
}

#[test]
fn out_of_resources_at_first_use_leads_to_trimming_compaction_and_spilling() {
    const MIB: usize = 1 << 20;
    behind_shim(true, |shim| {
        shim.set("memory_bytes", 8 << 20);
        let stream = open("spill=on").stream().unwrap();
        let device = stream.device();
        drop([(); 2].map(|()| stream.allocate::<u8>(3 * MIB).unwrap()));
        drop(device.allocate::<u8>(7 * MIB).unwrap());
        assert_eq!((device.stats().driver_frees, device.stats().spilled_bytes), (2, 0));
        device.trim().unwrap();
        // Larger ones would each have a block of their own, and leave no gaps.
        let small: Vec<_> =
            (0..128).map(|tag| stream.upload(&[tag as u8; MIB / 16]).unwrap()).collect();
        let kept: Vec<_> = small.into_iter().step_by(2).collect();
        let large = [3, 5].map(|len| device.allocate::<u8>(len * MIB).unwrap());
        let stats = device.stats();
        assert!(stats.moved_bytes > 0 && stats.spilled_bytes > 0, "{stats:?}");
        assert!(stats.peak_reserved_bytes <= 8 << 20);
        drop(large);
        for (index, kept) in kept.iter().enumerate() {
            assert_eq!(stream.get(kept + 9).unwrap(), 2 * index as u8);
        }
    });
}

#[test]
fn fills_and_copies_are_split_at_a_gibibyte() {
    const LEN: usize = (1 << 28) + 5;
    behind_shim(false, |shim| {
        let stream = open("").stream().unwrap();
        let [x, y] = [(); 2].map(|()| stream.allocate::<u32>(LEN + 2).unwrap());
        stream.set(&y, 9).and(stream.set(&y + LEN + 1, 9)).unwrap();
        stream.fill(&x + 1, 0x0102_0304, LEN).and(stream.set(&x + LEN - 1, 7)).unwrap();
        stream.copy(&y + 1, &x + 1, LEN).unwrap();
        let v = 0x0102_0304;
        assert_eq!(stream.read_vec(&y, 2).unwrap(), [9, v]);
        assert_eq!(stream.read_vec(&y + LEN - 6, 8).unwrap(), [v, v, v, v, v, 7, v, 9]);
        assert_eq!(shim.set("longest_command", 0), 1 << 30);

        shim.fail_call(1);
        stream.fill(&x + 1, 0, LEN).unwrap();
        assert_refused(stream.sync(), ErrorKind::Execution, "broke off");
    });
}

#[test]
fn a_blocking_write_reports_its_own_failure() {
    behind_shim(false, |shim| {
        let stream = open("").stream().unwrap();
        let x = stream.allocate::<u8>(8).unwrap();
        shim.set("command_status", CL_OUT_OF_RESOURCES);
        assert_refused(stream.write(&x, &[1; 8]), ErrorKind::Execution, "clEnqueueWriteBuffer");
        shim.set("command_status", 0);
        stream.sync().unwrap();
    });
}

#[test]
fn a_queued_failure_surfaces_once_however_much_follows_it() {
    behind_shim(false, |shim| {
        let stream = open("").stream().unwrap();
        let x = stream.allocate::<u8>(8).unwrap();
        for following in [0, 5000] {
            shim.set("command_status", CL_OUT_OF_RESOURCES);
            stream.copy(&x, &x + 4, 4).unwrap();
            shim.set("command_status", 0);
            (0..following).for_each(|_| stream.fill(&x, 1, 8).unwrap());
            assert_refused(stream.sync(), ErrorKind::Execution, "clEnqueueCopyBuffer");
            stream.sync().unwrap();
        }
    });
}

#[test]
fn every_call_of_adoption_can_fail() {
    behind_shim(false, |shim| {
        let owner = open("").stream().unwrap();
        let x = owner.upload(&[5u8]).unwrap();
        let pinned = owner.pin(&x, 1, Access::Read).unwrap();
        let Properties { raw_context, raw_device, .. } = *owner.device().properties();
        // SAFETY: the owner keeps all four objects alive, and does nothing meanwhile.
        let scenario = |retry: &Retry| unsafe {
            let device = retry.run(|| Device::adopt_opencl(raw_context, raw_device, ""));
            let stream = retry.run(|| device.adopt_stream(pinned.queue()));
            let addr = retry.run(|| device.adopt(External::ClMem(pinned.buffer())));
            assert_eq!(retry.run(|| stream.get(addr + pinned.offset())), 5);
        };
        let (calls, errors) = fail_each_call(shim, scenario, || {});
        assert!(calls > 30 && errors > 30, "only {calls} calls and {errors} errors");
    });
}

#[test]
fn transfers_behind_a_callback_get_their_bytes_on_intels_newer_gpus() {
    behind_shim(true, |_| {
        let device = open("");
        let [stream, other] = [(); 2].map(|()| device.stream().unwrap());
        let x = stream.upload(&[0u8; 4]).unwrap();
        let rows = Rows { width_bytes: 1, height: 2, dst_pitch_bytes: 2, src_pitch_bytes: 2 };
        let block = |value| {
            let pause = || {
                std::thread::sleep(Duration::from_millis(50));
                Ok(())
            };
            stream.call(pause).and_then(|()| stream.fill(&x + 3, value, 1)).unwrap();
        };
        block(1);
        stream.write(&x, &[5, 6]).unwrap();
        block(2);
        stream.write_2d(&x, &[7, 0, 8], rows).unwrap();
        block(3);
        assert_eq!(stream.read_vec(&x, 4).unwrap(), [7, 6, 8, 3]);
        // This stream is blocked only through the other.
        block(4);
        let mut found = [0; 3];
        other.read_2d(&mut found, &x + 1, rows).unwrap();
        assert_eq!(found, [6, 0, 4]);
    });
}

#[test]
fn a_read_behind_the_users_own_event_gets_its_bytes_on_intels_newer_gpus() {
    behind_shim(true, |_| {
        let stream = open("").stream().unwrap();
        let (device, x) = (stream.device(), stream.upload(&[9u8]).unwrap());
        let (buffer, queue) = (device.host_buffer(1).unwrap(), stream.raw_queue().as_ptr());
        let gate = create_user_event(device.properties().raw_context.as_ptr()).unwrap();
        // SAFETY: the queue and the event are live, and each event is released once.
        let read = unsafe {
            let barrier = enqueue_barrier_with_wait_list(queue, 1, &gate).unwrap();
            let read = stream.read_async(buffer, &x).unwrap();
            set_user_event_status(gate, 0).unwrap();
            [gate, barrier].into_iter().try_for_each(|event| release_event(event)).unwrap();
            read
        };
        assert_eq!(*read.wait().unwrap(), [9]);
    });
}

#[test]
fn a_time_of_zero_is_an_error() {
    behind_shim(false, |shim| {
        let stream = open("").stream().unwrap();
        let [start, end] = [(); 2].map(|()| stream.record_timed().unwrap());
        end.elapsed_since(&start).unwrap();
        shim.set("has_no_clock", 1);
        assert_refused(end.elapsed_since(&start), ErrorKind::Driver, "gave 0 as the time");
    });
}

#[test]
fn a_launch_in_pieces_is_refused_whole_or_reports_its_failure() {
    behind_shim(false, |shim| {
        const LEN: usize = 64 << 10;
        let device = open("budget=128KiB,spill=on");
        let add = device
            .compile("kernel void k(global int *p) { p[get_global_id(0)] += 1; }", "", "k")
            .unwrap();
        let (mut refused, mut broken_off) = (0, 0);
        for skipped in (0..).map(|it| it * it) {
            let stream = device.stream().unwrap();
            let flat = stream.upload(&vec![1; LEN]).unwrap();
            shim.fail_call(skipped);
            // SAFETY: there is an element for each work-item.
            let launched =
                unsafe { stream.launch(&add, vaddr::Grid::new(LEN).with_local(64), (&flat,)) };
            let has_passed = shim.cancel_failure();
            let synced = stream.sync();
            // Another stream must learn of the failure too, or else see all of the launch or none.
            match device.stream().unwrap().read_vec(&flat, LEN) {
                Ok(values) => {
                    assert!(values == vec![1 + i32::from(launched.is_ok()); LEN], "{skipped}")
                }
                Err(_) => assert!(launched.is_ok() && synced.is_err(), "{skipped}"),
            }
            refused += usize::from(launched.is_err());
            broken_off += usize::from(synced.is_err());
            if has_passed {
                break;
            }
        }
        assert!(refused > 0 && broken_off > 0, "{refused} and {broken_off}");
    });
}
