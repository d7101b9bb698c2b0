//! Reads and rewrites OpenCL C text. It calls no driver.
//!
//! Only the driver knows which `#if` branches are taken, so [`with_probes`] makes each taken branch
//! show up as a kernel name. With those, [`Unit`] expands the macros to find kernels wherever their
//! parts come from, and edits the user's own text, on the user's own lines.

#![forbid(unsafe_code)]

mod edit;
mod expand;
#[cfg(feature = "cuda")]
mod for_cuda;
mod include;
mod lex;
mod macros;
mod options;
mod outline;
mod rewrite;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::fmt::Write;

use expand::Expansion;
use lex::{Line, Role};
use outline::{MentionKind, Outline};

use crate::error::{Error, ErrorKind, Result};

pub(crate) use include::with_includes;
pub(crate) use rewrite::{PointerParam, Shift, Target};
#[cfg(feature = "cuda")]
pub(crate) use {
    for_cuda::{KernelOutline, definitions, directives_with_probes, words},
    options::Options,
};

/// Without a byte order mark, or the NULs that end a C array.
pub(crate) fn cleaned(source: &str) -> Result<&str> {
    let source = source.trim_start_matches('\u{feff}').trim_end_matches('\0');
    let Some(position) = source.find('\0') else { return Ok(source) };
    let line = source[..=position].lines().count();
    Err(Error::new(ErrorKind::Build, format!("line {line} of the source contains a NUL")))
}

pub(crate) fn no_such_kernel<'a>(names: impl Iterator<Item = &'a String>) -> Error {
    let names: Vec<&str> = names.map(String::as_str).collect();
    let found = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
    Error::new(ErrorKind::Build, format!("the source has no kernel of that name; it has {found}"))
}

/// Declares the types that generated code uses, before the user's macros can redefine their names.
pub(crate) fn with_prelude(source: &str, has_32_bit_addresses: bool) -> String {
    // A 32-bit device need not have `ulong` at all.
    let offset = if has_32_bit_addresses { "uint" } else { "ulong" };
    format!(
        "typedef {offset} vaddr_offset; typedef char vaddr_byte; typedef uint vaddr_word;\n#line 1\n{source}"
    )
}

/// A kernel that does nothing, to compare others with.
pub(crate) const EMPTY_PROBE: &str = "vaddr_empty";

const BRANCH_PROBE: &str = "vaddr_branch_";

/// The source, with an extra kernel for each conditional branch that the driver takes.
pub(crate) fn with_probes(source: &str) -> String {
    let (text, kernels) = probes(source);
    append(&text, [], &kernels)
}

/// The source with a macro defined in each branch, and the kernels that depend on those macros.
fn probes(source: &str) -> (String, String) {
    let (mut text, mut kernels) =
        (String::new(), format!("__kernel void {EMPTY_PROBE}(void) {{}}\n"));
    let (mut copied, mut branches) = (0, 0);
    for (line, next_number) in
        lex::numbered_lines(source).filter(|(line, _)| line.role().is_conditional())
    {
        text += &source[copied..line.end];
        copied = line.end;
        if line.role() != Role::EndIf {
            let _ = write!(text, "\n#define VADDR_BRANCH_{branches}");
            let _ = write!(
                kernels,
                "#ifdef VADDR_BRANCH_{branches}\n__kernel void {BRANCH_PROBE}{branches}(void) {{}}\n#endif\n"
            );
            branches += 1;
        }
        let _ = write!(text, "\n#line {next_number}");
    }
    (text + &source[copied..], kernels)
}

pub(crate) fn is_branch_probe(kernel_name: &str) -> bool {
    kernel_name.starts_with(BRANCH_PROBE)
}

/// Adds `code` after `source`. The names in `expanded` came from the driver, after macro expansion,
/// so they must not be expanded again.
pub(crate) fn append<'a>(
    source: &str,
    expanded: impl IntoIterator<Item = &'a str>,
    code: &str,
) -> String {
    let words = expanded.into_iter().flat_map(|text| text.split(|c| !lex::is_name_char(c)));
    let names: BTreeSet<&str> =
        words.filter(|word| lex::is_name(word) && !word.starts_with("__")).collect();
    // Two line breaks, since the source may end in a backslash.
    let mut text = format!("{source}\n\n");
    for name in names {
        let _ = writeln!(text, "#undef {name}");
    }
    text + code
}

/// A source after conditionals and macros, with its functions found.
pub(crate) struct Unit {
    expansion: Expansion,
    outline: Outline,
}

impl Unit {
    /// `kernel_names` are those of the program built from [`with_probes`]. Returns `None` if the
    /// macros nest too deeply or expand to too much, or if trigraphs may hide a directive.
    pub fn new(source: &str, options: &str, kernel_names: &[String]) -> Option<Self> {
        if source.contains("??/") || source.contains("??=") {
            return None;
        }
        let number = |name: &String| name.strip_prefix(BRANCH_PROBE)?.parse().ok();
        let taken: HashSet<usize> = kernel_names.iter().filter_map(number).collect();
        let expansion = Expansion::new(active_lines(lex::lines(source), &taken), options)?;
        let outline = Outline::new(&expansion.words);
        Some(Self { expansion, outline })
    }

    /// The functions that `name` calls, directly or not. `None` if some calls may be out of sight.
    pub fn reachable_from(&self, name: &str) -> Option<Vec<&str>> {
        let mut mentions = self.outline.mentions(name).iter();
        let is_defined = mentions.any(|mention| matches!(mention.kind, MentionKind::Definition(_)));
        (is_defined && !self.expansion.incomplete).then(|| self.outline.reachable_from(name))
    }
}

/// Drops the code in branches that were not taken. The conditionals themselves stay.
fn active_lines(mut lines: Vec<Line>, taken: &HashSet<usize>) -> Vec<Line> {
    let (mut enclosing, mut active, mut branch) = (Vec::new(), true, 0);
    lines.retain(|line| {
        match line.role() {
            Role::If => enclosing.push(active),
            Role::Else => {}
            Role::EndIf => {
                active = enclosing.pop().unwrap_or(true);
                return true;
            }
            _ => return active,
        }
        active = taken.contains(&branch);
        branch += 1;
        true
    });
    lines
}
