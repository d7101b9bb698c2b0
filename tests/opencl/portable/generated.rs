//! The rewriter against the real compiler, on kernels put together from random parts.

use proptest::prelude::*;
use proptest::sample::select;

use crate::common::seeded;
use crate::kernel_forms::adds_at;
use crate::open;

const PRELUDE: &str = "
#define CAT(a, b) a##b
#define JOIN(a, b) CAT(a, b)
#define SAME(x) x
#define POINTER(name) global int *name
#define CLOSE )
#define OPEN_BODY {
#define NOTHING
typedef int number;
";

/// Text that may stand between any two parts of a signature.
fn gap() -> impl Strategy<Value = &'static str> {
    select(vec![
        " ",
        "\n",
        " /* ) { , */ ",
        " // k(\n",
        " \\\n",
        "\r\n",
        " NOTHING ",
        "\n#if 0\n, int unused) {\n#endif\n",
        "\n#ifdef ABSENT\n)\n#elif defined(cl_khr_byte_addressable_store) || 1\n/**/\n#else\n{\n#endif\n",
    ])
}

fn param(name: &'static str) -> impl Strategy<Value = String> {
    let forms = vec![
        "global int *@",
        "__global int @[]",
        "global int *const @",
        "global number *restrict @",
        "POINTER(@)",
        "POINTER(const @)",
        "SAME(volatile global int) *SAME(@)",
        "int global *const restrict JOIN(@,)",
    ];
    select(forms).prop_map(move |form| form.replace('@', name))
}

/// A kernel whose name ends in `$`. Its `__local` array rules out a wrapper.
fn kernel() -> impl Strategy<Value = String> {
    let head =
        select(vec!["kernel void k$", "__kernel void JOIN(k, $)", "SAME(kernel void CAT(k, $))"]);
    let ends =
        (select(vec![")", "CLOSE"]), select(vec!["{", "OPEN_BODY", "__attribute__((noinline)) {"]));
    (head, param("x"), param("y"), ends, prop::array::uniform6(gap())).prop_map(|(head, x, y, (close, open), gaps)| {
        let [a, b, c, d, e, f] = gaps;
        format!(
            "{head}{a}({b}{x}{c},{d}{y}{e}{close}{f}{open} local int t[4]; size_t i = get_global_id(0);\n\
             t[get_local_id(0)] = x[i ^ 1]; barrier(CLK_LOCAL_MEM_FENCE); y[i] += t[get_local_id(0) ^ 1]; }}\n"
        )
    })
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn any_mix_of_forms_takes_offsets(kernels in prop::collection::vec(kernel(), 6), x in 1..30usize, y in 41..60usize) {
        let numbered = kernels.iter().enumerate().map(|(index, kernel)| kernel.replace('$', &index.to_string()));
        let (device, source) = (open(""), numbered.fold(PRELUDE.to_owned(), |source, kernel| source + &kernel));
        for index in 0..kernels.len() {
            let kernel = device.compile(&source, "", &format!("k{index}")).unwrap();
            prop_assert!(adds_at(&device, &kernel, x, y).unwrap(), "k{index} of\n{source}");
        }
    }
}
