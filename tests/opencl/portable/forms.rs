//! P8: ways to write a kernel. Each one is `k(x, y)`, and must do `y[i] += x[i]` at odd offsets.

use vaddr::{ErrorKind, Grid};

use crate::common::assert_refused;
use crate::kernel_forms::{self, adds_at, assert_adds, with_headers};
use crate::open;

const BODY: &str = "{ size_t i = get_global_id(0); y[i] += x[i]; }";

/// The same through a `__local` array, which only a rewrite in place can offset.
const LOCAL_BODY: &str = "{ local int t[4]; size_t i = get_global_id(0), l = get_local_id(0); \
                          t[l] = x[i ^ 3]; barrier(CLK_LOCAL_MEM_FENCE); y[i] += t[l ^ 3]; }";

fn assert_all_work(bodies: &[&str], forms: &[(&str, &str)]) {
    let device = open("");
    for ((source, options), body) in
        forms.iter().flat_map(|form| bodies.iter().map(move |body| (form, body)))
    {
        assert_adds(&device, &source.replace("BODY", body), options);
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

#[test]
fn includes_named_by_macros() {
    kernel_forms::assert_includes_named_by_macros_work(&open(""));
}

#[test]
fn trigraphs_and_digraphs() {
    kernel_forms::assert_trigraphs_and_digraphs_work(&open(""));
}

#[test]
fn strings_pragmas_and_line_numbers_in_macros() {
    kernel_forms::assert_strings_pragmas_and_line_numbers_work(&open(""));
}

/// Clang takes the line on which the invocation ends, except in an argument.
#[test]
fn line_numbers_in_a_macro_over_several_lines_are_the_drivers_own() {
    let source = "#define HERE() __LINE__
        #define SUM(given) (HERE() + 100 * given)
        #define MAKE(given) kernel void k(global int *x, global int *y) BODY
        enum { EXPECTED = SUM(
            HERE()
        ) + 303 }; \n MAKE(
            HERE()
        )";
    let body = kernel_forms::body("SUM(given) - EXPECTED");
    assert_all_work(&[&body], &[(source, "")]);
}

#[test]
fn errors_name_what_the_source_contains() {
    let device = open("");
    let source = format!(
        "\n#define MAKE kernel void k(global int *x, global int *y) {}\nMAKE",
        kernel_forms::body("__COUNTER__")
    );
    let launched = adds_at(&device, &device.compile(&source, "", "k").unwrap(), 3, 21);
    assert_refused(launched, ErrorKind::Unsupported, "the macro at line 3 uses `__COUNTER__`");
    let clash = device.compile("int vaddr_byte(void); kernel void k() {}", "", "k");
    assert_refused(clash, ErrorKind::Unsupported, "uses `vaddr_byte`");

    // The inner name matches two files, so it is left to the driver, which needs the outer file's folder.
    let kernel = format!("kernel void k(global int *x, global int *y) {BODY}");
    let headers =
        [("sub/outer.h", "#include \"inner.h\""), ("sub/inner.h", &kernel), ("inner.h", "#error")];
    let (_folder, options) = with_headers(&headers);
    assert_adds(&device, "#include \"sub/outer.h\"", &options);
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
fn a_header_is_read_once_only_if_its_pragma_is_reached() {
    let headers = [
        ("twice.h", "#ifdef ONCE\n#pragma once\n#endif\n+ 1"),
        ("once.h", "_Pragma(\"once\")\n+ 10"),
    ];
    let (_folder, options) = with_headers(&headers);
    let includes = "#include \"twice.h\"\n#include \"once.h\"\n".repeat(2);
    let source = format!(
        "typedef char check[0\n{includes} == 12 ? 1 : -1];\nkernel void k(global int *x, global int *y) {BODY}"
    );
    assert_adds(&open(""), &source, &options);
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
                "-DT=int",
            ),
        ],
    );
    let (device, source) =
        (open(""), format!("kernel void rotate(global int *x, global int *y) {LOCAL_BODY}"));
    assert!(adds_at(&device, &device.compile(&source, "", "rotate").unwrap(), 3, 21).unwrap());
}

#[test]
fn an_option_with_quotes() {
    let source = "kernel void k(global T *x, global T *const y) BODY";
    assert_all_work(&[LOCAL_BODY], &[(source, "-DS=\"a\" -DT=int")]);
}

#[test]
fn kernels_out_of_sight_are_wrapped_or_get_sub_buffers() {
    let [plain, tiled] = [BODY, LOCAL_BODY]
        .map(|body| format!("kernel void k(global int *x, global int *y) {body}"));
    let both = format!("{tiled}\nkernel void other(global int *x) {{}}");
    // A name that matches two files is left to the driver.
    let headers = [("plain.h", &*plain), ("tiled.h", &tiled), ("both.h", &both)];
    let [(_first, first), (_second, second)] = [(); 2].map(|()| with_headers(&headers));
    let (device, options) = (open(""), format!("{first} {second}"));
    let compile =
        |file: &str, name| device.compile(&format!("#include \"{file}\""), &options, name);
    assert!(adds_at(&device, &compile("plain.h", "k").unwrap(), 3, 21).unwrap());
    assert_refused(compile("both.h", "other"), ErrorKind::Unsupported, "may call the kernel `k`");

    let (stream, tiled) = (device.stream().unwrap(), compile("tiled.h", "k").unwrap());
    let alignment = device.properties().alignment as usize;
    let needs = format!("a multiple of {alignment} bytes");
    assert_refused(adds_at(&device, &tiled, 3, 21), ErrorKind::Unsupported, &needs);
    assert_refused(adds_at(&device, &tiled, 0, 0), ErrorKind::Unsupported, "do not overlap");
    let (x, y, len) = (alignment / 4, alignment / 2, alignment);
    let data = stream.upload(&vec![1; len]).unwrap();
    let args = (vaddr::Arg::reads(&data + x, 8), vaddr::Arg::writes(&data + y, 8));
    // SAFETY: both pointers have eight elements.
    unsafe { stream.launch(&tiled, Grid::new([8]).with_local([4]), args) }.unwrap();
    let expected: Vec<i32> = (0..len).map(|i| 1 + i32::from((y..y + 8).contains(&i))).collect();
    assert_eq!(stream.read_vec(&data, len).unwrap(), expected);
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
