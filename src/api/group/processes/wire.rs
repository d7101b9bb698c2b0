//! Rounds of messages between the processes.
//!
//! Every exchange opens with a round of headers, in which each process tells all others what it asks for, or that it has failed or
//! left. All then see the same headers, so either all send their data or none does.

use std::sync::atomic::AtomicU8;
use std::time::{Duration, Instant};

use super::transport::Transport;
use crate::backend::callback::catching;
use crate::error::{Error, ErrorKind, Result};

/// A kind, and a text that is cut or filled with zeros. Open MPI's send of any more waits for the receiver, which may have left.
const HEADER_BYTES: usize = 256;

const LEFT: u8 = 0;
const READY: u8 = 1;
const FAILED: u8 = 2;

static FAREWELL: [u8; HEADER_BYTES] = [LEFT; HEADER_BYTES];

/// Takes the headers that arrive after this process has left. Nothing reads it.
static UNREAD: [AtomicU8; HEADER_BYTES] = [const { AtomicU8::new(0) }; HEADER_BYTES];

/// A peer that is this late is busy with something else, so the wait goes on by sleeping and leaves the core to kernels.
const EAGER_WAIT: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(100);

pub(super) struct Wire {
    /// The transport, or why the group has ended.
    transport: Result<Box<dyn Transport>>,
    pub rank: usize,
    pub size: usize,
}

fn header(kind: u8, text: &str) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    header.iter_mut().zip([kind].into_iter().chain(text.bytes())).for_each(|(to, byte)| *to = byte);
    header
}

fn text_of(header: &[u8; HEADER_BYTES]) -> String {
    String::from_utf8_lossy(&header[1..]).trim_end_matches('\0').to_owned()
}

impl Wire {
    pub fn new(transport: Box<dyn Transport>) -> Result<Self> {
        let (rank, size) = (transport.rank(), transport.size());
        if rank >= size {
            return Err(Error::invalid(format!("a job of {size} processes has no process {rank}")));
        }
        Ok(Self { transport: Ok(transport), rank, size })
    }

    /// Sends and receives messages, each with its process, and waits for them. Empty ones and those of this process are left out.
    pub fn round<'a>(
        &mut self,
        sends: impl IntoIterator<Item = (usize, &'a [u8])>,
        receives: impl IntoIterator<Item = (usize, &'a mut [u8])>,
    ) -> Result<()> {
        let transport = self.transport.as_mut().map_err(|ended| ended.clone())?;
        let travels = |process: usize, bytes: &[u8]| process != self.rank && !bytes.is_empty();
        let outcome = catching("a transport", || {
            for (from, bytes) in receives.into_iter().filter(|it| travels(it.0, it.1)) {
                // SAFETY: the bytes are borrowed until the wait below has ended, or a call has failed.
                unsafe { transport.receive(from, bytes) }?;
            }
            for (to, bytes) in sends.into_iter().filter(|it| travels(it.0, it.1)) {
                // SAFETY: as above.
                unsafe { transport.send(to, bytes) }?;
            }
            let start = Instant::now();
            while !transport.is_done()? {
                if start.elapsed() < EAGER_WAIT {
                    std::thread::yield_now();
                } else {
                    std::thread::sleep(NAP);
                }
            }
            Ok(())
        });
        outcome.inspect_err(|error| self.transport = Err(error.clone()))
    }

    /// Tells all processes this one's text or failure. Returns their texts in order, or the first failure.
    pub fn poll(&mut self, own: Result<&str>) -> Result<Vec<String>> {
        let ours = match &own {
            Ok(text) => header(READY, text),
            Err(error) => header(FAILED, &error.to_string()),
        };
        let mut headers = vec![ours; self.size];
        let sends = (0..self.size).map(|process| (process, &ours[..]));
        self.round(sends, headers.iter_mut().map(|header| &mut header[..]).enumerate())?;
        let find = |kind: u8| headers.iter().position(|header| header[0] == kind);
        if let Some(process) = find(LEFT) {
            // All others have seen that too, so no farewell is due.
            let error =
                Error::new(ErrorKind::Execution, format!("process {process} has left the group"));
            self.transport = Err(error.clone());
            return Err(error);
        }
        own?;
        match find(FAILED) {
            Some(process) => Err(Error::new(
                ErrorKind::Execution,
                format!("process {process} has failed: {}", text_of(&headers[process])),
            )),
            None => Ok(headers.iter().map(text_of).collect()),
        }
    }

    /// Succeeds if every process is ready for the same call.
    pub fn agree(&mut self, call: Result<&str>) -> Result<()> {
        let calls = self.poll(call)?;
        match calls.iter().position(|call| *call != calls[0]) {
            Some(process) => Err(Error::invalid(format!(
                "process 0 asks for {}, and process {process} for {}",
                calls[0], calls[process]
            ))),
            None => Ok(()),
        }
    }

    /// Answers the others' next header without waiting for it, and drops the transport.
    pub fn leave(&mut self) {
        let left = Error::new(ErrorKind::Execution, "this process has left the group");
        let Ok(transport) = &mut self.transport else { return };
        let unread =
            std::ptr::slice_from_raw_parts_mut(UNREAD.as_ptr().cast_mut().cast(), HEADER_BYTES);
        let mut others = (0..self.size).filter(|&process| process != self.rank);
        // Nobody is left to tell of a failure here.
        let _ = catching("a transport", || {
            // SAFETY: both buffers are static. The one is never written, and the other never read.
            others.try_for_each(|process| unsafe {
                transport.receive(process, unread).and_then(|()| transport.send(process, &FAREWELL))
            })
        });
        self.transport = Err(left);
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        self.leave();
    }
}
