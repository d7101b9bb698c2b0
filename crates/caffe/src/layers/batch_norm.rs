//! BatchNorm. Its three parameters are running sums of the means and the variances, and of their weights.

use vaddr::Result;

use super::interface::{Io, Layer, Need, Pass, Reuse, Setup};
use crate::kernels::{Channels, Kernels};
use crate::require;

struct BatchNorm {
    channels: Channels,
    /// Whether it normalises by the running sums, and not by the batch.
    recalls: bool,
    memory: f32,
    eps: f32,
}

pub fn make(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    let (given, bottom) = (setup.def.batch_norm_param.unwrap_or_default(), setup.only_bottom()?);
    let (memory, eps) = (given.moving_average_fraction(), given.eps());
    require!(
        (0.0..=1.0).contains(&memory),
        "moving_average_fraction must be from 0 to 1, and is {memory}"
    );
    require!(eps >= 0.0, "eps must be at least 0, and is {eps}");
    let lens = if bottom.len() == 1 { [bottom[0], 1, 1] } else { bottom.around(bottom.axis(1)?) };
    [lens[1], lens[1], 1].into_iter().try_for_each(|len| setup.add_param(&[len], None))?;
    let recalls = given.use_global_stats.unwrap_or(!setup.is_training);
    (setup.reuse, setup.need) =
        (Reuse::InPlace, if recalls { Need::Nothing } else { Need::Values });
    (setup.keeps_statistics, setup.kept) = (true, vec![lens[1]; 3]);
    setup.tops.push(bottom);
    Ok(Box::new(BatchNorm { channels: setup.summed(lens, 0)?, recalls, memory, eps }))
}

impl BatchNorm {
    /// The elements of one channel.
    fn population(&self) -> f32 {
        (self.channels.elements() / self.channels.channels()) as f32
    }
}

impl Layer for BatchNorm {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        let (s, x, partials, factors, shifts) =
            (self.channels, io.bottoms[0].data, io.scratch, io.kept[0], io.kept[1]);
        let [means, variances, weight] = [0, 1, 2].map(|index| io.params[index].data);
        if self.recalls {
            on.recall_batches(s.channels(), self.eps, means, variances, weight, factors, shifts)?;
        } else {
            on.sum_channels(s, x, x, partials)?;
            on.take_totals(s.channels(), s, 0, self.population(), false, partials, shifts)?;
            on.sum_products(s, Some(shifts), f32::INFINITY, [x, x], partials)?;
            on.note_batch(
                s.channels(),
                s,
                self.eps,
                self.memory,
                partials,
                means,
                variances,
                weight,
                factors,
                shifts,
            )?;
        }
        on.scale(s, [Some(factors), Some(shifts)], x, io.tops[0].data)
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        let (s, top, dx) = (self.channels, io.tops[0], io.bottoms[0].diff);
        let [factors, drifts, spreads] = [0, 1, 2].map(|index| io.kept[index]);
        if self.recalls {
            return on.scale(s, [Some(factors), None], top.diff, dx);
        }
        on.sum_channels(s, top.diff, top.data, io.scratch)?;
        for (which, means) in [drifts, spreads].into_iter().enumerate() {
            on.take_totals(s.channels(), s, which, self.population(), false, io.scratch, means)?;
        }
        on.normalise_batch_back(s.rows(), s, drifts, spreads, factors, top.data, top.diff, dx)
    }
}
