//! Checks that every device must pass, whatever its backend. They run on one thread, and compare every value.
//!
//! ```
//! use vaddr_testkit::conformance::{self, Outcome};
//!
//! let open = |options: &str| vaddr::Device::open(&format!("cpu,{options}"));
//! for (claim, outcome) in conformance::run(&open)? {
//!     assert!(!matches!(outcome, Outcome::Failed(_)), "{claim}: {outcome:?}");
//! }
//! # Ok::<(), vaddr::Error>(())
//! ```

mod addresses;
mod events;
mod groups;
mod kernels;
mod launches;
mod ordering;
mod overlap;
mod paging;
mod ranges;
mod rig;
mod rows;
mod transfers;

use std::cell::OnceCell;

use vaddr::Result;

pub use rig::{Open, Outcome};
use rig::{Rig, same};

/// Opens a device, and returns the checks: each claim with its outcome, run as it is asked for.
///
/// # Errors
///
/// If the device or its first stream cannot be opened.
pub fn run(open: Open<'_>) -> Result<impl Iterator<Item = (&'static str, Outcome)> + '_> {
    let device = open("")?;
    let rig = Rig { open, stream: device.stream()?, device, kernels: OnceCell::new() };
    let checks = [
        addresses::CHECKS,
        transfers::CHECKS,
        rows::CHECKS,
        events::CHECKS,
        launches::CHECKS,
        ordering::CHECKS,
        overlap::CHECKS,
        ranges::CHECKS,
        paging::CHECKS,
        groups::CHECKS,
    ]
    .concat();
    Ok(checks.into_iter().map(move |(claim, check)| {
        let outcome = check(&rig).and_then(|()| {
            rig.stream.sync()?;
            same("allocations left afterwards", rig.device.stats().live_allocations, 0)
        });
        (claim, outcome.err().unwrap_or(Outcome::Held))
    }))
}
