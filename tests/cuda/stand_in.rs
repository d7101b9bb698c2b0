//! Cases that only the stand-in driver can show: failures, leaks, two GPUs, and drivers that are unfit.

use std::ffi::{CString, c_char, c_long};
use std::ptr;

use cudarc::driver::sys;
use vaddr::{Device, ErrorKind, External, RawHandle};

use crate::any_driver::interop::{Runtime, current_context};
use crate::common::faults::{Faulty, Retry, every_operation, fail_each_call};
use crate::common::{add_kernel, assert_conforms, assert_refused};
use crate::{DRIVER, open, start_again, try_open, wheels, with_driver, with_driver_behind};

struct StandIn;

impl StandIn {
    /// # Safety
    ///
    /// `Function` is the control's type.
    unsafe fn control<Function: Copy>(name: &str) -> Function {
        // SAFETY: the caller vouches for the type.
        *unsafe { sys::culib().get(format!("stand_in_{name}").as_str()) }.unwrap()
    }

    fn swap_failure(skipped: c_long) -> c_long {
        // SAFETY: that is its type.
        unsafe { Self::control::<extern "C" fn(c_long) -> c_long>("fail_call")(skipped) }
    }

    /// Makes the next call that can fail return this code.
    fn fail_next_with(code: c_long) {
        // SAFETY: that is its type.
        unsafe { Self::control::<extern "C" fn(c_long)>("fail_with")(code) };
        Self::swap_failure(0);
    }

    fn compilations() -> c_long {
        // SAFETY: that is its type.
        unsafe { Self::control::<extern "C" fn() -> c_long>("compilations")() }
    }

    fn calls(function: &str) -> c_long {
        let function = CString::new(function).unwrap();
        // SAFETY: that is its type.
        unsafe {
            Self::control::<extern "C" fn(*const c_char) -> c_long>("calls")(function.as_ptr())
        }
    }
}

impl Faulty for StandIn {
    fn fail_call(&self, skipped: u64) {
        Self::swap_failure(skipped as c_long);
    }

    fn cancel_failure(&self) -> bool {
        Self::swap_failure(-1) >= 0
    }

    fn live_objects(&self) -> u64 {
        // SAFETY: that is their type.
        let count = |name| unsafe { Self::control::<extern "C" fn() -> c_long>(name)() };
        (count("live_objects") + count("live_programs")) as u64
    }
}

fn assert_absent(prefix: &[&str], reason: &str) {
    with_driver_behind(prefix, || {
        let listing = vaddr::devices().into_iter().find(|listing| listing.kind == "cuda").unwrap();
        assert_refused(listing.devices, ErrorKind::NoDevice, reason);
        assert_refused(try_open(""), ErrorKind::NoDevice, reason);
    });
}

#[test]
fn an_old_driver_is_a_reason() {
    assert_absent(
        &["env", "STAND_IN_DRIVER_VERSION=10020"],
        "it has CUDA 10.2, and CUDA 11.4 is needed",
    );
}

#[test]
fn a_driver_without_a_function_is_a_reason() {
    let first = r#"LD_LIBRARY_PATH=$VADDR_STAND_IN/incomplete:$LD_LIBRARY_PATH exec "$@""#;
    assert_absent(&["sh", "-c", first, "sh"], "too old: no cuCtxEnablePeerAccess");
}

#[test]
fn a_driver_that_does_not_start_is_a_reason() {
    assert_absent(&["env", "STAND_IN_INIT_RESULT=100"], "cuInit failed with CUDA_ERROR_NO_DEVICE");
}

#[test]
fn a_driver_without_devices_is_a_reason() {
    assert_absent(&["env", "STAND_IN_DEVICES=0"], "has no device");
}

#[test]
fn listing_creates_no_context() {
    with_driver(|| {
        let found = vaddr::devices().remove(2).devices.unwrap();
        assert_eq!(
            found.iter().map(|device| &*device.spec).collect::<Vec<_>>(),
            ["cuda:0", "cuda:1"]
        );
        assert_eq!(found[1].properties.driver, "CUDA 12.9, compute capability 9.0");
        assert_eq!(StandIn::calls("cuDevicePrimaryCtxRetain"), 0);
        assert_refused(
            Device::open("cuda:2"),
            ErrorKind::NoDevice,
            "the last CUDA device is cuda:1",
        );
        assert_refused(Device::open("cuda:0.0"), ErrorKind::NoDevice, "no sub-devices");
    });
}

#[test]
fn a_later_device_takes_its_kernels_from_the_cache() {
    with_driver(|| {
        let (cache, headers) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let portable = "#include \"step.h\"\nkernel void k(global int *p) { *p = STEP; }";
        // The stand-in builds CUDA C for the host without the options, so only NVRTC may see this header.
        let cuda_c = "#ifdef __NVCC_DIAG_PRAGMA_SUPPORT__\n#include \"step.h\"\n#endif\n__global__ void k(int *p) { *p = 1; }";
        // The result, and whether NVRTC ran.
        let start = |source| {
            let stream =
                try_open(&format!("cache={}", cache.path().display())).unwrap().stream().unwrap();
            let (before, out) = (StandIn::compilations(), stream.upload(&[0]).unwrap());
            let kernel = stream
                .device()
                .compile(source, &format!("-I{}", headers.path().display()), "k")
                .unwrap();
            // SAFETY: the kernel writes one element.
            unsafe { stream.launch(&kernel, 1, (&out,)) }.unwrap();
            (stream.get(&out).unwrap(), StandIn::compilations() > before)
        };
        for step in [3, 4] {
            std::fs::write(headers.path().join("step.h"), format!("#define STEP {step}\n"))
                .unwrap();
            for (source, result) in [(portable, step), (cuda_c, 1)] {
                assert_eq!(
                    [start(source), start(source)],
                    [(result, true), (result, false)],
                    "{source}"
                );
            }
        }
    });
}

#[test]
fn code_from_an_edited_header_is_not_cached_under_the_old_one() {
    with_driver(|| {
        let (cache, headers) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        // As above, only NVRTC may see the header.
        let source =
            "#ifdef __NVCC_DIAG_PRAGMA_SUPPORT__\n#include \"type.h\"\n#else\n#define T int\n#endif
            __global__ void first(T) {} __global__ void second(T) {}";
        let define = |name| {
            std::fs::write(headers.path().join("type.h"), format!("#define T {name}\n")).unwrap()
        };
        let open = || try_open(&format!("cache={}", cache.path().display())).unwrap();
        let compile = |device: &Device, name| {
            device.compile(source, &format!("-I{}", headers.path().display()), name)
        };
        define("int");
        let device = open();
        let expected = compile(&device, "first").unwrap().params().unwrap()[0].kind;
        define("double");
        let _ = compile(&device, "second");
        define("int");
        assert_eq!(compile(&open(), "second").unwrap().params().unwrap()[0].kind, expected);
    });
}

fn dropping(handles: impl Send + 'static) -> impl FnOnce() -> vaddr::Result<()> + Send + 'static {
    move || {
        drop(handles);
        Ok(())
    }
}

/// The stand-in, like a real driver's releases, blocks while a callback runs.
#[test]
fn a_callback_may_drop_the_last_handles() {
    with_driver_behind(&["timeout", "120"], || {
        let (device, stream) = open();
        let handles = (device.host_buffer::<u8>(8).unwrap(), stream.record().unwrap());
        stream.call(dropping(handles)).and_then(|()| stream.sync()).unwrap();

        let (last, other) = (stream.upload(&[1]).unwrap(), open().1);
        drop(add_kernel(&device).unwrap());
        stream.call(dropping(last)).unwrap();
        other.wait_for(&stream.record().unwrap()).unwrap();
        drop((stream, device));
        other.sync().unwrap();
        drop(other);
        while StandIn.live_objects() > 0 {
            std::thread::yield_now();
        }
    });
}

#[test]
fn a_gpu_newer_than_nvrtc_gets_ptx() {
    with_driver_behind(&["env", "STAND_IN_ARCHITECTURE=990"], || {
        let (device, stream) = open();
        let x = stream.upload(&[1u8]).unwrap();
        // SAFETY: there is one byte.
        unsafe { stream.launch(&add_kernel(&device).unwrap(), 1, (2u8, &x)) }.unwrap();
        assert_eq!(stream.get(&x).unwrap(), 3);
    });
}

#[test]
fn a_gpu_older_than_nvrtc_is_refused_at_compile() {
    with_driver_behind(&["env", "STAND_IN_ARCHITECTURE=35"], || {
        assert_refused(add_kernel(&open().0), ErrorKind::Unsupported, "sm_35");
    });
}

#[test]
fn the_stand_in_notices_misuse() {
    if std::env::var_os(DRIVER).is_none() {
        let output = start_again(&[]);
        let stderr = String::from_utf8_lossy(&output.stderr);
        return assert!(
            !output.status.success() && stderr.contains("not of the current context"),
            "{stderr}"
        );
    }
    let (first, second) = (Runtime::start(0), Runtime::start(1));
    first.read(second.memory, 1);
}

#[test]
fn two_gpus_conform_and_leave_a_callers_context_current() {
    with_driver(|| {
        let runtime = Runtime::start(1);
        let (callers, opened) = (current_context(), std::cell::Cell::new(0));
        assert_conforms(
            &|options| Device::open(&format!("cuda:{},{options}", opened.replace(1))),
            1,
        );
        assert_eq!(current_context(), callers);
        assert!(StandIn::calls("cuMemcpyPeerAsync") > 0);
        assert_eq!(
            StandIn::calls("cuCtxEnablePeerAccess"),
            4,
            "once from the first device, and from each of three others"
        );

        let device = open().0;
        // SAFETY: both are refused.
        unsafe {
            assert_refused(
                device.adopt(runtime.lend(0, 8)),
                ErrorKind::Foreign,
                "memory of cuda:1",
            );
            let stream = RawHandle::from_ptr(runtime.stream);
            assert_refused(device.adopt_stream(stream), ErrorKind::Foreign, "primary context");
        }
        drop((device, runtime));
        assert_eq!((current_context(), StandIn.live_objects()), (ptr::null_mut(), 0));
    });
}

#[test]
fn a_peer_copy_is_ordered_on_both_devices_and_never_waits() {
    with_driver(|| {
        let [a, b] = ["cuda:0", "cuda:1"].map(|spec| Device::open(spec).unwrap());
        let [writer, source, overwriter] = [(); 3].map(|()| a.stream().unwrap());
        let [filler, copier, reader] = [(); 3].map(|()| b.stream().unwrap());
        let (from, to) = (writer.upload(&[0u8; 8]).unwrap(), filler.upload(&[0u8; 8]).unwrap());
        let waits = || StandIn::calls("cuStreamSynchronize") + StandIn::calls("cuEventSynchronize");
        let before = waits();
        writer.fill(&from, 1, 8).unwrap();
        filler.fill(&to, 2, 8).unwrap();
        copier.copy_from(&to + 1, &source, &from + 2, 6).unwrap();
        overwriter.fill(&from, 3, 8).unwrap();
        reader.wait_for(&overwriter.record().unwrap()).unwrap();
        assert_eq!(waits(), before);
        assert_eq!(reader.read_vec(&to, 8).unwrap(), [2, 1, 1, 1, 1, 1, 1, 2]);

        // Opposite copies take the two devices' locks in one order.
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..2000).for_each(|_| source.copy_from(&from, &copier, &to, 1).unwrap())
            });
            (0..2000).for_each(|_| copier.copy_from(&to + 7, &source, &from + 7, 1).unwrap());
        });
        assert_eq!((writer.get(&from).unwrap(), filler.get(&to + 7).unwrap()), (2, 3));
    });
}

#[test]
fn a_warm_pool_and_a_cached_kernel_make_no_driver_call() {
    with_driver(|| {
        let device = open().0;
        for len in (0..1000).map(|step| step * 1000) {
            drop((device.allocate::<u8>(len).unwrap(), add_kernel(&device).unwrap()));
        }
        let calls = ["cuMemAlloc_v2", "cuMemFree_v2", "cuModuleLoadDataEx"].map(StandIn::calls);
        assert_eq!(calls, [1, 0, 1]);
        let source = "__global__ void a() {} __global__ void b() {}";
        let _kernels = ["a", "b"].map(|name| device.compile(source, "", name).unwrap());
        assert_eq!(StandIn::calls("cuModuleLoadDataEx"), 2, "one source has one module");
    });
}

#[test]
fn the_drivers_shortage_is_out_of_memory() {
    with_driver(|| {
        let (device, stream) = open();
        let _elsewhere = try_open("").unwrap().allocate::<u8>(900 << 20).unwrap();
        assert_refused(
            device.allocate::<u8>(200 << 20),
            ErrorKind::OutOfMemory,
            "CUDA_ERROR_OUT_OF_MEMORY",
        );
        assert_eq!(stream.get(&stream.upload(&[3]).unwrap()).unwrap(), 3);
        assert!(device.host_buffer::<u8>(100).unwrap().is_page_locked());
        assert!(!device.host_buffer::<u8>(2 << 30).unwrap().is_page_locked());
    });
}

#[test]
fn a_fault_in_a_kernel_is_reported_and_everything_is_still_released() {
    with_driver(|| {
        let (device, stream) = open();
        let trap =
            device.compile("__global__ void trap(int *p) { __trap(); }", "", "trap").unwrap();
        let x = stream.upload(&[1]).unwrap();
        // SAFETY: the kernel touches no memory.
        unsafe { stream.launch(&trap, 1, (&x,)) }.unwrap();
        let (event, (sender, receiver)) = (stream.record().unwrap(), std::sync::mpsc::channel());
        stream.call(move || sender.send(()).or(Ok(()))).unwrap();
        assert_refused(stream.sync(), ErrorKind::Execution, "CUDA_ERROR_LAUNCH_FAILED");
        assert_eq!(receiver.try_recv(), Ok(()), "the callback did not run");
        assert_refused(stream.get(&x), ErrorKind::Execution, "context is lost");
        assert!(event.is_done().unwrap());
        drop((event, x, trap, stream, device));
        assert_eq!(StandIn.live_objects(), 0);
    });
}

/// Each result in NVIDIA's `cuda.h`, with its name and the comment in front of it.
fn documented_results() -> Vec<(c_long, String, String)> {
    let header = std::fs::read_to_string(wheels("nvidia/cuda_runtime/include/cuda.h")).unwrap();
    let list =
        header.split("enum cudaError_enum").nth(1).unwrap().split("} CUresult").next().unwrap();
    let parse = |entry: &str| {
        let (comment, definition) = entry.split_once("*/").unwrap();
        let (name, code) = definition.split_once('=').unwrap();
        let words: Vec<&str> = comment.split_whitespace().filter(|&word| word != "*").collect();
        (
            code.trim().trim_end_matches(',').parse().unwrap(),
            name.trim().to_owned(),
            words.join(" "),
        )
    };
    list.split("/**").skip(1).map(parse).collect()
}

#[test]
fn exactly_the_results_that_end_a_context_are_execution_errors() {
    const FATAL: [&str; 5] = [
        "must be terminated",
        "cannot be used anymore",
        "has been destroyed",
        "uncorrectable",
        "shutting down",
    ];
    with_driver(|| {
        let (device, mut fatal) = (open().0, 0);
        for (code, name, comment) in documented_results().into_iter().skip(1) {
            StandIn::fail_next_with(code);
            let is_lost = device.stream().unwrap_err().kind() == ErrorKind::Execution;
            assert_eq!(
                is_lost,
                FATAL.iter().any(|words| comment.contains(words)),
                "{name}: {comment}"
            );
            fatal += u32::from(is_lost);
        }
        assert_eq!(fatal, 17);
    });
}

#[test]
fn a_result_of_a_later_driver_is_an_error_with_its_code() {
    with_driver(|| {
        let (device, stream) = open();
        let x = stream.upload(&[5u8]).unwrap();
        // In a gap of the known codes, beyond them, and negative as an `int`.
        for code in [99, 1000, 65_536, -1] {
            let calls: [&dyn Fn() -> vaddr::Result<()>; 3] =
                [&|| device.stream().map(drop), &|| stream.fill(&x, 1, 1), &|| {
                    stream.call(|| Ok(()))
                }];
            for call in calls {
                StandIn::fail_next_with(code.into());
                let error = call().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Driver, "{error}");
                assert_eq!(error.driver_call().unwrap().1, code, "{error}");
            }
        }
        assert_eq!(stream.get(&x).unwrap(), 5);
    });
}

#[test]
fn a_start_with_a_result_of_a_later_driver_is_a_reason() {
    assert_absent(&["env", "STAND_IN_INIT_RESULT=4242"], "4242");
}

#[test]
fn a_fill_that_breaks_off_fails_as_queued_work() {
    with_driver(|| {
        let stream = open().1;
        let x = stream.upload(&[0.0f64; 4]).unwrap();
        StandIn.fail_call(0);
        assert_refused(stream.fill(&x, 0.1, 4), ErrorKind::Driver, "cuMemsetD2D32Async");
        assert_eq!(stream.read_vec(&x, 4).unwrap(), [0.0; 4]);
        StandIn.fail_call(1);
        stream.fill(&x, 0.1, 4).unwrap();
        assert_refused(stream.sync(), ErrorKind::Execution, "a fill broke off");
        stream.sync().unwrap();
    });
}

#[test]
fn every_call_of_every_operation_can_fail() {
    with_driver(|| {
        let device = try_open("budget=64KiB").unwrap();
        let (add, settle) = (add_kernel(&device).unwrap(), || device.trim().unwrap());
        let (calls, errors) =
            fail_each_call(&StandIn, |retry| every_operation(&device, &add, retry), settle);
        assert!(calls > 100 && errors > 50, "only {calls} calls and {errors} errors");
    });
}

#[test]
fn every_call_of_opening_compiling_adopting_and_peer_copies_can_fail() {
    with_driver(|| {
        let runtime = Runtime::start(0);
        runtime.fill(runtime.memory, 9, 8);
        let scenario = |retry: &Retry| {
            let [a, b] = ["cuda:0", "cuda:1"].map(|spec| retry.run(|| Device::open(spec)));
            let (ours, add) = (retry.run(|| b.stream()), retry.run(|| add_kernel(&b)));
            let memory = External::Cuda { start: runtime.memory, len_bytes: 8 };
            // SAFETY: the runtime outlives both, and does nothing meanwhile.
            let (theirs, from) = unsafe {
                (
                    retry.run(|| a.adopt_stream(RawHandle::from_ptr(runtime.stream))),
                    retry.run(|| a.adopt(memory)),
                )
            };
            let to = retry.run(|| ours.upload(&[0u8; 2]));
            retry.run(|| ours.copy_from(&to + 1, &theirs, from, 1));
            // SAFETY: there are two bytes.
            retry.run(|| unsafe { ours.launch(&add, 2, (1u8, &to)) });
            assert_eq!(retry.run(|| ours.read_vec(&to, 2)), [1, 10]);
        };
        let (calls, errors) = fail_each_call(&StandIn, scenario, || {});
        assert!(calls > 40 && errors > 25, "only {calls} calls and {errors} errors");
    });
}

#[test]
fn each_failure_of_a_virtual_memory_call_leaks_nothing() {
    with_driver(|| {
        let (device, stream) = open();
        let scenario = |retry: &Retry| {
            let flat = retry.run(|| device.reserve::<u8>(1 << 36));
            retry.run(|| stream.write(&flat + ((2 << 20) - 1), &[1, 2]));
            retry.run(|| stream.discard(&flat, 2 << 20));
            assert_eq!(retry.run(|| stream.read_vec(&flat + ((2 << 20) - 1), 3)), [0, 2, 0]);
            assert_eq!(device.stats().reserved_bytes, 2 << 20);
        };
        let settle = || stream.sync().and_then(|()| device.trim()).unwrap();
        let (calls, errors) = fail_each_call(&StandIn, scenario, settle);
        assert!(errors > 10 && errors <= calls, "{errors} of {calls}");
    });
}

#[test]
fn a_range_beyond_the_free_memory_is_refused_and_keeps_no_page() {
    with_driver(|| {
        let (device, stream) = open();
        let other = try_open("").unwrap().allocate::<u8>(1000 << 20).unwrap();
        let flat = device.reserve::<u8>(1 << 40).unwrap();
        assert_refused(stream.fill(&flat, 1, 30 << 20), ErrorKind::OutOfMemory, "cuMemCreate");
        assert_eq!(device.stats().reserved_bytes, 0);
        stream.fill(&flat + (1 << 39), 1, 20 << 20).unwrap();
        drop(other);
    });
}

#[test]
fn ranges_are_copied_between_gpus_that_have_no_link() {
    with_driver_behind(&["env", "STAND_IN_WITHOUT_LINKS=1"], || {
        crate::any_driver::assert_ranges_are_copied("cuda:0", "cuda:1");
        assert_eq!(StandIn::calls("cuCtxEnablePeerAccess"), 0);
    });
}

#[test]
fn a_gpu_without_virtual_memory_says_so() {
    with_driver_behind(&["env", "STAND_IN_WITHOUT_VIRTUAL_MEMORY=1"], || {
        assert_refused(
            open().0.reserve::<u8>(1),
            ErrorKind::Unsupported,
            "no virtual memory management",
        );
    });
}

#[test]
fn a_failed_callback_damages_no_memory() {
    with_driver(|| {
        let (device, stream) = open();
        let x = stream.allocate::<i32>(1).unwrap();
        stream.fill(&x, 7, 1).unwrap();
        stream.call(|| Err(vaddr::Error::new(ErrorKind::Io, "no disk"))).unwrap();
        assert_refused(stream.sync(), ErrorKind::Io, "no disk");
        assert_eq!(device.stream().unwrap().get(&x).unwrap(), 7);
    });
}
