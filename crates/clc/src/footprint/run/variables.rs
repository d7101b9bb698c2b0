//! Reads and writes the parts of private variables, and of structs that are passed by value.

use std::ops::Range;

use super::machine::Machine;
use crate::footprint::cause::Reason;
use crate::footprint::form::{Form, Interval};
use crate::footprint::ir::{Access, IntType, Shape, Slot};
use crate::footprint::report::Argument;
use crate::footprint::value::{Block, Trace, Value};

/// The known parts of one variable are limited to this many.
const MOST_CELLS: usize = 64;

/// An integer in the host's byte order, which is the device's too.
fn decode(bytes: &[u8], ty: IntType) -> i128 {
    let add = |value: i128, byte: &u8| value << 8 | i128::from(*byte);
    let value = if cfg!(target_endian = "little") {
        bytes.iter().rev().fold(0, add)
    } else {
        bytes.iter().fold(0, add)
    };
    if value > ty.range().high { value - (1 << ty.bits) } else { value }
}

impl Machine<'_> {
    /// The bytes that an access covers, if its offset is known.
    fn bytes_of(&self, offset: &Form, access: &Access) -> Option<Range<u64>> {
        if self.trace_of(&[offset]) != Trace::default() {
            return None;
        }
        let start = u64::from(u32::try_from(self.tight(offset).as_point()?).ok()?);
        Some(start..start + access.len_bytes?)
    }

    pub fn load_variable(&mut self, slot: Slot, offset: &Form, access: &Access) -> Value {
        let (whole, len_bytes) =
            (self.state.variables[slot].clone(), self.program.variables[slot].len_bytes);
        let bytes = self.bytes_of(offset, access);
        if let (None, Value::Given { param, offset: start }, Shape::Int(ty)) =
            (&bytes, &whole, access.shape)
            && let Some(range) = self.range_in_given(*param, &offset.shifted((*start).into()), ty)
        {
            return Value::Int(self.fresh(range, Trace::default()), ty);
        }
        self.extract(whole, len_bytes, bytes, access)
    }

    /// The least and the greatest element that a subscript can select in an array that was passed by value.
    fn range_in_given(&self, param: usize, offset: &Form, ty: IntType) -> Option<Interval> {
        let (Argument::Value(given), offsets) = (self.args.get(param)?, self.tight(offset)) else {
            return None;
        };
        if self.trace_of(&[offset]) != Trace::default() {
            return None;
        }
        let (first, last) =
            (usize::try_from(offsets.low).ok()?, usize::try_from(offsets.high).ok()?);
        let (len, stride) =
            (ty.len_bytes() as usize, usize::try_from(offset.stride()).ok()?.max(1));
        let is_reached = |start: &usize| (*start as i128 - offset.constant) % stride as i128 == 0;
        let given = given.get(..last.checked_add(len)?)?;
        self.symbols.spend((last - first) / 4);
        let values =
            (first..=last).filter(is_reached).map(|start| decode(&given[start..start + len], ty));
        values.map(Interval::point).reduce(Interval::hull)
    }

    /// Some `bytes` of a value that has `len_bytes`.
    pub fn extract(
        &mut self,
        whole: Value,
        len_bytes: Option<u64>,
        bytes: Option<Range<u64>>,
        access: &Access,
    ) -> Value {
        let Access { shape, member, at, .. } = *access;
        let part = match (whole, bytes) {
            (Value::Given { param, offset }, Some(bytes)) => {
                let offset = offset + bytes.start;
                match shape {
                    Shape::Int(ty) => return self.given_int(param, offset, ty),
                    _ => Value::Given { param, offset },
                }
            }
            (Value::Block(block), Some(bytes)) => {
                let cells = block
                    .cells
                    .iter()
                    .filter(|(it, _)| it.start < bytes.end && bytes.start < it.end);
                let mut part = Block { cells: Vec::new(), rest: block.rest.clone() };
                for (cell, value) in cells {
                    if cell.start <= bytes.start && bytes.end <= cell.end {
                        let inner = bytes.start - cell.start..bytes.end - cell.start;
                        return self.extract(
                            value.clone(),
                            Some(cell.end - cell.start),
                            Some(inner),
                            access,
                        );
                    } else if bytes.start <= cell.start && cell.end <= bytes.end {
                        part.cells.push((
                            cell.start - bytes.start..cell.end - bytes.start,
                            value.clone(),
                        ));
                    } else {
                        part.rest.add(&self.blurred(value));
                    }
                }
                part.into()
            }
            (whole, Some(bytes)) if bytes.start == 0 && Some(bytes.end) == len_bytes => whole,
            (whole, _) => Value::Opaque(self.blurred(&whole)),
        };
        self.convert(part, shape, member, at)
    }

    pub fn given_int(&mut self, param: usize, offset: u64, ty: IntType) -> Value {
        let bytes = match self.args.get(param) {
            Some(Argument::Value(given)) => {
                given.get(offset as usize..).and_then(|it| it.get(..ty.len_bytes() as usize))
            }
            _ => None,
        };
        let trace = Trace::because(Reason::Loaded(Some(param)).at(self.at));
        Value::Int(
            bytes.map_or_else(|| self.fresh(ty.range(), trace), |it| decode(it, ty).into()),
            ty,
        )
    }

    /// `is_certain` says whether the pointer can lead nowhere else.
    pub fn store_variable(
        &mut self,
        slot: Slot,
        offset: &Form,
        access: &Access,
        value: &Value,
        is_certain: bool,
    ) {
        let (whole, len_bytes) =
            (self.state.variables[slot].clone(), self.program.variables[slot].len_bytes);
        let stored = match self.bytes_of(offset, access) {
            Some(bytes) if is_certain && bytes.start == 0 && Some(bytes.end) == len_bytes => {
                value.clone()
            }
            Some(bytes) if is_certain => self.with_part(whole, bytes, value.clone()),
            _ => {
                let mut trace = self.blurred(&whole);
                trace.add(&self.blurred(value));
                Value::Opaque(trace)
            }
        };
        self.set(slot, stored);
    }

    /// A struct or an array, after some of its bytes are replaced.
    pub fn with_part(&self, whole: Value, bytes: Range<u64>, mut value: Value) -> Value {
        let mut block = match whole {
            Value::Block(block) => Block::clone(&block),
            whole => Block { cells: Vec::new(), rest: self.blurred(&whole) },
        };
        self.symbols.spend(block.cells.len() / 2);
        let overlaps = |cell: &Range<u64>| cell.start < bytes.end && bytes.start < cell.end;
        for (cell, old) in block.cells.extract_if(.., |(cell, _)| overlaps(cell)) {
            if cell != bytes {
                block.rest.add(&self.blurred(&old));
            }
        }
        // Blocks do not nest, so that no value can grow without limit.
        let mut parts = Vec::new();
        if let Value::Block(inner) = &value {
            let inside = inner.cells.iter().filter(|(cell, _)| cell.end <= bytes.end - bytes.start);
            parts.extend(
                inside.map(|(cell, it)| {
                    (bytes.start + cell.start..bytes.start + cell.end, it.clone())
                }),
            );
            value = Value::Opaque(inner.rest.clone());
        }
        parts.push((bytes, value));
        for (bytes, value) in parts {
            if matches!(value, Value::Opaque(_) | Value::Undefined)
                || block.cells.len() == MOST_CELLS
            {
                block.rest.add(&self.blurred(&value));
            } else {
                let at = block.cells.partition_point(|(cell, _)| cell.start < bytes.start);
                block.cells.insert(at, (bytes, value));
            }
        }
        block.into()
    }
}
