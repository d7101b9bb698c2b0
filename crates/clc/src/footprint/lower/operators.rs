//! Gives conversions and operators the types that C prescribes.

use super::builder::{Builder, Typed};
use crate::footprint::cause::{At, Reason};
use crate::footprint::ir::{Expr, IntType, Operator, Overflow, Shape};
use crate::footprint::types::{Kind, Type};

fn promote(int: IntType) -> IntType {
    if int.bits < 32 { IntType::INT } else { int }
}

/// The usual arithmetic conversions.
pub(super) fn common_int(a: IntType, b: IntType) -> IntType {
    let (a, b) = (promote(a), promote(b));
    if (a.bits, !a.is_signed) >= (b.bits, !b.is_signed) { a } else { b }
}

/// The type of arithmetic on two values, of which at least one is no integer.
pub(super) fn mixed_type(a: &Type, b: &Type) -> Type {
    match (&a.kind, &b.kind) {
        (Kind::Vector(..), _) => a.kind.clone(),
        (_, Kind::Vector(..)) => b.kind.clone(),
        _ if a.may_be_vector() || b.may_be_vector() => Kind::Unknown { may_be_vector: true },
        _ if a.is_float() || b.is_float() => Kind::Float(None),
        _ => Kind::UNKNOWN,
    }
    .into()
}

impl Builder<'_> {
    pub fn converted(&self, value: Typed, to: &Type, at: At) -> Typed {
        let (Typed { expr, ty: from }, shape) = (value, to.shape());
        let expr = match (&from.kind, &to.kind, expr) {
            (Kind::Bool, Kind::Bool, expr) | (_, Kind::Void, expr) => expr,
            (_, Kind::Bool, expr) => {
                Expr::Convert(Box::new(Expr::Truth(Box::new(expr), at)), shape, at)
            }
            (_, &Kind::Int(int), Expr::Int(value, _))
                if (0..=int.range().high).contains(&value) =>
            {
                Expr::Int(value, int)
            }
            (Kind::Pointer(_), Kind::Pointer(_), expr)
            | (Kind::Record(_), Kind::Record(_), expr) => expr,
            (Kind::Vector(a, _), Kind::Vector(b, _), expr) if a.shape() == b.shape() => expr,
            (_, _, expr @ Expr::Unknown { .. }) if from.is_float() && to.is_float() => expr,
            // A float keeps its bits, which a union could show, only if it keeps its size.
            (Kind::Float(Some(a)), Kind::Float(Some(b)), expr) if a == b => expr,
            (_, _, expr) if shape == Shape::Other || from.is_float() => {
                let reason = if from.is_float() { Reason::Float } else { Reason::Value };
                return Typed::unknown([expr], to.clone(), Overflow::Passes, reason.at(at));
            }
            (_, _, expr) if from.shape() == shape => expr,
            (_, _, expr) => Expr::Convert(Box::new(expr), shape, at),
        };
        Typed { expr, ty: to.clone() }
    }

    pub fn promoted(&self, value: Typed, at: At) -> Typed {
        match value.ty.int() {
            Some(int) => self.converted(value, &promote(int).into(), at),
            None => value,
        }
    }

    pub fn binary(&self, operator: Operator, left: Typed, right: Typed, at: At) -> Typed {
        use Operator::*;
        let compares = matches!(operator, Less | Equal);
        match (left.ty.shape(), right.ty.shape()) {
            (Shape::Int(a), Shape::Int(b)) => {
                let (a, b) = match operator {
                    ShiftLeft | ShiftRight => (promote(a), promote(b)),
                    _ => (common_int(a, b), common_int(a, b)),
                };
                let operands =
                    [(left, a), (right, b)].map(|(it, ty)| self.converted(it, &ty.into(), at).expr);
                let ty = match operator {
                    Less | Equal => IntType::INT,
                    Distance => IntType::unsigned(a.bits),
                    _ => a,
                };
                Typed { expr: Expr::Binary(operator, Box::new(operands), at), ty: ty.into() }
            }
            (Shape::Pointer { .. }, Shape::Pointer { .. }) if operator == Subtract => {
                self.difference(left, right, at)
            }
            (Shape::Pointer { .. }, _) | (_, Shape::Pointer { .. }) if compares => {
                let ty =
                    if left.ty.pointee().is_some() { left.ty.clone() } else { right.ty.clone() };
                let operands = Box::new([left, right].map(|it| self.converted(it, &ty, at).expr));
                Typed { expr: Expr::Relate(operator, operands, at), ty: IntType::INT.into() }
            }
            (Shape::Pointer { .. }, _) => {
                self.offset(left, right, if operator == Add { 1 } else { -1 }, at)
            }
            (_, Shape::Pointer { .. }) => self.offset(right, left, 1, at),
            _ => {
                let (mut ty, cause) = (mixed_type(&left.ty, &right.ty), Reason::Value.at(at));
                if compares && !ty.may_be_vector() {
                    let value =
                        Typed::unknown([left.expr, right.expr], ty, Overflow::Passes, cause);
                    return Typed {
                        expr: Expr::Truth(Box::new(value.expr), at),
                        ty: IntType::INT.into(),
                    };
                } else if compares {
                    ty = Kind::Unknown { may_be_vector: true }.into();
                }
                let grows = matches!(operator, Add | Subtract | Multiply | Multiply24 | ShiftLeft);
                let wraps = matches!(&ty.kind, Kind::Vector(it, _) if it.int().is_some_and(|it| !it.is_signed));
                let overflow = if grows && !wraps { Overflow::MayHappen } else { Overflow::Passes };
                Typed::unknown([left.expr, right.expr], ty, overflow, cause)
            }
        }
    }

    /// `!value`.
    pub fn negated(&self, value: Typed, at: At) -> Typed {
        self.binary(Operator::Equal, value, Typed::int(0, IntType::INT), at)
    }

    /// A pointer plus `index` times `elements`.
    pub fn offset(&self, pointer: Typed, index: Typed, elements: i128, at: At) -> Typed {
        let len_bytes = pointer.ty.pointee().and_then(|pointee| self.len_bytes(pointee));
        let index = match index.ty.int() {
            Some(_) => index,
            None => self.converted(index, &IntType::signed(64).into(), at),
        };
        let scale = len_bytes.map(|len_bytes| elements * i128::from(len_bytes));
        Typed {
            expr: Expr::Offset(Box::new([pointer.expr, index.expr]), scale, at),
            ty: pointer.ty,
        }
    }

    fn difference(&self, left: Typed, right: Typed, at: At) -> Typed {
        let ty = IntType::signed(self.program.dialect.address_bits);
        let len_bytes = left.ty.pointee().and_then(|pointee| self.len_bytes(pointee));
        let expr = Expr::Relate(Operator::Subtract, Box::new([left.expr, right.expr]), at);
        let Some(len_bytes) = len_bytes else {
            return Typed::unknown([expr], ty.into(), Overflow::Passes, Reason::Layout.at(at));
        };
        self.binary(
            Operator::Divide,
            Typed { expr, ty: ty.into() },
            Typed::int(len_bytes.into(), ty),
            at,
        )
    }
}
