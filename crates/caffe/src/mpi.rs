//! The processes that `mpirun` started, as a [`Cluster`].

use std::fmt;

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::traits::{Communicator, CommunicatorCollectives};
use vaddr::Result;

use crate::invalid;
use crate::solver::Cluster;

/// MPI's world. Use it on the thread that made it.
///
/// Dropping it waits for the other processes, so after an error call [`Mpi::abort`].
pub struct Mpi(Universe);

impl Mpi {
    /// Initialises MPI.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the process has done so before.
    pub fn start() -> Result<Self> {
        let started = mpi::initialize_with_threading(Threading::Funneled);
        started
            .map(|(universe, _)| Self(universe))
            .ok_or_else(|| invalid("MPI has been started already"))
    }

    /// Ends every process of the job with this exit code.
    pub fn abort(&self, code: i32) -> ! {
        self.0.world().abort(code)
    }
}

impl Cluster for Mpi {
    fn rank(&self) -> usize {
        self.0.world().rank() as usize
    }

    fn size(&self) -> usize {
        self.0.world().size() as usize
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        // In parts, since the call needs a copy of the values that it sends.
        for part in values.chunks_mut(1 << 20) {
            self.0.world().all_reduce_into(&part.to_vec()[..], part, SystemOperation::sum());
        }
        Ok(())
    }
}

impl fmt::Debug for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mpi(rank {} of {})", self.rank(), self.size())
    }
}
