//! Puts `#include` files in place, so that their kernels and macros can be rewritten too.
//!
//! Drivers search in different orders, so a file is followed only if there is one candidate. Any
//! other directive stays for the driver. A name that comes from macros is expanded first.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use crate::expand::{self, MAIN_FILE};
use crate::headers::Headers;
use crate::lex::{self, Line, Role};
use crate::macros::Macros;
use crate::options::Options;
use crate::probe::directives_with_probes;
use crate::unit::Unit;

const MAX_DEPTH: usize = 32;
const MAX_TOTAL_BYTES: u64 = 16 << 20;

/// The start of the guards that stand for `#pragma once`.
pub(crate) const ONCE: &str = "VADDR_ONCE_";

/// A callback that builds the two parts from [`directives_with_probes`], and returns the kernels' names.
/// `None` means that the parts do not compile.
pub type Probe<'a, E> = &'a dyn Fn(&str, &str) -> Result<Option<Vec<String>>, E>;

struct Includer<'a, E> {
    options: &'a str,
    probe: Probe<'a, E>,
    folders: Vec<PathBuf>,
    /// The files being read, outermost first.
    open: Vec<PathBuf>,
    /// Numbers the files that have `#pragma once`.
    once: Vec<PathBuf>,
    bytes_left: u64,
    headers: Headers,
    /// The result so far.
    text: String,
    /// The conditionals that are open at the end of `text`.
    conditionals: usize,
    /// The macros of `text`, with the branches since the last probe all counted as taken.
    macros: Macros,
    /// Whether a directive that may change any macro has been met since the last probe.
    met_opaque: bool,
}

/// Replaces trigraphs, unless `options` select C++, which has none.
pub fn without_trigraphs(source: &str, options: &str) -> String {
    if Options::parse(options).is_cpp { source.to_owned() } else { lex::without_trigraphs(source) }
}

/// Replaces each `#include` by its file, and returns the text, without trigraphs, and the files that it depends on.
/// `probe` is called only when the name of a file may depend on an `#if`.
///
/// # Errors
/// Only the errors of `probe`. An `#include` that cannot be followed stays in the text.
pub fn with_includes<E>(
    source: &str,
    options: &str,
    probe: Probe<'_, E>,
) -> Result<(String, Headers), E> {
    let mut includer = Includer {
        options,
        probe,
        folders: Options::parse(options).include_folders.into_iter().chain([".".into()]).collect(),
        open: Vec::new(),
        once: Vec::new(),
        bytes_left: MAX_TOTAL_BYTES,
        headers: Headers::default(),
        text: String::new(),
        conditionals: 0,
        macros: Macros::from_options(options),
        met_opaque: false,
    };
    let Options { forced_includes, has_hidden_files, .. } = Options::parse(options);
    for name in forced_includes {
        includer.headers.add_with_nested(&name, None, &includer.folders);
    }
    if has_hidden_files {
        includer.headers.add_unknown();
    }
    includer.flatten(&without_trigraphs(source, options), MAIN_FILE)?;
    Ok((includer.text, includer.headers))
}

/// Whether a result of [`with_includes`] and its options alone decide the compiler's output, so that no
/// file and no clock can change it.
pub fn is_self_contained(flattened: &str, options: &str) -> bool {
    const OUTSIDE: [&str; 6] = [
        "__DATE__",
        "__TIME__",
        "__TIMESTAMP__",
        "__has_include",
        "__has_include_next",
        "__has_embed",
    ];
    let reads_outside = |line: &Line| {
        let named = line.tokens.iter().any(|token| OUTSIDE.contains(&token.text.as_str()));
        named
            || line.word(0) == "#"
                && matches!(line.word(1), "include" | "include_next" | "import" | "embed")
    };
    let Options { forced_includes, has_hidden_files, .. } = Options::parse(options);
    forced_includes.is_empty()
        && !has_hidden_files
        && !OUTSIDE.iter().any(|name| options.contains(name))
        && !lex::lines(flattened).iter().any(reads_outside)
}

impl<E> Includer<'_, E> {
    /// `file` is the source's name, in quotes.
    fn flatten(&mut self, source: &str, file: &str) -> Result<(), E> {
        let (mut copied, mut lines_moved) = (0, false);
        for (line, next_number) in lex::numbered_lines(source) {
            if line.role() == Role::Code && !is_pragma_once(&line) {
                continue;
            }
            let start = line.tokens[0].span.start;
            self.text += &source[copied..start];
            copied = line.end;
            let is_replaced = match line.word(1) {
                "include" => self.include(source, &line)?,
                _ => is_pragma_once(&line) && self.define_guard(),
            };
            if !is_replaced {
                self.text += &source[start..line.end];
                self.note(&line);
            }
            if line.word(1) != "include" {
                let beside = self.open.last().and_then(|file| file.parent());
                self.headers.add_named(&line.tokens, beside, &self.folders);
            }
            lines_moved |= is_replaced;
            // A `#line` in a branch that is not taken has no effect, so each conditional repeats it.
            if is_replaced || (lines_moved && line.role().is_conditional()) {
                let _ = write!(self.text, "\n#line {next_number} {file}");
            }
        }
        self.text += &source[copied..];
        Ok(())
    }

    /// Stands for `#pragma once`, in its own branch. Returns false outside a header.
    fn define_guard(&mut self) -> bool {
        let guard = self.once.iter().position(|known| Some(known) == self.open.last());
        guard.inspect(|guard| _ = write!(self.text, "#define {ONCE}{guard}")).is_some()
    }

    /// Keeps track of a directive that stays in the text.
    fn note(&mut self, line: &Line) {
        match line.role() {
            Role::If => self.conditionals += 1,
            Role::EndIf => self.conditionals = self.conditionals.saturating_sub(1),
            Role::Define => self.macros.define(&line.tokens[2..], None),
            Role::Undef => self.macros.undefine(line.word(2)),
            Role::Opaque => self.met_opaque = true,
            _ => {}
        }
        if self.conditionals > 0 && matches!(line.role(), Role::Define | Role::Undef) {
            self.macros.conditional.insert(line.word(2).to_owned());
        }
    }

    /// Writes the file that `line` names, and returns whether that was possible.
    fn include(&mut self, source: &str, line: &Line) -> Result<bool, E> {
        let spelled = self.operand(source, line)?.unwrap_or_default();
        let quoted = |open, close| spelled.strip_prefix(open)?.strip_suffix(close);
        let Some(name) = quoted('"', '"').or(quoted('<', '>')) else {
            self.headers.add_unknown();
            return Ok(false);
        };
        // The files are remembered before they are read, so that a change in between counts as a later one.
        let beside = self.open.last().and_then(|file| file.parent()).map(Path::to_owned);
        self.headers.add(name, beside.as_deref(), &self.folders);
        let Some((path, content)) = self.read(name) else {
            self.headers.add_with_nested(name, beside.as_deref(), &self.folders);
            return Ok(false);
        };
        let once = lex::lines(&content).iter().any(is_pragma_once);
        if self.open.contains(&path) || self.open.len() == MAX_DEPTH {
            if !self.open.contains(&path) {
                self.headers.add_with_nested(name, beside.as_deref(), &self.folders);
            }
            return Ok(once && self.open.contains(&path));
        }
        if once {
            let known = self.once.iter().position(|known| *known == path);
            let guard = known.unwrap_or(self.once.len());
            self.once.extend(known.is_none().then(|| path.clone()));
            let _ = writeln!(self.text, "#ifndef {ONCE}{guard}");
            self.conditionals += 1;
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let file =
            format!("\"{}\"", name.replace(|c: char| c.is_control() || "\"\\".contains(c), "_"));
        let _ = writeln!(self.text, "#line 1 {file}");
        self.open.push(path);
        self.flatten(&content, &file)?;
        self.open.pop();
        self.text += "\n\n";
        if once {
            self.text += "#endif";
            self.conditionals = self.conditionals.saturating_sub(1);
        }
        Ok(true)
    }

    /// The operand of an `#include`, with its macros expanded.
    fn operand(&mut self, source: &str, line: &Line) -> Result<Option<String>, E> {
        let tokens = &line.tokens[2..];
        let (Some(first), Some(last)) = (tokens.first(), tokens.last()) else { return Ok(None) };
        if !lex::is_name(&first.text) {
            return Ok(Some(source[first.span.start..last.span.end].to_owned()));
        }
        let (mut name, is_conditional) = expand::operand(&mut self.macros, tokens);
        if is_conditional || self.met_opaque {
            let Some(macros) = self.probed_macros()? else { return Ok(None) };
            (self.macros, self.met_opaque) = (macros, false);
            name = expand::operand(&mut self.macros, tokens).0;
        }
        if self.macros.incomplete.is_some() {
            return Ok(None);
        }
        // Drivers take the quotes off a folder that comes as `-D FOLDER="a b"`.
        Ok(name.map(|name| name.replace("\\\"", "")))
    }

    /// The macros at the end of the text, from the branches that the driver takes.
    fn probed_macros(&self) -> Result<Option<Macros>, E> {
        let text = format!("{}{}", self.text, "\n#endif".repeat(self.conditionals));
        let taken = match directives_with_probes(&text) {
            Some((directives, probes)) => (self.probe)(&directives, &probes)?,
            None => Some(Vec::new()),
        };
        let unit = taken.and_then(|taken| Unit::new(&text, self.options, &taken).ok());
        Ok(unit.map(|unit| unit.expansion.macros))
    }

    fn read(&mut self, name: &str) -> Option<(PathBuf, String)> {
        let path = self.only_candidate(name)?;
        self.bytes_left = self.bytes_left.checked_sub(std::fs::metadata(&path).ok()?.len())?;
        let content = std::fs::read_to_string(&path).ok().filter(|text| !text.contains('\0'))?;
        Some((path, without_trigraphs(content.trim_start_matches('\u{feff}'), self.options)))
    }

    fn only_candidate(&self, name: &str) -> Option<PathBuf> {
        let beside = self.open.last().and_then(|file| file.parent());
        let folders = beside.into_iter().chain(self.folders.iter().map(Path::new));
        let files = folders.filter_map(|folder| folder.join(name).canonicalize().ok());
        let mut found: BTreeSet<PathBuf> = files.filter(|file| file.is_file()).collect();
        if found.len() == 1 { found.pop_first() } else { None }
    }
}

fn is_pragma_once(line: &Line) -> bool {
    [line.word(0), line.word(1), line.word(2)] == ["#", "pragma", "once"]
        || line.tokens.iter().map(|token| &token.text).eq(["_Pragma", "(", "\"once\"", ")"])
}
