//! Runs a [`Program`](super::ir::Program) for all work-items at once, on values that stand for many.

mod arithmetic;
mod bits;
mod comparisons;
mod evaluate;
mod grid;
mod loops;
mod machine;
mod memory;
mod slots;
mod variables;

pub(super) use evaluate::{constant_of, run, run_item};
