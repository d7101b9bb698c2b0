//! MPI as a transport.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Once;

use ::mpi::environment::{Threading, threading_support};
use ::mpi::ffi;
use ::mpi::topology::{Communicator, SimpleCommunicator};
use ::mpi::traits::AsRaw;

use super::link::leave_all;
use super::transport::Transport;
use crate::error::{Error, Result};

/// MPI's errors end the job, so no call here needs to look at a status.
pub(in crate::api::group) struct Mpi {
    /// A duplicate, so that the user's own messages stay apart.
    communicator: SimpleCommunicator,
    requests: Vec<ffi::MPI_Request>,
}

// SAFETY: a group passes it to another thread only with `MPI_THREAD_MULTIPLE`, where any thread may use any handle.
unsafe impl Send for Mpi {}

/// `MPI_Finalize` first deletes the attributes of `MPI_COMM_SELF`, and so calls this while MPI still works.
unsafe extern "C" fn at_finalize(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
) -> c_int {
    leave_all();
    0
}

unsafe extern "C" fn copy_nothing(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    is_copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes a place for the flag.
    unsafe { is_copied.write(0) };
    0
}

impl Mpi {
    pub fn new(communicator: &impl Communicator) -> Self {
        static HOOKED: Once = Once::new();
        let (communicator, mut key) = (communicator.duplicate(), 0);
        // SAFETY: MPI is running, since there is a communicator, and the functions have the types that it asks for.
        unsafe {
            ffi::MPI_Comm_set_errhandler(communicator.as_raw(), ffi::RSMPI_ERRORS_ARE_FATAL);
            HOOKED.call_once(|| {
                ffi::MPI_Comm_create_keyval(
                    Some(copy_nothing),
                    Some(at_finalize),
                    &mut key,
                    null_mut(),
                );
                ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, null_mut());
            });
        }
        Self { communicator, requests: Vec::new() }
    }

    fn start(
        &mut self,
        call: impl FnOnce(ffi::MPI_Comm, *mut ffi::MPI_Request) -> c_int,
    ) -> Result<()> {
        let mut request = MaybeUninit::uninit();
        call(self.communicator.as_raw(), request.as_mut_ptr());
        // SAFETY: the call has written it, or has ended the job.
        self.requests.push(unsafe { request.assume_init() });
        Ok(())
    }
}

impl Transport for Mpi {
    fn rank(&self) -> usize {
        self.communicator.rank() as usize
    }

    fn size(&self) -> usize {
        self.communicator.size() as usize
    }

    fn check(&self) -> Result<()> {
        let level = match threading_support() {
            Threading::Multiple => return Ok(()),
            Threading::Serialized => "SERIALIZED",
            Threading::Funneled => "FUNNELED",
            Threading::Single => "SINGLE",
        };
        Err(Error::unsupported(format!(
            "a group needs MPI_THREAD_MULTIPLE, and MPI was started with MPI_THREAD_{level}"
        )))
    }

    unsafe fn send(&mut self, to: usize, bytes: *const [u8]) -> Result<()> {
        let (start, len) = (bytes.cast(), bytes.len() as c_int);
        // SAFETY: the caller vouches for the bytes.
        self.start(|communicator, request| unsafe {
            ffi::MPI_Isend(start, len, ffi::RSMPI_UINT8_T, to as c_int, 0, communicator, request)
        })
    }

    unsafe fn receive(&mut self, from: usize, bytes: *mut [u8]) -> Result<()> {
        let (start, len) = (bytes.cast(), bytes.len() as c_int);
        // SAFETY: the caller vouches for the bytes.
        self.start(|communicator, request| unsafe {
            ffi::MPI_Irecv(start, len, ffi::RSMPI_UINT8_T, from as c_int, 0, communicator, request)
        })
    }

    fn is_done(&mut self) -> Result<bool> {
        let (count, mut is_done) = (self.requests.len() as c_int, 0);
        // SAFETY: the requests are live.
        unsafe {
            ffi::MPI_Testall(
                count,
                self.requests.as_mut_ptr(),
                &mut is_done,
                ffi::RSMPI_STATUSES_IGNORE,
            )
        };
        if is_done != 0 {
            self.requests.clear();
        }
        Ok(is_done != 0)
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        // SAFETY: the requests are live. MPI completes them by itself, and keeps the communicator until then.
        self.requests.iter_mut().for_each(|request| _ = unsafe { ffi::MPI_Request_free(request) });
    }
}
