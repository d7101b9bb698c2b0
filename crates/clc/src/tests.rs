//! The rewriter without a driver. `tests/opencl` runs its output.

use std::convert::Infallible;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::outline::MentionKind;

fn expanded(source: &str, options: &str) -> String {
    Unit::new(source, options, &[]).unwrap().expansion.words.join(" ")
}

fn target(names: &[&str]) -> [Target; 1] {
    let pointer = |(index, name): (usize, &&str)| PointerParam {
        index,
        name: (*name).to_owned(),
        space: "__global",
    };
    [Target {
        name: "k".to_owned(),
        params: names.len(),
        pointers: names.iter().enumerate().map(pointer).collect(),
    }]
}

fn rewritten(source: &str, names: &[&str]) -> Option<String> {
    Unit::new(source, "", &[]).ok()?.rewrite(source, &target(names), Shift::Assign).ok()
}

#[test]
fn macros_expand_as_in_c() {
    for (source, expected) in [
        ("#define A B\n#define B A\nA B", "A B"),
        ("#define F(x) x + F(x)\nF(F(1))", "1 + F ( 1 ) + F ( 1 + F ( 1 ) )"),
        ("#define F(x) [x]\n#define G F\nG (1) G; F", "[ 1 ] F ; F"),
        (
            "#define P(a, b) a##b\n#define Q(a, b) P(a, b)\n#define N 4\nP(x, N) Q(x, N) P(,y) P(,)",
            "xN x4 y",
        ),
        ("#define T(a, b, c) < a##b##c >\nT(1,,3) T(,,3) T(,,)", "< 13 > < 3 > < >"),
        ("#define V(a, ...) a(__VA_ARGS__)\nV(f, 1, (2, 3)) V(g)", "f ( 1 , ( 2 , 3 ) ) g ( )"),
        (
            "#define G(a, ...) f(a,##__VA_ARGS__)\n#define H(a, b) a,##b\nG(1) G(1, 2) H(1,)",
            "f ( 1 ) f ( 1 , 2 ) 1 ,",
        ),
        ("#define P(a, b) a##b\nP(<, :) // \\\n\rx\n// \\\x0c\ny\nz", "[ z"),
        ("#define O (x)\nO\n#undef O\nO", "( x ) O"),
        (
            "#define S(...) #__VA_ARGS__\n#define Q(x) S(<x>)\n#define N 4\nS( a  +b,\n'\"' \"\\n\") S() S(N) Q( N )",
            r#""a +b, '\"' \"\\n\"" "" "N" "<4>""#,
        ),
        ("#define L(x) __LINE__ x\nL(\n__LINE__\n)\n#define N 20\n#line N\n\n__LINE__", "4 3 21"),
        ("%:define P(a, b) a%:%:b\nP(x, y)<:0:><%%> a<::b>", "xy [ 0 ] { } a < :: b >"),
        ("a<<=1e+3f/**/'\\''\"//\"--.5", "a <<= 1e+3f '\\'' \"//\" -- .5"),
    ] {
        assert_eq!(expanded(source, ""), expected, "{source}");
    }
    assert_eq!(expanded("A B C F(2)", "-DA -D B=x+1 -DC=3 -UC -DF(n)=n*n"), "1 x + 1 C 2 * 2");
}

#[test]
fn only_the_taken_branches_count() {
    let source = "#if A\na\n#if B\nb\n#endif\n#elif C\n#define D d\n#if E\ne\n#else\nD\n#endif\n#else\nf\n#endif\nz";
    assert_eq!(with_probes(source).matches("__kernel void vaddr_branch_").count(), 6);
    let taken = ["vaddr_branch_2", "vaddr_branch_4"].map(str::to_owned);
    assert_eq!(Unit::new(source, "", &taken).unwrap().expansion.words, ["d", "z"]);
}

#[test]
fn ambiguous_macros_are_never_spelled_out() {
    let make = |prelude: &str, body: &str| {
        format!("{prelude}\n#define K(n) kernel void n(global int *p) {{ {body} }}\nK(k)")
    };
    assert!(rewritten(&make("", "*p = 1;"), &["p"]).is_some());
    for (prelude, body) in [
        ("#define one (one + 1)", "*p = one;"),
        ("#include \"types.h\"", "*p = 1;"),
        ("#define S(x) #x\n#define Q(x) S(x)", "printf(Q(CHAR_BIT));"),
        ("", "*p = __COUNTER__;"),
        ("_Pragma(\"pop_macro(\\\"V\\\")\")", "*p = V;"),
        ("_Pragma(\" pop_macro(\\\"V\\\")\")", "*p = V;"),
        ("#define CAT(a, b) a##b\n#define J(a, b) CAT(a, b)", "*p = J(v, CHAR_BIT);"),
    ] {
        assert_eq!(rewritten(&make(prelude, body), &["p"]), None, "{prelude} {body}");
    }
}

#[test]
fn attributes_are_read_from_declarations_and_from_each_drivers_report() {
    let spelled = |list: Vec<Attribute>| list.iter().map(Attribute::to_string).collect::<Vec<_>>();
    let expected = ["__attribute__((a(1 , ( 2 ))))", "__attribute__((b(uint4)))"];
    let source = "#define A __a__(1, (2))\nvoid f() __attribute__((c)); __attribute__((A,)) kernel void k(int p);\n\
                  kernel void k(int p) __attribute((b(uint4))) { int v __attribute__((d)); }";
    assert_eq!(spelled(Unit::new(source, "", &[]).unwrap().kernel_attributes("k")), expected);
    for report in ["a(1,(2)) b(uint4)", "__attribute__((a(1, (2) ))) __attribute__ ((b (uint4)))"] {
        assert_eq!(spelled(reported_attributes(report)), expected);
    }
    assert_eq!(reported_attributes("\u{fffd}U("), []);
}

#[test]
fn the_driver_is_asked_only_where_a_files_name_depends_on_a_branch() {
    let probes = |source: &str| {
        let count = std::cell::Cell::new(0);
        let probe = |_: &str, _: &str| {
            count.set(count.get() + 1);
            Ok::<_, Infallible>(None)
        };
        with_includes(source, "-DS(x)=#x", &probe).unwrap();
        count.get()
    };
    assert_eq!(probes("#if A\n#define B\n#include S(a.h)\n#endif"), 0);
    assert_eq!(probes("#if A\n#define B <a.h>\n#endif\n#include B"), 1);
}

#[test]
fn variables_are_told_from_types_functions_and_constants() {
    let variables = |source| Unit::new(source, "", &[]).unwrap().variables();
    for source in [
        "typedef struct { int n; } S; struct T; struct U { int n; } __attribute__((packed)); enum { A, B };",
        "global int *f(global int *p); static int g(int n) { int m = n; return m; }; kernel void k() {}",
        "constant int n = 1; constant char *constant s = \"x\"; const sampler_t m = 0; constant struct { int n; } t = {1};",
        "__constant__ float c[4]; extern __shared__ float tile[]; void f() { static constexpr int n = 1; }",
        "namespace a { template <class T = int> struct S { static T f() { return 0; } }; using B = S<>; }",
    ] {
        assert_eq!(variables(source), Variables::None, "{source}");
    }
    assert_eq!(variables("global const int table[2] = {1, 2};"), Variables::ReadOnly);
    for source in [
        "global int n = 0;",
        "void f() {} int n;",
        "struct S { int n; } s;",
        "constant char *s = 0;",
        "global float x = f(1), y[2];",
        "__attribute__((aligned(16))) volatile atomic_int n;",
        "kernel void k() { if (1) { static global int n; } }",
        "extern \"C\" { __device__ unsigned count = 0; }",
    ] {
        assert_eq!(variables(source), Variables::Mutable, "{source}");
    }
}

#[test]
fn runaway_macros_are_given_up_quickly() {
    let doubling: String = (0..60).map(|n| format!("#define M{n} M{0} M{0}\n", n + 1)).collect();
    let nested = format!("#define F(x) x\n{}1{}", "F(".repeat(5000), ")".repeat(5000));
    assert!(Unit::new(&(doubling + "M0"), "", &[]).is_err());
    assert!(Unit::new(&nested, "", &[]).is_err());
}

fn gap() -> impl Strategy<Value = &'static str> {
    prop::sample::select(vec![
        " ",
        "\n",
        "\r\n",
        "/*)\n{*/",
        "//,\n",
        " \\\n ",
        " NIL ",
        "\n#if 0\n){\n#endif\n",
    ])
}

fn param() -> impl Strategy<Value = &'static str> {
    prop::sample::select(vec![
        "global T *@",
        "global T @[2]",
        "global T *const @",
        "PTR(@)",
        "PTR(const\n@)",
        "P @",
    ])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_rewrite_adds_one_offset_and_one_shift_for_each_pointer(
        params in prop::collection::vec((gap(), param(), gap()), 1..6),
        name in prop::sample::select(vec!["k", "ID(k)", "ID(\nID(k))"]),
        before_body in gap(),
    ) {
        let names: Vec<String> = (0..params.len()).map(|index| format!("p{index}")).collect();
        let list = params.iter().zip(&names).map(|((before, param, after), name)| format!("{before}{}{after}", param.replace('@', name)));
        let list = list.collect::<Vec<_>>().join(",");
        let source = format!(
            "#define NIL\n#define ID(x) x\n#define PTR(n) global T *n\nkernel void {name}({list}){before_body}{{ work(); }}\nvoid user() {{ k({}); }}",
            names.join(",")
        );
        let text = rewritten(&source, &names.iter().map(String::as_str).collect::<Vec<_>>()).unwrap();
        prop_assert_eq!(lex::line_breaks(&text), lex::line_breaks(&source));

        let unit = Unit::new(&text, "", &[]).unwrap();
        let (words, mentions) = (&unit.expansion.words, unit.outline.mentions("k"));
        prop_assert!(mentions.len() == 2 && mentions.iter().all(|m| unit.outline.entries(words, m).len() == 2 * names.len()));
        let MentionKind::Definition(brace) = mentions[0].kind else { panic!("{text}") };
        let body = words[brace..].join(" ");
        let prologue = body.split(" work ").next().unwrap();
        for (index, name) in names.iter().enumerate() {
            let base = if params[index].1.contains("const") { format!("vaddr_base_{index}") } else { name.clone() };
            let shift = format!("{name} = ( __global void * ) ( ( __global vaddr_byte * ) {base} + vaddr_offset_{index} ) ;");
            prop_assert_eq!(prologue.matches(&shift).count(), 1, "{}", text);
        }
    }

    #[test]
    fn any_text_keeps_its_lines_and_causes_no_panic(parts in prop::collection::vec(prop::sample::select(vec![
        "k", "p", "F", "(", ")", "{", "}", "[", "]", ",", "*", "const", "#", "##", "...", "\"", "'", "\\", "/*", "*/", "//",
        "\n", "\r", " ", "é", "1.", "__attribute__", "\n#define F", "\n#define F(p)", "\n#if 1\n", "\n#else\n", "\n#endif\n",
        "struct", "typedef", ";", ".", "=", "__attribute__((aligned))", "\n#line ", "\n#undef ", "void k(global int *p) {", "void k(int *const p) {}",
    ]), 0..40)) {
        let source = parts.concat();
        prop_assert!(with_probes(&source).contains(EMPTY_PROBE));
        let unit = Unit::new(&source, "", &[]);
        if let Ok(unit) = Unit::new(&source, "", &[]) {
            prop_assert!(!unit.may_hold_pointers("absent"));
            let _ = Analysis::new(unit.into(), "k", Dialect { address_bits: 64, is_cuda: false });
        }
        if let Some(text) = unit.ok().and_then(|unit| unit.for_cuda(&source, "").ok()) {
            prop_assert_eq!(lex::line_breaks(&text), lex::line_breaks(&source));
        }
        if let Some(text) = rewritten(&source, &["p"]) {
            prop_assert!(text.contains("vaddr_offset_0"));
            prop_assert_eq!(lex::line_breaks(&text), lex::line_breaks(&source));
        }
    }
}
