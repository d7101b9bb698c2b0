//! Kernels that find pointers in memory, where pseudo-pointers are not decoded.

use vaddr::{Arg, Device, ErrorKind, Kernel, VPtr};

use crate::common::assert_refused;
use crate::kernel_forms::with_headers;
use crate::open;

const TYPES: &str = "typedef global int *row; typedef global row *rows; typedef row pair[2];
    typedef struct node { global struct node *next; row data; row many[2]; int value; } node;
    typedef struct { node inner[1]; } outer;
    struct plain { int data[2]; };
    int first(global node *n) { return *n->data; }\n";

/// OpenCL C 1.2 forbids a `T **` parameter, and each driver has its own later versions.
fn compile(device: &Device, source: &str, options: &str, name: &str) -> Kernel {
    let with = |version| device.compile(source, &format!("{options} -cl-std=CL{version}"), name);
    with("2.0").or_else(|_| with("3.0")).unwrap()
}

/// One kernel `(param, out)` for each case, from one source.
fn kernels(device: &Device, cases: &[(&str, &str)]) -> Vec<Kernel> {
    let kernel = |(index, (param, body)): (usize, &(&str, &str))| {
        format!("kernel void k{index}({param}, global int *out) {{ {body} }}\n")
    };
    let source = TYPES.to_owned() + &cases.iter().enumerate().map(kernel).collect::<String>();
    (0..cases.len()).map(|index| compile(device, &source, "", &format!("k{index}"))).collect()
}

/// Launches on memory that is full of pseudo-pointers, or on null, and returns `*out`.
fn launch(device: &Device, kernel: &Kernel, on_null: bool) -> vaddr::Result<i32> {
    let stream = device.stream()?;
    let out = stream.upload(&[0, 0])?;
    let table = stream.upload(&[out.ptr().addr().get(); 32])?;
    let table = if on_null { VPtr::NULL } else { &table + 1 };
    // SAFETY: the kernels that are accepted stay within the table and `out`.
    unsafe { stream.launch(kernel, 1, (Arg::pointer(table.addr(), None, None), &out + 1)) }?;
    stream.get(&out + 1)
}

#[test]
fn a_kernel_that_may_follow_a_stored_pointer_is_refused() {
    let cases = [
        ("global int *global *t", "t[0][0] = 2;"),
        ("global int *global t[]", "**t = 2;"),
        ("global int *constant *t", "*out = *t[1];"),
        ("global row *t", "row r = t[0]; *r = 2;"),
        ("rows t", "rows copy = t; **copy = 2;"),
        ("global pair *t", "t[0][1][0] = 2;"),
        ("global row *t", "atomic_inc(t[0]);"),
        ("global row *t", "*(global int *)(ulong)t[0] = 2;"),
        ("global row *t", "*((row)t[0]) = 2;"),
        ("global node *t", "*out = t->next->value;"),
        ("global struct node *t", "t[0].next = 0; t[1].many[1][0] = 2;"),
        ("global node *t", "node n = *t; (n.data)[0] = 2;"),
        ("global outer *t", "*out = first(t->inner);"),
        ("global ulong *t", "*(global int *)t[0] = 2;"),
        ("global void *t", "*((global node *)t)->data = 2;"),
    ];
    let device = open("");
    for (kernel, (param, body)) in kernels(&device, &cases).iter().zip(cases) {
        let error = launch(&device, kernel, false).expect_err(&format!("{param}: {body}"));
        assert_refused::<()>(Err(error), ErrorKind::Unsupported, "store offsets into it");
    }
}

#[test]
fn a_kernel_that_follows_no_stored_pointer_runs() {
    let cases = [
        ("global row *t", "*out = 7;"),
        ("global row *t", "(void)t; *out = (t[0] != 0) + 2 * (*t == t[1]) + 4 * !!t[2];"),
        (
            "global row *t",
            "t[0] = t[1]; if (t) t[2] = 0; if (t[0]) *out = 7 + ((ulong)t[0] - (ulong)t[1]);",
        ),
        ("global node *t", "t->value = 7; t[1].next = t->next; if (t->next) *out = t->value;"),
        ("global node *t", "struct plain p = {{7, 0}}; *out = p.data[0];"),
        ("global node *t", "t->many[0] = out; *t->many[0] = 7;"),
        ("global struct plain *t", "t->data[1] = 7; *out = t->data[1];"),
    ];
    let device = open("");
    for (kernel, (param, body)) in kernels(&device, &cases).iter().zip(cases) {
        assert_eq!(
            launch(&device, kernel, false).map_err(|e| e.to_string()),
            Ok(7),
            "{param}: {body}"
        );
    }
}

#[test]
fn the_refusal_names_the_line_and_spares_a_null_table() {
    let device = open("");
    let kernel = &kernels(&device, &[("global row *t", "*out = 7;\nif (t)\n*out = *t[0];")])[0];
    assert_refused(launch(&device, kernel, false), ErrorKind::Unsupported, "line 8 may follow one");
    assert_eq!(launch(&device, kernel, true).unwrap(), 7);
}

#[test]
fn a_table_is_refused_where_its_uses_are_out_of_sight() {
    let header =
        "typedef global int *row; kernel void k(global row *t, global int *out) { **t = 2; }";
    let (folder, _) = with_headers(&[("a/k.h", header), ("b/k.h", header)]);
    let (device, options) = (open(""), format!("-I {0}/a -I {0}/b", folder.path().display()));
    let kernel = compile(&device, "#include \"k.h\"", &options, "k");
    assert_refused(launch(&device, &kernel, false), ErrorKind::Unsupported, "`#include` at line 1");
}
