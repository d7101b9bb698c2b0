//! Finds the variables that outlive a launch: those at program scope, and static ones in functions.

use std::ops::Range;

use crate::outline::{is_attribute, opens_scope};
use crate::unit::Unit;

/// The variables that a source has in global memory. Each build of the source has its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variables {
    /// The source has no such variable.
    None,
    /// Every such variable is `const`.
    ReadOnly,
    /// A kernel can change at least one of them.
    Mutable,
}

impl Unit {
    /// Classifies the variables at program scope, and the static ones in functions.
    pub fn variables(&self) -> Variables {
        let words = &self.expansion.words;
        let (mut found, mut start, mut at) = (Variables::None, 0, 0);
        while at < words.len() {
            let end = self.outline.end_of(at);
            match self.word(at) {
                ";" => {
                    found = found.max(self.variables_in(start..at));
                    start = at + 1;
                }
                "}" => start = at + 1,
                "{" if opens_scope(&words[..at]) => {
                    (start, at) = (at + 1, at + 1);
                    continue;
                }
                "{" => {
                    for first in (at..end).filter(|&at| self.word(at) == "static") {
                        let before =
                            (at..first).rfind(|&at| matches!(self.word(at), ";" | "{" | "}"));
                        let declaration = before.unwrap_or(at) + 1..end;
                        found = found.max(self.variables_in(declaration));
                    }
                    let (head, is_initialized) = self.outer_words(start..at);
                    if head.contains(&"(") && !is_initialized
                        || head.contains(&"operator")
                        || head.contains(&"template")
                    {
                        start = end + 1;
                    }
                }
                _ => {}
            }
            at = end + 1;
        }
        found
    }

    /// The words of a declaration up to its initializer, without attributes and the insides of brackets, and whether it
    /// has an initializer.
    fn outer_words(&self, range: Range<usize>) -> (Vec<&str>, bool) {
        let (mut outer, mut at) = (Vec::new(), range.start);
        while at < range.end && !matches!(self.word(at), "=" | ";") {
            if is_attribute(self.word(at)) || self.word(at) == "__align__" {
                at += 1;
            } else {
                outer.push(self.word(at).trim_matches('_'));
            }
            at = self.outline.end_of(at) + 1;
        }
        (outer, self.word(at) == "=")
    }

    fn variables_in(&self, declaration: Range<usize>) -> Variables {
        let (words, is_initialized) = self.outer_words(declaration);
        let has = |words: &[&str], any: &[&str]| words.iter().any(|word| any.contains(word));
        // The qualifiers of a pointer variable follow its last star.
        let own = words.rsplit(|word| *word == "*").next().unwrap_or_default();
        let is_function = has(&words, &["("]) && !has(own, &["global"]) && !is_initialized;
        let is_type =
            matches!(words[..], [] | [.., "{"] | [.., "struct" | "union" | "enum" | "class", _])
                || has(&words, &["typedef", "using", "namespace", "template", "operator"]);
        if is_function || is_type || has(own, &["constant", "constexpr", "shared", "sampler_t"]) {
            Variables::None
        } else if has(own, &["const"]) {
            Variables::ReadOnly
        } else {
            Variables::Mutable
        }
    }
}
