//! A TCP connection that carries packets, and gives up on a peer that stalls.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockRef, TcpKeepalive};

use crate::wire::{Packet, Reader};

/// How often a blocked call checks its timeout.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// To cut latency, a read spins for up to this long before it blocks, if the previous read was that fast.
/// Waking a thread takes longer than a small request does.
const SPIN: Duration = Duration::from_micros(50);

/// A peer must transfer this much, or finish its packet, within the timeout, so that a very slow one times out too.
const PROGRESS_BYTES: usize = 64 << 10;

/// A copy's data of up to this size is sent in the same write as its packet.
const COALESCED_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct Socket {
    stream: Arc<TcpStream>,
    timeout: Duration,
    /// Only the time spent waiting for the peer counts.
    waited: Duration,
    moved_bytes: usize,
    /// The deadline after which every read fails, even if the peer is active.
    expiry: Option<Instant>,
    should_spin: bool,
}

impl Socket {
    fn is_readable(&self) -> bool {
        // A failed poll counts as readable, because the read will then report the error.
        let polled = &mut [PollFd::new(&*self.stream, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(polled, Some(&Timespec::default()))) != Ok(0)
    }

    fn with_timeout(
        &mut self,
        mut call: impl FnMut(&TcpStream) -> io::Result<usize>,
        expiry: Option<Instant>,
    ) -> io::Result<usize> {
        loop {
            let start = Instant::now();
            if expiry.is_some_and(|expiry| start >= expiry) {
                return Err(io::Error::other("the session's own time limit has passed"));
            }
            if self.waited >= self.timeout {
                return Err(io::Error::new(
                    ErrorKind::TimedOut,
                    format!("timed out after {:?}", self.timeout),
                ));
            }
            let outcome = call(&self.stream);
            self.waited += start.elapsed();
            match outcome {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                // Windows reports the end of a poll interval like this. Elsewhere it means that the peer is gone.
                Err(error) if cfg!(windows) && error.kind() == ErrorKind::TimedOut => {}
                Err(error) => return Err(error),
                Ok(len) => {
                    self.moved_bytes += len;
                    if self.moved_bytes >= PROGRESS_BYTES {
                        (self.waited, self.moved_bytes) = (Duration::ZERO, 0);
                    }
                    return Ok(len);
                }
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let start = Instant::now();
        while self.should_spin && !self.is_readable() && start.elapsed() < SPIN {
            std::thread::yield_now();
        }
        let outcome = self.with_timeout(|mut stream| stream.read(into), self.expiry);
        self.should_spin = start.elapsed() < SPIN;
        outcome
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.with_timeout(|mut stream| stream.write(bytes), None)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Debug)]
pub struct Channel {
    pub reader: Reader<BufReader<Socket>>,
    encoded: Vec<u8>,
}

impl Channel {
    pub fn new(stream: Arc<TcpStream>, timeout: Duration) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(POLL_INTERVAL))?;
        stream.set_write_timeout(Some(POLL_INTERVAL))?;
        // Keepalive finds a peer that vanished without closing the connection.
        let minute = Duration::from_secs(60);
        SockRef::from(&*stream)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(minute).with_interval(minute / 4))?;
        let socket = Socket {
            stream,
            timeout,
            waited: Duration::ZERO,
            moved_bytes: 0,
            expiry: None,
            should_spin: false,
        };
        Ok(Self { reader: Reader::new(BufReader::new(socket)), encoded: Vec::new() })
    }

    fn socket(&mut self) -> &mut Socket {
        self.reader.input.get_mut()
    }

    /// Sets the timeout, and forgets the time that has been waited so far.
    pub fn restart_timeout(&mut self, timeout: Duration) {
        let socket = self.socket();
        (socket.timeout, socket.waited, socket.moved_bytes) = (timeout, Duration::ZERO, 0);
    }

    pub fn expire_at(&mut self, expiry: Option<Instant>) {
        self.socket().expiry = expiry;
    }

    pub fn has_expired(&mut self) -> bool {
        self.socket().expiry.is_some_and(|expiry| Instant::now() >= expiry)
    }

    /// Waits for a first byte; false if the peer has closed instead.
    pub fn await_input(&mut self) -> io::Result<bool> {
        Ok(!self.reader.input.fill_buf()?.is_empty())
    }

    /// Whether a read would return at once, with data or at the end of the stream.
    pub fn has_input(&self) -> bool {
        !self.reader.input.buffer().is_empty() || self.reader.input.get_ref().is_readable()
    }

    /// `data` is the payload that follows a copy packet, or the payload's first part.
    pub fn send(&mut self, packet: &Packet, data: &[u8]) -> io::Result<()> {
        packet.encode(&mut self.encoded);
        let (joined, rest) =
            if data.len() <= COALESCED_BYTES { (data, &[][..]) } else { (&[][..], data) };
        self.encoded.extend_from_slice(joined);
        self.reader.input.get_mut().write_all(&self.encoded)?;
        self.encoded.clear();
        self.encoded.shrink_to(2 * COALESCED_BYTES);
        self.send_raw(rest)
    }

    pub fn send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.socket().write_all(bytes)
    }

    /// Shuts down our side, and drains the input for up to a second. Closing with unread input resets the
    /// connection, which could discard the last packet that we sent.
    pub fn close_gracefully(&mut self) {
        let _ = self.socket().stream.shutdown(std::net::Shutdown::Write);
        self.restart_timeout(Duration::MAX);
        self.expire_at(Some(Instant::now() + Duration::from_secs(1)));
        let _ = io::copy(&mut self.reader.input, &mut io::sink());
    }
}
