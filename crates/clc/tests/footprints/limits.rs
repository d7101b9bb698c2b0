//! Sources that are deep, long or not C get an answer, quickly and on a small stack.

use vaddr_clc::{Footprint, Reason};

use crate::{DIALECT, grid, launch, read, source_of};

fn nested(before: &str, middle: &str, after: &str, depth: usize) -> String {
    format!("{}{middle}{}", before.repeat(depth), after.repeat(depth))
}

#[test]
fn no_nesting_overflows_a_stack() {
    let check = |depth| {
        for text in [
            format!("p[{}] = 0;", nested("(", "n", ")", depth)),
            format!("p[{}] = 0;", nested("- ", "n", "", depth)),
            format!("p[{}] = 0;", nested("(int)", "n", "", depth)),
            format!("p[{}] = 0;", nested("n + ", "n", "", depth)),
            format!("p[{}] = 0;", nested("n ? 1, n : ", "0", "", depth)),
            format!("p[0] = {};", nested("sizeof(int[", "1", "])", depth)),
            format!("p[0] = {};", nested("_Alignof(typeof(", "n", "))", depth / 2)),
            format!("int4 v; v{} = 0; *p = 0;", ".xyzw".repeat(depth)),
            nested("if (n) { n++, n--; } else ", "*p = 0;", "", depth),
            nested("for (int i = 0; i < n; i++) ", "*p = 0;", "", depth),
            nested("do ", "*p = 0;", " while (q[0]);", depth),
            format!("p[0] = 0; return; p[{}] = 0;", nested("n + ", "n", "", depth)),
            format!("*p = {};", nested("q[1] && (", "n", ")", depth)),
            format!("*p = {};", nested("*(q + ", "1", ")", depth)),
            nested("if (q[0]) ", "*p = 0;", "", depth),
            nested("{", "*p = 0;", "}", depth),
        ] {
            if let Ok(analysis) = read(&source_of(&text), DIALECT) {
                let found = &launch(&analysis, &grid(None, 0..256), 0).footprints[0];
                assert!(found.writes || text.starts_with("for"), "{text}");
            } else {
                assert!(depth > 8, "{text}");
            }
        }
    };
    let thread = std::thread::Builder::new().stack_size(256 << 10);
    thread
        .spawn(move || [8, 24, 30, 40, 60, 120, 150, 250, 1000, 2000, 20_000].map(check))
        .unwrap()
        .join()
        .unwrap();
}

#[test]
fn a_launch_that_runs_out_of_steps_is_unknown() {
    // The calls double with each level.
    let levels =
        (1..16).map(|it| format!("int f{it}(int n) {{ return f{0}(n) & f{0}(n); }}\n", it - 1));
    let text =
        format!("int f0(int n) {{ return n; }} {} @ p[f15(n)] = 0;", levels.collect::<String>());
    let found = launch(&read(&source_of(&text), DIALECT).unwrap(), &grid(None, 0..256), 1)
        .footprints
        .swap_remove(0);
    assert_eq!(
        (found.bytes, found.unknown.map(|it| it.reason)),
        (Footprint::EVERYTHING, Some(Reason::Limit))
    );
}

#[test]
fn a_kernel_that_cannot_be_read_names_its_line() {
    for (text, words) in [
        ("\nint &r = n;", "line 3 has syntax that is not C"),
        ("vloada_half2(1, (global int (*)[0])q);", "line 2 has a vector access"),
        ("__asm__(\"nop\");", "line 2 has assembly"),
        ("goto in; while (n) { in: *p = 0; }", "line 2 has a jump into a loop"),
        ("typedef float __attribute__((vector_size(8))) pair;", "line 2 has an attribute"),
        ("int f(int n) { return n ? f(n - 1) : 0; } @ p[f(1)] = 0;", "line 1 has a recursive call"),
    ] {
        let obstacle = read(&source_of(text), DIALECT).unwrap_err();
        assert!(obstacle.contains(words), "{text}: {obstacle}");
    }
}
