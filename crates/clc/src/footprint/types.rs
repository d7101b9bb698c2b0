//! The types of OpenCL C, and their layouts.

use std::rc::Rc;

use super::ir::{Dialect, IntType, Shape};

#[derive(Clone, Debug)]
pub(super) struct Type {
    pub kind: Kind,
    pub qualifiers: Qualifiers,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Qualifiers {
    pub is_const: bool,
    pub is_volatile: bool,
    /// In global or constant memory.
    pub is_global: bool,
    pub is_local: bool,
    /// Whether an attribute has changed the alignment.
    pub is_realigned: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Void,
    Bool,
    Int(IntType),
    /// Compilers differ in its sign, so its values are not followed.
    Enum,
    /// With its size, which is not tracked through arithmetic.
    Float(Option<u64>),
    Vector(Rc<Type>, u64),
    Pointer(Rc<Type>),
    Array(Rc<Type>, Option<u64>),
    /// A struct or a union, by its number among the [`Record`]s.
    Record(usize),
    /// An image, or the type of a driver's macro or of a built-in function.
    Unknown {
        may_be_vector: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub len_bytes: u64,
    pub alignment: u64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Record {
    pub fields: Vec<Field>,
    pub is_union: bool,
    pub is_packed: bool,
    /// Whether a declaration before its definition may have given it an attribute.
    pub is_realigned: bool,
    pub holds_pointers: bool,
    /// `None` if it is incomplete, or has attributes other than `packed`.
    pub layout: Option<Layout>,
}

#[derive(Clone, Debug)]
pub(super) struct Field {
    /// `None` for an anonymous struct or union.
    pub name: Option<String>,
    pub ty: Type,
    pub offset: Option<u64>,
}

impl From<Kind> for Type {
    fn from(kind: Kind) -> Self {
        Self { kind, qualifiers: Qualifiers::default() }
    }
}

impl From<IntType> for Type {
    fn from(int: IntType) -> Self {
        Kind::Int(int).into()
    }
}

impl Kind {
    pub const UNKNOWN: Self = Self::Unknown { may_be_vector: false };
}

impl Qualifiers {
    pub fn with(self, other: Self) -> Self {
        Self {
            is_const: self.is_const || other.is_const,
            is_volatile: self.is_volatile || other.is_volatile,
            is_global: self.is_global || other.is_global,
            is_local: self.is_local || other.is_local,
            is_realigned: self.is_realigned || other.is_realigned,
        }
    }
}

impl Type {
    /// Whether a word is a type's name in OpenCL C, and not in C.
    pub fn is_built_in_name(word: &str) -> bool {
        let dialect = Dialect { address_bits: 64, is_cuda: false };
        !matches!(word, "char" | "short" | "int" | "long" | "float" | "double")
            && Self::built_in(word, dialect).is_some()
    }

    pub fn built_in(name: &str, dialect: Dialect) -> Option<Self> {
        let name = name.strip_prefix("atomic_").unwrap_or(name);
        let scalar = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let (base, is_signed) = scalar.strip_prefix('u').map_or((scalar, true), |it| (it, false));
        let int = |bits| Kind::Int(IntType { bits, is_signed });
        let kind = match (base, scalar) {
            ("char", _) => int(8),
            ("short", _) => int(16),
            ("int", _) => int(32),
            ("long", _) => int(64),
            (_, "half") => Kind::Float(Some(2)),
            (_, "float") => Kind::Float(Some(4)),
            (_, "double") => Kind::Float(Some(8)),
            ("intptr_t", _) | (_, "ptrdiff_t") => int(dialect.address_bits),
            (_, "size_t") => Kind::Int(IntType::unsigned(dialect.address_bits)),
            (
                _,
                "sampler_t" | "event_t" | "cl_mem_fence_flags" | "memory_order" | "memory_scope",
            ) => Kind::UNKNOWN,
            _ if ["image1d_", "image2d_", "image3d_"].iter().any(|it| name.starts_with(it))
                && name.ends_with("_t") =>
            {
                Kind::UNKNOWN
            }
            _ => return None,
        };
        match &name[scalar.len()..] {
            "" => Some(kind.into()),
            len @ ("2" | "3" | "4" | "8" | "16") if !scalar.contains('_') => {
                Some(Kind::Vector(Rc::new(kind.into()), len.parse().ok()?).into())
            }
            _ => None,
        }
    }

    pub fn qualified(&self, qualifiers: Qualifiers) -> Self {
        Self { kind: self.kind.clone(), qualifiers: self.qualifiers.with(qualifiers) }
    }

    pub fn pointer_to(self) -> Self {
        Kind::Pointer(Rc::new(self)).into()
    }

    pub fn array_of(self, len: Option<u64>) -> Self {
        Self { qualifiers: self.qualifiers, kind: Kind::Array(Rc::new(self), len) }
    }

    pub fn pointee(&self) -> Option<&Self> {
        if let Kind::Pointer(pointee) = &self.kind { Some(pointee) } else { None }
    }

    /// The type that a parameter or a value of this type really has.
    pub fn decayed(&self) -> Self {
        match &self.kind {
            Kind::Array(element, _) => element.qualified(self.qualifiers).pointer_to(),
            _ => self.clone(),
        }
    }

    pub fn int(&self) -> Option<IntType> {
        match self.kind {
            Kind::Bool => Some(IntType::unsigned(8)),
            Kind::Int(int) => Some(int),
            _ => None,
        }
    }

    pub fn is_float(&self) -> bool {
        match &self.kind {
            Kind::Vector(element, _) => element.is_float(),
            kind => matches!(kind, Kind::Float(_)),
        }
    }

    pub fn may_be_vector(&self) -> bool {
        matches!(self.kind, Kind::Vector(..) | Kind::Unknown { may_be_vector: true })
    }

    pub fn shape(&self) -> Shape {
        match (self.int(), self.pointee()) {
            (Some(int), _) => Shape::Int(int),
            (_, Some(pointee)) => Shape::Pointer { is_local: pointee.qualifiers.is_local },
            _ => Shape::Other,
        }
    }

    pub fn layout(&self, records: &[Record], dialect: Dialect) -> Option<Layout> {
        let len_bytes = match &self.kind {
            // Arithmetic on `void *` counts bytes.
            Kind::Void | Kind::Bool => 1,
            Kind::Int(int) => int.len_bytes(),
            Kind::Enum => 4,
            Kind::Float(len_bytes) => (*len_bytes)?,
            Kind::Vector(element, len) => {
                element.layout(records, dialect)?.len_bytes * len.next_power_of_two()
            }
            // Some GPUs have shorter pointers to local and private memory.
            Kind::Pointer(pointee) if !pointee.qualifiers.is_global => return None,
            Kind::Pointer(_) => u64::from(dialect.address_bits / 8),
            Kind::Array(element, len) => {
                let element = element.layout(records, dialect)?;
                let len_bytes =
                    element.len_bytes.checked_mul((*len)?).filter(|it| *it < 1 << 48)?;
                return Some(Layout { len_bytes, ..element });
            }
            Kind::Record(id) => return records[*id].layout,
            Kind::Unknown { .. } => return None,
        };
        Some(Layout { len_bytes, alignment: len_bytes })
    }
}

impl Record {
    /// Gives the fields their offsets, if all their layouts are known.
    pub fn lay_out(&mut self, layout_of: impl Fn(&Type) -> Option<Layout>) {
        let natural = |field: &Field| layout_of(&field.ty).filter(|it| it.len_bytes > 0);
        let layouts: Option<Vec<Layout>> = self.fields.iter().map(natural).collect();
        let Some(layouts) = layouts else { return };
        if self.fields.is_empty() || self.fields.iter().any(|it| it.ty.qualifiers.is_realigned) {
            return;
        }
        let (mut end, mut alignment) = (0u64, 1);
        for (field, mut layout) in self.fields.iter_mut().zip(layouts) {
            if self.is_packed {
                layout.alignment = 1;
            }
            let offset = if self.is_union { 0 } else { end.next_multiple_of(layout.alignment) };
            field.offset = Some(offset);
            (end, alignment) =
                (end.max(offset + layout.len_bytes), alignment.max(layout.alignment));
            if end >= 1 << 48 {
                return;
            }
        }
        self.layout = Some(Layout { len_bytes: end.next_multiple_of(alignment), alignment });
    }
}
