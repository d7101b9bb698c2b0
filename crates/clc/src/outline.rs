//! Finds function definitions, prototypes and calls among expanded words.

use std::collections::HashMap;
use std::ops::Range;

use crate::lex::is_name;

/// A name followed by a parenthesised list.
#[derive(Debug)]
pub(crate) struct Mention {
    pub open: usize,
    pub close: usize,
    pub kind: MentionKind,
}

impl Mention {
    /// The position of the opening brace, if this is a definition.
    pub fn body(&self) -> Option<usize> {
        match self.kind {
            MentionKind::Definition(brace) => Some(brace),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MentionKind {
    /// With the position of its body's opening brace.
    Definition(usize),
    Prototype,
    Call,
}

/// Stands for the code that C++ may run without naming it, such as constructors and operators. This
/// pseudo-function includes all code inside classes, and counts as called by every function.
const IMPLICIT: &str = "";

/// A declaration or a function at the top level.
#[derive(Debug)]
pub(crate) struct Item {
    pub words: Range<usize>,
    /// The position of the name of the function that it defines.
    pub function: Option<usize>,
    pub is_prototype: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Outline {
    mentions: HashMap<String, Vec<Mention>>,
    callees: HashMap<String, Vec<String>>,
    /// For each opening bracket, the position of its partner.
    partners: HashMap<usize, usize>,
}

impl Outline {
    pub fn new(words: &[String]) -> Self {
        let mut outline = Self { partners: pair_brackets(words), ..Self::default() };
        let has_templates = words.iter().any(|word| word == "template");
        // The function whose body is being read, and where that body ends.
        let mut inside: Option<(&str, usize)> = None;
        let mut at = 0;
        while at < words.len() {
            let (name, open, before) = (&words[at], at + 1, &words[..at]);
            let previous = before.last().map_or("", String::as_str);
            inside = inside.filter(|&(_, end)| at < end);
            if inside.is_none() && name == "{" && !opens_scope(before) {
                inside = Some((IMPLICIT, outline.end_of(at)));
            }
            at += 1;
            if !is_name(name) {
                continue;
            }
            let Some(close) = outline.partner(words, open, "(") else {
                let may_be_template = has_templates && words.get(open).is_some_and(|w| w == "<");
                if may_be_template && let Some((caller, _)) = inside {
                    outline.note_call(caller, name);
                }
                continue;
            };
            if is_attribute(name) {
                at = close;
                continue;
            }
            let brace = outline.skip_attributes(words, close + 1);
            let is_method = matches!(previous, "." | "->")
                || words.get(brace).is_some_and(|word| word == "{" || word == "const");
            let kind = match (inside, outline.partner(words, brace, "{")) {
                (Some(_), _) if is_method => continue,
                (Some((caller, _)), _) => {
                    outline.note_call(caller, name);
                    MentionKind::Call
                }
                (None, Some(end)) => {
                    let is_member = matches!(previous, "::" | ":" | "," | "~");
                    (inside, at) = (Some((if is_member { IMPLICIT } else { name }, end)), brace);
                    MentionKind::Definition(brace)
                }
                (None, None) => MentionKind::Prototype,
            };
            outline.mentions.entry(name.clone()).or_default().push(Mention { open, close, kind });
        }
        outline
    }

    fn note_call(&mut self, caller: &str, callee: &str) {
        self.callees.entry(caller.to_owned()).or_default().push(callee.to_owned());
    }

    pub fn mentions(&self, name: &str) -> &[Mention] {
        self.mentions.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn reachable_from(&self, name: &str) -> Vec<&str> {
        let (mut reached, mut queue) = (Vec::new(), vec![name, IMPLICIT]);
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
        self.split(words, mention.open + 1..mention.close, ",")
    }

    /// Splits `range` at each `separator` that is outside brackets.
    pub fn split(
        &self,
        words: &[String],
        range: Range<usize>,
        separator: &str,
    ) -> Vec<Range<usize>> {
        let (mut parts, mut start) = (Vec::new(), range.start);
        let mut at = start;
        while at < range.end {
            if words[at] == separator {
                parts.push(start..at);
                start = at + 1;
            }
            at = self.end_of(at) + 1;
        }
        parts.push(start..range.end);
        parts
    }

    /// The first position from `at` on that is not in an attribute.
    pub fn skip_attributes(&self, words: &[String], mut at: usize) -> usize {
        while let Some(close) = self.partner(words, at + 1, "(")
            && is_attribute(&words[at])
        {
            at = close + 1;
        }
        at
    }

    /// The position of the bracket that closes the one at `at`, or `at` if none opens there.
    pub fn end_of(&self, at: usize) -> usize {
        self.partners.get(&at).copied().unwrap_or(at)
    }

    fn partner(&self, words: &[String], at: usize, bracket: &str) -> Option<usize> {
        words.get(at).filter(|word| *word == bracket).and(self.partners.get(&at).copied())
    }
}

/// `_Pragma` counts, since it can stand between any two words too.
pub(crate) fn is_attribute(word: &str) -> bool {
    matches!(word, "__attribute__" | "__attribute" | "_Pragma")
}

/// Whether a brace after these words opens a namespace, or an `extern "C"` block.
pub(crate) fn opens_scope(before: &[String]) -> bool {
    let mut names = before.iter().rev().take_while(|word| is_name(word) || *word == "::");
    names.any(|word| word == "namespace") || before.last().is_some_and(|word| word.starts_with('"'))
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
