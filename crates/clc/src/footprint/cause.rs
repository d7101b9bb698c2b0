//! The reasons why a footprint is unknown.

use std::fmt;

/// The position of a word in its [`Unit`](crate::Unit).
pub(super) type At = u32;

/// The place and the construct that defeated the analysis. [`Analysis::explain`](super::Analysis::explain) words it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cause {
    pub(super) at: At,
    /// The kind of construct.
    pub reason: Reason,
}

/// A kind of construct that the analysis cannot bound, displayed as the predicate of a sentence about a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Reason {
    /// An index depends on memory, which is behind this parameter if that is known.
    Loaded(Option<usize>),
    /// An index depends on a float.
    Float,
    /// An index depends on signed arithmetic that may overflow.
    Overflow,
    /// An index changes in a loop, with no known bound.
    Loop,
    /// An index depends on a value that is not followed, such as the result of a vector operation.
    Value,
    /// A pointer goes to a built-in function that the analysis does not know.
    Call,
    /// A type has attributes, or has no size.
    Layout,
    /// A pointer is stored, is turned into a number, or is compared with another parameter.
    Address,
    /// The kernel follows a pointer that it finds in memory.
    Indirect,
    /// The analysis ran out of steps or of depth.
    Limit,
    /// The source has this construct, which the analysis does not read.
    Syntax(&'static str),
}

impl Reason {
    pub(super) fn at(self, at: At) -> Cause {
        Cause { at, reason: self }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Loaded(_) => "loads an index from memory",
            Self::Float => "turns a float into an index",
            Self::Overflow => "may overflow a signed integer",
            Self::Loop => "has a loop that changes an index with no known bound",
            Self::Value => "takes an index from a value that vaddr does not follow",
            Self::Call => "passes a pointer to a function that vaddr does not know",
            Self::Layout => "uses a type whose layout vaddr does not know",
            Self::Address => "stores a pointer, or depends on its address",
            Self::Indirect => "follows a pointer that it finds in memory",
            Self::Limit => "is as far as the analysis got within its limits of time and depth",
            Self::Syntax(construct) => return write!(f, "has {construct}"),
        })
    }
}
