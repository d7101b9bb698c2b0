//! Changes words of a source. A macro is replaced by its expansion only where an edit falls inside it, and no line
//! moves.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::expand::{Ambiguity, Location};
use crate::lex::line_breaks;
use crate::macros::Obstacle;
use crate::unit::Unit;

/// The replacement text for each edited word, by position.
pub(crate) type Edits = BTreeMap<usize, String>;

impl Unit {
    pub(crate) fn without_attributes(&self, words: &Range<usize>) -> Vec<usize> {
        let skip = |at| self.outline.skip_attributes(&self.expansion.words, at);
        std::iter::successors(Some(skip(words.start)), |at| Some(skip(at + 1)))
            .take_while(|at| *at < words.end)
            .collect()
    }

    pub(crate) fn location(&self, word: usize) -> &Location {
        &self.expansion.sites[self.expansion.site_of(word)].location
    }

    /// Checks that each of these words can be written out, with the rest of its macro.
    pub(crate) fn check_spelling<'a>(
        &self,
        words: impl IntoIterator<Item = &'a usize>,
    ) -> Result<(), Obstacle> {
        words.into_iter().try_for_each(|&word| {
            let site = &self.expansion.sites[self.expansion.site_of(word)];
            match site.ambiguity {
                None => Ok(()),
                Some(Ambiguity::Incomplete) => self.check_complete(),
                Some(Ambiguity::Leftover) => Err(format!(
                    "the macro at {} leaves the name of a macro unexpanded",
                    site.location
                )),
                Some(Ambiguity::Macro(reason)) => {
                    Err(format!("the macro at {} {reason}", site.location))
                }
            }
        })
    }

    pub(crate) fn apply(&self, source: &str, edits: &Edits) -> String {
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
