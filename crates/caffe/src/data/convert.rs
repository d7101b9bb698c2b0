//! Makes a database of a user's own image files.

use std::path::{Path, PathBuf};

use vaddr::Result;

use super::database::{check_new, create};
use super::images::{Colours, Decoding, datum_of};
use super::list::ImageList;
use super::records::Records;
use crate::files::proto::{BlobProto, Datum};
use crate::files::{FileUses, Outputs, encode};
use crate::require;

/// How [`convert_images`] prepares the images. Start from the default.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// The height and the width that every image is stretched to.
    pub size: Option<[u32; 2]>,
    /// One channel, in place of blue, green and red.
    pub gray: bool,
    /// The seed that the images are shuffled by. Without one they keep the list's order.
    pub shuffle: Option<u64>,
    /// Stores image files in place of pixels, which takes less room and more time to read.
    pub encoded: bool,
    /// Refuses images of different sizes.
    pub check_size: bool,
    /// Where to write the mean image, for `mean_file`. All images must then have one size.
    pub mean: Option<PathBuf>,
}

/// Makes an LMDB `database` of the images in a `list`, and returns the number of records. Each line has the name of a file
/// within `folder`, and then its label. `progress` gets how many images are done, and how many there are. The database
/// appears only once it is whole.
///
/// # Errors
///
/// `InvalidInput` if `database` exists or the mean would replace an input, and with the line and the file for an image that is missing or broken. `Io`.
pub fn convert_images(
    folder: impl AsRef<Path>,
    list: impl AsRef<Path>,
    database: impl AsRef<Path>,
    options: &ConvertOptions,
    mut progress: impl FnMut(u64, u64),
) -> Result<u64> {
    let ([height, width], colours) =
        (options.size.unwrap_or_default(), if options.gray { Colours::Gray } else { Colours::Bgr });
    let (list_path, database) = (list.as_ref(), database.as_ref());
    let mut list =
        ImageList::read(list_path, folder.as_ref(), Decoding::new(colours, height, width)?)?;
    options.shuffle.inspect(|&seed| fastrand::Rng::with_seed(seed).shuffle(&mut list.entries));
    let mut uses = FileUses::default();
    uses.read([list_path]);
    uses.read_lazily(|| list.entries.iter().map(|entry| entry.file.clone()).collect());
    check_new(database, &mut uses)?;
    uses.write(&options.mean)?;

    let (count, mut index, mut sums) = (list.count(), 0, Sums::default());
    let mut convert = |index: u64| {
        let file = list.file(index)?;
        let image = list.decoding.decode(&file)?;
        let datum = datum_of(&image, list.entries[index as usize].label);
        if options.check_size || options.mean.is_some() {
            sums.add(&datum)?;
        }
        progress(index + 1, count);
        if !options.encoded {
            return Ok(datum);
        }
        Ok(Datum {
            data: Some(list.decoding.encode(&image, file)?),
            encoded: Some(true),
            label: datum.label,
            ..Datum::default()
        })
    };
    let next = || {
        index += 1;
        convert(index - 1).map_err(|error: vaddr::Error| error.context(list.name(index - 1)))
    };
    let mut outputs = Outputs::default();
    create(database, count as u32, next, &mut outputs)?;
    if let Some(path) = &options.mean {
        outputs.write(path, &encode(&sums.mean(count))?)?;
    }
    outputs.commit().map(|()| count)
}

#[derive(Default)]
struct Sums {
    shape: Option<[i32; 3]>,
    pixels: Vec<u64>,
}

impl Sums {
    fn add(&mut self, datum: &Datum) -> Result<()> {
        let shape = [datum.channels(), datum.height(), datum.width()];
        let first = *self.shape.get_or_insert(shape);
        require!(
            shape == first,
            "its shape {shape:?} differs from that of the first image, {first:?}; resize them all"
        );
        self.pixels.resize(datum.data().len(), 0);
        self.pixels.iter_mut().zip(datum.data()).for_each(|(sum, &byte)| *sum += u64::from(byte));
        Ok(())
    }

    /// In the old form of a shape, which scripts for Caffe's mean files expect.
    fn mean(&self, count: u64) -> BlobProto {
        let [channels, height, width] = self.shape.unwrap_or_default().map(Some);
        let data = self.pixels.iter().map(|&sum| (sum as f64 / count as f64) as f32).collect();
        BlobProto { num: Some(1), channels, height, width, data, ..BlobProto::default() }
    }
}
