//! Scale, Bias and PReLU, which apply a smaller blob along some axes of their bottom.

use vaddr::Result;

use super::interface::{Blob, Io, Layer, Pass, Reuse, Setup};
use crate::files::proto::FillerParameter;
use crate::kernels::{Channels, Kernels};
use crate::require;

#[derive(Clone, Copy, PartialEq)]
enum Operand {
    SecondBottom,
    Param(usize),
}

struct Affine {
    channels: Channels,
    /// The factors, and the shifts.
    operands: [Option<Operand>; 2],
}

fn constant(value: f32) -> FillerParameter {
    FillerParameter { value: Some(value), ..FillerParameter::default() }
}

/// The second bottom, or else a new parameter that spans `axes` axes. Also returns the operand's shape.
fn first_operand(
    setup: &mut Setup<'_>,
    axis: i32,
    axes: i32,
    filler: FillerParameter,
) -> Result<(Operand, Channels, Vec<usize>)> {
    setup.expect(1..=2, 1..=1)?;
    let (bottom, second) = (setup.bottoms[0].clone(), setup.bottoms.get(1).cloned());
    let is_scalar = second.as_ref().map_or(axes == 0, |second| second.is_empty());
    let start = if is_scalar { 0 } else { bottom.axis(axis)? };
    let end = match (&second, axes) {
        (Some(second), _) => {
            require!(
                bottom[start..].starts_with(second),
                "the shape {second} is not that of {bottom} from axis {start} on"
            );
            start + second.len()
        }
        (None, -1) => bottom.len(),
        (None, _) => {
            let is_there = usize::try_from(axes).is_ok_and(|axes| axes <= bottom.len() - start);
            require!(
                is_there,
                "{bottom} has no {axes} axes from axis {start} on; num_axes is -1 for all of them"
            );
            start + axes as usize
        }
    };
    let channels =
        setup.summed([bottom.count(..start), bottom.count(start..end), bottom.count(end..)], 0)?;
    let shape = bottom[start..end].to_vec();
    setup.tops.push(bottom);
    match second {
        Some(_) => Ok((Operand::SecondBottom, channels, shape)),
        None => {
            setup.add_param(&shape, Some(filler)).map(|()| (Operand::Param(0), channels, shape))
        }
    }
}

pub fn scale(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    let given = setup.def.scale_param.clone().unwrap_or_default();
    let filler = given.filler.clone().unwrap_or_else(|| constant(1.0));
    let (factors, channels, shape) = first_operand(setup, given.axis(), given.num_axes(), filler)?;
    let shifts = given.bias_term().then_some(Operand::Param(setup.params.len()));
    if shifts.is_some() {
        setup.add_param(&shape, given.bias_filler)?;
    }
    setup.reuse = Reuse::WithoutBackward;
    Ok(Box::new(Affine { channels, operands: [Some(factors), shifts] }))
}

pub fn bias(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    let given = setup.def.bias_param.clone().unwrap_or_default();
    let (axis, axes) = (given.axis(), given.num_axes());
    let (shifts, channels, _) = first_operand(setup, axis, axes, given.filler.unwrap_or_default())?;
    setup.reuse = Reuse::InPlace;
    Ok(Box::new(Affine { channels, operands: [None, Some(shifts)] }))
}

impl Affine {
    fn blobs(&self, io: &Io) -> [Option<Blob>; 2] {
        self.operands.map(|operand| match operand? {
            Operand::SecondBottom => Some(io.bottoms[1]),
            Operand::Param(index) => Some(io.params[index]),
        })
    }
}

impl Layer for Affine {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        on.scale(
            self.channels,
            self.blobs(io).map(|blob| Some(blob?.data)),
            io.bottoms[0].data,
            io.tops[0].data,
        )
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        let (s, x, dy, blobs) = (self.channels, io.bottoms[0], io.tops[0].diff, self.blobs(io));
        let diffs = blobs.map(|blob| blob?.wanted_diff());
        if diffs != [None; 2] {
            on.sum_channels(s, dy, x.data, io.scratch)?;
        }
        for ((which, diff), operand) in [1, 0].into_iter().zip(diffs).zip(self.operands) {
            let adds = operand != Some(Operand::SecondBottom);
            diff.map_or(Ok(()), |diff| {
                on.take_totals(s.channels(), s, which, 1.0, adds, io.scratch, diff)
            })?;
        }
        x.wanted_diff()
            .map_or(Ok(()), |dx| on.scale(s, [blobs[0].map(|blob| blob.data), None], dy, dx))
    }
}

struct Prelu(Channels);

pub fn prelu(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    let (given, bottom) = (setup.def.prelu_param.clone().unwrap_or_default(), setup.only_bottom()?);
    let axes = bottom.axis(1).map(|_| i32::from(!given.channel_shared()))?;
    let (_, channels, _) =
        first_operand(setup, 1, axes, given.filler.unwrap_or_else(|| constant(0.25)))?;
    setup.reuse = Reuse::WithoutBackward;
    Ok(Box::new(Prelu(channels)))
}

impl Layer for Prelu {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        let x = io.bottoms[0].data;
        on.leak_rows(self.0.rows(), self.0, io.params[0].data, x, x, io.tops[0].data)
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        let (s, x, slopes, dy) = (self.0, io.bottoms[0], io.params[0], io.tops[0].diff);
        if let Some(diff) = slopes.wanted_diff() {
            on.sum_products(s, None, 0.0, [dy, x.data], io.scratch)?;
            on.take_totals(s.channels(), s, 1, 1.0, true, io.scratch, diff)?;
        }
        x.wanted_diff().map_or(Ok(()), |dx| on.leak_rows(s.rows(), s, slopes.data, x.data, dy, dx))
    }
}
