//! Shifts and bitwise operators.

use super::machine::Machine;
use crate::footprint::cause::{At, Reason};
use crate::footprint::form::{Form, Interval};
use crate::footprint::ir::{IntType, Operator};
use crate::footprint::value::{Base, Trace};

/// A window keeps its address modulo the device's alignment, which is at least this.
const KEPT_ALIGNMENT: i128 = 128;

/// The least power of two above a number that is not negative.
fn power_above(value: i128) -> i128 {
    (value as u128 + 1).next_power_of_two() as i128
}

impl Machine<'_> {
    pub fn shift(
        &mut self,
        operator: Operator,
        value: Form,
        count: Form,
        ty: IntType,
        at: At,
    ) -> Form {
        let (bits, mut counts) = (i128::from(ty.bits), self.tight(&count));
        let trace = self.trace_of(&[&count]);
        let is_in_range = Interval::new(0, bits - 1).contains(counts);
        if trace != Trace::default() {
            return self.undefined(ty, &[&value, &count], at);
        } else if !is_in_range {
            // OpenCL C masks the count.
            counts = counts
                .as_point()
                .map_or(Interval::new(0, bits - 1), |it| Interval::point(it.rem_euclid(bits)));
        }
        let powers = Interval::new(1 << counts.low, 1 << counts.high);
        if operator == Operator::ShiftLeft {
            if ty.is_signed && powers.high > ty.range().high {
                return self.undefined(ty, &[&value, &count], at);
            }
            let factor = self.fresh(powers, trace);
            return self.multiply(value, factor, ty, at);
        }
        let value = self.exact(value, ty);
        if let Some(divisor) = powers.as_point() {
            return self.divide(&value, divisor).0;
        }
        let range = self.tight(&value);
        let by = |count: i128| Interval::new(range.low >> count, range.high >> count);
        self.derived(by(counts.low).hull(by(counts.high)), &[&value, &count])
    }

    /// The bits of `mask` in a form that holds an address. `None` if it holds none, or they could differ in another window.
    pub fn low_address_bits(&mut self, form: &Form, mask: i128, ty: IntType) -> Option<Form> {
        let mut trace = self.trace_of(&[form]);
        if trace.bases.is_empty() || !(0..KEPT_ALIGNMENT).contains(&mask) {
            return None;
        }
        for base in std::mem::take(&mut trace.bases) {
            if let Base::Param(param) = base {
                self.report.footprints[param].checks_alignment = true;
            }
        }
        Some(self.fresh(Interval::new(-mask, mask).meet(ty.range()), trace))
    }

    /// `&`, `|` or `^` of exact operands.
    pub fn bitwise(&mut self, operator: Operator, a: Form, b: Form, ty: IntType, at: At) -> Form {
        let (a, b) = if a.terms().is_empty() { (b, a) } else { (a, b) };
        let ones = if ty.is_signed { -1 } else { ty.range().high };
        match (operator, a.as_constant(), b.as_constant()) {
            (Operator::And, Some(a), Some(b)) => return (a & b).into(),
            (Operator::Or, Some(a), Some(b)) => return (a | b).into(),
            (Operator::Xor, Some(a), Some(b)) => return (a ^ b).into(),
            (Operator::Xor, _, Some(mask)) if mask == ones => return b.minus(&a),
            (Operator::And, _, Some(mask)) => {
                if let Some(bits) = self.low_address_bits(&a, mask, ty) {
                    return bits;
                } else if mask == ones {
                    return a;
                } else if mask > 0 && mask + 1 == power_above(mask) {
                    return self.divide(&a, mask + 1).1;
                } else if let cleared @ 1.. = ones - mask
                    && cleared + 1 == power_above(cleared)
                    && let Some(multiple) = self.divide(&a, cleared + 1).0.scaled(cleared + 1)
                {
                    return multiple;
                }
            }
            _ => {}
        }
        let (x, y) = (self.tight(&a), self.tight(&b));
        let is_plain = self.trace_of(&[&a, &b]) == Trace::default();
        if is_plain && Interval::BOOLEAN.contains(x.hull(y)) {
            return match operator {
                Operator::And => self.both(a, b),
                Operator::Or => self.both(a.not(), b.not()).not(),
                _ => self.compare(Operator::Equal, &a, &b).not(),
            };
        }
        let masks = [(x, &a, &b), (y, &b, &a)].into_iter().filter(|(range, ..)| range.low >= 0);
        let Some((range, mask, other)) = masks.min_by_key(|(range, ..)| range.high) else {
            return self.any(ty, &[&a, &b], Reason::Value, at);
        };
        if operator == Operator::And {
            return self.derived(Interval::new(0, range.high), &[&a, &b]);
        }
        // Only the bits below `power` can change.
        let power = power_above(range.high);
        let (high, low) = self.divide(other, power);
        let low = if low == 0.into() {
            mask.clone()
        } else {
            self.derived(Interval::new(0, power - 1), &[&a, &b])
        };
        match high.scaled(power) {
            Some(high) => high.plus(&low),
            None => self.any(ty, &[&a, &b], Reason::Value, at),
        }
    }
}
