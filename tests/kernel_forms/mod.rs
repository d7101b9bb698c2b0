//! Kernels that OpenCL and the portable subset on CUDA must both take at any offset. Each one is
//! `k(x, y)`, and must do `y[i] += x[i]`.

use vaddr::{Device, Grid, Kernel};

/// This kernel has a `__local` array, so that only a rewrite in place can give it offsets. `EXTRA` is added
/// to each element, and must be 0.
const BODY: &str = "{ local int t[4]; size_t i = get_global_id(0), l = get_local_id(0); \
                    t[l] = x[i ^ 3]; barrier(CLK_LOCAL_MEM_FENCE); y[i] += t[l ^ 3] + EXTRA; }";

pub const PARAMS: &str = "global const int *x, global int *y";

pub fn body(extra: &str) -> String {
    BODY.replace("EXTRA", &format!("({extra})"))
}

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

#[track_caller]
pub fn assert_adds(device: &Device, source: &str, options: &str) {
    let kernel = device.compile(source, options, "k");
    let outcome = kernel.and_then(|kernel| adds_at(device, &kernel, 3, 21));
    assert!(matches!(outcome, Ok(true)), "{outcome:?} on {device} with `{options}` for\n{source}");
}

/// A folder with these files, and the option that names it.
pub fn with_headers(headers: &[(&str, &str)]) -> (tempfile::TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in headers {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let options = format!("-I {}", folder.path().display());
    (folder, options)
}

pub fn assert_includes_named_by_macros_work(device: &Device) {
    let params = format!("#ifndef PARAMS\n#define PARAMS {PARAMS}\n#endif\n");
    let kernel = format!("#include QUOTE(FOLDER/params.h)\nkernel void k(PARAMS) {}", body("0"));
    let (folder, search) = with_headers(&[
        ("params.h", &params),
        ("sub/kernel.cl", &kernel),
        ("wrong.h", "#define PARAMS global const int *y, global int *x"),
        (
            "choose.h",
            "\u{feff}#if CHAR_BIT == 8\r\n#define NAME params\r\n#else\r\n#define NAME wrong\r\n#endif",
        ),
    ]);
    let quote = "#define TEXT(x) #x\n#define QUOTE(x) TEXT(x)\n";
    let after = format!("kernel void k(PARAMS) {}\nkernel void other(PARAMS) {{}}", body("0"));
    for include in [
        "#include TEXT( params.h )",
        "#define HEADER <params.h>\n#include HEADER",
        "#include \"choose.h\"\n#include QUOTE(NAME.h)",
        "#ifdef ABSENT\n#include ABSENT(wrong.h)\n#else\n#include TEXT(params.h)\n#endif",
    ] {
        assert_adds(device, &format!("{quote}{include}\n{after}"), &search);
    }
    // As hashcat builds its kernels: with no search path, and with the macros among the options.
    let options =
        format!("-D FOLDER={} -D TEXT(x)=#x -D QUOTE(x)=TEXT(x)", folder.path().display());
    assert_adds(device, "#ifdef FOLDER\n#include QUOTE(FOLDER/sub/kernel.cl)\n#endif", &options);
}

pub fn assert_trigraphs_and_digraphs_work(device: &Device) {
    let (_folder, options) = with_headers(&[("zero.h", "??=define ZERO ??/\n (??-0 + 1)")]);
    let kernel =
        format!("kernel void k({PARAMS}) {}\nkernel void other({PARAMS}) {{}}", body("ZERO"));
    let respelled = |with: [&str; 4]| {
        ["{", "}", "[", "]"]
            .iter()
            .zip(with)
            .fold(kernel.clone(), |text, (a, b)| text.replace(a, b))
    };
    for source in [
        format!("// what??/ no??!\n#define ZERO 0\n// what??/\n#define ZERO 1\n{kernel}"),
        format!("??=include \"zero.h\"\n{}", respelled(["??<", "??>", "??(", "??)"])),
        format!("%:if 1\n%:define ZERO 0\n%:endif\n{}", respelled(["<%", "%>", "<:", ":>"])),
    ] {
        assert_adds(device, &source, &options);
    }
}

/// Each kernel is made wholly by a macro, which therefore has to be spelled out.
pub fn assert_strings_pragmas_and_line_numbers_work(device: &Device) {
    let (_folder, options) = with_headers(&[("empty.h", "\n\n")]);
    let macros = "#define TEXT(x) #x\n#define QUOTE(x) TEXT(x)\n#define HERE __LINE__\n\
                  #define UNROLL(n) _Pragma(TEXT(unroll n))\n";
    let make =
        |extra: &str| format!("#define MAKE(n, given) kernel void n({PARAMS}) {}\n", body(extra));
    let looping =
        make("0").replace("y[i] +=", "UNROLL(2) for (int j = 0; j < 2; j++) if (j) y[i] +=");
    for source in [
        make("sizeof(#given) - 14") + "MAKE(k,  a  +\n \"b\\n\"/**/c d )",
        make("sizeof(TEXT(FLT_MAX)) + sizeof(QUOTE(n)) - 10") + "MAKE(k, 0)",
        looping + "MAKE(k, 0)",
        make("HERE + 10 * given - 66") + "MAKE(k, __LINE__)",
        make("HERE + sizeof(QUOTE(__LINE__)) - 106")
            + "#line 100\n#include \"empty.h\"\n\nMAKE(k, 0)",
    ] {
        assert_adds(device, &format!("{macros}{source}"), &options);
    }
}
