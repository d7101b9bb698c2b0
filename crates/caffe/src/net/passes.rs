//! The forward and backward passes, which are queued without waiting for the device.

use std::ops::Range;

use vaddr::Result;

use super::Net;
use super::memory::Memory;
use super::plan::{Plan, describe};
use crate::layers::Blob;
use crate::report::Short;
use crate::{DOUBTS, require};

impl Net {
    /// Runs the next batch through the net, and returns the loss.
    pub fn forward(&mut self) -> Result<f32> {
        self.queue_forward().and_then(|()| self.loss())
    }

    /// Adds the derivatives of the last forward pass's loss to the [gradients](Net::gradients).
    pub fn backward(&mut self) -> Result<()> {
        self.start_backward().and_then(|()| self.backward_through(0..self.plan.nodes.len()))
    }

    /// Sets the gradients to zero.
    pub fn clear_gradients(&mut self) -> Result<()> {
        self.store.gradients.iter().try_for_each(|all| self.on.stream().fill(all, 0.0, all.len()))
    }

    pub(crate) fn queue_forward(&mut self) -> Result<()> {
        self.fetch()?;
        (0..self.plan.nodes.len()).try_for_each(|node| self.forward_through(node))?;
        self.pass = self.pass.next();
        let losses: Vec<_> = self.losses().collect();
        self.loss_readings.resize_with(losses.len(), Default::default);
        let mut readings = losses.into_iter().zip(&mut self.loss_readings);
        readings.try_for_each(|((_, blob), reading)| {
            reading.read(self.on.stream(), blob.data, blob.len)
        })
    }

    /// Waits for the last forward pass, and not for the work queued after it.
    pub(crate) fn loss(&mut self) -> Result<f32> {
        for node in &mut self.plan.nodes {
            node.layer.check().map_err(|error| error.context(describe(&node.def)))?;
        }
        let weights: Vec<f32> = self.losses().map(|(weight, _)| weight).collect();
        let mut readings = weights.into_iter().zip(&mut self.loss_readings);
        readings.try_fold(0.0, |loss, (weight, reading)| {
            Ok(loss + weight * reading.values()?.iter().sum::<f32>())
        })
    }

    /// Warns the first time that a loss is not finite.
    pub(crate) fn doubt(&mut self, loss: f32, when: std::fmt::Arguments<'_>) {
        if !loss.is_finite() && !std::mem::replace(&mut self.has_diverged, true) {
            log::warn!(target: DOUBTS, "The loss is {} {when}. The learning rate may be too high, or the data not finite", Short(loss));
        }
    }

    /// Gets the next batch, and gives the net its shape.
    pub(super) fn fetch(&mut self) -> Result<()> {
        let mut is_outgrown = false;
        for node in &mut self.plan.nodes {
            is_outgrown |=
                node.layer.fetch(self.pass).map_err(|error| error.context(describe(&node.def)))?;
        }
        if !is_outgrown {
            return Ok(());
        }
        self.reshape().map_err(|error| {
            let shapes = self.definition.feeds.values().map(|feed| feed.lock().shape().to_string());
            error.context(format_args!(
                "batch {} has the new shape {}",
                self.pass.batch,
                Vec::from_iter(shapes).join(" and ")
            ))
        })
    }

    fn reshape(&mut self) -> Result<()> {
        let (plan, stream) = (Plan::new(&mut self.definition, self.on.tuning)?, self.on.stream());
        for (old, new) in self.plan.parameters.all.iter().zip(&plan.parameters.all) {
            require!(
                old.shape == new.shape,
                "the parameter {:?} would be {}, and is {}",
                old.name,
                new.shape,
                old.shape
            );
        }
        let memory = Memory::new(&plan, &self.store, stream)?;
        for ((value, old), new) in plan.values.iter().zip(&self.memory.blobs).zip(&memory.blobs) {
            if value.is_input {
                stream.copy(new.data, old.data, new.len)?;
            }
        }
        (self.plan, self.memory) = (plan, memory);
        Ok(())
    }

    pub(super) fn forward_through(&mut self, node: usize) -> Result<()> {
        let (io, node) = (&self.memory.steps[node].io, &mut self.plan.nodes[node]);
        let _span = self.on.stream().span(node.def.name());
        node.layer
            .forward(&self.on, io, self.pass)
            .map_err(|error| error.context(describe(&node.def)))
    }

    pub(crate) fn allocate_diffs(&mut self) -> Result<()> {
        if self.memory.has_diffs {
            return Ok(());
        }
        self.store.add_gradients(&self.plan, self.on.stream())?;
        self.memory.add_diffs(&self.plan, &self.store, self.on.stream())
    }

    pub(crate) fn start_backward(&mut self) -> Result<()> {
        self.allocate_diffs()?;
        self.losses().try_for_each(|(weight, blob)| {
            blob.wanted_diff().map_or(Ok(()), |diff| self.on.stream().fill(diff, weight, blob.len))
        })
    }

    /// From the last of `nodes` to the first.
    pub(crate) fn backward_through(&self, nodes: Range<usize>) -> Result<()> {
        let steps = self.memory.steps[nodes.clone()].iter().zip(&self.plan.nodes[nodes]);
        steps.rev().filter(|(_, node)| node.runs_backward).try_for_each(|(step, node)| {
            let _span = self.on.stream().span(node.def.name());
            node.layer
                .backward(&self.on, &step.io)
                .map_err(|error| error.context(describe(&node.def)))?;
            step.side_diffs
                .iter()
                .try_for_each(|&(side, blob)| self.on.add(blob.len, 1.0, side, blob.diff))
        })
    }

    /// The blobs that the loss is the weighted sum of.
    fn losses(&self) -> impl Iterator<Item = (f32, Blob)> {
        let weights = self.plan.values.iter().map(|value| value.loss_weight);
        weights.zip(self.memory.blobs.iter().copied()).filter(|&(weight, _)| weight != 0.0)
    }
}
