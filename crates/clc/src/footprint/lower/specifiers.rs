//! Reads types from specifiers and declarators.

use lang_c::ast::{
    ArraySize, DeclarationSpecifier, Declarator, DeclaratorKind, DerivedDeclarator, EnumType,
    Expression, PointerQualifier, SpecifierQualifier, StructDeclaration, StructKind, StructType,
    TypeName, TypeOf, TypeQualifier, TypeSpecifier,
};
use lang_c::span::Node;

use super::builder::{Binding, Builder, Lowered, Typed, refuse};
use crate::footprint::cause::{At, Reason};
use crate::footprint::ir::{IntType, Overflow};
use crate::footprint::run::constant_of;
use crate::footprint::types::{Field, Kind, Qualifiers, Record, Type};

fn qualify(qualifiers: &mut Qualifiers, qualifier: &TypeQualifier) {
    match qualifier {
        TypeQualifier::Const => qualifiers.is_const = true,
        TypeQualifier::Volatile | TypeQualifier::Atomic => qualifiers.is_volatile = true,
        TypeQualifier::Nonnull => qualifiers.is_global = true,
        TypeQualifier::Nullable => qualifiers.is_local = true,
        TypeQualifier::Restrict | TypeQualifier::NullUnspecified => {}
    }
}

impl<'a> Builder<'a> {
    /// The type that a declaration starts with.
    pub fn declared_type(
        &mut self,
        list: &'a [Node<DeclarationSpecifier>],
        at: At,
    ) -> Lowered<Type> {
        let (mut specifiers, mut qualifiers) = (Vec::new(), Qualifiers::default());
        for entry in list {
            match &entry.node {
                DeclarationSpecifier::TypeSpecifier(it) => specifiers.push(&it.node),
                DeclarationSpecifier::TypeQualifier(it) => qualify(&mut qualifiers, &it.node),
                DeclarationSpecifier::StorageClass(_) | DeclarationSpecifier::Function(_) => {}
                _ => return refuse("an alignment specifier", at),
            }
        }
        Ok(self.specified(&specifiers, at)?.qualified(qualifiers))
    }

    /// The type that a member or a type's name starts with.
    fn listed_type(&mut self, list: &'a [Node<SpecifierQualifier>], at: At) -> Lowered<Type> {
        let (mut specifiers, mut qualifiers) = (Vec::new(), Qualifiers::default());
        for entry in list {
            match &entry.node {
                SpecifierQualifier::TypeSpecifier(it) => specifiers.push(&it.node),
                SpecifierQualifier::TypeQualifier(it) => qualify(&mut qualifiers, &it.node),
                SpecifierQualifier::Extension(_) => return refuse("a compiler's extension", at),
            }
        }
        Ok(self.specified(&specifiers, at)?.qualified(qualifiers))
    }

    pub fn type_name(&mut self, name: &'a Node<TypeName>) -> Lowered<Type> {
        if self.text.has_layout_attribute(name.span.start..name.span.end + 2) {
            return refuse("an attribute in a cast", self.at(name));
        }
        let base = self.listed_type(&name.node.specifiers, self.at(name))?;
        Ok(self.declared(base, name.node.declarator.as_ref())?.1)
    }

    fn specified(&mut self, specifiers: &[&'a TypeSpecifier], at: At) -> Lowered<Type> {
        use TypeSpecifier as S;
        let count = |wanted: S| specifiers.iter().filter(|it| ***it == wanted).count();
        let is_word =
            |it: &&S| matches!(it, S::Char | S::Short | S::Int | S::Long | S::Signed | S::Unsigned);
        let built_in = |name| Type::built_in(name, self.program.dialect);
        let found = match specifiers {
            [] => None,
            [S::Void] => Some(Kind::Void.into()),
            [S::Bool] => Some(Kind::Bool.into()),
            [S::Char] => built_in("char"),
            [S::Float] => built_in("float"),
            [S::Double] => built_in("double"),
            [S::Struct(record)] => Some(self.record(record, at)?),
            [S::Enum(list)] => Some(self.enumeration(&list.node)?),
            [S::TypedefName(name)] => match self.find(&name.node.name) {
                Some(Binding::Type(ty)) => Some(ty.clone()),
                _ => built_in(&name.node.name),
            },
            [S::TypeOf(of)] => Some(match &of.node {
                TypeOf::Type(name) => self.type_name(name)?,
                TypeOf::Expression(value) => self.operand(value)?.ty().clone(),
            }),
            // OpenCL C reserves `long long` for 128 bits, and CUDA gives it 64.
            _ if count(S::Long) > 1 => Some(Kind::UNKNOWN.into()),
            _ if specifiers.iter().all(is_word) => {
                let widths = [(S::Char, 8), (S::Short, 16), (S::Long, 64)].into_iter();
                let bits = widths.rev().find_map(|(word, bits)| (count(word) > 0).then_some(bits));
                Some(
                    IntType { bits: bits.unwrap_or(32), is_signed: count(S::Unsigned) == 0 }.into(),
                )
            }
            _ => None,
        };
        found.ok_or(Reason::Syntax("a type that vaddr does not know").at(at))
    }

    fn record(&mut self, record: &'a Node<StructType>, at: At) -> Lowered<Type> {
        let is_packed = self.text.packed.binary_search(&record.span.start).is_ok();
        let record = &record.node;
        let tag = record.identifier.as_ref().map(|it| it.node.name.as_str());
        let depth = if record.declarations.is_some() { 1 } else { self.scopes.len() };
        let mut scopes = self.scopes.iter().rev().take(depth);
        let id = match scopes.find_map(|scope| scope.tags.get(tag?)) {
            Some(Type { kind: Kind::Record(id), .. }) => *id,
            _ => {
                let id = self.records.len();
                self.records.push(Record::default());
                self.scope().tags.extend(tag.map(|tag| (tag, Kind::Record(id).into())));
                id
            }
        };
        self.records[id].is_realigned |= self.has_layout_attribute;
        let Some(declarations) = &record.declarations else { return Ok(Kind::Record(id).into()) };
        let is_union = record.kind.node == StructKind::Union;
        let mut defined = Record { is_union, is_packed, ..Record::default() };
        for declaration in declarations {
            let StructDeclaration::Field(field) = &declaration.node else { continue };
            let base = self.listed_type(&field.node.specifiers, at)?;
            if field.node.declarators.is_empty() {
                let is_anonymous = |it: &Node<SpecifierQualifier>| {
                    matches!(&it.node, SpecifierQualifier::TypeSpecifier(Node { node: TypeSpecifier::Struct(it), .. })
                        if it.node.identifier.is_none())
                };
                if !field.node.specifiers.iter().any(is_anonymous) {
                    return refuse("a member with no name", at);
                }
                defined.fields.push(Field { name: None, ty: base.clone(), offset: None });
            }
            for declarator in &field.node.declarators {
                if declarator.node.bit_width.is_some() {
                    return refuse("a bit-field", self.at(declarator));
                }
                let (name, ty) =
                    self.declared(base.clone(), declarator.node.declarator.as_ref())?;
                defined.fields.push(Field { name: name.map(str::to_owned), ty, offset: None });
            }
        }
        defined.holds_pointers = defined.fields.iter().any(|it| self.may_hold_pointers(&it.ty));
        if !self.records[id].is_realigned && !self.text.has_packing {
            defined.lay_out(|ty| self.layout(ty));
        }
        self.records[id] = defined;
        Ok(Kind::Record(id).into())
    }

    fn enumeration(&mut self, list: &'a EnumType) -> Lowered<Type> {
        let tag = list.identifier.as_ref().map(|it| it.node.name.as_str());
        if list.enumerators.is_empty() {
            let known = self.scopes.iter().rev().find_map(|scope| scope.tags.get(tag?));
            return Ok(known.cloned().unwrap_or(Kind::UNKNOWN.into()));
        }
        let mut kind = if self.has_layout_attribute { Kind::UNKNOWN } else { Kind::Enum };
        let mut next = Some(0);
        for entry in &list.enumerators {
            if let Some(value) = &entry.node.expression {
                next = self.constant(value)?;
            }
            let constant = match next.map(i32::try_from) {
                Some(Ok(value)) => Typed::int(value.into(), IntType::INT),
                _ => {
                    kind = Kind::UNKNOWN;
                    let cause = Reason::Value.at(self.at(entry));
                    Typed::unknown([], Kind::UNKNOWN.into(), Overflow::Passes, cause)
                }
            };
            self.scope()
                .names
                .insert(&entry.node.identifier.node.name, Binding::Constant(constant));
            next = next.map(|value| value + 1);
        }
        self.scope().tags.extend(tag.map(|tag| (tag, kind.clone().into())));
        Ok(kind.into())
    }

    /// The value of a constant expression, if it is known.
    pub fn constant(&mut self, expression: &'a Node<Expression>) -> Lowered<Option<i128>> {
        let value = self.value(expression)?;
        Ok(constant_of(&self.program, &value.expr))
    }

    /// The name and the type that a declarator makes of `ty`. For a function it is the type of the result.
    pub fn declared(
        &mut self,
        mut ty: Type,
        declarator: Option<&'a Node<Declarator>>,
    ) -> Lowered<(Option<&'a str>, Type)> {
        let Some(declarator) = declarator else { return Ok((None, ty)) };
        let is_pointer = |it: &&Node<_>| matches!(it.node, DerivedDeclarator::Pointer(_));
        let (pointers, suffixes): (Vec<_>, Vec<_>) =
            declarator.node.derived.iter().partition(is_pointer);
        for derived in pointers.into_iter().chain(suffixes.into_iter().rev()) {
            match &derived.node {
                DerivedDeclarator::Pointer(list) => {
                    ty = ty.pointer_to();
                    for entry in list {
                        if let PointerQualifier::TypeQualifier(it) = &entry.node {
                            qualify(&mut ty.qualifiers, &it.node);
                        }
                    }
                }
                DerivedDeclarator::Array(array) => {
                    let len = match &array.node.size {
                        ArraySize::VariableExpression(len) | ArraySize::StaticExpression(len) => {
                            self.constant(len)?.and_then(|len| len.try_into().ok())
                        }
                        _ => None,
                    };
                    ty = ty.array_of(len);
                }
                DerivedDeclarator::Function(_) | DerivedDeclarator::KRFunction(_) => {}
                DerivedDeclarator::Block(_) => return refuse("a block", self.at(derived)),
            }
        }
        match &declarator.node.kind.node {
            DeclaratorKind::Abstract => Ok((None, ty)),
            DeclaratorKind::Identifier(name) => Ok((Some(&name.node.name), ty)),
            DeclaratorKind::Declarator(inner) => self.declared(ty, Some(inner)),
        }
    }
}
