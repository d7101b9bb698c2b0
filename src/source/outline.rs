//! Finds function definitions, prototypes and calls among expanded words.

use std::collections::HashMap;
use std::ops::Range;

use super::lex::is_name;

/// A name followed by a parenthesised list.
pub(super) struct Mention {
    pub open: usize,
    pub close: usize,
    pub kind: MentionKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MentionKind {
    /// With the position of its body's opening brace.
    Definition(usize),
    Prototype,
    Call,
}

#[derive(Default)]
pub(super) struct Outline {
    mentions: HashMap<String, Vec<Mention>>,
    callees: HashMap<String, Vec<String>>,
    /// For each opening bracket, the position of its partner.
    partners: HashMap<usize, usize>,
}

impl Outline {
    pub fn new(words: &[String]) -> Self {
        let mut outline = Self { partners: pair_brackets(words), ..Self::default() };
        // The function whose body is being read, and where that body ends.
        let mut inside: Option<(&String, usize)> = None;
        let mut at = 0;
        while at < words.len() {
            let (name, open) = (&words[at], at + 1);
            inside = inside.filter(|&(_, end)| at < end);
            let list = outline.partner(words, open, "(").filter(|_| is_name(name));
            at += 1;
            let Some(close) = list else { continue };
            if is_attribute(name) {
                at = close;
                continue;
            }
            let brace = outline.skip_attributes(words, close + 1);
            let kind = match (inside, outline.partner(words, brace, "{")) {
                (Some((caller, _)), _) => {
                    outline.callees.entry(caller.clone()).or_default().push(name.clone());
                    MentionKind::Call
                }
                (None, Some(end)) => {
                    (inside, at) = (Some((name, end)), brace);
                    MentionKind::Definition(brace)
                }
                (None, None) => MentionKind::Prototype,
            };
            outline.mentions.entry(name.clone()).or_default().push(Mention { open, close, kind });
        }
        outline
    }

    pub fn mentions(&self, name: &str) -> &[Mention] {
        self.mentions.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn reachable_from(&self, name: &str) -> Vec<&str> {
        let (mut reached, mut queue) = (Vec::new(), vec![name]);
        while let Some(caller) = queue.pop() {
            for callee in self.callees.get(caller).into_iter().flatten() {
                if callee != name && !reached.contains(&callee.as_str()) {
                    reached.push(callee.as_str());
                    queue.push(callee);
                }
            }
        }
        reached
    }

    /// The words of each entry of a mention's list.
    pub fn entries(&self, words: &[String], mention: &Mention) -> Vec<Range<usize>> {
        let (mut entries, mut start) = (Vec::new(), mention.open + 1);
        let mut at = start;
        while at < mention.close {
            if words[at] == "," {
                entries.push(start..at);
                start = at + 1;
            }
            at = self.end_of(at) + 1;
        }
        entries.push(start..mention.close);
        entries
    }

    /// The first position from `at` on that is not in an attribute.
    pub fn skip_attributes(&self, words: &[String], mut at: usize) -> usize {
        while let Some(close) =
            self.partner(words, at + 1, "(").filter(|_| is_attribute(&words[at]))
        {
            at = close + 1;
        }
        at
    }

    /// Where the bracket at `at` closes, or `at` if none opens there.
    pub fn end_of(&self, at: usize) -> usize {
        self.partners.get(&at).copied().unwrap_or(at)
    }

    fn partner(&self, words: &[String], at: usize, bracket: &str) -> Option<usize> {
        words.get(at).filter(|word| *word == bracket).and(self.partners.get(&at).copied())
    }
}

fn is_attribute(word: &str) -> bool {
    matches!(word, "__attribute__" | "__attribute")
}

/// A closing bracket of the wrong kind pairs with nothing.
fn pair_brackets(words: &[String]) -> HashMap<usize, usize> {
    let (mut partners, mut open) = (HashMap::new(), Vec::new());
    for (at, word) in words.iter().enumerate() {
        match word.as_str() {
            "(" => open.push((at, ")")),
            "[" => open.push((at, "]")),
            "{" => open.push((at, "}")),
            closing => partners.extend(
                open.pop_if(|(_, wanted)| *wanted == closing).map(|(start, _)| (start, at)),
            ),
        }
    }
    partners
}
