//! `vaddr serve`.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use log::{info, warn};
use signal_hook::consts::{SIGINT, SIGTERM};
use vaddr::DeviceSpec;
use vaddr_rpc::{Config, Server};

use crate::opening::{open, within_host_memory};
use crate::usage::WrongUsage;

/// How long clients' queued work may hold up the end.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct ServeArgs {
    /// The port to listen on; 0 takes a free one
    #[arg(long)]
    port: u16,
    /// The address to listen on. The protocol has no encryption
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The devices to serve. The first of a kind is TVM's device 0 of that type
    #[arg(long, value_name = "SPEC", required = true, num_args = 1..)]
    device: Vec<DeviceSpec>,
    /// The key that clients must give
    #[arg(long, default_value = "", hide_default_value = true)]
    key: String,
    /// Let clients compile and launch OpenCL C, and so reach all that this process can
    #[arg(long)]
    allow_kernels: bool,
    /// The most clients at once
    #[arg(long, value_name = "N", default_value_t = Config::default().max_connections)]
    max_connections: usize,
    /// The most that one client may hold [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = DeviceSpec::parse_size)]
    client_memory: Option<u64>,
    /// The largest packet, apart from a copy's data [default: 16MiB]
    #[arg(long, value_name = "SIZE", value_parser = DeviceSpec::parse_size)]
    max_packet: Option<u64>,
    /// How long a client may stall in its handshake or in a packet [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    stall_timeout: Option<Duration>,
    /// How long a client may be silent between packets [default: no limit]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    idle_timeout: Option<Duration>,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub fn run(out: &mut impl Write, args: ServeArgs) -> Result<()> {
    crate::logging::start();
    let mut config = Config::default();
    config.key = args.key;
    if args.allow_kernels {
        // SAFETY: whoever gives the flag vouches for the clients, as its help says.
        unsafe { config.allow_kernels() };
    }
    (config.max_connections, config.idle_timeout) = (args.max_connections, args.idle_timeout);
    config.client_memory_bytes = args.client_memory.unwrap_or(config.client_memory_bytes);
    config.max_packet_bytes = args.max_packet.unwrap_or(config.max_packet_bytes);
    config.stall_timeout = args.stall_timeout.unwrap_or(config.stall_timeout);

    // Register before the drivers load. A handler that LLVM had installed earlier would be called too, and
    // would end the process.
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    // Clients' memory is zeroed and so really used, and together they must not exhaust the machine.
    let devices = args.device.iter().map(|spec| open(&within_host_memory(spec, 2)));
    let devices = devices.collect::<Result<Vec<_>>>()?;
    let host = args.host.trim_matches(['[', ']']);
    let server = match Server::start((host, args.port), devices, config) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            return Err(WrongUsage(error.to_string()).into());
        }
        started => {
            started.with_context(|| format!("cannot listen on {host}, port {}", args.port))?
        }
    };
    if server.local_addr().ip().is_loopback() {
        warn!("TVM's protocol has no encryption, and any user of this machine can connect");
    } else {
        warn!("TVM's protocol has no encryption, and anyone who can reach {host} can connect");
    }
    if args.allow_kernels {
        warn!("with --allow-kernels, every client can run code with this process's rights");
    }
    writeln!(out, "listening on {}", server.local_addr())?;

    // Relaxed: the flag guards no data.
    while !stop.load(Ordering::Relaxed) {
        thread::sleep(Duration::from_millis(50));
    }
    info!("Stopping");
    thread::spawn(|| {
        thread::sleep(GRACE);
        warn!("a client's work is still running after {GRACE:?}, and is abandoned");
        signal_hook::low_level::exit(1);
    });
    drop(server);
    Ok(())
}
