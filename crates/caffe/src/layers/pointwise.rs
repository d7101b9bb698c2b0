//! ReLU and Dropout, which can work in place.

use vaddr::{Result, VPtr};

use super::interface::{Io, Layer, Pass, Reuse, Setup};
use crate::kernels::Kernels;
use crate::{require, seed_from};

struct Relu {
    slope: f32,
}

pub fn relu(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    setup.tops.push(setup.only_bottom()?);
    let slope = setup.def.relu_param.unwrap_or_default().negative_slope();
    // Backward needs the bottom's signs, which a negative slope would write over.
    setup.reuse = if slope >= 0.0 { Reuse::InPlace } else { Reuse::Never };
    Ok(Box::new(Relu { slope }))
}

impl Layer for Relu {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        let bottom = io.bottoms[0];
        on.gate(bottom.len, self.slope, bottom.data, bottom.data, io.tops[0].data)
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        let bottom = io.bottoms[0];
        on.gate(bottom.len, self.slope, bottom.data, io.tops[0].diff, bottom.diff)
    }
}

/// It keeps no mask: the numbers of the elements give the same one again.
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
    setup.reuse = Reuse::InPlace;
    let ratio = if setup.is_training { ratio } else { 0.0 };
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
