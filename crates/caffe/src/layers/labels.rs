//! Scores with their labels, as SoftmaxWithLoss and Accuracy take them.

use vaddr::{Result, VPtr};
use vaddr_tensor::Vector;

use super::interface::Setup;
use crate::kernels::Kernels;
use crate::require;

#[derive(Clone, Copy)]
pub struct Labelled {
    pub samples: usize,
    pub classes: usize,
    /// From one of a sample's scores to the next.
    pub inner: usize,
    /// NaN, which equals no label, if none is ignored.
    pub ignored: f32,
}

impl Labelled {
    pub fn new(setup: &mut Setup<'_>, axis: i32, ignored: Option<i32>) -> Result<Self> {
        let (scores, labels) = (&setup.bottoms[0], &setup.bottoms[1]);
        let [outer, classes, inner] = scores.around(scores.axis(axis)?);
        let samples = outer * inner;
        require!(
            labels.count(..) == samples,
            "scores of the shape {scores} need {samples} labels, and the labels have the shape {labels}"
        );
        setup.scratch_len = samples;
        Ok(Self {
            samples,
            classes,
            inner,
            ignored: ignored.map_or(f32::NAN, |label| label as f32),
        })
    }

    /// Checks every label, and counts those that are not ignored.
    pub fn count_valid(&self, on: &Kernels, labels: VPtr<f32>) -> Result<usize> {
        let (labels, last) = (on.stream().read_vec(labels, self.samples)?, self.classes - 1);
        let valid = labels.iter().enumerate().filter(|&(_, &label)| label != self.ignored);
        for (sample, &label) in valid.clone() {
            require!(
                label.fract() == 0.0 && (0.0..=last as f64).contains(&label.into()),
                "the label {label} of sample {sample} is out of range: the classes are 0 to {last}"
            );
        }
        Ok(valid.count())
    }

    /// `values` has one for each sample, and none is negative.
    pub fn set_mean(
        &self,
        on: &Kernels,
        values: VPtr<f32>,
        divisor: f32,
        mean: VPtr<f32>,
    ) -> Result<()> {
        let sum = on.blas.asum(Vector::new(values, self.samples))?;
        on.stream().fill(mean, sum / divisor, 1)
    }
}
