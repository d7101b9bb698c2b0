//! Turns the syntax tree into the [`Program`] that the analysis runs. Anything that is not understood here makes the whole
//! kernel unknown.

mod builder;
mod built_ins;
mod calls;
mod declarations;
mod expressions;
mod operators;
mod places;
mod specifiers;
mod statements;

pub(super) use statements::lower;
