//! Softmax, alone and with its loss.

use vaddr::Result;

use super::interface::{Io, Layer, Pass, Setup};
use super::labels::Labelled;
use crate::files::proto::loss_parameter::NormalizationMode;
use crate::kernels::Kernels;
use crate::shape::Shape;

struct Softmax {
    classes: usize,
    inner: usize,
}

pub fn make(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    let bottom = setup.only_bottom()?;
    let [_, classes, inner] =
        bottom.around(bottom.axis(setup.def.softmax_param.unwrap_or_default().axis())?);
    setup.tops.push(bottom);
    setup.needs_its_tops = true;
    Ok(Box::new(Softmax { classes, inner }))
}

impl Layer for Softmax {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        let top = io.tops[0];
        on.softmax(top.len / self.classes, self.classes, self.inner, io.bottoms[0].data, top.data)
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        let top = io.tops[0];
        on.softmax_back(
            top.len / self.classes,
            self.classes,
            self.inner,
            top.data,
            top.diff,
            io.bottoms[0].diff,
        )
    }
}

struct SoftmaxWithLoss {
    labelled: Labelled,
    normalization: NormalizationMode,
    divisor: f32,
}

pub fn with_loss(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    setup.expect(2..=2, 0..=2)?;
    let given = setup.def.loss_param.unwrap_or_default();
    let labelled = Labelled::new(
        setup,
        setup.def.softmax_param.unwrap_or_default().axis(),
        given.ignore_label,
    )?;
    let normalization = match (given.normalization, given.normalize) {
        (None, Some(false)) => NormalizationMode::BatchSize,
        _ => given.normalization(),
    };
    setup.tops.push(Shape::SCALAR);
    setup.tops.extend((setup.def.top.len() == 2).then(|| setup.bottoms[0].clone()));
    setup.kept.push(setup.bottoms[0].count(..));
    (setup.differentiable, setup.loss_weight) = (1, 1.0);
    Ok(Box::new(SoftmaxWithLoss { labelled, normalization, divisor: 1.0 }))
}

impl Layer for SoftmaxWithLoss {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        let Labelled { samples, classes, inner, ignored } = self.labelled;
        let (labels, chances) = (io.bottoms[1].data, io.kept[0]);
        on.softmax(samples, classes, inner, io.bottoms[0].data, chances)?;
        on.log_loss(samples, classes, inner, ignored, labels, chances, io.scratch)?;
        if let Some(top) = io.tops.get(1) {
            on.copy(top.len, chances, top.data)?;
        }
        let valid = self.labelled.count_valid(on, labels)?;
        self.divisor = match self.normalization {
            NormalizationMode::Full => samples,
            NormalizationMode::Valid => valid.max(1),
            NormalizationMode::BatchSize => samples / inner,
            NormalizationMode::None => 1,
        } as f32;
        self.labelled.set_mean(on, io.scratch, self.divisor, io.tops[0].data)
    }

    /// As in Caffe, nothing flows back from a second top.
    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        let Labelled { samples, classes, inner, ignored } = self.labelled;
        let (labels, dy, dx) = (io.bottoms[1].data, io.tops[0].diff, io.bottoms[0].diff);
        on.log_loss_back(samples, classes, inner, ignored, self.divisor, labels, io.kept[0], dy, dx)
    }
}
