//! `transform_param`: the mean, the scale, the crop and the mirror.

use std::path::Path;

use vaddr::Result;

use crate::files::proto::{BlobProto, Datum, TransformationParameter};
use crate::files::{in_file, read_binary, shape_of, values_of};
use crate::shape::Shape;
use crate::{not_implemented, require};

enum Mean {
    OfChannels(Vec<f32>),
    Image([usize; 3], Vec<f32>),
}

pub struct Transform {
    /// Channels, height and width, after the crop.
    pub shape: [usize; 3],
    mean: Mean,
    scale: f32,
    crops: bool,
    crops_at_random: bool,
    mirrors: bool,
}

/// Channels, height and width, which its values are checked against.
fn shape_of_datum(datum: &Datum) -> Result<[usize; 3]> {
    if datum.encoded() {
        return Err(not_implemented("decoding an encoded image, such as a JPEG,"));
    }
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
    /// `first` gives the shape.
    pub fn new(
        settings: &TransformationParameter,
        first: &Datum,
        is_training: bool,
    ) -> Result<Self> {
        if settings.force_color() || settings.force_gray() {
            return Err(not_implemented("force_color or force_gray, for encoded images,"));
        }
        let [channels, height, width] = shape_of_datum(first)?;
        let mean = match (&settings.mean_file, &settings.mean_value[..]) {
            (Some(path), []) => read_mean(Path::new(path))?,
            (None, []) => Mean::OfChannels(vec![0.0; channels]),
            (None, &[value]) => Mean::OfChannels(vec![value; channels]),
            (file, values) => {
                require!(file.is_none(), "give mean_file or mean_value, not both");
                let given = values.len();
                require!(given == channels, "there are {given} mean_value for {channels} channels");
                Mean::OfChannels(values.to_vec())
            }
        };
        let crop = settings.crop_size() as usize;
        let transform = Self {
            shape: if crop > 0 { [channels, crop, crop] } else { [channels, height, width] },
            mean,
            scale: settings.scale(),
            crops: crop > 0,
            crops_at_random: is_training,
            mirrors: settings.mirror(),
        };
        transform.check(first).map(|_| transform)
    }

    fn check(&self, datum: &Datum) -> Result<[usize; 3]> {
        let (found, wanted) = (shape_of_datum(datum)?, self.shape);
        if self.crops {
            let crop = wanted[1];
            require!(
                found[1].min(found[2]) >= crop,
                "its shape {found:?} is under crop_size {crop}"
            );
        }
        let compared = if self.crops { 1 } else { 3 };
        require!(
            found[..compared] == wanted[..compared],
            "its shape {found:?} differs from that of the first, {wanted:?}"
        );
        if let Mean::Image(shape, _) = self.mean {
            require!(found == shape, "its shape {found:?} differs from mean_file's, {shape:?}");
        }
        Ok(found)
    }

    /// Appends the image to `out`.
    pub fn apply(&self, datum: &Datum, seed: u64, out: &mut Vec<f32>) -> Result<()> {
        let ([channels, height, width], [_, rows, columns]) = (self.check(datum)?, self.shape);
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
                    line.iter_mut()
                        .for_each(|value| *value = (*value - means[channel]) * self.scale);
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
