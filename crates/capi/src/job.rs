//! Lowering addresses to a table of buffers.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use vaddr::job::{Encoded, Job, JobBuilder, Profile};
use vaddr::{Access, Error, VAddr};

use crate::kernel::{VADDR_ARG_READ, VADDR_ARG_READ_WRITE, VADDR_ARG_WRITE, access_mode};
use crate::status::{array, produce, release, required};
use crate::stream::{count, stream_of, vaddr_stream};
use crate::vaddr_t;

/// The limits are those in the struct, and there is no encoding.
pub const VADDR_PROFILE_CUSTOM: u32 = 0;
/// Toshiba Visconti: 16 buffers, and offsets below 256 MiB.
pub const VADDR_PROFILE_VISCONTI: u32 = 1;
/// Visconti's DNN unit: 15 buffers.
pub const VADDR_PROFILE_VISCONTI_DNN: u32 = 2;

/// The limits on the memory that an accelerator can address in one job.
#[repr(C)]
pub struct vaddr_profile {
    /// One of VADDR_PROFILE_*. Only VADDR_PROFILE_CUSTOM reads the other fields.
    pub kind: u32,
    pub max_buffers: u32,
    pub max_offset: u64,
}

/// A range of a job. A list of regions of interest is a run of these.
#[repr(C)]
pub struct vaddr_job_range {
    pub addr: vaddr_t,
    pub bytes: u64,
    /// The accelerator's access: VADDR_ARG_READ, VADDR_ARG_WRITE or VADDR_ARG_READ_WRITE.
    pub access: u32,
}

/// A buffer in a job's table.
#[repr(C)]
pub struct vaddr_job_entry {
    /// A file descriptor on a dmabuf device, a cl_mem on OpenCL.
    pub buffer: u64,
    /// The combined access of its ranges.
    pub access: u32,
}

/// Where a range starts.
#[repr(C)]
pub struct vaddr_job_location {
    /// The index of the range's buffer in the table.
    pub index: usize,
    pub offset: u64,
}

/// A job's table, and a location for each range. Valid until the job is destroyed.
#[repr(C)]
pub struct vaddr_job_layout {
    pub table: *const vaddr_job_entry,
    pub table_count: usize,
    pub locations: *const vaddr_job_location,
    pub location_count: usize,
}

/// The same in the profile's format. Valid until the job is destroyed.
#[repr(C)]
pub struct vaddr_job_encoded {
    pub table: *const u8,
    pub table_bytes: usize,
    pub addresses: *const u32,
    pub address_count: usize,
}

/// Keeps the memory of an accelerator's job in place.
pub struct vaddr_job {
    job: Job,
    table: Vec<vaddr_job_entry>,
    locations: Vec<vaddr_job_location>,
    encoded: OnceLock<vaddr::Result<Encoded>>,
}

fn profile_of(profile: &vaddr_profile) -> vaddr::Result<Profile> {
    match profile.kind {
        VADDR_PROFILE_CUSTOM => Ok(Profile::new(profile.max_buffers as usize, profile.max_offset)),
        VADDR_PROFILE_VISCONTI => Ok(Profile::VISCONTI),
        VADDR_PROFILE_VISCONTI_DNN => Ok(Profile::VISCONTI_DNN),
        other => Err(Error::invalid(format!("{other} is no kind of profile"))),
    }
}

/// Checks each range in full, pins it, waits for the earlier work on it, and merges the ranges of one
/// buffer into one entry. The device must have pseudo-pointers. `profile` may be NULL for no limits.
/// Later calls do not wait for the accelerator, so keep them off the job's ranges until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_job_create(
    stream: Option<&vaddr_stream>,
    profile: Option<&vaddr_profile>,
    range_count: usize,
    ranges: *const vaddr_job_range,
    out: Option<&mut MaybeUninit<Box<vaddr_job>>>,
) -> c_int {
    produce(out, || {
        let mut builder = JobBuilder::new(profile.map_or(Ok(Profile::UNLIMITED), profile_of)?);
        // SAFETY: the caller vouches for the array.
        let ranges = unsafe { &*array(ranges, range_count as u64, "ranges")? };
        for (index, range) in ranges.iter().enumerate() {
            let access = access_mode(range.access);
            let access = access.map_err(|error| error.context(format_args!("range {index}")))?;
            builder.range(VAddr::new(range.addr), count(range.bytes)?, access);
        }
        let job = builder.lower(stream_of(stream)?)?;
        let table = job.table().iter().map(|entry| vaddr_job_entry {
            buffer: entry.buffer.0,
            access: match entry.access {
                Access::Read => VADDR_ARG_READ,
                Access::Write => VADDR_ARG_WRITE,
                Access::ReadWrite => VADDR_ARG_READ_WRITE,
            },
        });
        let locations = job.locations().iter();
        let locations =
            locations.map(|at| vaddr_job_location { index: at.index, offset: at.offset });
        let (table, locations) = (table.collect(), locations.collect());
        Ok(Box::new(vaddr_job { job, table, locations, encoded: OnceLock::new() }))
    })
}

/// The table, and where each range is in it.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_job_describe(
    job: Option<&vaddr_job>,
    out: Option<&mut MaybeUninit<vaddr_job_layout>>,
) -> c_int {
    produce(out, || {
        let vaddr_job { table, locations, .. } = required(job, "job")?;
        Ok(vaddr_job_layout {
            table: table.as_ptr(),
            table_count: table.len(),
            locations: locations.as_ptr(),
            location_count: locations.len(),
        })
    })
}

/// The bytes that a Visconti driver takes: 12 for each entry, and a word for each range.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_job_encode(
    job: Option<&vaddr_job>,
    out: Option<&mut MaybeUninit<vaddr_job_encoded>>,
) -> c_int {
    produce(out, || {
        let vaddr_job { job, encoded, .. } = required(job, "job")?;
        let Encoded { table, addresses, .. } =
            encoded.get_or_init(|| job.encode()).as_ref().map_err(Clone::clone)?;
        Ok(vaddr_job_encoded {
            table: table.as_ptr(),
            table_bytes: table.len(),
            addresses: addresses.as_ptr(),
            address_count: addresses.len(),
        })
    })
}

/// Finishes the job. The accelerator must have ended, or been stopped.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_job_destroy(job: Option<Box<vaddr_job>>) -> c_int {
    release(job)
}
