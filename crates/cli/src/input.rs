//! Opens a log or a trace as UTF-8, whether it is gzipped or UTF-16.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use niffler::Format;

/// How much of a file tells a trace from a log.
const HEAD_BYTES: u64 = 64 << 10;

pub struct Input {
    pub text: Box<dyn BufRead>,
    pub is_trace: bool,
}

/// Gives an error of the head to the parser, which can say where it is.
struct Postponed(Option<io::Error>);

impl Read for Postponed {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}

impl Input {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self> {
        if path == Path::new("-") { Self::new(io::stdin()) } else { Self::new(File::open(path)?) }
    }

    pub fn new(raw: impl Read + 'static) -> Result<Self> {
        let mut raw = BufReader::new(raw);
        // niffler would report a failed read, as of a folder, as a short file.
        raw.fill_buf()?;
        let plain = match niffler::sniff(Box::new(raw)).context("it has no header or row")? {
            (packed, Format::Gzip) => Box::new(MultiGzDecoder::new(packed)),
            (plain, _) => plain,
        };
        let mut utf8 =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
        let mut head = Vec::new();
        let failure = Postponed(utf8.by_ref().take(HEAD_BYTES).read_to_end(&mut head).err());
        let dense = String::from_iter(String::from_utf8_lossy(&head).split_whitespace());
        // A log's title may start with a bracket too, or be a line of JSON.
        let is_trace =
            dense.starts_with("[{\"") || dense.starts_with("{\"") && dense.contains("traceEvents");
        Ok(Self {
            text: Box::new(BufReader::new(Cursor::new(head).chain(failure).chain(utf8))),
            is_trace,
        })
    }
}
