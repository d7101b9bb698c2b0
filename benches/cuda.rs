//! vaddr beside the CUDA driver's own calls, on `cuda:0`. `scripts/gpu-check` takes it to a GPU.

#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "speed/table.rs"]
mod table;

use std::ffi::{CString, c_void};
use std::ptr;

use cudarc::driver::sys::{self, CUcontext};
use vaddr::{Device, Grid, Stream};

use table::{Peer, Table, Target, timed};

const LIVE: usize = 1000;
const BATCH: usize = 1000;

const SOURCE: &str = "kernel void empty(global float *a, global float *b, global float *c) {}";

/// The same kernel for the raw launch. The stand-in driver runs the twin.
const PTX: &str = "// twin: __global__ void empty(float *, float *, float *) {}
.version 7.0
.target sm_52
.address_size 64
.visible .entry empty(.param .u64 a, .param .u64 b, .param .u64 c) { ret; }";

/// Fills the live set, and returns a function that replaces random ones by others of mixed sizes.
fn churn<T>(allocate: impl Fn(usize) -> T, free: impl Fn(T)) -> impl FnMut() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut size = |_| {
        let bit = random.u32(4..16);
        (random.usize(..LIVE), random.usize(1 << bit..2 << bit))
    };
    let script: Vec<(usize, usize)> = (0..BATCH).map(&mut size).collect();
    let mut live: Vec<Option<T>> = (0..LIVE).map(|n| Some(allocate(size(n).1))).collect();
    move || {
        for &(victim, size) in &script {
            free(live[victim].take().unwrap());
            live[victim] = Some(allocate(size));
        }
    }
}

/// The device's context must be current.
fn allocation(table: &mut Table, stream: &Stream) {
    let raw = stream.raw_queue().as_ptr().cast();
    let allocating = |allocate: &dyn Fn(&mut u64) -> sys::CUresult| {
        let mut address = 0;
        allocate(&mut address).result().unwrap();
        address
    };
    let mut ours = churn(|size| stream.allocate::<u8>(size).unwrap(), drop);
    // SAFETY: each call writes one address, or frees one that was allocated in the same way.
    let (mut blocking, mut ordered) = unsafe {
        (
            churn(
                |size| allocating(&|address| sys::cuMemAlloc_v2(address, size)),
                |address| sys::cuMemFree_v2(address).result().unwrap(),
            ),
            churn(
                |size| allocating(&|address| sys::cuMemAllocAsync(address, size, raw)),
                |address| sys::cuMemFreeAsync(address, raw).result().unwrap(),
            ),
        )
    };
    let peers = &mut [
        Peer("`cuMemAlloc`", Target::FasterBy(1.0), &mut || timed(&mut blocking)),
        Peer("`cuMemAllocAsync`", Target::FasterBy(1.0), &mut || timed(&mut ordered)),
    ];
    table.compare("allocate + free on CUDA", BATCH, &mut || timed(&mut ours), peers);
}

/// Runs `work` with `context` current.
fn inside<T>(context: CUcontext, work: impl FnOnce() -> T) -> T {
    // SAFETY: the device keeps the context alive.
    unsafe { sys::cuCtxPushCurrent_v2(context) }.result().unwrap();
    let result = work();
    // SAFETY: the call writes one handle.
    unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) }.result().unwrap();
    result
}

/// An empty kernel with three offset pointers, 1,000 launches to one wait, on one stream.
fn launches(stream: &Stream) -> impl Fn() {
    let empty = stream.device().compile(SOURCE, "", "empty").unwrap();
    let [a, b, c] = [(); 3].map(|()| stream.allocate::<f32>(2000).unwrap());
    move || {
        for i in 0..BATCH {
            let args = (&a + i, &b + (i + 3), &c + (i + 7));
            // SAFETY: the kernel touches no memory.
            unsafe { stream.launch(&empty, Grid::new([1]).with_local([1]), args) }.unwrap();
        }
        stream.sync().unwrap();
    }
}

fn launch(table: &mut Table, stream: &Stream, context: CUcontext) {
    let ours = &launches(stream);
    let [a, b, c] = [(); 3].map(|()| stream.allocate::<f32>(2000).unwrap());
    let (mut module, mut function, ptx) =
        (ptr::null_mut(), ptr::null_mut(), CString::new(PTX).unwrap());
    let (none, queue) = (ptr::null_mut(), stream.raw_queue().as_ptr().cast());
    // SAFETY: the strings end in NUL, and each call writes one handle.
    inside(context, || unsafe {
        sys::cuModuleLoadDataEx(&mut module, ptx.as_ptr().cast(), 0, ptr::null_mut(), none)
            .result()
            .unwrap();
        sys::cuModuleGetFunction(&mut function, module, c"empty".as_ptr()).result().unwrap();
    });
    let raw = || {
        for i in 0..BATCH {
            let mut pointers = [&a + i, &b + (i + 3), &c + (i + 7)];
            let mut args =
                pointers.each_mut().map(|pointer| ptr::from_mut(pointer).cast::<c_void>());
            // SAFETY: there is an address for each parameter, and the kernel touches no memory.
            unsafe {
                sys::cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, queue, args.as_mut_ptr(), none)
            }
            .result()
            .unwrap();
        }
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamSynchronize(queue) }.result().unwrap();
    };
    let mut raw = || inside(context, || timed(raw));
    let peers = &mut [Peer("raw `cuLaunchKernel`", Target::TimeAtMost(1.1), &mut raw)];
    table.compare("launch on CUDA", BATCH, &mut || inside(context, || timed(ours)), peers);
    table.compare("launch on CUDA with no current context", BATCH, &mut || timed(ours), peers);

    let stream = Device::open("cuda,pointers=pseudo").unwrap().stream().unwrap();
    let pseudo = launches(&stream);
    let peers = &mut [Peer("real pointers", Target::TimeAtMost(1.05), &mut || timed(ours))];
    table.compare("launch on CUDA with `pointers=pseudo`", BATCH, &mut || timed(&pseudo), peers);
}

fn main() {
    let device = match Device::open("cuda") {
        Ok(device) => device,
        Err(reason) => return println!("The CUDA benchmarks were NOT RUN: {reason}"),
    };
    let (stream, properties) = (device.stream().unwrap(), device.properties());
    let (mut table, context) = (Table::from_args(), properties.raw_context.as_ptr().cast());
    inside(context, || allocation(&mut table, &stream));
    launch(&mut table, &stream, context);
    println!("\n{} ({})", properties.name, properties.driver);
    table.print();
}
