//! One launch with offset pointers, on any device: `cargo run --example offset -- cpu`.

use vaddr::{Device, Grid, KernelSupport};

const AXPY: &str = "kernel void axpy(float a, global const float *x, global float *y) {
    size_t i = get_global_id(0);
    y[i] += a * x[i];
}";

fn axpy(grid: &Grid, a: f32, x: *const f32, y: *mut f32) {
    // SAFETY: whoever launches this gives both pointers an element for each work-item.
    (0..grid.items()).for_each(|i| unsafe { *y.add(i) += a * *x.add(i) });
}

fn main() -> vaddr::Result<()> {
    let device = Device::open(&std::env::args().nth(1).unwrap_or("opencl".into()))?;
    let kernel = match device.properties().kernels {
        KernelSupport::Host => device.host_kernel("axpy", axpy)?,
        _ => device.compile(AXPY, "", "axpy")?,
    };
    let stream = device.stream()?;
    let a = stream.upload(&[0.0f32, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0])?.labelled("a");

    // SAFETY: there are three elements at each pointer.
    unsafe { stream.launch(&kernel, 3, (10.0f32, &a + 1, &a + 5)) }?;

    let result = stream.read_vec(&a, 8)?;
    assert_eq!(result, [0.0, 1.0, 2.0, 3.0, 4.0, 15.0, 26.0, 37.0]);
    println!("{device}: a + 5 is {}, and a holds {result:?}", &a + 5);
    println!("reading too far: {}", stream.read_vec(&a + 5, 4).unwrap_err());
    Ok(())
}
