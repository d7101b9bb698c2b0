//! Data-parallel averaging with a thread for each device, of any kinds:
//! `cargo run --example two_devices -- opencl cpu`.
//!
//! Each device keeps its layers in one flat allocation, and addresses them by offset.

use std::thread;

use vaddr::{Allocation, Arg, Device, Grid, Kernel, KernelSupport, Result, Stream, VPtr};

const LAYERS: [usize; 3] = [150, 2401, 33];

const BLEND: &str = "kernel void blend(global const float *other, global float *own) {
    size_t i = get_global_id(0);
    own[i] = (own[i] + other[i]) / 2;
}";

fn blend(grid: &Grid, other: *const f32, own: *mut f32) {
    // SAFETY: `Worker::blend` states both extents, and the launch checks them.
    (0..grid.items()).for_each(|i| unsafe { *own.add(i) = (*own.add(i) + *other.add(i)) / 2.0 });
}

struct Worker {
    stream: Stream,
    kernel: Kernel,
    weights: Allocation<f32>,
}

impl Worker {
    fn new(spec: &str, initial: f32) -> Result<Self> {
        let device = Device::open(spec)?;
        let kernel = match device.properties().kernels {
            KernelSupport::Host => device.host_kernel("blend", blend)?,
            _ => device.compile(BLEND, "", "blend")?,
        };
        let stream = device.stream()?;
        let weights = stream.allocate(LAYERS.iter().sum())?.labelled("weights");
        stream.fill(&weights, initial, weights.len())?;
        Ok(Self { stream, kernel, weights })
    }

    /// A safe wrapper: the stated extents are all that the kernel touches.
    fn blend(&self, other: VPtr<f32>, own: VPtr<f32>, len: usize) -> Result<()> {
        // SAFETY: the kernel uses `len` elements behind each pointer.
        unsafe {
            self.stream.launch(&self.kernel, len, (Arg::reads(other, len), Arg::writes(own, len)))
        }
    }

    fn fetch(&self, peer: &Self) -> Result<Allocation<f32>> {
        let copy = self.stream.allocate(peer.weights.len())?;
        self.stream.copy_from(&copy, &peer.stream, &peer.weights, copy.len())?;
        Ok(copy)
    }

    /// `theirs` is freed on return, while the kernels may still be queued.
    fn average(&self, theirs: Allocation<f32>) -> Result<()> {
        let mut offset = 0;
        for len in LAYERS {
            self.blend(&theirs + offset, &self.weights + offset, len)?;
            offset += len;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let spec = |position| std::env::args().nth(position).unwrap_or("opencl".into());
    let (first, second) = (Worker::new(&spec(1), 1.0)?, Worker::new(&spec(2), 3.0)?);
    let (from_second, from_first) = (first.fetch(&second)?, second.fetch(&first)?);
    thread::scope(|scope| {
        let other = scope.spawn(|| second.average(from_first));
        first.average(from_second).and(other.join().expect("it does not panic"))
    })?;
    for Worker { stream, weights, .. } in [&first, &second] {
        assert!(stream.read_vec(weights, weights.len())?.iter().all(|&weight| weight == 2.0));
        println!("{}: all {} weights are 2", stream.device(), weights.len());
    }
    Ok(())
}
