//! Gives integers OpenCL C's meaning in CUDA C++, which masks no shift count and takes the sign of `char` from the host.
//!
//! The edits name types that the CUDA backend's `opencl.cuh` defines.

use crate::edit::Edits;
use crate::lex::is_name;
use crate::unit::Unit;

impl Unit {
    /// Makes each shift wrap its count. The added operand has the shift's own precedence, so no expression has to be parsed.
    pub(crate) fn shift_edits(&self) -> Edits {
        let edit = |(at, operator): (usize, &String)| {
            let text = match operator.as_str() {
                "<<" | ">>" | "<<=" | ">>=" if self.is_harmless(at) => return None,
                "<<" | ">>" => format!("<< vaddr_shift() {operator}"),
                "<<=" | ">>=" => {
                    let target = self.expansion.words[self.target_of(at)..at].join(" ");
                    format!("{operator} vaddr_count<decltype(({target}) << vaddr_shift())>() =")
                }
                _ => return None,
            };
            Some((at, text))
        };
        self.expansion.words.iter().enumerate().filter_map(edit).collect()
    }

    /// Whether the shift at `at` has a count that fits every type, or is no shift at all.
    fn is_harmless(&self, at: usize) -> bool {
        let count = self.word(at + 1).trim_end_matches(['u', 'U', 'l', 'L']).parse::<u8>();
        let is_whole_count = !matches!(self.word(at + 2), "+" | "-" | "*" | "/" | "%" | "[");
        count.is_ok_and(|count| count < 32) && is_whole_count
            || self.is_cpp
                && (self.word(at.wrapping_sub(1)) == "operator" || self.closes_templates(at))
    }

    /// Whether the word at `at` is a `>>` that follows two open lists of template arguments.
    fn closes_templates(&self, at: usize) -> bool {
        let ends_list = |word: &str| matches!(word, ";" | "{" | "}" | "&&" | "||" | "?");
        let words = self.outer_words_before(at).map(|at| (at, self.word(at)));
        let mut open = 0;
        self.word(at) == ">>"
            && words.take_while(|(_, word)| !ends_list(word)).any(|(at, word)| {
                open += match word {
                    "<" if is_name(self.word(at.wrapping_sub(1))) => 1,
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
            "(" => !matches!(self.word(at.wrapping_sub(1)), "if" | "while" | "for" | "switch"),
            "else" | "do" | "return" => false,
            word => {
                is_name(word) || matches!(word, "[" | "." | "->" | "*" | "&" | "++" | "--" | "::")
            }
        };
        self.outer_words_before(at).take_while(is_part).last().unwrap_or(at)
    }

    /// The positions before `at`, nearest first, up to the bracket that encloses it. A bracketed group gives only its first.
    fn outer_words_before(&self, at: usize) -> impl Iterator<Item = usize> {
        let mut depth = 0;
        let with_depth = (0..at).rev().map(move |at| {
            depth += match self.word(at) {
                ")" | "]" => 1,
                "(" | "[" => -1,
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
