//! Training, on one device or many.

mod job;
mod leader;
mod method;
mod run;
mod settings;
mod snapshot;
mod team;
mod timing;
mod trainer;

use std::fmt;
use std::path::Path;

use vaddr::{Device, Result};
use vaddr_tensor::Context;

pub use job::Join;
pub use run::{Action, Progress, TrainOptions, Trained};
pub use timing::{ExchangeTime, time_exchange};

use crate::files::FileUses;
use crate::files::proto::solver_parameter::SolverMode;
use crate::require;
use job::Job;
use leader::{Ending, Leader};
use settings::Settings;
use snapshot::Snapshot;
use trainer::Trainer;

/// A solver file with its nets.
pub struct Solver(Settings);

impl Solver {
    /// Reads a solver prototxt, and the nets that it names.
    ///
    /// # Errors
    ///
    /// `Io` or `InvalidInput` with the file, and with the line and column of a syntax error. `Unsupported` with
    /// the name of a setting that is not implemented.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Settings::read(path.as_ref()).map(Self)
    }

    /// The GPU that `solver_mode` and `device_id` ask for, or `None` for the CPU.
    pub fn gpu(&self) -> Option<usize> {
        (self.0.given.solver_mode() == SolverMode::Gpu).then(|| self.0.given.device_id() as usize)
    }

    /// The files that a run reads, for checking outputs of the caller's own. [`Solver::train`] checks those of the run.
    pub fn inputs(&self, options: &TrainOptions<'_>) -> FileUses<'static> {
        let mut uses = self.0.inputs(options);
        uses.read(&options.resume);
        // A pipe can be read only once, and the run needs it.
        if let Some(state) = options.resume.clone().filter(|state| state.is_file()) {
            uses.read_lazily(move || Snapshot::weights_near(&state));
        }
        uses
    }

    /// Trains on all of `devices`, of any kinds. Each takes whole batches, so more devices multiply the
    /// batch. `observe` runs on this thread before each step, within tests, and after the last step.
    ///
    /// # Errors
    ///
    /// The first failure of any device, which ends the work of all in this process.
    pub fn train(
        &self,
        devices: &[Device],
        options: TrainOptions<'_>,
        mut observe: impl FnMut(&Progress) -> Action,
    ) -> Result<Trained> {
        require!(!devices.is_empty(), "training needs at least one device");
        require!(
            options.resume.is_none() || options.weights.is_empty(),
            "give weights or a state to resume from, not both"
        );
        self.0.check_nets(&options.net)?;
        let job = Job::join(options.join, devices)?;
        let build = |device: &Device| {
            let context = device.stream().and_then(|stream| Context::new(&stream));
            let net = context.and_then(|context| self.0.train.build(&options.net, &context, None));
            net.map_err(|error| if job.devices > 1 { error.context(device) } else { error })
        };
        let mut nets = devices.iter().map(build).collect::<Result<Vec<_>>>()?;
        let Ending { iteration, test_outputs, snapshot } =
            Leader::new(Trainer::new(&self.0, job, &mut nets)?, &mut observe).run(&options)?;
        Ok(Trained { net: nets.swap_remove(0), iteration, test_outputs, snapshot })
    }
}

impl fmt::Debug for Solver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Solver").field("net", &self.0.train.model.path).finish_non_exhaustive()
    }
}
