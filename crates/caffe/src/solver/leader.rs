//! The loop of a process. On rank 0 it also loads, tests, logs and takes snapshots.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::Instant;

use log::{info, warn};
use vaddr::{Error, Result};

use super::run::{Action, Progress, TrainOptions};
use super::settings::is_due;
use super::snapshot::{Restored, Snapshot};
use super::trainer::{Found, Trainer};
use crate::files::{FileUses, array_paths, folder_of, write_arrays};
use crate::net::{Net, start_from};
use crate::report::{Output, Short};

/// The fields of [`Trained`](super::Trained) other than the net.
pub struct Ending {
    pub iteration: u64,
    pub test_outputs: Vec<Output>,
    pub snapshot: Option<PathBuf>,
}

pub struct Leader<'a> {
    trainer: Trainer<'a>,
    observe: &'a mut dyn FnMut(&Progress) -> Action,
    /// Empty except on rank 0.
    tests: Vec<Net>,
    test_outputs: Vec<Output>,
    recent_losses: VecDeque<f32>,
    last_display: (Instant, u64),
    saved_iteration: Option<u64>,
    last_snapshot: Option<PathBuf>,
    /// With its iteration.
    resumed: Option<(u64, Snapshot)>,
    files: FileUses<'static>,
    wants_to_stop: bool,
    wants_snapshot: bool,
}

impl<'a> Leader<'a> {
    pub fn new(trainer: Trainer<'a>, observe: &'a mut dyn FnMut(&Progress) -> Action) -> Self {
        Self {
            trainer,
            observe,
            tests: Vec::new(),
            test_outputs: Vec::new(),
            recent_losses: VecDeque::new(),
            last_display: (Instant::now(), 0),
            saved_iteration: None,
            last_snapshot: None,
            resumed: None,
            files: FileUses::default(),
            wants_to_stop: false,
            wants_snapshot: false,
        }
    }

    pub fn run(mut self, options: &TrainOptions<'_>) -> Result<Ending> {
        let given = &self.trainer.settings.given;
        if self.trainer.job.is_root() {
            self.prepare(options).map_err(self.trainer.team.blame(0))?;
        }
        self.trainer.join()?;
        let (start, end) = (self.trainer.iteration, given.max_iter() as u64);
        self.last_display = (Instant::now(), start);
        while self.trainer.iteration < end {
            let iteration = self.trainer.iteration;
            self.listen();
            if is_due(iteration, given.test_interval())
                && (iteration > 0 || given.test_initialization())
            {
                self.test()?;
            }
            let [stops, saves] = self
                .trainer
                .vote([self.wants_to_stop, std::mem::take(&mut self.wants_snapshot)])?;
            if stops || saves {
                self.snapshot()?;
            }
            if stops {
                return self.finish(options, "Optimization stopped early.");
            }
            let found = self.trainer.step()?;
            if self.trainer.job.is_root() {
                self.trainer.team.nets[0]
                    .doubt(found.loss, format_args!("in iteration {iteration}"));
            }
            self.test_outputs.clear();
            self.display(iteration, &found);
            if is_due(iteration + 1, given.snapshot()) {
                self.snapshot()?;
            }
        }
        self.listen();
        let [saves] = self.trainer.vote([self.wants_to_stop || self.wants_snapshot])?;
        if given.snapshot_after_train() || saves {
            self.snapshot()?;
        }
        let iteration = self.trainer.iteration;
        if self.trainer.job.is_root() && is_due(iteration, given.display()) {
            let loss = self.trainer.team.nets[0].forward().map_err(self.trainer.team.blame(0))?;
            info!("Iteration {iteration}, loss = {}", Short(self.smoothed(loss)));
        }
        if is_due(iteration, given.test_interval()) {
            self.test()?;
        }
        self.finish(options, "Optimization Done.")
    }

    /// Does all that can fail for a user's mistake, before any time is spent on training.
    fn prepare(&mut self, options: &TrainOptions<'_>) -> Result<()> {
        let (settings, trainer) = (self.trainer.settings, &mut self.trainer);
        let given = &settings.given;
        let seed = options.net.seed.or(given.random_seed().try_into().ok());
        trainer.team.nets[0].pass.seed = seed.unwrap_or_else(|| fastrand::u64(..1 << 31));
        let restored = options.resume.as_ref().map(|state| {
            info!("Resuming from {}", state.display());
            trainer.restore(state)
        });
        let restored = restored.transpose()?;
        let weights = match &restored {
            Some(restored) => vec![restored.snapshot.weights.clone()],
            None => settings.first_weights(options),
        };
        self.resumed = restored.as_ref().map(|it| (trainer.iteration, it.snapshot.clone()));
        self.check_outputs(options)?;
        let trainer = &self.trainer;
        for (source, _) in &settings.tests {
            let mut net =
                source.build(&options.net, &trainer.net().on.blas, Some(trainer.net()))?;
            net.pass.seed = trainer.net().pass.seed;
            self.tests.push(net);
        }
        let tests = self
            .tests
            .iter()
            .zip(&settings.tests)
            .map(|(net, (source, _))| (net, &*source.model.path));
        let nets: Vec<_> =
            [(trainer.net(), &*settings.train.model.path)].into_iter().chain(tests).collect();
        start_from(&nets, &weights, options.resume.is_some())?;
        restored.iter().try_for_each(Restored::check_pair)?;
        nets.iter().for_each(|(net, _)| net.warn_of_unfed_input());
        if trainer.net().flat().wanted_diff().is_none() {
            warn!("No loss depends on a parameter that learns, so training changes nothing");
        }
        info!("Solving {}", trainer.net().name());
        info!("Learning Rate Policy: {}", given.lr_policy());
        info!("Devices: {}, random_seed: {}", trainer.job.devices, trainer.net().pass.seed);
        Ok(())
    }

    fn check_outputs(&mut self, options: &TrainOptions<'_>) -> Result<()> {
        let (settings, start) = (self.trainer.settings, self.trainer.iteration);
        let (given, prefix) = (&settings.given, &settings.snapshot_prefix);
        self.files = settings.inputs(options);
        self.files.read(self.resumed.iter().flat_map(|(_, snapshot)| snapshot.paths()));
        if let Some(folder) = &options.dump {
            self.files.write(array_paths(folder, self.trainer.net().parameter_names()))?;
        }
        let in_setting = |error: Error| error.context("snapshot_prefix");
        let at_risk = Snapshot::at_risk(settings, start);
        self.files.write(at_risk.flat_map(|it| [it.weights, it.state])).map_err(in_setting)?;

        // The suffix keeps the trial apart from real snapshots.
        let trial = Snapshot::at(prefix, given.max_iter() as u64, "_").state;
        let folder = folder_of(&trial);
        let tried = folder.metadata().map_err(|error| {
            Error::from(error).context(format_args!("cannot write in {}", folder.display()))
        });
        match tried.and_then(|_| self.files.write([&trial])).map_err(in_setting) {
            Err(error) if given.snapshot() == 0 && !given.snapshot_after_train() => {
                warn!("An interrupted run will be lost: {error}");
                Ok(())
            }
            tried => tried,
        }
    }

    fn progress(&self) -> Progress {
        let iterations = self.trainer.settings.given.max_iter() as u64;
        Progress {
            iteration: self.trainer.iteration,
            iterations,
            loss: self.recent_losses.back().copied(),
        }
    }

    fn listen(&mut self) {
        let progress = self.progress();
        let action = (self.observe)(&progress);
        self.wants_to_stop |= action == Action::Stop;
        self.wants_snapshot |= action == Action::Snapshot;
    }

    fn test(&mut self) -> Result<()> {
        let (settings, progress, mut all_outputs) =
            (self.trainer.settings, self.progress(), Vec::new());
        for (number, (net, &(_, batches))) in self.tests.iter_mut().zip(&settings.tests).enumerate()
        {
            if self.wants_to_stop {
                return Ok(());
            }
            info!("Iteration {}, Testing net (#{number})", progress.iteration);
            // Where an unbroken run would be, so that a resumed one reports the same.
            let earlier = progress.iteration / settings.given.test_interval() as u64;
            net.pass.batch =
                earlier.saturating_sub(u64::from(!settings.given.test_initialization())) * batches;
            let tested = net.test(batches, |_| {
                let action = (self.observe)(&progress);
                self.wants_snapshot |= action == Action::Snapshot;
                action != Action::Stop
            });
            let tested = tested.map_err(self.trainer.team.blame(0))?;
            let Some(crate::Tested { loss, outputs }) = tested else {
                info!("Test interrupted.");
                self.wants_to_stop = true;
                return Ok(());
            };
            if settings.given.test_compute_loss() {
                info!("Test loss: {}", Short(loss));
            }
            outputs
                .iter()
                .enumerate()
                .for_each(|(i, output)| info!("    Test net output #{i}: {output}"));
            all_outputs.extend(outputs);
        }
        self.test_outputs = all_outputs;
        Ok(())
    }

    fn smoothed(&mut self, loss: f32) -> f32 {
        if self.recent_losses.len() == self.trainer.settings.given.average_loss() as usize {
            self.recent_losses.pop_front();
        }
        self.recent_losses.push_back(loss);
        self.recent_losses.iter().sum::<f32>() / self.recent_losses.len() as f32
    }

    fn display(&mut self, iteration: u64, found: &Found) {
        let (settings, loss) = (self.trainer.settings, Short(self.smoothed(found.loss)));
        let interval = settings.given.display();
        if !self.trainer.job.is_root() || !is_due(iteration, interval) {
            return;
        }
        let (then, earlier) =
            std::mem::replace(&mut self.last_display, (Instant::now(), iteration));
        let seconds = then.elapsed().as_secs_f32();
        let speed = Short((iteration - earlier) as f32 / seconds);
        info!(
            "Iteration {iteration} ({speed} iter/s, {}s/{interval} iters), loss = {loss}",
            Short(seconds)
        );
        found
            .outputs
            .iter()
            .enumerate()
            .for_each(|(i, output)| info!("    Train net output #{i}: {output}"));
        info!("Iteration {iteration}, lr = {}", Short(settings.rate(iteration)));
    }

    fn snapshot(&mut self) -> Result<()> {
        let iteration = self.trainer.iteration;
        if self.saved_iteration.replace(iteration) != Some(iteration) {
            let history = self.trainer.gather_history()?;
            if self.trainer.job.is_root() {
                self.last_snapshot = Some(self.save(history)?);
            }
        }
        Ok(())
    }

    /// Returns the path of the weights. A signal can ask for a snapshot whose name an input or a read-only file has,
    /// and neither may be lost.
    fn save(&self, history: Vec<Vec<f32>>) -> Result<PathBuf> {
        let (prefix, iteration) = (&self.trainer.settings.snapshot_prefix, self.trainer.iteration);
        let is_taken = |path: &Path| {
            self.files.input_at(path).is_some()
                || path.metadata().is_ok_and(|file| file.is_file() && file.permissions().readonly())
        };
        let mut suffix = String::new();
        loop {
            let snapshot = Snapshot::at(prefix, iteration, &suffix);
            if !snapshot.paths().into_iter().any(is_taken) {
                return self.trainer.snapshot(&snapshot, history).map(|()| snapshot.weights);
            }
            // Before the first step, the snapshot that the run resumed from is still current.
            if let Some((_, resumed)) = self.resumed.as_ref().filter(|it| it.0 == iteration) {
                return Ok(resumed.weights.clone());
            }
            suffix += "_new";
        }
    }

    fn finish(self, options: &TrainOptions<'_>, farewell: &str) -> Result<Ending> {
        self.trainer.finish()?;
        if self.trainer.job.is_root() {
            if let Some(folder) = &options.dump {
                write_arrays(folder, &self.trainer.net().parameters()?)?;
            }
            info!("{farewell}");
        }
        let snapshot = self.last_snapshot;
        Ok(Ending { iteration: self.trainer.iteration, test_outputs: self.test_outputs, snapshot })
    }
}
