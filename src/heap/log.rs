//! Records allocations and frees in the format of RAPIDS RMM's log.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::spec::Output;
use crate::sync::assert_may_wait;

/// Once this much waits behind a slow file, every thread that logs waits for it.
const PENDING_BYTES: usize = 16 << 20;

/// Rows are made under the heap lock, which puts them in order, and written after it by the same call. So a
/// program that crashes or never closes its device loses nothing.
pub(crate) struct Log {
    path: PathBuf,
    pending: Mutex<Vec<u8>>,
    /// `None` after a write has failed.
    file: Mutex<Option<File>>,
    /// The thread that is ending the process. Any other could be stopped in the middle of a row, and so writes no more.
    exiting_thread: OnceLock<u64>,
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
    pub fn new(Output { path, file }: Output) -> Self {
        let pending = Mutex::new(b"Thread,Time,Action,Pointer,Size,Stream\n".to_vec());
        let log = Self {
            path,
            pending,
            file: Mutex::new(Some(file)),
            exiting_thread: OnceLock::new(),
            start: Instant::now(),
        };
        log.flush();
        log
    }

    #[cold]
    pub fn record(&self, action: &str, pointer: u64, len_bytes: u64) {
        let (thread, time) = (thread_number(), self.start.elapsed());
        let (seconds, micros) = (time.as_secs(), time.subsec_micros());
        let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
        // Releases of RMM that parse this column with `std::stoll` throw if bit 63 is set. All
        // pseudo-pointers set it, and in a real pointer it is part of a tag, so addresses stay distinct.
        let pointer = pointer & !(1 << 63);
        let row = format!(
            "{thread},{hours:02}:{minutes:02}:{seconds:02}.{micros:06},{action},{pointer:#x},{len_bytes},0x0\n"
        );
        self.pending.lock().extend(row.as_bytes());
    }

    /// Writes the pending rows, or leaves them to the thread that is writing already. So a slow file holds up
    /// one thread and not all.
    #[cold]
    pub fn flush(&self) {
        assert_may_wait();
        loop {
            // Looked at again after each turn, for rows whose threads found the file taken meanwhile.
            let pending_bytes = self.pending.lock().len();
            let turn = match pending_bytes {
                0 => None,
                1..PENDING_BYTES => self.file.try_lock(),
                _ => Some(self.file.lock()),
            };
            let Some(mut file) = turn else { return };
            if self.exiting_thread.get().is_some_and(|&thread| thread != thread_number()) {
                return;
            }
            let rows = std::mem::take(&mut *self.pending.lock());
            self.write(&mut file, &rows);
        }
    }

    /// Writes the rows that were left to other threads, as the process exits. The wait for each lock has a `limit`, since
    /// a signal handler may have called `exit` under it.
    pub fn flush_at_exit(&self, limit: Duration) {
        self.exiting_thread.get_or_init(thread_number);
        let Some(mut file) = self.file.try_lock_for(limit) else { return };
        let rows = self.pending.try_lock_for(limit).map(|mut rows| std::mem::take(&mut *rows));
        self.write(&mut file, &rows.unwrap_or_default());
    }

    /// A full disk must not fail the program's allocations, and `free` has no one to tell.
    fn write(&self, file: &mut Option<File>, rows: &[u8]) {
        if let Some(Err(error)) = file.as_mut().map(|file| file.write_all(rows)) {
            let _ =
                writeln!(io::stderr(), "vaddr: the log {} ends here: {error}", self.path.display());
            *file = None;
        }
    }
}
