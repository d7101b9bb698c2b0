//! Gives integers OpenCL C's meaning in CUDA C++, which masks no shift count and takes the sign of `char` from the host.
//!
//! The edits name types that the CUDA backend's `opencl.cuh` defines.

use std::collections::HashSet;

use crate::edit::Edits;
use crate::lex::is_name;
use crate::outline::is_attribute;
use crate::unit::Unit;

impl Unit {
    /// Makes each shift wrap its count. The added operand has the shift's own precedence, so no expression has to be parsed.
    /// A source that overloads a shift stays as it is, since the added operand would hide the overload.
    pub(crate) fn shift_edits(&self) -> Edits {
        let words = &self.expansion.words;
        let shifts =
            (0..words.len()).filter(|&at| matches!(self.word(at), "<<" | ">>" | "<<=" | ">>="));
        let templates = self.template_names();
        if self.is_cpp && shifts.clone().any(|at| self.word_before(at) == "operator") {
            return Edits::new();
        }
        let edit = |at: usize| match self.word(at) {
            operator @ ("<<" | ">>") => (at, format!("<< vaddr_shift() {operator}")),
            operator => {
                let target = words[self.target_of(at)..at].join(" ");
                (at, format!("{operator} vaddr_count<decltype(({target}) << vaddr_shift())>() ="))
            }
        };
        let is_fold = |at: usize| [self.word_before(at), self.word(at + 1)].contains(&"...");
        shifts
            .filter(|&at| {
                !(self.has_small_count(at) || is_fold(at) || self.closes_templates(at, &templates))
            })
            .map(edit)
            .collect()
    }

    fn word_before(&self, at: usize) -> &str {
        self.word(at.wrapping_sub(1))
    }

    /// Whether the count of the shift at `at` is a number that fits every type.
    fn has_small_count(&self, at: usize) -> bool {
        let count = self.word(at + 1).trim_end_matches(['u', 'U', 'l', 'L']).parse::<u8>();
        let is_whole_count = match self.word(at + 2) {
            ";" | "," | ")" | "]" => true,
            "+" | "-" | "*" | "/" | "%" | "[" => false,
            _ => !self.word(at).ends_with('='),
        };
        count.is_ok_and(|count| count < 32) && is_whole_count
    }

    /// The names that C++'s templates and casts have, and some more.
    fn template_names(&self) -> HashSet<&str> {
        let (mut names, mut is_in_head) = (HashSet::new(), false);
        for (at, word) in self.expansion.words.iter().enumerate().filter(|_| self.is_cpp) {
            is_in_head = word == "template" || is_in_head && word != "{" && word != ";";
            let is_declared =
                matches!(self.word_before(at), "struct" | "class" | "union" | "template")
                    || matches!(self.word(at + 1), "(" | "=");
            if is_in_head && is_declared || word == "template" || word.ends_with("_cast") {
                names.insert(word.as_str());
            }
        }
        names
    }

    /// Whether the word at `at` is a `>>` that follows two open lists of template arguments.
    fn closes_templates(&self, at: usize, templates: &HashSet<&str>) -> bool {
        let mut open = 0;
        let mut statement = self.outer_words_before(at).take_while(|&at| self.word(at) != ";");
        self.word(at) == ">>"
            && statement.any(|at| {
                open += match self.word(at) {
                    "<" if templates.contains(self.word_before(at)) => 1,
                    ">" => -1,
                    ">>" => -2,
                    _ => 0,
                };
                open == 2
            })
    }

    /// Where the left operand of the assignment at `at` starts.
    fn target_of(&self, at: usize) -> usize {
        let is_part = |&at: &usize| match self.word(at) {
            "(" => {
                let before = self.word_before(at);
                !(matches!(before, "if" | "constexpr" | "while" | "for" | "switch")
                    || is_attribute(before))
            }
            word => {
                !(matches!(word, ";" | "{" | "," | "?" | ":" | "else" | "do" | "return")
                    || word.ends_with('='))
            }
        };
        self.outer_words_before(at).take_while(is_part).last().unwrap_or(at)
    }

    /// The positions before `at`, nearest first, up to the bracket that encloses it. A bracketed group gives only its first.
    fn outer_words_before(&self, at: usize) -> impl Iterator<Item = usize> {
        let mut depth = 0;
        let with_depth = (0..at).rev().map(move |at| {
            depth += match self.word(at) {
                ")" | "]" | "}" => 1,
                "(" | "[" | "{" => -1,
                _ => 0,
            };
            (at, depth)
        });
        with_depth
            .take_while(|(_, depth)| *depth >= 0)
            .filter(|(_, depth)| *depth == 0)
            .map(|(at, _)| at)
    }

    /// Makes plain `char` signed, for a host such as ARM's, where it is not.
    pub(crate) fn char_edits(&self) -> Edits {
        let words = &self.expansion.words;
        let states_sign = |at: usize| {
            let before = words[..at].iter().rev().take_while(|word| is_name(word));
            let after = words[at..].iter().take_while(|word| is_name(word));
            before.chain(after).any(|word| word == "signed" || word == "unsigned")
        };
        let edit = |(at, word): (usize, &String)| {
            let is_plain =
                matches!(word.as_str(), "char" | "as_char" | "convert_char") && !states_sign(at);
            is_plain.then(|| (at, word.replace("char", "vaddr_schar")))
        };
        words.iter().enumerate().filter_map(edit).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_char_gets_a_sign() {
        let source = "char a = as_char(b), c; unsigned const char d; char unsigned e; char4 f; (global char *)";
        let unit = Unit::new(source, "", &[]).unwrap();
        let expected =
            source.replacen("char", "vaddr_schar", 2).replace("global char", "global vaddr_schar");
        assert_eq!(crate::words(&unit.apply(source, &unit.char_edits())), crate::words(&expected));
    }
}
