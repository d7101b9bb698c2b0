//! Remembers the files that a source depends on, so that a later compile can tell whether they have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::lex::{self, Token};

/// Files beyond this total are not remembered.
const MAX_TOTAL_BYTES: usize = 64 << 20;

/// Every path at which a compiler may look for a header of one source, with the contents that it had.
#[derive(Debug, Default)]
pub struct Headers {
    /// A path stays as it was spelled, so that a change of the working folder or of a link is noticed too.
    files: BTreeMap<PathBuf, Option<Vec<u8>>>,
    /// The files that have been searched for further headers.
    searched: BTreeSet<PathBuf>,
    total_bytes: usize,
    has_unknown: bool,
}

impl Headers {
    /// Whether the names of all the headers are known.
    pub fn are_known(&self) -> bool {
        !self.has_unknown
    }

    /// Reads the files again, and returns whether all are known and have the same contents.
    pub fn are_unchanged(&self) -> bool {
        self.are_known() && self.files.iter().all(|(path, contents)| read(path) == *contents)
    }

    pub(crate) fn add_unknown(&mut self) {
        self.has_unknown = true;
    }

    /// Remembers each file that `name` may stand for, and returns their paths.
    pub(crate) fn add(
        &mut self,
        name: &str,
        beside: Option<&Path>,
        folders: &[PathBuf],
    ) -> Vec<PathBuf> {
        let folders = beside.into_iter().chain(folders.iter().map(Path::new));
        let paths = Vec::from_iter(folders.map(|folder| folder.join(name)));
        for path in &paths {
            if !self.files.contains_key(path) && !self.has_unknown {
                let contents = read(path);
                self.total_bytes += contents.as_ref().map_or(0, Vec::len);
                self.has_unknown = self.total_bytes > MAX_TOTAL_BYTES;
                self.files.insert(path.clone(), contents);
            }
        }
        paths
    }

    /// Like [`Self::add`], for a header that is left to the compiler. The headers that it names are remembered too.
    pub(crate) fn add_with_nested(
        &mut self,
        name: &str,
        beside: Option<&Path>,
        folders: &[PathBuf],
    ) {
        for path in self.add(name, beside, folders) {
            if let (Some(Some(contents)), Ok(real)) = (self.files.get(&path), path.canonicalize())
                && self.searched.insert(real.clone())
            {
                for line in lex::lines(&String::from_utf8_lossy(contents)) {
                    self.add_named(&line.tokens, real.parent(), folders);
                }
            }
        }
    }

    /// Remembers the files that a line includes, or tests with `__has_include`.
    pub(crate) fn add_named(&mut self, line: &[Token], beside: Option<&Path>, folders: &[PathBuf]) {
        let words = Vec::from_iter(line.iter().map(|token| token.text.as_str()));
        for at in 0..words.len() {
            let operand = match &words[at..] {
                ["#", "include" | "include_next" | "import" | "embed", operand @ ..] if at == 0 => {
                    operand
                }
                ["__has_include" | "__has_include_next" | "__has_embed", "(", operand @ ..] => {
                    operand
                }
                _ => continue,
            };
            let name = match operand {
                ["<", rest @ ..] => rest.split(|word| *word == ">").next().map(<[_]>::concat),
                [quoted, ..] => {
                    quoted.strip_prefix('"').map(|it| it.trim_end_matches('"').to_owned())
                }
                [] => None,
            };
            match name {
                Some(name) => self.add_with_nested(&name, beside, folders),
                None => self.add_unknown(),
            }
        }
    }
}

/// Only a plain file is read, since a device or a pipe may never end.
fn read(path: &Path) -> Option<Vec<u8>> {
    path.is_file().then(|| std::fs::read(path).ok())?
}
