//! Words a shortage of memory in terms of the user's BLAS call.

use std::cmp::Reverse;

use vaddr::Error;

use crate::element::Real;
use crate::parts::is_shortage;
use crate::strided::Strided;

/// If `error` is a shortage, names the `routine` as BLAS does, and its operands from the largest down.
pub(crate) fn blame<T: Real>(
    error: Error,
    routine: &str,
    operands: &[(&str, Strided<T>)],
) -> Error {
    if !is_shortage(&error) {
        return error;
    }
    let mut sizes = Vec::from_iter(operands.iter().map(|(name, it)| (name, it.extent_bytes())));
    sizes.sort_by_key(|&(_, len_bytes)| Reverse(len_bytes));
    let sizes = sizes.iter().map(|(name, len_bytes)| format!("{name} ({len_bytes} bytes)"));
    let letter = if size_of::<T>() == size_of::<f32>() { 's' } else { 'd' };
    without_launch(error)
        .context(format_args!("`{letter}{routine}` on {}", Vec::from_iter(sizes).join(", ")))
}

/// Drops the kernel and the argument from the start of a message, since the user launched no kernel.
fn without_launch(error: Error) -> Error {
    // A new error would lose the driver's code.
    if error.driver_call().is_some() {
        return error;
    }
    let message = error.to_string();
    let is_launch =
        |clause: &&str| clause.starts_with("kernel `") || clause.starts_with("argument ");
    Error::new(error.kind(), Vec::from_iter(message.split(": ").skip_while(is_launch)).join(": "))
}
