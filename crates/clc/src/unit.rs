//! A translation unit: one source after preprocessing, which the other files inspect and edit.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::OnceLock;

use crate::expand::Expansion;
use crate::footprint::Item;
use crate::lex::{self, Line, Role};
use crate::macros::Obstacle;
use crate::options::Options;
use crate::outline::{Mention, MentionKind, Outline};
use crate::probe::BRANCH_PROBE;

/// A source after conditionals and macros, with its functions found.
#[derive(Debug)]
pub struct Unit {
    pub(crate) expansion: Expansion,
    pub(crate) outline: Outline,
    pub(crate) is_cpp: bool,
    pub(crate) allows_uneven_groups: bool,
    /// The top level, which is split up once for the analyses of all kernels.
    pub(crate) items: OnceLock<Vec<Item>>,
}

impl Unit {
    /// Preprocesses `source`. `kernel_names` are those of the program built from [`with_probes`](crate::with_probes),
    /// and so tell which branches are taken.
    ///
    /// # Errors
    /// If a macro nests too deeply or expands to too much.
    pub fn new(source: &str, options: &str, kernel_names: &[String]) -> Result<Self, Obstacle> {
        let number = |name: &String| name.strip_prefix(BRANCH_PROBE)?.parse().ok();
        let taken: HashSet<usize> = kernel_names.iter().filter_map(number).collect();
        let expansion = Expansion::new(active_lines(lex::lines(source), &taken), options)?;
        let outline = Outline::new(&expansion.words);
        let Options { is_cpp, others, .. } = Options::parse(options);
        let allows_uneven_groups =
            others.iter().any(|it| it.starts_with("-cl-std=") && !it.starts_with("-cl-std=CL1"))
                && !others.iter().any(|it| it == "-cl-uniform-work-group-size");
        Ok(Self { expansion, outline, is_cpp, allows_uneven_groups, items: OnceLock::new() })
    }

    /// Checks that all macros and code were seen.
    ///
    /// # Errors
    /// The first directive or option that could not be followed.
    pub fn check_complete(&self) -> Result<(), Obstacle> {
        self.expansion.macros.incomplete.clone().map_or(Ok(()), Err)
    }

    /// The functions that the kernel `name` calls, directly or not.
    ///
    /// # Errors
    /// If some code was not seen, or the kernel has not exactly one definition.
    pub fn reachable_from(&self, name: &str) -> Result<Vec<&str>, Obstacle> {
        self.check_complete()?;
        self.definition(name)?;
        Ok(self.outline.reachable_from(name))
    }

    /// The C++ namespaces around a kernel's definition, outermost first, each as the text that opens it.
    pub fn namespaces_of(&self, name: &str) -> Vec<String> {
        let (Ok((_, body)), words) = (self.definition(name), &self.expansion.words) else {
            return Vec::new();
        };
        let opening = |at: usize| {
            let brace = (at..body).find(|&at| matches!(self.word(at), "{" | ";"))?;
            (self.outline.end_of(brace) > body).then(|| words[at..=brace].join(" "))
        };
        (0..body)
            .filter(|&at| self.is_cpp && words[at] == "namespace")
            .filter_map(opening)
            .collect()
    }

    /// The word at a position, or an empty string past the end.
    pub(crate) fn word(&self, at: usize) -> &str {
        self.expansion.words.get(at).map_or("", String::as_str)
    }

    /// The mentions of a kernel. In C++, functions of other namespaces and classes may share its name.
    pub(crate) fn kernel_mentions(&self, name: &str) -> impl Iterator<Item = &Mention> {
        let words = &self.expansion.words;
        self.outline.mentions(name).iter().filter(move |mention| match mention.kind {
            _ if !self.is_cpp => true,
            MentionKind::Call => mention.open < 2 || words[mention.open - 2] != "::",
            _ => self.is_kernel(mention),
        })
    }

    /// The words in front of a function's parameters, from the start of its declaration.
    pub(crate) fn head(&self, function: &Mention) -> Range<usize> {
        let before = &self.expansion.words[..function.open];
        let boundary = before.iter().rposition(|word| matches!(word.as_str(), ";" | "{" | "}"));
        boundary.map_or(0, |at| at + 1)..function.open
    }

    pub(crate) fn is_kernel(&self, function: &Mention) -> bool {
        let head = &self.expansion.words[self.head(function)];
        head.iter().any(|word| matches!(word.as_str(), "kernel" | "__kernel"))
    }

    /// A kernel's only definition, with the position of its body.
    pub(crate) fn definition(&self, name: &str) -> Result<(&Mention, usize), Obstacle> {
        let mut found = self.kernel_mentions(name).filter_map(|m| Some((m, m.body()?)));
        match (found.next(), found.next()) {
            (Some(only), None) => Ok(only),
            _ => Err(self.unreadable(name)),
        }
    }

    /// The function whose parameters start at `open`, with the position of its body.
    pub(crate) fn definition_at(&self, open: usize) -> Option<(&Mention, usize)> {
        let words = &self.expansion.words;
        if words[open] != "(" {
            return None;
        }
        let name = words[..open].last()?;
        let mention = self.outline.mentions(name).iter().find(|mention| mention.open == open)?;
        Some((mention, mention.body()?))
    }

    /// Explains why the text of a kernel that the driver reports could not be found.
    pub(crate) fn unreadable(&self, name: &str) -> Obstacle {
        let otherwise = || format!("the definition of `{name}` was not recognised");
        self.check_complete().err().unwrap_or_else(otherwise)
    }
}

/// Drops the code in branches that were not taken. The conditionals themselves stay.
fn active_lines(mut lines: Vec<Line>, taken: &HashSet<usize>) -> Vec<Line> {
    let (mut enclosing, mut active, mut branch) = (Vec::new(), true, 0);
    lines.retain(|line| {
        match line.role() {
            Role::If => enclosing.push(active),
            Role::Else => {}
            Role::EndIf => {
                active = enclosing.pop().unwrap_or(true);
                return true;
            }
            _ => return active,
        }
        active = taken.contains(&branch);
        branch += 1;
        true
    });
    lines
}
