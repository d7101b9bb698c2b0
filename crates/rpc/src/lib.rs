//! TVM's RPC protocol, version 0.8.0, in both directions.
//!
//! A [`Server`] offers devices to TVM's stock client. Its data handles are addresses, so interior ones
//! work. [`open`] uses the memory of such a server, or of TVM's own, as a local device.
//!
//! ```
//! use vaddr_rpc::{Config, Server};
//!
//! let server = Server::start("127.0.0.1:0", vec![vaddr::Device::open("cpu")?], Config::default())?;
//! let stream = vaddr_rpc::open(&format!("tvm,port={}", server.local_addr().port()))?.stream()?;
//! let x = stream.upload(&[1, 2, 3])?;
//! assert_eq!(stream.get(&x + 2)?, 3);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The protocol has no encryption, and its key is no password.

mod channel;
mod client;
mod extension;
mod server;
mod wire;

pub use client::open;
pub use server::{Config, Server};
