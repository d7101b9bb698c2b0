//! Words a shortage of memory in terms of the user's BLAS call.

use std::cmp::Reverse;

use vaddr::Error;

use crate::element::Real;
use crate::strided::Strided;

/// If `error` is a shortage, names the `routine` as BLAS does, and its operands from the largest down.
pub(crate) fn blame<T: Real>(
    error: Error,
    routine: &str,
    operands: &[(&str, Strided<T>)],
) -> Error {
    if !error.is_shortage() {
        return error;
    }
    let mut sizes = Vec::from_iter(operands.iter().map(|(name, it)| (name, it.extent_bytes())));
    sizes.sort_by_key(|&(_, len_bytes)| Reverse(len_bytes));
    let sizes = sizes.iter().map(|(name, len_bytes)| format!("{name} ({len_bytes} bytes)"));
    let letter = if size_of::<T>() == size_of::<f32>() { 's' } else { 'd' };
    // The context names a kernel, which the user did not launch.
    error
        .without_context()
        .context(format_args!("`{letter}{routine}` on {}", Vec::from_iter(sizes).join(", ")))
}
