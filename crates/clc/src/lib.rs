//! Reads, rewrites and analyses OpenCL C source for `vaddr`. The crate calls no driver.
//!
//! Only the driver knows which `#if` branches are taken, so [`with_probes`] adds a *probe* for each
//! branch: an empty kernel that exists only if that branch is taken. Given the names of those kernels,
//! [`Unit`] expands the macros to find kernels wherever their parts come from. Edits go to the user's
//! own text and move no line, so the compiler's messages stay right.
//!
//! ```
//! use vaddr_clc::{Shift, Unit, likely_branches};
//!
//! let source = "#if WIDE\n#define T double\n#endif\nkernel void clear(global T *p) { *p = 0; }";
//! let taken = likely_branches(source, "", "-DWIDE");
//! let unit = Unit::new(source, "-DWIDE", &taken)?;
//! let (kernels, types) = unit.likely_kernels();
//! assert!(types.contains("double"));
//!
//! let rewritten = unit.rewrite(source, &kernels, Shift::Assign)?;
//! assert!(rewritten.contains("vaddr_offset vaddr_offset_0"));
//! # Ok::<(), vaddr_clc::Obstacle>(())
//! ```

#![forbid(unsafe_code)]

mod attributes;
mod condition;
mod cuda_integers;
mod cuda_layout;
mod declarations;
mod edit;
mod error;
mod expand;
mod footprint;
mod for_cuda;
mod guess;
mod headers;
mod include;
mod lex;
mod macros;
mod options;
mod outline;
mod probe;
mod rewrite;
#[cfg(test)]
mod tests;
mod unit;
mod variables;

pub use attributes::{Attribute, reported_attributes};
pub use error::Error;
pub use footprint::{
    Analysis, Argument, Cause, Dialect, Follow, Footprint, Grid, Misfit, Reason, Report, WholeGrid,
};
pub use for_cuda::{KernelOutline, ParamOutline, definitions};
pub use guess::likely_branches;
pub use headers::Headers;
pub use include::{Probe, is_self_contained, with_includes, without_trigraphs};
pub use lex::words;
pub use macros::Obstacle;
pub use options::Options;
pub use probe::{EMPTY_PROBE, append, directives_with_probes, is_branch_probe, with_probes};
pub use rewrite::{OFFSET_PREFIX, PointerParam, RENAMED_PREFIX, Shift, Target};
pub use unit::Unit;
pub use variables::Variables;

/// The first name in `source` that could clash with a name in generated code.
pub fn reserved_name(source: &str) -> Option<String> {
    let is_reserved = |word: &String| word.starts_with("vaddr_") || word.starts_with("VADDR_");
    words(source).into_iter().find(|word| is_reserved(word) && !word.starts_with(include::ONCE))
}

/// Strips a byte order mark and the NULs that end a C array.
///
/// # Errors
/// [`Error::Malformed`] if the source has any other NUL.
pub fn cleaned(source: &str) -> Result<&str, Error> {
    let source = source.trim_start_matches('\u{feff}').trim_end_matches('\0');
    let Some(position) = source.find('\0') else { return Ok(source) };
    let line = source[..=position].lines().count();
    Err(Error::Malformed(format!("line {line} of the source contains a NUL")))
}

/// Declares the types that generated code uses, before the user's macros can redefine their names.
pub fn with_prelude(source: &str, has_32_bit_addresses: bool) -> String {
    // A 32-bit device need not have `ulong` at all.
    let offset = if has_32_bit_addresses { "uint" } else { "ulong" };
    format!(
        "typedef {offset} vaddr_offset; typedef char vaddr_byte; typedef uint vaddr_word;\n#line 1\n{source}"
    )
}
