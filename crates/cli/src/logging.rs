//! Log lines in glog's form, which Caffe's scripts parse, above a progress bar on a terminal.

use std::io::{self, Write};
use std::sync::{LazyLock, Mutex};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use log::{Level, LevelFilter, Log, Metadata, Record};

/// The progress bars, which draw nothing unless stderr is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// The warnings that must not scroll away.
static DOUBTS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Glog;

impl Log for Glog {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("vaddr")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let letter = if record.level() == Level::Info { 'I' } else { 'W' };
        let kind = if record.level() == Level::Info { "" } else { "warning: " };
        let (time, process) =
            (chrono::Local::now().format("%m%d %H:%M:%S%.6f"), std::process::id());
        // A name from a file must not start a line of its own, or drive the terminal.
        let message = record.args().to_string().replace(char::is_control, "\u{fffd}");
        if record.target() == vaddr_caffe::DOUBTS
            && let Ok(mut doubts) = DOUBTS.lock()
            && !doubts.contains(&message)
        {
            doubts.push(message.clone());
        }
        let line = format!("{letter}{time} {process:5} vaddr] {kind}{message}\n");
        // Training goes on if no one reads the log.
        let _ = BARS.suspend(|| io::stderr().write_all(line.as_bytes()));
    }

    fn flush(&self) {}
}

pub fn start() {
    if log::set_logger(&Glog).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

pub fn repeat_doubts() {
    DOUBTS.lock().iter().flat_map(|doubts| doubts.iter()).for_each(|doubt| log::warn!("{doubt}"));
}

pub struct Bar(ProgressBar);

impl Bar {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left{msg}");
        Self(BARS.add(ProgressBar::no_length().with_style(style.expect("the template is sound"))))
    }

    pub fn show(&self, done: u64, total: u64, loss: Option<f32>) {
        let is_first = self.0.length().is_none();
        self.0.set_length(total);
        self.0.set_position(done);
        if is_first {
            self.0.reset_eta();
        }
        self.0.set_message(loss.map_or(String::new(), |loss| format!(", loss {loss:.4}")));
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
