//! The ways in which a source is refused.

use std::fmt;

/// The reason why a source is refused, with a message for its author.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// No compiler could accept the text.
    Malformed(String),
    /// The source may be valid, but cannot be translated.
    Unsupported(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Malformed(message) | Self::Unsupported(message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for Error {}
