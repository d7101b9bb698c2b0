//! Training by stochastic gradient descent, on one device or many.

mod leader;
mod replica;
mod run;
mod settings;
mod snapshot;
mod team;

use std::path::Path;
use std::{fmt, thread};

use vaddr::{Device, Error, ErrorKind, Result};

pub use run::{Action, Progress, TrainOptions, Trained};
pub use team::Cluster;

use crate::files::proto::solver_parameter::SolverMode;
use crate::require;
use leader::Leader;
use replica::Replica;
use settings::Settings;
use team::{Failure, Member, Role};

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
        let (first, links) = Member::first_of(devices.len(), options.cluster)?;
        let (settings, net_options, size) = (&self.0, &options.net, first.size);
        thread::scope(|scope| {
            let mut others = Vec::new();
            for ((device, link), rank) in devices[1..].iter().zip(links).zip(first.rank + 1..) {
                let run = move || {
                    let member = Member { rank, size, role: Role::Other(link) };
                    follow(Replica::new(settings, net_options, device, member)?)
                };
                let thread = thread::Builder::new()
                    .name(format!("vaddr-train-{rank}"))
                    .spawn_scoped(scope, run);
                others.push(
                    thread
                        .map_err(|error| Error::new(ErrorKind::OutOfMemory, error.to_string()))?,
                );
            }
            let led = Replica::new(settings, net_options, &devices[0], first)
                .map_err(Failure::Own)
                .and_then(|replica| Leader::new(replica, &mut observe).run(&options));
            let mut trained = None;
            let mut ends = vec![led.map(|result| trained = Some(result))];
            for other in others {
                ends.push(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            let on = |device: &Device, error: Error| {
                if size > 1 { error.context(device) } else { error }
            };
            let mut peer_left = None;
            for (device, end) in devices.iter().zip(ends) {
                match end {
                    Ok(()) => {}
                    Err(Failure::Own(error)) => return Err(on(device, error)),
                    Err(Failure::PeerLeft) => peer_left = peer_left.or(Some(device)),
                }
            }
            let stopped = Error::new(ErrorKind::Execution, "another device has stopped");
            match peer_left {
                None => Ok(trained.expect("no device failed")),
                Some(device) => Err(on(device, stopped)),
            }
        })
    }
}

/// The loop of every device but a process's first.
fn follow(mut replica: Replica<'_>) -> Result<(), Failure> {
    replica.join()?;
    while replica.iteration < replica.settings.given.max_iter() as u64
        && !replica.agree_to_stop(false)?
    {
        replica.step()?;
    }
    Ok(replica.net.on.stream().sync()?)
}

impl fmt::Debug for Solver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Solver").field("net", &self.0.train.path).finish_non_exhaustive()
    }
}
