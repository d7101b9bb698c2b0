//! Snapshots: a `.caffemodel`, and the `.solverstate` that a run resumes from.

use std::path::{Path, PathBuf};

use log::info;
use vaddr::Result;

use super::replica::Replica;
use crate::files::proto::SolverState;
use crate::files::{blob_of, folder_of, in_file, read_binary, values_of, write_binary};
use crate::require;

impl Replica<'_> {
    pub fn snapshot_path(&self, extension: &str) -> PathBuf {
        let mut path = self.settings.snapshot_prefix.clone().into_os_string();
        path.push(format!("_iter_{}.{extension}", self.iteration));
        path.into()
    }

    /// Returns the path of the weights. They are written first, so a state never lacks them.
    pub fn snapshot(&self) -> Result<PathBuf> {
        let [weights, path] =
            ["caffemodel", "solverstate"].map(|extension| self.snapshot_path(extension));
        info!("Snapshotting to binary proto file {}", weights.display());
        self.net.save_weights(&weights)?;
        info!("Snapshotting solver state to binary proto file {}", path.display());
        let history = self.net.flat_parameters().1.iter().map(|parameter| {
            let velocity = self
                .net
                .on
                .stream()
                .read_vec(&self.velocity + parameter.offset, parameter.shape.count(..))?;
            Ok(blob_of(&parameter.shape, velocity))
        });
        let state = SolverState {
            iter: Some(self.iteration as i32),
            learned_net: Some(weights.to_string_lossy().into_owned()),
            history: history.collect::<Result<_>>()?,
            current_step: Some(
                self.iteration.checked_sub(1).map_or(0, |last| self.settings.steps_taken(last)),
            ),
            seed: Some(self.net.pass.seed),
        };
        write_binary(&path, &state).map(|()| weights)
    }

    /// Takes the iteration, the velocity and the seed, and returns the path of the weights.
    pub fn restore(&mut self, path: &Path) -> Result<PathBuf> {
        let state: SolverState = read_binary(path, ".solverstate")?;
        let mut restore = || {
            let (parameters, stored) = (self.net.flat_parameters().1, state.history.len());
            require!(
                state.iter >= Some(0) && state.learned_net.is_some(),
                "it has no iteration or no weights, so it is truncated or no .solverstate file"
            );
            require!(
                stored == parameters.len(),
                "it has the history of {stored} parameters, and the net has {}",
                parameters.len()
            );
            for (i, (parameter, history)) in parameters.iter().zip(&state.history).enumerate() {
                let velocity = values_of(history, &parameter.shape)
                    .map_err(|error| error.context(format_args!("history {i}")))?;
                self.net.on.stream().write(&self.velocity + parameter.offset, &velocity)?;
            }
            self.iteration = state.iter() as u64;
            self.net.pass.seed = state.seed.unwrap_or(self.net.pass.seed);
            Ok(())
        };
        restore().map_err(in_file(path))?;
        // The pair may have been moved, and the stored path may then lead to another run's file.
        let named = Path::new(state.learned_net());
        let beside = folder_of(path).join(named.file_name().unwrap_or_default());
        Ok(if beside.is_file() { beside } else { named.to_owned() })
    }
}
