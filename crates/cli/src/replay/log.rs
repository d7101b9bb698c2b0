//! Parses RMM's allocation log, `Thread,Time,Action,Pointer,Size,Stream`, also after a spreadsheet
//! has saved it.

use std::collections::VecDeque;

use anyhow::{Context, Error, Result, anyhow, ensure};

use super::size::{Notation, Size};
use super::text::{Line, Lines};

const SEPARATORS: [u8; 5] = [b',', b';', b'\t', b'|', b' '];

/// A row may start with one of these, and is no comment then.
const SPREADSHEET_ERRORS: [&str; 7] =
    ["#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"];

/// Lines that may come before the header or the first row.
const MAX_TITLE_LINES: u64 = 100;

#[derive(Debug, PartialEq, Eq)]
pub struct Event<S = u64> {
    pub line: u64,
    pub action: Action<S>,
}

/// `S` is a size, in bytes once it is known.
#[derive(Debug, PartialEq, Eq)]
pub enum Action<S = u64> {
    Allocate { pointer: u64, len_bytes: S, label: Option<String> },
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
    /// The text of the last row that was read whole.
    previous_row: String,
    warning: Option<String>,
    notation: Notation,
    /// The events from the first one whose size depends on later rows.
    held: VecDeque<Event<Size>>,
    has_ended: bool,
}

impl Log {
    pub fn new(lines: Lines) -> Self {
        Self {
            lines,
            columns: None,
            previous_row: String::new(),
            warning: None,
            notation: Notation::default(),
            held: VecDeque::new(),
            has_ended: false,
        }
    }

    /// After the last event, says whether the log was cut off, as when its writer was killed.
    pub fn warning(&self) -> Option<String> {
        let truncated = self.lines.truncated_at().map(|line| {
            format!("line {line}: the compressed data is cut off, so the log ends before this line")
        });
        truncated.or_else(|| self.warning.clone())
    }

    /// The next line that is neither blank nor a comment.
    fn next_line(&mut self) -> Result<Option<Line>> {
        while let Some(line) = self.lines.next_line()? {
            // Logs that were joined end to end repeat the byte order mark and the header.
            let text = line.text.trim_start_matches('\u{feff}');
            let is_blank = text.chars().all(|c| c.is_whitespace() || ",;|\"\u{1a}".contains(c));
            let is_comment = text.starts_with('#')
                && !SPREADSHEET_ERRORS.iter().any(|cell| text.starts_with(cell));
            if !is_blank && !is_comment {
                return Ok(Some(Line { text: text.to_owned(), ..line }));
            }
        }
        Ok(None)
    }

    /// The event of a row that has parsed.
    fn accept(&mut self, columns: Columns, line: Line, action: Action<Size>) -> Event<Size> {
        let Line { number, text, has_ending } = line;
        if !has_ending && columns.may_lack_its_end(&text, &self.previous_row) {
            self.warning = Some(format!(
                "line {number}: the last row has no line ending and may be cut off; it is replayed as it is"
            ));
        }
        (self.columns, self.previous_row) = (Some(columns), text);
        Event { line: number, action }
    }

    fn next_event(&mut self) -> Result<Option<Event<Size>>> {
        let Some(mut columns) = self.columns else {
            return self.first_event();
        };
        while let Some(line) = self.next_line()? {
            let error = match columns.parse(&line.text) {
                Ok(action) => return Ok(Some(self.accept(columns, line, action))),
                Err(error) => error,
            };
            let Line { number, text, has_ending } = line;
            if let Some(repeated) = Columns::of_header(&text) {
                columns = repeated;
            } else if !has_ending && columns.is_start_of_row(&text) {
                self.warning =
                    Some(format!("line {number}: the last row is cut off, so it is left out"));
            } else {
                return Err(error.context(format!("line {number}")));
            }
        }
        Ok(None)
    }

    /// Skips titles up to the header, or up to the first row of a log that has none.
    fn first_event(&mut self) -> Result<Option<Event<Size>>> {
        // A line that looks like a broken row is a title only if a header follows.
        let mut broken = None;
        for _ in 0..=MAX_TITLE_LINES {
            let Some(line) = self.next_line()? else { break };
            if let Some(columns) = Columns::of_header(&line.text) {
                self.columns = Some(columns);
                return self.next_event();
            }
            let Some(columns) = Columns::of_row(&line.text) else { continue };
            match columns.parse(&line.text) {
                Ok(action) => {
                    return broken.map_or(Ok(Some(self.accept(columns, line, action))), Err);
                }
                Err(error) => {
                    broken = broken.or(Some(error.context(format!("line {}", line.number))));
                }
            }
        }
        Err(broken.or(self.warning().map(Error::msg)).unwrap_or_else(|| {
            anyhow!("it is not a trace, and its first {MAX_TITLE_LINES} lines have no header or row of an RMM log (Thread,Time,Action,Pointer,Size,Stream)")
        }))
    }

    fn next_with_bytes(&mut self) -> Result<Option<Event>> {
        let is_open = |event: &Event<Size>, notation: &Notation| matches!(&event.action, Action::Allocate { len_bytes, .. } if notation.bytes(len_bytes).is_none());
        while !self.has_ended && self.held.front().is_none_or(|it| is_open(it, &self.notation)) {
            let event = self.next_event()?;
            if let Some(Event { line, action: Action::Allocate { len_bytes, .. } }) = &event {
                self.notation.learn(len_bytes, *line)?;
            }
            self.has_ended = event.is_none();
            self.held.extend(event);
        }
        let Some(Event { line, action }) = self.held.pop_front() else { return Ok(None) };
        let action = match action {
            Action::Allocate { pointer, len_bytes, label } => {
                let len_bytes = self.notation.final_bytes(&len_bytes);
                let len_bytes = len_bytes.with_context(|| format!("line {line}"))?;
                Action::Allocate { pointer, len_bytes, label }
            }
            Action::Free { pointer } => Action::Free { pointer },
            Action::Failure => Action::Failure,
        };
        Ok(Some(Event { line, action }))
    }
}

impl Iterator for Log {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_with_bytes().transpose()
    }
}

/// A cut in the middle of a character decodes to the replacement character.
fn without_half_character(text: &str) -> &str {
    text.trim_end_matches(char::REPLACEMENT_CHARACTER)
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
            if fields.len() < 3 {
                return None;
            }
            let by_action = fields
                .iter()
                .position(|field| matches!(&**field, "allocate" | "free") || is_failure(field));
            let by_pointer = fields.iter().skip(1).position(|field| field.starts_with("0x"));
            let action = if separator == b' ' {
                // Prose has spaces too, so such a row needs both an action and a pointer.
                by_pointer.and(by_action)?
            } else if fields.len() >= 4 {
                by_action.or(by_pointer)?
            } else {
                by_action?
            };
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

    /// Whether more characters could make `text` a valid row. Only its last field may be unfinished.
    fn is_start_of_row(self, text: &str) -> bool {
        let fields = split(without_half_character(text), self.separator);
        let is_valid = |column: usize, field: &str| match column {
            _ if column == self.action => matches!(field, "allocate" | "free") || is_failure(field),
            _ if column == self.pointer => parse_pointer(field).is_ok(),
            _ if column == self.size => Size::parse(field).is_ok(),
            _ => column < self.count,
        };
        let Some((last, whole)) = fields.split_last() else { return true };
        let endings = ["allocate failure", "free", "(nil)", "000"]
            .into_iter()
            .flat_map(|word| (0..=word.len()).map(move |start| &word[start..]));
        whole.iter().enumerate().all(|(column, field)| is_valid(column, field))
            && endings.into_iter().any(|ending| is_valid(whole.len(), &format!("{last}{ending}")))
    }

    /// Whether a row that parses could still have been longer: it lacks fields, ends in a number
    /// that we use, or ends in only the start of the previous row's last field.
    fn may_lack_its_end(self, text: &str, previous_row: &str) -> bool {
        let fields = split(without_half_character(text), self.separator);
        let above = split(previous_row, self.separator).pop().unwrap_or_default();
        fields.len() < self.count
            || [self.pointer, self.size].contains(&(self.count - 1))
            || fields.last().is_some_and(|last| above.starts_with(last) && above != *last)
    }

    fn parse(self, text: &str) -> Result<Action<Size>> {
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
        let len_bytes = Size::parse(field(self.size, "size")?)?;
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
