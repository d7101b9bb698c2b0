//! Cases that only Intel's CPU runtime can show. `scripts/test-drivers` installs it, and runs these with
//! `cargo test --test intel`. A missing runtime is a failure.

#[path = "kernel_forms/cpp.rs"]
mod cpp;
#[expect(dead_code, reason = "`tests/opencl` runs the other forms on this driver")]
mod kernel_forms;

use kernel_forms::{PARAMS, assert_adds, body, with_headers};
use vaddr::{Device, ErrorKind, Grid};

fn open() -> Device {
    let listing = vaddr::devices().into_iter().find(|listing| listing.kind == "opencl").unwrap();
    let mut all =
        listing.devices.expect("these tests need OpenCL; run scripts/test-drivers").into_iter();
    let intel = all
        .find(|device| device.properties.driver.starts_with("Intel") && device.properties.is_cpu);
    Device::open(&intel.expect("there is no CPU device of Intel's; run scripts/test-drivers").spec)
        .unwrap()
}

/// A macro that refers to itself cannot be spelled out, so a kernel that `MAKE` makes gets a wrapper.
const BIAS: &str = "constant int bias = -1;\n#define bias (bias + 1)\n";

#[test]
fn the_required_sub_group_size_is_kept() {
    let device = open();
    let kernel =
        "kernel void k(global int *p) { p[get_global_id(0)] = get_max_sub_group_size() + bias; }";
    let hidden = format!("{BIAS}REQUIRE {kernel}");
    // A name that matches two files is left to the driver.
    let (folder, _) = with_headers(&[("a/k.h", &hidden), ("b/k.h", &hidden)]);
    let options = format!("-I {0}/a -I {0}/b", folder.path().display());
    for size in [4, 8] {
        let require =
            format!("#define REQUIRE __attribute__((intel_reqd_sub_group_size({size})))\n");
        for source in [
            hidden.clone(),
            format!("{BIAS}#define MAKE REQUIRE {kernel}\nMAKE\n#undef REQUIRE"),
            format!("{BIAS}#define MAKE REQUIRE kernel void k(global int *); {kernel}\nMAKE"),
            "#include \"k.h\"".to_owned(),
        ] {
            let kernel = device.compile(&format!("{require}{source}"), &options, "k").unwrap();
            let stream = device.stream().unwrap();
            let data = stream.upload(&[0; 33]).unwrap();
            // SAFETY: there are 32 elements at `data + 1`.
            unsafe { stream.launch(&kernel, Grid::new([32]).with_local([32]), (&data + 1,)) }
                .unwrap();
            assert_eq!(
                stream.read_vec(&data, 33).unwrap(),
                [&[0][..], &[size; 32]].concat(),
                "{source}"
            );
        }
    }
}

#[test]
fn cpp_kernels_take_any_offset() {
    cpp::assert_cpp_works(&open());
}

#[test]
fn cpp_kernels_may_take_references_and_lie_in_namespaces() {
    let kernel = format!(
        "namespace ops {{ struct cell {{ int value; }};
         kernel void k(global const cell *cells, global int &first) {{
             global const int *x = &cells->value; global int *y = &first; {} }}",
        &body("0")[1..]
    );
    assert_adds(&open(), &kernel, cpp::OPTIONS);
}

#[test]
fn cpp_kernels_can_be_wrapped() {
    for (params, y) in [(PARAMS, "y"), ("global const int *x, global int &y", "(&y)")] {
        let source = format!(
            "{BIAS}#define MAKE kernel void k({params}) {{ size_t i = get_global_id(0); {y}[i] += x[i] + bias; }}\nMAKE"
        );
        assert_adds(&open(), &source, cpp::OPTIONS);
    }
}

#[test]
fn calls_to_local_variables_are_found_in_templates_and_methods() {
    let tiled = format!("kernel void tiled({PARAMS}) {}\n", body("0"));
    for (helper, call) in [
        ("template <class T> void f(global T *y) { tiled(y, y); }", "f<int>(y)"),
        ("struct F { void operator()(global int *y) const { tiled(y, y); } };", "F()(y)"),
    ] {
        let source = format!("{tiled}{helper}\nkernel void k(global int *y) {{ {call}; }}");
        let error = open().compile(&source, cpp::OPTIONS, "k").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert!(error.to_string().contains("calls the kernel `tiled`"), "{error}");
    }
}
