//! IDX files, databases, and the transformations of records on their way into a net.

use std::collections::BTreeSet;
use std::io::Write;

use prost::Message;
use vaddr::ErrorKind::InvalidInput;
use vaddr_caffe::{Net, Phase, convert_idx};

use crate::{Folder, assert_refused, blob, contexts, cpu};

pub fn idx(lens: &[u32], bytes: &[u8]) -> Vec<u8> {
    let header = [0, 0, 8, lens.len() as u8]
        .into_iter()
        .chain(lens.iter().flat_map(|len| len.to_be_bytes()));
    header.chain(bytes.iter().copied()).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

pub fn convert(folder: &Folder, images: &[u8], labels: &[u8]) -> vaddr::Result<u64> {
    convert_idx(folder.write("images", images), folder.write("labels", labels), folder.path("db"))
}

/// Three images of 3 by 3, whose pixels count from 0.
fn counting() -> Folder {
    let folder = Folder::new();
    convert(&folder, &gzip(&idx(&[3, 3, 3], &(0..27).collect::<Vec<_>>())), &idx(&[3], &[7, 8, 9]))
        .unwrap();
    folder
}

pub fn reader(
    folder: &Folder,
    batch_size: u32,
    transform: &str,
    phase: Phase,
) -> vaddr::Result<Net> {
    let text = format!(
        "layer {{ type: 'Data' top: 'x' top: 'label' transform_param {{ {transform} }}
            data_param {{ source: '@/db' backend: LMDB batch_size: {batch_size} }} }}"
    );
    folder.net(&text, phase, &cpu())
}

pub fn next(net: &mut Net, name: &str) -> Vec<f32> {
    net.forward().map(|_| blob(net, name)).unwrap()
}

#[test]
fn batches_go_round_the_database_for_each_of_its_readers() {
    let folder = counting();
    let [mut pairs, mut sevens] =
        [2, 7].map(|size| reader(&folder, size, "", Phase::Train).unwrap());
    for expected in [[7.0, 8.0], [9.0, 7.0], [8.0, 9.0]] {
        assert_eq!(next(&mut pairs, "label"), expected);
    }
    assert_eq!(blob(&pairs, "x"), (9..27).map(|pixel| pixel as f32).collect::<Vec<_>>());
    drop(pairs);
    assert_eq!(next(&mut sevens, "label"), [7.0, 8.0, 9.0, 7.0, 8.0, 9.0, 7.0]);
}

#[derive(Message)]
struct Stored {
    #[prost(int32, repeated, packed = "false", tag = "1")]
    first: Vec<i32>,
    #[prost(int32, tag = "2")]
    second: i32,
    #[prost(int32, tag = "3")]
    third: i32,
    #[prost(int32, optional, tag = "4")]
    blob_width: Option<i32>,
    #[prost(float, repeated, tag = "5")]
    blob_data: Vec<f32>,
    #[prost(float, repeated, tag = "6")]
    datum_floats: Vec<f32>,
    #[prost(bool, tag = "7")]
    datum_is_encoded: bool,
}

fn datum([channels, second, third]: [i32; 3], floats: &[f32]) -> Stored {
    Stored {
        first: vec![channels],
        second,
        third,
        datum_floats: floats.to_vec(),
        ..Stored::default()
    }
}

pub fn database(records: &[Vec<u8>]) -> Folder {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("db")).unwrap();
    // SAFETY: the folder is this test's own.
    let environment =
        unsafe { heed::EnvOpenOptions::new().map_size(1 << 24).open(folder.path("db")) }.unwrap();
    let fill = environment.create_databases_and_commit(
        environment.write_txn().unwrap(),
        |opener, transaction| {
            let database = opener
                .create_database::<heed::types::Bytes, heed::types::Bytes>(transaction, None)?;
            (0..).zip(records).try_for_each(|(key, record)| {
                database.put(transaction, &u16::to_be_bytes(key), record)
            })?;
            Ok::<_, heed::Error>(heed::CommitOrAbort::<_, ()>::Commit(database))
        },
    );
    fill.unwrap().unwrap_commit();
    folder
}

#[test]
fn the_mean_comes_off_before_the_scale_and_the_crop_moves_only_in_training() {
    let folder = counting();
    let mean = Stored {
        blob_width: Some(3),
        blob_data: (0..9).map(|i| 2.0 * i as f32).collect(),
        ..datum([1, 1, 3], &[])
    };
    folder.write("mean", mean.encode_to_vec());
    for (transform, expected) in
        [("mean_value: 1 scale: 2 crop_size: 1", 6.0), ("mean_file: '@/mean' crop_size: 1", -4.0)]
    {
        assert_eq!(next(&mut reader(&folder, 1, transform, Phase::Test).unwrap(), "x"), [expected]);
    }
    let views = |phase| {
        let pixels =
            next(&mut reader(&folder, 300, "crop_size: 2 mirror: true", phase).unwrap(), "x");
        pixels
            .chunks(4)
            .map(|view| view.iter().map(|&pixel| pixel as u8 % 9).collect())
            .collect::<BTreeSet<Vec<u8>>>()
    };
    let at = |corner: u8| {
        [[0, 1, 3, 4], [1, 0, 4, 3]].map(|view| view.map(|pixel| corner + pixel).to_vec())
    };
    assert_eq!(views(Phase::Test), at(0).into());
    assert_eq!(views(Phase::Train), [0, 1, 3, 4].into_iter().flat_map(at).collect());

    let colours = database(&[datum([2, 1, 1], &[0.5, 4.0]).encode_to_vec()]);
    assert_eq!(
        next(&mut reader(&colours, 1, "mean_value: [1, 2]", Phase::Test).unwrap(), "x"),
        [-0.5, 2.0]
    );
}

#[test]
fn a_broken_database_is_named_with_its_fault() {
    let good = || datum([1, 1, 2], &[1.0, 2.0]).encode_to_vec();
    for (second, kind, cause) in [
        (datum([1, 2, 1], &[1.0, 2.0]).encode_to_vec(), InvalidInput, "[1, 2, 1]"),
        (datum([1, 1, 2], &[1.0]).encode_to_vec(), InvalidInput, "1 values"),
        (
            Stored { datum_is_encoded: true, ..Stored::default() }.encode_to_vec(),
            InvalidInput,
            "can be decoded",
        ),
        (vec![0xff; 3], InvalidInput, "no Datum"),
    ] {
        let folder = database(&[good(), second]);
        assert_refused(
            reader(&folder, 2, "", Phase::Test).unwrap().forward(),
            kind,
            &["/db", "record 1", cause],
        );
    }
    assert_refused(reader(&database(&[]), 1, "", Phase::Test), InvalidInput, &["no records"]);
    assert_refused(reader(&Folder::new(), 1, "", Phase::Test), vaddr::ErrorKind::Io, &["/db"]);
    let folder = counting();
    assert_refused(reader(&folder, 1, "crop_size: 4", Phase::Test), InvalidInput, &["crop_size 4"]);
    let whole = std::fs::read(folder.path("db/data.mdb")).unwrap();
    for len in [0, 100, whole.len() - 4096] {
        folder.write("db/data.mdb", &whole[..len]);
        assert_refused(reader(&folder, 1, "", Phase::Test), InvalidInput, &["/db"]);
    }
}

#[test]
fn a_database_may_lack_its_last_pages_only_if_no_record_needs_them() {
    let records = [7.0, 8.0].map(|value| datum([1, 1, 3000], &[value; 3000]).encode_to_vec());
    let folder = database(&records);
    let whole = std::fs::read(folder.path("db/data.mdb")).unwrap();
    // The number of the last page in use, in both headers. LMDB counts pages there that it freed before writing them.
    let (mut short, word) = (whole.clone(), size_of::<usize>());
    for page in [0, 4096] {
        short[page + 32 + 13 * word..][..word]
            .copy_from_slice(&(whole.len() / 4096 + 5).to_ne_bytes());
    }
    folder.write("db/data.mdb", &short);
    assert_eq!(
        next(&mut reader(&folder, 2, "crop_size: 1", Phase::Test).unwrap(), "x"),
        [7.0, 8.0]
    );
    for len in (4096..whole.len()).step_by(4096) {
        folder.write("db/data.mdb", &short[..len]);
        assert_refused(reader(&folder, 1, "", Phase::Test), InvalidInput, &["/db", "truncated"]);
    }
}

#[test]
fn any_damage_to_a_database_is_an_error_or_harmless() {
    // Enough for three levels of pages, with some records in overflow pages.
    let len_of = |index: usize| if index.is_multiple_of(50) { 2000 } else { 330 };
    let records = Vec::from_iter((0..1200).map(|index| {
        datum([1, 1, len_of(index) as i32], &vec![index as f32; len_of(index)]).encode_to_vec()
    }));
    let (folder, mut random) = (database(&records), fastrand::Rng::with_seed(1));
    let read_all = || {
        let mut net = reader(&folder, 1200, "crop_size: 1", Phase::Test)?;
        net.forward().map(|_| blob(&net, "x"))
    };
    assert_eq!(read_all().unwrap(), Vec::from_iter((0..1200).map(|index| index as f32)));
    let whole = std::fs::read(folder.path("db/data.mdb")).unwrap();
    let refusals = (0..200).filter_map(|case| {
        let mut bytes = whole.clone();
        for _ in 0..3 {
            // The start of a page is where its structure is.
            let at = 4096 * random.usize(..if case % 2 == 0 { 5 } else { whole.len() / 4096 })
                + random.usize(..[24, 160][case / 2 % 2]);
            bytes[at] = random.u8(..);
        }
        folder.write("db/data.mdb", bytes);
        read_all().err()
    });
    assert!(
        refusals.inspect(|error| assert!(error.to_string().contains("/db: "), "{error}")).count()
            > 100
    );
}

#[test]
fn a_net_takes_the_shape_of_each_record() {
    let sides = [3, 5, 5, 4];
    let folder = database(&sides.map(|side| {
        datum([1, side, side], &vec![side as f32; (side * side) as usize]).encode_to_vec()
    }));
    let data = "layer { type: 'Data' top: 'x' data_param { source: '@/db' batch_size: 1 } }";
    let summing = "layer { name: 'c' type: 'Convolution' bottom: 'x' top: 'y' loss_weight: 1
        convolution_param { num_output: 1 kernel_size: 3 weight_filler { value: 1 } } }";
    for context in contexts() {
        let mut net = folder.net(&format!("{data} {summing}"), Phase::Train, &context).unwrap();
        for side in sides {
            assert_eq!(net.forward().unwrap(), (9 * side * (side - 2) * (side - 2)) as f32);
            net.backward().unwrap();
        }
        assert_eq!(crate::values(net.gradients())[1].1, [23.0]);
    }
    let fixed = "layer { name: 'ip' type: 'InnerProduct' bottom: 'x' top: 'y' inner_product_param { num_output: 1 } }";
    let mut net = folder.net(&format!("{data} {fixed}"), Phase::Test, &cpu()).unwrap();
    net.forward().unwrap();
    for _ in 0..2 {
        assert_refused(net.forward(), InvalidInput, &["batch 1", "[1, 1, 5, 5]", "\"ip.0\""]);
    }
}

#[test]
fn a_failed_conversion_leaves_nothing_and_overwrites_nothing() {
    let (images, labels) = (idx(&[2, 1, 2], &[1, 2, 3, 4]), idx(&[2], &[0, 1]));
    let mut bad_checksum = gzip(&images);
    *bad_checksum.iter_mut().nth_back(5).unwrap() ^= 1;
    for (images, labels, cause) in [
        (&labels[..], &images[..], "images first"),
        (&images[..19], &labels, "truncated in item 2 of 2"),
        (&images[..6], &labels, "truncated in its header"),
        (&gzip(&images)[..15], &labels, "images: "),
        (&bad_checksum, &labels, "checksum"),
        (&[&images[..], &[0]].concat(), &labels, "goes on"),
        (&images, &idx(&[3], &[0, 1, 2]), "2 images, and 3 labels"),
        (&idx(&[2, u32::MAX, u32::MAX], &[]), &labels, "too large"),
        (&idx(&[u32::MAX, 999, 999], &[]), &idx(&[u32::MAX], &[]), "truncated"),
        (b"label,pixel\n", &labels, "no IDX file"),
    ] {
        let folder = Folder::new();
        assert_refused(convert(&folder, images, labels), InvalidInput, &[cause]);
        assert_eq!(folder.path("").read_dir().unwrap().count(), 2, "{cause}");
    }
    let folder = counting();
    assert_refused(convert(&folder, &images, &labels), InvalidInput, &["exists"]);
    assert_eq!(next(&mut reader(&folder, 1, "", Phase::Test).unwrap(), "label"), [7.0]);
}

#[test]
fn dropout_has_its_ratio_and_the_same_new_mask_on_every_device() {
    let text = "input: 'x' input_shape { dim: 10000 }
        layer { type: 'Dropout' bottom: 'x' top: 'y' dropout_param { dropout_ratio: 0.2 } }";
    let masks = |phase, context| {
        let mut net = Folder::new().net(text, phase, &context).unwrap();
        net.set_input("x", &[1.0; 10_000]).unwrap();
        [(); 2].map(|()| next(&mut net, "y"))
    };
    let [first, second] = masks(Phase::Train, cpu());
    assert!(first.iter().all(|value| [0.0, 1.25].contains(value)));
    let dropped_twice = first.iter().zip(&second).filter(|&(a, b)| a + b == 0.0).count();
    assert!(
        (first.iter().sum::<f32>() - 10_000.0).abs() < 150.0 && dropped_twice.abs_diff(400) < 60
    );
    contexts().for_each(|context| assert!(masks(Phase::Train, context) == [&first[..], &second]));
    assert!(masks(Phase::Test, cpu())[0] == [1.0; 10_000]);
}
