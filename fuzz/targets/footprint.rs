//! Kernel source, through the analysis of its footprints. The first line holds the bytes of the scalar arguments.

#![no_main]

use std::sync::Arc;

use vaddr_clc::{Analysis, Argument, Dialect, Grid, Unit};

fn launch(analysis: &Analysis, args: &[Argument<'_>]) {
    for local in [None, Some([16, 2, 1])] {
        let part = [16..256, 0..8, 0..1];
        let grid = Grid { dimensions: 2, global: [256, 8, 1], offset: [3, 0, 0], local, part };
        let report = analysis.launch(&grid, args);
        let _ = analysis.check_divisible(&report);
        for follow in &report.follows {
            analysis.explain_follow(follow);
        }
        for footprint in &report.footprints {
            assert!(footprint.bytes.start <= footprint.bytes.end, "{footprint:?}");
            footprint.unknown.map(|cause| analysis.explain(cause));
            footprint.misfit(4).map(|misfit| analysis.explain_misfit(misfit));
        }
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut parts = data.splitn(2, |byte| *byte == b'\n');
    let scalars = parts.next().unwrap_or_default();
    let Some(Ok(text)) = parts.next().map(str::from_utf8) else { return };
    let Ok(text) = vaddr_clc::cleaned(text) else { return };
    let Ok(unit) = Unit::new(text, "", &vaddr_clc::likely_branches(text, "", "")) else { return };
    let unit = Arc::new(unit);
    for (address_bits, is_cuda) in [(64, false), (64, true), (32, false)] {
        let Ok(analysis) = Analysis::new(unit.clone(), "k", Dialect { address_bits, is_cuda })
        else {
            continue;
        };
        let _ = analysis.source_for_pieces(text);
        // A value counts only if it has the size of its parameter.
        for len_bytes in [4, 8] {
            launch(&analysis, &Vec::from_iter(scalars.chunks(len_bytes).map(Argument::Value)));
        }
    }
});
