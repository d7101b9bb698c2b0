//! A connection to a server: one request at a time, in one order for all streams.
//!
//! Our server answers a fill, copy or launch once it is queued. The link counts those, and syncs only when
//! someone asks whether they have ended. With TVM's server each request has ended when it returns.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use vaddr::{Error, ErrorKind, Result};

use crate::channel::Channel;
use crate::extension::{self, error_of};
use crate::wire::{DeviceRef, Packet, ReadError, Syscall, VERSION, Value};

/// The largest reply, apart from a copy's data, and the largest chunk of a copy.
const MAX_PACKET_BYTES: u64 = 16 << 20;

/// The bytes of a copy's packet other than its data, with a tensor of rank 1.
const COPY_HEADER_BYTES: u64 = 52;

/// Holds the first failure of a stream's queued work until the stream reports it.
pub type FailureSlot = Mutex<Option<Error>>;

pub struct Link {
    peer: SocketAddr,
    timeout: Duration,
    is_ours: bool,
    max_packet_bytes: u64,
    /// Commands that the server has queued, and those of them that are known to have ended. Both counts change under
    /// `state`, and guard no data.
    queued: AtomicU64,
    ended: AtomicU64,
    /// The error that ended the connection.
    fatal_error: OnceLock<Error>,
    state: Mutex<State>,
}

struct State {
    /// `None` once it is lost.
    channel: Option<Channel>,
    globals: HashMap<&'static str, u64>,
    /// The device and the streams of the commands that may not have ended.
    backlog: Option<(DeviceRef, Vec<Arc<FailureSlot>>)>,
    /// When the pending sync request was sent, if its reply has not been read yet.
    syncing_since: Option<Instant>,
}

pub fn lost(peer: impl Display, error: io::Error) -> Error {
    let message = match error.kind() {
        io::ErrorKind::UnexpectedEof => format!("{peer}: the server has closed the connection"),
        _ => format!("{peer}: {error}"),
    };
    Error::new(ErrorKind::Driver, message)
}

fn sync_packet(device: DeviceRef) -> Packet {
    Packet::System(Syscall::DevStreamSync, vec![Value::Device(device), Value::Handle(0)])
}

impl Link {
    pub fn start(channel: Channel, peer: SocketAddr, timeout: Duration) -> Result<Self> {
        let state = State {
            channel: Some(channel),
            globals: HashMap::new(),
            backlog: None,
            syncing_since: None,
        };
        let (queued, ended, state) = (0.into(), 0.into(), Mutex::new(state));
        let mut link = Self {
            peer,
            timeout,
            is_ours: false,
            max_packet_bytes: MAX_PACKET_BYTES,
            queued,
            ended,
            fatal_error: OnceLock::new(),
            state,
        };
        link.request(&Packet::Init { version: VERSION.into(), args: Vec::new() }, &[], &mut [])?;
        link.is_ours = link.global(extension::DEVICES)? != 0;
        if link.global(extension::MAX_PACKET)? != 0 {
            match link.call(extension::MAX_PACKET, Vec::new())? {
                Value::Int(limit @ 64..) => {
                    link.max_packet_bytes = MAX_PACKET_BYTES.min(limit as u64)
                }
                _ => return Err(link.unexpected()),
            }
        }
        Ok(link)
    }

    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    pub fn is_ours(&self) -> bool {
        self.is_ours
    }

    /// The most data of one copy packet.
    pub fn chunk_bytes(&self) -> usize {
        (self.max_packet_bytes - COPY_HEADER_BYTES) as usize
    }

    /// Whether the server is still there, as far as can be told without asking it.
    pub fn is_alive(&self) -> bool {
        let Some(state) = self.state.try_lock() else { return true };
        // A server sends nothing between requests, so any input means that it has closed the connection.
        state.channel.as_ref().is_some_and(|channel| !channel.has_input())
    }

    pub fn unexpected(&self) -> Error {
        lost(self.peer, io::Error::other("the server's reply makes no sense"))
    }

    /// Sends `packet` and `data`, and returns the reply's values. A `CopyAck` fills `into`.
    pub fn request(&self, packet: &Packet, data: &[u8], into: &mut [u8]) -> Result<Vec<Value>> {
        self.exchange(&mut self.state.lock(), packet, data, into)
    }

    pub fn syscall(&self, call: Syscall, args: Vec<Value>) -> Result<Value> {
        self.request(&Packet::System(call, args), &[], &mut [])?
            .pop()
            .ok_or_else(|| self.unexpected())
    }

    /// The handle of a global function, or 0. The handle is kept for the life of the connection.
    pub fn global(&self, name: &'static str) -> Result<u64> {
        if let Some(&known) = self.state.lock().globals.get(name) {
            return Ok(known);
        }
        let handle = match self.syscall(Syscall::GetGlobalFunc, vec![Value::Text(name.into())])? {
            Value::Handle(handle) => handle,
            Value::None => 0,
            _ => return Err(self.unexpected()),
        };
        self.state.lock().globals.insert(name, handle);
        Ok(handle)
    }

    pub fn call(&self, name: &'static str, args: Vec<Value>) -> Result<Value> {
        let packet = Packet::Call { function: self.global(name)?, args };
        self.request(&packet, &[], &mut [])?.into_iter().nth(1).ok_or_else(|| self.unexpected())
    }

    pub fn call_for_json<T: DeserializeOwned>(
        &self,
        name: &'static str,
        args: Vec<Value>,
    ) -> Result<T> {
        let Value::Text(text) = self.call(name, args)? else { return Err(self.unexpected()) };
        serde_json::from_str(&text).map_err(|_| self.unexpected())
    }

    /// Sends a request that the server may only queue.
    pub fn enqueue(
        &self,
        packet: &Packet,
        device: DeviceRef,
        failure: &Arc<FailureSlot>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        let outcome = self.exchange(&mut state, packet, &[], &mut []);
        if !self.is_ours {
            return outcome
                .and_then(|_| self.exchange(&mut state, &sync_packet(device), &[], &mut []))
                .map(drop);
        }
        outcome?;
        let (_, streams) = state.backlog.get_or_insert((device, Vec::new()));
        if !streams.iter().any(|known| Arc::ptr_eq(known, failure)) {
            streams.push(failure.clone());
        }
        self.queued.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    pub fn queued(&self) -> u64 {
        self.queued.load(Ordering::Relaxed)
    }

    /// Whether the first `commands` have ended. Without `may_wait` it sends a sync request, and
    /// reads the reply only if that has arrived.
    pub fn poll_or_wait(&self, commands: u64, may_wait: bool) -> bool {
        let has_ended = || self.ended.load(Ordering::Relaxed) >= commands;
        if has_ended() {
            return true;
        }
        let locked = if may_wait { Some(self.state.lock()) } else { self.state.try_lock() };
        if let Some(mut state) = locked
            && !has_ended()
        {
            if let Some((device, _)) = &state.backlog
                && state.syncing_since.is_none()
            {
                let packet = sync_packet(*device);
                // If this fails, so does reading the reply.
                let _ = self.on_channel(&mut state, |channel| channel.send(&packet, &[]));
                state.syncing_since = Some(Instant::now());
            }
            let is_overdue = state.syncing_since.is_some_and(|sent| sent.elapsed() > self.timeout);
            if !may_wait && is_overdue {
                let _ = self.on_channel(&mut state, |channel| {
                    if channel.has_input() { Ok(()) } else { Err(io::ErrorKind::TimedOut.into()) }
                });
            }
            if may_wait || state.channel.as_ref().is_none_or(Channel::has_input) {
                self.end_sync(&mut state);
            }
        }
        has_ended()
    }

    /// The error that ended the connection, if one has.
    pub fn check(&self) -> Result<()> {
        self.fatal_error.get().cloned().map_or(Ok(()), Err)
    }

    fn end_sync(&self, state: &mut State) {
        if state.syncing_since.take().is_none() {
            return;
        }
        let (outcome, backlog) = (self.receive(state, &mut []), state.backlog.take());
        // The server cannot tell whose command failed.
        if let (Err(error), Some((_, streams))) = (outcome, backlog) {
            for failure in streams {
                failure.lock().get_or_insert(error.clone());
            }
        }
        self.ended.store(self.queued(), Ordering::Relaxed);
    }

    fn exchange(
        &self,
        state: &mut State,
        packet: &Packet,
        data: &[u8],
        into: &mut [u8],
    ) -> Result<Vec<Value>> {
        self.end_sync(state);
        self.on_channel(state, |channel| channel.send(packet, data))?;
        self.receive(state, into)
    }

    fn receive(&self, state: &mut State, into: &mut [u8]) -> Result<Vec<Value>> {
        let reply = self.on_channel(state, |channel| {
            loop {
                return match channel.reader.packet(MAX_PACKET_BYTES) {
                    Ok(Packet::Empty) => continue,
                    Ok(Packet::Return(values)) if into.is_empty() => Ok(Ok(values)),
                    Ok(Packet::Exception(text)) => Ok(Err(text)),
                    Ok(Packet::CopyAck { len_bytes }) if len_bytes == into.len() as u64 => {
                        channel.reader.data(into).map(|()| Ok(Vec::new()))
                    }
                    Ok(_) => Err(io::Error::other("the server's reply does not fit the request")),
                    Err(ReadError::Malformed(why)) => Err(io::Error::other(why)),
                    Err(ReadError::Io(error)) => Err(error),
                };
            }
        })?;
        reply.map_err(|text| error_of(&text).context(self.peer))
    }

    /// After an I/O error the position in the packet stream is unknown, so any error ends the connection.
    fn on_channel<T>(
        &self,
        state: &mut State,
        action: impl FnOnce(&mut Channel) -> io::Result<T>,
    ) -> Result<T> {
        self.check()?;
        let channel = state.channel.as_mut().expect("it is not lost");
        channel.restart_timeout(self.timeout);
        action(channel).map_err(|error| {
            state.channel = None;
            self.fatal_error
                .get_or_init(|| lost(self.peer, error).context("the connection is lost"))
                .clone()
        })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // The server reclaims everything either way.
        let _ =
            self.on_channel(&mut self.state.lock(), |channel| channel.send(&Packet::Shutdown, &[]));
    }
}
