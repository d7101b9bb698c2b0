//! `vaddr convert`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::bail;
use clap::Args;
use vaddr_caffe::{ConvertOptions, convert_idx, convert_images};

use crate::interrupt::clean_up_on_signals;
use crate::logging::Bar;
use crate::usage::WrongUsage;

#[derive(Args)]
pub struct ConvertArgs {
    /// A folder of images; or an IDX file of grey images, plain or gzipped
    images: PathBuf,
    /// A list with a file's name and its label on each line; or an IDX file of labels
    labels: PathBuf,
    /// The folder to create
    database: PathBuf,
    #[command(flatten)]
    options: ImageArgs,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "For a folder of images")]
struct ImageArgs {
    /// The height that every image is stretched to
    #[arg(long, alias = "resize_height", value_name = "PIXELS", requires = "resize_width")]
    resize_height: Option<u32>,
    /// The width that every image is stretched to
    #[arg(long, alias = "resize_width", value_name = "PIXELS", requires = "resize_height")]
    resize_width: Option<u32>,
    /// Store one channel, in place of blue, green and red
    #[arg(long)]
    gray: bool,
    /// Store the images in a random order
    #[arg(long)]
    shuffle: bool,
    /// The seed of that order [default: 0]
    #[arg(long, requires = "shuffle")]
    seed: Option<u64>,
    /// Store image files in place of pixels
    #[arg(long)]
    encoded: bool,
    /// Refuse images of different sizes
    #[arg(long, alias = "check_size")]
    check_size: bool,
    /// Also write the mean image, for mean_file
    #[arg(long, value_name = "FILE")]
    mean: Option<PathBuf>,
}

pub fn convert(out: &mut impl Write, args: ConvertArgs) -> anyhow::Result<()> {
    let ConvertArgs { images, labels, database, options: given } = args;
    clean_up_on_signals()?;
    let count = if images.is_dir() {
        let (mut options, bar) = (ConvertOptions::default(), Bar::new());
        options.size = given.resize_height.zip(given.resize_width).map(Into::into);
        options.shuffle = given.shuffle.then(|| given.seed.unwrap_or(0));
        (options.gray, options.encoded, options.check_size, options.mean) =
            (given.gray, given.encoded, given.check_size, given.mean);
        convert_images(images, labels, &database, &options, |done, count| {
            bar.show(done, count, None)
        })?
    } else if given == ImageArgs::default() || !images.exists() {
        convert_idx(images, labels, &database)?
    } else {
        bail!(WrongUsage(format!(
            "these options are for a folder of images, and {} is a file",
            images.display()
        )));
    };
    Ok(writeln!(out, "{}: {count} records", database.display())?)
}
