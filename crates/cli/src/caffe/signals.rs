//! The effects of signals on a run.

use std::ffi::c_int;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use clap::ValueEnum;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use vaddr_caffe::Action;

#[derive(Clone, Copy, ValueEnum)]
pub enum Effect {
    /// Take a snapshot, and end
    Stop,
    /// Take a snapshot, and go on
    Snapshot,
    /// Do nothing
    None,
}

#[derive(Default)]
pub struct Requests {
    stop: Arc<AtomicBool>,
    snapshot: Arc<AtomicBool>,
}

impl Requests {
    pub fn listen(on_interrupt: Effect, on_hangup: Effect) -> io::Result<Self> {
        let requests = Self::default();
        requests.register(SIGINT, on_interrupt)?;
        requests.register(SIGTERM, Effect::Stop)?;
        #[cfg(unix)]
        requests.register(signal_hook::consts::SIGHUP, on_hangup)?;
        requests.allow_forced_exit()?;
        Ok(requests)
    }

    /// A step can be long. Once a stop has been pending for a second, another signal ends the process.
    /// The delay is needed because `timeout` and `mpirun` deliver each signal twice.
    fn allow_forced_exit(&self) -> io::Result<()> {
        let (stop, is_overdue) = (self.stop.clone(), Arc::new(AtomicBool::new(false)));
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_shutdown(signal, 1, is_overdue.clone())?;
        }
        let watch = move || {
            // Relaxed: the flags guard no data.
            while !stop.load(Ordering::Relaxed) {
                thread::sleep(Duration::from_millis(200));
            }
            thread::sleep(Duration::from_secs(1));
            is_overdue.store(true, Ordering::Relaxed);
            log::warn!("Stopping after this step. Interrupt again to quit without a snapshot.");
        };
        thread::Builder::new().name("vaddr-signals".into()).spawn(watch).map(drop)
    }

    fn register(&self, signal: c_int, effect: Effect) -> io::Result<()> {
        let raised = match effect {
            Effect::Stop => self.stop.clone(),
            Effect::Snapshot => self.snapshot.clone(),
            Effect::None => Arc::default(),
        };
        flag::register(signal, raised).map(drop)
    }

    pub fn take(&self) -> Action {
        // Relaxed: the flags guard no data.
        match (self.stop.load(Ordering::Relaxed), self.snapshot.swap(false, Ordering::Relaxed)) {
            (true, _) => Action::Stop,
            (_, true) => Action::Snapshot,
            _ => Action::Continue,
        }
    }
}
