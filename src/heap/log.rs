//! Records allocations and frees in the format of RAPIDS RMM's log.

use std::time::Instant;

use crate::spec::{Output, Spool, thread_number};

pub(crate) struct Log {
    pub spool: Spool,
    start: Instant,
}

impl Log {
    pub fn new(output: Output) -> Self {
        let spool = Spool::new(output, "Thread,Time,Action,Pointer,Size,Stream\n", "");
        Self { spool, start: Instant::now() }
    }

    #[cold]
    pub fn record(&self, action: &str, pointer: u64, len_bytes: u64) {
        let (thread, time) = (thread_number(), self.start.elapsed());
        let (seconds, micros) = (time.as_secs(), time.subsec_micros());
        let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
        // Releases of RMM that parse this column with `std::stoll` throw if bit 63 is set. All
        // pseudo-pointers set it, and in a real pointer it is part of a tag, so addresses stay distinct.
        let pointer = pointer & !(1 << 63);
        self.spool.add(&format!(
            "{thread},{hours:02}:{minutes:02}:{seconds:02}.{micros:06},{action},{pointer:#x},{len_bytes},0x0\n"
        ));
    }
}
