//! A trace's file, which all the devices of a process that name its path share.
//!
//! The file is a JSON array with an event on each line. Each write ends with the closing bracket and the next overwrites
//! it, so the file is valid whenever the process dies. A pipe gets the bracket from its last device.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

use super::clock::now;
use crate::error::{DeviceId, Result};
use crate::spec::{Output, Spool};
use crate::sync::Arc;

const VERSION: u32 = 1;

const TAIL: &str = "\n]\n";

/// How many of the latest files stay open after their last device has closed.
const FILES_KEPT: usize = 8;

/// The files in use, and those that a device which opens next may continue.
static FILES: Mutex<Vec<Arc<TraceFile>>> = Mutex::new(Vec::new());

pub(super) struct TraceFile {
    pub spool: Spool,
    /// A forked child inherits the list of files, and must start its own.
    process: u32,
    /// The path that was given, resolved. The file may have got another name.
    key: Option<PathBuf>,
    is_shared: bool,
    /// The open devices. Relaxed: the count orders nothing.
    devices: AtomicUsize,
}

impl TraceFile {
    pub fn join(path: PathBuf, device: DeviceId) -> Result<Arc<Self>> {
        let (mut files, process) = (FILES.lock(), std::process::id());
        // A pipe has no name that its path could resolve to.
        let resolve =
            || path.exists().then(|| path.canonicalize().unwrap_or_else(|_| path.clone()));
        let key = resolve();
        let is_named =
            |file: &TraceFile| file.process == process && key.is_some() && file.key == key;
        let mut older = files.len().saturating_sub(FILES_KEPT);
        files.retain(|file| {
            let is_recent = older == 0;
            older = older.saturating_sub(1);
            file.devices.load(Relaxed) > 0 || (is_recent || is_named(file)) && !file.is_shared
        });
        if let Some(file) = files.iter().rfind(|file| is_named(file)) {
            file.devices.fetch_add(1, Relaxed);
            return Ok(file.clone());
        }
        let output = Output::create(path.clone(), device)?;
        let is_shared = output.is_shared;
        let unix_micros =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        let start = unix_micros.saturating_sub((now() / 1000).into());
        let head = format!(
            r#"[{{"ph":"M","name":"vaddr","pid":{},"args":{{"version":{VERSION},"process":{process},"start_unix_micros":{start}}}}}"#,
            device.0
        );
        let spool = Spool::new(output, &head, if is_shared { "" } else { TAIL });
        let file = Arc::new(Self { spool, process, key: resolve(), is_shared, devices: 1.into() });
        files.push(file.clone());
        Ok(file)
    }

    /// Takes a device off the file, and returns the text that must follow that device's last event.
    pub fn leave(&self) -> &'static str {
        let was_last = self.devices.fetch_sub(1, Relaxed) == 1;
        if !(was_last && self.is_shared) {
            return "";
        }
        // The pipe's reader waits for it to close. If the list is in use, the next device to open removes the pipe.
        if let Some(mut files) = FILES.try_lock() {
            files.retain(|file| !std::ptr::eq(&**file, self));
        }
        TAIL
    }
}
