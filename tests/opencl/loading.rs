//! Finding the OpenCL library, and the reasons that are given when it or a driver does not load.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use vaddr::{Device, ErrorKind};

use crate::common::{assert_conforms, assert_refused};
use crate::{in_child, is_child, try_open};

/// Builds `folder/name` from C.
fn build_library(folder: &Path, name: &str, source: &str, flags: &[&str]) -> PathBuf {
    fs::write(folder.join("library.c"), source).unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(folder).args(["-shared", "-fPIC", "library.c", "-o", name]).args(flags);
    assert!(cc.status().unwrap().success());
    folder.join(name)
}

/// Builds a library that cannot load, since the `libgone.so` that it needs is missing.
fn build_broken_library(folder: &Path, name: &str) -> PathBuf {
    let gone = build_library(folder, "libgone.so", "int gone;", &[]);
    let library = build_library(folder, name, "int f;", &["-Wl,--no-as-needed", "-L.", "-lgone"]);
    fs::remove_file(gone).unwrap();
    library
}

/// Runs `body` in a process where `variable` names a folder that `prepare` has filled.
fn with_folder(variable: &str, prepare: impl FnOnce(&Path), body: impl FnOnce()) {
    let folder = TempDir::new().unwrap();
    if !is_child() {
        prepare(folder.path());
    }
    in_child(&[(variable, folder.path().as_os_str())], body);
}

#[track_caller]
fn assert_absent(spec: &str, reasons: &[&str]) {
    let error = Device::open(spec).unwrap_err();
    assert!(!error.to_string().contains("no OpenCL driver is installed"), "{error}");
    for reason in reasons {
        assert_refused(Err::<(), _>(error.clone()), ErrorKind::NoDevice, reason);
    }
}

/// As on Android, nothing loads as `libOpenCL.so.1`, and `libOpenCL.so` has that name inside too.
fn only_the_unversioned_library(folder: &Path) {
    let found = Command::new("cc").arg("-print-file-name=libOpenCL.so.1").output().unwrap().stdout;
    let mut library = fs::read(String::from_utf8(found).unwrap().trim()).unwrap();
    let soname = library.windows(15).position(|bytes| bytes == b"libOpenCL.so.1\0").unwrap();
    library[soname + "libOpenCL.so".len()] = 0;
    fs::write(folder.join("libOpenCL.so"), library).unwrap();
    // This hides the system's own.
    build_broken_library(folder, "libOpenCL.so.1");
}

#[test]
fn the_library_is_found_without_its_version() {
    with_folder("LD_LIBRARY_PATH", only_the_unversioned_library, || {
        assert_conforms(&try_open, 0);
        assert_eq!(std::env::var_os("OPENCL_DYLIB_PATH"), None);
    });
}

#[test]
fn the_library_without_its_version_serves_a_callers_context() {
    with_folder("LD_LIBRARY_PATH", only_the_unversioned_library, || {
        use std::ffi::c_void;
        use std::ptr::null_mut as null;
        type Handle = *mut c_void;
        type Get = extern "C" fn(u32, *mut Handle, Handle) -> i32;
        type GetDevices = extern "C" fn(Handle, u64, u32, *mut Handle, Handle) -> i32;
        type Create = extern "C" fn(Handle, u32, *const Handle, Handle, Handle, Handle) -> Handle;
        let (mut platform, mut device) = (null(), null());
        // SAFETY: those are the functions' types, and the handles are live.
        unsafe {
            let cl = libloading::Library::new("libOpenCL.so").unwrap();
            cl.get::<Get>("clGetPlatformIDs").unwrap()(1, &mut platform, null());
            cl.get::<GetDevices>("clGetDeviceIDs").unwrap()(platform, 1, 1, &mut device, null());
            let create = cl.get::<Create>("clCreateContext").unwrap();
            let context = create(null(), 1, &device, null(), null(), null());
            let [context, device] = [context, device].map(vaddr::RawHandle::from_ptr);
            let stream = Device::adopt_opencl(context, device, "").unwrap().stream().unwrap();
            assert_eq!(stream.get(&stream.upload(&[7]).unwrap()).unwrap(), 7);
        }
    });
}

#[test]
fn a_library_that_does_not_load_gives_its_reason() {
    let prepare = |folder: &Path| {
        build_broken_library(folder, "libOpenCL.so.1");
        fs::write(folder.join("libOpenCL.so"), "text").unwrap();
    };
    with_folder("LD_LIBRARY_PATH", prepare, || {
        assert_absent("opencl", &["libgone.so: cannot open", "libOpenCL.so: file too short"]);
    });
}

#[test]
fn each_registered_driver_gives_its_reason() {
    let prepare = |folder: &Path| {
        let broken = build_broken_library(folder, "libbroken.so");
        for (name, text) in [
            ("broken.icd", broken.to_str().unwrap()),
            ("removed.icd", "libremoved.so\n"),
            ("windows.icd", "libm.so.6\r\n"),
            ("empty.icd", ""),
            ("idle.icd", "libm.so.6\n"),
        ] {
            fs::write(folder.join(name), text).unwrap();
        }
    };
    with_folder("OCL_ICD_VENDORS", prepare, || {
        let reasons = [
            "broken.icd failed to load: libgone.so: cannot open",
            "removed.icd failed to load: libremoved.so: cannot open",
            r"windows.icd failed to load: libm.so.6\r: cannot open",
            "empty.icd failed to load: the file names no library",
            "idle.icd loads, but offers no platform",
        ];
        assert_absent("opencl", &reasons);
    });
}

#[test]
fn a_driver_that_a_variable_names_gives_its_reason() {
    let env =
        [("OCL_ICD_VENDORS", "libfirst.so"), ("OCL_ICD_FILENAMES", "libsecond.so:libthird.so")];
    in_child(&env.map(|(name, value)| (name, OsStr::new(value))), || {
        let reasons =
            ["VENDORS failed to load: libfirst.so", "FILENAMES failed to load: libthird.so"];
        assert_absent("opencl", &reasons);
    });
}

#[test]
fn a_failed_driver_hides_no_other_and_is_named_when_a_device_is_missing() {
    let prepare = |folder: &Path| {
        fs::copy("/etc/OpenCL/vendors/pocl.icd", folder.join("pocl.icd")).unwrap();
        fs::write(folder.join("gpu.icd"), "libremoved.so").unwrap();
    };
    with_folder("OPENCL_VENDOR_PATH", prepare, || {
        Device::open("opencl:0").unwrap();
        assert_absent(
            "opencl:1",
            &["the last OpenCL device is opencl:0", "gpu.icd failed to load"],
        );
    });
}
