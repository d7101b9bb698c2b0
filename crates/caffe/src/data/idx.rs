//! IDX files, the format of MNIST.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use vaddr::Result;

use super::database::{check_new, create};
use crate::files::proto::Datum;
use crate::files::{FileUses, Outputs, in_file};
use crate::{invalid, not_implemented, require};

const UNSIGNED_BYTES: u8 = 0x08;
const MAX_IMAGE_BYTES: u64 = 64 << 20;

struct Idx<'a, const RANK: usize> {
    path: &'a Path,
    reader: Box<dyn Read>,
    lens: [u32; RANK],
    items_read: u32,
}

fn read_exactly(reader: &mut dyn Read, bytes: &mut [u8], part: impl Fn() -> String) -> Result<()> {
    reader.read_exact(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => invalid(format_args!("it is truncated in {}", part())),
        _ => error.into(),
    })
}

impl<'a, const RANK: usize> Idx<'a, RANK> {
    /// `items` describes the contents that the file should have.
    fn open(path: &'a Path, items: &str) -> Result<Self> {
        let open = || {
            let mut file = BufReader::new(File::open(path)?);
            let mut reader: Box<dyn Read> = match file.fill_buf()? {
                [0x1f, 0x8b, ..] => Box::new(BufReader::new(MultiGzDecoder::new(file))),
                _ => Box::new(file),
            };
            let mut word = || {
                let mut bytes = [0; 4];
                read_exactly(&mut reader, &mut bytes, || "its header".into()).map(|()| bytes)
            };
            let [0, 0, kind @ (0x08 | 0x09 | 0x0b..=0x0e), rank] = word()? else {
                return Err(invalid("it is no IDX file"));
            };
            if kind != UNSIGNED_BYTES {
                return Err(not_implemented(format_args!("the IDX type {kind:#04x}, not bytes,")));
            }
            require!(
                usize::from(rank) == RANK,
                "it has {rank} axes, and a file of {items} has {RANK}; give the images first, then the labels"
            );
            let mut lens = [0; RANK];
            for len in &mut lens {
                *len = u32::from_be_bytes(word()?);
            }
            require!(!lens.contains(&0), "its shape {lens:?} is empty");
            let item_bytes: u64 = lens[1..].iter().map(|&len| u64::from(len)).product();
            require!(
                item_bytes <= MAX_IMAGE_BYTES,
                "its shape {lens:?} is too large: an image may have {MAX_IMAGE_BYTES} pixels"
            );
            Ok(Self { path, reader, lens, items_read: 0 })
        };
        open().map_err(in_file(path))
    }

    fn next_item(&mut self) -> Result<Vec<u8>> {
        let mut read = || {
            let mut item = vec![0; self.lens[1..].iter().product::<u32>() as usize];
            let (number, count) = (self.items_read + 1, self.lens[0]);
            read_exactly(&mut self.reader, &mut item, || format!("item {number} of {count}"))?;
            self.items_read = number;
            // Reading to the end also checks a gzipped file's checksum.
            let goes_on = number == count && self.reader.read(&mut [0])? > 0;
            require!(!goes_on, "it goes on after its {count} items");
            Ok(item)
        };
        read().map_err(in_file(self.path))
    }
}

/// Makes an LMDB `database` of the grey images and the labels in two IDX files, plain or gzipped, and
/// returns the number of records. The database appears only once it is whole.
///
/// # Errors
///
/// `InvalidInput` if `database` exists, or a file is broken or does not fit the other. `Io`.
pub fn convert_idx(
    images: impl AsRef<Path>,
    labels: impl AsRef<Path>,
    database: impl AsRef<Path>,
) -> Result<u64> {
    let mut images = Idx::<3>::open(images.as_ref(), "images")?;
    let mut labels = Idx::<1>::open(labels.as_ref(), "labels")?;
    let ([count, height, width], [label_count]) = (images.lens, labels.lens);
    require!(count == label_count, "there are {count} images, and {label_count} labels");

    let next = || {
        Ok(Datum {
            channels: Some(1),
            height: Some(height as i32),
            width: Some(width as i32),
            data: Some(images.next_item()?),
            label: Some(labels.next_item()?[0].into()),
            ..Datum::default()
        })
    };
    // A database replaces no file, so the inputs are safe.
    check_new(database.as_ref(), &mut FileUses::default())?;
    let mut outputs = Outputs::default();
    create(database.as_ref(), count, next, &mut outputs)?;
    outputs.commit().map(|()| count.into())
}
