//! The state of the lowering: scopes, types, and the program so far.

use std::collections::HashMap;

use lang_c::span::Node;

use crate::footprint::cause::{At, Cause, Reason};
use crate::footprint::ir::{Expr, IntType, Label, Overflow, Program, Slot, Variable};
use crate::footprint::syntax::Text;
use crate::footprint::types::{Kind, Layout, Record, Type};

pub(super) type Lowered<T> = Result<T, Cause>;

/// An expression that yields a value.
#[derive(Clone)]
pub(super) struct Typed {
    pub expr: Expr,
    pub ty: Type,
}

/// The meaning of an ordinary name.
#[derive(Clone)]
pub(super) enum Binding {
    Type(Type),
    Variable(Slot, Type),
    /// A variable outside private memory, with its address.
    Memory(Expr, Type),
    Constant(Typed),
    Function {
        id: usize,
        params: Vec<Type>,
        result: Type,
    },
}

#[derive(Default)]
pub(super) struct Scope<'a> {
    pub names: HashMap<&'a str, Binding>,
    pub tags: HashMap<&'a str, Type>,
}

/// The targets of the jumps in the function that is being lowered.
#[derive(Default)]
pub(super) struct Jumps<'a> {
    pub on_break: Option<Label>,
    pub on_continue: Option<Label>,
    /// With the variable and the type of the result.
    pub on_return: Option<(Label, Slot, Type)>,
    /// The labels that `goto` has named, each with the loops around every such `goto`.
    pub named: HashMap<&'a str, (Label, Vec<Vec<Label>>)>,
    /// The labels that have been passed. One that heads a loop around the present statement leads to its next turn.
    pub passed: HashMap<&'a str, Option<Label>>,
    /// The loops around the present statement.
    pub loops: Vec<Label>,
    /// The cases of the innermost `switch`, unless a loop lies between. The default has no value.
    pub cases: Option<Vec<(Option<Typed>, Label)>>,
}

pub(super) struct Builder<'a> {
    pub text: &'a Text,
    pub program: Program,
    pub records: Vec<Record>,
    pub scopes: Vec<Scope<'a>>,
    pub jumps: Jumps<'a>,
    pub labels: usize,
    /// The subscripts so far that index a private array of integers by a variable.
    pub table_lookups: usize,
    /// Whether the declaration that is being lowered has `packed` or `aligned`.
    pub has_layout_attribute: bool,
}

pub(super) fn refuse<T>(construct: &'static str, at: At) -> Lowered<T> {
    Err(Reason::Syntax(construct).at(at))
}

impl Typed {
    pub fn int(value: i128, ty: IntType) -> Self {
        Self { expr: Expr::Int(value, ty), ty: ty.into() }
    }

    /// A value of type `ty` that depends on `operands`, and is not followed.
    pub fn unknown(
        operands: impl IntoIterator<Item = Expr>,
        ty: Type,
        overflow: Overflow,
        cause: Cause,
    ) -> Self {
        let overflow = if ty.is_float() { Overflow::Ends } else { overflow };
        let mut flat = Vec::new();
        for operand in operands {
            match operand {
                Expr::Int(..) => {}
                // Long sums of floats would otherwise be deep.
                Expr::Unknown { operands, .. } if overflow == Overflow::Ends && flat.is_empty() => {
                    flat = operands
                }
                Expr::Unknown { operands, .. } if overflow == Overflow::Ends => {
                    flat.extend(operands)
                }
                operand => flat.push(operand),
            }
        }
        let cause = if ty.is_float() { Reason::Float.at(cause.at) } else { cause };
        let expr = Expr::Unknown { operands: flat, overflow, cause };
        match ty.kind {
            Kind::Int(_) | Kind::Bool | Kind::Pointer(_) => {
                Self { expr: Expr::Convert(Box::new(expr), ty.shape(), cause.at), ty }
            }
            _ => Self { expr, ty },
        }
    }

    /// The same value, once `first` have been evaluated.
    pub fn after(self, mut first: Vec<Expr>) -> Self {
        if first.is_empty() {
            return self;
        }
        first.push(self.expr);
        Self { expr: Expr::Sequence(first), ty: self.ty }
    }
}

impl<'a> Builder<'a> {
    pub fn at<T>(&self, node: &Node<T>) -> At {
        self.text.at(node.span.start)
    }

    pub fn layout(&self, ty: &Type) -> Option<Layout> {
        ty.layout(&self.records, self.program.dialect)
    }

    pub fn len_bytes(&self, ty: &Type) -> Option<u64> {
        self.layout(ty).map(|layout| layout.len_bytes)
    }

    pub fn size_type(&self) -> IntType {
        IntType::unsigned(self.program.dialect.address_bits)
    }

    pub fn scope(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("the program's scope is never left")
    }

    pub fn in_scope<T>(&mut self, lower: impl FnOnce(&mut Self) -> T) -> T {
        self.scopes.push(Scope::default());
        let result = lower(self);
        self.scopes.pop();
        result
    }

    pub fn find(&self, name: &str) -> Option<&Binding> {
        self.scopes.iter().rev().find_map(|scope| scope.names.get(name))
    }

    pub fn new_slot(&mut self, ty: &Type) -> Slot {
        let variable = Variable { shape: ty.shape(), len_bytes: self.len_bytes(ty) };
        self.program.variables.push(variable);
        self.program.variables.len() - 1
    }

    pub fn new_label(&mut self) -> Label {
        self.labels += 1;
        self.labels - 1
    }

    /// Evaluates `value` once, as the last of `first`, and returns a way to use it many times.
    pub fn kept(&mut self, value: Typed, first: &mut Vec<Expr>, at: At) -> Typed {
        if let Expr::Int(..) | Expr::AddressOf(_) = value.expr {
            return value;
        }
        let slot = self.new_slot(&value.ty);
        first.push(Expr::Assign(slot, Box::new(value.expr)));
        Typed { expr: Expr::Variable(slot, at), ty: value.ty }
    }
}
