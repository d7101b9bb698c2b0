//! Tools for testing vaddr backends and the code that uses them. All of it rests on vaddr's public API.
//!
//! - [`conformance`]: the checks that every device must pass. `vaddr check` runs them.
//! - [`Sim`]: a stand-in device with opaque buffers, injected failures and a hazard detector.
//! - [`Stall`]: holds a stream still.

pub mod conformance;

mod sim;
mod stall;

pub use sim::Sim;
pub use stall::Stall;
