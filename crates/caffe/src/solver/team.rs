//! Sums over all the devices of a job.
//!
//! Each device has a thread. The first adds up what the others send, always in one order, and sends the
//! total back. A thread that ends drops its channels, so no other waits for it in vain.

use std::sync::mpsc::{Receiver, Sender, channel};

use vaddr::{Error, Result};

/// The processes of a job that spans several machines. All call the same methods in the same order.
pub trait Cluster {
    /// This process's number, from 0. Only process 0 tests, logs and writes snapshots.
    fn rank(&self) -> usize;

    /// How many processes there are.
    fn size(&self) -> usize;

    /// Replaces each value by its sum over all processes, which must be the same in all.
    fn sum(&self, values: &mut [f32]) -> Result<()>;
}

pub struct Link {
    to: Sender<Vec<f32>>,
    from: Receiver<Vec<f32>>,
}

pub enum Role<'a> {
    First { others: Vec<Link>, cluster: Option<&'a dyn Cluster> },
    Other(Link),
}

/// One device's place in the job.
pub struct Member<'a> {
    pub rank: u64,
    pub size: u64,
    pub role: Role<'a>,
}

/// Why a device's thread ended early.
pub enum Failure {
    Own(Error),
    /// Another device's thread has ended, and its failure is the one to report.
    PeerLeft,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Own(error)
    }
}

fn peer_left<E>(_: E) -> Failure {
    Failure::PeerLeft
}

impl<'a> Member<'a> {
    /// The first member for this process's `devices`, and the links of the others.
    pub fn first_of(devices: usize, cluster: Option<&'a dyn Cluster>) -> Result<(Self, Vec<Link>)> {
        let (process, mut counts) =
            cluster.map_or((0, vec![0.0]), |all| (all.rank(), vec![0.0; all.size()]));
        counts[process] = devices as f32;
        cluster.map_or(Ok(()), |cluster| cluster.sum(&mut counts))?;
        let [rank, size] =
            [&counts[..process], &counts].map(|counts| counts.iter().sum::<f32>() as u64);
        let linked = |_| {
            let ((to_other, from_first), (to_first, from_other)) = (channel(), channel());
            (Link { to: to_other, from: from_other }, Link { to: to_first, from: from_first })
        };
        let (others, links) = (1..devices).map(linked).unzip();
        Ok((Self { rank, size, role: Role::First { others, cluster } }, links))
    }

    pub fn is_root(&self) -> bool {
        self.rank == 0
    }

    /// Replaces each value by its sum over all members.
    pub fn sum(&self, values: &mut Vec<f32>) -> Result<(), Failure> {
        match &self.role {
            Role::Other(first) => {
                first.to.send(std::mem::take(values)).map_err(peer_left)?;
                *values = first.from.recv().map_err(peer_left)?;
                Ok(())
            }
            Role::First { others, cluster } => {
                let mut buffers = Vec::new();
                for other in others {
                    let theirs = other.from.recv().map_err(peer_left)?;
                    values.iter_mut().zip(&theirs).for_each(|(sum, value)| *sum += value);
                    buffers.push(theirs);
                }
                cluster.map_or(Ok(()), |cluster| cluster.sum(values))?;
                others.iter().zip(buffers).try_for_each(|(other, mut theirs)| {
                    theirs.copy_from_slice(values);
                    other.to.send(theirs).map_err(peer_left)
                })
            }
        }
    }

    /// The root's values, exactly.
    pub fn share(&self, values: &mut Vec<f32>) -> Result<(), Failure> {
        if !self.is_root() {
            // Adding this changes no number, not even a zero's sign.
            values.fill(-0.0);
        }
        self.sum(values)
    }

    /// The root's number.
    pub fn share_number(&self, number: u64) -> Result<u64, Failure> {
        let mut bytes = number.to_le_bytes().map(f32::from).to_vec();
        self.share(&mut bytes)?;
        Ok(u64::from_le_bytes(std::array::from_fn(|i| bytes[i] as u8)))
    }
}
