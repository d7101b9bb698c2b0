//! Lowers expressions.

use lang_c::ast::{
    BinaryOperator, BinaryOperatorExpression, CastExpression, ConditionalExpression, Constant,
    Expression, Integer, IntegerBase, IntegerSize, MemberOperator, UnaryOperator,
};
use lang_c::span::Node;

use super::builder::{Binding, Builder, Lowered, Typed, refuse};
use super::built_ins::predefined;
use super::operators::{common_int, mixed_type};
use super::places::Operand;
use crate::footprint::cause::{At, Reason};
use crate::footprint::ir::{Expr, IntType, Operator, Overflow};
use crate::footprint::types::{Kind, Type};

fn unknown_value(kind: Kind, at: At) -> Typed {
    Typed::unknown([], kind.into(), Overflow::Passes, Reason::Value.at(at))
}

/// An operand that vectors always evaluate and scalars may skip, where the type could be either.
fn perhaps(operand: Typed, at: At) -> Expr {
    let unknown = |operands: Vec<Expr>, ty: Type| {
        Typed::unknown(operands, ty, Overflow::Passes, Reason::Value.at(at)).expr
    };
    let either = Expr::Truth(Box::new(unknown(Vec::new(), IntType::INT.into())), at);
    let [evaluated, skipped] = [vec![operand.expr], Vec::new()]
        .map(|it| unknown(it, Kind::Unknown { may_be_vector: true }.into()));
    Expr::Choose(Box::new([either, evaluated, skipped]))
}

/// A literal with the first type that holds it. `None` for a type whose width depends on the compiler.
fn literal(Integer { base, number, suffix }: &Integer) -> Option<Typed> {
    let radix = match base {
        IntegerBase::Decimal => 10,
        IntegerBase::Octal => 8,
        IntegerBase::Hexadecimal => 16,
        IntegerBase::Binary => 2,
    };
    let value = i128::from(u64::from_str_radix(number, radix).ok()?);
    let widths: &[u8] = match suffix.size {
        IntegerSize::Int => &[32, 64],
        IntegerSize::Long => &[64],
        IntegerSize::LongLong => &[],
    };
    let mut types =
        widths.iter().flat_map(|&bits| [IntType::signed(bits), IntType::unsigned(bits)]);
    let is_allowed =
        |ty: &IntType| if ty.is_signed { !suffix.unsigned } else { suffix.unsigned || radix != 10 };
    types.find(|ty| is_allowed(ty) && value <= ty.range().high).map(|ty| Typed::int(value, ty))
}

impl<'a> Builder<'a> {
    pub fn value(&mut self, expression: &'a Node<Expression>) -> Lowered<Typed> {
        let operand = self.operand(expression)?;
        Ok(self.load(operand, self.at(expression)))
    }

    /// An expression whose value is not used.
    pub fn effect(&mut self, expression: &'a Node<Expression>) -> Lowered<Expr> {
        use UnaryOperator::{PostDecrement, PostIncrement, PreDecrement, PreIncrement};
        let at = self.at(expression);
        Ok(match &expression.node {
            Expression::Call(call) => self.call(&call.node, false, at)?.expr,
            Expression::Comma(list) => {
                Expr::Sequence(list.iter().map(|it| self.effect(it)).collect::<Lowered<_>>()?)
            }
            Expression::UnaryOperator(it) if it.node.operator.node == PostIncrement => {
                let result = self.unary(&PreIncrement, &it.node.operand, at)?;
                self.load(result, at).expr
            }
            Expression::UnaryOperator(it) if it.node.operator.node == PostDecrement => {
                let result = self.unary(&PreDecrement, &it.node.operand, at)?;
                self.load(result, at).expr
            }
            _ => self.value(expression)?.expr,
        })
    }

    pub fn operand(&mut self, expression: &'a Node<Expression>) -> Lowered<Operand> {
        let at = self.at(expression);
        let value = match &expression.node {
            Expression::Identifier(name) => return self.name(&name.node.name, at),
            Expression::Constant(constant) => match &constant.node {
                Constant::Integer(it) => literal(it).unwrap_or(unknown_value(Kind::UNKNOWN, at)),
                Constant::Float(_) => unknown_value(Kind::Float(None), at),
                Constant::Character(_) => unknown_value(Kind::Int(IntType::INT), at),
            },
            Expression::StringLiteral(_) => {
                let ty = Type::from(IntType::signed(8)).array_of(None);
                return Ok(Operand::Place(self.place(Expr::ProgramMemory, ty)));
            }
            Expression::Member(member) => {
                let mut base = self.operand(&member.node.expression)?;
                if member.node.operator.node == MemberOperator::Indirect {
                    base = self.dereference(self.load(base, at), at)?;
                }
                return self.member(base, &member.node.identifier.node.name, at);
            }
            Expression::Call(call) => self.call(&call.node, true, at)?,
            Expression::CompoundLiteral(it) => {
                let ty = self.type_name(&it.node.type_name)?;
                let value = self.listed_value(&it.node.initializer_list, &ty, at)?;
                let slot = self.new_slot(&ty);
                let steps = vec![Expr::Assign(slot, Box::new(value.expr)), Expr::AddressOf(slot)];
                return Ok(Operand::Place(self.place(Expr::Sequence(steps), ty)));
            }
            Expression::SizeOfTy(it) => {
                let ty = self.type_name(&it.node.0)?;
                self.size(self.len_bytes(&ty), at)
            }
            Expression::SizeOfVal(it) => {
                // The type of a computed value is not tracked exactly, and differs between C and C++.
                let operand = self.operand(&it.node.0)?;
                let is_object = matches!(operand, Operand::Place(_));
                self.size(if is_object { self.len_bytes(operand.ty()) } else { None }, at)
            }
            Expression::AlignOf(_) | Expression::OffsetOf(_) => self.size(None, at),
            Expression::UnaryOperator(it) => {
                return self.unary(&it.node.operator.node, &it.node.operand, at);
            }
            Expression::Cast(cast) => self.cast(&cast.node, at)?,
            Expression::BinaryOperator(it) => return self.operation(&it.node),
            Expression::Conditional(it) => self.conditional(&it.node, at)?,
            Expression::Comma(list) => {
                let (last, first) = list.split_last().expect("a comma has operands");
                let first = first.iter().map(|it| self.effect(it)).collect::<Lowered<_>>()?;
                self.value(last)?.after(first)
            }
            Expression::GenericSelection(_) | Expression::VaArg(_) | Expression::Statement(_) => {
                return refuse("an expression that vaddr does not read", at);
            }
        };
        Ok(Operand::Value(value))
    }

    fn size(&self, len_bytes: Option<u64>, at: At) -> Typed {
        match len_bytes {
            Some(len_bytes) => Typed::int(len_bytes.into(), self.size_type()),
            None => {
                Typed::unknown([], self.size_type().into(), Overflow::Passes, Reason::Layout.at(at))
            }
        }
    }

    fn name(&mut self, name: &str, at: At) -> Lowered<Operand> {
        Ok(match self.find(name).cloned() {
            Some(Binding::Variable(slot, ty)) => self.variable(slot, ty),
            Some(Binding::Memory(pointer, ty)) => Operand::Place(self.place(pointer, ty)),
            Some(Binding::Constant(value)) => Operand::Value(value),
            Some(_) => return refuse("a function that is used as a value", at),
            None => Operand::Value(predefined(name, at).unwrap_or_else(|| {
                // Drivers' macros are in capitals, unlike CUDA's `blockIdx`.
                if name.contains(char::is_lowercase) && !name.starts_with("memory_") {
                    self.program.unknown_query = Some(at);
                }
                unknown_value(Kind::UNKNOWN, at)
            })),
        })
    }

    fn unary(
        &mut self,
        operator: &UnaryOperator,
        operand: &'a Node<Expression>,
        at: At,
    ) -> Lowered<Operand> {
        use UnaryOperator::*;
        let (operand, int) = (self.operand(operand)?, |value| Typed::int(value, IntType::INT));
        Ok(Operand::Value(match (operator, operand) {
            (Address, Operand::Place(place)) => {
                Typed { expr: place.pointer, ty: place.ty.pointer_to() }
            }
            (Address, _) => return refuse("an address that vaddr does not follow", at),
            (Indirection, operand) => return self.dereference(self.load(operand, at), at),
            (Plus, operand) => self.promoted(self.load(operand, at), at),
            (Minus, operand) => self.binary(Operator::Subtract, int(0), self.load(operand, at), at),
            (Complement, operand) => {
                self.binary(Operator::Xor, self.load(operand, at), int(-1), at)
            }
            (Negate, operand) => self.negated(self.load(operand, at), at),
            (_, operand) => {
                let rises = matches!(operator, PreIncrement | PostIncrement);
                let mut first = Vec::new();
                let target = self.reusable(operand, &mut first, at);
                let mut old = self.load(target.clone(), at);
                let yields_old = matches!(operator, PostIncrement | PostDecrement);
                if yields_old {
                    old = self.kept(old, &mut first, at);
                }
                let step = if rises { Operator::Add } else { Operator::Subtract };
                let new = self.store(target, self.binary(step, old.clone(), int(1), at), at)?;
                if yields_old {
                    first.push(new.expr);
                    old.after(first)
                } else {
                    new.after(first)
                }
            }
        }))
    }

    fn operation(&mut self, operation: &'a BinaryOperatorExpression) -> Lowered<Operand> {
        use BinaryOperator as B;
        let (written, at) = (&operation.operator.node, self.at(&operation.operator));
        let (left, right) = (self.operand(&operation.lhs)?, self.value(&operation.rhs)?);
        let (operator, assigns) = match written {
            // The pointer is followed first, and the operands must keep the order of their effects.
            B::Index | B::Plus if right.ty.pointee().is_some() && left.ty().int().is_some() => {
                let mut first = Vec::new();
                let index = self.kept(self.load(left, at), &mut first, at);
                let pointer = self.offset(right, index, 1, at).after(first);
                return if *written == B::Index {
                    self.dereference(pointer, at)
                } else {
                    Ok(Operand::Value(pointer))
                };
            }
            // Clang's C finds a struct's place before its value, and C++ does not.
            B::Assign
                if matches!(left.ty().kind, Kind::Record(_)) && !self.program.dialect.is_cuda =>
            {
                let mut first = Vec::new();
                let target = self.reusable(left, &mut first, at);
                return Ok(Operand::Value(self.store(target, right, at)?.after(first)));
            }
            B::Index => return self.subscript(left, right, at),
            B::Assign => return self.store(left, right, at).map(Operand::Value),
            B::LogicalAnd | B::LogicalOr => {
                let is_or = *written == B::LogicalOr;
                return Ok(Operand::Value(self.logical(is_or, self.load(left, at), right, at)));
            }
            B::Less
            | B::Greater
            | B::LessOrEqual
            | B::GreaterOrEqual
            | B::Equals
            | B::NotEquals => {
                return Ok(Operand::Value(self.comparison(
                    written,
                    self.load(left, at),
                    right,
                    at,
                )));
            }
            B::Plus | B::AssignPlus => (Operator::Add, B::AssignPlus),
            B::Minus | B::AssignMinus => (Operator::Subtract, B::AssignMinus),
            B::Multiply | B::AssignMultiply => (Operator::Multiply, B::AssignMultiply),
            B::Divide | B::AssignDivide => (Operator::Divide, B::AssignDivide),
            B::Modulo | B::AssignModulo => (Operator::Remainder, B::AssignModulo),
            B::ShiftLeft | B::AssignShiftLeft => (Operator::ShiftLeft, B::AssignShiftLeft),
            B::ShiftRight | B::AssignShiftRight => (Operator::ShiftRight, B::AssignShiftRight),
            B::BitwiseAnd | B::AssignBitwiseAnd => (Operator::And, B::AssignBitwiseAnd),
            B::BitwiseOr | B::AssignBitwiseOr => (Operator::Or, B::AssignBitwiseOr),
            B::BitwiseXor | B::AssignBitwiseXor => (Operator::Xor, B::AssignBitwiseXor),
        };
        if *written != assigns {
            return Ok(Operand::Value(self.binary(operator, self.load(left, at), right, at)));
        }
        let mut first = Vec::new();
        let right = self.kept(right, &mut first, at);
        let target = self.reusable(left, &mut first, at);
        let new = self.binary(operator, self.load(target.clone(), at), right, at);
        Ok(Operand::Value(self.store(target, new, at)?.after(first)))
    }

    fn comparison(
        &mut self,
        written: &BinaryOperator,
        mut left: Typed,
        right: Typed,
        at: At,
    ) -> Typed {
        use BinaryOperator as B;
        let mut first = Vec::new();
        let result = match written {
            B::Equals | B::NotEquals => self.binary(Operator::Equal, left, right, at),
            B::Less | B::GreaterOrEqual => self.binary(Operator::Less, left, right, at),
            _ => {
                // The operands change sides, and must keep the order of their effects.
                let is_plain = |it: &Typed| matches!(it.expr, Expr::Int(..) | Expr::Variable(..));
                if !(matches!(right.expr, Expr::Int(..)) || is_plain(&left) && is_plain(&right)) {
                    left = self.kept(left, &mut first, at);
                }
                self.binary(Operator::Less, right, left, at)
            }
        };
        let is_negated = matches!(written, B::NotEquals | B::GreaterOrEqual | B::LessOrEqual);
        if is_negated { self.negated(result, at) } else { result }.after(first)
    }

    fn logical(&self, is_or: bool, left: Typed, right: Typed, at: At) -> Typed {
        // On vectors truth is -1.
        if left.ty.may_be_vector() || right.ty.may_be_vector() {
            let ty = Kind::Unknown { may_be_vector: true }.into();
            return Typed::unknown(
                [left.expr, perhaps(right, at)],
                ty,
                Overflow::Passes,
                Reason::Value.at(at),
            );
        }
        let operands = [left, right].map(|it| {
            if is_or { self.negated(it, at).expr } else { Expr::Truth(Box::new(it.expr), at) }
        });
        let both = Typed { expr: Expr::Both(Box::new(operands)), ty: IntType::INT.into() };
        if is_or { self.negated(both, at) } else { both }
    }

    fn conditional(&mut self, parts: &'a ConditionalExpression, at: At) -> Lowered<Typed> {
        let condition = self.value(&parts.condition)?;
        let (then, otherwise) =
            (self.value(&parts.then_expression)?, self.value(&parts.else_expression)?);
        if condition.ty.may_be_vector() {
            let operands = [condition.expr, perhaps(then, at), perhaps(otherwise, at)];
            let ty = Kind::Unknown { may_be_vector: true }.into();
            return Ok(Typed::unknown(operands, ty, Overflow::Passes, Reason::Value.at(at)));
        }
        let is_void_pointer =
            |ty: &Type| ty.pointee().is_some_and(|it| matches!(it.kind, Kind::Void));
        let ty = match (then.ty.int().zip(otherwise.ty.int()), &then.ty.kind, &otherwise.ty.kind) {
            (Some((a, b)), ..) => common_int(a, b).into(),
            // With `void *` on one side, the type depends on whether that is a null constant.
            (_, Kind::Pointer(_), Kind::Pointer(_))
                if is_void_pointer(&then.ty) != is_void_pointer(&otherwise.ty) =>
            {
                return refuse("a choice between pointers of different types", at);
            }
            (_, Kind::Pointer(_) | Kind::Record(_), _) => then.ty.clone(),
            (_, _, Kind::Pointer(_)) => otherwise.ty.clone(),
            _ => mixed_type(&then.ty, &otherwise.ty),
        };
        let [then, otherwise] = [then, otherwise].map(|it| self.converted(it, &ty, at).expr);
        let condition = Expr::Truth(Box::new(condition.expr), at);
        Ok(Typed { expr: Expr::Choose(Box::new([condition, then, otherwise])), ty })
    }

    fn cast(&mut self, cast: &'a CastExpression, at: At) -> Lowered<Typed> {
        let ty = self.type_name(&cast.type_name)?;
        let (Kind::Vector(element, len), Expression::Comma(list)) =
            (&ty.kind, &cast.expression.node)
        else {
            let value = self.value(&cast.expression)?;
            return match (&value.ty.kind, &ty.kind) {
                (Kind::Record(from), Kind::Record(to)) if from != to => {
                    refuse("a cast to a union", at)
                }
                _ => Ok(self.converted(value, &ty, at)),
            };
        };
        // C reads a vector literal as a cast of a comma expression. A real one has another pair of parentheses.
        let before = &self.text.text[cast.type_name.span.end..list[1].span.start];
        let before = &before[..before.rfind(',').unwrap_or(0)];
        let is_literal = before.matches('(').count() == before.matches(')').count();
        let values: Vec<Typed> = list.iter().map(|it| self.value(it)).collect::<Lowered<_>>()?;
        match element.int() {
            Some(int) if is_literal && values.len() as u64 == *len => {
                let bytes =
                    (0..*len).map(|index| index * int.len_bytes()..(index + 1) * int.len_bytes());
                let values = values.into_iter().map(|it| self.converted(it, element, at).expr);
                Ok(Typed { expr: Expr::Compose(bytes.zip(values).collect()), ty })
            }
            _ => {
                let values = values.into_iter().map(|it| it.expr);
                Ok(Typed::unknown(values, ty, Overflow::Passes, Reason::Value.at(at)))
            }
        }
    }
}
