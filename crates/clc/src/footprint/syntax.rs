//! Turns the words of a kernel, and of the functions that it calls, into C that `lang-c` parses.
//!
//! Address spaces travel as Clang's nullability qualifiers, which may stand in the same places.

use std::collections::BTreeSet;
use std::ops::Range;

use lang_c::ast::TranslationUnit;
use lang_c::driver::{Config, parse_preprocessed};

use super::cause::{At, Cause, Reason};
use super::types::Type;
use crate::lex::is_name;
use crate::outline::is_attribute;
use crate::unit::Unit;

/// The parser recurses, and copies each bracket's contents once for each bracket around it.
const MOST_BRACKETS: usize = 256;
/// The parser's time doubles with each `[` inside a type's own `[`.
const MOST_SUBSCRIPTS: usize = 8;
/// Each operator or keyword of a statement may add a level to the tree.
const MOST_LEVELS: usize = 2048;

/// The attributes that change neither a layout nor which function is called.
const HINTS: [&str; 17] = [
    "always_inline",
    "amdgpu_flat_work_group_size",
    "const",
    "convergent",
    "fallthrough",
    "flatten",
    "intel_reqd_sub_group_size",
    "may_alias",
    "noduplicate",
    "noinline",
    "nosvm",
    "opencl_unroll_hint",
    "pure",
    "reqd_work_group_size",
    "unused",
    "vec_type_hint",
    "work_group_size_hint",
];

/// The parser's input, with the way back to the unit's words.
#[derive(Default)]
pub(super) struct Text {
    pub text: String,
    /// The offset in `text` of each word that was kept.
    words: Vec<(usize, At)>,
    /// The offsets of the words that followed `packed` or `aligned`.
    layout_attributes: Vec<usize>,
    /// Whether a pragma may have changed the layout of any struct.
    pub has_packing: bool,
}

impl Text {
    /// The word at an offset.
    pub fn at(&self, offset: usize) -> At {
        let after = self.words.partition_point(|&(start, _)| start <= offset);
        self.words.get(after.saturating_sub(1)).map_or(0, |&(_, at)| at)
    }

    /// Whether an offset lies in the declarations of the built-in types.
    pub fn is_prelude(&self, offset: usize) -> bool {
        self.words.first().is_none_or(|&(first, _)| offset < first)
    }

    pub fn has_layout_attribute(&self, span: Range<usize>) -> bool {
        let first = self.layout_attributes.partition_point(|&at| at < span.start);
        self.layout_attributes.get(first).is_some_and(|&at| at < span.end)
    }

    fn push(&mut self, at: usize, word: &str) {
        self.words.push((self.text.len(), at as At));
        self.text.push_str(word);
        self.text.push(' ');
    }
}

/// A declaration or a function at the top level.
pub(super) struct Item<'a> {
    pub words: Range<usize>,
    /// The name of the function that it defines.
    pub function: Option<&'a str>,
}

impl Unit {
    pub(super) fn items(&self) -> Vec<Item<'_>> {
        let (mut items, mut start, mut at) = (Vec::new(), 0, 0);
        while at < self.expansion.words.len() {
            let function = self.definition_at(at).map(|(_, body)| (self.word(at - 1), body));
            let is_last = function.is_some() || self.word(at) == ";";
            at = self.outline.end_of(function.map_or(at, |(_, body)| body)) + 1;
            if is_last {
                items.push(Item { words: start..at, function: function.map(|(name, _)| name) });
                start = at;
            }
        }
        items
    }

    /// Whether a declaration only announces a function.
    fn is_prototype(&self, words: &Range<usize>) -> bool {
        let words = Vec::from_iter(self.without_attributes(words).iter().map(|&at| self.word(at)));
        words.ends_with(&[")", ";"]) && !words.iter().any(|it| matches!(*it, "typedef" | "=" | "{"))
    }

    /// Parses the kernel `name`, its callees, and all declarations at the top level.
    pub(super) fn parse(&self, name: &str) -> Result<(TranslationUnit, Text), Cause> {
        let callees = self.outline.reachable_from(name);
        let mut items = self.items();
        items.retain(|item| match item.function {
            Some(function) => function == name || callees.contains(&function),
            None => item.words.len() > 1 && !self.is_prototype(&item.words),
        });
        let words = items.iter().flat_map(|item| &self.expansion.words[item.words.clone()]);
        let types = BTreeSet::from_iter(words.filter(|word| Type::is_built_in_name(word)));
        let text = types.into_iter().map(|name| format!("typedef int {name};")).collect();
        let mut text = Text { text, has_packing: self.expansion.has_packing, ..Text::default() };
        for item in &items {
            self.check_depth(item.words.clone())?;
            self.spell(item, &mut text)?;
        }
        match parse_preprocessed(&Config::with_clang(), text.text.clone()) {
            Ok(parsed) => Ok((parsed.unit, text)),
            Err(error) => Err(Reason::Syntax("syntax that is not C").at(text.at(error.offset))),
        }
    }

    /// Refuses words whose tree could be too deep for the parser.
    fn check_depth(&self, words: Range<usize>) -> Result<(), Cause> {
        // The keywords of the statement and the other words of the expression, within the innermost bracket.
        let (mut keywords, mut others) = (0, 0);
        let (mut open, mut outer, mut subscripts) = (Vec::new(), 0, 0);
        for at in words {
            let word = self.word(at);
            match word {
                "(" | "[" | "{" => {
                    open.push((keywords, others + 1));
                    (outer, keywords, others) = (outer + keywords + others + 1, 0, 0);
                }
                ")" | "]" | "}" => {
                    (keywords, others) = open.pop().unwrap_or_default();
                    outer -= keywords + others;
                }
                "," => others = 0,
                "if" | "else" | "for" | "while" | "do" | "switch" | "?" | ":" => keywords += 1,
                _ => others += usize::from(!is_name(word) || word == "sizeof"),
            }
            // A compound literal ends with a brace too, and an operator follows that.
            let next = self.word(at + 1);
            if next != "else" && (word == ";" || word == "}" && is_name(next)) {
                (keywords, others) = (0, 0);
            }
            subscripts =
                (subscripts + usize::from(word == "[")).saturating_sub((word == "]").into());
            if open.len() > MOST_BRACKETS
                || subscripts > MOST_SUBSCRIPTS
                || outer + keywords + others > MOST_LEVELS
            {
                return Err(Reason::Limit.at(at as At));
            }
        }
        Ok(())
    }

    fn spell(&self, item: &Item<'_>, text: &mut Text) -> Result<(), Cause> {
        let mut at = item.words.start;
        while at < item.words.end {
            let word = self.word(at);
            // The driver may have expanded such a macro differently.
            if self.check_spelling([&at]).is_err() {
                return Err(
                    Reason::Syntax("a macro that drivers may read differently").at(at as At)
                );
            }
            if is_attribute(word) {
                at = self.read_attribute(at, text)?;
            } else if word == "=" && self.word(at + 1) == "{" && item.function.is_none() {
                // A table at program scope can be long, and its values are not followed.
                at = self.outline.end_of(at + 1);
            } else if let [b'\'', character @ b' '..=b'~', b'\''] = word.as_bytes() {
                text.push(at, &character.to_string());
            } else {
                text.push(at, in_c(word));
            }
            at += 1;
        }
        Ok(())
    }

    /// Notes an attribute or a `_Pragma`, and returns the position of its last word.
    fn read_attribute(&self, at: usize, text: &mut Text) -> Result<usize, Cause> {
        let end = self.outline.end_of(at + 1);
        if self.word(at) == "_Pragma" {
            return Ok(end);
        }
        let entries = self.outline.split(&self.expansion.words, at + 3..end.saturating_sub(1), ",");
        for entry in entries.into_iter().filter(|entry| !entry.is_empty()) {
            match self.word(entry.start).trim_matches('_') {
                "packed" | "aligned" => text.layout_attributes.push(text.text.len()),
                name if HINTS.contains(&name) => {}
                _ => {
                    return Err(
                        Reason::Syntax("an attribute that vaddr does not know").at(at as At)
                    );
                }
            }
        }
        Ok(end)
    }
}

/// The spelling of an OpenCL C word for the parser. The values of floats and strings do not matter.
fn in_c(word: &str) -> &str {
    match word.strip_prefix("__").unwrap_or(word) {
        "global" => "_Nonnull",
        "constant" => "const _Nonnull",
        "local" => "_Nullable",
        "private" | "generic" | "kernel" | "read_only" | "write_only" | "read_write" => "",
        "typeof__" => "typeof",
        _ if word == "bool" => "_Bool",
        _ if word.starts_with('"') => "\"\"",
        _ if is_float(word) => "1.0",
        _ => word,
    }
}

fn is_float(word: &str) -> bool {
    let is_number = word.trim_start_matches('.').starts_with(|c: char| c.is_ascii_digit());
    let is_hexadecimal = word.starts_with("0x") || word.starts_with("0X");
    is_number && word.contains(if is_hexadecimal { ['.', 'p', 'P'] } else { ['.', 'e', 'E'] })
}
