//! Reads and rewrites OpenCL C text. It calls no driver.
//!
//! Only the driver knows which `#if` branches are taken, so [`with_probes`] makes each taken branch
//! show up as a kernel name. With those, [`Unit`] expands the macros to find kernels wherever their
//! parts come from, and edits the user's own text, on the user's own lines.

#![forbid(unsafe_code)]

mod attributes;
#[cfg(feature = "cuda")]
mod cuda_layout;
#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only layouts need attributes"))]
mod declarations;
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
mod stored;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::fmt::Write;
use std::ops::Range;

use expand::Expansion;
use lex::{Line, Role};
use outline::{Mention, MentionKind, Outline};

use crate::error::{Error, ErrorKind, Result};

pub(crate) use attributes::{Attribute, reported_attributes};
#[cfg(feature = "cuda")]
pub(crate) use for_cuda::{KernelOutline, definitions};
pub(crate) use include::{with_includes, without_trigraphs};
pub(crate) use options::Options;
pub(crate) use rewrite::{PointerParam, Shift, Target};
pub(crate) use stored::{StoredPointers, TypedParam};

/// Why a source cannot be followed or edited, as a clause for a message.
pub(crate) type Obstacle = String;

/// The tokens of all lines, without comments.
pub(crate) fn words(source: &str) -> Vec<String> {
    lex::lines(source).into_iter().flat_map(|line| line.tokens).map(|token| token.text).collect()
}

/// A name in the user's text that generated code may use too.
pub(crate) fn reserved_name(source: &str) -> Option<String> {
    let is_reserved = |word: &String| word.starts_with("vaddr_") || word.starts_with("VADDR_");
    words(source).into_iter().find(|word| is_reserved(word) && !word.starts_with(include::ONCE))
}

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

/// Like [`with_probes`], in two parts and without the user's code. `None` if there is no conditional.
pub(crate) fn directives_with_probes(source: &str) -> Option<(String, String)> {
    let lines = lex::lines(source);
    lines.iter().find(|line| line.role().is_conditional())?;
    // Most pragmas need the code that follows them.
    let matters = |line: &&Line| {
        line.role() != Role::Code && (line.word(1) != "pragma" || line.word(2).ends_with("_macro"))
    };
    let (mut text, mut copied) = (String::new(), 0);
    for line in lines.iter().filter(matters) {
        let start = line.tokens[0].span.start;
        text += &"\n".repeat(lex::line_breaks(&source[copied..start]));
        text += &source[start..line.end];
        copied = line.end;
    }
    Some(probes(&text))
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
    is_cpp: bool,
}

impl Unit {
    /// `kernel_names` are those of the program built from [`with_probes`].
    pub fn new(source: &str, options: &str, kernel_names: &[String]) -> Result<Self, Obstacle> {
        let number = |name: &String| name.strip_prefix(BRANCH_PROBE)?.parse().ok();
        let taken: HashSet<usize> = kernel_names.iter().filter_map(number).collect();
        let expansion = Expansion::new(active_lines(lex::lines(source), &taken), options)?;
        let outline = Outline::new(&expansion.words);
        Ok(Self { expansion, outline, is_cpp: Options::parse(options).is_cpp })
    }

    /// Checks that all macros and code were seen.
    pub fn check_complete(&self) -> Result<(), Obstacle> {
        self.expansion.macros.incomplete.clone().map_or(Ok(()), Err)
    }

    /// The functions that the kernel `name` calls, directly or not.
    pub fn reachable_from(&self, name: &str) -> Result<Vec<&str>, Obstacle> {
        self.check_complete()?;
        self.definition(name)?;
        Ok(self.outline.reachable_from(name))
    }

    /// The C++ namespaces around a kernel's definition, outermost first, each as it is opened.
    pub fn namespaces_of(&self, name: &str) -> Vec<String> {
        let (Ok((_, body)), words) = (self.definition(name), &self.expansion.words) else {
            return Vec::new();
        };
        let opening = |at: usize| {
            let brace = (at..body).find(|&at| matches!(self.word(at), "{" | ";"))?;
            (self.outline.end_of(brace) > body).then(|| words[at..=brace].join(" "))
        };
        (0..body)
            .filter(|&at| self.is_cpp && words[at] == "namespace")
            .filter_map(opening)
            .collect()
    }

    /// The mentions of a kernel. In C++, functions of other namespaces and classes may share its name.
    fn kernel_mentions(&self, name: &str) -> impl Iterator<Item = &Mention> {
        let words = &self.expansion.words;
        self.outline.mentions(name).iter().filter(move |mention| match mention.kind {
            _ if !self.is_cpp => true,
            MentionKind::Call => mention.open < 2 || words[mention.open - 2] != "::",
            _ => self.is_kernel(mention),
        })
    }

    /// The words in front of a function's parameters, from the start of its declaration.
    fn head(&self, function: &Mention) -> Range<usize> {
        let before = &self.expansion.words[..function.open];
        let boundary = before.iter().rposition(|word| matches!(word.as_str(), ";" | "{" | "}"));
        boundary.map_or(0, |at| at + 1)..function.open
    }

    fn is_kernel(&self, function: &Mention) -> bool {
        let head = &self.expansion.words[self.head(function)];
        head.iter().any(|word| matches!(word.as_str(), "kernel" | "__kernel"))
    }

    /// A kernel's only definition, with the position of its body.
    fn definition(&self, name: &str) -> Result<(&Mention, usize), Obstacle> {
        let mut found = self.kernel_mentions(name).filter_map(|m| Some((m, m.body()?)));
        match (found.next(), found.next()) {
            (Some(only), None) => Ok(only),
            _ => Err(self.unreadable(name)),
        }
    }

    /// Why a kernel's text is not as the driver reports it.
    fn unreadable(&self, name: &str) -> Obstacle {
        let otherwise = || format!("the definition of `{name}` was not recognised");
        self.check_complete().err().unwrap_or_else(otherwise)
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
