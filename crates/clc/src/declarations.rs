//! Reads typedefs, structs and their members, but only their names, pointers and attributes.

use std::ops::Range;

use crate::lex::is_name;
use crate::unit::Unit;

/// The definition of a struct, union, class or enum. The fields are positions of words.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub keyword: usize,
    pub tag: Option<usize>,
    pub open: usize,
    pub close: usize,
    /// The position after the closing brace and any attributes that follow it.
    pub end: usize,
}

/// The type that a declaration starts with.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Base {
    /// A type's name, or a tag.
    Named,
    Defined(Record),
}

pub(crate) struct Declaration {
    /// The words that all the declarators share.
    pub specifiers: Range<usize>,
    pub base: Base,
    pub declarators: Vec<Declarator>,
}

pub(crate) struct Declarator {
    pub words: Range<usize>,
    pub stars: usize,
}

/// Whether a word can stand beside a type without naming one.
pub(crate) fn is_qualifier(word: &str) -> bool {
    let is_space = matches!(word.trim_matches('_'), "global" | "constant" | "local" | "private");
    is_space
        || matches!(word.trim_matches('_'), "const" | "volatile" | "restrict")
        || matches!(word, "__generic" | "typedef" | "static" | "mutable" | "typename")
}

pub(crate) fn is_record_keyword(word: &str) -> bool {
    matches!(word, "struct" | "union" | "enum" | "class")
}

impl Unit {
    fn skip_attributes(&self, at: usize) -> usize {
        self.outline.skip_attributes(&self.expansion.words, at)
    }

    /// The definition that starts with the word at `keyword`, if one does.
    pub(crate) fn record_at(&self, keyword: usize) -> Option<Record> {
        if !is_record_keyword(self.word(keyword)) {
            return None;
        }
        let mut open = self.skip_attributes(keyword + 1);
        let tag = is_name(self.word(open)).then_some(open);
        open += usize::from(tag.is_some());
        if self.word(open) == ":" {
            open = (open..).find(|&at| matches!(self.word(at), "{" | ";" | ""))?;
        }
        let close = self.outline.end_of(open);
        (self.word(open) == "{" && close > open).then(|| Record {
            keyword,
            tag,
            open,
            close,
            end: self.skip_attributes(close + 1),
        })
    }

    /// One entry for each semicolon in the body. An entry is `None` unless it declares plain data.
    pub(crate) fn members(&self, record: Record) -> Vec<Option<Declaration>> {
        let mut parts =
            self.outline.split(&self.expansion.words, record.open + 1..record.close, ";");
        parts.pop();
        parts.into_iter().map(|part| self.declaration(part)).collect()
    }

    /// Reads the words before a semicolon. `None` if they declare a function, or no data.
    pub(crate) fn declaration(&self, mut range: Range<usize>) -> Option<Declaration> {
        let is_label = matches!(self.word(range.start), "public" | "protected" | "private");
        range.start += if is_label && self.word(range.start + 1) == ":" { 2 } else { 0 };
        let (mut base, mut at) = (None, self.skip_attributes(range.start));
        while at < range.end {
            let word = self.word(at);
            if let Some(record) = self.record_at(at) {
                (base, at) = (Some(Base::Defined(record)), record.close);
            } else if word == "::" {
                base = None;
            } else if is_qualifier(word) || is_record_keyword(word) {
                // The type is still to come, or has been found.
            } else if matches!(word, "char" | "short" | "int" | "long" | "signed" | "unsigned")
                || (base.is_none() && is_name(word))
            {
                base = Some(Base::Named);
            } else {
                break;
            }
            at = self.skip_attributes(at + 1);
        }
        let parts = self.outline.split(&self.expansion.words, at..range.end, ",");
        let declarators = parts.into_iter().filter(|part| !part.is_empty());
        let declarators = declarators.map(|part| self.declarator(part)).collect::<Option<_>>()?;
        Some(Declaration { specifiers: range.start..at, base: base?, declarators })
    }

    fn declarator(&self, range: Range<usize>) -> Option<Declarator> {
        let (mut name, mut stars) = (None, 0);
        let mut at = self.skip_attributes(range.start);
        while at < range.end {
            match self.word(at) {
                "*" => stars += 1,
                "[" => at = self.outline.end_of(at),
                "(" if name.is_none() => {}
                ")" => {}
                "=" => break,
                word if is_qualifier(word) => {}
                word if is_name(word) && name.is_none() => name = Some(at),
                _ => return None,
            }
            at = self.skip_attributes(at + 1);
        }
        name.and(Some(Declarator { words: range.start..at, stars }))
    }
}
