//! Translates to CUDA C++ the parts of OpenCL C that macros cannot translate.

use std::fmt::Write;
use std::ops::Range;

use crate::error::Error;
use crate::lex::{self, Role};
use crate::outline::Mention;
use crate::unit::Unit;

/// The built-ins that show a kernel how its work-items are grouped.
const GROUP_FUNCTIONS: [&str; 7] = [
    "barrier",
    "work_group_barrier",
    "get_enqueued_local_size",
    "get_group_id",
    "get_local_id",
    "get_local_size",
    "get_num_groups",
];

/// The facts that are needed to generate a CUDA entry point for a kernel.
#[derive(Debug)]
pub struct KernelOutline {
    /// The kernel's name.
    pub name: String,
    /// The parameters, in order.
    pub params: Vec<ParamOutline>,
    /// The arguments of `reqd_work_group_size`.
    pub required_group: Option<String>,
    /// Whether the kernel, or a function that it calls, uses a built-in that depends on the work-group.
    pub uses_groups: bool,
}

/// A parameter of a [`KernelOutline`].
#[derive(Debug)]
pub struct ParamOutline {
    /// The declaration after macro expansion, without attributes.
    pub declaration: String,
    /// Whether the parameter points to `local` memory.
    pub is_local: bool,
}

/// `-D` and `-U` options as lines of source.
pub fn definitions(macros: &[(String, Option<String>)]) -> String {
    macros.iter().fold(String::new(), |mut text, (name, value)| {
        let _ = match value {
            // The blank line ends a value whose last character is a backslash.
            Some(value) => writeln!(text, "#define {name} {value}\n"),
            None => writeln!(text, "#undef {name}"),
        };
        text
    })
}

fn is_local(word: &str) -> bool {
    matches!(word, "local" | "__local")
}

/// Whether `word` names a type that CUDA lacks, or lays out differently.
fn is_outside_subset(word: &str) -> bool {
    let scalar = word.trim_end_matches(|c: char| c.is_ascii_digit());
    match (scalar.strip_prefix('u').unwrap_or(scalar), &word[scalar.len()..]) {
        ("char" | "short" | "int" | "float", "3" | "8" | "16") => true,
        ("long" | "double", "3" | "4" | "8" | "16") => true,
        ("half", "" | "2" | "3" | "4" | "8" | "16") => true,
        _ => {
            let image =
                word.strip_prefix("image").and_then(|rest| rest.strip_prefix(['1', '2', '3']));
            image.is_some_and(|rest| rest.starts_with("d_") && rest.ends_with("_t"))
                || matches!(word, "sampler_t" | "ext_vector_type" | "vector_size")
        }
    }
}

impl Unit {
    /// Whether `_Pragma` turns `FP_CONTRACT` off.
    pub fn forbids_contraction(&self) -> bool {
        let is_off = |text: &str| lex::words(text).ends_with(&["FP_CONTRACT".into(), "OFF".into()]);
        let mut operands = self.expansion.words.windows(3).filter(|words| words[0] == "_Pragma");
        operands.any(|words| is_off(words[2].trim_matches('"')))
    }

    /// The source, with `__shared__` on each variable in local memory, and with OpenCL C's layouts and integers.
    /// `definitions` are the lines that will be compiled in front of it.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the source uses something that CUDA cannot express.
    pub fn for_cuda(&self, source: &str, definitions: &str) -> Result<String, Error> {
        // `__shared__` is itself a macro, made of these names.
        let hijacks = |line: &lex::Line| {
            line.role() == Role::Define
                && matches!(line.word(2), "shared" | "__shared__" | "__location__" | "__annotate__")
        };
        let is_hijacked =
            [source, definitions].iter().any(|text| lex::lines(text).iter().any(hijacks));
        let words = &self.expansion.words;
        let refuse = |at: usize, construct: &str| {
            let location = self.location(at);
            Err(Error::Unsupported(format!(
                "{location}: {construct} is outside the subset for CUDA"
            )))
        };
        if let Some(at) = words.iter().position(|word| is_outside_subset(word)) {
            return refuse(at, &format!("the type `{}`", words[at]));
        }
        if let Some(at) = self.empty_record() {
            return refuse(at, "an empty struct or union, which has one byte there,");
        }
        let (mut edits, mut at) = (self.shift_edits(), 0);
        if std::ffi::c_char::MIN == 0 {
            edits.extend(self.char_edits());
        }
        edits.extend(self.layout_edits(source));
        while at < words.len() {
            if is_local(&words[at]) {
                let mut before =
                    words[..at].iter().rev().take_while(|word| lex::is_name(word) || *word == "*");
                if before.any(|word| word == "typedef" || word == "*") {
                    return refuse(at, "`local` in a typedef or after a `*`");
                }
                match self.declarators(at) {
                    (_, 0) => {}
                    _ if is_hijacked => {
                        return refuse(
                            at,
                            "a local variable beside a macro named `shared` or `__shared__`",
                        );
                    }
                    (0, _) => drop(edits.insert(at, "__shared__".into())),
                    _ => return refuse(at, "one declaration of local variables and pointers"),
                }
            }
            if words[at] == "private" && words.get(at + 1).is_some_and(|next| next == ":") {
                // The macro for the address space would erase it.
                edits.insert(at, "protected".into());
            }
            if let Some((definition, brace)) = self.definition_at(at) {
                // C++ allows none after a definition's parameters. They are only hints.
                let attributes = definition.close + 1..brace;
                let attributes = attributes.filter(|at| self.check_spelling([at]).is_ok());
                edits.extend(attributes.map(|at| (at, String::new())));
            }
            // Parentheses hold only parameters and casts, where `local` describes a pointer.
            at = if words[at] == "(" { self.outline.end_of(at) } else { at } + 1;
        }
        self.check_spelling(edits.keys()).map_err(|obstacle| {
            Error::Unsupported(format!(
                "a macro with a local variable, a shift or a type's attribute must be spelled out for CUDA, \
                 but {obstacle}"
            ))
        })?;
        Ok(self.apply(source, &edits))
    }

    /// The first struct or union with no members. In C++ for OpenCL one has a byte, as it has on CUDA.
    fn empty_record(&self) -> Option<usize> {
        let words = &self.expansion.words;
        let is_empty = |at: usize| {
            let next = self.outline.skip_attributes(words, at + 1);
            let brace = next + usize::from(lex::is_name(self.word(next)));
            self.word(brace) == "{" && self.word(brace + 1) == "}"
        };
        (0..words.len())
            .find(|&at| !self.is_cpp && matches!(self.word(at), "struct" | "union") && is_empty(at))
    }

    /// How many pointers, and how many other things, are declared from `start` to the semicolon.
    fn declarators(&self, start: usize) -> (usize, usize) {
        let words = &self.expansion.words;
        let (mut pointers, mut others) = (0, 0);
        let (mut at, mut is_pointer, mut in_initialiser) = (start, false, false);
        loop {
            let word = words.get(at).map_or(";", String::as_str);
            match word {
                "*" | "&" if !in_initialiser => is_pointer = true,
                "=" => in_initialiser = true,
                // A function that returns a pointer.
                "(" if self.definition_at(at).is_some() => return (1, 0),
                "," | ";" => {
                    *(if is_pointer { &mut pointers } else { &mut others }) += 1;
                    if word == ";" {
                        return (pointers, others);
                    }
                    (is_pointer, in_initialiser) = (false, false);
                }
                // As in `(*rows)[4]`.
                "(" if !in_initialiser && !is_pointer => {}
                _ => at = self.outline.end_of(at),
            }
            at = self.outline.skip_attributes(words, at + 1);
        }
    }

    /// The kernels that are defined, in source order.
    pub fn kernels(&self) -> Vec<KernelOutline> {
        let definitions = (0..self.expansion.words.len()).filter_map(|at| self.definition_at(at));
        definitions.filter_map(|(definition, brace)| self.kernel(definition, brace)).collect()
    }

    fn kernel(&self, definition: &Mention, brace: usize) -> Option<KernelOutline> {
        let words = &self.expansion.words;
        let name = &words[definition.open - 1];
        let start = self.is_kernel(definition).then(|| self.head(definition).start)?;
        let required = (start..brace).find(|&at| words[at] == "reqd_work_group_size");
        let param = |entry: Range<usize>| {
            let kept: Vec<&str> =
                self.without_attributes(&entry).into_iter().map(|at| &*words[at]).collect();
            let is_local = kept.iter().any(|word| is_local(word));
            let declaration =
                kept.join(" ").replace("* ", "*").replace(" [ ", "[").replace(" ]", "]");
            (!matches!(kept[..], [] | ["void"])).then_some(ParamOutline { declaration, is_local })
        };
        Some(KernelOutline {
            name: name.to_owned(),
            params: self.outline.entries(words, definition).into_iter().filter_map(param).collect(),
            required_group: required
                .and_then(|at| words.get(at + 2..self.outline.end_of(at + 1)))
                .map(|arguments| arguments.join(" ")),
            uses_groups: self
                .outline
                .reachable_from(name)
                .iter()
                .any(|callee| GROUP_FUNCTIONS.contains(callee)),
        })
    }
}
