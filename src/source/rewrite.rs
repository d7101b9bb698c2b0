//! Gives kernels an offset for each pointer, by editing their own text.
//!
//! ```text
//!  kernel void k(global T *p) {
//!  kernel void k(global T *p, ulong offset) { p = (global void*)((global char*)p + offset);
//! ```
//!
//! Prototypes get the same parameters, and calls from other kernels pass zeros.

use super::Unit;
use super::edit::Edits;
use super::outline::{Mention, MentionKind};

/// A kernel as the driver reports it.
pub(crate) struct Target {
    pub name: String,
    pub params: usize,
    pub pointers: Vec<PointerParam>,
}

pub(crate) struct PointerParam {
    pub index: usize,
    pub name: String,
    pub space: &'static str,
}

impl PointerParam {
    pub fn offset_name(&self) -> String {
        format!("vaddr_offset_{}", self.index)
    }
}

/// How to shift a pointer whose type is a typedef, which may hide a `const` or an array.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shift {
    /// Assign to the parameter. That fails for `T *const p`.
    Assign,
    /// Rename the parameter, and declare its name in the body. That fails for `T p[]`.
    Redeclare,
}

impl Unit {
    /// The source with every target rewritten that can be. `None` if none can, although some need it.
    pub fn rewrite(&self, source: &str, targets: &[Target], shift: Shift) -> Option<String> {
        let mut edits = Edits::new();
        let mut any_fit = false;
        for target in targets {
            let planned = self.plan(target, shift);
            any_fit |= planned.is_some();
            edits.extend(planned.into_iter().flatten());
        }
        any_fit.then(|| self.apply(source, &edits))
    }

    fn plan(&self, target: &Target, shift: Shift) -> Option<Edits> {
        let mut edits = Edits::new();
        if target.pointers.is_empty() {
            return Some(edits);
        }
        let declare = |pointer: &PointerParam| format!(", vaddr_offset {}", pointer.offset_name());
        let declared: String = target.pointers.iter().map(declare).collect();
        let mut definitions = 0;
        for mention in self.outline.mentions(&target.name) {
            let appended = match mention.kind {
                MentionKind::Call => ", 0".repeat(target.pointers.len()),
                MentionKind::Prototype => declared.clone(),
                MentionKind::Definition(brace) => {
                    definitions += 1;
                    let prologue = self.prologue(target, mention, shift, &mut edits)?;
                    edits.insert(brace, format!("{{{prologue}"));
                    declared.clone()
                }
            };
            edits.insert(mention.close, appended + ")");
        }
        (definitions == 1 && edits.keys().all(|&word| self.can_spell_out(word))).then_some(edits)
    }

    /// The statements that shift each pointer. Renamed parameters go to `edits`.
    fn prologue(
        &self,
        target: &Target,
        definition: &Mention,
        shift: Shift,
        edits: &mut Edits,
    ) -> Option<String> {
        let words = &self.expansion.words;
        let params = self.outline.entries(words, definition);
        let mut prologue = String::new();
        for pointer in &target.pointers {
            let PointerParam { name, space, index } = pointer;
            let param = self
                .without_attributes(params.get(*index).filter(|_| params.len() == target.params)?);
            let name_at = *param.iter().rfind(|&&at| words[at] == *name)?;
            let shifted = |from: &str| {
                format!("({space} void*)(({space} vaddr_byte*){from} + {})", pointer.offset_name())
            };
            if !self.can_spell_out(name_at) {
                return None;
            }
            if self.form(&param, name_at).unwrap_or(shift) == Shift::Assign {
                prologue += &format!(" {name} = {};", shifted(name));
                continue;
            }
            let spelled =
                param.iter().map(|&at| self.can_spell_out(at).then_some(words[at].as_str()));
            let declaration = spelled.collect::<Option<Vec<&str>>>()?.join(" ");
            let renamed = format!("vaddr_base_{index}");
            // The cast keeps an unused parameter from becoming an unused variable under `-Werror`.
            prologue += &format!(" {declaration} = {}; (void){name};", shifted(&renamed));
            edits.insert(name_at, renamed);
        }
        Some(prologue)
    }

    /// The form that a parameter's own spelling calls for, if it shows.
    fn form(&self, param: &[usize], name_at: usize) -> Option<Shift> {
        let word = |at: &usize| self.expansion.words[*at].as_str();
        let (before, after) = param.split_at(param.partition_point(|&at| at <= name_at));
        if after.first().map(word) == Some("[") {
            return Some(Shift::Assign);
        }
        let qualifiers = &before[before.iter().rposition(|at| word(at) == "*")?..];
        let is_const =
            qualifiers.iter().any(|at| matches!(word(at), "const" | "__const" | "__const__"));
        Some(if is_const { Shift::Redeclare } else { Shift::Assign })
    }
}
