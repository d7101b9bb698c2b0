//! The interface between a net and a layer: its blobs, its setup, and the `Layer` trait.

use std::ops::RangeInclusive;
use std::path::Path;

use vaddr::{Result, VPtr};

use crate::data::Feeds;
use crate::files::proto::{FillerParameter, LayerParameter};
use crate::kernels::{Channels, Kernels, Tuning};
pub use crate::pass::Pass;
use crate::require;
use crate::shape::Shape;

/// Values, and the loss's derivatives by them.
#[derive(Clone, Copy)]
pub struct Blob {
    pub data: VPtr<f32>,
    /// Null in a bottom or a parameter whose derivatives are not wanted.
    pub diff: VPtr<f32>,
    pub len: usize,
}

impl Blob {
    pub fn wanted_diff(&self) -> Option<VPtr<f32>> {
        (!self.diff.addr().is_null()).then_some(self.diff)
    }
}

/// A layer's memory.
#[derive(Clone)]
pub struct Io {
    pub bottoms: Vec<Blob>,
    pub tops: Vec<Blob>,
    pub params: Vec<Blob>,
    /// The memory that [`Setup::kept`] asked for, which lasts from forward to backward.
    pub kept: Vec<VPtr<f32>>,
    /// At least [`Setup::scratch_len`] elements, which all layers share.
    pub scratch: VPtr<f32>,
}

pub trait Layer: Send {
    /// Gets the data of a pass, and returns whether their shape differs from the one that the layer was made for.
    fn fetch(&mut self, pass: Pass) -> Result<bool> {
        let _ = pass;
        Ok(false)
    }

    /// Queues the work, and does not wait for the device.
    fn forward(&mut self, on: &Kernels, io: &Io, pass: Pass) -> Result<()>;

    /// Waits for the data that the last forward pass sent to the host, and refuses bad values.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }

    /// Overwrites the wanted diffs of the bottoms, and adds to those of the parameters.
    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        let _ = (on, io);
        Ok(())
    }
}

/// How a layer's first top may use the memory of its first bottom.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    Never,
    /// The top overwrites the bottom, if the net gives both one name.
    InPlace,
    /// The same, but the layer's backward pass would need the old values.
    WithoutBackward,
    /// As `InPlace`, and no value turns positive, or stops being so unless its derivative becomes 0.
    KeepingSigns,
    /// The values are the same.
    Unchanged,
}

/// The information in its tops that a layer needs afterwards, which later layers must not write over.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Nothing,
    Signs,
    Values,
}

/// The inputs to a layer's constructor, and the layer's requests. No device memory exists yet.
pub struct Setup<'a> {
    pub def: &'a LayerParameter,
    pub bottoms: Vec<Shape>,
    pub is_training: bool,
    pub input_folder: Option<&'a Path>,
    pub feeds: &'a mut Feeds,
    pub tuning: Tuning,
    /// Tells this layer's random numbers from others'.
    pub index: u64,

    pub tops: Vec<Shape>,
    pub params: Vec<(Shape, FillerParameter)>,
    pub kept: Vec<usize>,
    pub scratch_len: usize,
    pub reuse: Reuse,
    pub need: Need,
    /// Whether the layer itself keeps its parameters up to date, and no solver.
    pub keeps_statistics: bool,
    /// How many of the bottoms have derivatives. Labels do not.
    pub differentiable: usize,
    /// The first top's, unless the net gives another.
    pub loss_weight: f32,
    /// How many batches its files hold, for an Input layer.
    pub batches: Option<usize>,
}

pub(super) const MANY: RangeInclusive<usize> = 1..=usize::MAX;

impl Setup<'_> {
    pub(super) fn expect(
        &self,
        bottoms: RangeInclusive<usize>,
        tops: RangeInclusive<usize>,
    ) -> Result<()> {
        for (what, given, allowed) in
            [("bottom", self.bottoms.len(), bottoms), ("top", self.def.top.len(), tops)]
        {
            let wanted = match (*allowed.start(), *allowed.end()) {
                (least, usize::MAX) => format!("at least {least}"),
                (least, most) if least == most => least.to_string(),
                (least, most) => format!("{least} to {most}"),
            };
            require!(allowed.contains(&given), "it takes {wanted} {what} blobs, and has {given}");
        }
        Ok(())
    }

    pub(super) fn only_bottom(&self) -> Result<Shape> {
        self.expect(1..=1, 1..=1).map(|()| self.bottoms[0].clone())
    }

    pub(super) fn common_shape(&self) -> Result<Shape> {
        let first = &self.bottoms[0];
        for other in &self.bottoms {
            require!(other == first, "its bottoms have different shapes: {first} and {other}");
        }
        Ok(first.clone())
    }

    /// Asks for the scratch memory that sums over these channels need, after `before` elements of it.
    pub(super) fn summed(&mut self, lens: [usize; 3], before: usize) -> Result<Channels> {
        let channels = Channels::new(lens);
        let len = Shape::new(&[before + channels.partials(self.tuning.lanes)])?[0];
        self.scratch_len = self.scratch_len.max(len);
        Ok(channels)
    }

    pub(super) fn add_param(
        &mut self,
        shape: &[usize],
        filler: Option<FillerParameter>,
    ) -> Result<()> {
        self.params.push((Shape::new(shape)?, filler.unwrap_or_default()));
        Ok(())
    }
}
