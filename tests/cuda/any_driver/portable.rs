//! One source, one call and one grid. Beside the stand-in, PoCL must give the same values.

use std::fmt::Debug;

use bytemuck::Pod;
use vaddr::{Arg, Device, ErrorKind, Grid, Stream};

use crate::common::assert_refused;
use crate::{cpp_forms, is_on_hardware, kernel_forms, open, with_driver};

pub fn on_both(body: impl Fn(&Stream)) {
    with_driver(|| {
        let specs = if is_on_hardware() { &["cuda"][..] } else { &["cuda", "opencl"] };
        specs.iter().for_each(|spec| body(&Device::open(spec).unwrap().stream().unwrap()));
    });
}

/// Runs the kernel `k`, whose first parameter is `data` at an odd offset, and returns that.
#[track_caller]
pub fn run<T: Pod + PartialEq + Debug>(
    stream: &Stream,
    (source, options): (&str, &str),
    grid: impl Into<Grid>,
    data: &[T],
    more: &[Arg<'_>],
) -> Vec<T> {
    let kernel = stream.device().compile(source, options, "k").unwrap();
    let canaries = bytemuck::pod_collect_to_vec::<u8, T>(&vec![0xa5; 301 * size_of::<T>()]);
    let all = stream.upload(&[&canaries, data, &canaries].concat()).unwrap();
    let args = [&[Arg::from(&all + 301)], more].concat();
    // SAFETY: each test's kernel keeps within its data.
    unsafe { stream.launch(&kernel, grid, &args[..]) }.unwrap();
    let all = stream.read_vec(&all, all.len()).unwrap();
    assert!(all.starts_with(&canaries) && all.ends_with(&canaries), "{} overran", stream.device());
    all[301..][..data.len()].to_vec()
}

#[test]
fn each_work_item_runs_once_whatever_the_grid() {
    let source = "size_t place(void) {
        return (get_global_id(2) * get_global_size(1) + get_global_id(1)) * get_global_size(0) + get_global_id(0);
    }
    kernel void k(global uint *p) { p[place()] += 10 * place() + get_work_dim() + get_global_id(3); }";
    on_both(|stream| {
        let grids: [&[usize]; 7] =
            [&[1], &[257], &[1009], &[300, 7], &[3, 333], &[5, 3, 131], &[1, 1, 70]];
        let rows = Grid::new([2, 66_000, 2]).with_local([1, 1, 1]);
        for grid in grids.map(Grid::new).into_iter().chain([rows]) {
            let (items, dims) = (grid.items() as u32, grid.global().len() as u32);
            let expected: Vec<u32> = (0..items).map(|place| 10 * place + dims).collect();
            assert!(
                run(stream, (source, ""), grid, &vec![0; grid.items()], &[]) == expected,
                "{grid:?}"
            );
        }
    });
}

const GROUPS: &str = "kernel void k(global uint *p) {
    local uint total;
    if (get_local_id(0) == 0) total = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_inc(&total);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (total == get_local_size(0)) p[get_global_id(0)] = 10000 * get_num_groups(0) + total;
}";

#[test]
fn a_kernel_that_sees_its_groups_gets_whole_ones() {
    on_both(|stream| {
        for items in [1000, 263] {
            let found = run(stream, (GROUPS, ""), items, &vec![0u32; items], &[]);
            assert!(found.iter().all(|&value| value == found[0]), "{found:?}");
            assert_eq!(found[0] / 10000 * (found[0] % 10000), items as u32);
        }
    });
}

#[test]
fn a_local_size_that_does_not_divide_makes_the_last_group_smaller() {
    with_driver(|| {
        let found =
            run(&open().1, (GROUPS, ""), Grid::new([70]).with_local([64]), &[0u32; 70], &[]);
        assert_eq!(found, [&[20064; 64][..], &[20006; 6]].concat());
    });
}

#[test]
fn local_memory_is_shared_however_it_is_declared() {
    let source = "#define TILE(name) __local int name[2 * HALF]
    typedef struct { int *unused; int value; } boxed;
    constant int weights[] = {1, 10, 100, 1000};
    local int *second(local int *pair) { return pair + 1; }
    __attribute__((reqd_work_group_size(2 * HALF, 1, 1))) __kernel
    void k(__global int *restrict p, local char *bytes, local double doubles[], private int by) {
        TILE(a);
        volatile local int b[2][HALF], c;
        int local __attribute__((aligned(16))) d[8];
        local struct { int x; } e[8];
        local int *view = a, (*rows)[HALF] = (local int (*)[HALF])d;
        size_t i = get_local_id(0), j = 7 - i;
        view[i] = bytes[i] = doubles[i] = b[i / 4][i % 4] = d[i] = e[i].x = p[get_global_id(0)];
        if (i == 3) c = by;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (local int *q = a; q != a + 1; q++) by = *second(q + 0) - a[1] + c;
        p[get_global_id(0)] = by * weights[2] + a[j] + bytes[j] + doubles[j] + b[j / 4][j % 4] + rows[j / 4][j % 4] + e[j].x;
    }";
    on_both(|stream| {
        let args = [Arg::local::<u8>(9), Arg::local::<f64>(8), 3.into()];
        let (data, grid): (Vec<i32>, _) = ((0..16).collect(), Grid::new([16]).with_local([8]));
        let expected: Vec<i32> = (0..16).map(|i| 300 + 6 * (i ^ 7)).collect();
        assert_eq!(run(stream, (source, "-DHALF=4 -cl-mad-enable"), grid, &data, &args), expected);
    });
}

#[test]
fn the_required_group_size_is_used_and_enforced() {
    with_driver(|| {
        let source = "enum { SIDE = 3 }; typedef int image_id_t;
            kernel void k(global int *p) __attribute__((reqd_work_group_size(SIDE, 2, 1))) {
                p[get_global_id(1) * 6 + get_global_id(0)] = 10 * get_local_size(0) + get_local_size(1);
            }";
        let (device, stream) = open();
        assert_eq!(run(&stream, (source, ""), [6, 2], &[0; 12], &[]), [32; 12]);
        let (kernel, p) =
            (device.compile(source, "", "k").unwrap(), stream.upload(&[0; 12]).unwrap());
        // SAFETY: the launch is refused, and would be in bounds.
        let launched =
            unsafe { stream.launch(&kernel, Grid::new([6, 2]).with_local([6, 1]), (&p,)) };
        assert_refused(launched, ErrorKind::InvalidInput, "required [3, 2, 1]");
    });
}

#[test]
fn more_than_48_kib_of_local_memory_can_be_asked_for() {
    with_driver(|| {
        let source = "kernel void k(global int *p, local int *big) { big[15000] = *p; *p = big[15000] + 1; }";
        assert_eq!(run(&open().1, (source, ""), 1, &[4], &[Arg::local::<i32>(15_001)]), [5]);
    });
}

/// Expressions of `x` = 0.75 and `y` = -2.5, with their values.
fn real_cases() -> Vec<(&'static str, f64)> {
    let (x, y) = (0.75f64, -2.5f64);
    vec![
        ("sqrt(x) + rsqrt(x) + cbrt(x)", x.sqrt() + x.powf(-0.5) + x.cbrt()),
        ("exp(x) + exp2(x) + exp10(x) + expm1(x)", x.exp() + x.exp2() + 10f64.powf(x) + x.exp_m1()),
        ("log(x) + log2(x) + log10(x) + log1p(x)", x.ln() + x.log2() + x.log10() + x.ln_1p()),
        ("sin(x) + 2 * cos(x) + tan(x) + tanh(x)", x.sin() + 2.0 * x.cos() + x.tan() + x.tanh()),
        (
            "asin(x) + 2 * acos(x) + atan(x) + atan2(y, x)",
            x.asin() + 2.0 * x.acos() + x.atan() + y.atan2(x),
        ),
        ("sinh(x) + 2 * cosh(x) + hypot(x, y)", x.sinh() + 2.0 * x.cosh() + x.hypot(y)),
        ("erf(x) + 2 * erfc(x) + tgamma(x + x + x + x)", 3.288_844_366_346_485),
        ("pow(x, y) + powr(x, y) + pown(y, 3)", 2.0 * x.powf(y) + y.powi(3)),
        ("fabs(y) + 10 * floor(y) + 100 * ceil(y) + 1000 * trunc(y)", 2.5 - 30.0 - 200.0 - 2000.0),
        ("round(y) + 10 * rint(y) + fmod(y, x) + copysign(x, y)", -3.0 - 20.0 - 0.25 - 0.75),
        (
            "fmin(x, y) + 10 * fmax(x, y) + 100 * min(x, y) + 1000 * max(x, y)",
            y + 10.0 * x + 100.0 * y + 1000.0 * x,
        ),
        ("fma(x, y, x) + mad(y, y, x)", x * y + x + y * y + x),
        ("clamp(y, -x, x) + 10 * mix(x, y, x)", -x + 10.0 * (x + (y - x) * x)),
        ("step(x, y) + 10 * step(y, x) + 100 * sign(y) + sign(x - x)", 10.0 - 100.0),
        (
            "smoothstep((T)0, (T)1, x) + degrees(x) + radians(y)",
            0.84375 + x.to_degrees() + y.to_radians(),
        ),
        ("select(x, y, (FLAG)1) + 10 * select(x, y, (FLAG)0)", y + 10.0 * x),
        (
            "!!isnan((T)NAN) + 2 * !!isinf((T)INFINITY) + 4 * !!isfinite(x) + 8 * !!signbit(y) + 16 * !!isnan(x)",
            15.0,
        ),
        (
            "isnormal(x) + 2 * isless(y, x) + 4 * isgreater(y, x) + 8 * isunordered(x, powr(y, (T)2)) + 16 * copysign(x, -1)",
            -1.0,
        ),
        (
            "M_PI + M_E + M_SQRT2 + M_LN2",
            std::f64::consts::PI + 1f64.exp() + 2f64.sqrt() + 2f64.ln(),
        ),
        (
            "(FLT_MAX > 3.4e38f) + 2 * (DBL_MAX > 1e308) + 4 * (1 + FLT_EPSILON > 1) + 8 * (M_PI_F == (float)M_PI)",
            15.0,
        ),
        (
            "round(100 * (native_exp(0.0f) + half_sqrt(4.0f) + native_divide(1.0f, 4.0f) + native_recip(2.0f)))",
            375.0,
        ),
    ]
}

fn assigning<T>(cases: &[(&str, T)], declarations: &str) -> String {
    let statements = cases.iter().enumerate().map(|(at, (text, _))| format!("p[{at}] = {text};\n"));
    let body: String = statements.collect();
    format!(
        "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\nkernel void k(global T *p, {declarations}) {{\n{body}}}"
    )
}

#[test]
fn maths_agrees_with_the_host_in_float_and_double() {
    on_both(|stream| {
        let cases = real_cases();
        let (source, len) = (assigning(&cases, "T x, T y"), cases.len());
        let singles = (&*source, "-DT=float -DFLAG=int");
        let singles =
            run(stream, singles, 1, &vec![0f32; len], &[0.75f32.into(), (-2.5f32).into()]);
        let doubles = (&*source, "-DT=double -DFLAG=long");
        let doubles = run(stream, doubles, 1, &vec![0f64; len], &[0.75.into(), (-2.5).into()]);
        for (((text, expected), single), double) in cases.into_iter().zip(singles).zip(doubles) {
            let errors = [f64::from(single), double].map(|found| (found / expected - 1.0).abs());
            assert!(
                errors[0] < 1e-5 && errors[1] < 1e-13,
                "{text} on {}: {single}, {double}",
                stream.device()
            );
        }
    });
}

#[test]
fn integer_built_ins_agree_with_the_host() {
    let cases: [(&str, i64); 17] = [
        (
            "mul_hi((short)(4000 * i), (short)(4000 * i)) + 100000 * mul_hi((uchar)i, (uchar)i)",
            24_211_962,
        ),
        (
            "mul_hi((ulong)i, 16UL) + 100 * mul_hi((long)i, 16L) + 1000 * mul_hi((char)i, (char)100)",
            15 - 100 - 3000,
        ),
        (
            "popcount(((global char2 *)cell)->y) + clz(((global char2 *)cell)->x) + FLT_MANT_DIG",
            8 + 24,
        ),
        ("min(i, 3) + 100 * max(i, 3) + 10000 * clamp(i, -2, 2)", -7 + 300 - 20_000),
        ("min(u, 3u) + (long)max(get_global_id(0), (size_t)5)", 8),
        (
            "abs(i) + (long)abs(INT_MIN + 7 + i) + abs((char)i) + abs(u)",
            14 + (1 << 31) + 0x8000_0001,
        ),
        ("mul24(i, 3) + 100 * mad24(i, i, 1)", 4979),
        ("mul_hi(u, u) + (long)mul_hi(i, INT_MAX)", 0x4000_0001 - 4),
        ("popcount(i) + 100 * popcount((char)i) + 10000 * popcount(u)", 30 + 600 + 20_000),
        ("clz(u >> 4) + 100 * clz((uchar)1) + 10000 * clz(0L) + clz(i)", 4 + 700 + 640_000),
        ("rotate(u, 1u) + 100 * (long)rotate((uchar)129, (uchar)10) + rotate(i, 32)", 3 + 600 - 7),
        ("as_int(1.0f) + (long)as_float(0x40000000)", 0x3f80_0000 + 2),
        ("convert_int(-2.9f) + convert_long(u) + (long)convert_float(i)", -2 + 0x8000_0001 - 7),
        ("sizeof(long) + 10 * sizeof(ushort) + 100 * sizeof(float4) + ((char)200 < 0)", 1629),
        (
            "(atomic_xchg(cell, 12), atomic_add(cell, 3), atomic_sub(cell, 1), atomic_dec(cell), *cell)",
            13,
        ),
        (
            "(atomic_and(cell, 6), atomic_or(cell, 9), atomic_xor(cell, 3), atomic_min(cell, 20), *cell)",
            14,
        ),
        (
            "(atomic_max(cell, 30), atomic_cmpxchg(cell, 1, 2), atomic_cmpxchg(cell, 30, 5), *cell)",
            5,
        ),
    ];
    on_both(|stream| {
        let (source, cell) =
            (assigning(&cases, "int i, uint u, global int *cell"), stream.upload(&[0]).unwrap());
        let args = [(-7).into(), 0x8000_0001u32.into(), Arg::from(&cell)];
        let found = run(stream, (&source, "-D T=long"), 1, &[0i64; 17], &args);
        cases.iter().zip(found).for_each(|((text, expected), found)| {
            assert_eq!(found, *expected, "{text} on {}", stream.device());
        });
    });
}

#[test]
fn conditionals_includes_and_users_macros_are_followed() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tile.h"), "#pragma once\n#define TILE local int tile[2]\n")
        .unwrap();
    // These names are also the prelude's or the entry's own.
    let source = "\u{feff}#include \"tile.h\"\r\n#define x 100\r\n#define T int\r\n#define range 7\r\n\
        #if defined(cl_khr_fp64) && __OPENCL_VERSION__ >= 110 && WIDE > 1\r\n\
        kernel void k(global T *p, float2 by) {\r\n#else\r\nkernel void k(half nonsense) {\r\n#endif\r\n\
        TILE; tile[get_local_id(0)] = p[get_local_id(0)]; barrier(CLK_LOCAL_MEM_FENCE);\r\n\
        p[get_local_id(0)] = tile[1 - get_local_id(0)] + x + range + by.y; }";
    on_both(|stream| {
        let options = format!("-I {} -D WIDE=2", folder.path().display());
        let (grid, by) = (Grid::new([2]).with_local([2]), [0.0f32, 1000.0]);
        assert_eq!(
            run(stream, (source, &options), grid, &[1, 2], &[Arg::value(&by)]),
            [1109, 1108]
        );
    });
}

#[test]
fn includes_named_by_macros() {
    with_driver(|| kernel_forms::assert_includes_named_by_macros_work(&open().0));
}

#[test]
fn trigraphs_and_digraphs() {
    with_driver(|| kernel_forms::assert_trigraphs_and_digraphs_work(&open().0));
}

#[test]
fn strings_pragmas_and_line_numbers_in_macros() {
    with_driver(|| kernel_forms::assert_strings_pragmas_and_line_numbers_work(&open().0));
}

#[test]
fn cpp_for_opencl() {
    with_driver(|| cpp_forms::assert_cpp_works(&open().0));
}

#[test]
fn a_kernel_follows_real_pointers_that_are_stored() {
    with_driver(|| {
        let (stream, source) =
            (open().1, "kernel void k(global int *p, global int *global *t) { *p = t[0][1]; }");
        let target = stream.upload(&[1, 2, 3]).unwrap();
        let table = stream.upload(&[(&target + 1).addr().get()]).unwrap();
        assert_eq!(run(&stream, (source, ""), 1, &[0], &[Arg::from(&table)]), [3]);
    });
}

#[test]
fn an_error_in_a_header_names_that_file() {
    let (_folder, options) =
        kernel_forms::with_headers(&[("a.h", "\nfloat3 v;"), ("b.h", "\nint v = w;"), ("c.h", "")]);
    with_driver(|| {
        let compile = |source| open().0.compile(source, &options, "k");
        assert_refused(
            compile("#include <a.h>"),
            ErrorKind::Unsupported,
            "line 2 of \"a.h\": the type",
        );
        assert_refused(compile("#include <b.h>"), ErrorKind::Build, "b.h(2)");
        assert_refused(
            compile("#include <c.h>\n\nfloat3 v;"),
            ErrorKind::Unsupported,
            "line 3: the type",
        );
    });
}

#[test]
fn signatures_are_read_as_on_opencl() {
    let source = "typedef struct { double a; char b; } pair; typedef global const short *shorts;
        kernel void k(shorts a, const __constant pair *b, global void *c, global float4 *d, volatile global long e[],
                      pair f, uchar g, double h, local int *i) {}";
    on_both(|stream| {
        use vaddr::{Access::*, ParamKind::*, ValueClass::*};
        let kernel = stream.device().compile(source, "", "k").unwrap();
        let kinds: Vec<_> = kernel.params().unwrap().iter().map(|param| param.kind).collect();
        let pointers = [(2, Read), (8, Read), (1, ReadWrite), (16, ReadWrite), (8, ReadWrite)];
        let values = [(16, Other), (1, Integer), (8, Float)];
        let pointers = pointers.map(|(alignment, access)| Pointer { alignment, access });
        let values = values.map(|(len, class)| Value { len_bytes: Some(len), class });
        assert_eq!(kinds, [&pointers[..], &values, &[Local]].concat(), "{}", stream.device());
    });
}

#[test]
fn a_shift_wraps_its_count() {
    let source = "#define ROTATE(x, n) ((x) << (n) | (x) >> (32 - (n)))
    #define WIDTH (1 << (1 + 1))
    #if WIDTH == 4
    enum { ONE = 1, TWO = ONE << ONE, MASK = ~0 << (4) };
    #define most(a, b) a
    #endif
    typedef struct __attribute__((packed)) { char pad; uint word; } odd;
    kernel void k(global long *p, int n) {
        uint words[WIDTH] = {5, 5, 5, 5}, *next = words;
        uchar byte = 1;
        odd o = {0, 3};
        p[0] = ROTATE(7u, n - 33) + (1 << 33);
        p[1] = 1L << n + 32 << n;
        p[2] = -64 >> -n + 2;
        p[3] = byte << n + 8;
        if (n) *next++ <<= n; else do (*next) >>= n; while (0);
        for (int i = 0; i < 1; i++) words[TWO >> n] >>= n, words[2] <<= words[3] >>= n;
        switch (n) { case (16 << ONE) + 1: o.word <<= n; }
        p[4] = words[0] * 1000 + words[1] * 100 + words[2] + (next - words);
        p[5] = o.word;
        6[p] <<= n;
        int most = 3;
        most <<= 1 | 32;
        p[7] = ROTATE(most, n) + MASK;
    }";
    on_both(|stream| {
        let found = run(stream, (source, ""), 1, &[1i64; 8], &[33.into()]);
        assert_eq!(found, [9, 1 << 34, -32, 512, 10_221, 6, 1 << 33, -4], "{}", stream.device());
    });
}

#[test]
fn templates_and_overloads_keep_their_own_angle_brackets() {
    let templates = "template <class T> struct box { T value; };
    template <bool B> struct flag { int value = B; };
    template <class T> T &at(global long *p, int i) { return ((T *)p)[i]; }
    template <class... T> int fold(T... counts) { return (1 << ... << counts); }
    int second(int, int b) { return b; }
    kernel void k(global long *p, int n) {
        box<box<box<int>>> b = {{{8}}};
        box<flag<true && true>> f;
        at<long>(p, 0) <<= n + 7;
        if constexpr (true) *reinterpret_cast<global uint *>(p + 1) <<= n;
        p[2] = static_cast<box<int>>(b.value.value).value >> n + f.value.value;
        p[3] = second(n < 1, n < 256 >> n) + fold(1, 2);
    }";
    let overloads = "enum E { A, B }; E operator<<(E, int n) { return E(n); }
    kernel void k(global long *p, int n) { p[0] = A << n - 32; }";
    with_driver(|| {
        let run =
            |source| run(&open().1, (source, cpp_forms::OPTIONS), 1, &[3i64; 4], &[33.into()]);
        assert_eq!((run(templates), run(overloads)[0]), (vec![3 << 40, 6, 2, 9], 1));
    });
}

#[test]
fn infinity_is_a_constant() {
    let source = "constant float limits[] = {-INFINITY, HUGE_VALF};
        kernel void k(global float *p) { p[get_global_id(0)] = limits[get_global_id(0)]; }";
    on_both(|stream| {
        assert_eq!(run(stream, (source, ""), 2, &[0f32; 2], &[]), [-1.0 / 0.0, 1.0 / 0.0])
    });
}

#[test]
fn what_is_outside_the_subset_is_refused_with_its_line() {
    with_driver(|| {
        use ErrorKind::{Build, Unsupported};
        let device = open().0;
        for (body, kind, naming) in [
            ("float3 v;", Unsupported, "line 3: the type `float3`"),
            ("struct none {} v;", Unsupported, "line 3: an empty struct"),
            ("double4 v;", Unsupported, "line 3: the type `double4`"),
            (
                "typedef float v __attribute__((ext_vector_type(4)));",
                Unsupported,
                "ext_vector_type",
            ),
            (
                "\n#define shared local\nshared int t[2];",
                Unsupported,
                "line 5: a local variable beside",
            ),
            ("half h;", Unsupported, "line 3: the type `half`"),
            ("typedef local int tile[4];", Unsupported, "line 3: `local` in a typedef"),
            ("global int *local q;", Unsupported, "line 3: `local` in a typedef or after"),
            ("local int a[4], *b;", Unsupported, "line 3: one declaration"),
            ("float4 v = (float4)(1, 2, 3, 4);", Build, "source(3)"),
            ("undeclared = 1;", Build, "source(3): error: identifier \"undeclared\""),
            ("{", Build, "expected a \"}\""),
            ("\n#error stop here", Build, "source(4)"),
            ("\n#include \"absent.h\"", Build, "absent.h"),
            ("\n#pragma pop_macro(\"V\")", Unsupported, "line 4 has a `pop_macro` pragma"),
            (
                "\n#define T local int t[1 + __COUNTER__]\nT;",
                Unsupported,
                "line 5 uses `__COUNTER__`",
            ),
        ] {
            let source = format!("#if 1\nkernel void k(global int *p) {{\n{body}\n}}\n#endif");
            assert_refused(device.compile(&source, "", "k"), kind, naming);
        }
        let two = "void helper(void) {} kernel void a() {} kernel void b(void) {}";
        assert_refused(device.compile(two, "", "helper"), Build, "it has a, b");
        assert_refused(device.compile("", "", "k"), Build, "it has none");
        assert_refused(device.compile("kernel\0 void", "", "k"), Build, "NUL");
        assert_refused(
            device.compile(two, "-cl-single-precision-constant", "a"),
            Unsupported,
            "nothing like",
        );
        assert_eq!(
            device.compile(two, "-cl-fast-relaxed-math -w", "b").unwrap().params(),
            Some(&[][..])
        );
    });
}

#[test]
fn a_launch_on_a_range_commits_only_its_footprint_and_checks_its_casts() {
    let source = "kernel void k(global const int *p, int at) { *(global long *)(p + at) = (7L << 32) + at; }";
    on_both(|stream| {
        let device = stream.device();
        let (kernel, flat) =
            (device.compile(source, "", "k").unwrap(), device.reserve::<i32>(1 << 28).unwrap());
        // SAFETY: both elements lie in the range.
        let launch = |start: usize| unsafe { stream.launch(&kernel, 1, (&flat + start, 1 << 27)) };
        assert_refused(launch(1), ErrorKind::Misaligned, "aligned to 8 bytes");
        launch(2).unwrap();
        assert_eq!(stream.read_vec(&flat + (1 << 27) + 1, 3).unwrap(), [0, 1 << 27, 7]);
        assert!(device.stats().live_bytes <= 2 << 20);
    });
}
