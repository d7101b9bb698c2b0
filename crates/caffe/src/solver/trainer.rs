//! The steps of training. Each device updates its own share of the weights, keeps the history of only that, and passes the
//! new weights on. So all copies agree to the bit.

use std::ops::Range;

use vaddr::{Allocation, Result, VPtr};
use vaddr_tensor::Vector;

use super::job::Job;
use super::settings::{Settings, is_due};
use super::team::Team;
use crate::kernels::Rates;
use crate::net::{Net, Parameter, reserve_flat};
use crate::pass::Pass;
use crate::report::Output;
use crate::{host_vec, require};

pub struct Trainer<'a> {
    pub settings: &'a Settings,
    pub job: Job<'a>,
    pub team: Team<'a>,
    pub iteration: u64,
    /// Each of the method's histories, on each device. They are laid out as the parameters are.
    histories: Vec<Vec<Allocation<f32>>>,
    /// Each device's share of each bucket.
    shares: Vec<(usize, Range<usize>)>,
    /// On the root, each history of each parameter from a snapshot, until the processes join.
    pub restored: Vec<Vec<f32>>,
}

/// The loss and the outputs of a step, averaged over all devices.
pub struct Found {
    pub loss: f32,
    /// Only in an iteration that is displayed.
    pub outputs: Vec<Output>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}

fn zeros(len: usize) -> Result<Vec<f32>> {
    let mut values = host_vec(len)?;
    values.resize(len, 0.0);
    Ok(values)
}

impl<'a> Trainer<'a> {
    pub fn new(settings: &'a Settings, job: Job<'a>, nets: &'a mut [Net]) -> Result<Self> {
        let team = Team::new(nets, job.devices > 1, job.join)?;
        let (members, len) = (0..team.nets.len(), team.buckets[0].elements.end);
        let shares_of = |bucket: Range<usize>| {
            Vec::from_iter(members.clone().map(|member| (member, team.share(member, &bucket))))
        };
        let shares: Vec<_> = team
            .buckets
            .iter()
            .rev()
            .flat_map(|bucket| shares_of(bucket.elements.clone()))
            .collect();
        let history_on = |member: usize| {
            let stream = team.aside[member].stream();
            let history = reserve_flat(stream, team.nets[member].layout(), len, "history")?;
            // A net that does not fit is refused now, and not after its first pass.
            let mut own = shares.iter().filter(|(owner, _)| *owner == member);
            own.try_for_each(|(_, share)| stream.fill(&history + share.start, 0.0, share.len()))
                .map(|()| history)
        };
        let history = |_| {
            members.clone().map(|member| history_on(member).map_err(team.blame(member))).collect()
        };
        let histories = (0..settings.method.histories).map(history).collect::<Result<_>>()?;
        Ok(Self { settings, job, team, iteration: 0, histories, shares, restored: Vec::new() })
    }

    /// The first device's, which is the one that is tested and saved.
    pub fn net(&self) -> &Net {
        &self.team.nets[0]
    }

    /// Each history of each parameter, in the order of a snapshot.
    fn history_parts(&self) -> impl Iterator<Item = (Vec<VPtr<f32>>, &Parameter)> {
        self.histories.iter().flat_map(|history| {
            let all = Vec::from_iter(history.iter().map(Allocation::ptr));
            self.net().layout().iter().map(move |parameter| (all.clone(), parameter))
        })
    }

    /// Every process must call this, and the root gets the history.
    pub fn gather_history(&self) -> Result<Vec<Vec<f32>>> {
        let mut history = Vec::new();
        for (all, parameter) in self.history_parts() {
            let mut values = self.gather(&all, &parameter.range())?;
            // All but one process have zeros there, so adding the bits keeps them.
            self.job.sum::<u32>(bytemuck::cast_slice_mut(&mut values))?;
            history.extend(self.job.is_root().then_some(values));
        }
        Ok(history)
    }

    /// Gives every device the root's parameters, history, iteration and seed.
    pub fn join(&mut self) -> Result<()> {
        let (job, flat) = (&self.job, self.team.nets[0].flat());
        let (here, roots) = (flat.len as u64, job.share_number(flat.len as u64)?);
        require!(here == roots, "the net has {here} parameters here, and {roots} on rank 0");
        self.iteration = job.share_number(self.iteration)?;
        let first =
            (self.iteration * self.settings.given.iter_size() as u64).wrapping_mul(job.devices);
        let seed = job.share_number(self.net().pass.seed)?;
        for (net, rank) in self.team.nets.iter_mut().zip(job.devices_before..) {
            net.pass = Pass { seed, batch: first + rank, batch_step: job.devices };
        }
        let mut restored = std::mem::take(&mut self.restored).into_iter();
        let count = job.share_number(restored.len() as u64)?;
        for (all, parameter) in self.history_parts().take(count as usize) {
            let mut values = restored.next().map_or_else(|| zeros(parameter.range().len()), Ok)?;
            job.share(&mut values)
                .and_then(|()| self.scatter(&all, &parameter.range(), &values))?;
        }
        self.team.copy_first()
    }

    /// Whether any process has each wish.
    pub fn vote<const N: usize>(&self, wishes: [bool; N]) -> Result<[bool; N]> {
        let mut votes = wishes.map(u32::from);
        self.job.sum(&mut votes).map(|()| votes.map(|count| count > 0))
    }

    /// Waits only for the forward pass, so the next step is queued while the devices finish this one.
    pub fn step(&mut self) -> Result<Found> {
        let (given, mut found) = (&self.settings.given, Found { loss: 0.0, outputs: Vec::new() });
        let _spans = Vec::from_iter(self.team.nets.iter().map(|net| net.on.stream().span("step")));
        let earlier_losses = self.team.queue_passes(given.iter_size() as u32, true)?;
        if let Some(gradients) = self.team.gradients() {
            self.descend(&gradients)?;
        }
        let is_displayed = is_due(self.iteration, given.display());
        for (member, earlier) in earlier_losses.into_iter().enumerate() {
            let (blame, net) = (self.team.blame(member), &mut self.team.nets[member]);
            found.loss += earlier + net.loss().map_err(&blame)? / given.iter_size() as f32;
            let outputs = if is_displayed { net.outputs().map_err(blame)? } else { Vec::new() };
            found
                .outputs
                .iter_mut()
                .zip(&outputs)
                .for_each(|(sum, output)| sum.value += output.value);
            if member == 0 {
                found.outputs = outputs;
            }
        }
        // Where records differ in size, so may the number of outputs.
        let count = if is_displayed {
            self.job.share_number(found.outputs.len() as u64)? as usize
        } else {
            0
        };
        let mut sums: Vec<f32> = [found.loss]
            .into_iter()
            .chain(found.outputs.iter().map(|output| output.value))
            .collect();
        sums.resize(1 + count, 0.0);
        self.job.sum(&mut sums)?;
        let means = [&mut found.loss]
            .into_iter()
            .chain(found.outputs.iter_mut().map(|output| &mut output.value));
        means.zip(sums).for_each(|(mean, sum)| *mean = sum / self.job.devices as f32);
        self.iteration += 1;
        Ok(found)
    }

    /// Leaves every net with the sum of the last step's gradients, and waits for all devices.
    pub fn finish(&self) -> Result<()> {
        if let Some(gradients) = self.team.gradients() {
            self.team
                .buckets
                .iter()
                .try_for_each(|bucket| self.team.spread(&gradients, &bucket.elements))?;
        }
        self.team.sync()
    }

    /// Reads some elements of `all` from the devices that they belong to. Statistics and the shares of other processes read as zero.
    fn gather(&self, all: &[VPtr<f32>], range: &Range<usize>) -> Result<Vec<f32>> {
        let mut values = zeros(range.len())?;
        self.on_shares(range, |member, part| {
            self.team.aside[member].stream().read(
                &mut values[part.start - range.start..][..part.len()],
                all[member] + part.start,
            )
        })?;
        Ok(values)
    }

    /// The reverse of [`Self::gather`].
    fn scatter(&self, all: &[VPtr<f32>], range: &Range<usize>, values: &[f32]) -> Result<()> {
        self.on_shares(range, |member, part| {
            self.team.aside[member]
                .stream()
                .write(all[member] + part.start, &values[part.start - range.start..][..part.len()])
        })
    }

    fn on_shares(
        &self,
        range: &Range<usize>,
        mut work: impl FnMut(usize, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let mut parts = self
            .shares
            .iter()
            .filter_map(|(member, share)| Some((*member, overlap(share, range)?)));
        parts.try_for_each(|(member, part)| work(member, part).map_err(self.team.blame(member)))
    }

    /// The whole backward pass has been queued, and goes on while the first buckets are dealt with.
    fn descend(&self, gradients: &[VPtr<f32>]) -> Result<()> {
        let (scale, limit) = (1.0 / self.job.devices as f32, self.settings.given.clip_gradients());
        let mut buckets = self.team.buckets.iter().map(|bucket| &bucket.elements);
        for bucket in buckets.clone() {
            if limit >= 0.0 {
                self.team.spread(gradients, bucket)
            } else {
                self.update(gradients, bucket, scale)
            }?;
        }
        if limit >= 0.0 {
            let norm = self.norm(gradients[0]).map_err(self.team.blame(0))? * scale;
            let scale = if norm > limit { scale * (limit / norm) } else { scale };
            // The next forward pass needs the last bucket first.
            buckets.try_rfold((), |(), bucket| self.update(gradients, bucket, scale))?;
        }
        Ok(())
    }

    /// Kinds of device round a long sum differently, so all take the root's.
    fn norm(&self, gradients: VPtr<f32>) -> Result<f32> {
        let mut squares = [0.0f32];
        if self.job.is_root() {
            let all = Vector::new(gradients, self.team.buckets[0].elements.end);
            squares[0] = self.net().on.blas.dot(all, all)?;
        }
        self.job.share(&mut squares).map(|()| squares[0].sqrt())
    }

    fn update(&self, gradients: &[VPtr<f32>], bucket: &Range<usize>, scale: f32) -> Result<()> {
        let (Settings { given, method, .. }, weights) = (self.settings, self.team.weights());
        let common = method.rates(
            given,
            self.iteration,
            self.settings.rate(self.iteration),
            scale / given.iter_size() as f32,
        );
        let rates_of = |parameter: &Parameter| {
            let [rate, decay] = [parameter.lr_mult, parameter.decay_mult]
                .map(|multiplier| multiplier.unwrap_or(1.0));
            Rates {
                rate: common.rate * rate,
                l1: common.l1 * decay,
                l2: common.l2 * decay,
                ..common
            }
        };
        self.on_shares(bucket, |member, share| {
            let on = &self.team.aside[member];
            let [first, second] =
                [0, method.histories - 1].map(|which| self.histories[which][member].ptr());
            for parameter in self.net().layout() {
                if let Some(part) = overlap(&parameter.range(), &share) {
                    let [gradient, first, second, weights] =
                        [gradients[member], first, second, weights[member]]
                            .map(|all| all + part.start);
                    (method.update)(
                        on,
                        part.len(),
                        rates_of(parameter),
                        gradient,
                        first,
                        second,
                        weights,
                    )?;
                }
            }
            Ok(())
        })?;
        self.team.spread(&weights, bucket)
    }
}
