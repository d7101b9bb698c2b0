//! Kernels that a careless analysis gets wrong. Each has the bytes that it really touches.

use vaddr_clc::{Analysis, Argument, Footprint, Unit};

use crate::{
    DIALECT, UNTOUCHED, assert_covers, assert_exact, assert_unknown, footprint, grid, kernel,
    launch, read, report, source_of,
};

#[test]
fn an_unsigned_wrap_fails_its_guard() {
    assert_exact("uint i = get_global_id(0); if (i - 1 < n) p[i - 1] = 0;", 100, 0..400);
}

#[test]
fn an_unsigned_wrap_passes_its_guard() {
    let found = footprint("uint i = get_global_id(0) - 1; if (i + 1 < n) p[i] = 0;", 100);
    assert_covers(&found, 0..1 << 34);
}

#[test]
fn an_index_is_negative() {
    assert_exact("int i = get_global_id(0); p[i - 3] = 0;", 0, -12..1012);
}

#[test]
fn a_negative_number_passes_an_unsigned_comparison() {
    assert_exact("int i = (int)get_global_id(0) - 8; if (i >= (uint)n) p[i] = 0;", 100, -32..992);
}

#[test]
fn a_char_is_narrow_and_signed() {
    assert_exact("char c = get_global_id(0); p[c] = 0;", 0, -512..512);
}

#[test]
fn a_guard_on_a_signed_overflow_is_not_trusted() {
    let text =
        "int g = get_global_id(0) & 255, i = g * 16777216;\nif (i >= 0) p[i / 16777216] = 1;";
    assert_eq!(footprint(text, 0).bytes, Footprint::EVERYTHING);
    assert_unknown(text, 0, "line 2 may overflow");
}

#[test]
fn the_remainder_of_a_negative_number_is_negative() {
    let found = footprint("int i = (int)get_global_id(0) - 5; p[i % n] = 0;", 8);
    assert_eq!(found.bytes, -20..32);
}

#[test]
fn a_shift_count_is_masked() {
    assert_exact("int i = get_global_id(0); p[i << n] = 0;", 33, 0..2044);
}

#[test]
fn a_goto_makes_a_loop() {
    assert_covers(&footprint("int i = 0; again: p[i] = 0; if (++i < n) goto again;", 10), 0..40);
}

#[test]
fn a_pointer_has_two_targets() {
    let text = "global float *r = get_global_id(0) & 1 ? p : (global float *)q + 8; r[n] = 0;";
    let [p, q, _] = &report(text, 2).footprints[..] else { panic!() };
    assert_eq!((&p.bytes, &q.bytes, p.writes, q.writes), (&(8..12), &(40..44), true, true));
}

#[test]
fn pointers_are_swapped_in_a_loop() {
    let text = "global float *a = p, *b = (global float *)q, *t;
        for (int i = 0; i < n; i++) { a[i] = 0; t = a; a = b; b = t; }";
    let found = report(text, 4).footprints;
    assert_covers(&found[0], 0..12);
    assert_covers(&found[1], 4..16);
}

#[test]
fn an_integer_changes_through_its_address() {
    assert_exact("int i = 0, *r = &i; *r = n; p[i] = 0;", 7, 28..32);
}

#[test]
fn a_pointer_changes_through_its_address() {
    assert_exact("global float **r = &p; *r += n; p[0] = 0;", 7, 28..32);
}

#[test]
fn a_built_in_function_sets_a_variable() {
    assert_covers(&footprint("int e = 0; frexp(1024.f, &e); p[e] = 0;", 0), 44..48);
}

#[test]
fn indices_lie_in_a_private_array() {
    let text = "int at[2] = {0, 1}; at[get_global_id(0) & 1] = n; p[at[0]] = 0;";
    assert_covers(&footprint(text, 9), 0..40);
}

#[test]
fn a_union_changes_part_of_an_index() {
    let text = "union { int i; uchar b[4]; } u; u.i = 0; u.b[1] = n; p[u.i] = 0;";
    assert_covers(&footprint(text, 1), 1024..1028);
}

#[test]
fn a_guard_says_nothing_of_a_second_load() {
    assert_unknown(
        "if (q[0] >= 0 && q[0] < n)\np[q[0]] = 0;",
        9,
        "line 3 loads an index from memory",
    );
}

#[test]
fn a_guard_goes_stale() {
    assert_exact("int i = get_global_id(0); if (i >= n) return; i *= 2; p[i] = 0;", 10, 0..76);
}

#[test]
fn a_counter_changes_in_the_body() {
    assert_exact("for (int i = 0; i < n; i++) { i += 5; p[i] = 0; }", 10, 20..48);
}

#[test]
fn a_counter_steps_over_its_end() {
    assert_covers(&footprint("for (uchar i = 0; i != n; i += 7) p[i] = 0;", 10), 0..1012);
}

#[test]
fn a_do_loop_runs_once() {
    assert_exact("int i = n; do p[i++] = 0; while (i < 3);", 10, 40..44);
}

#[test]
fn a_counter_is_used_after_its_loop() {
    let found = footprint("int i; for (i = get_local_id(0); i < n; i += 64); p[i] = 0;", 100);
    assert_covers(&found, 400..656);
    assert!(found.bytes.end <= 768);
}

#[test]
fn a_vector_of_three_has_two_sizes() {
    let text = "((global float3 *)p)[n] = 0; vstore3((float3)0, n, (global float *)q);";
    let [p, q, _] = &report(text, 2).footprints[..] else { panic!() };
    assert_eq!((&p.bytes, p.alignment(), &q.bytes, q.alignment()), (&(32..48), 16, &(24..36), 4));
}

#[test]
fn a_vector_literal_is_no_comma_expression() {
    assert_exact("int2 v = (int2)(n, 0); p[v.x] = 0;", 5, 20..24);
    assert_covers(&footprint("int2 v = (int2)((n, 0)); p[v.x] = 0;", 5), 0..4);
}

#[test]
fn a_vector_comparison_gives_minus_one() {
    assert_covers(&footprint("int2 v = (int2)(n) > (int2)(0); p[v.x] = 0;", 5), -4..0);
}

#[test]
fn a_struct_is_packed() {
    for definition in [
        "typedef struct __attribute__((packed)) { char c; int i; } S;",
        "typedef struct { char c; int i; } __attribute__((packed)) S;",
        "typedef struct { char c; int i __attribute__((packed)); } S;",
        "\n#pragma pack(1)\ntypedef struct { char c; int i; } S;",
        "_Pragma(\"pack(1)\") typedef struct { char c; int i; } S;",
    ] {
        let found = footprint(&format!("{definition} ((global S *)p)[n].i = 0;"), 2);
        assert_covers(&found, 11..15);
        assert_eq!(found.alignment(), 1);
    }
}

#[test]
fn a_struct_is_packed_away_from_its_use() {
    for definition in [
        "struct __attribute__((packed)) S; struct S { char c; int i; }; @",
        "struct S { char c; int i __attribute__((packed)); } f(void) {} @ f();",
    ] {
        assert_covers(
            &footprint(&format!("{definition} ((global struct S *)p)[n].i = 0;"), 2),
            11..15,
        );
    }
}

#[test]
fn the_distance_between_two_pointers_leads_into_the_other() {
    let found = report("p[(global float *)q - p] = 0;", 0).footprints.swap_remove(1);
    assert_eq!((found.bytes, found.writes), (Footprint::EVERYTHING, true));
}

#[test]
fn a_converted_float_has_other_bits() {
    for body in [
        "union { double d; int i; } u; u.d = x; p[u.i] = 0;",
        "ushort u; vstore_half(x, 0, (half *)&u); p[u] = 0;",
    ] {
        let source = format!("kernel void k(global char *p, float x) {{ {body} }}");
        let args = [Argument::Pointer, Argument::Value(&1f32.to_ne_bytes())];
        let found = read(&source, DIALECT).unwrap().launch(&grid(None, 0..256), &args);
        assert_covers(&found.footprints[0], 0..0x3c01);
    }
}

#[test]
fn a_call_is_hidden() {
    for (text, words) in [
        ("p[(get_group_id)(0)] = 0;", "name in parentheses"),
        ("int min(int a, int b) { return a + b; } @ p[(min)(n, 1)] = 0;", "name in parentheses"),
        ("typedef struct { global float *p; } S; @ S s = {p}; linked(s);", "does not know"),
        ("linked(&p);", "does not know"),
    ] {
        let obstacle = read(&source_of(text), DIALECT).unwrap_err();
        assert!(obstacle.contains(words), "{text}: {obstacle}");
    }
}

#[test]
fn an_operator_is_a_call_in_cpp() {
    let source = source_of(
        "typedef struct { global float *p; } S; void operator+(S s, int n) { s.p[n] = 0; }
        void other(void) {} @ S s = {p}; s + n;",
    );
    let unit = Unit::new(&source, "-cl-std=CLC++", &[]).unwrap();
    assert!(Analysis::new(unit.into(), "k", DIALECT).unwrap_err().contains("overloaded operator"));
}

#[test]
fn a_pointer_passes_through_an_integer() {
    let found = footprint("ulong a = (ulong)p; *(global float *)(a + 4 * n) = 0;", 5);
    assert_eq!((found.bytes, found.writes), (Footprint::EVERYTHING, true));
}

#[test]
fn a_built_in_function_takes_a_pointer() {
    let text = "local float t[64]; event_t e = async_work_group_copy(t, p, n, 0); wait_group_events(1, &e);";
    let found = footprint(text, 64);
    assert_eq!((found.bytes, found.reads, found.writes), (0..256, true, false));
    assert_unknown(
        "intel_sub_group_block_read((global uint *)p);",
        0,
        "function that vaddr does not know",
    );
}

#[test]
fn a_short_circuit_has_a_side_effect() {
    assert_exact(
        "int i = 0; if (get_global_id(0) > 9 && (i = n) > 99) return; p[i] = 0;",
        5,
        0..24,
    );
}

#[test]
fn a_case_falls_through() {
    assert_exact("int i = 0; switch (n) { case 1: i += 10; case 2: i += 1; } p[i] = 0;", 1, 44..48);
}

#[test]
fn a_float_becomes_an_index() {
    assert_unknown(
        "int i = get_global_id(0) * 0.1f; p[i] = 0;",
        0,
        "line 2 turns a float into an index",
    );
}

#[test]
fn a_macro_belongs_to_the_driver() {
    assert_exact("#ifdef __AVX2__\np[n] = 0;\n#endif", 5, UNTOUCHED);
    assert_exact("#define __AVX2__\n#ifdef __AVX2__\np[n] = 0;\n#endif", 5, 20..24);
    assert_unknown("p[__OPENCL_VERSION__] = 0;", 5, "a value that vaddr does not follow");
}

#[test]
fn a_macro_that_drivers_expand_differently_is_not_trusted() {
    let pick = "#define SECOND(a, b, ...) b\n#define PICK(...) SECOND(__VA_ARGS__)\n";
    let when = "#define CAT(a, b) a##b\n#define JOIN(a, b) CAT(a, b)\n#define ON_1 ~,\n\
                #define WHEN(c, code) PICK(JOIN(ON_, c) code,,)\n";
    for (macros, options, body) in [
        ("#define N(...) PICK(0,##__VA_ARGS__, 1)\n", "", "p[N() + 0] = 0;"),
        ("#define N(a, ...) PICK(a,##__VA_ARGS__, 1)\n", "", "p[N(0,) + 0] = 0;"),
        (when, "", "p[0] = 0; WHEN(__ENDIAN_LITTLE__, p[100] = 0;)"),
        ("", "-DCHAR_BIT=3", "p[CHAR_BIT] = 0;"),
        ("", "-Dmin(a,b)=a", "p[min(9, 5)] = 0;"),
    ] {
        let unit = Unit::new(&source_of(&format!("{pick}{macros}@{body}")), options, &[]).unwrap();
        let obstacle = Analysis::new(unit.into(), "k", DIALECT).unwrap_err();
        assert!(obstacle.contains("drivers may read differently"), "{body}: {obstacle}");
    }
}

fn piece(text: &str, items: std::ops::Range<u64>, n: i32) -> std::ops::Range<i64> {
    let analysis = kernel(text);
    assert!(analysis.sees_whole_grid());
    launch(&analysis, &grid(Some(64), items), n).footprints.swap_remove(0).bytes
}

#[test]
fn a_piece_strides_by_the_whole_grid() {
    let text = "for (int i = get_global_id(0); i < n; i += get_global_size(0)) p[i] = 0;";
    assert_eq!(piece(text, 0..128, 1024), 0..3584);
}

#[test]
fn a_piece_has_its_own_group_ids() {
    let text = "int i = get_group_id(0) * get_local_size(0) + get_local_id(0); p[i] = 0;";
    assert_eq!(piece(text, 128..256, 0), 512..1024);
}

#[test]
fn a_piece_counts_all_groups() {
    let text = "if (get_local_id(0) == 0) p[get_num_groups(0) - 1 - get_group_id(0)] = 0;";
    assert_eq!(piece(text, 0..128, 0), 8..16);
}

#[test]
fn the_driver_chooses_the_local_size() {
    let analysis = kernel("int g = get_group_id(0); p[g] = 0;");
    let found = launch(&analysis, &grid(None, 0..256), 0);
    assert_eq!(found.footprints[0].bytes, 0..1024);
    assert!(analysis.check_divisible(&found).unwrap_err().contains("local size"));
}

#[test]
fn a_scalar_from_a_vector_still_short_circuits() {
    for test in [
        "length(z) < 1",
        "dot(z, z) < 1",
        "fract(z.x, &w) < 0.5f",
        "sincos(z, &y).s0 < 0",
        "hypot(z, z).s0 < 1",
    ] {
        for choice in [
            "TEST || (k = 100)",
            "TEST && (k = 100)",
            "TEST ? k++ : (k += 100)",
            "n > 0 && TEST && (k = 100)",
        ] {
            let choice = choice.replace("TEST", test);
            let text = format!(
                "float2 y, z = (float2)(get_global_id(0), 0); float w; int k = 0; {choice}; p[k] = 0;"
            );
            assert_covers(&footprint(&text, 1), if choice.contains('?') { 4..404 } else { 0..404 });
        }
    }
    assert_exact(
        "int i = get_global_id(0); global float4 *v = (global float4 *)p; if (i < n && dot(v[i], v[i]) > 0) q[i] = 1;",
        10,
        0..160,
    );
}

#[test]
fn the_minimum_of_narrow_integers_is_narrow() {
    assert_covers(
        &footprint("short s = get_global_id(0), m = n; p[abs(min(s, m)) - 4] = 1;", 10),
        -16..28,
    );
    assert_covers(
        &footprint("short s = get_global_id(0), m = n; if (abs(max(s, m)) - 12 < 0) p[s] = 1;", 10),
        0..48,
    );
    assert_covers(
        &footprint(
            "uchar c = get_global_id(0), l = 1, h = 5; p[abs_diff(clamp(c, l, h), max(l, h)) - 3] = 1;",
            0,
        ),
        -12..8,
    );
    assert_covers(
        &footprint("ushort s = 56000, m = 60000; p[mul_hi(min(s, m), max(s, m)) / 64] = 1;", 0),
        3204..3208,
    );
    assert_exact("short s = get_global_id(0), m = n; p[min(s, m)] = 1;", 10, 0..44);
}

#[test]
fn operands_have_their_effects_in_the_compilers_order() {
    let next =
        "typedef struct { int a, b; } S; S next(int *k) { *k += 10; S s = {0, 0}; return s; }";
    assert_exact(&format!("{next} @ int k = 0; ((global S *)p)[k] = next(&k);"), 0, 0..8);
    for target in ["*(advance(&p) + p)", "advance(&p)[p]"] {
        assert_exact(
            &format!("int advance(global float **r) {{ *r += 20; return 0; }} @ {target} = 1;"),
            0,
            80..84,
        );
    }
}
