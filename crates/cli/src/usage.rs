//! Tells wrong usage, which exits with 2, from other failures.

use vaddr::ErrorKind;

/// Arguments that parse but make no sense, such as a spec with an unknown option.
#[derive(Debug)]
pub struct WrongUsage(pub String);

impl std::fmt::Display for WrongUsage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for WrongUsage {}

pub fn usage_or_failure(error: vaddr::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::InvalidInput => WrongUsage(error.to_string()).into(),
        _ => error.into(),
    }
}
