//! The processes of a job, this one's place among them, and the host's values that they exchange.

use bytemuck::Pod;
use vaddr::{Device, Group, Reduce, Reducible, Result, Stream, VPtr};

/// Makes a group of this process's streams and those of the job's other processes, as [`Group::with_transport`] does.
pub type Join<'a> = &'a dyn Fn(&[Stream]) -> Result<Group>;

/// The most values that pass through the device at once.
const CARRIED_LEN: usize = 64 << 10;

pub struct Job<'a> {
    pub join: Option<Join<'a>>,
    /// One stream of each process. It is a group apart, so that a step's loss does not wait behind the gradients.
    messenger: Option<(Group, Stream)>,
    /// The devices of the processes before this one.
    pub devices_before: u64,
    pub devices: u64,
}

impl<'a> Job<'a> {
    pub fn join(join: Option<Join<'a>>, devices: &[Device]) -> Result<Self> {
        let mut job =
            Self { join, messenger: None, devices_before: 0, devices: devices.len() as u64 };
        if let Some(join) = join {
            let stream = devices[0].stream()?;
            let group = join(std::slice::from_ref(&stream))?;
            let (process, mut counts) = (group.local_ranks().start, vec![0; group.size()]);
            counts[process] = job.devices;
            job.messenger = Some((group, stream));
            job.sum(&mut counts)?;
            (job.devices_before, job.devices) =
                (counts[..process].iter().sum(), counts.iter().sum());
        }
        Ok(job)
    }

    pub fn is_root(&self) -> bool {
        self.devices_before == 0
    }

    /// Replaces each value by its sum over all processes.
    pub fn sum<T: Reducible>(&self, values: &mut [T]) -> Result<()> {
        self.carry(values, |group, values, len| group.all_reduce(&[values], len, Reduce::Sum))
    }

    /// Replaces the values by the root's.
    pub fn share<T: Pod>(&self, values: &mut [T]) -> Result<()> {
        self.carry(values, |group, values, len| group.broadcast(&[values], len, 0))
    }

    /// The root's number.
    pub fn share_number(&self, mut number: u64) -> Result<u64> {
        self.share(std::slice::from_mut(&mut number)).map(|()| number)
    }

    fn carry<T: Pod>(
        &self,
        values: &mut [T],
        collective: fn(&Group, VPtr<T>, usize) -> Result<()>,
    ) -> Result<()> {
        let Some((group, stream)) = &self.messenger else { return Ok(()) };
        values.chunks_mut(CARRIED_LEN).try_for_each(|part| {
            let copy = stream.upload(part)?;
            collective(group, copy.ptr(), part.len()).and_then(|()| stream.read(part, &copy))
        })
    }
}
