//! Tools for testing vaddr backends and the code that uses them. All of it rests on vaddr's public API.
//!
//! - [`conformance`]: what every device must do. `vaddr check` runs it.
//! - [`Sim`]: a stand-in device with opaque buffers, injected failures and a hazard detector.
//! - [`Stall`]: holds a stream still.

pub mod conformance;

mod sim;
mod stall;

pub use sim::Sim;
pub use stall::Stall;
