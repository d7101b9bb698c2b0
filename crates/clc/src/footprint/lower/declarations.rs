//! Lowers declarations and their initializers.

use lang_c::ast::{
    Declaration, DeclarationSpecifier, DerivedDeclarator, Designator, Initializer,
    InitializerListItem, StorageClassSpecifier,
};
use lang_c::span::Node;

use super::builder::{Binding, Builder, Lowered, Typed, refuse};
use crate::footprint::cause::{At, Reason};
use crate::footprint::ir::{Expr, Overflow, Statement};
use crate::footprint::run::constant_of;
use crate::footprint::types::{Kind, Type};

/// The values of a longer initializer are not followed.
const MOST_INITIALIZERS: usize = 64;

impl<'a> Builder<'a> {
    pub fn declaration(
        &mut self,
        declaration: &'a Node<Declaration>,
        out: &mut Vec<Statement>,
    ) -> Lowered<()> {
        use StorageClassSpecifier::{Extern, Static, Typedef};
        let (Declaration { specifiers, declarators }, at) =
            (&declaration.node, self.at(declaration));
        let has = |class| {
            let mut classes = specifiers.iter().map(|it| &it.node);
            classes
                .any(|it| matches!(it, DeclarationSpecifier::StorageClass(it) if it.node == class))
        };
        let is_realigned =
            self.text.has_layout_attribute(declaration.span.start..declaration.span.end);
        self.has_layout_attribute = is_realigned;
        let base = self.declared_type(specifiers, at)?;
        self.has_layout_attribute = false;
        for entry in declarators {
            let (declarator, initializer) =
                (&entry.node.declarator, entry.node.initializer.as_ref());
            let (Some(name), mut ty) = self.declared(base.clone(), Some(declarator))? else {
                continue;
            };
            let is_function = |it: &Node<_>| {
                matches!(it.node, DerivedDeclarator::Function(_) | DerivedDeclarator::KRFunction(_))
            };
            let binding = if declarator.node.derived.iter().any(is_function) {
                return refuse("a function's declaration in an unusual place", at);
            } else if has(Typedef) {
                ty.qualifiers.is_realigned |= is_realigned;
                Binding::Type(ty)
            } else if ty.qualifiers.is_local {
                Binding::Memory(Expr::LocalMemory, ty)
            } else if self.scopes.len() == 1
                || ty.qualifiers.is_global
                || has(Static)
                || has(Extern)
            {
                self.lasting_variable(ty, initializer)?
            } else {
                out.push(self.private_variable(name, ty, initializer)?);
                continue;
            };
            self.scope().names.insert(name, binding);
        }
        Ok(())
    }

    /// A variable that outlives the launch. Its value is known only if it is a constant integer.
    fn lasting_variable(
        &mut self,
        ty: Type,
        initializer: Option<&'a Node<Initializer>>,
    ) -> Lowered<Binding> {
        if let (Some(int), Some(initializer)) = (ty.int(), initializer)
            && ty.qualifiers.is_const
        {
            let value = self.initial_value(initializer, &ty)?;
            if let Some(value) = constant_of(&self.program, &value.expr) {
                return Ok(Binding::Constant(Typed { expr: Expr::Int(value, int), ty }));
            }
        }
        Ok(Binding::Memory(Expr::ProgramMemory, ty))
    }

    fn private_variable(
        &mut self,
        name: &'a str,
        ty: Type,
        initializer: Option<&'a Node<Initializer>>,
    ) -> Lowered<Statement> {
        let slot = self.new_slot(&ty);
        self.scope().names.insert(name, Binding::Variable(slot, ty.clone()));
        let value = match initializer {
            Some(initializer) => self.initial_value(initializer, &ty)?.expr,
            None => Expr::Undefined,
        };
        Ok(Statement::Expr(Expr::Assign(slot, Box::new(value))))
    }

    fn initial_value(&mut self, initializer: &'a Node<Initializer>, ty: &Type) -> Lowered<Typed> {
        let at = self.at(initializer);
        match &initializer.node {
            Initializer::Expression(value) => {
                let value = self.value(value)?;
                Ok(self.converted(value, ty, at))
            }
            Initializer::List(items) => self.listed_value(items, ty, at),
        }
    }

    /// The value of a list in braces.
    pub fn listed_value(
        &mut self,
        items: &'a [Node<InitializerListItem>],
        ty: &Type,
        at: At,
    ) -> Lowered<Typed> {
        if let ([only], Kind::Int(_) | Kind::Bool | Kind::Pointer(_)) = (items, &ty.kind) {
            return self.initial_value(&only.node.initializer, ty);
        }
        let (mut values, mut places) = (Vec::new(), Vec::new());
        let mut next = (items.len() <= MOST_INITIALIZERS).then_some(0);
        for item in items {
            let InitializerListItem { designation, initializer } = &item.node;
            next = match (&designation[..], &ty.kind) {
                ([], _) => next,
                ([Node { node: Designator::Member(name), .. }], Kind::Record(id)) => {
                    let mut fields = self.records[*id].fields.iter();
                    fields.position(|field| field.name.as_ref() == Some(&name.node.name))
                }
                _ => None,
            };
            // Without its own braces, an inner struct or array takes several items.
            let is_list = matches!(initializer.node, Initializer::List(_));
            let part = next.and_then(|index| self.part_of(ty, index));
            let part = part.filter(|(_, ty)| {
                is_list || !matches!(ty.kind, Kind::Array(..) | Kind::Record(_) | Kind::Vector(..))
            });
            let part_type = part.as_ref().map_or(Kind::UNKNOWN.into(), |(_, ty)| ty.clone());
            values.push(self.initial_value(initializer, &part_type)?.expr);
            places.push(part.and_then(|(start, ty)| Some(start..start + self.len_bytes(&ty)?)));
            next = next.map(|index| index + 1);
        }
        Ok(match places.into_iter().collect::<Option<Vec<_>>>() {
            Some(places) => Typed {
                expr: Expr::Compose(places.into_iter().zip(values).collect()),
                ty: ty.clone(),
            },
            None => Typed::unknown(values, ty.clone(), Overflow::Passes, Reason::Value.at(at)),
        })
    }

    /// The offset and the type of a struct's field or an array's element.
    fn part_of(&self, ty: &Type, index: usize) -> Option<(u64, Type)> {
        match &ty.kind {
            Kind::Array(element, _) => {
                Some((self.len_bytes(element)? * index as u64, Type::clone(element)))
            }
            Kind::Record(id) => {
                let field = self.records[*id].fields.get(index)?;
                Some((field.offset?, field.ty.clone()))
            }
            _ => None,
        }
    }
}
