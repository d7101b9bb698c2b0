//! Adds empty kernels to a source, whose names show which `#if` branches the driver takes.

use std::collections::BTreeSet;
use std::fmt::Write;

use crate::lex::{self, Line, Role};

/// The name of an empty kernel that is added with the probes, as a baseline for the driver's reports on other kernels.
pub const EMPTY_PROBE: &str = "vaddr_empty";

pub(crate) const BRANCH_PROBE: &str = "vaddr_branch_";

/// The source, with an extra kernel for each conditional branch that the driver takes.
pub fn with_probes(source: &str) -> String {
    let (text, kernels) = probes(source);
    append(&text, [], &kernels)
}

/// Like [`with_probes`], in two parts and without the user's code. `None` if there is no conditional.
pub fn directives_with_probes(source: &str) -> Option<(String, String)> {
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

/// Whether a kernel is one that [`with_probes`] has added for a branch.
pub fn is_branch_probe(kernel_name: &str) -> bool {
    kernel_name.starts_with(BRANCH_PROBE)
}

/// Adds `code` after `source`. The names in `expanded` came from the driver, after macro expansion,
/// so they must not be expanded again.
pub fn append<'a>(source: &str, expanded: impl IntoIterator<Item = &'a str>, code: &str) -> String {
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
