//! The MPI library that mpi4py has loaded, as a transport.
//!
//! The streams' threads call MPI directly, since through mpi4py each poll would wait for the interpreter's lock. A handle is an
//! `int` or a pointer, depending on the library. Either travels in one register, and fits the start of a zeroed word.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;
use vaddr::{Error, Result, Transport};

type Handle = usize;
type Start =
    unsafe extern "C" fn(*mut c_void, c_int, Handle, c_int, c_int, Handle, *mut Handle) -> c_int;
type Test = unsafe extern "C" fn(*mut Handle, *mut c_int, *mut Status) -> c_int;
type Free = unsafe extern "C" fn(*mut Handle) -> c_int;

/// Larger than any library's `MPI_Status`.
type Status = [u64; 16];

/// `Link` of `python/vaddr/_mpi.py`.
#[derive(FromPyObject)]
struct Link {
    communicator: Handle,
    byte: Handle,
    rank: usize,
    size: usize,
    refusal: Option<String>,
    functions: [usize; 5],
}

struct Functions {
    send: Start,
    receive: Start,
    test: Test,
    free_request: Free,
    free_communicator: Free,
}

/// MPI's errors end the job, so no call here needs to look at a status.
pub struct Mpi {
    link: Link,
    requests: Vec<Handle>,
    functions: Functions,
}

impl Mpi {
    pub fn new(communicator: &Bound<'_, PyAny>) -> PyResult<Self> {
        let module = communicator.py().import("vaddr._mpi")?;
        let link: Link = module.call_method1("link", (communicator,))?.extract()?;
        let [send, receive, test, free_request, free_communicator] = link.functions;
        // SAFETY: these are the addresses of MPI's functions of such types.
        let functions = unsafe {
            use std::mem::transmute;
            Functions {
                send: transmute::<usize, Start>(send),
                receive: transmute::<usize, Start>(receive),
                test: transmute::<usize, Test>(test),
                free_request: transmute::<usize, Free>(free_request),
                free_communicator: transmute::<usize, Free>(free_communicator),
            }
        };
        Ok(Self { link, requests: Vec::new(), functions })
    }

    /// # Safety
    ///
    /// As [`Transport::send`] or [`Transport::receive`].
    unsafe fn start(&mut self, start: Start, process: usize, bytes: *mut [u8]) -> Result<()> {
        let (Link { communicator, byte, .. }, mut request) = (&self.link, 0);
        // SAFETY: the caller vouches for the bytes, and the handles are live.
        unsafe {
            start(
                bytes.cast(),
                bytes.len() as c_int,
                *byte,
                process as c_int,
                0,
                *communicator,
                &mut request,
            )
        };
        self.requests.push(request);
        Ok(())
    }
}

impl Transport for Mpi {
    fn rank(&self) -> usize {
        self.link.rank
    }

    fn size(&self) -> usize {
        self.link.size
    }

    fn check(&self) -> Result<()> {
        self.link.refusal.as_ref().map_or(Ok(()), |reason| Err(Error::unsupported(reason)))
    }

    unsafe fn send(&mut self, to: usize, bytes: *const [u8]) -> Result<()> {
        // SAFETY: the caller's promises are passed on, and MPI only reads the bytes.
        unsafe { self.start(self.functions.send, to, bytes.cast_mut()) }
    }

    unsafe fn receive(&mut self, from: usize, bytes: *mut [u8]) -> Result<()> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.start(self.functions.receive, from, bytes) }
    }

    fn is_done(&mut self) -> Result<bool> {
        while let Some(request) = self.requests.last_mut() {
            let mut is_done = 0;
            // SAFETY: the request is live, and the status has room.
            unsafe { (self.functions.test)(request, &mut is_done, &mut Status::default()) };
            if is_done == 0 {
                return Ok(false);
            }
            self.requests.pop();
        }
        Ok(true)
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        let Functions { free_request, free_communicator, .. } = self.functions;
        // SAFETY: the handles are live, and ours. MPI completes the requests by itself, and keeps the communicator until then.
        unsafe {
            self.requests.iter_mut().for_each(|request| _ = free_request(request));
            free_communicator(&mut self.link.communicator);
        }
    }
}
