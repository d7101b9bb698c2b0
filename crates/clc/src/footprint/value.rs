//! The values that the analysis computes with.

use std::ops::Range;
use std::rc::Rc;

use super::cause::Cause;
use super::form::Form;
use super::ir::{IntType, Slot};

/// The memory that a pointer leads into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Base {
    Null,
    /// The memory behind a parameter of the kernel.
    Param(usize),
    Variable(Slot),
    Local,
    Program,
    /// The target of a pointer that a kernel has kept in local memory, or at program scope.
    Kept,
    /// The target of a pointer that the host may have written: in the memory or the value of a parameter, as a member
    /// of a struct, or as a number.
    Stored {
        param: Option<usize>,
        member: Option<usize>,
    },
}

/// The facts that follow a value through any computation.
#[derive(Clone, Debug, Default)]
pub(super) struct Trace {
    /// The addresses that it may contain, sorted.
    pub bases: Vec<Base>,
    /// Whether it may come from a signed overflow. A compiler assumes that none happens, so such a value may lie outside
    /// its type, and guards on it may be dropped.
    pub is_wild: bool,
    /// Why its value is not known.
    pub cause: Option<Cause>,
}

impl Trace {
    pub fn because(cause: Cause) -> Self {
        Self { cause: Some(cause), ..Self::default() }
    }

    pub fn wild(cause: Cause) -> Self {
        Self { is_wild: true, ..Self::because(cause) }
    }

    pub fn add_base(&mut self, base: Base) {
        if let Err(at) = self.bases.binary_search(&base) {
            self.bases.insert(at, base);
        }
    }

    pub fn add(&mut self, other: &Self) {
        other.bases.iter().for_each(|&base| self.add_base(base));
        if self.cause.is_none() || other.is_wild && !self.is_wild {
            self.cause = other.cause;
        }
        self.is_wild |= other.is_wild;
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.is_wild >= other.is_wild && other.bases.iter().all(|base| self.bases.contains(base))
    }
}

/// The cause serves only messages, and must not keep a loop from settling.
impl PartialEq for Trace {
    fn eq(&self, other: &Self) -> bool {
        self.is_wild == other.is_wild && self.bases == other.bases
    }
}

/// One place that a pointer may point at.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Target {
    pub base: Base,
    /// In bytes.
    pub offset: Form,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    /// A variable that has not been set, or the result of code that is not reached.
    Undefined,
    /// The form of a signed integer is its value. That of an unsigned one is so modulo its type's size, until a use needs
    /// the exact value, so that `id + (size_t)-1` stays linear.
    Int(Form, IntType),
    /// At most one target for each base.
    Pointer(Rc<[Target]>),
    /// The bytes of a struct or a vector that the kernel got by value, from an offset on.
    Given {
        param: usize,
        offset: u64,
    },
    Block(Rc<Block>),
    /// A float, or anything else that is not followed.
    Opaque(Trace),
}

/// A private struct, array or vector, of which some parts are known.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Block {
    /// Disjoint and sorted by their bytes.
    pub cells: Vec<(Range<u64>, Value)>,
    /// For all other bytes.
    pub rest: Trace,
}

impl Value {
    pub fn pointer(base: Base) -> Self {
        Self::Pointer(Rc::new([Target { base, offset: 0.into() }]))
    }

    pub fn truth(form: Form) -> Self {
        Self::Int(form, IntType::INT)
    }
}

impl From<Block> for Value {
    fn from(block: Block) -> Self {
        if block.cells.is_empty() { Self::Opaque(block.rest) } else { Self::Block(Rc::new(block)) }
    }
}
