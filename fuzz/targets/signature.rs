//! Kernel source, through all that reads it without a driver. The first line holds the build options.

#![no_main]

#[expect(dead_code, reason = "only the reader is needed")]
#[path = "../../src/backend/cuda/ptx.rs"]
mod ptx;

use vaddr_clc::{Options, PointerParam, Shift, Target, Unit};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(text) = vaddr_clc::cleaned(text) else { return };
    let (options, text) = text.split_once('\n').unwrap_or(("", text));
    ptx::entries(text);
    vaddr_clc::with_probes(text);
    vaddr_clc::directives_with_probes(text);
    let taken = [0, 2, 3].map(|branch| format!("vaddr_branch_{branch}"));
    let Ok(unit) = Unit::new(text, options, &taken) else { return };
    let _ = unit.for_cuda(text, &vaddr_clc::definitions(&Options::parse(options).macros));
    unit.kernels();
    let _ = unit.reachable_from("k");
    for shift in [Shift::Assign, Shift::Redeclare] {
        let pointers = vec![PointerParam { index: 0, name: "p".into(), space: "__global" }];
        if let Ok(rewritten) =
            unit.rewrite(text, &[Target { name: "k".into(), params: 1, pointers }], shift)
        {
            assert!(rewritten.contains("vaddr_offset_0"), "{rewritten}");
        }
    }
});
