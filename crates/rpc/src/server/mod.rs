//! Listens, and gives each client a thread.

mod args;
mod config;
mod connection;
mod devices;
mod functions;
mod handle;
mod kernels;
mod memory;
mod requests;
mod session;
mod shared;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use log::warn;
use vaddr::Device;

use connection::Admission;
use devices::Devices;
use shared::Shared;

pub use config::Config;

/// How many clients beyond the connection limit may be getting their refusal at one time. Further ones are
/// disconnected without a message.
const MAX_REFUSALS: usize = 16;

/// Serves devices on threads of its own. Dropping it disconnects the clients, and waits until their work has
/// ended and their memory is free.
#[derive(Debug)]
#[must_use = "dropping it stops it"]
pub struct Server {
    local_addr: SocketAddr,
    shared: Arc<Shared>,
    acceptor: Option<JoinHandle<()>>,
}

struct Client {
    socket: Weak<TcpStream>,
    thread: JoinHandle<()>,
    admission: Admission,
}

impl Server {
    /// Listens on `addr`, whose port may be 0. The first CPU, CUDA and OpenCL devices are TVM's device 0 of
    /// their types, and devices without kernels are its `ext_dev`.
    ///
    /// # Errors
    ///
    /// `InvalidInput` without a device or for a senseless `config`, or if the address cannot be bound.
    pub fn start(
        addr: impl ToSocketAddrs,
        devices: Vec<Device>,
        config: Config,
    ) -> io::Result<Self> {
        if let Some(problem) =
            config.problem().or(devices.is_empty().then_some("there is no device to serve"))
        {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        let listener = TcpListener::bind(addr)?;
        let (local_addr, devices) = (listener.local_addr()?, Devices::new(devices));
        let shared = Arc::new(Shared { config, devices, is_stopping: AtomicBool::new(false) });
        let for_acceptor = shared.clone();
        let builder = thread::Builder::new().name("vaddr-accept".into());
        let acceptor = Some(builder.spawn(move || accept_all(listener, &for_acceptor))?);
        Ok(Self { local_addr, shared, acceptor })
    }

    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Ordering::SeqCst);
        // A connection is the portable way to wake `accept`.
        let mut own = self.local_addr;
        if own.ip().is_unspecified() {
            own.set_ip(if own.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        let acceptor = self.acceptor.take().expect("only `drop` takes it");
        match TcpStream::connect_timeout(&own, Duration::from_secs(5)) {
            // If it is refused, another connection has already woken `accept`.
            Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => {
                warn!("cannot stop the server: {error}")
            }
            _ => drop(acceptor.join()),
        }
    }
}

fn accept_all(listener: TcpListener, shared: &Arc<Shared>) {
    let mut clients: Vec<Client> = Vec::new();
    for socket in listener.incoming() {
        if shared.is_stopping.load(Ordering::SeqCst) {
            break;
        }
        clients.retain(|client| client.socket.strong_count() > 0);
        let count =
            |admission| clients.iter().filter(|client| client.admission == admission).count();
        let admission = if count(Admission::Granted) < shared.config.max_connections {
            Admission::Granted
        } else if count(Admission::Refused) < MAX_REFUSALS {
            Admission::Refused
        } else {
            continue;
        };
        match socket.and_then(|socket| spawn_client(socket, shared.clone(), admission)) {
            Ok(client) => clients.push(client),
            Err(error) => {
                warn!("cannot take a client: {error}");
                // Out of descriptors or threads, most likely, and trying again at once would spin.
                thread::sleep(Duration::from_millis(100));
            }
        }
    }
    drop(listener);
    for socket in clients.iter().filter_map(|client| client.socket.upgrade()) {
        let _ = socket.shutdown(Shutdown::Both);
    }
    clients.into_iter().for_each(|client| drop(client.thread.join()));
}

fn spawn_client(
    socket: TcpStream,
    shared: Arc<Shared>,
    admission: Admission,
) -> io::Result<Client> {
    let owned = Arc::new(socket);
    let socket = Arc::downgrade(&owned);
    // Compilers recurse deeply.
    let builder = thread::Builder::new().name("vaddr-client".into()).stack_size(8 << 20);
    let thread = builder.spawn(move || connection::serve(owned, &shared, admission))?;
    Ok(Client { socket, thread, admission })
}
