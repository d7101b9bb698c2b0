//! Puts `#include` files in place, so that their kernels and macros can be rewritten too.
//!
//! Drivers search in different orders, so a file is followed only if there is one candidate. Any
//! other directive stays for the driver.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use super::lex::{self, Line, Role};
use super::options::Options;

const MAX_DEPTH: usize = 32;
const MAX_TOTAL_BYTES: u64 = 16 << 20;

struct Includer {
    folders: Vec<PathBuf>,
    /// The files being read, outermost first.
    open: Vec<PathBuf>,
    /// Numbers the files that have `#pragma once`.
    once: Vec<PathBuf>,
    bytes_left: u64,
}

pub(crate) fn with_includes(source: &str, options: &str) -> String {
    let folders = Options::parse(options).include_folders.into_iter().chain([".".into()]).collect();
    Includer { folders, open: Vec::new(), once: Vec::new(), bytes_left: MAX_TOTAL_BYTES }
        .flatten(source)
}

impl Includer {
    fn flatten(&mut self, source: &str) -> String {
        let (mut text, mut copied, mut lines_moved) = (String::new(), 0, false);
        for (line, next_number) in lex::numbered_lines(source) {
            let replacement = match line.role() {
                Role::Opaque if line.word(1) == "include" => self.included(source, &line),
                Role::OtherDirective if is_pragma_once(&line) && !self.open.is_empty() => {
                    Some(String::new())
                }
                _ => None,
            };
            if let Some(replacement) = &replacement {
                text += &source[copied..line.tokens[0].span.start];
                text += replacement;
                (copied, lines_moved) = (line.end, true);
            }
            // A `#line` in a branch that is not taken has no effect, so each conditional repeats it.
            if replacement.is_some() || (lines_moved && line.role().is_conditional()) {
                let _ = write!(text, "{}\n#line {next_number}", &source[copied..line.end]);
                copied = line.end;
            }
        }
        text + &source[copied..]
    }

    fn included(&mut self, source: &str, line: &Line) -> Option<String> {
        let spelled = &source[line.tokens.get(2)?.span.start..line.tokens.last()?.span.end];
        let quoted = |open, close| spelled.strip_prefix(open)?.strip_suffix(close);
        let path = self.only_candidate(quoted('"', '"').or(quoted('<', '>'))?)?;
        let content = std::fs::metadata(&path).ok().and_then(|file| {
            self.bytes_left = self.bytes_left.checked_sub(file.len())?;
            std::fs::read(&path).ok()
        })?;
        let content = String::from_utf8(content).ok().filter(|text| !text.contains('\0'))?;
        let content = content.trim_start_matches('\u{feff}');
        let once = lex::lines(content).iter().any(is_pragma_once);
        if self.open.contains(&path) || self.open.len() == MAX_DEPTH {
            return (once && self.open.contains(&path)).then(String::new);
        }
        self.open.push(path.clone());
        let text = format!("#line 1\n{}\n\n", self.flatten(content));
        self.open.pop();
        if !once {
            return Some(text);
        }
        if !self.once.contains(&path) {
            self.once.push(path.clone());
        }
        let guard = self.once.iter().position(|known| *known == path)?;
        Some(format!("#ifndef VADDR_ONCE_{guard}\n#define VADDR_ONCE_{guard}\n{text}#endif"))
    }

    fn only_candidate(&self, name: &str) -> Option<PathBuf> {
        let beside = self.open.last().and_then(|file| file.parent());
        let folders = beside.into_iter().chain(self.folders.iter().map(Path::new));
        let files = folders.filter_map(|folder| folder.join(name).canonicalize().ok());
        let mut found: BTreeSet<PathBuf> = files.filter(|file| file.is_file()).collect();
        found.pop_first().filter(|_| found.is_empty())
    }
}

fn is_pragma_once(line: &Line) -> bool {
    [line.word(0), line.word(1), line.word(2)] == ["#", "pragma", "once"]
}
