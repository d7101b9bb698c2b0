//! Compiles the kernels of the manual, the examples, the benchmarks and the CLI with the real NVRTC.
//! Those of the conformance suite, of GPT-2 and of the other crates are compiled where their tests run them.

use std::path::{Path, PathBuf};

use crate::{ROOT, open, with_driver};

const PLACES: [&str; 8] = [
    "README.md",
    "docs",
    "src/lib.rs",
    "examples/offset.rs",
    "examples/two_devices.rs",
    "benches",
    "crates/cli/src",
    "crates/capi/examples",
];

fn files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

/// The string literals of Rust or C, and the blocks of Markdown, that hold a kernel.
fn sources(text: &str) -> Vec<String> {
    let mut found: Vec<(usize, String)> = Vec::new();
    for (at, _) in text.match_indices("kernel void") {
        let start = text[..at].rfind(['"', '`']).expect("a kernel is quoted") + 1;
        if found.last().is_none_or(|(last, _)| *last != start) {
            let literal = text[start..].split(['"', '`']).next().unwrap().trim_start_matches("c\n");
            let is_raw = text[..start].ends_with("R\"");
            let literal = if is_raw { &literal[1..literal.len() - 1] } else { literal };
            found.push((start, literal.replace("\\n", "\n")));
        }
    }
    found.into_iter().map(|(_, source)| source).collect()
}

#[test]
fn every_kernel_compiles_for_cuda() {
    with_driver(|| {
        let (device, mut compiled) = (open().0, 0);
        for file in PLACES.iter().flat_map(|place| files(&Path::new(ROOT).join(place))) {
            let text = String::from_utf8_lossy(&std::fs::read(&file).unwrap()).into_owned();
            // C joins neighbouring literals.
            let text = text.replace("\"\n    \"", "");
            let is_source = file.extension().is_some_and(|it| it == "cl");
            for source in if is_source { vec![text] } else { sources(&text) } {
                for rest in source.split("kernel void ").skip(1) {
                    let name = rest.split('(').next().unwrap();
                    device
                        .compile(&source, "", name)
                        .unwrap_or_else(|error| panic!("{file:?}: {error}"));
                    compiled += 1;
                }
            }
        }
        assert!(compiled >= 10, "only {compiled} kernels were found");
    });
}
