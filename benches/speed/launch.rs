//! An empty kernel with three offset pointers, 1,000 launches to one finish.
//!
//! The peer calls the OpenCL library directly, asks for no events, and passes a buffer and an offset
//! for each pointer, as runtimes do by hand. The peer uses the same context and queue.

use std::ffi::{CStr, c_void};
use std::ptr;

use opencl3::{command_queue, kernel, memory, program};
use vaddr::{Grid, Properties, Stream};

use crate::open;
use crate::table::{Peer, Table, Target, timed};

const LAUNCHES: usize = 1000;

const SOURCE: &str = "kernel void empty(global float *a, global float *b, global float *c) {}";

const BY_HAND: &str = "kernel void empty(global float *a, ulong i, global float *b, ulong j, global float *c, ulong k) {
    a += i; b += j; c += k;
}";

type Handle = *mut c_void;

/// On one core the driver's threads cannot hide any of the library's time.
fn most_over_raw() -> f64 {
    if std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1) {
        1.2
    } else {
        1.08
    }
}

fn launches(stream: Stream) -> impl Fn() {
    let device = stream.device();
    let on_host =
        |_| device.host_kernel("empty", |_: &Grid, _: *mut f32, _: *mut f32, _: *mut f32| {});
    let empty = device.compile(SOURCE, "", "empty").or_else(on_host).unwrap();
    let [a, b, c] = [(); 3].map(|()| device.allocate::<f32>(2000).unwrap());
    move || {
        for i in 0..LAUNCHES {
            let args = (&a + i, &b + (i + 3), &c + (i + 7));
            // SAFETY: the kernel touches no memory.
            unsafe { stream.launch(&empty, Grid::new([1]).with_local([1]), args) }.unwrap();
        }
        stream.sync().unwrap();
    }
}

pub fn run(table: &mut Table) {
    let device = open("opencl");
    let stream = device.stream().unwrap();
    let ours = launches(stream.clone());

    let (context, queue) = (device.properties().raw_context.as_ptr(), stream.raw_queue().as_ptr());
    let by_hand = raw_kernel(device.properties(), BY_HAND, c"", c"empty");
    // One buffer for all three, as in the pool: PoCL's launch costs more for each distinct one.
    // SAFETY: no host pointer is passed.
    let buffer = unsafe {
        memory::create_buffer(context, memory::CL_MEM_ALLOC_HOST_PTR, 32_000, ptr::null_mut())
    }
    .unwrap();
    let raw = || {
        for i in 0..LAUNCHES as u64 {
            for (index, offset) in [(0, i), (2, i + 2003), (4, i + 4007)] {
                // SAFETY: each value has the size given, and the kind that the kernel declares.
                unsafe {
                    kernel::set_kernel_arg(
                        by_hand,
                        index,
                        size_of::<Handle>(),
                        ptr::from_ref(&buffer).cast(),
                    )
                    .unwrap();
                    kernel::set_kernel_arg(by_hand, index + 1, 8, ptr::from_ref(&offset).cast())
                        .unwrap();
                }
            }
            raw_launch(queue, by_hand);
        }
        command_queue::finish(queue).unwrap();
    };
    let peers = &mut [Peer("raw OpenCL", Target::TimeAtMost(most_over_raw()), &mut || timed(raw))];
    table.compare("launch", LAUNCHES, &mut || timed(&ours), peers);
}

/// The peer passes three addresses in one block of SVM, and tells the kernel of no others.
pub fn with_real_pointers(table: &mut Table) {
    let stream = open("opencl,pointers=real").stream().unwrap();
    let (ours, properties) = (launches(stream.clone()), stream.device().properties());
    let (queue, empty) =
        (stream.raw_queue().as_ptr(), raw_kernel(properties, SOURCE, c"", c"empty"));
    // SAFETY: the context is live.
    let block = unsafe {
        memory::svm_alloc(properties.raw_context.as_ptr(), memory::CL_MEM_READ_WRITE, 32_000, 0)
    }
    .unwrap();
    let raw = || {
        for i in 0..LAUNCHES {
            for (index, offset) in [(0, i), (1, i + 2003), (2, i + 4007)] {
                // SAFETY: the address lies in the block, and the parameter is a pointer.
                unsafe {
                    kernel::set_kernel_arg_svm_pointer(empty, index, block.byte_add(4 * offset))
                }
                .unwrap();
            }
            raw_launch(queue, empty);
        }
        command_queue::finish(queue).unwrap();
    };
    let peers = &mut [Peer("raw SVM", Target::TimeAtMost(most_over_raw()), &mut || timed(raw))];
    table.compare("launch with `pointers=real`", LAUNCHES, &mut || timed(&ours), peers);
}

pub fn raw_kernel(properties: &Properties, source: &str, options: &CStr, name: &CStr) -> Handle {
    let built =
        program::create_program_with_source(properties.raw_context.as_ptr(), &[source]).unwrap();
    program::build_program(
        built,
        &[properties.raw_device.as_ptr()],
        options,
        None,
        ptr::null_mut(),
    )
    .unwrap();
    kernel::create_kernel(built, name).unwrap()
}

/// Launches without asking for an event.
fn raw_launch(queue: Handle, kernel: Handle) {
    let (library, none) = (cl3::load_library().as_ref().unwrap(), ptr::null());
    let queued = library.clEnqueueNDRangeKernel(
        queue,
        kernel,
        1,
        none,
        &1,
        &1,
        0,
        ptr::null(),
        ptr::null_mut(),
    );
    assert_eq!(queued, Some(0));
}

/// The same launch with `spill=on` and enough room, before and after over half of the budget has been live.
pub fn with_spill(table: &mut Table) {
    for (name, ballast_bytes) in
        [("launch with `spill=on`", 0), ("launch with `spill=on`, half full", 40 << 20)]
    {
        let [mut on, mut off] = ["on", "off"].map(|spill| {
            let device = open(&format!("opencl,budget=64MiB,spill={spill}"));
            let launches = launches(device.stream().unwrap());
            drop(device.allocate::<u8>(ballast_bytes).unwrap());
            move || timed(&launches)
        });
        let peers = &mut [Peer("`spill=off`", Target::TimeAtMost(1.05), &mut off)];
        table.compare(name, LAUNCHES, &mut on, peers);
    }
}

/// The same launch on the CPU, with pseudo-pointers and with real ones.
pub fn with_pseudo_pointers(table: &mut Table) {
    let [mut pseudo, mut real] = ["pseudo", "real"].map(|kind| {
        let launches = launches(open(&format!("cpu,pointers={kind}")).stream().unwrap());
        move || timed(&launches)
    });
    let peers = &mut [Peer("real pointers", Target::TimeAtMost(1.05), &mut real)];
    table.compare("launch on the CPU with `pointers=pseudo`", LAUNCHES, &mut pseudo, peers);
}
