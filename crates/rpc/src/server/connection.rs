//! One client's connection: the handshake, then a reply to each request.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use log::info;
use vaddr::{Error, KernelSupport, Stream, VAddr};

use super::session::Session;
use super::shared::Shared;
use crate::channel::Channel;
use crate::extension::exception_of;
use crate::wire::{
    KEY_MISMATCH, Packet, ReadError, Tensor, VERSION, Value, greeting, read_greeting,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Granted,
    /// The client is only told that the server is full.
    Refused,
}

enum Failure {
    /// The client gets an exception, and may go on.
    Request(Error),
    Connection(io::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Request(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Connection(error)
    }
}

/// The session comes first, so that its memory is free by the time that the socket closes.
struct Connection<'a> {
    session: Session<'a>,
    channel: Channel,
    is_initialised: bool,
    /// Whether a packet of ours is unfinished, so that no exception can follow.
    is_replying: bool,
    staging: Vec<u8>,
}

pub fn serve(socket: Arc<TcpStream>, shared: &Shared, admission: Admission) {
    let Ok(peer) = socket.peer_addr() else { return };
    let Ok(channel) = Channel::new(socket, shared.config.stall_timeout) else { return };
    let session = Session::new(shared);
    let mut connection = Connection {
        session,
        channel,
        is_initialised: false,
        is_replying: false,
        staging: Vec::new(),
    };
    let outcome = connection.run(admission);
    let Connection { session, mut channel, .. } = connection;
    drop(session);
    match outcome {
        Ok(()) => info!("{peer} has left"),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            info!("{peer} has left in mid-packet")
        }
        Err(error) => {
            info!("{peer} is disconnected: {error}");
            channel.close_gracefully();
        }
    }
}

impl Connection<'_> {
    fn run(&mut self, admission: Admission) -> io::Result<()> {
        if admission == Admission::Refused {
            self.channel.restart_timeout(Duration::from_secs(1));
        }
        self.greet()?;
        let limit = self.session.config().max_connections;
        let ended = match admission {
            Admission::Granted => self.answer_all(),
            Admission::Refused => {
                Err(io::Error::other(format!("the server is at its limit of {limit} connections")))
            }
        };
        if !self.is_replying
            && let Err(error) = &ended
        {
            let message = if self.channel.has_expired() {
                // The stock client takes its error class from this prefix.
                format!("RPCSessionTimeoutError: {error}")
            } else {
                format!("the server ends the connection: {error}")
            };
            self.channel.restart_timeout(Duration::from_secs(1));
            let _ = self.channel.send(&Packet::Exception(message), &[]);
        }
        ended
    }

    fn greet(&mut self) -> io::Result<()> {
        let text = read_greeting(&mut self.channel.reader.input)?;
        let text = text.map_err(|_| io::Error::other("it does not speak TVM's protocol"))?;
        let (mut words, key) = (text.split_whitespace(), &self.session.config().key);
        if words.next().and_then(|word| word.strip_prefix("client:")) != Some(key) {
            self.channel.send_raw(&KEY_MISMATCH.to_le_bytes())?;
            return Err(io::Error::other("its key is wrong"));
        }
        let seconds = words.find_map(|word| word.strip_prefix("-timeout=")?.parse().ok());
        let limit = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let limit = limit.filter(|limit| !limit.is_zero());
        self.channel.expire_at(limit.and_then(|limit| Instant::now().checked_add(limit)));
        self.channel.send_raw(&greeting(&format!("server:{key}")))
    }

    fn answer_all(&mut self) -> io::Result<()> {
        let config = self.session.config();
        loop {
            // Until the client is initialised, the handshake's timeout keeps running.
            if self.is_initialised {
                self.channel.restart_timeout(config.idle_timeout.unwrap_or(Duration::MAX));
            }
            if !self.channel.await_input()? {
                return Ok(());
            }
            if self.is_initialised {
                self.channel.restart_timeout(config.stall_timeout);
            }
            let answered = match self.channel.reader.packet(config.max_packet_bytes) {
                Ok(Packet::Shutdown) => return Ok(()),
                Ok(packet) => self.answer(packet),
                Err(ReadError::Malformed(why)) => Err(Error::invalid(why).into()),
                Err(ReadError::Io(error)) => return Err(error),
            };
            match answered {
                Ok(()) => {}
                Err(Failure::Request(error)) => self.refuse(&error)?,
                Err(Failure::Connection(error)) => return Err(error),
            }
        }
    }

    /// Replies with an exception, and skips the rest of the request. If too much is left, it ends the connection.
    fn refuse(&mut self, error: &Error) -> io::Result<()> {
        let config = self.session.config();
        if self.channel.reader.left_bytes()
            > config.client_memory_bytes.max(config.max_packet_bytes)
        {
            return Err(io::Error::other(error.to_string()));
        }
        self.reply(&Packet::Exception(exception_of(error)))?;
        self.channel.reader.skip_rest()
    }

    fn reply(&mut self, packet: &Packet) -> io::Result<()> {
        self.is_replying = true;
        self.channel.send(packet, &[])?;
        self.is_replying = false;
        Ok(())
    }

    fn answer(&mut self, packet: Packet) -> Result<(), Failure> {
        let values = match packet {
            Packet::Empty => return Ok(()),
            Packet::Init { version, args } => vec![self.initialise(&version, &args)?],
            _ if !self.is_initialised => {
                return Err(Error::invalid("the first packet must be InitServer").into());
            }
            Packet::Call { function, args } => self.session.call(function, args)?,
            Packet::System(call, args) => vec![self.session.syscall(call, args)?],
            Packet::CopyTo { tensor, len_bytes } => vec![self.receive(&tensor, len_bytes)?],
            Packet::CopyFrom { tensor, len_bytes } => return self.transmit(&tensor, len_bytes),
            _ => return Err(Error::invalid("this packet is a reply, not a request").into()),
        };
        Ok(self.reply(&Packet::Return(values))?)
    }

    fn initialise(&mut self, version: &str, args: &[Value]) -> Result<Value, Error> {
        if version != VERSION {
            return Err(Error::unsupported(format!(
                "the server speaks protocol {VERSION}, not {version}"
            )));
        }
        if !args.is_empty() {
            return Err(Error::unsupported("the server has no session constructors"));
        }
        self.is_initialised = true;
        Ok(Value::None)
    }

    /// Checks a copy's whole range, and sizes the staging buffer for its chunks.
    fn prepare(
        &mut self,
        tensor: &Tensor,
        len_bytes: u64,
    ) -> Result<(Stream, VAddr, usize), Error> {
        let (device, addr) = self.session.locate(tensor, len_bytes)?;
        let stream = self.session.stream(device, 0)?;
        // Small chunks stay in cache, but each driver call has a cost, so devices with a driver get larger ones.
        let chunk_bytes = match stream.device().properties().kernels {
            KernelSupport::Host | KernelSupport::None => 64 << 10,
            _ => 1 << 20,
        };
        self.staging.resize(self.staging.len().max(len_bytes.min(chunk_bytes) as usize), 0);
        Ok((stream, addr, chunk_bytes as usize))
    }

    fn receive(&mut self, tensor: &Tensor, len_bytes: u64) -> Result<Value, Failure> {
        let (stream, addr, chunk_bytes) = self.prepare(tensor, len_bytes)?;
        for done in (0..len_bytes).step_by(chunk_bytes) {
            let chunk = &mut self.staging[..(len_bytes - done).min(chunk_bytes as u64) as usize];
            self.channel.reader.data(chunk)?;
            stream.write(addr + done, chunk)?;
        }
        Ok(Value::None)
    }

    fn transmit(&mut self, tensor: &Tensor, len_bytes: u64) -> Result<(), Failure> {
        let (stream, addr, chunk_bytes) = self.prepare(tensor, len_bytes)?;
        for done in (0..len_bytes.max(1)).step_by(chunk_bytes) {
            let chunk = &mut self.staging[..(len_bytes - done).min(chunk_bytes as u64) as usize];
            let read = stream.read(chunk, addr + done);
            if done == 0 {
                read?;
                self.is_replying = true;
                self.channel.send(&Packet::CopyAck { len_bytes }, chunk)?;
            } else {
                // The protocol cannot take back a reply that has begun.
                read.map_err(io::Error::other)?;
                self.channel.send_raw(chunk)?;
            }
        }
        self.is_replying = false;
        Ok(())
    }
}
