//! Lowers functions and their statements. Every jump goes forward, so a `goto` that goes back becomes a loop.

use lang_c::ast::{
    self, BlockItem, DerivedDeclarator, Expression, ExternalDeclaration, ForInitializer,
    FunctionDefinition, LabeledStatement, SwitchStatement, TranslationUnit,
};
use lang_c::span::Node;

use super::builder::{Binding, Builder, Jumps, Lowered, Scope, Typed, refuse};
use crate::footprint::cause::{At, Reason};
use crate::footprint::ir::{
    Dialect, Expr, Function, IntType, Label, Loop, MOST_DEPTH, Operator, Program, Statement, fit,
};
use crate::footprint::syntax::Text;
use crate::footprint::types::{Kind, Type};

type Statements = Vec<Statement>;

/// A function's definition, with the names and the types of its parameters, and the type of its result.
type Header<'a> = (&'a Node<FunctionDefinition>, Vec<(Option<&'a str>, Type)>, Type);

pub(in crate::footprint) fn lower(
    unit: &TranslationUnit,
    text: &Text,
    kernel: &str,
    dialect: Dialect,
) -> Lowered<Program> {
    let mut builder = Builder {
        text,
        program: Program {
            dialect,
            functions: Vec::new(),
            kernel: 0,
            variables: Vec::new(),
            at: 0,
            members: Vec::new(),
            allows_uneven_groups: false,
            unknown_query: None,
        },
        records: Vec::new(),
        scopes: vec![Scope::default()],
        jumps: Jumps::default(),
        labels: 0,
        table_lookups: 0,
        has_layout_attribute: false,
    };
    let mut headers = Vec::new();
    for item in unit.0.iter().filter(|item| !text.is_prelude(item.span.start)) {
        match &item.node {
            ExternalDeclaration::Declaration(it) => builder.declaration(it, &mut Vec::new())?,
            ExternalDeclaration::FunctionDefinition(it) => {
                headers.push(builder.header(it, headers.len())?)
            }
            ExternalDeclaration::StaticAssert(_) => {}
        }
    }
    let starts = Vec::from_iter(headers.iter().map(|(definition, ..)| builder.at(definition)));
    for header in headers {
        let function = builder.in_scope(|builder| builder.function(header))?;
        builder.program.functions.push(function);
    }
    let Some(&Binding::Function { id, .. }) = builder.find(kernel) else {
        return refuse("a kernel whose definition was not recognised", text.at(text.text.len()));
    };
    Ok(Program { kernel: id, at: starts[id], ..builder.program })
}

impl<'a> Builder<'a> {
    fn header(
        &mut self,
        definition: &'a Node<FunctionDefinition>,
        id: usize,
    ) -> Lowered<Header<'a>> {
        let (FunctionDefinition { specifiers, declarator, .. }, at) =
            (&definition.node, self.at(definition));
        // A struct may be defined in the type of the result.
        self.has_layout_attribute =
            self.text.has_layout_attribute(definition.span.start..declarator.span.end);
        let base = self.declared_type(specifiers, at)?;
        let list = match declarator.node.derived.last().map(|it| &it.node) {
            Some(DerivedDeclarator::Function(list)) => &list.node.parameters[..],
            Some(DerivedDeclarator::KRFunction(names)) if names.is_empty() => &[],
            _ => return refuse("an unusual function definition", at),
        };
        let (Some(name), result) = self.declared(base, Some(declarator))? else {
            return refuse("a function with no name", at);
        };
        let mut params = Vec::new();
        for param in list {
            let base = self.declared_type(&param.node.specifiers, at)?;
            let (name, ty) = self.declared(base, param.node.declarator.as_ref())?;
            if !matches!(ty.kind, Kind::Void) {
                params.push((name, ty.decayed()));
            }
        }
        self.has_layout_attribute = false;
        let types = params.iter().map(|(_, ty)| ty.clone()).collect();
        let binding = Binding::Function { id, params: types, result: result.clone() };
        if self.scope().names.insert(name, binding).is_some() {
            return refuse("an overloaded function", at);
        }
        Ok((definition, params, result))
    }

    fn function(&mut self, (definition, params, result): Header<'a>) -> Lowered<Function> {
        let (first, end, count) = (self.new_slot(&result), self.new_label(), params.len());
        for (name, ty) in params {
            let slot = self.new_slot(&ty);
            self.scope().names.extend(name.map(|name| (name, Binding::Variable(slot, ty))));
        }
        self.jumps = Jumps { on_return: Some((end, first, result)), ..Jumps::default() };
        let mut body = self.statements(&definition.node.statement)?;
        body.push(Statement::Label(end));
        if !fit(&body, MOST_DEPTH) {
            return Err(Reason::Limit.at(self.at(definition)));
        }
        Ok(Function { slots: first..self.program.variables.len(), params: count, body })
    }

    fn statements(&mut self, statement: &'a Node<ast::Statement>) -> Lowered<Statements> {
        let mut out = Vec::new();
        self.statement(statement, &mut out).map(|()| out)
    }

    fn statement(&mut self, node: &'a Node<ast::Statement>, out: &mut Statements) -> Lowered<()> {
        use ast::Statement as S;
        let at = self.at(node);
        let jump = |target: Option<Label>| {
            target.map_or(refuse("a jump that vaddr does not follow", at), |it| {
                Ok(Statement::Jump(it))
            })
        };
        match &node.node {
            S::Compound(items) => self.in_scope(|it| it.block(items, node.span.end, out))?,
            S::Expression(None) => {}
            S::Expression(Some(it)) => out.push(Statement::Expr(self.effect(it)?)),
            S::If(it) => {
                let condition = self.condition(Some(&it.node.condition))?;
                let then = self.statements(&it.node.then_statement)?;
                let otherwise = it.node.else_statement.as_ref().map(|it| self.statements(it));
                out.push(Statement::If(
                    condition,
                    then,
                    otherwise.transpose()?.unwrap_or_default(),
                ));
            }
            S::While(it) => {
                self.written_loop(Some(&it.node.expression), &it.node.statement, None, false, out)?
            }
            S::DoWhile(it) => {
                self.written_loop(Some(&it.node.expression), &it.node.statement, None, true, out)?
            }
            S::For(it) => self.in_scope(|this| {
                let ast::ForStatement { initializer, condition, step, statement } = &it.node;
                match &initializer.node {
                    ForInitializer::Declaration(it) => this.declaration(it, out)?,
                    ForInitializer::Expression(it) => out.push(Statement::Expr(this.effect(it)?)),
                    ForInitializer::Empty | ForInitializer::StaticAssert(_) => {}
                }
                this.written_loop(condition.as_deref(), statement, step.as_deref(), false, out)
            })?,
            S::Switch(it) => self.switch(&it.node, at, out)?,
            S::Labeled(it) => {
                out.push(Statement::Label(self.label(&it.node, at)?));
                self.statement(&it.node.statement, out)?;
            }
            S::Goto(name) => out.push(jump(self.goto(&name.node.name))?),
            S::Break => out.push(jump(self.jumps.on_break)?),
            S::Continue => out.push(jump(self.jumps.on_continue)?),
            S::Return(value) => {
                let (end, slot, ty) = self.jumps.on_return.clone().expect("it is in a function");
                if let Some(value) = value {
                    let value = self.value(value)?;
                    let value = Box::new(self.converted(value, &ty, at).expr);
                    out.push(Statement::Expr(Expr::Assign(slot, value)));
                }
                out.push(Statement::Jump(end));
            }
            S::Asm(_) => return refuse("assembly", at),
        }
        Ok(())
    }

    /// Lowers the items of a block, which ends at the offset `end`.
    fn block(
        &mut self,
        items: &'a [Node<BlockItem>],
        end: usize,
        out: &mut Statements,
    ) -> Lowered<()> {
        for (index, item) in items.iter().enumerate() {
            let statement = match &item.node {
                BlockItem::Statement(statement) => statement,
                BlockItem::Declaration(declaration) => {
                    self.declaration(declaration, out)?;
                    continue;
                }
                BlockItem::StaticAssert(_) => continue,
            };
            let ast::Statement::Labeled(Node { node: labeled, .. }) = &statement.node else {
                self.statement(statement, out)?;
                continue;
            };
            match &labeled.label.node {
                ast::Label::Identifier(Node { node: ast::Identifier { name }, .. })
                    if self.text.goes_to(name, item.span.start..end) =>
                {
                    let at = self.at(item);
                    out.push(Statement::Label(self.label(labeled, at)?));
                    return self.in_loop(None, false, at, out, |this, [next, last], body| {
                        this.jumps.passed.insert(name, Some(next));
                        this.statement(&labeled.statement, body)?;
                        this.block(&items[index + 1..], end, body)?;
                        this.jumps.passed.insert(name, None);
                        body.extend([Statement::Jump(last), Statement::Label(next)]);
                        Ok(())
                    });
                }
                _ => self.statement(statement, out)?,
            }
        }
        Ok(())
    }

    fn condition(&mut self, condition: Option<&'a Node<Expression>>) -> Lowered<Expr> {
        let Some(condition) = condition else { return Ok(Expr::Int(1, IntType::INT)) };
        Ok(Expr::Truth(Box::new(self.value(condition)?.expr), self.at(condition)))
    }

    fn written_loop(
        &mut self,
        condition: Option<&'a Node<Expression>>,
        statement: &'a Node<ast::Statement>,
        step: Option<&'a Node<Expression>>,
        starts_with_body: bool,
        out: &mut Statements,
    ) -> Lowered<()> {
        let at = condition.map_or(self.at(statement), |it| self.at(it));
        self.in_loop(condition, starts_with_body, at, out, |this, [next, end], body| {
            let outer = (this.jumps.on_continue.replace(next), this.jumps.on_break.replace(end));
            this.statement(statement, body)?;
            (this.jumps.on_continue, this.jumps.on_break) = outer;
            body.push(Statement::Label(next));
            body.extend(step.map(|step| this.effect(step)).transpose()?.map(Statement::Expr));
            Ok(())
        })
    }

    /// Adds a loop. `lower` fills its body, and gets labels for its next turn and for its end.
    fn in_loop(
        &mut self,
        condition: Option<&'a Node<Expression>>,
        starts_with_body: bool,
        at: At,
        out: &mut Statements,
        lower: impl FnOnce(&mut Self, [Label; 2], &mut Statements) -> Lowered<()>,
    ) -> Lowered<()> {
        let (first, lookups) = (self.program.variables.len(), self.table_lookups);
        let (next, end, mut body) = (self.new_label(), self.new_label(), Vec::new());
        let (condition, cases) = (self.condition(condition)?, self.jumps.cases.take());
        self.jumps.loops.push(end);
        lower(self, [next, end], &mut body)?;
        self.jumps.loops.pop();
        self.jumps.cases = cases;
        // The variables after a label keep their values when a `goto` goes back to it.
        let is_goto =
            matches!(body[..], [.., Statement::Jump(last), Statement::Label(_)] if last == end);
        let slots = first..if is_goto { first } else { self.program.variables.len() };
        let indexes_table = self.table_lookups > lookups;
        let lowered = Loop { starts_with_body, condition, body, end, slots, indexes_table, at };
        out.push(Statement::Loop(Box::new(lowered)));
        Ok(())
    }

    fn switch(&mut self, switch: &'a SwitchStatement, at: At, out: &mut Statements) -> Lowered<()> {
        let (value, mut first, end) =
            (self.value(&switch.expression)?, Vec::new(), self.new_label());
        let value = self.promoted(value, at);
        let value = self.kept(value, &mut first, at);
        let outer = (self.jumps.cases.replace(Vec::new()), self.jumps.on_break.replace(end));
        let body = self.statements(&switch.statement)?;
        let cases = self.jumps.cases.take().unwrap_or_default();
        (self.jumps.cases, self.jumps.on_break) = outer;

        out.extend(first.into_iter().map(Statement::Expr));
        let mut default = end;
        for (case, label) in cases {
            let Some(case) = case else {
                default = label;
                continue;
            };
            let case: Typed = self.converted(case, &value.ty, at);
            let is_equal = self.binary(Operator::Equal, value.clone(), case, at).expr;
            let condition = Expr::Truth(Box::new(is_equal), at);
            out.push(Statement::If(condition, vec![Statement::Jump(label)], Vec::new()));
        }
        out.push(Statement::Jump(default));
        out.extend(body);
        out.push(Statement::Label(end));
        Ok(())
    }

    fn label(&mut self, labeled: &'a LabeledStatement, at: At) -> Lowered<Label> {
        let value = match &labeled.label.node {
            ast::Label::Identifier(name) => {
                self.jumps.passed.insert(&name.node.name, None);
                let Some((label, sources)) = self.jumps.named.remove(name.node.name.as_str())
                else {
                    return Ok(self.new_label());
                };
                if sources.iter().all(|loops| loops.starts_with(&self.jumps.loops)) {
                    return Ok(label);
                }
                return refuse("a jump into a loop", at);
            }
            ast::Label::Case(value) => Some(self.value(value)?),
            ast::Label::Default => None,
            ast::Label::CaseRange(_) => return refuse("a range of cases", at),
        };
        let label = self.new_label();
        let Some(cases) = &mut self.jumps.cases else { return refuse("a jump into a loop", at) };
        cases.push((value, label));
        Ok(label)
    }

    /// The target of a `goto`. `None` if it goes back into a block that has ended.
    fn goto(&mut self, name: &'a str) -> Option<Label> {
        if let Some(&next_turn) = self.jumps.passed.get(name) {
            return next_turn;
        }
        let unused = self.new_label();
        let (label, sources) = self.jumps.named.entry(name).or_insert((unused, Vec::new()));
        sources.push(self.jumps.loops.clone());
        Some(*label)
    }
}
