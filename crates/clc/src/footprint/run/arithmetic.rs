//! Integer arithmetic and conversions, with C's rules for wrapping and overflow.

use super::machine::Machine;
use crate::footprint::cause::{At, Reason};
use crate::footprint::form::{Form, Interval};
use crate::footprint::ir::{IntType, Operator, Shape};
use crate::footprint::path::Division;
use crate::footprint::value::{Base, Trace, Value};

impl Machine<'_> {
    /// Any value of a type, which depends on `forms`.
    pub fn any(&mut self, ty: IntType, forms: &[&Form], reason: Reason, at: At) -> Form {
        let mut trace = self.trace_of(forms);
        trace.add(&Trace::because(reason.at(at)));
        self.fresh(ty.range(), trace)
    }

    /// The result of an operation that has no defined value.
    pub fn undefined(&mut self, ty: IntType, forms: &[&Form], at: At) -> Form {
        let mut trace = self.trace_of(forms);
        // An index that was unknown before it overflowed is better explained by that.
        (trace.is_wild, trace.cause) = (true, trace.cause.or(Some(Reason::Overflow.at(at))));
        self.fresh(ty.range(), trace)
    }

    /// A new value in `range`, which depends on `forms`.
    pub fn derived(&mut self, range: Interval, forms: &[&Form]) -> Form {
        self.fresh(range, self.trace_of(forms))
    }

    /// The value that a form has in a type, which wraps.
    pub fn exact(&mut self, form: Form, ty: IntType) -> Form {
        let range = ty.range();
        if self.is_within(&form, range) {
            return form;
        } else if !self.rough(&form).is_finite() {
            return self.any(ty, &[&form], Reason::Value, self.at);
        }
        self.divide(&form.shifted(-range.low), 1 << ty.bits).1.shifted(range.low)
    }

    /// The result of arithmetic, which wraps in an unsigned type and must not overflow in a signed one.
    pub fn result(&mut self, mut form: Form, ty: IntType, at: At) -> Form {
        if !form.is_small() {
            let range = self.tight(&form);
            if !ty.range().contains(range) && !ty.is_signed && range.as_point().is_none() {
                return self.any(ty, &[&form], Reason::Overflow, at);
            }
            form = self.derived(range, &[&form]);
        }
        match form.as_constant() {
            Some(value) if !ty.is_signed => value.rem_euclid(1 << ty.bits).into(),
            _ if ty.is_signed && !self.is_within(&form, ty.range()) => {
                self.undefined(ty, &[&form], at)
            }
            _ => form,
        }
    }

    /// The quotient, rounded down, and the remainder of a division by a positive constant.
    pub fn divide(&mut self, dividend: &Form, divisor: i128) -> (Form, Form) {
        if let Some(value) = dividend.as_constant() {
            return (value.div_euclid(divisor).into(), value.rem_euclid(divisor).into());
        }
        let mut divisions = self.state.path.divisions().iter();
        if let Some(it) = divisions.find(|it| it.divisor == divisor && it.dividend == *dividend) {
            return (Form::of(it.quotient), Form::of(it.remainder));
        }
        let trace = self.trace_of(&[dividend]);
        let multiples = dividend.only(|term| term.factor % divisor == 0);
        let rest = dividend.minus(&multiples);
        let range = self.tight(dividend);
        // No term may be dropped from a value that has overflowed, or that holds an address.
        if trace == Trace::default() {
            if let Some(turns) = range.quotients(divisor).as_point() {
                return (turns.into(), dividend.shifted(-turns * divisor));
            } else if let Some(turns) = self.tight(&rest).quotients(divisor).as_point() {
                return (multiples.divided(divisor).shifted(turns), rest.shifted(-turns * divisor));
            }
        }
        let quotient = self.symbols.add(range.quotients(divisor), trace.clone());
        let remainder = self.symbols.add(Interval::new(0, divisor - 1), trace);
        let division = Division { dividend: dividend.clone(), divisor, quotient, remainder };
        self.state.path.add_division(&self.symbols, division);
        (Form::of(quotient), Form::of(remainder))
    }

    /// Recognises `x - x / n * n`.
    fn as_remainder(&self, form: Form) -> Form {
        let matches = |it: &&Division| {
            form.factor_of(it.quotient) == -it.divisor
                && form.only(|term| term.symbol != it.quotient).shifted(form.constant)
                    == it.dividend
        };
        self.state
            .path
            .divisions()
            .iter()
            .find(matches)
            .map_or(form.clone(), |it| Form::of(it.remainder))
    }

    pub fn binary(
        &mut self,
        operator: Operator,
        [(a, ty), (b, right)]: [(Form, IntType); 2],
        at: At,
    ) -> Value {
        use Operator::*;
        let form = match operator {
            Add => self.result(a.plus(&b), ty, at),
            Subtract => self.result(self.as_remainder(a.minus(&b)), ty, at),
            Multiply => self.multiply(a, b, ty, at),
            ShiftLeft | ShiftRight => {
                let count = self.exact(b, right);
                self.shift(operator, a, count, ty, at)
            }
            _ => {
                let (a, b) = (self.exact(a, ty), self.exact(b, ty));
                match operator {
                    Less | Equal => return Value::truth(self.compare(operator, &a, &b)),
                    Distance => {
                        return Value::Int(self.distance(&a, &b), IntType::unsigned(ty.bits));
                    }
                    Multiply24 => {
                        let narrow = IntType { bits: 24, ..ty }.range();
                        if self.is_within(&a, narrow) && self.is_within(&b, narrow) {
                            self.multiply(a, b, ty, at)
                        } else {
                            self.undefined(ty, &[&a, &b], at)
                        }
                    }
                    Divide | Remainder => self.quotient_or_remainder(operator, &a, &b, ty, at),
                    Min | Max => self.extreme(operator, a, b),
                    _ => self.bitwise(operator, a, b, ty, at),
                }
            }
        };
        Value::Int(form, ty)
    }

    pub fn multiply(&mut self, a: Form, b: Form, ty: IntType, at: At) -> Form {
        // As a factor, a large unsigned constant is the small negative one that it is congruent to.
        let signed = |it: i128| {
            if it > IntType::signed(ty.bits).range().high { it - (1 << ty.bits) } else { it }
        };
        let scaled = match (a.as_constant(), b.as_constant()) {
            (Some(a), Some(b)) if !ty.is_signed => {
                Some((a.wrapping_mul(b) & ty.range().high).into())
            }
            (Some(factor), _) => b.scaled(signed(factor)),
            (_, Some(factor)) => a.scaled(signed(factor)),
            _ => None,
        };
        if let Some(product) = scaled {
            return self.result(product, ty, at);
        }
        let (a, b) = (self.exact(a, ty), self.exact(b, ty));
        if let Some(product) = self.grid_product(&a, &b).or_else(|| self.grid_product(&b, &a)) {
            return self.result(product, ty, at);
        }
        let ranges = [self.tight(&a), self.tight(&b)];
        let is_plain = self.trace_of(&[&a, &b]) == Trace::default();
        let scaled = match ranges.map(Interval::as_point) {
            [Some(factor), _] if is_plain => b.scaled(factor),
            [_, Some(factor)] if is_plain => a.scaled(factor),
            _ => None,
        };
        let range = ranges[0].times(ranges[1]);
        match scaled {
            Some(product) => self.result(product, ty, at),
            None if ty.range().contains(range) => self.derived(range, &[&a, &b]),
            None if ty.is_signed => self.undefined(ty, &[&a, &b], at),
            None => self.any(ty, &[&a, &b], Reason::Overflow, at),
        }
    }

    fn quotient_or_remainder(
        &mut self,
        operator: Operator,
        a: &Form,
        b: &Form,
        ty: IntType,
        at: At,
    ) -> Form {
        let (dividend, divisor) = (self.tight(a), self.tight(b));
        let is_plain = self.trace_of(&[b]) == Trace::default();
        if let Some(divisor @ 1..) = divisor.as_point()
            && is_plain
        {
            if operator == Operator::Remainder
                && divisor.count_ones() == 1
                && let Some(bits) = self.low_address_bits(a, divisor - 1, ty)
            {
                return bits;
            }
            // C rounds towards zero.
            if dividend.low >= 0 || dividend.high <= 0 {
                let signed = |form: &Form| {
                    if dividend.low >= 0 { form.clone() } else { Form::from(0).minus(form) }
                };
                let (quotient, remainder) = self.divide(&signed(a), divisor);
                return signed(if operator == Operator::Divide { &quotient } else { &remainder });
            }
        }
        let range = if divisor.low <= 0 && divisor.high >= 0 {
            // The result of a division by zero is unspecified.
            return self.any(ty, &[a, b], Reason::Overflow, at);
        } else if operator == Operator::Divide {
            let by = |divisor| {
                Interval::point(dividend.low / divisor)
                    .hull(Interval::point(dividend.high / divisor))
            };
            by(divisor.low).hull(by(divisor.high))
        } else {
            let most = divisor.magnitude() - 1;
            dividend.hull(Interval::point(0)).meet(Interval::new(-most, most))
        };
        let form = self.derived(range, &[a, b]);
        self.result(form, ty, at)
    }

    fn extreme(&mut self, operator: Operator, a: Form, b: Form) -> Form {
        let (is_min, trace) = (operator == Operator::Min, self.trace_of(&[&a, &b]));
        let difference =
            if trace == Trace::default() { self.tight(&a.minus(&b)) } else { Interval::ALL };
        if difference.high <= 0 || difference.low >= 0 {
            return if (difference.high <= 0) == is_min { a } else { b };
        }
        let ([x, y], pick) =
            ([self.tight(&a), self.tight(&b)], if is_min { i128::min } else { i128::max });
        let is_wild = trace.is_wild;
        let extreme = self.fresh(Interval::new(pick(x.low, y.low), pick(x.high, y.high)), trace);
        // These facts bound `start + min(share, count - start)`.
        let gaps = [Interval::new(-difference.high, -difference.low), difference];
        for (operand, gap) in [a, b].iter().zip(gaps) {
            if !operand.terms().is_empty() && !is_wild {
                let range = Interval::new(pick(gap.low, 0), pick(gap.high, 0));
                self.assume(&extreme.minus(operand), range);
            }
        }
        extreme
    }

    fn distance(&mut self, a: &Form, b: &Form) -> Form {
        let difference = a.minus(b);
        match self.tight(&difference) {
            Interval { low: 0.., .. } => difference,
            Interval { high: ..=0, .. } => b.minus(a),
            range => self.derived(Interval::new(0, range.magnitude()), &[a, b]),
        }
    }

    pub fn convert(&mut self, value: Value, shape: Shape, member: Option<usize>, at: At) -> Value {
        match (value, shape) {
            (Value::Int(form, from), Shape::Int(to)) if from == to => Value::Int(form, to),
            (Value::Int(mut form, from), Shape::Int(to)) => {
                if to.bits > from.bits && !from.is_signed {
                    form = self.exact(form, from);
                }
                let is_exact = to.is_signed || form.terms().is_empty();
                Value::Int(if is_exact { self.exact(form, to) } else { form }, to)
            }
            (Value::Undefined, Shape::Int(to)) => {
                Value::Int(self.fresh(to.range(), Trace::wild(Reason::Value.at(at))), to)
            }
            (value, Shape::Int(to)) => {
                let mut trace = self.blurred(&value);
                trace.add(&Trace::because(Reason::Value.at(at)));
                Value::Int(self.fresh(to.range(), trace), to)
            }
            (value @ (Value::Pointer(_) | Value::Undefined), Shape::Pointer { .. }) => value,
            (Value::Int(form, _), Shape::Pointer { .. }) if form == 0.into() => {
                Value::pointer(Base::Null)
            }
            (value, Shape::Pointer { is_local }) => {
                self.pointer_from(self.blurred(&value), is_local, member, at)
            }
            (value @ (Value::Int(..) | Value::Pointer(_)), Shape::Other) => {
                Value::Opaque(self.blurred(&value))
            }
            (value, Shape::Other) => value,
        }
    }
}
