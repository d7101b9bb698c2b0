//! The mean of a measure of each item, which is the first top of every loss and of Accuracy.

use vaddr::{Result, VPtr};

use super::interface::{Io, Setup};
use crate::kernels::{Channels, Kernels};
use crate::shape::Shape;

/// Uses the scratch memory, and stores its divisor in the layer's first kept buffer.
#[derive(Clone, Copy)]
pub struct Mean {
    items: Channels,
    divisor: Option<usize>,
}

impl Mean {
    /// Without a `divisor`, the items that count are counted.
    pub fn new(setup: &mut Setup<'_>, items: usize, divisor: Option<usize>) -> Result<Self> {
        setup.tops.push(Shape::SCALAR);
        setup.kept.push(1);
        Ok(Self { items: setup.summed([1, 1, items], 2 * items)?, divisor })
    }

    /// `measure` gets the number of items, and fills in whether each counts, and its value.
    pub fn find(
        &self,
        on: &Kernels,
        io: &Io,
        measure: impl FnOnce(usize, VPtr<f32>, VPtr<f32>) -> Result<()>,
    ) -> Result<()> {
        let len = self.items.elements();
        let [counted, values, partials] = [0, 1, 2].map(|part| io.scratch + part * len);
        measure(len, counted, values)?;
        on.sum_channels(self.items, counted, values, partials)?;
        on.take_mean(
            1,
            self.items,
            self.divisor.unwrap_or(0) as f32,
            partials,
            io.kept[0],
            io.tops[0].data,
        )
    }
}
