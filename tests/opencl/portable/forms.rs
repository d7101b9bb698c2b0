//! P8: ways to write a kernel. Each one is `k(x, y)`, and must do `y[i] += x[i]` at odd offsets.

use vaddr::{Device, ErrorKind, Grid, Kernel};

use crate::common::assert_refused;
use crate::open;

const BODY: &str = "{ size_t i = get_global_id(0); y[i] += x[i]; }";

/// The same through a `__local` array, which only a rewrite in place can offset.
const LOCAL_BODY: &str = "{ local int t[4]; size_t i = get_global_id(0), l = get_local_id(0); \
                          t[l] = x[i ^ 3]; barrier(CLK_LOCAL_MEM_FENCE); y[i] += t[l ^ 3]; }";

/// Launches on two parts of one allocation, and compares all of it.
pub fn adds_at(device: &Device, kernel: &Kernel, x: usize, y: usize) -> vaddr::Result<bool> {
    let stream = device.stream()?;
    let _neighbour = stream.allocate::<u8>(1)?;
    let mut expected: Vec<i32> = (0..100).map(|i| i * i).collect();
    let data = stream.upload(&expected)?;
    // SAFETY: both pointers have eight elements.
    unsafe { stream.launch(kernel, Grid::new([8]).with_local([4]), (&data + x, &data + y)) }?;
    (0..8).for_each(|i| expected[y + i] += expected[x + i]);
    Ok(stream.read_vec(&data, 100)? == expected)
}

fn assert_all_work(bodies: &[&str], forms: &[(&str, &str)]) {
    let device = open("");
    for ((source, options), body) in
        forms.iter().flat_map(|form| bodies.iter().map(move |body| (form, body)))
    {
        let source = source.replace("BODY", body);
        let outcome = device
            .compile(&source, options, "k")
            .and_then(|kernel| adds_at(&device, &kernel, 3, 21));
        assert!(matches!(outcome, Ok(true)), "{outcome:?} for\n{source}");
    }
}

#[test]
fn declarators() {
    assert_all_work(
        &[LOCAL_BODY],
        &[
            (
                "__kernel void k(__global const int* restrict x, volatile __global int* y) BODY",
                "-Werror",
            ),
            ("kernel void k(global const int x[], global int y[8]) BODY", ""),
            (
                "kernel void k(global const int *const x, global int *const restrict y) BODY",
                "-Werror",
            ),
            ("kernel void k(const global int x[], int global *const y) BODY", ""),
            ("kernel void k(constant int *const x, global int (*y)) BODY", ""),
            ("typedef global int *P; kernel void k(P x, P y) BODY", ""),
            (
                "kernel __attribute__((reqd_work_group_size(4, 1, 1))) void k(global int *x __attribute__((unused)), \
             global int *const __attribute__((unused)) y) __attribute__((vec_type_hint(int))) BODY",
                "",
            ),
        ],
    );
}

#[test]
fn comments_and_conditionals() {
    assert_all_work(
        &[LOCAL_BODY],
        &[
            (
                "// kernel void k(int) {\nkernel /* ) { */ void k(global int *x, // , z)\n global int *y /*, z */) /* { */ BODY",
                "",
            ),
            (
                "kernel void k(\n#if __OPENCL_VERSION__ >= 120\n global int *x,\n#else\n int x, it's prose\n#endif\n global int *y) BODY",
                "",
            ),
            (
                "#ifdef OLD\nkernel void k(int z)\n#elif NEW == 2\nkernel void k(global int *x, global int *y)\n#else\n#error\n#endif\nBODY",
                "-D NEW=2",
            ),
            (
                "kernel void k(global int *x\n#ifndef TWO\n) {\n#else\n, global int *y) BODY\n#endif\n",
                "-DTWO",
            ),
            (
                "#if 0\nkernel void k(global int *x, global int *y) {}\n#endif\nconstant char s[] = \"k(x) {\";\nkernel void k(global int *x, global int *y) BODY",
                "",
            ),
            (
                "\u{feff}#if 1\r\nker\\\r\nnel void k(global int *x, // c \\\r\n still a comment\r\n global int *y)\r\n#endif\r\nBODY // end \\",
                "",
            ),
        ],
    );
}

#[test]
fn macros() {
    assert_all_work(
        &[LOCAL_BODY],
        &[
            (
                "#define CAT(a, b) a##b\n#define TEMPLATE(n, t) CAT(n, t)\n#define Dtype int\nkernel void TEMPLATE(k,)(global Dtype *x, global Dtype *const y) BODY",
                "",
            ),
            ("#define ARGS global int *x, global int *const y\nkernel void k(ARGS) BODY", ""),
            (
                "#define KERNEL(n, T) kernel void n(global T *x, global T *y)\nKERNEL(other, float) {}\nKERNEL(k,\n int) BODY",
                "",
            ),
            (
                "#define MAKE(n, T) kernel void n(global T *x, global T *y) BODY\nMAKE(first, short) MAKE(k, int) MAKE(last, long)",
                "",
            ),
            (
                "#define BEGIN {\n#define END }\n#define IN(p) global const int *p\nkernel void NAME(IN(x), SPACE T *y) BEGIN barrier(CLK_LOCAL_MEM_FENCE); END\nkernel void k(IN(x), SPACE T *y) BODY",
                "-DNAME=n -DT=int -D SPACE=global",
            ),
            (
                "kernel void NAME(global int *x, global int *y) BODY",
                "-DNAME=k -cl-std=CL1.2\n-cl-fast-relaxed-math",
            ),
            (
                "#define x input\n#define y output\nkernel void k(global int *x, global int *const y) BODY\n#undef x\n#define k gone",
                "",
            ),
        ],
    );
}

#[test]
fn kernels_that_call_kernels() {
    assert_all_work(
        &[BODY],
        &[
            (
                "kernel void inner(global int *x, global int *y) BODY\nkernel void k(global int *x, global int *y) { inner(x, y); }",
                "",
            ),
            (
                "kernel void inner(global int *, global int *);\nkernel void k(global int *a, global int *b) { inner(a - 1, b + 1); }\nkernel void inner(global int *x, global int *y) { x++; y--; BODY }",
                "",
            ),
            (
                "#define CALL(f) f(x, y)\nkernel void inner(global int *x, global int *y) BODY\nvoid plain(global int *x, global int *y) { CALL(inner); }\nkernel void k(global int *x, global int *y) { CALL(plain); }",
                "",
            ),
        ],
    );
}

#[test]
fn a_call_to_a_kernel_with_local_variables_is_refused_and_the_callee_works() {
    let source = format!(
        "kernel void k(global int *x, global int *y) {LOCAL_BODY}
         void plain(global int *x) {{ k(x, x); }}
         kernel void caller(global int *x) {{ plain(x); }}"
    );
    let device = open("");
    assert_refused(
        device.compile(&source, "", "caller"),
        ErrorKind::Unsupported,
        "`k`, which declares __local",
    );
    assert!(adds_at(&device, &device.compile(&source, "", "k").unwrap(), 3, 21).unwrap());
}

/// A self-referential macro cannot be spelled out: `bias` would be added twice.
#[test]
fn a_macro_that_cannot_be_spelled_out_is_wrapped() {
    let source = "constant int bias = -1;\n#define bias (bias + 1)\n\
                  #define MAKE(n) kernel __attribute__((reqd_work_group_size(4, 1, 1))) \
                  void n(global int *x, global int *y) { size_t i = get_global_id(0); y[i] += x[i] + bias; }\nMAKE(k)";
    assert_all_work(&[BODY], &[(source, "")]);
}

fn with_headers(headers: &[(&str, &str)]) -> (tempfile::TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("sub")).unwrap();
    for (name, text) in headers {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let options = format!("-I {}", folder.path().display());
    (folder, options)
}

#[test]
fn included_files_are_followed() {
    let kernel = format!("#include \"types.h\"\nKERNEL(k) {LOCAL_BODY}");
    let types = "#pragma once\n#include \"types.h\"\nstruct only_once { int a; };\n\
                 #define KERNEL(n) kernel void n(global int *x, global int *const y) // no line break";
    let (_folder, options) = with_headers(&[("sub/kernel.h", &kernel), ("sub/types.h", types)]);
    let line_check = "#if 0\n#include <sub/kernel.h>\n#include \"absent.h\"\n#endif\n#if __LINE__ != 5\n#error\n#endif\n";
    let forms = [
        ("#include \"sub/types.h\"\n#include <sub/kernel.h>", &*options),
        (&format!("{line_check}#include \"sub/types.h\"\nKERNEL(k) BODY"), &options),
    ];
    assert_all_work(&[LOCAL_BODY], &forms);
    let caller = "#include \"sub/kernel.h\"\nKERNEL(caller) { k(x, y); }";
    assert_refused(
        open("").compile(caller, &options, "caller"),
        ErrorKind::Unsupported,
        "calls the kernel `k`",
    );
}

#[test]
fn names_that_clash_with_built_ins_or_with_the_rewrite() {
    assert_all_work(
        &[LOCAL_BODY],
        &[
            (
                "#define x length\n#define y step\nkernel void k(global int *x, global int *const y) BODY",
                "",
            ),
            (
                "#define char int\n#define ulong uint\nkernel void k(global T *x, global T *const y) BODY",
                "-DT=int -DS=\"a\"",
            ),
        ],
    );
    let (device, source) =
        (open(""), format!("kernel void rotate(global int *x, global int *y) {LOCAL_BODY}"));
    assert!(adds_at(&device, &device.compile(&source, "", "rotate").unwrap(), 3, 21).unwrap());
}

#[test]
fn kernels_out_of_sight_are_wrapped_or_get_sub_buffers() {
    let [plain, tiled] = [BODY, LOCAL_BODY]
        .map(|body| format!("kernel void k(global int *x, global int *y) {body}"));
    let both = format!("{tiled}\nkernel void other(global int *x) {{}}");
    let (device, (_folder, options)) =
        (open(""), with_headers(&[("plain.h", &plain), ("tiled.h", &tiled), ("both.h", &both)]));
    let compile = |file: &str, name| {
        device.compile(&format!("#define FILE \"{file}\"\n#include FILE"), &options, name)
    };
    assert!(adds_at(&device, &compile("plain.h", "k").unwrap(), 3, 21).unwrap());
    assert_refused(compile("both.h", "other"), ErrorKind::Unsupported, "may call the kernel `k`");

    let (stream, tiled) = (device.stream().unwrap(), compile("tiled.h", "k").unwrap());
    assert_refused(
        adds_at(&device, &tiled, 3, 21),
        ErrorKind::Unsupported,
        "a multiple of 128 bytes",
    );
    assert_refused(adds_at(&device, &tiled, 0, 0), ErrorKind::Unsupported, "do not overlap");
    let data = stream.upload(&[1; 100]).unwrap();
    let args = (vaddr::Arg::reads(&data + 32, 8), vaddr::Arg::writes(&data + 64, 8));
    // SAFETY: both pointers have eight elements.
    unsafe { stream.launch(&tiled, Grid::new([8]).with_local([4]), args) }.unwrap();
    let expected: Vec<i32> = (0..100).map(|i| 1 + i32::from((64..72).contains(&i))).collect();
    assert_eq!(stream.read_vec(&data, 100).unwrap(), expected);
}

#[test]
fn lines_keep_their_numbers() {
    let device = open("");
    let source = "#define K(n) kernel void n(global int *out)\n#if 1\nK(\nk\n) {\n#endif\n*out = __LINE__; }";
    let (stream, kernel) = (device.stream().unwrap(), device.compile(source, "", "k").unwrap());
    let out = stream.upload(&[0, 0]).unwrap();
    // SAFETY: the kernel writes one element.
    unsafe { stream.launch(&kernel, 1, (&out + 1,)) }.unwrap();
    assert_eq!(stream.read_vec(&out, 2).unwrap(), [0, 7]);
    assert_refused(device.compile(source, "", "missing"), ErrorKind::Build, "it has k");
    assert_refused(device.compile("", "", "k"), ErrorKind::Build, "it has none");
    assert_refused(device.compile("\n\0;", "", "k"), ErrorKind::Build, "line 2");
}

#[test]
fn compiling_runs_nothing_of_the_source() {
    let source = "#define sizeof(x) (*(volatile global uint*)8 = 1)
        typedef struct { int a; } S;
        kernel void k(global S *p) {}";
    assert_eq!(crate::open("").compile(source, "", "k").unwrap().params().unwrap().len(), 1);
}
