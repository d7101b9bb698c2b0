//! Reads a file as lines of text, whether it is gzipped, UTF-16, or has any kind of line ending.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use niffler::Format;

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

/// `-` is standard input.
pub fn open(path: &Path) -> Result<Lines> {
    if path == Path::new("-") { Lines::new(io::stdin()) } else { Lines::new(File::open(path)?) }
}

impl Lines {
    pub fn new(raw: impl Read + 'static) -> Result<Self> {
        let mut raw = BufReader::new(raw);
        // niffler would report a failed read, as of a folder, as a short file.
        raw.fill_buf()?;
        let plain = match niffler::sniff(Box::new(raw)).context("it has no header or row")? {
            (packed, Format::Gzip) => Box::new(MultiGzDecoder::new(packed)),
            (plain, _) => plain,
        };
        let utf8 = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
        Ok(Self {
            reader: Box::new(BufReader::new(utf8)),
            number: 0,
            after_carriage_return: false,
            truncated_at: None,
        })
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
