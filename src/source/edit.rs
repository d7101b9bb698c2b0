//! Changes words of a source. A macro is spelled out only where an edit falls inside it, and no line
//! moves.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::Unit;
use super::lex::line_breaks;

/// What to write in place of a word.
pub(super) type Edits = BTreeMap<usize, String>;

impl Unit {
    pub(super) fn without_attributes(&self, words: &Range<usize>) -> Vec<usize> {
        let skip = |at| self.outline.skip_attributes(&self.expansion.words, at);
        std::iter::successors(Some(skip(words.start)), |at| Some(skip(at + 1)))
            .take_while(|at| *at < words.end)
            .collect()
    }

    pub(super) fn can_spell_out(&self, word: usize) -> bool {
        self.expansion.sites[self.expansion.site_of(word)].can_spell_out
    }

    pub(super) fn apply(&self, source: &str, edits: &Edits) -> String {
        let sites: BTreeSet<usize> =
            edits.keys().map(|&word| self.expansion.site_of(word)).collect();
        let (mut text, mut copied) = (String::new(), 0);
        for site in sites.into_iter().map(|site| &self.expansion.sites[site]) {
            text += &source[copied..site.span.start];
            for word in site.words.clone() {
                text.push(' ');
                text += edits.get(&word).unwrap_or(&self.expansion.words[word]);
            }
            text.push(' ');
            text += &"\n".repeat(line_breaks(&source[site.span.clone()]));
            copied = site.span.end;
        }
        text + &source[copied..]
    }
}
