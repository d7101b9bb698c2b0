//! How much of the exchange of gradients is hidden behind the passes.

use std::time::{Duration, Instant};

use vaddr::Result;

use super::team::{Team, buckets_of};
use crate::net::Net;
use crate::require;

/// The mean times of a step on several devices.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ExchangeTime {
    /// A forward and a backward pass on all of them at once, with no exchange.
    pub computing: Duration,
    /// The exchange of the gradients, with no passes.
    pub exchanging: Duration,
    /// The time that the exchange adds to the passes when the two overlap, as they do in training.
    pub not_hidden: Duration,
}

/// Times `steps` steps on copies of one net, after one that compiles the kernels. No parameter is updated.
///
/// # Errors
///
/// `InvalidInput` for no steps, no nets, or nets with different parameters. The first failure of any device.
pub fn time_exchange(nets: &mut [Net], steps: u32) -> Result<ExchangeTime> {
    require!(steps > 0 && !nets.is_empty(), "timing needs at least one step and one net");
    require!(
        nets.iter().all(|net| buckets_of(net) == buckets_of(&nets[0])),
        "the nets must be copies of one"
    );
    let mut team = Team::new(nets, true, None)?;
    let mut time = |computes: bool, exchanges: bool| {
        let start = Instant::now();
        if computes {
            team.queue_passes(1, exchanges).map(drop)?;
        } else {
            team.buckets.iter().try_for_each(|bucket| team.sum(&bucket.elements))?;
        }
        if exchanges && let Some(gradients) = team.gradients() {
            team.buckets.iter().try_for_each(|bucket| team.spread(&gradients, &bucket.elements))?;
        }
        team.sync().map(|()| start.elapsed())
    };
    time(true, true)?;
    let [mut computing, mut exchanging, mut together] = [Duration::ZERO; 3];
    for _ in 0..steps {
        computing += time(true, false)?;
        exchanging += time(false, true)?;
        together += time(true, true)?;
    }
    Ok(ExchangeTime {
        computing: computing / steps,
        exchanging: exchanging / steps,
        not_hidden: together.saturating_sub(computing) / steps,
    })
}
