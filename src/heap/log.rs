//! Records allocations and frees in the format of RAPIDS RMM's log.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

pub(crate) struct Log {
    path: PathBuf,
    /// Unbuffered, so that a program that crashes or never closes its device loses nothing.
    file: Option<File>,
    start: Instant,
}

fn thread_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local! {
        // Relaxed: the numbers only have to differ.
        static NUMBER: u64 = NEXT.fetch_add(1, Ordering::Relaxed);
    }
    NUMBER.try_with(|number| *number).unwrap_or(0)
}

impl Log {
    pub fn new(path: PathBuf, file: File) -> Self {
        let mut log = Self { path, file: Some(file), start: Instant::now() };
        log.write("Thread,Time,Action,Pointer,Size,Stream\n");
        log
    }

    pub fn record(&mut self, action: &str, pointer: u64, len_bytes: u64) {
        let (thread, time) = (thread_number(), self.start.elapsed());
        let (seconds, micros) = (time.as_secs(), time.subsec_micros());
        let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
        // Releases of RMM that parse this column with `std::stoll` throw if bit 63 is set. All
        // pseudo-pointers set it, and in a real pointer it is part of a tag, so addresses stay distinct.
        let pointer = pointer & !(1 << 63);
        self.write(&format!(
            "{thread},{hours:02}:{minutes:02}:{seconds:02}.{micros:06},{action},{pointer:#x},{len_bytes},0x0\n"
        ));
    }

    /// A full disk must not fail the program's allocations, and `free` has no one to tell.
    fn write(&mut self, row: &str) {
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(row.as_bytes())) {
            let _ =
                writeln!(io::stderr(), "vaddr: the log {} ends here: {error}", self.path.display());
            self.file = None;
        }
    }
}
