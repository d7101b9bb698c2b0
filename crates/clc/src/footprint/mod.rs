//! Works out which bytes a launch may touch through each pointer.
//!
//! The kernel is parsed once, and then interpreted for all its work-items at once. An integer is a linear form over
//! symbols, such as the work-item's id and the turn of a loop, and a guard becomes a fact about such a form. A pointer is
//! a parameter with an offset. Any construct that is not understood gives an unknown value, and never a guess.
//!
//! | File | Job |
//! |---|---|
//! | `syntax.rs`, `lower/` | parse the kernel, and reduce it to the `ir.rs` form, with the `types.rs` of OpenCL C |
//! | `form.rs`, `path.rs`, `value.rs` | the abstract values, and the facts that bound them |
//! | `run/` | the interpreter |
//! | `report.rs`, `cause.rs` | its input and its result |
//! | `pieces.rs` | rewrites a kernel so that it can run on some of its work-groups |
//! | `analysis.rs` | the public handle |

mod analysis;
mod cause;
mod form;
mod ir;
mod lower;
mod path;
mod pieces;
mod report;
mod run;
mod syntax;
mod types;
mod value;

pub use analysis::Analysis;
pub use cause::{Cause, Reason};
pub use ir::Dialect;
pub use pieces::WholeGrid;
pub use report::{Argument, Follow, Footprint, Grid, Misfit, Report};
pub(crate) use syntax::Item;
