//! Reads `__attribute__((...))` lists.

use std::fmt;
use std::ops::Range;

use crate::lex::{is_name, words};
use crate::outline::{MentionKind, Outline, is_attribute};
use crate::unit::Unit;

/// One entry of an `__attribute__((...))` list, such as `packed` or `aligned(8)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attribute {
    /// The name without optional underscores, so `__packed__` is `packed`.
    pub name: String,
    /// The text between the parentheses, if there are any.
    pub arguments: Option<String>,
}

impl Attribute {
    /// `words` are a name, and its parenthesised arguments if it has any.
    fn new(words: &[String]) -> Option<Self> {
        let (name, arguments) = match words {
            [name] => (name, None),
            [name, _, arguments @ .., _] => (name, Some(arguments.join(" "))),
            _ => return None,
        };
        let bare = name.strip_prefix("__").and_then(|rest| rest.strip_suffix("__"));
        Some(Self { name: bare.unwrap_or(name).to_owned(), arguments })
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.arguments {
            Some(arguments) => write!(f, "__attribute__(({}({arguments})))", self.name),
            None => write!(f, "__attribute__(({}))", self.name),
        }
    }
}

/// Reads `CL_KERNEL_ATTRIBUTES`. Intel writes `a(1) b(2)`, PoCL puts `__attribute__((...))` around
/// each, and Oclgrind 21.10 returns a few stray bytes.
pub fn reported_attributes(text: &str) -> Vec<Attribute> {
    let words = words(text);
    let (outline, mut found, mut at) = (Outline::new(&words), Vec::new(), 0);
    while at + 1 < words.len() {
        let (name, close) = (&words[at], outline.end_of(at + 1));
        if is_name(name) && !is_attribute(name) && words[close] == ")" && close > at + 1 {
            found.extend(Attribute::new(&words[at..=close]));
            at = close;
        }
        at += 1;
    }
    found
}

impl Unit {
    /// The words of each `__attribute__((...))` in `range`, leaving out those inside braces.
    pub(crate) fn attribute_lists(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let (mut lists, mut at) = (Vec::new(), range.start);
        while at < range.end {
            match self.word(at) {
                "__attribute__" | "__attribute" => {
                    let close = self.outline.end_of(at + 1);
                    lists.extend((close >= at + 4).then_some(at..close + 1));
                    at = close;
                }
                "{" => at = self.outline.end_of(at),
                _ => {}
            }
            at += 1;
        }
        lists
    }

    pub(crate) fn attributes(&self, range: Range<usize>) -> Vec<Attribute> {
        let words = &self.expansion.words;
        let entries =
            |list: Range<usize>| self.outline.split(words, list.start + 3..list.end - 2, ",");
        let entries = self.attribute_lists(range).into_iter().flat_map(entries);
        entries.filter_map(|entry| Attribute::new(&words[entry])).collect()
    }

    /// The attributes on a kernel's definition and prototypes, except those that could not be read.
    pub fn kernel_attributes(&self, name: &str) -> Vec<Attribute> {
        let declarations = self.kernel_mentions(name).filter(|m| m.kind != MentionKind::Call);
        let ranges = declarations.flat_map(|mention| {
            let after = mention.close + 1;
            [self.head(mention), after..self.outline.skip_attributes(&self.expansion.words, after)]
        });
        ranges.flat_map(|range| self.attributes(range)).collect()
    }

    /// The names in `text` that are the user's macros at the end of the source.
    pub fn macros_in(&self, text: &str) -> Vec<String> {
        words(text).into_iter().filter(|word| self.expansion.macros.get(word).is_some()).collect()
    }
}
