//! Guesses a source's branches and kernels, so that the first build can already use the rewritten text.
//! A wrong guess costs another build and nothing else, because that build reports the truth.

use std::collections::BTreeSet;

use crate::condition::holds;
use crate::lex::{self, Role};
use crate::macros::Macros;
use crate::probe::BRANCH_PROBE;
use crate::rewrite::{PointerParam, Target};
use crate::unit::Unit;

/// The words of a parameter that do not name its type.
const QUALIFIERS: [&str; 10] = [
    "global",
    "constant",
    "private",
    "const",
    "volatile",
    "restrict",
    "read_only",
    "write_only",
    "read_write",
    "*",
];

/// The branch probes that a driver would report if it had the `-D` options in `predefined`.
pub fn likely_branches(source: &str, predefined: &str, options: &str) -> Vec<String> {
    let mut macros = Macros::from_options(&format!("{predefined} {options}"));
    // For each open conditional, whether the text around it is active, and whether a branch has been taken.
    let (mut open, mut is_active) = (Vec::<(bool, bool)>::new(), true);
    let (mut taken, mut branch) = (Vec::new(), 0);
    for line in lex::lines(source) {
        match line.role() {
            Role::Define if is_active => macros.define(&line.tokens[2..], None),
            Role::Undef if is_active => macros.undefine(line.word(2)),
            Role::EndIf => is_active = open.pop().is_none_or(|(around, _)| around),
            role @ (Role::If | Role::Else) => {
                let (around, was_taken) = if role == Role::If {
                    (is_active, false)
                } else {
                    open.pop().unwrap_or_default()
                };
                is_active = around && !was_taken && holds(&line, &mut macros);
                open.push((around, was_taken || is_active));
                taken.extend(is_active.then(|| format!("{BRANCH_PROBE}{branch}")));
                branch += 1;
            }
            _ => {}
        }
    }
    taken
}

impl Unit {
    /// Guesses the kernels from the spelling of their parameters. Returns them sorted by name, with the parameter
    /// types whose layout the driver can be asked for.
    pub fn likely_kernels(&self) -> (Vec<Target>, BTreeSet<String>) {
        let (words, mut targets, mut types) = (&self.expansion.words, Vec::new(), BTreeSet::new());
        let definitions = (0..words.len()).filter_map(|at| self.definition_at(at));
        for (definition, _) in definitions.filter(|(definition, _)| self.is_kernel(definition)) {
            let (name, entries) =
                (&words[definition.open - 1], self.outline.entries(words, definition));
            let mut target =
                Target { name: name.clone(), params: entries.len(), pointers: Vec::new() };
            for (index, entry) in entries.iter().enumerate() {
                let param = self.without_attributes(entry).into_iter().map(|at| self.word(at));
                let param: Vec<&str> = param.take_while(|word| *word != "[").collect();
                let has = |wanted: &str| param.iter().any(|word| word.trim_matches('_') == wanted);
                let Some((name, declared)) =
                    param.split_last().filter(|(name, _)| lex::is_name(name))
                else {
                    continue;
                };
                let space = ["__global", "__constant"].into_iter().find(|space| has(&space[2..]));
                target.pointers.extend(space.map(|space| PointerParam {
                    index,
                    name: (*name).to_owned(),
                    space,
                }));
                let spelled =
                    declared.iter().filter(|word| !QUALIFIERS.contains(&word.trim_matches('_')));
                let spelled: Vec<&str> = spelled.copied().collect();
                // Images and samplers cannot be measured, and a name in a namespace is measured there.
                let is_opaque = |name: &str| {
                    name.starts_with("image") || matches!(name, "sampler_t" | "queue_t")
                };
                if matches!(spelled[..], [name] | ["struct" | "union" | "enum", name] if !is_opaque(name))
                    && !self.is_cpp
                {
                    types.insert(spelled.join(" "));
                }
            }
            targets.push(target);
        }
        targets.sort_by(|a, b| a.name.cmp(&b.name));
        (targets, types)
    }
}
