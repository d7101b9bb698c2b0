//! ReLU, Sigmoid, TanH and Dropout, which can work in place.

use vaddr::{Result, VPtr};

use super::interface::{Io, Layer, Need, Pass, Reuse, Setup};
use crate::kernels::Kernels;
use crate::{require, seed_from};

type Forward = fn(&Kernels, usize, f32, VPtr<f32>, VPtr<f32>) -> Result<()>;
type Backward = fn(&Kernels, usize, f32, VPtr<f32>, VPtr<f32>, VPtr<f32>) -> Result<()>;

/// A function of each element, as a `POINTWISE` pair of kernels.
struct Pointwise {
    forward: Forward,
    backward: Backward,
    setting: f32,
    /// Whether the slope follows from the top, and not from the bottom.
    sees_top: bool,
}

pub fn relu(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    setup.tops.push(setup.only_bottom()?);
    let setting = setup.def.relu_param.unwrap_or_default().negative_slope();
    // Backward needs the bottom's signs, which a negative slope would write over.
    (setup.reuse, setup.need) = if setting >= 0.0 {
        (Reuse::KeepingSigns, Need::Signs)
    } else {
        (Reuse::WithoutBackward, Need::Nothing)
    };
    Ok(Box::new(Pointwise {
        forward: Kernels::rectify,
        backward: Kernels::rectify_back,
        setting,
        sees_top: false,
    }))
}

pub fn sigmoid(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    seeing_top(setup, Kernels::logistic, Kernels::logistic_back)
}

pub fn tanh(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    seeing_top(setup, Kernels::squash, Kernels::squash_back)
}

fn seeing_top(
    setup: &mut Setup<'_>,
    forward: Forward,
    backward: Backward,
) -> Result<Box<dyn Layer>> {
    setup.tops.push(setup.only_bottom()?);
    (setup.reuse, setup.need) = (Reuse::InPlace, Need::Values);
    Ok(Box::new(Pointwise { forward, backward, setting: 0.0, sees_top: true }))
}

impl Layer for Pointwise {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        (self.forward)(on, io.tops[0].len, self.setting, io.bottoms[0].data, io.tops[0].data)
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        let (bottom, top) = (io.bottoms[0], io.tops[0]);
        let seen = if self.sees_top { top.data } else { bottom.data };
        (self.backward)(on, top.len, self.setting, seen, top.diff, bottom.diff)
    }
}

/// Dropout stores no mask, since the elements' indices generate the same mask again.
struct Dropout {
    ratio: f32,
    index: u64,
    first_element: u64,
}

pub fn dropout(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    setup.tops.push(setup.only_bottom()?);
    let ratio = setup.def.dropout_param.unwrap_or_default().dropout_ratio();
    require!(
        (0.0..1.0).contains(&ratio),
        "dropout_ratio must be from 0 to under 1, and is {ratio}"
    );
    let ratio = if setup.is_training { ratio } else { 0.0 };
    setup.reuse = if ratio == 0.0 { Reuse::Unchanged } else { Reuse::KeepingSigns };
    Ok(Box::new(Dropout { ratio, index: setup.index, first_element: 0 }))
}

impl Dropout {
    fn mask(&self, on: &Kernels, len: usize, from: VPtr<f32>, to: VPtr<f32>) -> Result<()> {
        if self.ratio == 0.0 {
            return on.copy(len, from, to);
        }
        let threshold = (f64::from(self.ratio) * f64::from(u32::MAX)) as u32;
        on.drop_out(len, self.first_element, threshold, 1.0 / (1.0 - self.ratio), from, to)
    }
}

impl Layer for Dropout {
    fn forward(&mut self, on: &Kernels, io: &Io, pass: Pass) -> Result<()> {
        let bottom = io.bottoms[0];
        let earlier = pass.batch.wrapping_mul(bottom.len as u64);
        self.first_element = seed_from(pass.seed, self.index).wrapping_add(earlier);
        self.mask(on, bottom.len, bottom.data, io.tops[0].data)
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        self.mask(on, io.tops[0].len, io.tops[0].diff, io.bottoms[0].diff)
    }
}
