//! Lowers the expressions that name memory: variables, members, subscripts and components.

use super::builder::{Builder, Lowered, Typed, refuse};
use crate::footprint::cause::{At, Reason};
use crate::footprint::ir::{Access, Expr, IntType, Overflow, Shape};
use crate::footprint::types::{Kind, Type};

/// An object in memory, or a private variable.
#[derive(Clone)]
pub(super) struct Place {
    pub pointer: Expr,
    pub ty: Type,
    /// As in [`Access`].
    alignment: u64,
    skew_bytes: u64,
    member: Option<usize>,
    /// Whether the place is a whole variable.
    is_variable: bool,
}

#[derive(Clone)]
pub(super) enum Operand {
    Value(Typed),
    Place(Place),
    /// Some components of a vector, with their offset if there is only one. Compilers access the whole vector.
    Components(Box<Operand>, Option<u64>, Type),
}

impl Operand {
    pub fn ty(&self) -> &Type {
        match self {
            Self::Value(Typed { ty, .. }) | Self::Place(Place { ty, .. }) => ty,
            Self::Components(_, _, ty) => ty,
        }
    }
}

impl Builder<'_> {
    /// The object of type `ty` at a pointer.
    pub fn place(&self, pointer: Expr, ty: Type) -> Place {
        let layout = if ty.qualifiers.is_realigned { None } else { self.layout(&ty) };
        let alignment = layout.map_or(1, |layout| layout.alignment);
        Place { pointer, ty, alignment, skew_bytes: 0, member: None, is_variable: false }
    }

    pub fn variable(&self, slot: usize, ty: Type) -> Operand {
        Operand::Place(Place { is_variable: true, ..self.place(Expr::AddressOf(slot), ty) })
    }

    pub fn access(&self, place: &Place, at: At) -> Access {
        let Place { alignment, skew_bytes, member, ref ty, .. } = *place;
        let (shape, len_bytes, polls) = (ty.shape(), self.len_bytes(ty), ty.qualifiers.is_volatile);
        let may_hold_pointers = self.may_hold_pointers(ty);
        Access { shape, len_bytes, alignment, skew_bytes, polls, may_hold_pointers, member, at }
    }

    pub fn may_hold_pointers(&self, ty: &Type) -> bool {
        match &ty.kind {
            Kind::Array(element, _) => self.may_hold_pointers(element),
            Kind::Record(id) => self.records[*id].holds_pointers,
            kind => matches!(kind, Kind::Pointer(_)),
        }
    }

    pub fn load(&self, operand: Operand, at: At) -> Typed {
        match operand {
            Operand::Value(value) => value,
            Operand::Place(Place { pointer, ty, .. }) if matches!(ty.kind, Kind::Array(..)) => {
                Typed { expr: pointer, ty: ty.decayed() }
            }
            Operand::Place(Place {
                pointer: Expr::AddressOf(slot), ty, is_variable: true, ..
            }) => Typed { expr: Expr::Variable(slot, at), ty },
            Operand::Place(place) => {
                let access = self.access(&place, at);
                Typed { expr: Expr::Load(Box::new(place.pointer), access), ty: place.ty }
            }
            Operand::Components(vector, offset, ty) => {
                let access = self.access(&self.place(Expr::Undefined, ty.clone()), at);
                let vector = Box::new(self.load(*vector, at).expr);
                Typed { expr: Expr::Extract(vector, offset, access), ty }
            }
        }
    }

    /// An assignment. The value is evaluated before the place, as Clang and NVRTC do.
    pub fn store(&mut self, target: Operand, value: Typed, at: At) -> Lowered<Typed> {
        let value = self.converted(value, target.ty(), at);
        let expr = match target {
            Operand::Value(_) => return refuse("an assignment that vaddr does not follow", at),
            Operand::Place(Place { pointer: Expr::AddressOf(slot), is_variable: true, .. }) => {
                Expr::Assign(slot, Box::new(value.expr))
            }
            Operand::Place(place) => {
                let access = self.access(&place, at);
                Expr::Store(Box::new([place.pointer, value.expr]), access)
            }
            Operand::Components(vector, ..) => {
                let mut first = Vec::new();
                let value = self.kept(value, &mut first, at);
                let vector = self.reusable(*vector, &mut first, at);
                let Typed { expr: old, ty } = self.load(vector.clone(), at);
                let cause = Reason::Value.at(at);
                let new = Typed::unknown([old, value.expr.clone()], ty, Overflow::Passes, cause);
                first.push(self.store(vector, new, at)?.expr);
                return Ok(value.after(first));
            }
        };
        Ok(Typed { expr, ty: value.ty })
    }

    /// Evaluates an operand's address once, as the last of `first`, so that it can be both read and written.
    pub fn reusable(&mut self, operand: Operand, first: &mut Vec<Expr>, at: At) -> Operand {
        match operand {
            Operand::Value(value) => Operand::Value(self.kept(value, first, at)),
            Operand::Place(place) => {
                let pointer = Typed { expr: place.pointer, ty: place.ty.clone().pointer_to() };
                Operand::Place(Place { pointer: self.kept(pointer, first, at).expr, ..place })
            }
            Operand::Components(vector, offset, ty) => {
                Operand::Components(Box::new(self.reusable(*vector, first, at)), offset, ty)
            }
        }
    }

    pub fn dereference(&self, pointer: Typed, at: At) -> Lowered<Operand> {
        match pointer.ty.pointee() {
            Some(pointee) => Ok(Operand::Place(self.place(pointer.expr, pointee.clone()))),
            None => refuse("a pointer whose type vaddr does not know", at),
        }
    }

    pub fn subscript(&mut self, base: Operand, index: Typed, at: At) -> Lowered<Operand> {
        if let Kind::Vector(element, _) = &base.ty().kind {
            let (element, mut first) = (Type::clone(element), Vec::new());
            self.kept(index, &mut first, at);
            let vector = match base {
                Operand::Place(mut place) => {
                    first.push(place.pointer);
                    (place.pointer, place.is_variable) = (Expr::Sequence(first), false);
                    Operand::Place(place)
                }
                other => Operand::Value(self.load(other, at).after(first)),
            };
            return Ok(Operand::Components(Box::new(vector), None, element));
        }
        let array = match &base {
            Operand::Place(place) if matches!(place.ty.kind, Kind::Array(..)) => Some(place),
            _ => None,
        };
        let member = array.and_then(|array| array.member);
        let is_private = array.is_some_and(|array| is_in_variable(&array.pointer));
        let (base, is_variable) = (self.load(base, at), !matches!(index.expr, Expr::Int(..)));
        let (pointer, index) =
            if base.ty.pointee().is_some() { (base, index) } else { (index, base) };
        let pointer = self.offset(pointer, index, 1, at);
        let mut element = self.dereference(pointer, at)?;
        if let Operand::Place(place) = &mut element {
            place.member = member;
            self.table_lookups +=
                usize::from(is_private && is_variable && place.ty.shape() != Shape::Other);
        }
        Ok(element)
    }

    pub fn member(&mut self, base: Operand, name: &str, at: At) -> Lowered<Operand> {
        let id = match &base.ty().kind {
            Kind::Record(id) => *id,
            Kind::Vector(element, len) => {
                let (offset, ty) = self.components(element, *len, name);
                return Ok(self.components_of(base, offset, ty, at));
            }
            Kind::Unknown { .. } => {
                let ty = Kind::Unknown { may_be_vector: name.len() > 1 }.into();
                return Ok(self.components_of(base, None, ty, at));
            }
            _ => return refuse("a member that vaddr does not know", at),
        };
        let Some((offset, ty)) = self.field(id, name) else {
            return refuse("a member that vaddr does not know", at);
        };
        let (ty, mut first) = (ty.qualified(base.ty().qualifiers), Vec::new());
        let mut outer = match base {
            Operand::Place(place) => place,
            value => {
                let value = self.load(value, at);
                let slot = self.new_slot(&value.ty);
                first.push(Expr::Assign(slot, Box::new(value.expr)));
                self.place(Expr::AddressOf(slot), value.ty)
            }
        };
        if !first.is_empty() {
            first.push(outer.pointer);
            outer.pointer = Expr::Sequence(first);
        }
        let operands = Box::new([outer.pointer, Expr::Int(1, IntType::INT)]);
        let mut ty = ty;
        // A member of a packed struct, and so each of its elements, may lie at any address.
        ty.qualifiers.is_realigned |= offset.is_none() || self.records[id].is_packed;
        Ok(Operand::Place(Place {
            pointer: Expr::Offset(operands, offset.map(i128::from), at),
            alignment: if offset.is_some() { outer.alignment } else { 1 },
            skew_bytes: outer.skew_bytes + offset.unwrap_or(0),
            member: Some(self.member_number(name)),
            is_variable: false,
            ty,
        }))
    }

    fn components_of(&self, vector: Operand, offset: Option<u64>, ty: Type, at: At) -> Operand {
        match (vector, offset) {
            // One component of a private vector is followed as a struct's member is.
            (Operand::Place(place), Some(offset)) if is_in_variable(&place.pointer) => {
                let operands = Box::new([place.pointer, Expr::Int(1, IntType::INT)]);
                Operand::Place(self.place(Expr::Offset(operands, Some(offset.into()), at), ty))
            }
            (Operand::Components(whole, ..), _) => Operand::Components(whole, None, ty),
            (vector, _) => Operand::Components(Box::new(vector), offset, ty),
        }
    }

    fn member_number(&mut self, name: &str) -> usize {
        let members = &mut self.program.members;
        members.iter().position(|it| it == name).unwrap_or_else(|| {
            members.push(name.to_owned());
            members.len() - 1
        })
    }

    /// The offset and the type of a field, which may lie in an anonymous one.
    fn field(&self, record: usize, name: &str) -> Option<(Option<u64>, Type)> {
        self.records[record].fields.iter().find_map(|field| match (&field.name, &field.ty.kind) {
            (Some(own), _) => (own == name).then(|| (field.offset, field.ty.clone())),
            (None, &Kind::Record(inner)) => {
                let (offset, ty) = self.field(inner, name)?;
                Some((field.offset.zip(offset).map(|(outer, inner)| outer + inner), ty))
            }
            (None, _) => None,
        })
    }

    /// The type of a swizzle such as `xy` or `s0`, and its offset if it has one component.
    fn components(&self, element: &Type, len: u64, name: &str) -> (Option<u64>, Type) {
        let (count, index) = match (name, name.strip_prefix(['s', 'S'])) {
            ("lo" | "hi" | "even" | "odd", _) => (len.div_ceil(2), None),
            (_, Some(digits)) => (digits.len() as u64, u64::from_str_radix(digits, 16).ok()),
            _ => (name.len() as u64, "xyzw".find(name).or("rgba".find(name)).map(|it| it as u64)),
        };
        if count > 1 {
            return (None, Kind::Vector(element.clone().into(), count).into());
        }
        (index.zip(self.len_bytes(element)).map(|(index, len)| index * len), element.clone())
    }
}

fn is_in_variable(pointer: &Expr) -> bool {
    match pointer {
        Expr::Offset(operands, ..) => is_in_variable(&operands[0]),
        pointer => matches!(pointer, Expr::AddressOf(_)),
    }
}
