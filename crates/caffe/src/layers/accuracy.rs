//! Accuracy: the share of samples whose label is among the `top_k` scores.

use vaddr::Result;

use super::interface::{Io, Layer, Pass, Setup};
use super::labels::Labelled;
use crate::kernels::Kernels;
use crate::shape::Shape;
use crate::{not_implemented, require};

struct Accuracy {
    labelled: Labelled,
    top_k: usize,
}

pub fn make(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    if setup.def.top.len() == 2 {
        return Err(not_implemented("a second top, for the accuracy of each class,"));
    }
    setup.expect(2..=2, 1..=1)?;
    let given = setup.def.accuracy_param.unwrap_or_default();
    let labelled = Labelled::new(setup, given.axis(), given.ignore_label)?;
    let (top_k, classes) = (given.top_k() as usize, labelled.classes);
    require!(
        (1..=classes).contains(&top_k),
        "top_k must be from 1 to the {classes} classes, and is {top_k}"
    );
    setup.tops.push(Shape::SCALAR);
    setup.differentiable = 0;
    Ok(Box::new(Accuracy { labelled, top_k }))
}

impl Layer for Accuracy {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        let Labelled { samples, classes, inner, ignored } = self.labelled;
        let (scores, labels) = (io.bottoms[0].data, io.bottoms[1].data);
        on.find_hits(samples, classes, inner, ignored, self.top_k, labels, scores, io.scratch)?;
        let valid = self.labelled.count_valid(on, labels)?;
        self.labelled.set_mean(on, io.scratch, valid.max(1) as f32, io.tops[0].data)
    }
}
