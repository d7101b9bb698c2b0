//! The options of a training run, and its progress and results.

use std::fmt;
use std::path::PathBuf;

use super::job::Join;
use crate::net::{Net, NetOptions};
use crate::report::Output;

/// How a run starts. Start from the default.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct TrainOptions<'a> {
    /// The level and the stages are only for the net that is trained.
    pub net: NetOptions,
    /// `.caffemodel` files to start from, in order, in place of those that the solver names.
    pub weights: Vec<PathBuf>,
    /// A `.solverstate` to go on from. On the same devices the run ends with the same bits as an
    /// unbroken one.
    pub resume: Option<PathBuf>,
    /// The folder that gets the final parameters, as `<layer>.<i>.npy`.
    pub dump: Option<PathBuf>,
    /// For a job of several processes. Only process 0 tests, logs and writes snapshots.
    pub join: Option<Join<'a>>,
}

/// Where a run stands, before a step or within a test.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The steps taken, counting those before a resume.
    pub iteration: u64,
    /// The solver's `max_iter`.
    pub iterations: u64,
    /// The last step's loss.
    pub loss: Option<f32>,
}

/// The observer's instruction to a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Go on.
    Continue,
    /// Take a snapshot, and go on.
    Snapshot,
    /// Take a snapshot, and end the run.
    Stop,
}

/// The end of a run.
#[derive(Debug)]
#[non_exhaustive]
pub struct Trained {
    /// The net that was trained, on the first device.
    pub net: Net,
    /// The steps taken, which are fewer than `max_iter` after [`Action::Stop`].
    pub iteration: u64,
    /// The mean outputs of the test nets in turn, if they were run after the last step.
    pub test_outputs: Vec<Output>,
    /// The `.caffemodel` of the last snapshot.
    pub snapshot: Option<PathBuf>,
}

impl fmt::Debug for TrainOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { net, weights, resume, dump, .. } = self;
        f.debug_struct("TrainOptions")
            .field("net", net)
            .field("weights", weights)
            .field("resume", resume)
            .field("dump", dump)
            .finish_non_exhaustive()
    }
}
