//! The settings that Convolution and Pooling share.

use vaddr::Result;

use crate::kernels::Slide;
use crate::shape::MAX_LEN;
use crate::{invalid, require};

/// A setting for height and width: `name` once or twice, or else `stem_h` and `stem_w`.
pub fn pair(
    [name, stem]: [&str; 2],
    common: &[u32],
    each: [Option<u32>; 2],
    default: Option<u32>,
) -> Result<[u32; 2]> {
    let pair = match (common, each, default) {
        ([], [None, None], Some(default)) => [default; 2],
        ([], [None, None], None) => return Err(invalid(format_args!("it needs a {name}"))),
        (&[both], [None, None], _) => [both; 2],
        (&[height, width], [None, None], _) | ([], [Some(height), Some(width)], _) => {
            [height, width]
        }
        ([], [height, width], Some(0)) => [height.unwrap_or(0), width.unwrap_or(0)],
        _ => {
            return Err(invalid(format_args!(
                "give one {name}, or one for each axis, or else both {stem}_h and {stem}_w"
            )));
        }
    };
    require!(default == Some(0) || !pair.contains(&0), "{name} must be at least 1");
    Ok(pair)
}

/// `outputs` gets how far the window can move, which is negative if it does not fit.
pub fn slide(
    input: usize,
    [size, pad, stride, dilation]: [u32; 4],
    outputs: impl FnOnce(i64) -> i64,
) -> Result<Slide> {
    let padded = input as i128 + 2 * i128::from(pad);
    let span = i128::from(dilation) * (i128::from(size) - 1) + 1;
    require!(
        padded + span + i128::from(stride) + i128::from(dilation) <= MAX_LEN as i128,
        "its window of {span}, pad of {pad} and stride of {stride} are too large"
    );
    let output = outputs((padded - span) as i64);
    require!(
        output > 0,
        "its window of {span} does not fit an input of {input} with a pad of {pad}"
    );
    Ok(Slide { input: input as u32, output: output as u32, size, pad, stride, dilation })
}
