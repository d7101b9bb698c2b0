//! The codec, the server under raw requests, and the `tvm` device on our server and on TVM's. All on loopback.

mod codec;
mod crowd;
mod device;
mod limits;
mod raw;
mod requests;
mod stock_server;
#[expect(dead_code, reason = "the tests need only a part")]
#[path = "../../src/wire/mod.rs"]
mod wire;

use std::time::{Duration, Instant};

use vaddr::Device;
use vaddr_rpc::{Config, Server};

/// Returns the devices too, so that a test can inspect the server's memory.
fn serve(specs: &[&str], configure: impl FnOnce(&mut Config)) -> (Server, Vec<Device>) {
    let devices: Vec<_> = specs.iter().map(|spec| Device::open(spec).unwrap()).collect();
    let mut config = Config::default();
    configure(&mut config);
    (Server::start("127.0.0.1:0", devices.clone(), config).unwrap(), devices)
}

fn allow_kernels(config: &mut Config) {
    // SAFETY: the tests' kernels keep to their arguments.
    unsafe { config.allow_kernels() }
}

#[track_caller]
fn eventually(claim: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never held that {claim}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
fn assert_names(message: impl ToString, naming: &str) {
    let message = message.to_string();
    assert!(message.contains(naming), "`{message}` does not name `{naming}`");
}
