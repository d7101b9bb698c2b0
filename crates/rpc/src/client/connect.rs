//! Connects to a server, and performs the handshake.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use vaddr::Result;

use super::link::{Link, lost};
use crate::channel::Channel;
use crate::wire::{KEY_MISMATCH, KEY_TAKEN, greeting, read_greeting};

pub struct Endpoint {
    pub host: String,
    pub port: u16,
    pub key: String,
    pub timeout: Duration,
}

type Slot = Arc<Mutex<Weak<Link>>>;

/// TVM's server takes one connection at a time, so a process's devices on it share one. Connections are looked up by
/// the server's address and key.
static STOCK_LINKS: Mutex<BTreeMap<(SocketAddr, String), Slot>> = Mutex::new(BTreeMap::new());

impl Endpoint {
    pub fn connect(&self) -> Result<Arc<Link>> {
        let name = format!("{}:{}", self.host, self.port);
        let mut outcome = Err(lost(&name, io::Error::other("the name has no address")));
        for addr in
            (self.host.as_str(), self.port).to_socket_addrs().map_err(|error| lost(&name, error))?
        {
            outcome = self.connect_to(addr);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn connect_to(&self, addr: SocketAddr) -> Result<Arc<Link>> {
        let mut slots = STOCK_LINKS.lock();
        slots.retain(|_, slot| Arc::strong_count(slot) > 1 || slot.lock().strong_count() > 0);
        let slot = slots.entry((addr, self.key.clone())).or_default().clone();
        drop(slots);
        // Only the server's answer tells whether the connection must be shared, so other threads wait for it.
        let waiting =
            || lost(addr, io::Error::other(format!("timed out after {:?}", self.timeout)));
        let mut shared = slot.try_lock_for(self.timeout).ok_or_else(waiting)?;
        if let Some(link) = shared.upgrade().filter(|link| link.is_alive()) {
            return Ok(link);
        }
        let channel = self.handshake(addr).map_err(|error| lost(addr, error))?;
        let link = Arc::new(Link::start(channel, addr, self.timeout)?);
        if !link.is_ours() {
            *shared = Arc::downgrade(&link);
        }
        Ok(link)
    }

    fn handshake(&self, addr: SocketAddr) -> io::Result<Channel> {
        let socket = TcpStream::connect_timeout(&addr, self.timeout)?;
        let mut channel = Channel::new(Arc::new(socket), self.timeout)?;
        channel.send_raw(&greeting(&format!("client:{}", self.key)))?;
        let refusal = match read_greeting(&mut channel.reader.input) {
            Ok(Ok(_)) => return Ok(channel),
            Ok(Err(KEY_MISMATCH)) => "the key is wrong".to_owned(),
            Ok(Err(KEY_TAKEN)) => "the key is in use".to_owned(),
            Ok(Err(_)) => "it does not speak TVM's protocol".to_owned(),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                format!("the handshake {error}; TVM's own server takes one client at a time")
            }
            Err(error) => return Err(error),
        };
        Err(io::Error::other(refusal))
    }
}
