//! The error for a device that has no memory left.

use crate::error::{Error, ErrorKind, Shortage};
use crate::heap::{Counts, Heap};

/// For the error of an allocation that can never fit.
pub(crate) const RESERVE_HINT: &str = "`reserve` gives a larger range, which is used by parts";

/// How many labels the error names.
const HOLDERS_NAMED: usize = 4;

/// `need` gives the purpose of the memory, and `short_bytes` how much is lacking, or 0 if that is unknown.
/// `refusal` is the driver's own error, if it gave one.
#[cold]
pub(crate) fn out_of_memory(
    heap: &Heap,
    need: &str,
    short_bytes: u64,
    refusal: Option<Error>,
) -> Error {
    let (counts, holders) = heap.usage(HOLDERS_NAMED);
    let pinned_bytes = counts.pinned_bytes;
    let has_host_budget = counts.host_budget_bytes != u64::MAX;
    let host_bytes = counts.absent_bytes - counts.folder_bytes - counts.mapped_bytes;
    let clause = |applies: bool, text: String| if applies { text } else { String::new() };
    let mut message = [
        format!("out of memory on {}: {need}", heap.device()),
        clause(short_bytes > 0, format!(", which is {short_bytes} bytes too many")),
        format!(", with {} live", counts.live_bytes),
        clause(pinned_bytes > 0, format!(", {pinned_bytes} of them pinned,")),
        format!(" and {} reserved", counts.reserved_bytes),
        clause(counts.budget_bytes != u64::MAX, format!(" of a budget of {}", counts.budget_bytes)),
        clause(host_bytes > 0 || has_host_budget, format!("; {host_bytes} are on the host")),
        clause(has_host_budget, format!(", whose host-budget is {}", counts.host_budget_bytes)),
        clause(counts.folder_bytes > 0, format!("; {} are in spill-dir", counts.folder_bytes)),
        clause(counts.mapped_bytes > 0, format!("; {} are in mapped files", counts.mapped_bytes)),
        clause(
            counts.mapped_bytes > 0 && !heap.limits.spills,
            ", whose parts leave the device again only with spill=on".to_owned(),
        ),
    ]
    .concat();
    for (rank, (label, holder)) in holders.iter().enumerate() {
        let name = label.as_ref().map_or("unlabelled".to_owned(), |label| format!("{label:?}"));
        message += if rank == 0 { "; the largest holders are " } else { ", " };
        message += &match holder.allocations {
            1 => format!("{name} ({} bytes)", holder.live_bytes),
            count => format!("{name} ({} bytes in {count} allocations)", holder.live_bytes),
        };
    }
    if !heap.limits.spills && counts.mapped_bytes == 0 && short_bytes > 0 {
        message += "; a device with pseudo-pointers and spill=on can hold more than its budget";
    }
    let error = match refusal {
        Some(refusal) => refusal.context(message),
        None => Error::new(ErrorKind::OutOfMemory, message),
    };
    let Counts { budget_bytes: limit_bytes, live_bytes, reserved_bytes, .. } = counts;
    error.with_shortage(Shortage {
        short_bytes,
        limit_bytes,
        live_bytes,
        pinned_bytes,
        reserved_bytes,
    })
}
