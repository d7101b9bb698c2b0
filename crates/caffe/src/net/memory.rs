//! Gives a plan's blobs their memory. That of the derivatives comes later, and only if they are wanted.

use vaddr::{Allocation, Result, Stream, VPtr};

use super::plan::{Plan, describe};
use super::store::Store;
use crate::layers::{Blob, Io, Need, Reuse};

#[derive(Clone)]
pub struct Step {
    pub io: Io,
    /// Where several layers read a value, all but the last write their diff apart. Each of these is
    /// then added to the value's own, which is Caffe's implicit Split.
    pub side_diffs: Vec<(VPtr<f32>, Blob)>,
}

pub struct Memory {
    /// For each of the plan's values.
    pub blobs: Vec<Blob>,
    /// For each of the plan's nodes.
    pub steps: Vec<Step>,
    pub has_diffs: bool,
    owned: Vec<Allocation<f32>>,
}

struct Allocator<'a> {
    stream: &'a Stream,
    owned: Vec<Allocation<f32>>,
}

impl Allocator<'_> {
    fn allocate(&mut self, len: usize, label: &str) -> Result<VPtr<f32>> {
        let memory =
            self.stream.allocate(len).map_err(|error| error.context(label))?.labelled(label);
        self.owned.push(memory);
        Ok(self.owned[self.owned.len() - 1].ptr())
    }

    /// Only at the end, so that a net that does not fit is refused before this memory is touched.
    fn cleared(self) -> Result<Vec<Allocation<f32>>> {
        self.owned
            .iter()
            .try_for_each(|memory| self.stream.fill(memory, 0.0, memory.len()))
            .map(|()| self.owned)
    }
}

/// The earlier value whose memory each value uses, if any.
fn find_reuse(plan: &Plan) -> Vec<Option<usize>> {
    let (mut reused, mut needs) =
        (vec![None; plan.values.len()], vec![Need::Nothing; plan.values.len()]);
    for node in &plan.nodes {
        if node.runs_backward || node.bottoms.is_empty() {
            node.tops.iter().for_each(|&top| needs[top] = node.need);
        }
        let (Some(&(bottom, _)), top) = (node.bottoms.first(), node.tops[0]) else { continue };
        let [old, new] = [bottom, top].map(|value| &plan.values[value]);
        let spares = |need| old.name == new.name && needs[bottom] <= need;
        let may_reuse = match node.reuse {
            Reuse::Never => false,
            Reuse::InPlace => spares(Need::Nothing),
            Reuse::WithoutBackward => spares(Need::Nothing) && !node.runs_backward,
            Reuse::KeepingSigns => spares(Need::Signs),
            Reuse::Unchanged => true,
        };
        // The diff is shared too, so nothing else may be in it, and nothing may leak through it.
        let is_alone = old.readers == 1 && old.loss_weight == 0.0;
        if may_reuse && is_alone && node.def.propagate_down.first() != Some(&false) {
            (reused[top], needs[top]) = (Some(bottom), needs[top].max(needs[bottom]));
        }
    }
    reused
}

impl Memory {
    pub fn new(plan: &Plan, store: &Store, stream: &Stream) -> Result<Self> {
        let mut from = Allocator { stream, owned: Vec::new() };
        let (scratch, mut blobs) =
            (from.allocate(plan.scratch_len, "scratch")?, Vec::<Blob>::new());
        for (value, reused) in plan.values.iter().zip(find_reuse(plan)) {
            let (len, name) = (value.shape.count(..), value.name.as_deref().unwrap_or("loss"));
            let data = reused
                .map_or_else(|| from.allocate(len, name), |earlier| Ok(blobs[earlier].data))?;
            blobs.push(Blob { data, diff: VPtr::NULL, len });
        }
        let mut steps = Vec::new();
        for (node, starts) in plan.nodes.iter().zip(&store.starts) {
            let params = node.params.iter().zip(starts).map(|(param, &data)| Blob {
                data,
                diff: VPtr::NULL,
                len: param.shape.count(..),
            });
            let label = format!("state of {}", describe(&node.def));
            let io = Io {
                params: params.collect(),
                bottoms: node.bottoms.iter().map(|&(value, _)| blobs[value]).collect(),
                tops: node.tops.iter().map(|&value| blobs[value]).collect(),
                kept: node
                    .kept
                    .iter()
                    .map(|&len| from.allocate(len, &label))
                    .collect::<Result<_>>()?,
                scratch,
            };
            steps.push(Step { io, side_diffs: Vec::new() });
        }
        Ok(Self { blobs, steps, has_diffs: false, owned: from.cleared()? })
    }

    /// After an error, nothing has changed.
    pub fn add_diffs(&mut self, plan: &Plan, store: &Store, stream: &Stream) -> Result<()> {
        let (mut blobs, mut steps) = (self.blobs.clone(), self.steps.clone());
        let mut from = Allocator { stream, owned: Vec::new() };
        for (index, (reused, has_diff)) in
            find_reuse(plan).into_iter().zip(plan.differentiated()).enumerate()
        {
            blobs[index].diff = reused.map_or(VPtr::NULL, |earlier| blobs[earlier].diff);
            if has_diff && blobs[index].wanted_diff().is_none() {
                let label =
                    format!("{} diff", plan.values[index].name.as_deref().unwrap_or("loss"));
                blobs[index].diff = from.allocate(blobs[index].len, &label)?;
            }
        }
        let mut is_written: Vec<bool> =
            plan.values.iter().map(|value| value.loss_weight != 0.0).collect();
        for (node, step) in plan.nodes.iter().zip(&mut steps).rev() {
            step.io.tops = node.tops.iter().map(|&value| blobs[value]).collect();
            for (param, blob) in node.params.iter().zip(&mut step.io.params) {
                if param.learns
                    && node.runs_backward
                    && let Some(gradients) = &store.gradients
                {
                    blob.diff = gradients + plan.parameters.all[param.index].offset;
                }
            }
            for (&(value, _), bottom) in
                node.bottoms.iter().zip(&mut step.io.bottoms).filter(|((_, flows), _)| *flows)
            {
                bottom.diff = blobs[value].diff;
                if std::mem::replace(&mut is_written[value], true) {
                    bottom.diff =
                        from.allocate(bottom.len, &format!("diff from {}", describe(&node.def)))?;
                    step.side_diffs.push((bottom.diff, blobs[value]));
                }
            }
        }
        self.owned.extend(from.cleared()?);
        (self.blobs, self.steps, self.has_diffs) = (blobs, steps, true);
        Ok(())
    }
}
