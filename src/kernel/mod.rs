//! Kernels, their signatures and their arguments.

/// Calls a macro with 0 to 16 `value: Type` pairs.
macro_rules! for_each_arity {
    ($apply:ident) => {
        for_each_arity!($apply a: A, b: B, c: C, d: D, e: E, f: F, g: G, h: H,
            i: I, j: J, k: K, l: L, m: M, n: N, o: O, p: P);
    };
    ($apply:ident $first:ident: $first_type:ident $(, $rest:ident: $rest_type:ident)*) => {
        $apply!($first: $first_type $(, $rest: $rest_type)*);
        for_each_arity!(@rest $apply $($rest: $rest_type),*);
    };
    (@rest $apply:ident) => {
        $apply!();
    };
    (@rest $apply:ident $($rest:tt)+) => {
        for_each_arity!($apply $($rest)+);
    };
}

mod analysis;
mod arg;
mod grid;
mod host;
mod param;

pub use analysis::Analysis;
pub(crate) use analysis::{Declared, Items};
pub(crate) use arg::Given;
pub use arg::{Arg, Args};
pub use grid::{Grid, Sizes};
pub use host::{ByValue, HostFunction, HostKernel, HostParam, LocalBytes};
pub use param::{Access, Param, ParamKind, ValueClass};
