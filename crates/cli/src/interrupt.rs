//! Removes a command's unfinished outputs when a signal ends it.

use std::io;

/// Starts a thread that waits for such a signal, cleans up, and lets the signal end the process.
#[cfg(unix)]
pub fn clean_up_on_signals() -> io::Result<()> {
    use signal_hook::consts::*;

    let fatal = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGALRM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ];
    let mut signals =
        signal_hook::iterator::Signals::new(fatal.into_iter().filter(|&it| !is_ignored(it)))?;
    let wait = move || {
        if let Some(signal) = signals.forever().next() {
            vaddr_caffe::abandon_outputs();
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    };
    std::thread::Builder::new().name("vaddr-signals".into()).spawn(wait).map(drop)
}

/// Elsewhere the next command removes them.
#[cfg(not(unix))]
pub fn clean_up_on_signals() -> io::Result<()> {
    Ok(())
}

/// `nohup` and a shell's background jobs ignore signals, which a handler would undo.
#[cfg(unix)]
fn is_ignored(signal: std::ffi::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only writes the current one there.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
