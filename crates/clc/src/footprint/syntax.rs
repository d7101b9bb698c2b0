//! Turns the words of a kernel, and of the functions that it calls, into C that `lang-c` parses.
//!
//! Address spaces travel as Clang's nullability qualifiers, which may stand in the same places.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use lang_c::ast::TranslationUnit;
use lang_c::driver::{Config, parse_preprocessed};

use super::cause::{At, Cause, Reason};
use super::types::Type;
use crate::declarations::is_record_keyword;
use crate::expand::Ambiguity;
use crate::lex::is_name;
use crate::outline::{Item, is_attribute};
use crate::unit::Unit;

/// The parser recurses, and copies each bracket's contents once for each bracket around it.
const MOST_BRACKETS: usize = 256;
/// The parser's time doubles with each level of the brackets that may put an expression inside a type, such as `[`.
const MOST_DOUBLINGS: usize = 8;
/// A longer chain of declarations that need each other gets all others too, so that the search stays linear.
const MOST_ROUNDS: usize = 8;
/// Each operator or keyword of a statement may add a level to the tree.
const MOST_LEVELS: usize = 2048;

/// The attributes that change neither a layout nor which function is called.
const HINTS: [&str; 19] = [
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
    "qcom_reqd_sub_group_size",
    "qcom_wave_pair_mode",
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
    /// The offsets of the words that followed `aligned`, or any other `packed`.
    layout_attributes: Vec<usize>,
    /// The offsets of the keywords of the structs and unions that are defined as `packed`.
    pub packed: Vec<usize>,
    /// The offsets of the `goto`s that name each label.
    gotos: BTreeMap<String, Vec<usize>>,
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

    /// Whether a `goto` within `span` names a label.
    pub fn goes_to(&self, label: &str, span: Range<usize>) -> bool {
        self.gotos.get(label).is_some_and(|offsets| offsets.iter().any(|it| span.contains(it)))
    }

    fn push(&mut self, at: usize, word: &str) {
        self.words.push((self.text.len(), at as At));
        self.text.push_str(word);
        self.text.push(' ');
    }
}

impl Unit {
    pub(super) fn items(&self) -> &[Item] {
        self.items.get_or_init(|| {
            let (mut items, mut start, mut at) = (Vec::new(), 0, 0);
            while at < self.expansion.words.len() {
                let body = self.definition_at(at).map(|(_, body)| body);
                let function = body.map(|_| at - 1);
                let is_last = body.is_some() || self.word(at) == ";";
                at = self.outline.end_of(body.unwrap_or(at)) + 1;
                if is_last {
                    let is_prototype = body.is_none() && self.is_prototype(&(start..at));
                    items.extend((at - start > 1).then_some(Item {
                        words: start..at,
                        function,
                        is_prototype,
                    }));
                    start = at;
                }
            }
            items
        })
    }

    /// Whether a declaration only announces a function.
    fn is_prototype(&self, words: &Range<usize>) -> bool {
        let words = Vec::from_iter(self.without_attributes(words).iter().map(|&at| self.word(at)));
        words.ends_with(&[")", ";"]) && !words.iter().any(|it| matches!(*it, "typedef" | "=" | "{"))
    }

    /// The names that a declaration may declare, and some more.
    fn declared_names(&self, words: &Range<usize>) -> impl Iterator<Item = &str> {
        let is_last = |next: &str| next != "*" && (!is_name(next) || next.starts_with("__"));
        let names = words.clone().filter(move |&at| is_last(self.word(at + 1)));
        names.map(|at| self.word(at)).filter(|word| is_name(word) && !is_record_keyword(word))
    }

    /// The kernel `name`, its callees, and the declarations at the top level that they may need.
    fn items_for(&self, name: &str) -> Vec<&Item> {
        let callees = self.outline.reachable_from(name);
        let (mut kept, mut declarations) = (Vec::new(), Vec::new());
        for item in self.items() {
            match item.function.map(|at| self.word(at)) {
                Some(function) if function == name || callees.contains(&function) => {
                    kept.push(item)
                }
                None if !item.is_prototype => declarations.push(item),
                _ => {}
            }
        }
        let (mut used, mut seen) = (HashSet::new(), 0);
        for _ in 0..MOST_ROUNDS {
            let words = kept[seen..].iter().flat_map(|item| item.words.clone());
            used.extend(words.map(|at| self.word(at)).filter(|word| is_name(word)));
            seen = kept.len();
            kept.extend(declarations.extract_if(.., |item| {
                self.is_cpp || self.declared_names(&item.words).any(|name| used.contains(name))
            }));
            if kept.len() == seen || declarations.is_empty() {
                declarations.clear();
                break;
            }
        }
        kept.extend(declarations);
        kept.sort_by_key(|item| item.words.start);
        kept
    }

    /// Parses the kernel `name`, with all that it needs.
    pub(super) fn parse(&self, name: &str) -> Result<(TranslationUnit, Text), Cause> {
        if self.is_cpp
            && let Some(at) = self.expansion.words.iter().position(|word| word == "operator")
        {
            return Err(Reason::Syntax("an overloaded operator").at(at as At));
        }
        let items = self.items_for(name);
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
        let (mut open, mut outer, mut doublings) = (Vec::new(), 0, 0);
        for at in words {
            let word = self.word(at);
            match word {
                "(" | "[" | "{" => {
                    open.push((keywords, others + 1, doublings));
                    let before = self.word(at.saturating_sub(1)).trim_matches('_');
                    let takes_type = matches!(before, "Alignas" | "Alignof" | "alignof" | "typeof");
                    doublings += usize::from(word == "[" || takes_type);
                    (outer, keywords, others) = (outer + keywords + others + 1, 0, 0);
                }
                ")" | "]" | "}" => {
                    (keywords, others, doublings) = open.pop().unwrap_or_default();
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
            if open.len() > MOST_BRACKETS
                || doublings > MOST_DOUBLINGS
                || outer + keywords + others > MOST_LEVELS
            {
                return Err(Reason::Limit.at(at as At));
            }
        }
        Ok(())
    }

    fn spell(&self, item: &Item, text: &mut Text) -> Result<(), Cause> {
        let mut sites = self.expansion.sites_of(&item.words).iter();
        if let Some(site) =
            sites.find(|it| !matches!(it.ambiguity, None | Some(Ambiguity::Leftover)))
        {
            let reason = Reason::Syntax("a macro that drivers may read differently");
            return Err(reason.at(site.words.start as At));
        }
        let (mut at, mut understood) = (item.words.start, Vec::new());
        while at < item.words.end {
            let word = self.word(at);
            if matches!(word, "struct" | "union")
                && let Some(attribute) = self.packed_attribute(at)
            {
                text.packed.push(text.text.len());
                understood.push(attribute);
            } else if word == "goto" {
                text.gotos.entry(self.word(at + 1).to_owned()).or_default().push(text.text.len());
            }
            if understood.pop_if(|attribute| *attribute == at).is_some() {
                at = self.outline.end_of(at + 1);
            } else if is_attribute(word) {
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

    /// The position of a lone `packed` that follows the keyword or the braces of a struct's definition.
    fn packed_attribute(&self, keyword: usize) -> Option<usize> {
        let tag = self.outline.skip_attributes(&self.expansion.words, keyword + 1);
        let brace = tag + usize::from(is_name(self.word(tag)));
        let is_packed = |&at: &usize| {
            self.word(at).starts_with("__attribute")
                && self.word(at + 3).trim_matches('_') == "packed"
                && self.outline.end_of(at + 1) == at + 5
        };
        let places = [keyword + 1, self.outline.end_of(brace) + 1];
        if self.word(brace) == "{" { places.into_iter().find(is_packed) } else { None }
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
