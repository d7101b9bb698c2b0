//! The setup that each check gets, and helpers that compare values.

use std::cell::OnceCell;
use std::fmt::Debug;

use vaddr::{Device, Error, ErrorKind, Result, Stream};

use super::kernels::Kernels;

/// Opens another device of the kind under test, with these options (or none) added to its spec.
pub type Open<'a> = &'a dyn Fn(&str) -> Result<Device>;

/// How one check ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Every value and every error was as it must be.
    Held,
    /// The device lacks the feature under test, for this reason.
    NotApplicable(&'static str),
    /// A description of the difference.
    Failed(String),
}

/// The error side is an early end.
pub(super) type Verdict<T = ()> = Result<T, Outcome>;

pub(super) type Check = (&'static str, fn(&Rig<'_>) -> Verdict);

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

pub(super) struct Rig<'a> {
    pub open: Open<'a>,
    pub device: Device,
    pub stream: Stream,
    pub kernels: OnceCell<Verdict<Kernels>>,
}

impl Rig<'_> {
    pub fn kernels(&self) -> Verdict<&Kernels> {
        self.kernels.get_or_init(|| kernels_of(&self.device)).as_ref().map_err(Outcome::clone)
    }
}

pub(super) fn kernels_of(device: &Device) -> Verdict<Kernels> {
    Kernels::new(device)?.ok_or(Outcome::NotApplicable("the device runs no kernels"))
}

pub(super) fn holds(claim: &str, is_true: bool) -> Verdict {
    if is_true { Ok(()) } else { Err(Outcome::Failed(format!("it is not true that {claim}"))) }
}

pub(super) fn same<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Verdict {
    if found == expected {
        return Ok(());
    }
    Err(Outcome::Failed(format!("{what}: found {found:?}, expected {expected:?}")))
}

pub(super) fn same_elements<T: PartialEq + Debug>(
    what: &str,
    found: &[T],
    expected: &[T],
) -> Verdict {
    same(&format!("{what}, length"), found.len(), expected.len())?;
    let differing = (0..found.len()).find(|&index| found[index] != expected[index]);
    differing.map_or(Ok(()), |index| {
        same(&format!("{what}, element {index}"), &found[index], &expected[index])
    })
}

/// Expects an error of `kind` whose message has all of `naming`.
pub(super) fn refused<T>(
    what: &str,
    result: Result<T>,
    kind: ErrorKind,
    naming: &[&str],
) -> Verdict {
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
pub(super) fn ramp<T: From<u16>>(len: u16) -> Vec<T> {
    (0..len).map(T::from).collect()
}
