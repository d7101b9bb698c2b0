//! Variables at program scope, which need OpenCL 2.0. `scripts/test-drivers` runs this on the drivers that have them.

use vaddr::{Device, ErrorKind, Kernel};

const OPTIONS: &str = "-cl-std=CL3.0";
const COUNTER: &str = "global int n = 40;
    kernel void bump(global int *p) { *p = ++n; }
    kernel void look(global int *p) { *p = n; }";

fn run(kernel: &Kernel) -> i32 {
    let stream = kernel.device().stream().unwrap();
    let out = stream.upload(&[0, 0]).unwrap();
    // SAFETY: the kernel writes one element.
    unsafe { stream.launch(kernel, 1, (&out + 1,)) }.unwrap();
    stream.get(&out + 1).unwrap()
}

#[test]
fn the_kernels_of_a_source_share_its_variables_whatever_its_size_and_the_cache() {
    let cache = tempfile::tempdir().unwrap();
    let large = format!("{COUNTER} /*{}*/", "x".repeat(1 << 20));
    for source in [COUNTER, &large, COUNTER, &large] {
        let device = Device::open(&format!("opencl,cache={}", cache.path().display())).unwrap();
        let compile = |name| device.compile(source, OPTIONS, name).unwrap();
        assert_eq!(
            [run(&compile("bump")), run(&compile("bump")), run(&compile("look"))],
            [41, 42, 42]
        );
    }
}

#[test]
fn kernels_that_need_wrappers_share_them_too() {
    let source = "global int n = 40;
        #define DEF(name, ...) kernel void name(global int *p __VA_OPT__(,) __VA_ARGS__)
        DEF(bump) { *p = ++n; } DEF(look) { *p = n; }";
    let device = Device::open("opencl").unwrap();
    let compile = |name| device.compile(source, OPTIONS, name).unwrap();
    assert_eq!([run(&compile("bump")), run(&compile("look")), run(&compile("bump"))], [41, 41, 42]);
}

#[test]
fn a_kernel_that_cannot_share_them_is_refused() {
    // Local variables rule out a wrapper.
    let source = "global int n = 40;
        #define DEF(name, ...) kernel void name(global int *p __VA_OPT__(,) __VA_ARGS__)
        DEF(bump) { volatile local int step[8]; step[get_local_id(0)] = 1; *p = n += step[0]; }
        DEF(look) { *p = n; }";
    let device = Device::open("opencl").unwrap();
    let both = ["bump", "look"]
        .into_iter()
        .try_for_each(|name| device.compile(source, OPTIONS, name).map(drop));
    assert_eq!(both.unwrap_err().kind(), ErrorKind::Unsupported);
}
