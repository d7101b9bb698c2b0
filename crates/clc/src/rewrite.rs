//! Gives kernels an offset for each pointer, by editing their own text.
//!
//! ```text
//!  kernel void k(global T *p) {
//!  kernel void k(global T *p, ulong offset) { p = (global void*)((global char*)p + offset);
//! ```
//!
//! Prototypes get the same parameters, and calls from other kernels pass zeros.

use crate::edit::Edits;
use crate::macros::Obstacle;
use crate::outline::{Mention, MentionKind};
use crate::unit::Unit;

/// An offset parameter is named with this prefix and its pointer's index.
pub const OFFSET_PREFIX: &str = "vaddr_offset_";
/// A pointer that [`Shift::Redeclare`] renames is named with this prefix and its index.
pub const RENAMED_PREFIX: &str = "vaddr_base_";

/// A kernel to rewrite, as the driver reports it.
#[derive(Debug)]
pub struct Target {
    /// The kernel's name.
    pub name: String,
    /// The number of parameters.
    pub params: usize,
    /// The parameters that need an offset.
    pub pointers: Vec<PointerParam>,
}

/// A kernel parameter that points into a buffer.
#[derive(Debug)]
pub struct PointerParam {
    /// The position among all the kernel's parameters.
    pub index: usize,
    /// The name, which is empty for an unnamed C++ parameter.
    pub name: String,
    /// The address space: `__global` or `__constant`.
    pub space: &'static str,
}

impl PointerParam {
    /// The name of the parameter that carries this pointer's offset.
    pub fn offset_name(&self) -> String {
        format!("{OFFSET_PREFIX}{}", self.index)
    }
}

/// The way to add the offset to a pointer whose type is a typedef, which may hide a `const` or an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shift {
    /// Assign to the parameter. That fails for `T *const p`.
    Assign,
    /// Rename the parameter, and declare its name in the body. That fails for `T p[]`.
    Redeclare,
}

impl Unit {
    /// Gives each target an offset parameter for each pointer, and leaves alone a target that cannot be edited.
    /// `source` is the text that the unit was made from.
    ///
    /// # Errors
    /// The first obstacle, if no target can be edited.
    pub fn rewrite(
        &self,
        source: &str,
        targets: &[Target],
        shift: Shift,
    ) -> Result<String, Obstacle> {
        let plans: Vec<_> = targets.iter().map(|target| self.plan(target, shift)).collect();
        if plans.iter().all(Result::is_err) {
            let first = plans.into_iter().find_map(Result::err);
            return Err(first.unwrap_or_else(|| "there is no kernel".into()));
        }
        Ok(self.apply(source, &plans.into_iter().flatten().flatten().collect()))
    }

    fn plan(&self, target: &Target, shift: Shift) -> Result<Edits, Obstacle> {
        let mut edits = Edits::new();
        if target.pointers.is_empty() {
            return Ok(edits);
        }
        let (definition, brace) = self.definition(&target.name)?;
        let prologue = self.prologue(target, definition, shift, &mut edits)?;
        edits.insert(brace, format!("{{{prologue}"));
        let declare = |pointer: &PointerParam| format!(", vaddr_offset {}", pointer.offset_name());
        let declared: String = target.pointers.iter().map(declare).collect();
        for mention in self.kernel_mentions(&target.name) {
            let appended = match mention.kind {
                MentionKind::Call => ", 0".repeat(target.pointers.len()),
                _ => declared.clone(),
            };
            edits.insert(mention.close, appended + ")");
        }
        self.check_spelling(edits.keys())?;
        Ok(edits)
    }

    /// The statements that shift each pointer. Renamed parameters go to `edits`.
    fn prologue(
        &self,
        target: &Target,
        definition: &Mention,
        shift: Shift,
        edits: &mut Edits,
    ) -> Result<String, Obstacle> {
        let words = &self.expansion.words;
        let params = self.outline.entries(words, definition);
        if params.len() != target.params {
            return Err(self.unreadable(&target.name));
        }
        let mut prologue = String::new();
        // C++ lets an unused parameter go without a name.
        for pointer in target.pointers.iter().filter(|pointer| !pointer.name.is_empty()) {
            let PointerParam { name, index, .. } = pointer;
            let param = self.without_attributes(&params[*index]);
            let name_at = param.iter().rfind(|&&at| words[at] == *name);
            let name_at = *name_at.ok_or_else(|| self.unreadable(&target.name))?;
            self.check_spelling([&name_at])?;
            let is_reference = words[name_at - 1] == "&";
            if !is_reference && self.form(&param, name_at).unwrap_or(shift) == Shift::Assign {
                prologue += &format!(" {name} = {};", self.shifted(pointer, name));
                continue;
            }
            self.check_spelling(&param)?;
            let declaration = param.iter().map(|&at| &*words[at]).collect::<Vec<_>>().join(" ");
            let renamed = format!("{RENAMED_PREFIX}{index}");
            let value = if is_reference {
                format!("*{}", self.shifted(pointer, &format!("&{renamed}")))
            } else {
                self.shifted(pointer, &renamed)
            };
            // The cast keeps an unused parameter from becoming an unused variable under `-Werror`.
            prologue += &format!(" {declaration} = {value}; (void){name};");
            edits.insert(name_at, renamed);
        }
        Ok(prologue)
    }

    /// The expression for `from` plus its offset.
    fn shifted(&self, pointer: &PointerParam, from: &str) -> String {
        let (space, offset) = (pointer.space, pointer.offset_name());
        if !self.is_cpp {
            return format!("({space} void*)(({space} vaddr_byte*){from} + {offset})");
        }
        // C++ does not convert from `void*`. The inner cast refuses a reference behind a typedef.
        let untyped = format!("static_cast<const volatile {space} void*>({from})");
        format!("(decltype(+{from}))(({space} vaddr_byte*){untyped} + {offset})")
    }

    /// The shift that a parameter's spelling requires. `None` if a typedef hides the pointer.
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
