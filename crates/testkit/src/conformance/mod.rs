//! What every device must do, whatever its backend. It runs on one thread, and compares every value.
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
mod kernels;
mod launches;
mod ordering;
mod transfers;

use std::cell::OnceCell;
use std::fmt::Debug;

use vaddr::{Device, Error, ErrorKind, Result, Stream};

use kernels::Kernels;

/// Opens another device of the kind under test, with these options (or none) added to its spec.
pub type Open<'a> = &'a dyn Fn(&str) -> Result<Device>;

/// How one check ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Every value and every error was as it must be.
    Held,
    /// The device lacks what the check is about, for this reason.
    NotApplicable(&'static str),
    /// What differed.
    Failed(String),
}

/// Opens a device, and returns the checks: each claim with its outcome, run as it is asked for.
///
/// # Errors
///
/// If the device or its first stream cannot be opened.
pub fn run(open: Open<'_>) -> Result<impl Iterator<Item = (&'static str, Outcome)> + '_> {
    let device = open("")?;
    let rig = Rig { open, stream: device.stream()?, device, kernels: OnceCell::new() };
    let checks =
        [addresses::CHECKS, transfers::CHECKS, launches::CHECKS, ordering::CHECKS].concat();
    Ok(checks.into_iter().map(move |(claim, check)| {
        let outcome = check(&rig).and_then(|()| {
            rig.stream.sync()?;
            same("allocations left afterwards", rig.device.stats().live_allocations, 0)
        });
        (claim, outcome.err().unwrap_or(Outcome::Held))
    }))
}

/// The error side is an early end.
type Verdict<T = ()> = Result<T, Outcome>;

type Check = (&'static str, fn(&Rig<'_>) -> Verdict);

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

struct Rig<'a> {
    open: Open<'a>,
    device: Device,
    stream: Stream,
    kernels: OnceCell<Verdict<Kernels>>,
}

impl Rig<'_> {
    fn kernels(&self) -> Verdict<&Kernels> {
        self.kernels.get_or_init(|| Kernels::new(&self.device)).as_ref().map_err(Outcome::clone)
    }
}

fn holds(claim: &str, is_true: bool) -> Verdict {
    if is_true { Ok(()) } else { Err(Outcome::Failed(format!("it is not true that {claim}"))) }
}

fn same<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Verdict {
    if found == expected {
        return Ok(());
    }
    Err(Outcome::Failed(format!("{what}: found {found:?}, expected {expected:?}")))
}

fn same_elements<T: PartialEq + Debug>(what: &str, found: &[T], expected: &[T]) -> Verdict {
    same(&format!("{what}, length"), found.len(), expected.len())?;
    let differing = (0..found.len()).find(|&index| found[index] != expected[index]);
    differing.map_or(Ok(()), |index| {
        same(&format!("{what}, element {index}"), &found[index], &expected[index])
    })
}

/// Expects an error of `kind` whose message has all of `naming`.
fn refused<T>(what: &str, result: Result<T>, kind: ErrorKind, naming: &[&str]) -> Verdict {
    let Err(error) = result else {
        return Err(Outcome::Failed(format!("{what} succeeded, expected {kind:?}")));
    };
    same(&format!("{what} ({error})"), error.kind(), kind)?;
    let message = error.to_string();
    naming
        .iter()
        .try_for_each(|name| holds(&format!("`{message}` names {name}"), message.contains(name)))
}

/// 0, 1, 2 ... as any number type.
fn ramp<T: From<u16>>(len: u16) -> Vec<T> {
    (0..len).map(T::from).collect()
}
