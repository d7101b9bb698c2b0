//! `.npy` files, as NumPy writes them and as they break.

use vaddr::{ErrorKind, Result};
use vaddr_tensor::{Context, Element, Tensor};

use crate::assert_refused;

fn file(descriptor: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': {descriptor}, 'fortran_order': {fortran}, 'shape': {shape}, }}");
    let header = format!("{header:<117}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

fn read<T: Element>(bytes: &[u8]) -> Result<(Vec<usize>, Vec<T>)> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("x.npy"), bytes).unwrap();
    let tensor = Tensor::read_npy(&Context::open("cpu")?, folder.path().join("x.npy"))?;
    Ok((tensor.shape().to_vec(), tensor.to_vec()?))
}

#[test]
fn a_view_is_written_in_order_and_read_back() {
    let (folder, context) = (tempfile::tempdir().unwrap(), Context::open("cpu").unwrap());
    let t = Tensor::from_slice(&context, &[2, 3], &[1i16, 2, 3, 4, 5, 6]).unwrap();
    t.transpose(0, 1).unwrap().write_npy(folder.path().join("t.npy")).unwrap();
    let bytes = std::fs::read(folder.path().join("t.npy")).unwrap();
    assert!(bytes.ends_with(&[1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6, 0]));
    assert_eq!(read::<i16>(&bytes).unwrap(), (vec![3, 2], vec![1, 4, 2, 5, 3, 6]));
    assert_refused(
        t.write_npy(folder.path().join("absent/t.npy")),
        ErrorKind::Io,
        &["absent/t.npy"],
    );
}

#[test]
fn other_orders_and_types_are_converted() {
    let big_endian = file("'>i2'", "True", "(2, 2)", &[0, 1, 0, 2, 1, 0, 255, 255]);
    assert_eq!(read::<f32>(&big_endian).unwrap(), (vec![2, 2], vec![1.0, 256.0, 2.0, -1.0]));
    assert_eq!(
        read::<i64>(&file("'<f8'", "False", "()", &3.0f64.to_le_bytes())).unwrap(),
        (vec![], vec![3])
    );
    assert_eq!(read::<u8>(&file("'|b1'", "False", "(2,)", &[1, 0])).unwrap().1, [1, 0]);
    assert_eq!(read::<f64>(&file("'<f4'", "False", "(0, 5)", &[])).unwrap(), (vec![0, 5], vec![]));
    let long: Vec<u8> = (0..9000).map(|i| i as u8).collect();
    assert_eq!(read::<u8>(&file("'|u1'", "False", "(9000,)", &long)).unwrap().1, long);
}

#[test]
fn a_broken_file_is_refused_with_its_cause() {
    let floats = |shape: &str, data: &[u8]| file("'<f4'", "False", shape, data);
    for (bytes, cause) in [
        (vec![], "no .npy file"),
        (b"PK\x03\x04".to_vec(), ".npz"),
        (floats("(1,)", &[0; 4])[..50].to_vec(), "cut short"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{".to_vec(), "cut short"),
        (b"\x93NUMPY\x09\x00\x00\x00\x00\x00".to_vec(), "header is broken"),
        (floats("(3,)", &[0; 11]), "needs 12 bytes, and it has 11"),
        (floats("(3,)", &[0; 13]), "goes on after"),
        (floats("(1125899906842624,)", &[0; 4]), "and it has 4"),
        (floats("(-1,)", &[]), "header is broken"),
        (floats(&"(".repeat(3000), &[]), "record"),
        (file("'<c8'", "False", "(1,)", &[0; 8]), "its type is <c8"),
        (file("[('a', '<f4')]", "False", "(1,)", &[0; 4]), "record"),
        (floats("(1,)", &0.5f32.to_le_bytes()), "i32 cannot hold its value 0.5"),
        (floats("(1,)", &f32::NAN.to_le_bytes()), "cannot hold its value NaN"),
        (file("'<u4'", "False", "(1,)", &[255; 4]), "4294967295"),
    ] {
        assert_refused(read::<i32>(&bytes), ErrorKind::InvalidInput, &["x.npy", cause]);
    }
    assert_refused(
        read::<f32>(&floats("(4294967296, 4294967296)", &[])),
        ErrorKind::TooLarge,
        &["x.npy"],
    );
}
