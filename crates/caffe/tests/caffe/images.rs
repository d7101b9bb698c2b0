//! Image files: lists of them, converting them, and decoding them.

use std::io::Cursor;

use image::{ImageFormat, RgbImage};
use vaddr::ErrorKind::InvalidInput;
use vaddr_caffe::{ConvertOptions, Net, Phase, convert_images};

use crate::data::{next, reader};
use crate::{Folder, assert_refused, blob, cpu};

const LIST: &str = "0.png 0\nsub/1 a.png 1\n2.png 2\n";

/// Three images of 2 by 4. Red is the image's number, green the column times 40, and blue 200.
fn pictures() -> Folder {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("sub")).unwrap();
    for (number, name) in (0..).zip(["0.png", "sub/1 a.png", "2.png"]) {
        RgbImage::from_fn(4, 2, |x, _| [number, 40 * x as u8, 200].into())
            .save(folder.path(name))
            .unwrap();
    }
    folder
}

fn planes(number: u8) -> Vec<f32> {
    [[200; 8], [0, 40, 80, 120, 0, 40, 80, 120], [number; 8]]
        .concat()
        .into_iter()
        .map(f32::from)
        .collect()
}

pub fn convert(
    folder: &Folder,
    list: impl AsRef<[u8]>,
    change: impl FnOnce(&mut ConvertOptions),
) -> vaddr::Result<u64> {
    let (mut options, mut seen) = (ConvertOptions::default(), Vec::new());
    change(&mut options);
    let _ = std::fs::remove_dir_all(folder.path("db"));
    let count = convert_images(
        folder.path(""),
        folder.write("list", list),
        folder.path("db"),
        &options,
        |done, _| seen.push(done),
    )?;
    assert_eq!(seen, Vec::from_iter(1..=count));
    Ok(count)
}

pub fn listed(folder: &Folder, settings: &str) -> vaddr::Result<Net> {
    let text = format!(
        "layer {{ type: 'ImageData' top: 'x' top: 'label' image_data_param {{ source: '@/list' root_folder: '@/' {settings} }} }}"
    );
    folder.net(&text, Phase::Train, &cpu())
}

#[test]
fn a_list_is_read_however_it_was_saved() {
    let (folder, utf16) = (
        pictures(),
        Vec::from_iter(format!("\u{feff}{LIST}").encode_utf16().flat_map(u16::to_le_bytes)),
    );
    let texts = [
        LIST.into(),
        format!("\u{feff}{}\r\n", LIST.replace('\n', " \r\n")),
        LIST.trim_end().replace('\n', "\r"),
        LIST.replace("png ", "png\t").replace('/', "\\"),
        "# three\n/0.png   0\n./sub/1 a.png 1\n\n2.png 2".into(),
        "file,label\n0.png,0\n\"sub/1 a.png\", \"1\"\n2.png;2;\n".into(),
        "file,label\n0.png,0.0\nsub/1 a.png,1.000000000000000000e+00\n2.png,2.00".into(),
        "0.png 0.000\nsub/1 a.png 1.000\n2.png 2.000\n\u{1a}".into(),
        "sep=;\nDatei;Klasse\n0.png;0,0\nsub/1 a.png;1,0\n2.png;2,0".into(),
        format!("Batch 2,,\nv1.5 of my set\n,,\nfile,label\n{LIST}"),
        format!("Images and labels\n\n{LIST}"),
        format!("Labelled images\n{LIST}"),
        "label,file\n0,0.png\n1,sub/1 a.png\nlabel,file\n2,2.png".into(),
        "# label file\n0 0.png\n1  \"sub/1 a.png\"\n2 2.png".into(),
        ",Class ID,class_name,Image Path,width\n7,0,cat,0.png,4\n8,1,\"a, b\",sub/1 a.png,\n9,2,,2.png,4".into(),
        "path|class_weight|label\n0.png|5|0\nsub/1 a.png|5|1\n2.png|5|2".into(),
    ];
    for list in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(convert(&folder, &list, |_| ()).unwrap(), 3);
        for mut net in [
            reader(&folder, 3, "", Phase::Test).unwrap(),
            listed(&folder, "batch_size: 3").unwrap(),
        ] {
            assert_eq!(next(&mut net, "label"), [0.0, 1.0, 2.0]);
            assert_eq!(blob(&net, "x"), [0, 1, 2].map(planes).concat());
        }
    }
}

#[test]
fn a_list_that_could_be_misread_is_refused_with_the_reason() {
    let folder = pictures();
    for (list, line, cause) in [
        ("gone.png 0\n0.png 0", 1, "gone.png"),
        ("gone 0\n0.png 0", 1, "start the line with #"),
        ("class_a/gone 0\n0.png 0", 1, "class_a/gone"),
        ("Images and labels\ngone 0\n0.png 0", 2, "gone"),
        ("2.png\n0.png 0", 1, "whole number"),
        ("0.png 0\n2.png 0.5", 2, "whole number"),
        ("0.png 0\n2.png 1e10", 2, "whole number"),
        ("0.png 0\n#N/A 1", 2, "#N/A"),
        ("0.png;999\n2.png;1.000", 2, "thousands"),
        ("0,0.png", 1, "header"),
        ("id,file\n0,0.png", 2, "header"),
        ("label,file\n0,gone.png", 2, "gone.png"),
        ("file,label,width\n0.png,,4", 2, "whole number"),
        ("file,width,label\n0.png,4,", 2, "whole number"),
        ("file,label,width\n0.png,0,4\n2.png,1,000,4", 3, "more fields"),
        ("file,class,target\n0.png,0,1", 2, "could be the label"),
        ("image,mask_file,label\n0.png,2.png,1", 2, "could be the file"),
    ] {
        let place = format!("/list:{line}: ");
        assert_refused(convert(&folder, list, |_| ()), InvalidInput, &[&place, cause]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn names_need_not_be_utf_8_or_spell_accents_as_the_list_does() {
    use bstr::{B, ByteSlice};

    let folder = pictures();
    let path = |name: &[u8]| folder.path("").join(name.to_path().unwrap());
    std::fs::create_dir(path(b"\xe9t\xe9")).unwrap();
    for (old, new) in [("0.png", B(b"caf\xe9.png")), ("2.png", B("cafe\u{301}.png"))] {
        std::fs::rename(folder.path(old), path(b"\xe9t\xe9").join(new.to_path().unwrap())).unwrap();
    }
    std::fs::write(path(b"l'\xe9t\xe9"), b"caf\xe9.png 0\ncaf\xc3\xa9.png 2\n").unwrap();
    let text = b"name: 'd\xe9mo' # l'\xe9t\xe9\n layer { type: 'ImageData' top: 'x'
        image_data_param { source: \"@l'\xe9t\xe9\" root_folder: '@\\351t\xe9/' batch_size: 2 } }";
    let file = folder.write("net", text.replace("@", folder.path("").to_str().unwrap()));
    let mut net = Net::open(file, Phase::Test, &Default::default(), &cpu()).unwrap();
    assert_eq!(next(&mut net, "x"), [0, 2].map(planes).concat());

    let [root, list, database] = [B(b"\xe9t\xe9"), b"l'\xe9t\xe9", b"db"].map(path);
    convert_images(root, list, database, &Default::default(), |_, _| ()).unwrap();
    let mut net = reader(&folder, 2, "", Phase::Test).unwrap();
    assert_eq!(next(&mut net, "x"), [0, 2].map(planes).concat());
}

#[test]
fn images_are_resized_grayed_encoded_and_averaged() {
    let folder = pictures();
    let first = |transform| next(&mut reader(&folder, 1, transform, Phase::Test).unwrap(), "x");
    for encoded in [false, true] {
        convert(&folder, LIST, |options| (options.size, options.encoded) = (Some([1, 2]), encoded))
            .unwrap();
        assert_eq!(first(""), [200.0, 200.0, 20.0, 100.0, 0.0, 0.0]);
        convert(&folder, LIST, |options| (options.gray, options.encoded) = (true, encoded))
            .unwrap();
        assert_eq!(first(""), [[23.0, 46.0, 70.0, 93.0]; 2].concat());
        convert(&folder, LIST, |options| {
            (options.mean, options.encoded) = (Some(folder.path("mean")), encoded)
        })
        .unwrap();
        assert_eq!(first("mean_file: '@/mean'"), [[0.0; 8], [0.0; 8], [-1.0; 8]].concat());
    }
    assert_eq!(first("force_gray: true")[..2], [23.0, 46.0]);
    assert_eq!(
        next(&mut listed(&folder, "new_height: 1 new_width: 2 is_color: false").unwrap(), "x"),
        [35.0, 82.0]
    );

    let mut jpeg = Cursor::new(Vec::new());
    RgbImage::from_pixel(8, 8, [10, 100, 200].into())
        .write_to(&mut jpeg, ImageFormat::Jpeg)
        .unwrap();
    folder.write("photo.png", jpeg.into_inner());
    convert(&folder, "photo.png 0", |options| options.encoded = true).unwrap();
    assert!(
        first("crop_size: 1")
            .iter()
            .zip([200.0, 100.0, 10.0])
            .all(|(found, wanted)| (found - wanted).abs() <= 2.0)
    );
}

#[test]
fn each_epoch_of_a_shuffled_list_has_every_image_once() {
    let (folder, list) =
        (pictures(), String::from_iter((0..20).map(|label| format!("0.png {label}\n"))));
    convert(&folder, list, |options| options.shuffle = Some(1)).unwrap();
    let mut net = listed(&folder, "batch_size: 20 shuffle: true").unwrap();
    let orders = [
        next(&mut net, "label"),
        next(&mut net, "label"),
        next(&mut reader(&folder, 20, "", Phase::Test).unwrap(), "label"),
    ];
    assert_ne!(orders[0], orders[1]);
    for mut order in orders {
        assert!(!order.is_sorted());
        order.sort_by(f32::total_cmp);
        assert_eq!(order, Vec::from_iter((0..20u8).map(f32::from)));
    }
    let skipped = next(&mut listed(&folder, "batch_size: 2 rand_skip: 19").unwrap(), "label");
    assert!(skipped[0] > 0.0 && skipped[1] == skipped[0] + 1.0, "{skipped:?}");
}

#[test]
fn a_bad_line_or_image_is_named_and_leaves_no_database() {
    let folder = pictures();
    folder.write("cut.png", &std::fs::read(folder.path("0.png")).unwrap()[..50]);
    folder.write("huge.ppm", "P6 99999 99999 255\n");
    RgbImage::new(1, 1).save(folder.path("small.png")).unwrap();
    for (line, cause) in [
        ("gone.png 1", "gone.png"),
        ("2.png", "whole number"),
        ("2.png cat", "whole number"),
        ("cut.png 1", "cut.png"),
        ("list 1", "can be decoded"),
        ("huge.ppm 1", "99999 by 99999"),
        ("small.png 1", "[3, 1, 1]"),
    ] {
        let converted = convert(&folder, format!("0.png 0\n{line}"), |options| {
            options.mean = Some(folder.path("mean"))
        });
        assert_refused(converted, InvalidInput, &["/list:2: ", cause]);
        assert!(!folder.path("db").exists() && !folder.path("mean").exists());
        assert_refused(
            listed(&folder, "batch_size: 2").and_then(|mut net| net.forward()),
            InvalidInput,
            &["/list:2: ", cause],
        );
    }
    assert_refused(convert(&folder, "\n", |_| ()), InvalidInput, &["no images"]);
}
