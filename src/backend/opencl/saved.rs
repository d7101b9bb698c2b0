//! An OpenCL program in the disk cache. A program from a binary need not describe its parameters, so the entry has all that
//! the driver said of the source.
//!
//! PoCL generates code for every kernel when it is asked for a binary, which takes longer than the build. So its
//! programs are saved when they are released or the process ends, and within limits. A program beyond the limits has
//! only PoCL's own cache.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::build::Builder;
use super::context::Context;
use super::raw::ClProgram;
use super::reflection::{Layouts, Reflection};
use crate::backend::disk_cache::Entry;

/// A process starts no slow save once it has spent this long on them. The next one goes on.
const SLOW_MILLIS: u64 = 3000;

/// Nor does it start one for a program with more kernels than this that nobody asked for.
const UNUSED_KERNELS: usize = 16;

/// A build without the probes takes less time than the code for more than this many.
const PROBES_KEPT: usize = 3;

#[cfg_attr(feature = "disk-cache", derive(borsh::BorshSerialize, borsh::BorshDeserialize))]
pub(super) struct Saved {
    pub reflection: Reflection,
    pub layouts: Layouts,
    /// The text of `binary`, and the kernels in it that the driver has confirmed.
    pub text: String,
    pub confirmed: BTreeSet<String>,
    pub binary: Vec<u8>,
}

/// `None` without a cache, or if the result may depend on more than a key can hold.
pub(super) fn entry(context: &Context, flattened: &str, options: &str) -> Option<Entry> {
    let cache = context.cache.as_ref()?;
    if !vaddr_clc::is_self_contained(flattened, options) {
        return None;
    }
    let facts = &context.facts;
    // Several drivers take further options from such variables.
    let is_option = |name: &str| name.contains("BUILD_OPTIONS") || name.contains("BUILD_FLAGS");
    let variables = std::env::vars_os().filter(|(name, _)| is_option(&name.to_string_lossy()));
    let variables: BTreeSet<_> = variables.collect();
    let setting = format!("{variables:?} {} {}", facts.has_32_bit_addresses, context.svm.is_some());
    let (driver, device) = (&facts.properties.driver, &facts.properties.name);
    Some(cache.entry(&[
        "OpenCL 2",
        driver,
        device,
        &facts.version,
        &facts.likely_macros,
        &setting,
        options,
        flattened,
    ]))
}

pub(super) fn is_slow(context: &Context) -> bool {
    context.facts.pocl_version().is_some()
}

/// The binary of `program`, which was built from `text` and has `kernels` beside its probes, of which `used` were asked for.
pub(super) fn binary(
    builder: &Builder,
    program: &ClProgram,
    text: &str,
    [kernels, used]: [usize; 2],
) -> Option<Vec<u8>> {
    // Relaxed: it only counts.
    static SPENT_MILLIS: AtomicU64 = AtomicU64::new(0);
    if !is_slow(&builder.context) {
        return program.binary();
    } else if SPENT_MILLIS.load(Relaxed) >= SLOW_MILLIS || kernels - used > UNUSED_KERNELS {
        return None;
    }
    let start = Instant::now();
    let binary = if program.kernel_names().ok()?.len() > kernels + PROBES_KEPT {
        builder.build_generated(text).ok()?.binary()
    } else {
        program.binary()
    };
    SPENT_MILLIS.fetch_add(start.elapsed().as_millis() as u64, Relaxed);
    binary
}
