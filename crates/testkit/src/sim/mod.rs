//! A simulated device that has OpenCL's restrictions, and runs its commands on the CPU backend.

mod backend;
mod driver;
mod hazards;
mod queue;

pub use driver::Sim;
