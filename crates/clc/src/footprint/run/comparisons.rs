//! Comparisons of integers and of pointers, whose results are forms that are 0 or 1.

use super::machine::Machine;
use crate::footprint::cause::At;
use crate::footprint::form::{Form, Interval};
use crate::footprint::ir::{IntType, Operator};
use crate::footprint::path::Test;
use crate::footprint::report::Argument;
use crate::footprint::value::{Base, Target, Trace, Value};

impl Machine<'_> {
    /// A form that is 1 where `a < b` or `a == b`, and 0 elsewhere.
    pub fn compare(&mut self, operator: Operator, a: &Form, b: &Form) -> Form {
        let range =
            if operator == Operator::Less { Interval::at_most(-1) } else { Interval::point(0) };
        let (difference, mut trace) = (a.minus(b), self.trace_of(&[a, b]));
        for base in std::mem::take(&mut trace.bases) {
            self.depend_on_address(base, self.at);
        }
        if trace.is_wild {
            return self.fresh(Interval::BOOLEAN, trace);
        }
        if operator == Operator::Equal {
            self.distance.get_or_insert_with(|| difference.clone());
        }
        let decide = |known: Interval| match known.meet(range) {
            both if both.is_empty() => Some(0),
            both => (both == known && known.is_finite()).then_some(1),
        };
        let known = self.rough(&difference);
        if let Some(truth) = decide(known).or_else(|| decide(self.tight(&difference))) {
            return truth.into();
        } else if known == Interval::BOOLEAN && operator == Operator::Equal {
            return difference.not();
        }
        self.test(Test::Within(difference, range))
    }

    pub fn test(&mut self, test: Test) -> Form {
        let symbol = self.symbols.add(Interval::BOOLEAN, Trace::default());
        self.symbols.all[symbol as usize].test = Some(test);
        Form::of(symbol)
    }

    /// A form that is 1 where both of two truths are.
    pub fn both(&mut self, a: Form, b: Form) -> Form {
        match (a.as_constant(), b.as_constant()) {
            (Some(0), _) | (_, Some(0)) => 0.into(),
            (Some(_), _) => b,
            (_, Some(_)) => a,
            _ => self.test(Test::Both(a, b)),
        }
    }

    /// A form that is 1 where a value is not zero, and 0 elsewhere.
    pub fn truth(&mut self, value: Value, at: At) -> Form {
        match value {
            Value::Int(form, ty) => {
                let form = self.exact(form, ty);
                if self.rough(&form) == Interval::BOOLEAN
                    && self.trace_of(&[&form]) == Trace::default()
                {
                    return form;
                }
                self.compare(Operator::Equal, &form, &0.into()).not()
            }
            Value::Pointer(targets) => match self.is_null(&targets) {
                Some(is_null) => i128::from(!is_null).into(),
                None => self.fresh(Interval::BOOLEAN, Trace::default()),
            },
            other => {
                self.blurred(&other)
                    .bases
                    .into_iter()
                    .for_each(|base| self.depend_on_address(base, at));
                self.fresh(Interval::BOOLEAN, Trace::default())
            }
        }
    }

    /// Whether a pointer is null, if that is known.
    fn is_null(&self, targets: &[Target]) -> Option<bool> {
        let is_null = |Target { base, offset }: &Target| {
            let argument = if let Base::Param(param) = base { self.args.get(*param) } else { None };
            match (base, argument) {
                (Base::Null, _) | (_, Some(Argument::Null)) => {
                    (*offset == 0.into()).then_some(true)
                }
                (Base::Variable(_) | Base::Program, _) | (_, Some(Argument::Pointer)) => {
                    Some(false)
                }
                _ => None,
            }
        };
        let first = is_null(targets.first()?)?;
        targets.iter().all(|it| is_null(it) == Some(first)).then_some(first)
    }

    /// Compares two pointers, or subtracts them in bytes.
    pub fn relate(&mut self, operator: Operator, a: Value, b: Value, at: At) -> Value {
        let ty = if operator == Operator::Subtract { self.address_type() } else { IntType::INT };
        if let (Value::Pointer(ours), Value::Pointer(theirs)) = (&a, &b) {
            let is_literal =
                |targets: &[Target]| matches!(targets, [Target { base: Base::Null, .. }]);
            if operator == Operator::Equal && (is_literal(ours) || is_literal(theirs)) {
                let (null, other) =
                    if is_literal(ours) { (ours, b.clone()) } else { (theirs, a.clone()) };
                if self.is_null(null) == Some(true) {
                    return Value::truth(self.truth(other, at).not());
                }
            }
            let range = self.address_type().range();
            if let ([x], [y]) = (&ours[..], &theirs[..])
                && x.base == y.base
                && matches!(x.base, Base::Param(_) | Base::Variable(_))
                && self.is_within(&x.offset, range)
                && self.is_within(&y.offset, range)
            {
                let operands = [x, y].map(|it| (it.offset.clone(), self.address_type()));
                return self.binary(operator, operands, at);
            }
        }
        // Two parameters keep their distance only if they get one window.
        let mut trace = self.blurred(&a);
        trace.add(&self.blurred(&b));
        trace.bases.iter().for_each(|&base| self.depend_on_address(base, at));
        // The distance to other memory is as good as its address.
        let places = trace.bases.iter().filter(|base| **base != Base::Null).count();
        if operator != Operator::Subtract || places < 2 && b != Value::pointer(Base::Null) {
            trace.bases.clear();
        }
        let range = if operator == Operator::Subtract { ty.range() } else { Interval::BOOLEAN };
        Value::Int(self.fresh(range, trace), ty)
    }
}
