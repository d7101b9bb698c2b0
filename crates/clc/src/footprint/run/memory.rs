//! Loads and stores through pointers, and records them in the footprints.

use super::machine::Machine;
use crate::footprint::cause::{At, Cause, Reason};
use crate::footprint::form::Form;
use crate::footprint::ir::{Access, Shape};
use crate::footprint::report::{Alignment, Follow};
use crate::footprint::value::{Base, Target, Trace, Value};

/// A value that is not known makes a footprint unknown if it can move an access by this many bytes.
const UNBOUNDED_BYTES: i128 = 1 << 31;

impl Machine<'_> {
    /// A pointer plus `index` times `scale` bytes.
    pub fn offset(&mut self, pointer: Value, index: Value, scale: Option<i128>, at: At) -> Value {
        let (Value::Pointer(targets), ty) = (pointer, self.address_type()) else {
            return Value::Undefined;
        };
        let Value::Int(index, _) = self.convert(index, Shape::Int(ty), None, at) else {
            return Value::Undefined;
        };
        let bytes = match scale {
            _ if index == 0.into() => Some(index.clone()),
            Some(scale) => index.scaled(scale),
            None => None,
        };
        self.symbols.spend(targets.len() - 1);
        let shifted = targets.iter().map(|Target { base, offset }| {
            let offset = match bytes.as_ref().map(|bytes| offset.plus(bytes)) {
                Some(sum) if sum.is_small() => sum,
                Some(sum) if self.is_within(&sum, ty.range()) => {
                    self.derived(self.tight(&sum), &[&sum])
                }
                _ => {
                    let mut trace = Trace::wild(
                        if scale.is_some() { Reason::Overflow } else { Reason::Layout }.at(at),
                    );
                    trace.add(&self.trace_of(&[offset, &index]));
                    self.fresh(ty.range(), trace)
                }
            };
            Target { base: *base, offset }
        });
        Value::Pointer(shifted.collect())
    }

    pub fn load(&mut self, pointer: Value, access: &Access) -> Value {
        let Value::Pointer(targets) = pointer else { return Value::Undefined };
        let mut loaded = Value::Undefined;
        for Target { base, offset } in targets.iter() {
            let value = match *base {
                Base::Variable(slot) => self.load_variable(slot, offset, access),
                Base::Null if targets.len() > 1 => continue,
                _ => {
                    self.touch(*base, offset, access, false);
                    let param = if let Base::Param(param) = *base { Some(param) } else { None };
                    let mut trace = Trace::because(Reason::Loaded(param).at(access.at));
                    if matches!(base, Base::Local | Base::Program) && access.may_hold_pointers {
                        trace.add_base(Base::Kept);
                    }
                    self.convert(Value::Opaque(trace), access.shape, access.member, access.at)
                }
            };
            if !self.may_go_on() {
                break;
            }
            loaded = match loaded {
                Value::Undefined => value,
                earlier => {
                    self.symbols.spend(8);
                    self.either(&earlier, &value, &self.state.path.clone(), &mut Vec::new())
                }
            };
        }
        loaded
    }

    pub fn store(&mut self, pointer: Value, value: &Value, access: &Access) {
        let Value::Pointer(targets) = pointer else { return };
        if let (Value::Pointer(stored), Some(member)) = (value, access.member)
            && stored.iter().any(|it| matches!(it.base, Base::Param(_) | Base::Program))
            && !self.report.fills.contains(&self.program.members[member])
        {
            self.report.fills.push(self.program.members[member].clone());
        }
        for Target { base, offset } in targets.iter() {
            if let Base::Variable(slot) = *base {
                self.store_variable(slot, offset, access, value, targets.len() == 1);
                continue;
            }
            self.touch(*base, offset, access, true);
            for stored in self.blurred(value).bases {
                match stored {
                    Base::Param(param) => {
                        self.touch_anywhere(param, Reason::Address.at(access.at));
                        self.report.footprints[param].escapes = true;
                    }
                    Base::Variable(_) => self.fail(Reason::Address),
                    // The loads from there cannot tell such a pointer from the kernel's own.
                    Base::Stored { .. } if matches!(base, Base::Local | Base::Program) => {
                        self.follow(stored, access.at)
                    }
                    _ => {}
                }
            }
        }
    }

    /// Notes that the kernel's effect depends on where some memory lies.
    pub fn depend_on_address(&mut self, base: Base, at: At) {
        if let Base::Param(param) = base {
            self.report.footprints[param].give_up(Reason::Address.at(at));
        }
    }

    pub fn touch_anywhere(&mut self, param: usize, cause: Cause) {
        let footprint = &mut self.report.footprints[param];
        footprint.give_up(cause);
        (footprint.reads, footprint.writes) = (true, true);
    }

    fn follow(&mut self, base: Base, at: At) {
        self.indirect.get_or_insert(at);
        if let Base::Stored { param, member } = base {
            let member = member.map(|member| self.program.members[member].clone());
            if !self.report.follows.iter().any(|it| it.param == param && it.member == member) {
                self.report.follows.push(Follow { param, member, at });
            }
        }
    }

    /// Records an access to memory that is not private.
    fn touch(&mut self, base: Base, offset: &Form, access: &Access, writes: bool) {
        let trace = self.trace_of(&[offset]);
        for base in &trace.bases {
            // The distance from one parameter to another leads into the other.
            if let Base::Param(param) = *base {
                self.touch_anywhere(param, Reason::Address.at(access.at));
            }
        }
        if access.polls && !writes && self.open_loops > 0 && base != Base::Local {
            self.report.polls.get_or_insert(access.at);
        }
        match base {
            Base::Param(param) => self.touch_param(param, offset, &trace, access, writes),
            Base::Local => self.shows_grouping.set(true),
            Base::Kept | Base::Stored { .. } => self.follow(base, access.at),
            Base::Null | Base::Variable(_) | Base::Program => {}
        }
    }

    fn touch_param(
        &mut self,
        param: usize,
        offset: &Form,
        trace: &Trace,
        access: &Access,
        writes: bool,
    ) {
        let (range, limits) = (self.tight(offset), self.address_type().range());
        let is_wide = |symbol, factor: i128| {
            let range = self.state.path.range_of(&self.symbols, symbol);
            (range.high - range.low).saturating_mul(factor.abs()) >= UNBOUNDED_BYTES
        };
        let wide = offset.terms().iter().filter(|it| is_wide(it.symbol, it.factor));
        let cause = wide.filter_map(|it| self.symbols.get(it.symbol).trace.cause).next();
        let footprint = &mut self.report.footprints[param];
        *(if writes { &mut footprint.writes } else { &mut footprint.reads }) = true;
        match access.len_bytes.map(i128::from) {
            None => footprint.give_up(Reason::Layout.at(access.at)),
            Some(len_bytes)
                if !trace.is_wild
                    && limits.low <= range.low
                    && range.high + len_bytes <= limits.high =>
            {
                footprint.cover(range.low as i64..(range.high + len_bytes) as i64);
                if range.high - range.low >= UNBOUNDED_BYTES {
                    footprint.unknown = footprint.unknown.or(cause);
                }
            }
            Some(_) => footprint.give_up(trace.cause.unwrap_or(Reason::Overflow.at(access.at))),
        }
        // An offset that varies below the alignment suits the kernel as it does at the start of a buffer.
        let len = i128::from(access.alignment);
        let is_regular = offset.stride() % len == 0;
        let residue = if is_regular {
            (offset.constant - i128::from(access.skew_bytes)).rem_euclid(len)
        } else {
            0
        };
        let needed =
            Alignment { len_bytes: access.alignment, residue: residue as u64, at: access.at };
        let is_same =
            |it: &Alignment| (it.len_bytes, it.residue) == (needed.len_bytes, needed.residue);
        if !footprint.alignments.iter().any(is_same) {
            footprint.alignments.push(needed);
        }
    }
}
