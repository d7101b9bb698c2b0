//! Where a device's memory is: as plain data, as JSON, and in the error for a shortage.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use super::{Device, Shared, Stats};
use crate::addr::VAddr;
use crate::error::{Error, ErrorKind};
use crate::heap::{HeapState, Tenant};
use crate::space::BufferId;

/// How many holders an out-of-memory error names.
const HOLDERS_NAMED: usize = 4;

/// A device's memory at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The device, as errors name it.
    pub device: String,
    /// Its counts.
    pub stats: Stats,
    /// The largest allocation that needs no new block and no move.
    pub largest_gap_bytes: u64,
    /// The allocations by label, largest first. Adopted memory is left out.
    pub labels: Vec<LabelReport>,
    /// The pool's driver buffers.
    pub blocks: Vec<BlockReport>,
    /// Every live allocation, by buffer and offset.
    pub allocations: Vec<AllocationReport>,
    /// What was never freed, in a report made as the device closes.
    pub leaks: Vec<AllocationReport>,
}

/// The live allocations that share a label, or have none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LabelReport {
    /// The label.
    pub label: Option<String>,
    /// How many there are.
    pub allocations: u64,
    /// Their sizes.
    pub live_bytes: u64,
    /// The part of that which is only on the host.
    pub absent_bytes: u64,
    /// The size of the largest.
    pub largest_bytes: u64,
}

/// A driver buffer of the pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockReport {
    /// What its allocations name it by.
    pub buffer: BufferId,
    /// Its size.
    pub len_bytes: u64,
}

/// A live allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllocationReport {
    /// Its address.
    pub base: VAddr,
    /// Its size, as requested.
    pub len_bytes: u64,
    /// Its label.
    pub label: Option<String>,
    /// The buffer that holds it, or [`BufferId::SPILLED`].
    pub buffer: BufferId,
    /// Its place in that buffer.
    pub offset: u64,
    /// Whether a pin keeps it in place.
    pub is_pinned: bool,
    /// Whether it is the caller's own memory.
    pub is_adopted: bool,
}

impl Device {
    /// Lists the device's memory. It takes time in proportion to the live allocations.
    ///
    /// ```
    /// let device = vaddr::Device::open("cpu")?;
    /// let _weights = device.allocate::<f32>(1000)?.labelled("weights");
    /// let report = device.report();
    /// assert_eq!(report.labels[0].live_bytes, 4000);
    /// assert!(report.to_json().contains(r#""label": "weights""#));
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    pub fn report(&self) -> Report {
        if self.check_process().is_ok() {
            return self.0.report();
        }
        Report {
            device: self.to_string(),
            stats: Stats::NONE,
            largest_gap_bytes: 0,
            labels: Vec::new(),
            blocks: Vec::new(),
            allocations: Vec::new(),
            leaks: Vec::new(),
        }
    }

    /// Calls `receive` with a last report, which lists the leaks, on the thread that closes the device.
    /// A handle of this device inside `receive` would keep it open for ever.
    pub fn on_close(&self, receive: impl FnOnce(&Report) + Send + 'static) {
        if self.check_process().is_ok() {
            self.0.on_close.lock().push(Box::new(receive));
        }
    }
}

impl Shared {
    fn report(&self) -> Report {
        let (state, mut allocations) = (self.heap.lock(), Vec::new());
        self.heap.for_each_tenant(&state, |Tenant { mapping, label, is_pinned, is_adopted }| {
            let (base, label) = (VAddr::new(mapping.base), label.as_deref().map(str::to_owned));
            let (len_bytes, buffer, offset) = (mapping.len_bytes, mapping.buffer, mapping.offset);
            allocations.push(AllocationReport {
                base,
                len_bytes,
                label,
                buffer,
                offset,
                is_pinned,
                is_adopted,
            });
        });
        let mut report = Report {
            device: self.heap.device.to_string(),
            stats: Stats::of(&state),
            largest_gap_bytes: state.pool.largest_fit(),
            labels: self.by_label(&state),
            blocks: state
                .pool
                .blocks()
                .map(|(buffer, len_bytes)| BlockReport { buffer, len_bytes })
                .collect(),
            allocations,
            leaks: Vec::new(),
        };
        drop(state);
        report
            .allocations
            .sort_by_key(|allocation| (allocation.buffer, allocation.offset, allocation.base));
        report
    }

    pub(super) fn report_at_close(&self) {
        let receivers = std::mem::take(&mut *self.on_close.lock());
        if !receivers.is_empty() {
            let mut report = self.report();
            report.leaks = report
                .allocations
                .iter()
                .filter(|allocation| !allocation.is_adopted)
                .cloned()
                .collect();
            receivers.into_iter().for_each(|receive| receive(&report));
        }
    }

    fn by_label(&self, state: &HeapState) -> Vec<LabelReport> {
        let mut groups = BTreeMap::<_, LabelReport>::new();
        self.heap.for_each_tenant(state, |Tenant { mapping, label, is_adopted, .. }| {
            if !is_adopted {
                let group = groups.entry(label).or_default();
                group.allocations += 1;
                group.live_bytes += mapping.len_bytes;
                group.absent_bytes +=
                    if mapping.buffer == BufferId::SPILLED { mapping.len_bytes } else { 0 };
                group.largest_bytes = group.largest_bytes.max(mapping.len_bytes);
            }
        });
        let named = groups.into_iter().map(|(label, group)| LabelReport {
            label: label.as_deref().map(str::to_owned),
            ..group
        });
        let mut labels: Vec<_> = named.collect();
        labels.sort_by_key(|group| std::cmp::Reverse(group.live_bytes));
        labels
    }

    /// `what` is the need, `short_bytes` what it lacks (0 if unknown), and `refusal` the driver's word.
    #[cold]
    pub(super) fn out_of_memory(
        &self,
        what: &str,
        short_bytes: u64,
        refusal: Option<Error>,
    ) -> Error {
        let state = self.heap.lock();
        let (stats, holders, mut pinned_bytes) = (Stats::of(&state), self.by_label(&state), 0);
        self.heap.for_each_tenant(&state, |tenant| {
            let is_fixed = tenant.is_pinned
                && !tenant.is_adopted
                && tenant.mapping.buffer != BufferId::SPILLED;
            pinned_bytes += if is_fixed { tenant.mapping.len_bytes } else { 0 };
        });
        let host_budget =
            Some(state.residency.host_budget_bytes).filter(|&bytes| bytes != u64::MAX);
        drop(state);

        let clause = |is_told: bool, text: String| if is_told { text } else { String::new() };
        let mut message = [
            format!("out of memory on {}: {what}", self.heap.device),
            clause(short_bytes > 0, format!(", which is {short_bytes} bytes too many")),
            format!(", with {} live", stats.live_bytes),
            clause(pinned_bytes > 0, format!(", {pinned_bytes} of them pinned,")),
            format!(" and {} reserved", stats.reserved_bytes),
            clause(
                stats.budget_bytes != u64::MAX,
                format!(" of a budget of {}", stats.budget_bytes),
            ),
            clause(
                stats.absent_bytes > 0 || host_budget.is_some(),
                format!("; {} are on the host", stats.absent_bytes),
            ),
            host_budget.map_or(String::new(), |bytes| format!(", whose host-budget is {bytes}")),
        ]
        .concat();
        for (rank, holder) in holders.iter().take(HOLDERS_NAMED).enumerate() {
            let name =
                holder.label.as_ref().map_or("unlabelled".to_owned(), |label| format!("{label:?}"));
            message += if rank == 0 { "; the largest holders are " } else { ", " };
            message += &match holder.allocations {
                1 => format!("{name} ({} bytes)", holder.live_bytes),
                count => format!(
                    "{name} ({} bytes in {count} allocations of up to {})",
                    holder.live_bytes, holder.largest_bytes
                ),
            };
        }
        match refusal {
            Some(refusal) => refusal.context(message),
            None => Error::new(ErrorKind::OutOfMemory, message),
        }
    }
}

/// A JSON string, or null.
struct Text<'a>(Option<&'a str>);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(text) = self.0 else { return f.write_str("null") };
        f.write_char('"')?;
        text.chars().try_for_each(|letter| match letter {
            '"' | '\\' => write!(f, "\\{letter}"),
            '\0'..' ' => write!(f, "\\u{:04x}", letter as u32),
            _ => f.write_char(letter),
        })?;
        f.write_char('"')
    }
}

impl Report {
    /// An object with the names of these fields, and with those of `stats` at its top. Addresses are
    /// hexadecimal strings. No budget, no label and a spilled allocation's buffer are null.
    pub fn to_json(&self) -> String {
        fn list<T>(name: &str, items: &[T], fields: impl Fn(&T) -> String) -> String {
            let rows: Vec<String> =
                items.iter().map(|item| format!("\n    {{{}}}", fields(item))).collect();
            format!("\"{name}\": [{}{}]", rows.join(","), if rows.is_empty() { "" } else { "\n  " })
        }
        let number = |value: u64, none: u64| {
            if value == none { "null".to_owned() } else { value.to_string() }
        };
        let allocation = |it: &AllocationReport| {
            let (label, buffer) =
                (Text(it.label.as_deref()), number(it.buffer.0.into(), BufferId::SPILLED.0.into()));
            let AllocationReport { base, len_bytes, offset, is_pinned, is_adopted, .. } = it;
            format!(
                r#""base": "{base}", "len_bytes": {len_bytes}, "label": {label}, "buffer": {buffer}, "offset": {offset}, "is_pinned": {is_pinned}, "is_adopted": {is_adopted}"#
            )
        };
        let label = |LabelReport {
                         label,
                         allocations,
                         live_bytes,
                         absent_bytes,
                         largest_bytes,
                     }: &LabelReport| {
            let label = Text(label.as_deref());
            format!(
                r#""label": {label}, "allocations": {allocations}, "live_bytes": {live_bytes}, "absent_bytes": {absent_bytes}, "largest_bytes": {largest_bytes}"#
            )
        };
        let counts = self.stats.named().chain([("largest_gap_bytes", self.largest_gap_bytes)]);
        let mut fields = vec![format!("\"device\": {}", Text(Some(&self.device)))];
        fields
            .extend(counts.map(|(name, count)| format!("\"{name}\": {}", number(count, u64::MAX))));
        fields.extend([
            list("labels", &self.labels, label),
            list("leaks", &self.leaks, allocation),
            list("blocks", &self.blocks, |it| {
                format!(r#""buffer": {}, "len_bytes": {}"#, it.buffer.0, it.len_bytes)
            }),
            list("allocations", &self.allocations, allocation),
        ]);
        format!("{{\n  {}\n}}\n", fields.join(",\n  "))
    }
}
