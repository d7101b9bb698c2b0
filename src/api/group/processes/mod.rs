//! The part of a group that spans processes.
//!
//! A collective is cut into slices. The members read a slice into slots of host memory, the host combines those and exchanges
//! them with the other processes, and the members write the result back.
//!
//! | File | Job |
//! |---|---|
//! | `bridge.rs`, `port.rs` | queue a call's slices; one member's transfers |
//! | `slices.rs` | which bytes a slice has, and where they lie in a slot |
//! | `link.rs` | runs the exchanges in order, on whichever thread waits for one |
//! | `exchange.rs` | the host's work on one slice |
//! | `wire.rs` | rounds of messages, and the headers by which the processes agree |
//! | `transport.rs`, `mpi.rs` | the interface that carries messages, and MPI behind it |

mod bridge;
mod exchange;
mod link;
#[cfg(feature = "mpi")]
mod mpi;
mod port;
mod slices;
mod transport;
mod wire;

pub(super) use bridge::Bridge;
pub(super) use link::leave_all;
#[cfg(feature = "mpi")]
pub(super) use mpi::Mpi;
pub use transport::Transport;
