//! BLAS and tensors on the CPU, on PoCL, and on the stand-in CUDA driver.

mod blas;
mod devices;
mod files;
mod model;
mod operations;
mod parts;
mod sharing;

use devices::{assert_refused, contexts};

#[test]
fn the_stand_in_cuda_driver_passes_too() {
    devices::run_on_stand_in_cuda("cuda", &["blas::", "model::", "operations::"]);
    devices::run_on_stand_in_cuda(
        "cuda,pointers=pseudo,spill=on",
        &["blas::the_vendor_library_starts"],
    );
}

#[test]
fn clblast_is_right_with_the_tuning_of_a_gpu() {
    blas::check_clblast_tuned_for_a_gpu();
}

#[test]
fn oclgrind_finds_no_overrun_and_no_race() {
    devices::run_on_oclgrind(&["blas::small_", "parts::small_", "operations::reductions"]);
}
