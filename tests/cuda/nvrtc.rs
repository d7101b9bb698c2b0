//! Which NVRTC is used, with NVIDIA's own libraries of versions 11, 12 and 13.

use vaddr::{Error, ErrorKind};

use crate::common::{add_kernel, assert_conforms, assert_refused};
use crate::{open, try_open, with_driver_behind};

/// Runs `body` behind the stand-in, with these assignments of the shell. `$eleven` is NVRTC 11's folder.
fn with_variables(assignments: &str, body: impl FnOnce()) {
    let eleven = "eleven=$VADDR_STAND_IN/../wheels-11/nvidia/cuda_nvrtc/lib";
    let script = format!(r#"{eleven}; {assignments} exec "$@""#);
    with_driver_behind(&["sh", "-c", &script, "sh"], body);
}

/// Only the compiler of that version stops at the `#error`. The stand-in need not run anything.
#[track_caller]
fn assert_version(major: u32) {
    let source = format!(
        "#if __CUDACC_VER_MAJOR__ == {major}\n#error the expected one\n#endif\n__global__ void k() {{}}"
    );
    assert_refused(open().0.compile(&source, "", "k"), ErrorKind::Build, "the expected one");
}

fn refusal() -> Error {
    let error = add_kernel(&open().0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    error
}

#[test]
fn the_newest_that_the_driver_accepts_is_used() {
    with_variables(r#"LD_LIBRARY_PATH="$eleven:$LD_LIBRARY_PATH""#, || assert_version(12));
}

#[test]
fn a_driver_of_cuda_11_gets_nvrtc_11() {
    let variables = r#"STAND_IN_DRIVER_VERSION=11080 LD_LIBRARY_PATH="$LD_LIBRARY_PATH:$eleven""#;
    with_variables(variables, || assert_version(11));
}

#[test]
fn one_that_is_newer_than_the_driver_is_the_last_resort() {
    with_variables("STAND_IN_DRIVER_VERSION=11080", || assert_version(12));
}

#[test]
fn the_user_chooses_one_that_is_not_on_the_path() {
    with_variables(r#"VADDR_NVRTC="$eleven/libnvrtc.so.11.2""#, || assert_version(11));
}

#[test]
fn a_choice_that_is_missing_is_not_replaced() {
    with_variables("VADDR_NVRTC=/nowhere/libnvrtc.so", || {
        let message = refusal().to_string();
        assert!(message.contains("VADDR_NVRTC") && message.contains("/nowhere/"), "{message}");
    });
}

#[test]
fn a_choice_that_is_another_library_is_refused() {
    with_variables("VADDR_NVRTC=libm.so.6", || {
        let message = refusal().to_string();
        assert!(message.contains("libm.so.6 is not NVRTC 11.2 or later"), "{message}");
    });
}

#[test]
fn kernels_from_nvrtc_11_conform() {
    with_variables(r#"LD_LIBRARY_PATH="$VADDR_STAND_IN/nvrtc-11:$LD_LIBRARY_PATH""#, || {
        assert_version(11);
        assert_conforms(&try_open, 1);
    });
}

/// The stand-in's own `libnvrtc.so` would come first, so only its driver is put on the path.
#[test]
fn a_driver_of_cuda_13_gets_nvrtc_13_and_one_of_12_does_not() {
    let script = r#"only=$(mktemp -d) && trap 'rm -r "$only"' EXIT && ln -s "$VADDR_STAND_IN/libcuda.so" "$only"
        export LD_LIBRARY_PATH="$only:$VADDR_STAND_IN/../wheels-13/nvidia/cu13/lib:${LD_LIBRARY_PATH#*:}"
        STAND_IN_DRIVER_VERSION=13000 "$@" && STAND_IN_DRIVER_VERSION=12090 "$@""#;
    with_driver_behind(&["sh", "-c", script, "sh"], || {
        assert_version(std::env::var("STAND_IN_DRIVER_VERSION").unwrap()[..2].parse().unwrap());
    });
}

#[test]
fn kernels_from_nvrtc_13_conform() {
    let variables = r#"STAND_IN_DRIVER_VERSION=13000 LD_LIBRARY_PATH="$VADDR_STAND_IN/nvrtc-13:$LD_LIBRARY_PATH""#;
    with_variables(variables, || {
        assert_version(13);
        assert_conforms(&try_open, 1);
    });
}
