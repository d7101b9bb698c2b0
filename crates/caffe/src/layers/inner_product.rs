//! InnerProduct: one matrix product for the whole batch.

use vaddr::{Result, VPtr};
use vaddr_tensor::Matrix;

use super::interface::{Blob, Io, Layer, Pass, Setup};
use crate::kernels::Kernels;
use crate::require;
use crate::shape::Shape;

struct InnerProduct {
    samples: usize,
    inputs: usize,
    outputs: usize,
    is_transposed: bool,
}

pub fn make(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    let (given, bottom) =
        (setup.def.inner_product_param.clone().unwrap_or_default(), setup.only_bottom()?);
    let (axis, outputs, is_transposed) =
        (bottom.axis(given.axis())?, given.num_output() as usize, given.transpose());
    require!(outputs > 0, "it needs a num_output of at least 1");
    let (samples, inputs) = (bottom.count(..axis), bottom.count(axis..));
    setup.tops.push(Shape::new(&[&bottom[..axis], &[outputs]].concat())?);
    let weights = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
    setup.add_param(&weights, given.weight_filler.clone())?;
    if given.bias_term() {
        setup.add_param(&[outputs], given.bias_filler)?;
    }
    Ok(Box::new(InnerProduct { samples, inputs, outputs, is_transposed }))
}

impl InnerProduct {
    /// A row for each input, however they are stored.
    fn weights(&self, weights: VPtr<f32>) -> Matrix<f32> {
        if self.is_transposed {
            Matrix::new(weights, self.inputs, self.outputs)
        } else {
            Matrix::new(weights, self.outputs, self.inputs).transposed()
        }
    }

    fn bottom(&self, bottom: VPtr<f32>) -> Matrix<f32> {
        Matrix::new(bottom, self.samples, self.inputs)
    }

    fn top(&self, top: VPtr<f32>) -> Matrix<f32> {
        Matrix::new(top, self.samples, self.outputs)
    }
}

impl Layer for InnerProduct {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        let (x, y, bias) = (io.bottoms[0].data, io.tops[0].data, io.params.get(1));
        if let Some(bias) = bias {
            on.copy_rows(self.samples, self.outputs, bias.data, 0, y, self.outputs)?;
        }
        on.blas.gemm(
            1.0,
            self.bottom(x),
            self.weights(io.params[0].data),
            bias.is_some().into(),
            self.top(y),
        )
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        let (bottom, weights, dy) = (io.bottoms[0], io.params[0], io.tops[0].diff);
        if let Some(diff) = weights.wanted_diff() {
            on.blas.gemm(
                1.0,
                self.bottom(bottom.data).transposed(),
                self.top(dy),
                1.0,
                self.weights(diff),
            )?;
        }
        if let Some(diff) = io.params.get(1).and_then(Blob::wanted_diff) {
            on.add_to_row(self.samples, self.outputs, dy, diff)?;
        }
        if let Some(diff) = bottom.wanted_diff() {
            on.blas.gemm(
                1.0,
                self.top(dy),
                self.weights(weights.data).transposed(),
                0.0,
                self.bottom(diff),
            )?;
        }
        Ok(())
    }
}
