//! Compiles only while the crates contain all of the released Rust API.

#![allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, reason = "generated")]

#[rustfmt::skip]
mod api;

/// `api` has the default features only.
#[cfg(feature = "mpi")]
fn mpi() -> vaddr::Result<impl vaddr_caffe::Cluster + std::fmt::Debug> {
    let _: fn(&vaddr_caffe::Mpi, i32) -> ! = vaddr_caffe::Mpi::abort;
    let started: vaddr_caffe::Mpi = vaddr_caffe::Mpi::start()?;
    Ok(started)
}

/// Which types these traits cover is decided by private traits, which `api` cannot name.
#[rustfmt::skip]
fn host_kernels<T: bytemuck::Pod>() {
    use vaddr::{ByValue, Grid, HostKernel, LocalBytes};
    fn is_kernel<Params>(_: impl HostKernel<Params>) {}
    is_kernel(|_: &Grid| {});
    is_kernel(|_: &Grid, _: u8, _: i8, _: u16, _: i16, _: u32, _: i32, _: u64, _: i64, _: f32, _: f64,
               _: *const T, _: *mut T, _: ByValue<T>, _: LocalBytes, _: u8, _: u8| {});
}
