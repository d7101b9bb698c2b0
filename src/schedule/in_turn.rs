//! Runs the commands of a call that takes several, and tells a refusal from a call that has broken off.

use crate::error::{Error, ErrorKind, Result};

/// A part that failed, with all that follow it.
pub(crate) struct Rest<P> {
    pub error: Error,
    pub parts: Vec<P>,
    /// Whether earlier parts have run, so that it is too late to refuse the call.
    pub has_begun: bool,
}

/// The failure that a stream reports for a `call` that had begun, and could not go on.
pub(crate) fn broke_off(call: &str, cause: &Error) -> Error {
    Error::new(ErrorKind::Execution, format!("{call} broke off: {cause}"))
}

/// Runs `each` for the parts in turn, up to the first that fails. `None` if all have run.
pub(crate) fn run_in_turn<P>(
    mut parts: impl Iterator<Item = P>,
    mut each: impl FnMut(&P) -> Result<()>,
) -> Option<Rest<P>> {
    let mut has_begun = false;
    while let Some(part) = parts.next() {
        if let Err(error) = each(&part) {
            return Some(Rest {
                error,
                parts: [part].into_iter().chain(parts).collect(),
                has_begun,
            });
        }
        has_begun = true;
    }
    None
}
