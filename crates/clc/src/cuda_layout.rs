//! Makes NVRTC lay out structs, unions and enums as OpenCL C does. NVRTC differs in three ways:
//!
//! - NVRTC ignores attributes after a closing brace, so they move behind the keyword.
//! - NVRTC lets `aligned` lower an alignment, which in C only `packed` or a typedef can.
//! - Of several `aligned` on a member NVRTC takes the last, where C takes the largest.
//!
//! So each aligned member gets a last attribute with the right value. A struct's own `aligned` goes
//! to its first member, where it can only raise the struct's alignment.

use crate::attributes::Attribute;
use crate::declarations::{Base, Declaration, Declarator, Record};
use crate::edit::Edits;
use crate::lex::words;
use crate::unit::Unit;

/// The alignment that `aligned` gives when it has no argument.
const LARGEST_ALIGNMENT: &str = "16";

fn alignments(attributes: &[Attribute]) -> Vec<String> {
    let aligned = attributes.iter().filter(|attribute| attribute.name == "aligned");
    let given =
        aligned.map(|attribute| attribute.arguments.clone().filter(|text| !text.is_empty()));
    given.map(|number| number.unwrap_or(LARGEST_ALIGNMENT.into())).collect()
}

fn is_packed(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| attribute.name == "packed")
}

fn largest(alignments: impl IntoIterator<Item = String>) -> String {
    alignments.into_iter().fold("1".into(), |all, one| format!("vaddr_larger({all}, {one})"))
}

impl Unit {
    pub(crate) fn layout_edits(&self, source: &str) -> Edits {
        let in_directive = words(source).windows(2).any(|pair| pair == ["pragma", "pack"]);
        let is_operand = |word: &String| {
            word.strip_prefix('"').is_some_and(|text| text.trim_start().starts_with("pack"))
        };
        let has_pack_pragma = in_directive || self.expansion.words.iter().any(is_operand);
        let mut edits = Edits::new();
        // Inner definitions come first, so that an outer one can add to their edits.
        for record in (0..self.expansion.words.len()).rev().filter_map(|at| self.record_at(at)) {
            self.edit_record(record, has_pack_pragma, &mut edits);
        }
        edits
    }

    fn edit_record(&self, record: Record, has_pack_pragma: bool, edits: &mut Edits) {
        let (head, tail) = (record.keyword..record.open, record.close + 1..record.end);
        let attributes = [self.attributes(head.clone()), self.attributes(tail.clone())].concat();
        let members =
            if self.word(record.keyword) == "enum" { Vec::new() } else { self.members(record) };
        let mut own = alignments(&attributes);
        let must_move = !own.is_empty() || !tail.is_empty();

        // `#pragma pack` would limit a member's alignment, and a C++ base comes before any member.
        let first = members.first().and_then(Option::as_ref).filter(|first| {
            let is_static =
                first.specifiers.clone().any(|at| matches!(self.word(at), "static" | "typedef"));
            let has_base = head.clone().any(|at| self.word(at) == ":");
            !(has_pack_pragma || has_base || is_static || first.declarators.is_empty())
        });
        let mut inherited = if first.is_some() { std::mem::take(&mut own) } else { Vec::new() };
        for member in members.iter().flatten() {
            for declarator in &member.declarators {
                let inherited = std::mem::take(&mut inherited);
                self.edit_member(member, declarator, inherited, is_packed(&attributes), edits);
            }
        }
        if must_move {
            let lists = [self.attribute_lists(head), self.attribute_lists(tail)].concat();
            edits.extend(lists.into_iter().flatten().map(|at| (at, String::new())));
            // Unlike the attribute, `alignas` is an error where it would lower the alignment.
            let aligned = (!own.is_empty()).then(|| format!("alignas({})", largest(own)));
            let others = attributes.iter().filter(|attribute| attribute.name != "aligned");
            let keyword = [self.word(record.keyword).to_owned()].into_iter();
            let all: Vec<String> =
                keyword.chain(aligned).chain(others.map(Attribute::to_string)).collect();
            edits.insert(record.keyword, all.join(" "));
        }
    }

    /// `wanted` are the alignments that the member takes over from its struct.
    fn edit_member(
        &self,
        member: &Declaration,
        declarator: &Declarator,
        mut wanted: Vec<String>,
        in_packed: bool,
        edits: &mut Edits,
    ) {
        let Declaration { specifiers, base, .. } = member;
        // The attributes of a type that is defined here are that type's.
        let (start, end) = match *base {
            Base::Defined(inner) => (inner.keyword, inner.end),
            Base::Named => (specifiers.end, specifiers.end),
        };
        let ranges = [specifiers.start..start, end..specifiers.end, declarator.words.clone()];
        let attributes = ranges.map(|range| self.attributes(range)).concat();
        wanted.extend(alignments(&attributes));
        if wanted.is_empty() {
            return;
        }
        if !in_packed && !is_packed(&attributes) {
            wanted.push(format!("alignof({})", self.element_type(member, declarator, edits)));
        }
        let next = declarator.words.end;
        let attribute = Attribute { name: "aligned".into(), arguments: Some(largest(wanted)) };
        edits.insert(next, format!("{attribute} {}", self.word(next)));
    }

    /// A type that is aligned as the member would be without attributes. An anonymous struct gets a tag, so that it can be named.
    fn element_type(
        &self,
        member: &Declaration,
        declarator: &Declarator,
        edits: &mut Edits,
    ) -> String {
        match member.base {
            _ if declarator.stars > 0 => "void*".to_owned(),
            Base::Defined(Record { keyword, tag: Some(tag), .. }) => {
                format!("{} {}", self.word(keyword), self.word(tag))
            }
            Base::Defined(Record { open, .. }) => {
                edits.insert(open, format!("vaddr_type_{open} {{"));
                format!("vaddr_type_{open}")
            }
            Base::Named => {
                let spelled =
                    self.without_attributes(&member.specifiers).into_iter().map(|at| self.word(at));
                spelled
                    .filter(|word| !matches!(*word, "static" | "mutable" | "typedef"))
                    .collect::<Vec<_>>()
                    .join(" ")
            }
        }
    }
}
