//! The ways in which real kernels index, write, cast and store.

use vaddr_clc::{Argument, Dialect, Footprint};

use crate::{
    DIALECT, UNTOUCHED, assert_exact, assert_unknown, footprint, grid, kernel, launch, read,
    report, source_of,
};

#[test]
fn indices_are_bounded_to_the_byte() {
    let id = "int i = get_global_id(0);";
    for (body, n, elements) in [
        ("if (i < n) p[i] = 0;", 100, 0..100),
        ("if (n > i && !(i < 7)) p[i] = 0;", 100, 7..100),
        ("if (i < 7 || i >= n) return; p[i] = 0;", 100, 7..100),
        ("bool ok = i < n; int also = ok & (i > 2); q[0] = also ? p[i] : 0;", 100, 3..100),
        ("q[0] = (i < n) != 1 ? 0 : p[i];", 100, 0..100),
        ("if (i) p[i - 1] = 0;", 0, 0..255),
        ("p[i % n * 16 + i / n] = 0;", 16, 0..256),
        ("int row = i / n, column = i - row * n; p[column * 100 + row] = 0;", 10, 0..926),
        ("int row = i / 10; if (i >= n) return; p[row] = 0;", 100, 0..10),
        ("p[(i & ~3) + (i >> 6)] = 0;", 0, 0..256),
        ("p[i ^ n] = 0;", 8, 0..256),
        ("p[clamp(i - 5, 0, n)] = p[min(i, n)] + p[abs(i - 250) % 3];", 50, 0..51),
        ("p[mad24(i, n, 1)] = 0;", 2, 1..512),
        ("p[get_global_id(0) + (i & 1 ? -1 : 1)] = 0;", 0, -1..257),
        ("p[clamp(q[i], 0, n)] = 0;", 9, 0..10),
        ("int t = q[i]; if (t >= 0 && t < n) p[t] = 0;", 9, 0..9),
        ("int t = q[i]; if ((uint)t < (uint)n) p[t] = 0;", 9, 0..9),
        ("p += i * n; for (int j = 0; j < n; j++) p[j] = 0;", 3, 0..768),
        ("for (int j = 0; j <= i % n; j++) p[i * n + j] = 0;", 4, 0..1024),
        ("for (int j = n - 1; j >= 0; j--) p[j] = 0;", 30, 0..30),
        ("for (uint j = n; j > 0; j--) p[j - 1] = 0;", 30, 0..30),
        ("for (int j = 0; j != n; j += 2) p[j] = 0;", 30, 0..29),
        ("while (n--) *p++ = 0;", 30, 0..30),
        ("for (global float *r = p; r < p + n; r++) *r = 0;", 30, 0..30),
        ("for (int j = 0, at = 5; j < n; j++, at += 3) p[at] = 0;", 30, 5..93),
        ("for (int s = n; s > 0; s >>= 1) p[s] = 0;", 64, 1..65),
        ("for (int s = 1; s < n; s *= 2) p[s - 1] = 0;", 1 << 20, 0..(1 << 20) - 1),
        ("int best = 0; for (int j = 0; j < n; j++) if (q[j]) best = j; p[best] = 0;", 30, 0..30),
        ("int j = 0; for (;;) { if (j >= n) break; p[j++] = 0; }", 30, 0..30),
        (
            "int end = i * 4 + min(4, n - i * 4); for (int j = i * 4; j < end; j++) p[j] = 0;",
            999,
            0..999,
        ),
        ("for (int turn = i < n; turn; turn = 0) p[i] = 0;", 100, 0..100),
        ("if (i >= n) goto done; p[i] = 0; done: ;", 100, 0..100),
        ("int2 at; at.x = i; at.y = n; at.x += 1; p[at.x * at.y] = 0;", 2, 2..513),
        ("ulong top = i * 4, len = min((ulong)n, top + 4) - top; p[len] = 0;", 1022, 2..5),
        (
            "for (int y = 0; y < n; y++) for (int x = 0; x < n; x++) p[i] = 0, i += 256;",
            20,
            0..102_400,
        ),
        ("\n#define p(at) p[at]\np(i) = *p;", 0, 0..256),
        ("p[mul_hi((uint)i, 0x40000000u)] = 0;", 0, 0..64),
        ("p[mul_hi(i, n)] = 0;", -0x4000_0000, -64..1),
        ("p[get_sub_group_local_id()] = p[get_num_sub_groups()];", 0, 0..65),
        ("vstore4(vload4(i, p), i, p + 1);", 0, 0..1025),
        ("atomic_add((global int *)p + i / 2, 1);", 0, 0..128),
    ] {
        assert_exact(&format!("{id} {body}"), n, elements.start * 4..elements.end * 4);
    }
}

#[test]
fn helpers_and_structs_are_followed() {
    let helpers = "typedef struct { int row, column; } At; enum { WIDTH = 8 }; constant int SKIP = 2;
        At locate(int i) { At at = {i / WIDTH, i % WIDTH}; return at; }
        void split(int i, int *row) { *row = i / WIDTH; }
        global float *row_of(global float *p, int row) { if (row < 0) return 0; return p + row * WIDTH; } @";
    let body = "At at = locate(get_global_id(0)); int row; split(n, &row); row_of(p, at.row + row)[at.column + SKIP] = 0;";
    assert_exact(&format!("{helpers}{body}"), 8, 40..1064);
}

#[test]
fn values_that_are_passed_in_structs_and_vectors_count() {
    let source = "typedef struct { char rank; long lens[3]; } Shape;
        kernel void k(global char *p, Shape shape, int2 start) {
            long at = start.y, rest = get_global_id(0);
            for (int axis = 0; axis < shape.rank; axis++) { at += rest % shape.lens[axis] * 100; rest /= shape.lens[axis]; }
            p[at] = 0;
        }";
    let shape = [2i64, 4, 64, 1000].map(i64::to_le_bytes).concat();
    let start = [0, 7].map(i32::to_ne_bytes).concat();
    let args = [Argument::Pointer, Argument::Value(&shape), Argument::Value(&start)];
    let found = read(source, DIALECT).unwrap().launch(&grid(None, 0..256), &args);
    assert_eq!(found.footprints[0].bytes, 7..6608);
}

#[test]
fn a_packed_struct_has_no_gaps_and_no_alignment() {
    for definition in [
        "typedef struct __attribute__((packed)) { char c; float4 v[1]; } S;",
        "typedef struct Tag { char c; float4 v[1]; } __attribute__((__packed__)) S;",
    ] {
        let found = footprint(&format!("{definition} @ ((global S *)p)[n].v[0] = 0;"), 2);
        assert_eq!((found.alignment(), found.bytes), (1, 35..51));
    }
}

#[test]
fn a_kernel_needs_only_the_declarations_that_it_uses() {
    let chain = String::from_iter((0..20).map(|it| format!("typedef T{it} T{};", it + 1)));
    assert_exact(&format!("typedef short T0; {chain} @ ((global T20 *)p)[n] = 0;"), 3, 6..8);
    let declarations = "typedef float pair __attribute__((ext_vector_type(2)));
        typedef struct Late S; enum { A = 2, B }; struct Late { int x[B]; };";
    assert_exact(&format!("{declarations} @ ((global S *)p)[n].x[0] = 0;"), 1, 12..16);
}

#[test]
fn a_null_pointer_takes_its_branch() {
    let analysis = kernel("if (q) p[0] = *q; else p[n] = 0;");
    let n = 5i32.to_ne_bytes();
    let found = analysis
        .launch(&grid(None, 0..256), &[Argument::Pointer, Argument::Null, Argument::Value(&n)]);
    assert_eq!((&found.footprints[0].bytes, &found.footprints[1].bytes), (&(20..24), &UNTOUCHED));
}

#[test]
fn reads_and_writes_are_told_apart_for_any_launch() {
    let uses = |text| {
        kernel(text).any_launch().footprints[..2]
            .iter()
            .map(|it| (it.reads, it.writes))
            .collect::<Vec<_>>()
    };
    assert_eq!(uses("p[n] = q[n];"), [(false, true), (true, false)]);
    assert_eq!(
        uses("const global int *r = q; if (n == 12345) *(global int *)r += 1;"),
        [(false, false), (true, true)]
    );
    assert_eq!(uses("sincos(1.f, p); atomic_inc(q);"), [(true, true), (true, true)]);
}

#[test]
fn a_wide_access_needs_its_alignment() {
    let wide = footprint("*(global float4 *)(p + n + 4 * get_global_id(0)) = 0;", 3);
    assert!(wide.misfit(4).is_none() && wide.misfit(8).is_some());
    assert_eq!(footprint("if (n) *(global float4 *)p = 0; else *p = 0;", 0).alignment(), 4);
    assert!(footprint("if ((size_t)p % 16 == 0) *(global float4 *)p = 0;", 0).misfit(4).is_none());
    assert_exact("if (((size_t)p & 15) == 0) *(global float4 *)p = 0;", 0, 0..16);
    assert_eq!(
        footprint("typedef struct { float x; double y; } S; ((global S *)p)->x = 0;", 0)
            .alignment(),
        8
    );
}

#[test]
fn a_pointer_that_is_stored_escapes() {
    for (text, escapes) in [
        ("*(global ulong *)q = (ulong)p + 4;", true),
        ("typedef struct { global float *p; } S; S s = {p}; *(global S *)q = s;", true),
        ("local ulong shared; shared = (ulong)p;", true),
        ("*(global double *)q = as_double((ulong)p);", true),
        ("atom_xchg((global ulong *)q, (ulong)p);", true),
        ("*q = (ulong)p & 15;", false),
        ("global float *rows[2] = {p, p + 1}; *rows[n & 1] = 0;", false),
    ] {
        assert_eq!(kernel(text).any_launch().footprints[0].escapes, escapes, "{text}");
    }
}

#[test]
fn a_pointer_from_the_host_is_noticed() {
    for (text, param) in [
        ("*(global float *)((global ulong *)q)[0] = 0;", Some(1)),
        ("typedef struct { global float *p; } S; S s = *(global S *)q; s.p[1] = 0;", Some(1)),
        ("*(global float *)(long)n = 0;", None),
        ("*(global float *)(q[2] ? (ulong)p : *(global ulong *)q) = 0;", Some(1)),
    ] {
        let found = report(text, 64);
        assert_eq!(Vec::from_iter(found.follows.iter().map(|it| it.param)), [param], "{text}");
        assert_eq!(found.footprints[0].bytes, Footprint::EVERYTHING);
    }
}

#[test]
fn two_parameters_that_are_compared_are_unknown() {
    assert_unknown("for (global float *r = p; r < (global float *)q; r++) *r = 0;", 0, "line 2");
    assert!(report("*p = (global int *)p == q;", 0).footprints[1].unknown.is_some());
}

#[test]
fn only_a_loop_that_uses_an_atomic_result_prevents_pieces() {
    let check = |text: &str| kernel(text).check_divisible(&report(text, 9));
    assert!(
        check("while (atomic_cmpxchg(q, 0, 1)); *p += 1;").unwrap_err().contains("line 2 loops")
    );
    let exchange = "atomic_compare_exchange_strong((global atomic_int *)q, &seen, 1)";
    assert!(check(&format!("int seen; do {{ seen = 0; {exchange}; }} while (seen);")).is_err());
    assert!(check("while (!*(volatile global int *)q);").is_err());
    assert_eq!(
        check("for (int i = 0; i < n; i++) atomic_inc(q); p[atomic_inc(q) & 1] = 0;"),
        Ok(())
    );
}

#[test]
fn an_id_from_the_group_does_not_depend_on_the_local_size() {
    let analysis = kernel(
        "int i = get_group_id(0) * get_local_size(0) + get_local_id(0); if (i < n) p[i] = 0;",
    );
    let found = launch(&analysis, &grid(None, 128..256), 200);
    assert_eq!(
        (&found.footprints[0].bytes, analysis.check_divisible(&found)),
        (&(512..800), Ok(()))
    );
}

#[test]
fn dialects_differ() {
    let bytes = |text, dialect, n| {
        launch(&read(&source_of(text), dialect).unwrap(), &grid(None, 0..256), n)
            .footprints
            .swap_remove(0)
            .bytes
    };
    assert_eq!(bytes("p[1 << n] = 0;", Dialect { is_cuda: true, ..DIALECT }, 33), 8..12);
    let narrow = Dialect { address_bits: 32, ..DIALECT };
    assert_eq!(bytes("p[(uint)n] = 0;", narrow, -1), -4..0);
    assert_eq!(bytes("p[n] = 0;", narrow, 1 << 30), Footprint::EVERYTHING);
}
