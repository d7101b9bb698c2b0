//! Lowers calls, and expresses the built-in functions as loads, stores and arithmetic.

use lang_c::ast::{CallExpression, Expression};

use super::builder::{Binding, Builder, Lowered, Typed, refuse};
use super::built_ins::{
    VectorAccess, ignores_pointees, is_collective, may_query_grid, query, updates_one_element,
};
use super::places::Operand;
use crate::footprint::cause::{At, Reason};
use crate::footprint::ir::{Access, Expr, IntType, Operator, Overflow, Query};
use crate::footprint::types::{Kind, Type};

/// The arguments of a function that takes `COUNT`.
fn exactly<const COUNT: usize>(args: Vec<Typed>, at: At) -> Lowered<[Typed; COUNT]> {
    args.try_into().or(refuse("a call with the wrong number of arguments", at))
}

fn unknown(args: Vec<Typed>, ty: Type, at: At) -> Typed {
    Typed::unknown(args.into_iter().map(|it| it.expr), ty, Overflow::Passes, Reason::Value.at(at))
}

impl<'a> Builder<'a> {
    /// `is_used` says whether the result is.
    pub fn call(&mut self, call: &'a CallExpression, is_used: bool, at: At) -> Lowered<Typed> {
        let Expression::Identifier(name) = &call.callee.node else {
            return refuse("a call through a pointer", at);
        };
        // The outline sees no such call, so neither the callee nor its need for the whole grid would be known.
        if self.text.text[..call.callee.span.end].ends_with(')') {
            return refuse("a function's name in parentheses", at);
        }
        let name = name.node.name.as_str();
        let args: Vec<Typed> =
            call.arguments.iter().map(|it| self.value(it)).collect::<Lowered<_>>()?;
        match self.find(name) {
            None => {}
            Some(Binding::Function { id, params, result }) if params.len() == args.len() => {
                let args =
                    args.into_iter().zip(params).map(|(it, ty)| self.converted(it, ty, at).expr);
                return Ok(Typed { expr: Expr::Call(*id, args.collect(), at), ty: result.clone() });
            }
            Some(_) => return refuse("a call that vaddr does not follow", at),
        }
        let hides_pointers = |it: &Typed| self.may_hold_pointers(it.ty.pointee().unwrap_or(&it.ty));
        if args.iter().any(hides_pointers) && !name.starts_with("to_") && !ignores_pointees(name) {
            return Err(Reason::Call.at(at));
        }
        let mut first = Vec::from_iter(is_collective(name).then_some(Expr::Collective));
        let result = if args.iter().any(|it| it.ty.pointee().is_some()) {
            let args = args.into_iter().map(|it| self.kept(it, &mut first, at)).collect();
            self.memory_function(name, args, is_used, at)?
        } else if args.iter().all(|it| it.ty.int().is_some()) {
            self.integer_function(name, args, &mut first, at)?
        } else {
            self.other_function(name, args, at)
        };
        Ok(result.after(first))
    }

    fn query(&self, query: Query, dimension: Expr, at: At) -> Typed {
        let ty = if query == Query::Dimensions { IntType::unsigned(32) } else { self.size_type() };
        Typed { expr: Expr::Query(query, Box::new(dimension), at), ty: ty.into() }
    }

    /// The position of a work-item among all, or in its group.
    fn linear_id(&self, is_global: bool, at: At) -> Typed {
        (0..3).rev().fold(Typed::int(0, self.size_type()), |outer, dimension| {
            let ask = |query| self.query(query, Expr::Int(dimension, IntType::unsigned(32)), at);
            let (id, size) = if is_global {
                let id = self.binary(
                    Operator::Subtract,
                    ask(Query::GlobalId),
                    ask(Query::GlobalOffset),
                    at,
                );
                (id, ask(Query::GlobalSize))
            } else {
                (ask(Query::LocalId), ask(Query::LocalSize))
            };
            self.binary(Operator::Add, self.binary(Operator::Multiply, outer, size, at), id, at)
        })
    }

    /// Any `uint` below the number of work-items in a group, since the driver divides a group into sub-groups as it likes.
    fn below_group_size(&self, at: At) -> Typed {
        let uint = IntType::unsigned(32);
        let size = (0..3).fold(Typed::int(1, self.size_type()), |product, dimension| {
            let size = self.query(Query::EnqueuedLocalSize, Expr::Int(dimension, uint), at);
            self.binary(Operator::Multiply, product, size, at)
        });
        self.converted(
            Typed { expr: Expr::Below(Box::new(size.expr)), ty: size.ty },
            &uint.into(),
            at,
        )
    }

    fn integer_function(
        &mut self,
        name: &str,
        mut args: Vec<Typed>,
        first: &mut Vec<Expr>,
        at: At,
    ) -> Lowered<Typed> {
        use Operator::{Add, Distance, Max, Min, Multiply24};
        if let Some(query) = query(name) {
            let dimension = args.pop().unwrap_or(Typed::int(0, IntType::INT));
            let dimension = self.converted(dimension, &IntType::unsigned(32).into(), at);
            return Ok(self.query(query, dimension.expr, at));
        }
        // With operands of different types, the overload depends on the compiler.
        let has_one_type = args.windows(2).all(|it| it[0].ty.shape() == it[1].ty.shape());
        let is_wide = args.iter().all(|it| it.ty.int().is_some_and(|int| int.bits >= 32));
        let pair = |operator, args| exactly(args, at).map(|[a, b]| self.binary(operator, a, b, at));
        // Operators promote a narrow type, and these functions do not.
        let own_type = args
            .first()
            .map(|it| it.ty.clone())
            .filter(|_| has_one_type && !is_wide && matches!(name, "min" | "max" | "clamp"));
        let result = match name {
            "get_global_linear_id" => self.linear_id(true, at),
            "get_local_linear_id" => self.linear_id(false, at),
            "get_sub_group_id" | "get_sub_group_local_id" => self.below_group_size(at),
            "get_sub_group_size" | "get_num_sub_groups" => {
                self.binary(Add, self.below_group_size(at), Typed::int(1, IntType::INT), at)
            }
            "mul_hi" if has_one_type && args.iter().all(|it| self.len_bytes(&it.ty) == Some(4)) => {
                let [a, b] = exactly(args, at)?;
                let (ty, is_signed) = (a.ty.clone(), a.ty.int() == Some(IntType::INT));
                let a = self.converted(a, &IntType { bits: 64, is_signed }.into(), at);
                let product = self.binary(Operator::Multiply, a, b, at);
                let count = Typed::int(32, IntType::INT);
                self.converted(self.binary(Operator::ShiftRight, product, count, at), &ty, at)
            }
            "min" if has_one_type => pair(Min, args)?,
            "max" if has_one_type => pair(Max, args)?,
            "mul24" if has_one_type && is_wide => pair(Multiply24, args)?,
            "abs_diff" if has_one_type && is_wide => pair(Distance, args)?,
            "abs" if is_wide => {
                let [value] = exactly(args, at)?;
                self.binary(Distance, value, Typed::int(0, IntType::INT), at)
            }
            "clamp" if has_one_type => {
                // The result is undefined if the bounds cross, and drivers then give either bound.
                let [value, low, high] = exactly(args, at)?.map(|it| self.kept(it, first, at));
                let raised = self.binary(Max, value, low.clone(), at);
                let lowered = self.binary(Min, raised, high.clone(), at);
                let crosses = self.binary(Operator::Less, high, low.clone(), at).expr;
                let either = unknown(Vec::new(), IntType::INT.into(), at).expr;
                let condition = Expr::Both(Box::new([crosses, Expr::Truth(Box::new(either), at)]));
                let low = self.converted(low, &lowered.ty, at).expr;
                Typed {
                    expr: Expr::Choose(Box::new([condition, low, lowered.expr])),
                    ty: lowered.ty,
                }
            }
            "mad24" if has_one_type && is_wide => {
                let [a, b, c] = exactly(args, at)?;
                self.binary(Add, self.binary(Multiply24, a, b, at), c, at)
            }
            "select" if args.len() == 3 && args[0].ty.shape() == args[1].ty.shape() => {
                let [otherwise, then, condition] =
                    exactly(args, at)?.map(|it| self.kept(it, first, at));
                let condition = Expr::Truth(Box::new(condition.expr), at);
                Typed {
                    expr: Expr::Choose(Box::new([condition, then.expr, otherwise.expr])),
                    ty: then.ty,
                }
            }
            _ => match self.conversion_target(name) {
                Some(ty) if ty.int().is_some() && !name.contains("_sat") => {
                    let [value] = exactly(args, at)?;
                    self.converted(value, &ty, at)
                }
                _ => self.other_function(name, args, at),
            },
        };
        Ok(match own_type {
            Some(ty) => self.converted(result, &ty, at),
            None => result,
        })
    }

    /// The type that `convert_int_rte` or `as_int` yields.
    fn conversion_target(&self, name: &str) -> Option<Type> {
        let rest = name.strip_prefix("convert_").or(name.strip_prefix("as_"))?;
        Type::built_in(rest.split('_').next()?, self.program.dialect)
    }

    /// A function that gets no pointer, and whose result is not followed.
    fn other_function(&mut self, name: &str, args: Vec<Typed>, at: At) -> Typed {
        if may_query_grid(name) {
            self.program.unknown_query = Some(at);
        }
        let has_float = args.iter().any(|it| it.ty.is_float());
        let may_be_vector =
            name.starts_with("read_image") || args.iter().any(|it| it.ty.may_be_vector());
        let ty = self.conversion_target(name).unwrap_or_else(|| match name {
            "any" | "all" => IntType::INT.into(),
            "dot" | "length" | "distance" | "fast_length" | "fast_distance" => {
                Kind::Float(None).into()
            }
            _ if has_float && !may_be_vector => Kind::Float(None).into(),
            _ => Kind::Unknown { may_be_vector }.into(),
        });
        let overflow = if name.ends_with("24") { Overflow::MayHappen } else { Overflow::Passes };
        let reason = if has_float { Reason::Float } else { Reason::Value };
        Typed::unknown(args.into_iter().map(|it| it.expr), ty, overflow, reason.at(at))
    }

    /// A function that gets a pointer. Its arguments may be evaluated many times.
    fn memory_function(
        &mut self,
        name: &str,
        args: Vec<Typed>,
        is_used: bool,
        at: At,
    ) -> Lowered<Typed> {
        if let Some(access) = VectorAccess::named(name) {
            return self.vector_access(&access, args, at);
        }
        match name {
            "async_work_group_copy" | "async_work_group_strided_copy" => {
                return self.copy(args, at);
            }
            "to_global" | "to_local" | "to_private" => {
                let [pointer] = exactly(args, at)?;
                let null = self.converted(Typed::int(0, IntType::INT), &pointer.ty, at).expr;
                let fails =
                    Expr::Truth(Box::new(unknown(Vec::new(), IntType::INT.into(), at).expr), at);
                return Ok(Typed {
                    expr: Expr::Choose(Box::new([fails, null, pointer.expr])),
                    ty: pointer.ty,
                });
            }
            _ => {}
        }
        let (pointers, values): (Vec<_>, Vec<_>) =
            args.into_iter().partition(|it| it.ty.pointee().is_some());
        let is_known = updates_one_element(name);
        let mut operands = values.clone();
        for pointer in if ignores_pointees(name) { &[] } else { &pointers[..] } {
            let pointee = pointer.ty.pointee().expect("it is a pointer").clone();
            let mut access = self.access(&self.place(Expr::Undefined, pointee.clone()), at);
            // A failed `compare_exchange` returns the value through its second pointer too.
            let is_used = is_used || name.contains("compare_exchange");
            access.polls = is_used && (name.starts_with("atom") || !is_known);
            let mut target = pointer.expr.clone();
            if !is_known {
                let anywhere = Typed::unknown(
                    [],
                    IntType::INT.into(),
                    Overflow::MayHappen,
                    Reason::Call.at(at),
                );
                target = Expr::Offset(Box::new([target, anywhere.expr]), Some(1), at);
                access.alignment = 1;
            }
            let old = Typed {
                expr: Expr::Load(Box::new(target.clone()), access.clone()),
                ty: pointee.clone(),
            };
            operands.push(old.clone());
            if !name.starts_with("atomic_load") {
                let new =
                    unknown([old].into_iter().chain(values.clone()).collect(), pointee.clone(), at);
                operands.push(Typed {
                    expr: Expr::Store(Box::new([target, new.expr]), access),
                    ty: pointee,
                });
            }
        }
        let may_be_vector = !name.starts_with("atom");
        let ty = match pointers[0].ty.pointee() {
            Some(pointee) if !may_be_vector && !name.contains("compare_exchange") => {
                pointee.kind.clone()
            }
            _ => Kind::Unknown { may_be_vector },
        };
        if !is_known && !ignores_pointees(name) {
            // The result may be one of the pointers.
            operands.extend(pointers);
            self.program.unknown_query =
                self.program.unknown_query.or(may_query_grid(name).then_some(at));
        }
        Ok(unknown(operands, ty.into(), at))
    }

    fn vector_access(
        &mut self,
        kind: &VectorAccess,
        mut args: Vec<Typed>,
        at: At,
    ) -> Lowered<Typed> {
        let stored = (kind.stores && args.len() == 3).then(|| args.remove(0));
        let [index, pointer] = exactly(args, at)?;
        let element = pointer.ty.pointee().and_then(|it| Some((it.clone(), self.len_bytes(it)?)));
        let Some((element, element_bytes)) =
            element.filter(|(it, _)| matches!(it.kind, Kind::Int(_) | Kind::Float(_)))
        else {
            return refuse("a vector access whose type vaddr does not know", at);
        };
        let len = if kind.is_aligned { kind.len.next_power_of_two() } else { kind.len };
        let index = self.converted(index, &self.size_type().into(), at);
        let pointer = self.offset(pointer, index, len.into(), at).expr;
        let scalar = if kind.converts_halves { Kind::Float(Some(4)) } else { element.kind.clone() };
        let ty: Type =
            if kind.len > 1 { Kind::Vector(Type::from(scalar).into(), kind.len) } else { scalar }
                .into();
        let access = Access {
            shape: ty.shape(),
            len_bytes: Some(len * element_bytes),
            alignment: if kind.is_aligned { len * element_bytes } else { element_bytes },
            ..self.access(&self.place(Expr::Undefined, element), at)
        };
        let rounded = |expr| {
            if kind.converts_halves {
                Typed::unknown([expr], ty.clone(), Overflow::Ends, Reason::Float.at(at)).expr
            } else {
                expr
            }
        };
        let expr = match stored {
            Some(value) => Expr::Store(
                Box::new([pointer, rounded(self.converted(value, &ty, at).expr)]),
                access,
            ),
            None => rounded(Expr::Load(Box::new(pointer), access)),
        };
        Ok(Typed { expr, ty })
    }

    /// An asynchronous copy between global and local memory. A stride applies to the global side.
    fn copy(&mut self, mut args: Vec<Typed>, at: At) -> Lowered<Typed> {
        let size = Type::from(self.size_type());
        let stride = if args.len() == 5 { args.remove(3) } else { Typed::int(1, IntType::INT) };
        let [to, from, count, _] = exactly(args, at)?;
        let index = Typed {
            expr: Expr::Below(Box::new(self.converted(count, &size, at).expr)),
            ty: size.clone(),
        };
        let index = self.binary(Operator::Multiply, index, self.converted(stride, &size, at), at);
        let [to, from]: [Lowered<Operand>; 2] = [to, from]
            .map(|pointer| self.dereference(self.offset(pointer, index.clone(), 1, at), at));
        let copied = self.store(to?, self.load(from?, at), at)?;
        Ok(unknown(Vec::new(), Kind::UNKNOWN.into(), at).after(vec![copied.expr]))
    }
}
