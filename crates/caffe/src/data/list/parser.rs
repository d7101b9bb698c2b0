//! Turns a list's lines into entries. Only the files that exist can tell a title from an entry.

use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use image::ImageFormat;
use unicode_normalization::UnicodeNormalization;
use vaddr::{Error, Result};

use super::rows::{Columns, Label, Row, Spelling, is_separator};
use crate::files::path_of;
use crate::invalid;

/// A row may start with one of these, and is no comment then.
const SPREADSHEET_ERRORS: [&str; 4] = ["#N/A", "#NAME?", "#REF!", "#VALUE!"];

pub struct Entry {
    pub label: i32,
    pub file: PathBuf,
    pub(super) line: usize,
}

/// The reason that a line is no entry.
enum Fault {
    NoLabel,
    NoFile(PathBuf),
    TooManyFields,
    /// Two columns could be the file or the label, and they disagree.
    Ambiguous(&'static str),
}

/// macOS writes an accent apart from its letter, and other systems join the two.
fn find(root: &Path, name: &[u8]) -> Option<PathBuf> {
    find_as_spelled(root, name).or_else(|| {
        let name = name.to_str().ok()?;
        let forms = [String::from_iter(name.nfc()), String::from_iter(name.nfd())];
        forms.iter().find_map(|form| find_as_spelled(root, form.as_bytes()))
    })
}

/// Caffe puts the root before the name as text, and lists from Windows have backslashes.
fn find_as_spelled(root: &Path, name: &[u8]) -> Option<PathBuf> {
    let prefixed = |slash: &str| {
        let mut path = root.as_os_str().to_owned();
        path.push(slash);
        path.push(path_of(name));
        PathBuf::from(path)
    };
    let joined = root.join(path_of(&name.replace("\\", "/")));
    [
        prefixed(if name.starts_with(b"/") || root.as_os_str().is_empty() { "" } else { "/" }),
        joined,
        prefixed(""),
    ]
    .into_iter()
    .find(|path| path.is_file())
}

fn names_an_image(text: &[u8]) -> bool {
    let mut words = text.fields_with(|letter| is_separator(letter) || letter == '"');
    words.any(|word| ImageFormat::from_path(path_of(word)).is_ok())
}

fn resolve(row: &Row<'_>, root: &Path) -> Result<(PathBuf, Label), Fault> {
    let mut labels = row.labels.iter().filter_map(|text| Label::parse(text));
    let label = labels.next().ok_or(Fault::NoLabel)?;
    if labels.any(|other| other.value != label.value) {
        return Err(Fault::Ambiguous("label"));
    }
    let mut files = row.names.iter().filter_map(|name| find(root, name));
    let Some(file) = files.next() else {
        let name = row.names.iter().find(|name| names_an_image(name)).or(row.names.first());
        return Err(Fault::NoFile(root.join(path_of(name.map_or(&[], |name| name)))));
    };
    if files.any(|other| other.canonicalize().ok() != file.canonicalize().ok()) {
        return Err(Fault::Ambiguous("file"));
    }
    Ok((file, label))
}

fn resolve_plain(text: &[u8], root: &Path) -> Result<(PathBuf, Label), Fault> {
    let mut ways = Row::plain(text).map(|row| resolve(&row, root));
    let first = ways.next().expect("there is always a way");
    first.or_else(|fault| ways.find_map(Result::ok).ok_or(fault))
}

impl Fault {
    fn explain(&self, text: &[u8]) -> Error {
        let text = format!("{:?}", text.as_bstr());
        invalid(match self {
            Self::NoLabel => format!(
                "it needs a file's name and then a whole number, or a header that names the \
                columns `file` and `label`, and is {text:.200}"
            ),
            Self::NoFile(path) if path.to_str().is_none() => format!(
                "there is no file {path:?}; if the list has another encoding than the names, save it as UTF-8"
            ),
            Self::NoFile(path) if ImageFormat::from_path(path).is_err() => {
                format!("there is no file {path:?}; if this is no image, start the line with #")
            }
            Self::NoFile(path) => format!("there is no file {path:?}"),
            Self::TooManyFields => format!(
                "it has more fields than the header; put quotes around a value that holds the separator: {text:.200}"
            ),
            Self::Ambiguous(what) => format!(
                "two columns could be the {what}, and they differ; rename or remove one: {text:.200}"
            ),
        })
    }
}

struct Parser<'a> {
    root: &'a Path,
    entries: Vec<Entry>,
    /// The last line before the first entry, which joined lists repeat.
    heading: &'a [u8],
    columns: Option<Columns>,
    /// A line such as "Batch 2", which is a title if a header follows and otherwise an entry whose file is missing.
    doubtful: Option<(usize, Error)>,
    /// The first line with a label such as `1.000`.
    three_zeros: Option<usize>,
    has_integer_label: bool,
}

impl<'a> Parser<'a> {
    fn entry(&mut self, text: &[u8]) -> Result<(PathBuf, Label), Fault> {
        let Some(columns) = &self.columns else { return resolve_plain(text, self.root) };
        let row = columns.row(text).ok_or(Fault::TooManyFields);
        let in_table = row.and_then(|row| resolve(&row, self.root));
        // A title such as "Images and labels" looks like a header until the first entry.
        if in_table.is_err()
            && self.entries.is_empty()
            && !matches!(in_table, Err(Fault::Ambiguous(_)))
            && !columns.has_empty_cell(text)
            && let Ok(entry) = resolve_plain(text, self.root)
        {
            self.columns = None;
            return Ok(entry);
        }
        in_table
    }

    fn add(&mut self, line: usize, text: &'a [u8]) -> Result<()> {
        let fault = match self.entry(text) {
            Ok((file, label)) => {
                self.has_integer_label |= label.spelling == Spelling::Integer;
                if label.spelling == Spelling::ThreeZeros {
                    self.three_zeros.get_or_insert(line);
                }
                self.entries.push(Entry { label: label.value, file, line });
                return Ok(());
            }
            Err(fault) => fault,
        };
        let trimmed = text.trim_with(is_separator);
        let is_comment = trimmed.starts_with(b"#")
            && !SPREADSHEET_ERRORS.iter().any(|cell| trimmed.starts_with_str(cell));
        let is_first = self.entries.is_empty();
        if is_comment {
            // NumPy writes its header as a comment.
            if is_first && self.heading.is_empty() {
                self.columns = Columns::of_header(&trimmed[1..]).filter(|it| !it.is_plain());
            }
            return Ok(());
        }
        if text == self.heading {
            return Ok(());
        }
        if !is_first || self.names_a_file(text) {
            return Err(fault.explain(trimmed));
        }
        self.heading = text;
        let mut faults = [fault].into_iter().chain(resolve_plain(text, self.root).err());
        if let Some(fault) = faults.find(|fault| matches!(fault, Fault::NoFile(_))) {
            self.doubtful.get_or_insert((line, fault.explain(trimmed)));
        } else if let Some(columns) = Columns::of_header(text) {
            self.doubtful = None;
            self.columns = (!columns.is_plain()).then_some(columns);
        }
        Ok(())
    }

    /// Such a line is a broken entry, and must not pass for a title.
    fn names_a_file(&self, text: &[u8]) -> bool {
        let in_table = self.columns.as_ref().and_then(|columns| columns.row(text));
        let mut names = Row::plain(text).chain(in_table).flat_map(|row| row.names);
        names_an_image(text) || names.any(|name| find(self.root, &name).is_some())
    }

    /// The fault that only the whole list shows, with its line.
    fn late_fault(&mut self) -> Option<(usize, Error)> {
        let ambiguous = "its label could be a number of thousands, or have three decimals that other lines lack; \
            write all labels as plain integers";
        match self.three_zeros {
            Some(line) if self.has_integer_label => Some((line, invalid(ambiguous))),
            _ => self.doubtful.take(),
        }
    }
}

/// The entries of a list whose names count from `root`. An error comes with its line.
pub fn parse(text: &[u8], root: &Path) -> Result<Vec<Entry>, (usize, Error)> {
    let mut parser = Parser {
        root,
        entries: Vec::new(),
        heading: b"",
        columns: None,
        doubtful: None,
        three_zeros: None,
        has_integer_label: false,
    };
    for (line, text) in (1..).zip(text.lines()) {
        // Joined files repeat the byte order mark, and DOS ends a file with Ctrl-Z.
        let text = text.trim_with(|letter| matches!(letter, '\u{feff}' | '\u{1a}'));
        if !text.chars().all(|letter| is_separator(letter) || letter == '"') {
            parser.add(line, text).map_err(|error| (line, error))?;
        }
    }
    parser.late_fault().map_or(Ok(parser.entries), Err)
}
