//! A TCP connection that carries packets, and gives up on a peer that stalls.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockRef, TcpKeepalive};

use crate::wire::{Packet, Reader};

/// How often a blocked call looks at the clock.
const TICK: Duration = Duration::from_millis(200);

/// Waking a thread takes longer than a small request does. So while the peer answers within this time, a read
/// looks again and again before it sleeps.
const SPIN: Duration = Duration::from_micros(50);

/// A peer must move this much, or end its packet, within the patience. A trickle is a stall too.
const PROGRESS_BYTES: usize = 64 << 10;

/// Data up to here goes out in one piece with its packet.
const JOINED_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct Socket {
    stream: Arc<TcpStream>,
    patience: Duration,
    /// Only the time spent waiting for the peer counts.
    waited: Duration,
    moved_bytes: usize,
    /// When reading ends, whatever the peer does.
    expiry: Option<Instant>,
    is_peer_quick: bool,
}

impl Socket {
    fn is_readable(&self) -> bool {
        // If asking fails, so will the read, and say why.
        let polled = &mut [PollFd::new(&*self.stream, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(polled, Some(&Timespec::default()))) != Ok(0)
    }

    fn patiently(
        &mut self,
        mut call: impl FnMut(&TcpStream) -> io::Result<usize>,
        expiry: Option<Instant>,
    ) -> io::Result<usize> {
        loop {
            let start = Instant::now();
            if expiry.is_some_and(|expiry| start >= expiry) {
                return Err(io::Error::other("the session's own time limit has passed"));
            }
            if self.waited >= self.patience {
                return Err(io::Error::new(
                    ErrorKind::TimedOut,
                    format!("timed out after {:?}", self.patience),
                ));
            }
            let outcome = call(&self.stream);
            self.waited += start.elapsed();
            match outcome {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                // Windows's word for a tick; elsewhere it means that the peer is gone.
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
        while self.is_peer_quick && !self.is_readable() && start.elapsed() < SPIN {
            std::thread::yield_now();
        }
        let outcome = self.patiently(|mut stream| stream.read(into), self.expiry);
        self.is_peer_quick = start.elapsed() < SPIN;
        outcome
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.patiently(|mut stream| stream.write(bytes), None)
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
    pub fn new(stream: Arc<TcpStream>, patience: Duration) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TICK))?;
        stream.set_write_timeout(Some(TICK))?;
        // A peer that loses power says no goodbye.
        let minute = Duration::from_secs(60);
        SockRef::from(&*stream)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(minute).with_interval(minute / 4))?;
        let socket = Socket {
            stream,
            patience,
            waited: Duration::ZERO,
            moved_bytes: 0,
            expiry: None,
            is_peer_quick: false,
        };
        Ok(Self { reader: Reader::new(BufReader::new(socket)), encoded: Vec::new() })
    }

    fn socket(&mut self) -> &mut Socket {
        self.reader.input.get_mut()
    }

    /// Starts the clock afresh.
    pub fn allow(&mut self, patience: Duration) {
        let socket = self.socket();
        (socket.patience, socket.waited, socket.moved_bytes) = (patience, Duration::ZERO, 0);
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

    /// Whether a read would find something, be it the end. Never blocks.
    pub fn has_input(&self) -> bool {
        !self.reader.input.buffer().is_empty() || self.reader.input.get_ref().is_readable()
    }

    /// `data` is what follows a copy, or its first part.
    pub fn send(&mut self, packet: &Packet, data: &[u8]) -> io::Result<()> {
        packet.encode(&mut self.encoded);
        let (joined, rest) =
            if data.len() <= JOINED_BYTES { (data, &[][..]) } else { (&[][..], data) };
        self.encoded.extend_from_slice(joined);
        self.reader.input.get_mut().write_all(&self.encoded)?;
        self.encoded.clear();
        self.encoded.shrink_to(2 * JOINED_BYTES);
        self.send_raw(rest)
    }

    pub fn send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.socket().write_all(bytes)
    }

    /// Ends our side, and reads on for a moment: closing with unread input could discard our last words.
    pub fn close_gently(&mut self) {
        let _ = self.socket().stream.shutdown(std::net::Shutdown::Write);
        self.allow(Duration::MAX);
        self.expire_at(Some(Instant::now() + Duration::from_secs(1)));
        let _ = io::copy(&mut self.reader.input, &mut io::sink());
    }
}
