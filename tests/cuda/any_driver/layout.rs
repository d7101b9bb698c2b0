//! Layouts as the real NVRTC makes them. A kernel's parameters are described by NVRTC itself, whereas
//! the stand-in runs code from the host's compiler. Beside the stand-in, PoCL must agree.

use std::fmt::Write;

use vaddr::ParamKind;

use super::portable::on_both;

/// Definitions of a type `T`, with its size and alignment. `@(...)` is `__attribute__((...))`, and
/// `S` and `I` are free for other types.
const TYPES: &[(&str, usize, u64)] = &[
    ("struct S { char a; int b; } @(packed); typedef struct S T;", 5, 1),
    ("typedef struct { char a; int b; } @(packed) T;", 5, 1),
    ("typedef struct @(__packed__) { char a; int b; } T;", 5, 1),
    ("typedef struct { char a; int b; } PACKED ALIGNED(2) T;", 6, 2),
    ("typedef struct PACKED { char a; int b; } ALIGNED(4) T;", 8, 4),
    ("typedef struct { char a; float4 b; } FROM_OPTION T;", 17, 1),
    ("RECORD(T, char a; long b;)", 9, 1),
    ("struct S { char a; int b; } @(aligned(32)); typedef struct S T;", 32, 32),
    ("typedef struct { char a; } @(aligned) T;", 16, 16),
    ("typedef struct { char a; } @(aligned(2 * sizeof(long)), aligned(4)) T;", 16, 16),
    ("typedef struct { char a, b, c; } @(aligned(2)) T;", 4, 2),
    ("typedef union { char a[5]; int b; } @(packed) T;", 5, 1),
    ("typedef union { char a[9]; int b; } @(aligned(8)) T;", 16, 8),
    ("typedef enum { I = 200 } @(packed) T;", 1, 1),
    ("typedef enum { I = -1, S = 200 } @(packed) T;", 2, 2),
    // On a struct or a member, `aligned` can only raise the alignment.
    ("typedef struct { char a; int b; } @(aligned(2)) T;", 8, 4),
    ("typedef struct @(aligned(1)) { long a; char b; } T;", 16, 8),
    ("typedef struct { char a; int b @(aligned(8)); } @(packed, aligned(2)) T;", 16, 8),
    ("typedef struct { char a; unsigned int b[2] @(aligned(2)); } T;", 12, 4),
    ("typedef struct { char a; struct { long c; } b @(aligned(2)); } T;", 16, 8),
    ("typedef struct { struct I { long c; } a; char b; } @(aligned(4)) T;", 16, 8),
    ("typedef struct { char a; int b @(aligned(16)) @(aligned(8)); } T;", 32, 16),
    ("typedef struct { char a; @(aligned(16)) int b, c @(aligned(8)); } T;", 48, 16),
    ("typedef struct { char a; int b @(packed); } T;", 5, 1),
    ("typedef struct { char a; int b @(packed, aligned(2)); } T;", 6, 2),
    ("typedef struct { char a; struct { char c; int d; } @(packed) b; short e; } T;", 8, 2),
    ("typedef struct { char a; struct { char c; } @(aligned(8)) b; } @(packed) T;", 9, 1),
    ("typedef struct { union { char a[3]; short b; }; char c; } @(aligned(8)) T;", 8, 8),
    // On a typedef it sets the alignment, and leaves the size.
    (
        "typedef struct { char a; int b; } I @(aligned(16)); typedef struct { I i; char c; } T;",
        16,
        16,
    ),
    ("typedef int I @(aligned(1)); typedef struct { char a; I b; } T;", 5, 1),
    ("typedef struct { char a; int b; } T @(aligned(16));", 8, 16),
];

/// `-w` is for the types whose attribute both compilers ignore with a warning.
fn assert_layouts(types: &[(&str, usize, u64)], options: &str) {
    let mut source =
        "#define PACKED __attribute__((packed))\n#define ALIGNED(n) __attribute__((aligned(n)))\n\
                      #define RECORD(name, members) typedef struct { members } PACKED name;\n"
            .to_owned();
    let mut params = Vec::new();
    for (index, (text, ..)) in types.iter().enumerate() {
        for name in ["T", "S", "I"] {
            writeln!(source, "#undef {name}\n#define {name} {name}{index}").unwrap();
        }
        let mut text = text.to_string();
        while let Some(at) = text.find('@') {
            let mut depth = 0;
            let closes = |c| {
                depth += i32::from(c == '(') - i32::from(c == ')');
                c == ')' && depth == 0
            };
            text.insert(at + text[at..].find(closes).unwrap(), ')');
            text.replace_range(at..=at, "__attribute__(");
        }
        writeln!(source, "{text}").unwrap();
        params.push(format!("T{index} value{index}, global T{index} *pointer{index}"));
    }
    writeln!(source, "kernel void k({}) {{}}", params.join(", ")).unwrap();
    on_both(|stream| {
        let options = format!("-DFROM_OPTION=__attribute__((packed)) {options}");
        let kernel = stream.device().compile(&source, &options, "k").unwrap();
        let layouts =
            kernel.params().unwrap().chunks(2).map(|pair| match (pair[0].kind, pair[1].kind) {
                (
                    ParamKind::Value { len_bytes: Some(size), .. },
                    ParamKind::Pointer { alignment, .. },
                ) => (size, alignment),
                other => panic!("{other:?}"),
            });
        let wrong = layouts
            .zip(types)
            .filter(|(found, (_, size, alignment))| *found != (*size, *alignment));
        assert_eq!(wrong.collect::<Vec<_>>(), [], "on {}", stream.device());
    });
}

#[test]
fn attributes_give_the_layouts_of_opencl_c() {
    assert_layouts(TYPES, "");
}

#[test]
fn attributes_combine_with_the_pack_pragma() {
    let types = [
        ("\n#pragma pack(push, 1)\ntypedef struct { char a; int b; } T;", 5, 1),
        ("typedef struct { char a; int b; } @(aligned(8)) T;\n#pragma pack(pop)", 8, 8),
        ("typedef struct { char a; int b; } @(aligned(16)) T;", 16, 16),
    ];
    assert_layouts(&types, "");
}

#[test]
fn packed_is_ignored_where_opencl_c_ignores_it() {
    let types = [
        ("typedef struct { char a; int b; } T @(packed);", 8, 4),
        ("typedef @(packed) struct { char a; int b; } T;", 8, 4),
    ];
    assert_layouts(&types, "-w");
}

#[test]
fn a_packed_struct_is_read_at_its_own_offsets() {
    let source = "struct item { char tag; int value; } __attribute__((packed));
        kernel void k(global struct item *p) { p[1].value += p[0].value + p[1].tag; }";
    on_both(|stream| {
        let data = [9u8, 1, 1, 0, 0, 2, 4, 0, 0, 1];
        let found = super::portable::run(stream, (source, ""), 1, &data, &[]);
        assert_eq!(found, [9, 1, 1, 0, 0, 2, 7, 1, 0, 1]);
    });
}
