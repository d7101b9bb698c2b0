//! Switches `src/sync.rs` to loom's primitives, for this crate only.

fn main() {
    println!("cargo::rustc-cfg=loom");
    println!("cargo::rerun-if-changed=build.rs");
}
