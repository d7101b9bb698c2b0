//! Parses RMM's allocation log, `Thread,Time,Action,Pointer,Size,Stream`, also after a spreadsheet
//! has saved it.

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::text::Lines;

const SEPARATORS: [u8; 5] = [b',', b';', b'\t', b'|', b' '];

/// A row may start with one of these, and is no comment then.
const SPREADSHEET_ERRORS: [&str; 7] =
    ["#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"];

/// Lines that may come before the header or the first row.
const MAX_TITLE_LINES: u64 = 100;

#[derive(Debug, PartialEq, Eq)]
pub struct Event {
    pub line: u64,
    pub action: Action,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Allocate { pointer: u64, len_bytes: u64, label: Option<String> },
    Free { pointer: u64 },
    Failure,
}

/// Where a file keeps the fields that matter.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Columns {
    separator: u8,
    action: usize,
    pointer: usize,
    size: usize,
    /// No part of RMM's format.
    label: Option<usize>,
    count: usize,
}

pub struct Log {
    lines: Lines,
    columns: Option<Columns>,
}

impl Log {
    pub fn new(lines: Lines) -> Self {
        Self { lines, columns: None }
    }

    /// The next line that is neither blank nor a comment.
    fn next_line(&mut self) -> Result<Option<(u64, String)>> {
        while let Some((line, text)) = self.lines.next_line()? {
            // Logs that were joined end to end repeat the byte order mark and the header.
            let text = text.trim_start_matches('\u{feff}');
            let is_blank = text.chars().all(|c| c.is_whitespace() || ",;|\"\u{1a}".contains(c));
            let is_comment = text.starts_with('#')
                && !SPREADSHEET_ERRORS.iter().any(|cell| text.starts_with(cell));
            if !is_blank && !is_comment {
                return Ok(Some((line, text.to_owned())));
            }
        }
        Ok(None)
    }

    fn next_event(&mut self) -> Result<Option<Event>> {
        let Some(mut columns) = self.columns else {
            return self.first_event();
        };
        while let Some((line, text)) = self.next_line()? {
            match columns.parse(&text) {
                Ok(action) => return Ok(Some(Event { line, action })),
                Err(error) => {
                    columns = Columns::of_header(&text)
                        .ok_or(error)
                        .with_context(|| format!("line {line}"))?
                }
            }
            self.columns = Some(columns);
        }
        Ok(None)
    }

    /// Skips titles up to the header, or up to the first row of a log that has none.
    fn first_event(&mut self) -> Result<Option<Event>> {
        // What looks like a broken row is a title only if a header follows.
        let mut broken = None;
        for _ in 0..=MAX_TITLE_LINES {
            let Some((line, text)) = self.next_line()? else { break };
            if let Some(columns) = Columns::of_header(&text) {
                self.columns = Some(columns);
                return self.next_event();
            }
            let Some(columns) = Columns::of_row(&text) else { continue };
            match columns.parse(&text) {
                Ok(action) => {
                    self.columns = Some(columns);
                    return broken.map_or(Ok(Some(Event { line, action })), Err);
                }
                Err(error) => broken = broken.or(Some(error.context(format!("line {line}")))),
            }
        }
        Err(broken.unwrap_or_else(|| {
            anyhow!("its first {MAX_TITLE_LINES} lines have no header or row of an RMM log (Thread,Time,Action,Pointer,Size,Stream)")
        }))
    }
}

impl Iterator for Log {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_event().transpose()
    }
}

fn split(text: &str, separator: u8) -> Vec<String> {
    split_as_written(&text.to_lowercase(), separator)
}

/// A line's fields, trimmed, without the empty ones at its end.
fn split_as_written(text: &str, separator: u8) -> Vec<String> {
    let tidy = |field: &str| field.trim().trim_matches('"').trim().to_owned();
    let mut fields: Vec<String> = if separator == b' ' {
        let joined = text.replace("allocate failure", "allocate_failure");
        joined.split_whitespace().map(tidy).collect()
    } else if text.contains('"') {
        let mut builder = csv::ReaderBuilder::new();
        let mut reader =
            builder.delimiter(separator).has_headers(false).from_reader(text.as_bytes());
        reader.records().flatten().next().iter().flatten().map(tidy).collect()
    } else {
        text.split(char::from(separator)).map(tidy).collect()
    };
    while fields.pop_if(|last| last.is_empty()).is_some() {}
    fields
}

impl Columns {
    fn of_header(text: &str) -> Option<Self> {
        SEPARATORS.into_iter().find_map(|separator| {
            let fields = split(text, separator);
            // A name may carry a unit, as in "Size (bytes)".
            let column = |name| {
                fields
                    .iter()
                    .position(|field| field.split([' ', '(', '[', '_']).next() == Some(name))
            };
            let (action, pointer, size) = (column("action")?, column("pointer")?, column("size")?);
            Some(Self {
                separator,
                action,
                pointer,
                size,
                label: column("label"),
                count: fields.len(),
            })
        })
    }

    /// The columns of a log without a header. A broken first row must not pass for a title, so
    /// either an action or a pointer among enough fields makes a row.
    fn of_row(text: &str) -> Option<Self> {
        SEPARATORS.into_iter().find_map(|separator| {
            let fields = split(text, separator);
            let by_action = fields
                .iter()
                .position(|field| matches!(&**field, "allocate" | "free") || is_failure(field));
            let by_pointer = fields.iter().skip(1).position(|field| field.starts_with("0x"));
            let action = match separator {
                // Prose has spaces too, so there it takes both.
                b' ' => by_action.filter(|_| by_pointer.is_some()),
                _ => by_action.or(by_pointer.filter(|_| fields.len() >= 4)),
            };
            let action = action.filter(|_| fields.len() >= 3)?;
            Some(Self {
                separator,
                action,
                pointer: action + 1,
                size: action + 2,
                label: None,
                count: fields.len(),
            })
        })
    }

    fn parse(self, text: &str) -> Result<Action> {
        let fields = split(text, self.separator);
        let (found, count) = (fields.len(), self.count);
        let field = |column: usize, name: &str| {
            let field = fields.get(column).filter(|field| !field.is_empty());
            field.ok_or_else(|| {
                anyhow!("the {name} is missing (the row has {found} of {count} fields)")
            })
        };
        let action = field(self.action, "action")?;
        if is_failure(action) {
            return Ok(Action::Failure);
        }
        ensure!(
            matches!(&**action, "allocate" | "free"),
            "the action {action:?} is not allocate, free or allocate failure"
        );
        let pointer = parse_pointer(field(self.pointer, "pointer")?)?;
        let len_bytes = parse_size(field(self.size, "size")?)?;
        // Either would misread the size: cut short, or split at its thousands.
        ensure!(
            found <= count,
            "the row has {found} fields, not {count}; is a separator inside a value?"
        );
        ensure!(
            found > self.size + 1
                || found == count
                || (self.label == Some(found) && found + 1 == count),
            "the row ends early, with {found} of {count} fields"
        );
        Ok(if action == "free" {
            Action::Free { pointer }
        } else {
            let label = self
                .label
                .and_then(|column| split_as_written(text, self.separator).into_iter().nth(column));
            Action::Allocate { pointer, len_bytes, label: label.filter(|label| !label.is_empty()) }
        })
    }
}

fn is_failure(action: &str) -> bool {
    action
        .strip_prefix("allocate")
        .is_some_and(|rest| rest.trim_start_matches([' ', '_', '-']) == "failure")
}

fn parse_pointer(text: &str) -> Result<u64> {
    // C libraries print null as "(nil)", and Windows prints pointers without "0x". A decimal
    // pointer read as hexadecimal still pairs with its free, which is all that it is for.
    let digits = if text == "(nil)" { "0" } else { text.strip_prefix("0x").unwrap_or(text) };
    let parsed = u64::from_str_radix(digits, 16).or_else(|_| text.parse());
    parsed.map_err(|_| anyhow!("the pointer {text:?} is not a 64-bit hexadecimal number"))
}

/// Whole bytes, which a spreadsheet may have given thousands separators or zero decimals.
fn parse_size(text: &str) -> Result<u64> {
    let bad = |why: &str| anyhow!("the size {text:?} {why}");
    let not_whole = || bad("is not a whole number of bytes");
    if text.contains("e+") {
        bail!(bad("has lost digits to scientific notation; save the column as plain numbers"));
    }
    let number = text.strip_prefix('+').unwrap_or(text);
    let number = match number.rsplit_once(['.', ',']) {
        // Three zeros are a thousands group, unless another mark groups the digits before them.
        Some((whole, zeros)) if !zeros.is_empty() && zeros.bytes().all(|digit| digit == b'0') => {
            let mark = &number[whole.len()..=whole.len()];
            let is_group = zeros.len() == 3 && (whole.len() <= 3 || whole.contains(mark));
            if is_group { number } else { whole }
        }
        _ => number,
    };
    let groups: Vec<&str> =
        number.split([',', '.', ' ', '\'', '_', '\u{a0}', '\u{202f}', '\u{2019}']).collect();
    let is_digits =
        |group: &&str| !group.is_empty() && group.bytes().all(|byte| byte.is_ascii_digit());
    let is_grouped = groups[1..].iter().all(|group| group.len() == 3)
        && (groups.len() == 1 || groups[0].len() <= 3);
    if !groups.iter().all(is_digits)
        || !is_grouped
        || (groups.len() > 1 && groups[0].starts_with('0'))
    {
        return Err(not_whole());
    }
    groups.concat().parse().map_err(|_| bad("does not fit 64 bits"))
}
