//! Writes an output as it grows. Text is added under a device's lock, which puts it in order, and written after that lock by
//! the same call. So a program that crashes or never closes its device loses nothing.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::output::Output;
use crate::sync::assert_may_wait;

/// Once this much waits behind a slow file, every thread that adds text waits for it.
const PENDING_BYTES: usize = 16 << 20;

pub(crate) struct Spool {
    path: PathBuf,
    pending: Mutex<Vec<u8>>,
    /// `None` after a write has failed.
    file: Mutex<Option<File>>,
    /// Follows each write, and is overwritten by the next.
    tail: &'static str,
    /// The thread that is ending the process. Any other could be stopped in the middle of a write, and so writes no more.
    exiting_thread: OnceLock<u64>,
}

pub(crate) fn thread_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local! {
        // Relaxed: the numbers only have to differ.
        static NUMBER: u64 = NEXT.fetch_add(1, Ordering::Relaxed);
    }
    NUMBER.try_with(|number| *number).unwrap_or(0)
}

impl Spool {
    /// Only a file that is not [shared](Output::is_shared) can have a `tail`.
    pub fn new(Output { path, file, .. }: Output, head: &str, tail: &'static str) -> Self {
        let (pending, file) = (Mutex::new(head.into()), Mutex::new(Some(file)));
        let spool = Self { path, pending, file, tail, exiting_thread: OnceLock::new() };
        spool.flush();
        spool
    }

    pub fn add(&self, text: &str) {
        self.pending.lock().extend(text.as_bytes());
    }

    /// Writes the pending text, or leaves it to the thread that is writing already. So a slow file holds up
    /// one thread and not all.
    #[cold]
    pub fn flush(&self) {
        assert_may_wait();
        loop {
            // Looked at again after each turn, for text whose threads found the file taken meanwhile.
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
            let text = std::mem::take(&mut *self.pending.lock());
            self.write(&mut file, text);
        }
    }

    /// Writes the text that was left to other threads and then `last`, as the process exits. The wait for each lock has a
    /// `limit`, since a signal handler may have called `exit` under it.
    pub fn flush_at_exit(&self, limit: Duration, last: &str) {
        self.exiting_thread.get_or_init(thread_number);
        let Some(mut file) = self.file.try_lock_for(limit) else { return };
        let text = self.pending.try_lock_for(limit).map(|mut text| std::mem::take(&mut *text));
        self.write(&mut file, [&text.unwrap_or_default(), last.as_bytes()].concat());
    }

    /// A full disk must not fail the program's allocations, and `free` has no one to tell.
    fn write(&self, file: &mut Option<File>, mut text: Vec<u8>) {
        let Some(open) = file else { return };
        text.extend(self.tail.as_bytes());
        let mut written = open.write_all(&text);
        if !self.tail.is_empty() {
            written = written.and_then(|()| open.seek_relative(-(self.tail.len() as i64)));
        }
        if let Err(error) = written {
            let _ = writeln!(io::stderr(), "vaddr: {} ends here: {error}", self.path.display());
            *file = None;
        }
    }
}
