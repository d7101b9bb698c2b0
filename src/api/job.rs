//! Lowers addresses for accelerators that take a table of buffers and (index, offset) pairs.
//!
//! ```
//! use vaddr::job::{JobBuilder, Profile};
//! use vaddr::{Access, Device};
//!
//! let stream = Device::open("dmabuf")?.stream()?;
//! let (image, scores) = (stream.allocate::<u8>(4096)?, stream.allocate::<f32>(2)?);
//!
//! let mut builder = JobBuilder::new(Profile::VISCONTI_DNN);
//! let inputs = builder.regions([(&image + 256, 64), (&image + 1024, 64)], Access::Read);
//! let output = builder.range(&scores, 2, Access::Write);
//! let job = builder.lower(&stream)?;
//!
//! // Both allocations are in one block.
//! assert_eq!((job.table().len(), job.table()[0].access), (1, Access::ReadWrite));
//! assert_eq!(job.locations()[output].offset, 4096);
//! assert_eq!(job.encode()?.addresses[inputs], [0x1000, 0x4000]);
//! // Start the accelerator here, and wait for it.
//! job.finish();
//! # Ok::<(), vaddr::Error>(())
//! ```

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use super::device::Device;
use super::operand::Operand;
use super::stream::Stream;
use super::submit::Pin;
use crate::addr::{AsVPtr, bytes_of};
use crate::backend::RawHandle;
use crate::error::{Error, Result};
use crate::kernel::Access;
use crate::schedule::Operation;
use crate::space::BufferId;

pub use crate::backend::profile::{Encoded, Entry, Location, Profile};

/// A job of up to this many ranges is lowered without allocating.
const INLINE: usize = 16;

type List<T> = SmallVec<[T; INLINE]>;

/// Collects the ranges of a job. Nothing is checked before [`JobBuilder::lower`], which may be repeated.
#[derive(Clone, Debug)]
pub struct JobBuilder {
    profile: Profile,
    ranges: Vec<Operand>,
}

/// A lowered job. The job's memory stays in place, even if it is freed, until the job is finished or dropped.
///
/// The accelerator is no stream, so later calls do not wait for it. Until the job has ended, leave its outputs alone
/// and do not write its inputs.
#[must_use = "the table is good only while the job is held"]
pub struct Job {
    profile: Profile,
    table: List<Entry>,
    locations: List<Location>,
    pin: Pin,
    stream: Stream,
}

impl JobBuilder {
    /// A job with no ranges yet.
    pub fn new(profile: Profile) -> Self {
        Self { profile, ranges: Vec::new() }
    }

    /// Adds `len` elements, on which the accelerator does `access`. Returns their place in
    /// [`Job::locations`].
    pub fn range<P: AsVPtr>(&mut self, ptr: P, len: usize, access: Access) -> usize {
        let operand = Operand::new(ptr.as_vptr().addr(), bytes_of::<P::Element>(len), access);
        self.ranges.push(Operand { claims_block: true, ..operand });
        self.ranges.len() - 1
    }

    /// Adds a list of regions of interest, each a pointer and a number of elements. Returns their places.
    pub fn regions<P: AsVPtr>(
        &mut self,
        regions: impl IntoIterator<Item = (P, usize)>,
        access: Access,
    ) -> Range<usize> {
        let first = self.ranges.len();
        for (ptr, len) in regions {
            self.range(ptr, len, access);
        }
        first..self.ranges.len()
    }

    /// Checks each range in full, pins it, and waits for the stream and for all earlier work that conflicts.
    ///
    /// # Errors
    ///
    /// `TooLarge` beyond a limit of the profile, `Unsupported` with real pointers, a bad range (null even
    /// for a length of 0), or a failure of earlier work on the stream.
    pub fn lower(&self, stream: &Stream) -> Result<Job> {
        let device = stream.device();
        if device.0.heap.limits.has_real_pointers {
            return Err(Error::unsupported(format!(
                "{device} has real pointers, and no buffers to make a table of"
            )));
        }
        let (shared, timeline) = (stream.shared(), stream.timeline());
        let mut table = List::new();
        let mut locations = List::from_elem(Location { index: 0, offset: 0 }, self.ranges.len());
        let merge = |places: &[_], buffer: &dyn Fn(_) -> _| {
            self.tabulate(places, buffer, &mut table, &mut locations)
        };
        let pin = shared.pin_blocks(timeline, &self.ranges, blame_range, merge)?;
        let job = Job { profile: self.profile, table, locations, pin, stream: stream.clone() };
        shared.scheduler.sync(timeline)?;
        if shared.scheduler.has_damage() {
            // The pin claimed only blocks. An empty command on the ranges finds whether the job reads damage.
            shared
                .submit(timeline, &self.ranges, blame_range)?
                .enqueue(Operation::Ordering, |_, _| Ok(()))?;
            shared.scheduler.sync(timeline)?;
        }
        Ok(job)
    }

    /// Makes the table and the locations from each range's block and offset. Returns the table's blocks, each
    /// with whether it is written.
    #[inline]
    fn tabulate(
        &self,
        places: &[(BufferId, u64)],
        buffer: &dyn Fn(BufferId) -> RawHandle,
        table: &mut List<Entry>,
        locations: &mut [Location],
    ) -> Result<List<(BufferId, bool)>> {
        table.clear();
        let (mut blocks, mut later_blocks) = (List::<(BufferId, bool)>::new(), BTreeMap::new());
        for (position, (&(block, offset), &Operand { access, .. })) in
            places.iter().zip(&self.ranges).enumerate()
        {
            let index = match blocks.iter().take(INLINE).position(|earlier| earlier.0 == block) {
                Some(index) => index,
                None if blocks.len() < INLINE => blocks.len(),
                None => *later_blocks.entry(block).or_insert(blocks.len()),
            };
            let location = Location { index, offset };
            if !self.profile.admits(location) {
                return Err(blame_range(position, self.profile.refuse(location)));
            }
            match table.get_mut(index) {
                Some(entry) if entry.access != access => {
                    (entry.access, blocks[index].1) = (Access::ReadWrite, true)
                }
                Some(_) => {}
                None => {
                    blocks.push((block, access.writes()));
                    table.push(Entry { buffer: buffer(block), access });
                }
            }
            locations[position] = location;
        }
        Ok(blocks)
    }
}

fn blame_range(position: usize, error: Error) -> Error {
    error.context(format_args!("range {position}"))
}

impl Job {
    /// Each buffer that holds a range, once, in the order of first use.
    pub fn table(&self) -> &[Entry] {
        &self.table
    }

    /// Where each range starts, in the order added.
    pub fn locations(&self) -> &[Location] {
        &self.locations
    }

    /// The table and the locations in the profile's format.
    ///
    /// # Errors
    ///
    /// `Unsupported` if the profile has no format, or if the device's buffers are no file descriptors.
    pub fn encode(&self) -> Result<Encoded> {
        let (encoded, device) = (self.profile.encode(&self.table, &self.locations)?, self.device());
        if device.properties().descriptor_handles {
            Ok(encoded)
        } else {
            Err(Error::unsupported(format!("the buffers of {device} are no file descriptors")))
        }
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// Says that the accelerator no longer uses the memory, as dropping does.
    pub fn finish(self) {}
}

impl Drop for Job {
    fn drop(&mut self) {
        self.stream.shared().unpin(self.stream.timeline(), &self.pin);
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut job = f.debug_struct("Job");
        job.field("table", &self.table).field("locations", &self.locations).finish_non_exhaustive()
    }
}
