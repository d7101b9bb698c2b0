//! Finishes the files of `log=`, `trace=` and `report=`: as their device closes, or else as the process exits.

use std::io::{self, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::report::Report;
use super::staging::StagingCount;
use crate::heap::{Heap, Log};
use crate::spec::Output;
use crate::sync::{Arc, Weak};

/// The longest that `exit` waits for a lock. A signal handler may have called it under that lock.
const MAX_WAIT: Duration = Duration::from_secs(3);

/// Each with the process that opened its device, since a forked child inherits this.
static OPEN: parking_lot::Mutex<Vec<(u32, Weak<Outputs>)>> = parking_lot::Mutex::new(Vec::new());

pub(super) struct Outputs {
    heap: Arc<Heap>,
    staging: StagingCount,
    log: Option<Arc<Log>>,
    /// Taken and written under this lock, so that `exit` waits for a thread that is closing the device.
    report: parking_lot::Mutex<Option<Output>>,
}

impl Outputs {
    pub fn new(
        heap: Arc<Heap>,
        staging: StagingCount,
        log: Option<Arc<Log>>,
        report: Option<Output>,
    ) -> Arc<Self> {
        let has_files = log.is_some() || heap.trace.is_some() || report.is_some();
        let outputs = Arc::new(Self { heap, staging, log, report: report.into() });
        if has_files {
            watch_exit();
            let mut open = OPEN.lock();
            open.retain(|(_, other)| other.strong_count() > 0);
            open.push((std::process::id(), Arc::downgrade(&outputs)));
        }
        outputs
    }

    /// The report in which all that is still allocated has leaked.
    pub fn last_report(&self) -> Report {
        Report::new(self.heap.device(), self.heap.inventory(), self.staging.get()).with_leaks()
    }

    /// Only the first call writes.
    pub fn write_report(&self) {
        let mut report = self.report.lock();
        if let Some(Output { path, mut file, .. }) = report.take()
            && let Err(error) = file.write_all(self.last_report().to_json().as_bytes())
        {
            // No call is left to return this from.
            let _ = writeln!(io::stderr(), "vaddr: cannot write {}: {error}", path.display());
        }
    }

    fn finish_at_exit(self: Arc<Self>) {
        if let Some(log) = &self.log {
            log.spool.flush_at_exit(MAX_WAIT, "");
        }
        if let Some(trace) = &self.heap.trace {
            trace.close_at_exit(MAX_WAIT);
        }
        // Another thread takes the heap's locks, so that this one can give up if it holds one of them itself.
        let (device, (sender, has_locked)) = (self.heap.device().clone(), mpsc::channel());
        let writer = thread::Builder::new().name("vaddr-report".into()).spawn(move || {
            if self.report.lock().is_some() {
                self.heap.counts();
            }
            let _ = sender.send(());
            self.write_report();
        });
        let failure = match writer {
            Ok(writer) if has_locked.recv_timeout(MAX_WAIT).is_ok() => return drop(writer.join()),
            Ok(_) => "the process exits in the middle of a call".to_owned(),
            Err(error) => error.to_string(),
        };
        let _ = writeln!(io::stderr(), "vaddr: cannot write the report of {device}: {failure}");
    }
}

extern "C" fn at_exit() {
    // A forked child may have inherited the lock while it was held.
    let open = OPEN.try_lock_for(MAX_WAIT).map(|mut open| std::mem::take(&mut *open));
    let own = open.into_iter().flatten().filter(|(process, _)| *process == std::process::id());
    own.filter_map(|(_, outputs)| outputs.upgrade()).for_each(Outputs::finish_at_exit);
}

/// The program's exit handlers and static destructors may still free memory or close the device. This section runs
/// after them all, and its priority puts it behind the program's own entries there.
#[cfg(target_os = "linux")]
fn watch_exit() {
    #[used]
    // SAFETY: the section holds function pointers, and this one needs nothing that `exit` has torn down.
    #[unsafe(link_section = ".fini_array.00100")]
    static AT_EXIT: extern "C" fn() = at_exit;
    // A C linker takes the entry from a static library only if something refers to it.
    std::hint::black_box(&AT_EXIT);
}

#[cfg(not(target_os = "linux"))]
fn watch_exit() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    static REGISTERED: std::sync::Once = std::sync::Once::new();
    // Registration fails only without memory for one entry.
    REGISTERED.call_once(|| _ = atexit(at_exit));
}
