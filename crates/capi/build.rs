//! Names the shared library, so that programs record that name and not the path they linked with.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libvaddr.so");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
