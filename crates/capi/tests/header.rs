//! The committed header must match cbindgen's output. `UPDATE_HEADER=1` rewrites it.

use std::path::Path;

#[test]
fn header_matches_the_source() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let bindings =
        cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs")).generate();
    let mut generated = Vec::new();
    bindings.unwrap().write(&mut generated);
    // A shared reference becomes a const pointer, but the calls change the objects behind their handles.
    let handles = ["device", "stream", "kernel", "event", "pin", "host_buffer", "group"];
    let generated = handles.iter().fold(String::from_utf8(generated).unwrap(), |text, handle| {
        text.replace(&format!("const struct vaddr_{handle} "), &format!("struct vaddr_{handle} "))
    });
    let header = root.join("include/vaddr.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    let hint = "run `UPDATE_HEADER=1 cargo test -p vaddr-capi`";
    assert!(
        std::fs::read_to_string(&header).unwrap() == generated,
        "include/vaddr.h has drifted; {hint}"
    );
}
