//! Snapshots: a `.caffemodel`, and the `.solverstate` that a run resumes from. The state holds a hash of the weights' file,
//! since names do not show which files belong together.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use log::{info, warn};
use sha2::{Digest, Sha256};
use vaddr::{Error, ErrorKind, Result};

use super::settings::{Settings, is_due};
use super::trainer::Trainer;
use crate::files::proto::SolverState;
use crate::files::{
    MAX_BINARY_BYTES, Outputs, blob_of, encode, folder_of, in_file, path_of, read_binary,
    read_bytes, values_of,
};
use crate::require;

/// The two files of a snapshot.
#[derive(Clone)]
pub struct Snapshot {
    pub weights: PathBuf,
    pub state: PathBuf,
}

/// A snapshot that a run resumes from.
pub struct Restored {
    pub snapshot: Snapshot,
    /// Whether the state's hash shows that the weights are not its own.
    is_mixed_up: bool,
}

impl Snapshot {
    /// `suffix` follows the iteration.
    pub fn at(prefix: &Path, iteration: u64, suffix: &str) -> Self {
        let [weights, state] = ["caffemodel", "solverstate"].map(|extension| {
            let mut path = prefix.as_os_str().to_owned();
            path.push(format!("_iter_{iteration}{suffix}.{extension}"));
            path.into()
        });
        Self { weights, state }
    }

    /// The iterations in the names of the files that lie where snapshots go.
    fn existing(prefix: &Path) -> impl Iterator<Item = u64> + use<> {
        let files = folder_of(&Self::at(prefix, 0, "").state).read_dir().into_iter().flatten();
        files.flatten().filter_map(|file| {
            file.path().file_stem()?.to_string_lossy().rsplit_once("_iter_")?.1.parse().ok()
        })
    }

    /// The snapshots between `start` and the end that the solver asks for, and that may meet an existing file.
    pub fn at_risk(settings: &Settings, start: u64) -> impl Iterator<Item = Self> {
        let (given, end) = (&settings.given, settings.given.max_iter() as u64);
        let is_planned = move |&iteration: &u64| {
            (start < iteration && iteration <= end && is_due(iteration, given.snapshot()))
                || (iteration == end && start < end && given.snapshot_after_train())
        };
        let iterations = BTreeSet::from_iter(Self::existing(&settings.snapshot_prefix));
        let planned = iterations.into_iter().filter(is_planned);
        planned.map(|iteration| Self::at(&settings.snapshot_prefix, iteration, ""))
    }

    pub fn paths(&self) -> [&Path; 2] {
        [&self.weights, &self.state]
    }

    /// The files that a state may have to be loaded with, best first: the one with its own name, as in a pair that was
    /// renamed; the one that it names, beside it, as in a pair that was moved; and the one that it names.
    fn candidates(path: &Path, state: &SolverState) -> [PathBuf; 3] {
        let named = path_of(state.learned_net());
        let beside = path.with_file_name(named.file_name().unwrap_or_default());
        [path.with_extension("caffemodel"), beside, named]
    }

    /// The weights that resuming from `path` may read.
    pub fn weights_near(path: &Path) -> Vec<PathBuf> {
        let state = read_binary(path, ".solverstate");
        state.map_or(Vec::new(), |state| Self::candidates(path, &state).into())
    }
}

impl Restored {
    fn find(path: &Path, state: &SolverState) -> Result<Self> {
        let candidates = Snapshot::candidates(path, state);
        let [twin, _, named] = &candidates;
        let mut present = candidates.iter().filter(|file| file.is_file()).peekable();
        let Some(&first) = present.peek() else {
            return Err(Error::new(
                ErrorKind::Io,
                format!("its weights are missing: there is no {twin:?} and no {named:?}"),
            ));
        };
        let restored = |weights: &Path, is_mixed_up| {
            let snapshot = Snapshot { weights: weights.into(), state: path.into() };
            Ok(Self { snapshot, is_mixed_up })
        };
        let Some(wanted) = &state.weights_sha256 else {
            if twin.file_name() != named.file_name() {
                warn!(
                    "{} was saved with {}, and has no hash of it; taking {}",
                    path.display(),
                    named.display(),
                    first.display()
                );
            }
            return restored(first, false);
        };
        for file in present {
            let bytes = read_bytes(file, MAX_BINARY_BYTES).map_err(in_file(file))?;
            if Sha256::digest(bytes)[..] == wanted[..] {
                return restored(file, false);
            }
        }
        restored(first, true)
    }

    /// Call this after loading the weights, whose errors say more about a file that is damaged or another net's.
    pub fn check_pair(&self) -> Result<()> {
        let Snapshot { weights, state } = &self.snapshot;
        require!(
            !self.is_mixed_up,
            "{}: it was saved with other weights than {}, which has been replaced or changed; \
            put its own weights beside it as {}, or start a new run from the weights alone",
            state.display(),
            weights.display(),
            state.with_extension("caffemodel").display()
        );
        Ok(())
    }
}

impl Trainer<'_> {
    /// Both files are whole before either gets its name. The weights get theirs first, so a state never lacks them.
    pub fn snapshot(
        &self,
        Snapshot { weights, state }: &Snapshot,
        history: Vec<Vec<f32>>,
    ) -> Result<()> {
        let mut outputs = Outputs::default();
        info!("Snapshotting to binary proto file {}", weights.display());
        let weights_sha256 = {
            let bytes = encode(&self.net().with_weights()?).map_err(in_file(weights))?;
            outputs.write(weights, &bytes)?;
            Some(Sha256::digest(bytes).to_vec())
        };
        info!("Snapshotting solver state to binary proto file {}", state.display());
        let parameters = history.into_iter().zip(self.net().layout().iter().cycle());
        let history =
            parameters.map(|(values, parameter)| blob_of(&parameter.shape, values)).collect();
        let ours =
            SolverState { seed: Some(self.net().pass.seed), weights_sha256, ..Default::default() };
        let caffes = SolverState {
            iter: Some(self.iteration as i32),
            learned_net: Some(weights.as_os_str().as_encoded_bytes().to_vec()),
            history,
            current_step: Some(
                self.iteration.checked_sub(1).map_or(0, |last| self.settings.steps_taken(last)),
            ),
            ..Default::default()
        };
        // Protobuf merges messages that are joined. With our fields first, a state that is cut off cannot pass for Caffe's.
        let mut bytes = encode(&ours)?;
        bytes.append(&mut encode(&caffes).map_err(in_file(state))?);
        outputs.write(state, &bytes)?;
        outputs.commit()
    }

    /// Takes the iteration, the history and the seed, and finds the weights.
    pub fn restore(&mut self, path: &Path) -> Result<Restored> {
        let state: SolverState = read_binary(path, ".solverstate")?;
        let mut restore = || {
            let (parameters, stored, method) =
                (self.net().layout(), state.history.len(), self.settings.method);
            require!(
                state.iter >= Some(0) && state.learned_net.is_some(),
                "it has no iteration or no weights, so it is truncated or no .solverstate file"
            );
            require!(
                state.weights_sha256.is_none() || state.current_step.is_some(),
                "it is truncated"
            );
            require!(
                stored == method.histories * parameters.len(),
                "it has {stored} arrays of history, and {} keeps {} for each of the net's {} parameters",
                method.name,
                method.histories,
                parameters.len()
            );
            let values = state.history.iter().zip(parameters.iter().cycle()).enumerate().map(
                |(i, (history, parameter))| {
                    values_of(history, &parameter.shape)
                        .map(Vec::from)
                        .map_err(|error| error.context(format_args!("history {i}")))
                },
            );
            self.restored = values.collect::<Result<_>>()?;
            self.iteration = state.iter() as u64;
            self.team.nets[0].pass.seed = state.seed.unwrap_or(self.net().pass.seed);
            Restored::find(path, &state)
        };
        restore().map_err(in_file(path))
    }
}
