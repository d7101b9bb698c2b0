//! How often the driver builds a source, with and without the disk cache.

use std::fs;
use std::path::Path;

use vaddr::{Arg, Device, ErrorKind};

use crate::common::assert_refused;
use crate::faults::behind_shim;
use crate::open;

/// Compiles `k(int, out)`, and returns the value that it writes for 3 at an offset.
fn result_of(device: &Device, source: &str, options: &str) -> i32 {
    let (kernel, stream) =
        (device.compile(source, options, "k").unwrap(), device.stream().unwrap());
    let out = stream.upload(&[0, 0]).unwrap();
    // SAFETY: the kernel writes one element.
    unsafe { stream.launch(&kernel, 1, (Arg::value(&3), &out + 1)) }.unwrap();
    stream.get(&out + 1).unwrap()
}

fn entries(folder: &Path) -> Vec<std::path::PathBuf> {
    fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect()
}

#[test]
fn a_source_takes_one_build_unless_a_guess_was_wrong() {
    let plain = "kernel void k(int n, global int *p) { *p = n; }";
    let own_types =
        "typedef struct { int n; } S; kernel void k(S s, global int *const p) { *p = s.n; }";
    let known_branch = "#if defined(cl_khr_byte_addressable_store) && N > 1\n#define T int\n#else\n#define T float\n#endif
        #define HEAD kernel void k(int n, global T *p)\nHEAD { *p = n; }";
    // The first guess spells `HEAD` out with floats, and the driver's report on that guess must not be believed.
    let unknown_branch = known_branch
        .replace("cl_khr_byte_addressable_store", "__GNUC_STDC_INLINE__) || defined(__llvm__");
    let hidden_pointer = "typedef global int *P; kernel void k(int n, P p) { *p = n; }";
    behind_shim(false, |shim| {
        let device = open("cache=off");
        for (source, builds) in [
            (plain, 1),
            (own_types, 1),
            (known_branch, 1),
            (&unknown_branch, 2),
            (hidden_pointer, 2),
        ] {
            assert_eq!(result_of(&device, source, "-DN=2"), 3, "{source}");
            assert_eq!(shim.set("source_builds", 0), builds, "{source}");
        }
    });
}

#[test]
fn a_later_start_builds_only_what_has_changed() {
    behind_shim(false, |shim| {
        let (cache, headers) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let source = "#include \"step.h\"\ntypedef struct { int n; } S; kernel void k(S s, global int *p) { *p = s.n * STEP + MORE; }";
        let write_header = |step: i32| {
            fs::write(headers.path().join("step.h"), format!("#define STEP {step}\n")).unwrap()
        };
        // The result, and whether the source was built.
        let start = |source: &str, more: i32, spec: &str| {
            let device =
                open(&crate::common::merged(&format!("cache={}", cache.path().display()), spec));
            shim.set("source_builds", 0);
            let result = result_of(
                &device,
                source,
                &format!("-I {} -DMORE={more}", headers.path().display()),
            );
            (result, shim.set("source_builds", 0) > 0)
        };
        write_header(2);
        assert_eq!(
            [start(source, 0, "cache-size=0"), start(source, 0, ""), start(source, 0, "")],
            [(6, true), (6, true), (6, false)]
        );
        assert_eq!(start(source, 0, "cache=off"), (6, true));

        let [entry] = &entries(cache.path())[..] else { panic!("expected one entry") };
        let mut bytes = fs::read(entry).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 0x40;
        fs::write(entry, bytes).unwrap();
        assert_eq!([start(source, 0, ""), start(source, 0, "")], [(6, true), (6, false)]);

        assert_eq!(start(source, 1, ""), (7, true));
        write_header(5);
        assert_eq!(start(source, 1, ""), (16, true));
        let dated = format!("constant char when[] = __TIME__;\n{source}");
        assert_eq!([start(&dated, 1, ""), start(&dated, 1, "")], [(16, true); 2]);
    });
}

#[test]
fn an_open_device_builds_again_only_when_a_header_has_changed() {
    behind_shim(false, |shim| {
        let (device, folder) = (open("cache=off"), tempfile::tempdir().unwrap());
        let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
        [&first, &second].into_iter().try_for_each(fs::create_dir).unwrap();
        let options = format!("-I {} -I {}", first.display(), second.display());
        let body = "kernel void k(int n, global int *p) { *p = n * STEP; }";
        // The second `twice.h` keeps vaddr from following that one itself.
        for folder in [&first, &second] {
            fs::write(folder.join("twice.h"), "#include \"factor.h\"\n").unwrap();
        }
        fs::write(first.join("outer.h"), "#include \"factor.h\"\n").unwrap();
        for head in [
            "#include \"outer.h\"",
            "#define NAME <factor.h>\n#include NAME",
            "#include \"twice.h\"",
            "#if __has_include(\"factor.h\")\n#include \"factor.h\"\n#endif",
        ] {
            let compile = || {
                let result = result_of(&device, &format!("{head}\n{body}"), &options);
                (result, shim.set("source_builds", 0) > 0)
            };
            for step in [1, 2] {
                fs::write(second.join("factor.h"), format!("#define STEP {step}\n")).unwrap();
                assert_eq!([compile(), compile()], [(3 * step, true), (3 * step, false)], "{head}");
            }
            // A new file takes the place of one that is later in the search.
            fs::write(first.join("factor.h"), "#define STEP 5\n").unwrap();
            assert_eq!(compile(), (15, true), "{head}");
            fs::remove_file(first.join("factor.h")).unwrap();
        }
    });
}

#[test]
fn a_folder_that_cannot_be_made_only_costs_time() {
    let device = open("cache=/dev/null/cache");
    assert_eq!(result_of(&device, "kernel void k(int n, global int *p) { *p = -n; }", ""), -3);
}

#[test]
fn a_process_that_never_closes_its_device_fills_the_cache() {
    let folder = tempfile::tempdir().unwrap();
    crate::in_child(
        &[("VADDR_OPTIONS", format!("cache={}", folder.path().display()).as_ref())],
        || {
            let device = open("");
            result_of(&device, "kernel void k(int n, global int *p) { *p = 2 * n; }", "");
            std::mem::forget(device);
        },
    );
    assert_eq!(entries(folder.path()).len(), usize::from(!crate::is_child()));
}

#[test]
fn cuda_c_is_pointed_to_the_porting_page() {
    let source = "extern \"C\" __global__ void k(float *p) { p[threadIdx.x] = 0; }";
    assert_refused(open("").compile(source, "", "k"), ErrorKind::Build, "docs/porting.md");
}
