//! Tools for testing vaddr backends and the code that uses them. All of it rests on vaddr's public API.
//!
//! - [`conformance`]: the checks that every device must pass. `vaddr check` runs them.
//! - [`Sim`]: a stand-in device with opaque buffers, injected failures and a hazard detector.
//! - [`Stall`]: holds a stream still.
//! - [`Mailbox`]: lets threads stand for the processes of a group.

pub mod conformance;

mod mailbox;
mod sim;
mod stall;

pub use mailbox::Mailbox;
pub use sim::Sim;
pub use stall::Stall;
