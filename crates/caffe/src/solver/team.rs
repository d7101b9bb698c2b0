//! The copies of a net on this process's devices, which run their passes side by side.
//!
//! The gradients are cut into buckets. Each is summed as soon as the backward pass is past its layers, on other streams than
//! the net's, so that the pass goes on meanwhile. A device gets only its share of each sum.

use std::ops::Range;
use std::thread;

use vaddr::{Error, ErrorKind, Group, Reduce, Result, Stream, VPtr};
use vaddr_tensor::Context;

use super::job::Join;
use crate::kernels::Kernels;
use crate::net::Net;

/// The last bucket's exchange cannot be hidden, so there are many, unless they would be too small to keep a link busy.
const BUCKETS: usize = 32;
const LEAST_BUCKET_LEN: usize = 64 << 10;

/// The gradients that are complete once the backward pass has been through some more nodes.
#[derive(Clone, PartialEq)]
pub struct Bucket {
    nodes: Range<usize>,
    pub elements: Range<usize>,
}

pub struct Team<'a> {
    pub nets: &'a mut [Net],
    /// For each device, where its shares are worked on. With one device in all, that is the net's own stream.
    pub aside: Vec<Kernels>,
    /// In the order of the backward pass.
    pub buckets: Vec<Bucket>,
    /// With several devices here, or several processes.
    groups: Option<Groups>,
    names_devices: bool,
    spans_processes: bool,
}

/// A bucket can be spread while later ones wait to be summed.
struct Groups {
    summing: Group,
    summing_streams: Vec<Stream>,
    spreading: Group,
}

pub fn buckets_of(net: &Net) -> Vec<Bucket> {
    let learnt = || net.layout().iter().filter(|parameter| !parameter.is_statistic);
    let (mut last_node, mut end) =
        (net.layer_count(), learnt().next_back().map_or(0, |last| last.range().end));
    let (least_len, mut buckets) = ((end / BUCKETS).max(LEAST_BUCKET_LEN), Vec::new());
    for parameter in learnt().rev() {
        if parameter.offset > 0 && end - parameter.offset >= least_len {
            buckets
                .push(Bucket { nodes: parameter.node..last_node, elements: parameter.offset..end });
            (last_node, end) = (parameter.node, parameter.offset);
        }
    }
    buckets.push(Bucket { nodes: 0..last_node, elements: 0..end });
    buckets
}

impl<'a> Team<'a> {
    /// `has_company` says whether the job has more than one device, here or elsewhere.
    pub fn new(nets: &'a mut [Net], has_company: bool, join: Option<Join<'_>>) -> Result<Self> {
        let new_stream = |net: &Net| {
            net.on.blas.device().stream().map_err(|error| error.context(net.on.blas.device()))
        };
        let context = |net: &Net| {
            if has_company { Context::new(&new_stream(net)?) } else { Ok(net.on.blas.clone()) }
        };
        let aside =
            nets.iter().map(|net| context(net).map(Kernels::new)).collect::<Result<Vec<_>>>()?;
        let groups = || {
            let group_of = join.unwrap_or(&Group::new);
            let summing_streams = nets.iter().map(new_stream).collect::<Result<Vec<_>>>()?;
            let spreading = group_of(&Vec::from_iter(aside.iter().map(|on| on.stream().clone())))?;
            Ok::<_, Error>(Groups {
                summing: group_of(&summing_streams)?,
                summing_streams,
                spreading,
            })
        };
        let spans_processes = join.is_some();
        let groups = (nets.len() > 1 || spans_processes).then(groups).transpose()?;
        Ok(Self {
            buckets: buckets_of(&nets[0]),
            nets,
            aside,
            groups,
            names_devices: has_company,
            spans_processes,
        })
    }

    /// Names a device in its error, if there is more than one. Queued work can also fail while it waits for a neighbour in the ring.
    pub fn blame(&self, member: usize) -> impl Fn(Error) -> Error + use<> {
        let (size, names_devices) = (self.nets.len(), self.names_devices);
        let spans_processes = self.spans_processes;
        let [own, before, after] =
            [0, size - 1, 1].map(|step| self.nets[(member + step) % size].on.blas.device().clone());
        move |error| match error.kind() {
            _ if !names_devices => error,
            _ if spans_processes => error.context(&own),
            ErrorKind::Driver | ErrorKind::Execution if size == 2 => {
                error.context(format_args!("{own}, which exchanges with {after}"))
            }
            ErrorKind::Driver | ErrorKind::Execution if size > 2 => {
                error.context(format_args!("{own}, which exchanges with {before} and {after}"))
            }
            _ => error.context(&own),
        }
    }

    /// The elements of a bucket that a device gets the sum of.
    pub fn share(&self, member: usize, bucket: &Range<usize>) -> Range<usize> {
        let share_in =
            |group: &Group| group.share(group.local_ranks().start + member, bucket.len());
        let share =
            self.groups.as_ref().map_or(0..bucket.len(), |groups| share_in(&groups.summing));
        bucket.start + share.start..bucket.start + share.end
    }

    /// Queues `count` passes on each device, and the sums of their gradients if `exchanges`. Returns each device's
    /// part of the mean loss without the last pass, whose loss is still on its way.
    pub fn queue_passes(&mut self, count: u32, exchanges: bool) -> Result<Vec<f32>> {
        let losses = self.on_each(|net| {
            let mut loss = 0.0;
            net.clear_gradients()?;
            for _ in 1..count {
                net.queue_forward().and_then(|()| net.backward())?;
                loss += net.loss()? / count as f32;
            }
            net.queue_forward().and_then(|()| net.start_backward()).map(|()| loss)
        })?;
        // On CUDA a sum across processes makes this thread wait, so the whole pass is queued first.
        let batch = if self.spans_processes { self.buckets.len() } else { 1 };
        for buckets in self.buckets.clone().chunks(batch) {
            for bucket in buckets {
                self.on_each(|net| net.backward_through(bucket.nodes.clone()))?;
            }
            if exchanges {
                buckets.iter().try_for_each(|bucket| self.sum(&bucket.elements))?;
            }
        }
        Ok(losses)
    }

    /// Leaves each device with its share of the sum of a bucket's gradients.
    pub fn sum(&self, bucket: &Range<usize>) -> Result<()> {
        let Some((groups, gradients)) = self.groups.as_ref().zip(self.gradients()) else {
            return Ok(());
        };
        groups.summing.reduce_scatter(&from(bucket.start, &gradients), bucket.len(), Reduce::Sum)
    }

    /// Copies each device's share of a bucket to the others. `all` is laid out as the parameters are.
    pub fn spread(&self, all: &[VPtr<f32>], bucket: &Range<usize>) -> Result<()> {
        self.groups.iter().try_for_each(|groups| {
            groups.spreading.all_gather(&from(bucket.start, all), bucket.len())
        })
    }

    /// Gives every device of the job the first one's parameters.
    pub fn copy_first(&self) -> Result<()> {
        self.groups.iter().try_for_each(|groups| {
            groups.spreading.broadcast(&self.weights(), self.nets[0].flat().len, 0)
        })
    }

    pub fn weights(&self) -> Vec<VPtr<f32>> {
        self.nets.iter().map(|net| net.flat().data).collect()
    }

    /// `None` if no loss depends on anything that learns.
    pub fn gradients(&self) -> Option<Vec<VPtr<f32>>> {
        self.nets.iter().map(|net| net.flat().wanted_diff()).collect()
    }

    pub fn sync(&self) -> Result<()> {
        self.nets.iter().zip(&self.aside).enumerate().try_for_each(|(member, (net, aside))| {
            let summing = self.groups.iter().map(|groups| &groups.summing_streams[member]);
            [net.on.stream(), aside.stream()]
                .into_iter()
                .chain(summing)
                .try_for_each(Stream::sync)
                .map_err(self.blame(member))
        })
    }

    /// Queuing a deep net's kernels takes long, so each further device gets a thread for it.
    fn on_each<T: Send>(&mut self, work: impl Fn(&mut Net) -> Result<T> + Sync) -> Result<Vec<T>> {
        let (first, others) = self.nets.split_first_mut().expect("there is a device");
        let outcomes: Vec<Result<T>> = thread::scope(|scope| {
            let spawn = |net| {
                thread::Builder::new().name("vaddr-train".into()).spawn_scoped(scope, || work(net))
            };
            let threads: Vec<_> = others.iter_mut().map(spawn).collect();
            let joined = threads.into_iter().map(|thread| {
                let thread = thread
                    .map_err(|error| Error::new(ErrorKind::OutOfMemory, error.to_string()))?;
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            [work(first)].into_iter().chain(joined).collect()
        });
        outcomes
            .into_iter()
            .enumerate()
            .map(|(member, outcome)| outcome.map_err(self.blame(member)))
            .collect()
    }
}

fn from(start: usize, all: &[VPtr<f32>]) -> Vec<VPtr<f32>> {
    all.iter().map(|&first| first + start).collect()
}
