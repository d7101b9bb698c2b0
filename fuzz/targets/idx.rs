//! Two IDX files: a byte for the length of the labels, the labels, and the images. A refusal must leave nothing.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&len, rest)) = bytes.split_first() else { return };
    let Some((labels, images)) = rest.split_at_checked(len.into()) else { return };
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    std::fs::write(path("images"), images).and(std::fs::write(path("labels"), labels)).unwrap();
    let converted = vaddr_caffe::convert_idx(path("images"), path("labels"), path("database"));
    assert_eq!(folder.path().read_dir().unwrap().count(), 2 + usize::from(converted.is_ok()));
});
