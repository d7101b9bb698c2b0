//! One device's events. The device is a process of the timeline, and its queues and the host's threads are its tracks.

use std::collections::BTreeSet;
use std::fmt::{self, Arguments, Display, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::clock::now;
use super::file::TraceFile;
use crate::error::{DeviceName, Result};
use crate::kernel::Access;
use crate::spec::thread_number;
use crate::sync::Arc;

/// Beyond this many, the tracks are named anew, so that short-lived threads take no memory.
const NAMES_KEPT: usize = 4096;

#[derive(Clone, Copy)]
pub(crate) enum Track {
    /// The calling thread.
    Thread,
    Stream(usize),
    /// The user's spans on a stream.
    Spans(usize),
    /// One of the library's own queues, with its purpose.
    Queue(usize, &'static str),
}

/// Displays text as a JSON string, and no text as `null`.
pub(crate) struct Quoted<T>(pub T);

impl<'a, T: Copy + Into<Option<&'a str>>> Display for Quoted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(&self.0.into()).map_err(|_| fmt::Error)?)
    }
}

/// Displays nanoseconds in the format's unit.
struct Micros(u64);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

pub(crate) struct Trace {
    file: Arc<TraceFile>,
    pid: u64,
    named_tracks: Mutex<BTreeSet<u64>>,
    counters: Mutex<[u64; 6]>,
    /// Relaxed: it only picks one of two threads.
    is_closed: AtomicBool,
}

impl Trace {
    /// `facts` and every `args` below are the members of a JSON object.
    pub fn open(path: PathBuf, device: &DeviceName, facts: Arguments<'_>) -> Result<Self> {
        let (file, pid) = (TraceFile::join(path, device.id())?, device.id().0);
        let (named_tracks, counters, is_closed) = Default::default();
        let trace = Self { file, pid, named_tracks, counters, is_closed };
        trace.name("process_name", 0, &device.to_string());
        trace.instant("device", "open", facts);
        Ok(trace)
    }

    pub(super) fn device_number(&self) -> u64 {
        self.pid
    }

    fn text_of(&self, members: Arguments<'_>, args: Arguments<'_>) -> String {
        let mut text = String::with_capacity(512);
        let _ = write!(text, ",\n{{{members},\"pid\":{},\"args\":{{{args}}}}}", self.pid);
        text
    }

    fn add(&self, members: Arguments<'_>, args: Arguments<'_>) {
        self.file.spool.add(&self.text_of(members, args));
    }

    fn name(&self, kind: &str, tid: u64, name: &str) {
        self.add(
            format_args!(r#""ph":"M","name":"{kind}","tid":{tid}"#),
            format_args!(r#""name":{}"#, Quoted(name)),
        );
    }

    /// The track's number in the file. The first use gives the track its name.
    fn tid(&self, track: Track) -> u64 {
        // A viewer takes a track with the process's own number for its main thread.
        const GROUP: u64 = 1_000_000;
        let (tid, name, number) = match track {
            Track::Spans(id) => (GROUP + 2 * id as u64, "spans of stream", Some(id as u64)),
            Track::Stream(id) => (GROUP + 2 * id as u64 + 1, "stream", Some(id as u64)),
            Track::Queue(id, purpose) => (2 * GROUP + id as u64, purpose, None),
            Track::Thread => (3 * GROUP + thread_number(), "host thread", Some(thread_number())),
        };
        let mut named = self.named_tracks.lock();
        if named.len() == NAMES_KEPT {
            named.clear();
        }
        if named.insert(tid) {
            self.name(
                "thread_name",
                tid,
                &number.map_or(name.to_owned(), |number| format!("{name} {number}")),
            );
        }
        tid
    }

    /// Records a moment on the calling thread.
    #[cold]
    pub fn instant(&self, category: &str, name: &str, args: Arguments<'_>) {
        let (name, tid, time) = (Quoted(name), self.tid(Track::Thread), Micros(now()));
        self.add(
            format_args!(r#""ph":"i","cat":"{category}","name":{name},"ts":{time},"tid":{tid}"#),
            args,
        );
    }

    pub fn span(
        &self,
        track: Track,
        category: &str,
        name: &str,
        times: Range<u64>,
        args: Arguments<'_>,
    ) {
        let (name, tid) = (Quoted(name), self.tid(track));
        let (start, duration) =
            (Micros(times.start), Micros(times.end.saturating_sub(times.start)));
        self.add(
            format_args!(r#""ph":"X","cat":"{category}","name":{name},"ts":{start},"dur":{duration},"tid":{tid}"#),
            args,
        );
    }

    /// Records that a call on `stream` uses these addresses. `more` is empty, or starts with a comma.
    #[cold]
    pub fn call(
        &self,
        (category, name): (&str, &str),
        stream: usize,
        uses: impl IntoIterator<Item = (Range<u64>, Access)>,
        more: &str,
    ) {
        let mut list = String::new();
        for (Range { start, end }, access) in uses {
            let access = match access {
                Access::Read => "r",
                Access::Write => "w",
                Access::ReadWrite => "rw",
            };
            let _ = write!(list, r#"["{access}","{start:#x}",{}],"#, end - start);
        }
        list.pop();
        self.instant(category, name, format_args!(r#""stream":{stream},"uses":[{list}]{more}"#));
    }

    /// Records the live, resident, spilled and reserved bytes, and the spilled ones that lie in files, if they have changed.
    pub fn count(&self, counters: [u64; 6]) {
        if std::mem::replace(&mut *self.counters.lock(), counters) != counters {
            let [live, resident, spilled, reserved, in_folder, mapped] = counters;
            self.add(
                format_args!(r#""ph":"C","name":"bytes","ts":{}"#, Micros(now())),
                format_args!(r#""live":{live},"resident":{resident},"spilled":{spilled},"reserved":{reserved},"in_folder":{in_folder},"mapped":{mapped}"#),
            );
        }
    }

    pub fn flush(&self) {
        self.file.spool.flush();
    }

    /// The device's last event, by which a reader knows that the program was not cut short. Only the first call gets it.
    fn last_text(&self) -> String {
        if self.is_closed.swap(true, Relaxed) {
            return String::new();
        }
        let time = Micros(now());
        self.text_of(
            format_args!(r#""ph":"i","s":"p","cat":"device","name":"close","ts":{time}"#),
            format_args!(""),
        ) + self.file.leave()
    }

    pub fn close_at_exit(&self, limit: Duration) {
        self.file.spool.flush_at_exit(limit, &self.last_text());
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.file.spool.add(&self.last_text());
        self.flush();
    }
}
