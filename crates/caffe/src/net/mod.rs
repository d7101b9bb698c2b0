//! One net on one device.

mod filler;
mod memory;
mod model;
mod parameters;
mod passes;
mod plan;
mod store;
mod timing;
mod weights;

use std::cell::Cell;
use std::fmt;
use std::path::{Path, PathBuf};

use vaddr::{Result, VPtr};
use vaddr_tensor::{Context, Tensor};

pub use model::Model;
pub(crate) use parameters::{Parameter, reserve_flat};
pub use timing::LayerTime;
pub(crate) use weights::start_from;

use crate::files::proto::{NetParameter, NetState};
use crate::kernels::Kernels;
use crate::layers::Blob;
use crate::pass::Pass;
use crate::report::{Output, Tested};
use crate::shape::Shape;
use crate::staging::Staging;
use crate::{invalid, require};
use memory::Memory;
use plan::{Definition, Plan, Value};
use store::Store;

const MAX_OUTPUT_LEN: usize = 1 << 16;

/// Which of a definition's layers a net has, and whether it drops, crops and mirrors at random.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Caffe's `TRAIN`.
    Train,
    /// Caffe's `TEST`.
    Test,
}

/// How a net is set up. Start from the default.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct NetOptions {
    /// The level for rules with `min_level` and `max_level`, in place of the file's own.
    pub level: Option<i32>,
    /// The stages for rules with `stage` and `not_stage`, beside the file's own.
    pub stages: Vec<String>,
    /// The folder that feeds Input layers. Each `<blob>.npy` holds one batch, or several along its first
    /// axis, which are then taken in turn.
    pub input: Option<PathBuf>,
    /// The seed of all random numbers. Without one, a solver's `random_seed` is taken, or else any.
    pub seed: Option<u64>,
}

impl NetOptions {
    pub(crate) fn state(&self) -> NetState {
        NetState { phase: None, level: self.level, stage: self.stages.clone() }
    }
}

/// A net with its blobs and parameters, on one device.
///
/// Errors name the file and the layer. `Unsupported` is for a layer type or a setting that is not
/// implemented. Arrays that it returns are copies.
pub struct Net {
    definition: Definition,
    plan: Plan,
    store: Store,
    memory: Memory,
    /// Of each blob that has a loss weight.
    loss_readings: Vec<Staging>,
    has_diverged: bool,
    is_input_checked: Cell<bool>,
    pub(crate) on: Kernels,
    /// Of the next forward pass.
    pub(crate) pass: Pass,
}

impl Net {
    /// The new net's parameters are zero, except in layers that have a namesake in `lender`. Those use that
    /// net's parameters, and fail once it is dropped. A net with a lender only runs forward.
    pub(crate) fn new(
        def: &NetParameter,
        state: &NetState,
        input: Option<&Path>,
        context: &Context,
        lender: Option<&Self>,
    ) -> Result<Self> {
        let on = Kernels::new(context.clone());
        let mut definition = Definition {
            net: def.clone(),
            state: state.clone(),
            input_folder: input.map(Path::to_owned),
            feeds: Default::default(),
            is_forward_only: lender.is_some(),
        };
        let plan = Plan::new(&mut definition, on.tuning)?;
        let store = Store::new(&plan, context.stream(), |node| {
            lender.map_or(Ok(None), |net| net.lend_to(node))
        })?;
        Ok(Self {
            memory: Memory::new(&plan, &store, context.stream())?,
            definition,
            plan,
            store,
            loss_readings: Vec::new(),
            has_diverged: false,
            is_input_checked: Cell::new(false),
            on,
            pass: Pass { seed: 0, batch: 0, batch_step: 1 },
        })
    }

    /// Every element of each blob that no layer reads, in the order of their names. A blob of more than
    /// 65,536 elements is no score, and is left to [`Net::blobs`].
    pub fn outputs(&self) -> Result<Vec<Output>> {
        let mut blobs: Vec<_> = self
            .named_values()
            .filter(|(_, value, blob)| value.readers == 0 && blob.len <= MAX_OUTPUT_LEN)
            .collect();
        blobs.sort_by_key(|&(name, ..)| name);
        let mut outputs = Vec::new();
        for (name, &Value { loss_weight, .. }, blob) in blobs {
            outputs.extend(self.read(blob)?.into_iter().map(|value| Output {
                name: name.into(),
                value,
                loss_weight,
            }));
        }
        Ok(outputs)
    }

    /// Runs `batches` forward passes, and returns their means.
    /// Calls `each` after every pass, and returns `None` as soon as `each` returns false.
    pub fn test(
        &mut self,
        batches: u64,
        mut each: impl FnMut(&[Output]) -> bool,
    ) -> Result<Option<Tested>> {
        require!(batches > 0, "a test needs at least one batch");
        self.warn_of_unfed_input();
        let (mut loss, mut sums, mut outputs) = (0.0, Vec::new(), Vec::new());
        for batch in 0..batches {
            let found = self.forward()?;
            self.doubt(found, format_args!("in batch {batch} of a test"));
            loss += f64::from(found);
            outputs = self.outputs()?;
            if !each(&outputs) {
                return Ok(None);
            }
            sums.resize(outputs.len(), 0.0);
            sums.iter_mut().zip(&outputs).for_each(|(sum, output)| *sum += f64::from(output.value));
        }
        let mean = |sum: f64| (sum / batches as f64) as f32;
        outputs.iter_mut().zip(sums).for_each(|(output, sum)| output.value = mean(sum));
        Ok(Some(Tested { loss: mean(loss), outputs }))
    }

    /// Every named blob. One that was changed in place has its last value.
    pub fn blobs(&self) -> Result<Vec<(String, Tensor<f32>)>> {
        self.named_values()
            .map(|(name, value, blob)| Ok((name.into(), self.copied(blob.data, &value.shape)?)))
            .collect()
    }

    /// The names of the [blobs](Net::blobs).
    pub fn blob_names(&self) -> impl Iterator<Item = &str> {
        self.named_values().map(|(name, ..)| name)
    }

    /// Warns, once, if nothing feeds the Input layers, or a folder has none to feed.
    pub(crate) fn warn_of_unfed_input(&self) {
        if self.is_input_checked.replace(true) {
            return;
        }
        let inputs = self.plan.values.iter().filter(|value| value.is_input);
        let names: Vec<_> = inputs.filter_map(|value| value.name.as_deref()).collect();
        match (names.is_empty(), self.definition.input_folder.is_some()) {
            (true, true) => {
                log::warn!("The net has no Input layer, so the input folder is not read")
            }
            (false, false) => {
                log::warn!("No input folder is given, so the blobs {names:?} hold zeros")
            }
            _ => {}
        }
    }

    /// How many batches it takes for the data to repeat, or `None` if a Data or ImageData layer reads them.
    pub fn input_batches(&self) -> Option<u64> {
        self.definition.feeds.is_empty().then(|| self.plan.input_batches.unwrap_or(1) as u64)
    }

    /// Sets a blob of an Input layer, which keeps these values unless a folder feeds it.
    pub fn set_input(&mut self, name: &str, values: &[f32]) -> Result<()> {
        let (_, value, blob) = self.input(name)?;
        require!(
            values.len() == blob.len,
            "{name:?} has the shape {}, and got {} values",
            value.shape,
            values.len()
        );
        self.is_input_checked.set(true);
        self.on.stream().write(blob.data, values)
    }

    /// The loss's derivatives by a blob of an Input layer, which needs `force_backward: true`.
    pub fn input_gradient(&self, name: &str) -> Result<Tensor<f32>> {
        let (index, value, blob) = self.input(name)?;
        require!(
            self.plan.differentiated()[index],
            "{name:?} has no gradient without force_backward and a loss"
        );
        match blob.wanted_diff() {
            Some(diff) => self.copied(diff, &value.shape),
            None => Tensor::zeros(&self.on.blas, &value.shape),
        }
    }
}

impl Net {
    fn named_values(&self) -> impl Iterator<Item = (&str, &Value, Blob)> {
        self.plan.values.iter().enumerate().filter_map(|(index, value)| {
            let name = value.name.as_deref().filter(|&name| self.plan.names[name] == index)?;
            Some((name, value, self.memory.blobs[index]))
        })
    }

    fn input(&self, name: &str) -> Result<(usize, &Value, Blob)> {
        let index = self
            .plan
            .values
            .iter()
            .position(|value| value.is_input && value.name.as_deref() == Some(name));
        let index =
            index.ok_or_else(|| invalid(format_args!("no Input layer has the top {name:?}")))?;
        Ok((index, &self.plan.values[index], self.memory.blobs[index]))
    }

    pub(crate) fn layer_count(&self) -> usize {
        self.plan.nodes.len()
    }

    fn read(&self, blob: Blob) -> Result<Vec<f32>> {
        self.on.stream().read_vec(blob.data, blob.len)
    }

    fn copied(&self, from: VPtr<f32>, shape: &Shape) -> Result<Tensor<f32>> {
        let copy = self.on.stream().allocate(shape.count(..))?;
        self.on.stream().copy(&copy, from, copy.len())?;
        Tensor::from_allocation(&self.on.blas, shape, copy)
    }

    pub(crate) fn name(&self) -> &str {
        self.definition.net.name()
    }
}

impl fmt::Debug for Net {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Net")
            .field("name", &self.name())
            .field("device", self.on.blas.device())
            .finish_non_exhaustive()
    }
}
