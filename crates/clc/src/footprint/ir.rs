//! A kernel as the analysis runs it: with names resolved, conversions explicit, and floats reduced to their loads.

use std::ops::Range;

use super::cause::{At, Cause};
use super::form::Interval;

/// The number of a private variable or a temporary. OpenCL C has no recursion, so each has one for the whole program.
pub(super) type Slot = usize;
pub(super) type Label = usize;

/// The nesting of expressions, statements and calls together. A program runs, and is dropped, on its user's stack.
pub(super) const MOST_DEPTH: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct IntType {
    pub bits: u8,
    pub is_signed: bool,
}

impl IntType {
    pub const INT: Self = Self::signed(32);

    pub const fn signed(bits: u8) -> Self {
        Self { bits, is_signed: true }
    }

    pub const fn unsigned(bits: u8) -> Self {
        Self { bits, is_signed: false }
    }

    pub fn len_bytes(self) -> u64 {
        u64::from(self.bits / 8)
    }

    pub fn range(self) -> Interval {
        let low = if self.is_signed { -(1 << (self.bits - 1)) } else { 0 };
        Interval::new(low, low + (1 << self.bits) - 1)
    }
}

/// The part of a type that matters to a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    Int(IntType),
    Pointer {
        is_local: bool,
    },
    /// A float, a vector, a struct or an array.
    Other,
}

/// A load or a store.
#[derive(Clone, Debug)]
pub(super) struct Access {
    pub shape: Shape,
    pub len_bytes: Option<u64>,
    /// The address, less `skew_bytes`, is a multiple of this. A member has the alignment of its struct.
    pub alignment: u64,
    pub skew_bytes: u64,
    /// Whether a loop could use it to wait for another work-group.
    pub polls: bool,
    /// Whether the type is a pointer, or has one in it.
    pub may_hold_pointers: bool,
    /// For a pointer that is a member of a struct, its name in [`Program::members`].
    pub member: Option<usize>,
    pub at: At,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operator {
    Add,
    Subtract,
    Multiply,
    /// A product that is defined only for operands of 24 bits.
    Multiply24,
    Divide,
    Remainder,
    ShiftLeft,
    ShiftRight,
    And,
    Or,
    Xor,
    Min,
    Max,
    /// The absolute difference, as an unsigned integer.
    Distance,
    Less,
    Equal,
}

/// A work-item function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Query {
    GlobalId,
    LocalId,
    GroupId,
    GlobalSize,
    LocalSize,
    EnqueuedLocalSize,
    Groups,
    GlobalOffset,
    Dimensions,
}

/// The effect of an operation that is not followed on a signed overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Overflow {
    /// Its result is a float, which no compiler reasons about as an index.
    Ends,
    Passes,
    MayHappen,
}

#[derive(Clone, Debug)]
pub(super) enum Expr {
    Int(i128, IntType),
    /// The value of a variable that has not been set.
    Undefined,
    /// Evaluates the operands, and yields a value that is not followed.
    Unknown {
        operands: Vec<Expr>,
        overflow: Overflow,
        cause: Cause,
    },
    Variable(Slot, At),
    Assign(Slot, Box<Expr>),
    AddressOf(Slot),
    LocalMemory,
    /// The address of a variable at program scope, or of a string.
    ProgramMemory,
    Convert(Box<Expr>, Shape, At),
    /// Both operands are integers. They have one type, except in a shift.
    Binary(Operator, Box<[Expr; 2]>, At),
    /// Compares or subtracts the byte offsets of two pointers.
    Relate(Operator, Box<[Expr; 2]>, At),
    /// 1 if a scalar is not zero, and else 0.
    Truth(Box<Expr>, At),
    /// `&&` of two truths.
    Both(Box<[Expr; 2]>),
    /// `?:`, whose condition is a truth.
    Choose(Box<[Expr; 3]>),
    /// Evaluates all in order, and yields the last.
    Sequence(Vec<Expr>),
    /// A pointer plus an integer times an element's size, which may be negative or unknown.
    Offset(Box<[Expr; 2]>, Option<i128>, At),
    Load(Box<Expr>, Access),
    /// A pointer and a value.
    Store(Box<[Expr; 2]>, Access),
    /// A struct, an array or a vector, from the bytes that each part takes.
    Compose(Vec<(Range<u64>, Expr)>),
    /// The part at this offset of a struct or a vector.
    Extract(Box<Expr>, Option<u64>, Access),
    Call(usize, Vec<Expr>, At),
    /// The operand is the dimension.
    Query(Query, Box<Expr>, At),
    /// Every integer from 0 up to the operand, as an asynchronous copy indexes.
    Below(Box<Expr>),
    /// Marks a built-in function whose effect depends on the work-group's size.
    Collective,
}

impl Expr {
    /// Whether the tree has at most `levels`.
    fn fits(&self, levels: usize) -> bool {
        let Some(levels) = levels.checked_sub(1) else { return false };
        let operands = match self {
            Self::Int(..)
            | Self::Undefined
            | Self::Variable(..)
            | Self::AddressOf(_)
            | Self::LocalMemory
            | Self::ProgramMemory
            | Self::Collective => &[],
            Self::Assign(_, only)
            | Self::Convert(only, ..)
            | Self::Truth(only, _)
            | Self::Load(only, _)
            | Self::Extract(only, ..)
            | Self::Query(_, only, _)
            | Self::Below(only) => std::slice::from_ref(&**only),
            Self::Binary(_, pair, _)
            | Self::Relate(_, pair, _)
            | Self::Both(pair)
            | Self::Offset(pair, ..)
            | Self::Store(pair, _) => &pair[..],
            Self::Choose(all) => &all[..],
            Self::Unknown { operands: all, .. } | Self::Sequence(all) | Self::Call(_, all, _) => {
                all
            }
            Self::Compose(parts) => return parts.iter().all(|(_, part)| part.fits(levels)),
        };
        operands.iter().all(|operand| operand.fits(levels))
    }
}

/// Whether the trees of some statements have at most `levels`.
pub(super) fn fit(statements: &[Statement], levels: usize) -> bool {
    let Some(levels) = levels.checked_sub(1) else { return false };
    statements.iter().all(|statement| match statement {
        Statement::Expr(expr) => expr.fits(levels),
        Statement::If(condition, then, otherwise) => {
            condition.fits(levels) && fit(then, levels) && fit(otherwise, levels)
        }
        Statement::Loop(it) => it.condition.fits(levels) && fit(&it.body, levels),
        Statement::Jump(_) | Statement::Label(_) => true,
    })
}

#[derive(Clone, Debug)]
pub(super) enum Statement {
    Expr(Expr),
    If(Expr, Vec<Statement>, Vec<Statement>),
    Loop(Box<Loop>),
    /// Goes forward to a label, and into no loop. `break`, `continue`, `return` and `switch` all become jumps.
    Jump(Label),
    Label(Label),
}

#[derive(Clone, Debug)]
pub(super) struct Loop {
    /// Whether the body runs once before the first test.
    pub starts_with_body: bool,
    pub condition: Expr,
    /// With the label of `continue`, and the step.
    pub body: Vec<Statement>,
    /// The label of `break`, which also identifies the loop.
    pub end: Label,
    /// The variables that live for one turn.
    pub slots: Range<Slot>,
    /// Whether it indexes a private array of integers, which is followed only at known indices.
    pub indexes_table: bool,
    pub at: At,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Function {
    /// The result, then the parameters, then the other variables.
    pub slots: Range<Slot>,
    pub params: usize,
    pub body: Vec<Statement>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Variable {
    pub shape: Shape,
    pub len_bytes: Option<u64>,
}

/// The differences between the compilers of OpenCL C.
#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    /// The width of `size_t` and of pointers: 32 or 64.
    pub address_bits: u8,
    /// Whether the source is compiled as CUDA C++, which orders the parts of an assignment differently.
    pub is_cuda: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Program {
    pub dialect: Dialect,
    pub functions: Vec<Function>,
    pub kernel: usize,
    /// The start of the kernel's definition.
    pub at: At,
    pub variables: Vec<Variable>,
    pub members: Vec<String>,
    /// Whether a driver may choose work-groups of unequal size, as it may from OpenCL C 2.0 on.
    pub allows_uneven_groups: bool,
    /// A name that the analysis does not know, and that could tell a piece from the whole launch.
    pub unknown_query: Option<At>,
}
