//! Splits text into lines, with any kind of line ending.

use std::io::{self, BufRead};

use anyhow::{Context, Result, ensure};

/// A row is about 60 bytes. The limit makes a file that is no log fail at once.
const MAX_LINE_BYTES: usize = 64 << 10;

pub struct Line {
    /// Counted from 1.
    pub number: u64,
    pub text: String,
    /// Only the last line of a file can lack a line ending.
    pub has_ending: bool,
}

pub struct Lines {
    reader: Box<dyn BufRead>,
    number: u64,
    after_carriage_return: bool,
    truncated_at: Option<u64>,
}

impl Lines {
    pub fn new(reader: Box<dyn BufRead>) -> Self {
        Self { reader, number: 0, after_carriage_return: false, truncated_at: None }
    }

    /// The line in which compressed data ended too early. `next_line` stops before that line.
    pub fn truncated_at(&self) -> Option<u64> {
        self.truncated_at
    }

    pub fn next_line(&mut self) -> Result<Option<Line>> {
        self.number += 1;
        let (number, mut line) = (self.number, Vec::new());
        loop {
            let buffer = match self.reader.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    self.truncated_at.get_or_insert(number);
                    return Ok(None);
                }
                read => read.with_context(|| format!("cannot read line {number}"))?,
            };
            if buffer.is_empty() && line.is_empty() {
                return Ok(None);
            }
            if std::mem::take(&mut self.after_carriage_return) && buffer.starts_with(b"\n") {
                self.reader.consume(1);
                continue;
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            line.extend_from_slice(&buffer[..end.unwrap_or(buffer.len())]);
            self.after_carriage_return = end.is_some_and(|end| buffer[end] == b'\r');
            let (used, is_whole) =
                (end.map_or(buffer.len(), |end| end + 1), end.is_some() || buffer.is_empty());
            self.reader.consume(used);
            ensure!(
                !line.contains(&0),
                "line {number}: this is not text (or is UTF-16 with no byte order mark)"
            );
            ensure!(
                line.len() <= MAX_LINE_BYTES,
                "line {number}: longer than {MAX_LINE_BYTES} bytes"
            );
            if is_whole {
                // The columns that matter are ASCII, so a title's encoding can be anything.
                let text = String::from_utf8_lossy(&line).into_owned();
                return Ok(Some(Line { number, text, has_ending: end.is_some() }));
            }
        }
    }
}
