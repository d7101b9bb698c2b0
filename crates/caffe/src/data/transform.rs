//! `transform_param`: the mean, the scale, the crop and the mirror.

use std::path::Path;

use vaddr::Result;

use crate::files::proto::{BlobProto, Datum, TransformationParameter};
use crate::files::{in_file, path_of, read_binary, shape_of, values_of};
use crate::require;
use crate::shape::Shape;

enum Mean {
    /// One for each, or one for all.
    OfChannels(Vec<f32>),
    Image([usize; 3], Vec<f32>),
}

pub struct Transform {
    mean: Mean,
    scale: f32,
    /// 0 for none.
    crop: usize,
    crops_at_random: bool,
    mirrors: bool,
}

/// Channels, height and width, which its values are checked against.
fn shape_of_datum(datum: &Datum) -> Result<[usize; 3]> {
    let shape = Shape::new(&[datum.channels(), datum.height(), datum.width()])?;
    let len = if datum.data().is_empty() { datum.float_data.len() } else { datum.data().len() };
    require!(len == shape.count(..), "it has the shape {shape}, and {len} values");
    Ok([shape[0], shape[1], shape[2]])
}

fn read_mean(path: &Path) -> Result<Mean> {
    let blob: BlobProto = read_binary(path, ".binaryproto")?;
    let image = || {
        let shape = shape_of(&blob)?;
        let ([1, channels, height, width] | [channels, height, width]) = &shape[..] else {
            return Err(crate::invalid(format_args!("its shape {shape} is not that of one image")));
        };
        Ok(Mean::Image([*channels, *height, *width], values_of(&blob, &shape)?.into_owned()))
    };
    image().map_err(in_file(path))
}

impl Transform {
    pub fn new(settings: &TransformationParameter, is_training: bool) -> Result<Self> {
        let mean = match (&settings.mean_file, &settings.mean_value[..]) {
            (Some(path), []) => read_mean(&path_of(path))?,
            (None, []) => Mean::OfChannels(vec![0.0]),
            (file, values) => {
                require!(file.is_none(), "give mean_file or mean_value, not both");
                Mean::OfChannels(values.to_vec())
            }
        };
        let (scale, crop, mirrors) =
            (settings.scale(), settings.crop_size() as usize, settings.mirror());
        Ok(Self { mean, scale, crop, crops_at_random: is_training, mirrors })
    }

    /// Checks a record, and returns its channels, height and width after the crop.
    pub fn shape_after(&self, datum: &Datum) -> Result<[usize; 3]> {
        let (found @ [channels, height, width], crop) = (shape_of_datum(datum)?, self.crop);
        require!(height.min(width) >= crop, "its shape {found:?} is under crop_size {crop}");
        match &self.mean {
            Mean::Image(shape, _) => {
                require!(
                    found == *shape,
                    "its shape {found:?} differs from mean_file's, {shape:?}"
                );
            }
            Mean::OfChannels(means) => {
                require!(
                    [1, channels].contains(&means.len()),
                    "there are {} mean_value for {channels} channels",
                    means.len()
                );
            }
        }
        Ok(if crop > 0 { [channels, crop, crop] } else { found })
    }

    /// Appends the image to `out`.
    pub fn apply(&self, datum: &Datum, seed: u64, out: &mut Vec<f32>) -> Result<()> {
        let ([channels, height, width], [_, rows, columns]) =
            (shape_of_datum(datum)?, self.shape_after(datum)?);
        let mut random = fastrand::Rng::with_seed(seed);
        let [top, left] = [height - rows, width - columns].map(|spare| {
            if self.crops_at_random { random.u32(..=spare as u32) as usize } else { spare / 2 }
        });
        let is_mirrored = self.mirrors && random.bool();
        for (channel, row) in
            (0..channels).flat_map(|channel| (0..rows).map(move |row| (channel, row)))
        {
            let (start, written) = ((channel * height + top + row) * width + left, out.len());
            match datum.data() {
                [] => out.extend_from_slice(&datum.float_data[start..][..columns]),
                bytes => out.extend(bytes[start..][..columns].iter().map(|&byte| f32::from(byte))),
            }
            let line = &mut out[written..];
            match &self.mean {
                Mean::OfChannels(means) => {
                    let mean = means[channel % means.len()];
                    line.iter_mut().for_each(|value| *value = (*value - mean) * self.scale);
                }
                Mean::Image(_, means) => {
                    for (value, mean) in line.iter_mut().zip(&means[start..]) {
                        *value = (*value - mean) * self.scale;
                    }
                }
            }
            if is_mirrored {
                line.reverse();
            }
        }
        Ok(())
    }
}
