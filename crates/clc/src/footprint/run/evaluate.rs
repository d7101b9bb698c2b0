//! Evaluates expressions and runs statements.

use super::machine::{Machine, State};
use super::slots::Slots;
use crate::footprint::cause::{At, Cause, Reason};
use crate::footprint::form::{Form, Interval};
use crate::footprint::ir::{
    Expr, IntType, Label, MOST_DEPTH, Overflow, Program, Query, Shape, Statement,
};
use crate::footprint::path::{Path, Symbols};
use crate::footprint::report::{Argument, Footprint, Grid, Report};
use crate::footprint::value::{Base, Trace, Value};

/// The work that one run may do, which takes about 20 ms. The run for any launch is made only once, and may do more.
const MOST_STEPS: usize = 400_000;
const MOST_STEPS_FOR_ANY_LAUNCH: usize = 4 * MOST_STEPS;

impl<'a> Machine<'a> {
    fn new(
        program: &'a Program,
        grid: Option<&'a Grid>,
        args: &'a [Argument<'a>],
        variables: usize,
    ) -> Self {
        Self {
            program,
            grid,
            args,
            takes_every_turn: false,
            symbols: Symbols::new(if grid.is_some() {
                MOST_STEPS
            } else {
                MOST_STEPS_FOR_ANY_LAUNCH
            }),
            state: State { variables: Slots::undefined(variables), path: Path::default() },
            jumped: Default::default(),
            queries: Vec::new(),
            settled: Default::default(),
            distance: None,
            report: Report::default(),
            shows_grouping: false.into(),
            indirect: None,
            failure: None,
            depth: 0,
            open_loops: 0,
            open_functions: vec![program.kernel],
            at: program.at,
        }
    }
}

/// The effects of a launch. With no grid and no arguments, they are those of any launch.
pub(in crate::footprint) fn run(
    program: &Program,
    grid: Option<&Grid>,
    args: &[Argument<'_>],
) -> Result<Report, Cause> {
    let machine = run_kernel(Machine::new(program, grid, args, program.variables.len()));
    let shows_grouping =
        machine.shows_grouping.get() && grid.is_none_or(|grid| grid.local.is_none());
    machine.failure.map_or(Ok(Report { shows_grouping, ..machine.report }), Err)
}

/// The footprints of one work-item, for as many turns of each loop as are certain and the steps allow. They are not a bound.
pub(in crate::footprint) fn run_item(
    program: &Program,
    grid: &Grid,
    args: &[Argument<'_>],
) -> Vec<Footprint> {
    let machine = Machine::new(program, Some(grid), args, program.variables.len());
    run_kernel(Machine { takes_every_turn: true, ..machine }).report.footprints
}

fn run_kernel(mut machine: Machine<'_>) -> Machine<'_> {
    let (program, grid) = (machine.program, machine.grid);
    let kernel = &program.functions[program.kernel];
    machine.report.footprints = vec![Footprint::default(); kernel.params];
    grid.into_iter().for_each(|grid| machine.enter_grid(grid));
    let slots = (0..kernel.params).map(|param| (param, kernel.slots.start + 1 + param));
    for (param, slot) in slots.clone() {
        let value = machine.argument(param, slot);
        machine.set(slot, value);
    }
    machine.run_all(&kernel.body);
    if let Some(at) = machine.indirect {
        // A stored pointer may lead into any argument.
        let is_global =
            |slot: usize| program.variables[slot].shape == Shape::Pointer { is_local: false };
        for (param, _) in slots.filter(|&(_, slot)| is_global(slot)) {
            machine.touch_anywhere(param, Reason::Indirect.at(at));
        }
    }
    machine
}

/// The value of an expression that consists of constants.
pub(in crate::footprint) fn constant_of(program: &Program, expr: &Expr) -> Option<i128> {
    fn is_closed(expr: &Expr) -> bool {
        match expr {
            Expr::Int(..) => true,
            Expr::Convert(inner, ..) | Expr::Truth(inner, _) => is_closed(inner),
            Expr::Binary(_, operands, _) | Expr::Both(operands) => operands.iter().all(is_closed),
            Expr::Choose(operands) => operands.iter().all(is_closed),
            _ => false,
        }
    }
    let mut machine = Machine::new(program, None, &[], 0);
    let Some(Value::Int(form, ty)) = is_closed(expr).then(|| machine.evaluate(expr)) else {
        return None;
    };
    machine.exact(form, ty).as_constant()
}

impl Machine<'_> {
    fn argument(&mut self, param: usize, slot: usize) -> Value {
        let variable = self.program.variables[slot];
        let has_its_size = matches!(self.args.get(param), Some(Argument::Value(bytes)) if variable.len_bytes == Some(bytes.len() as u64));
        let trace = Trace::because(Reason::Loaded(Some(param)).at(self.at));
        match variable.shape {
            Shape::Pointer { is_local: true } => Value::pointer(Base::Local),
            Shape::Pointer { is_local: false } => Value::pointer(Base::Param(param)),
            Shape::Int(ty) if has_its_size => self.given_int(param, 0, ty),
            Shape::Other if has_its_size => Value::Given { param, offset: 0 },
            shape => self.convert(Value::Opaque(trace), shape, None, self.at),
        }
    }

    /// Counts a step, and returns whether the run may take it.
    pub fn may_go_on(&mut self) -> bool {
        self.symbols.spend(1);
        if self.failure.is_some() || self.depth > MOST_DEPTH || self.symbols.is_spent() {
            self.fail(Reason::Limit);
        }
        !self.is_dead()
    }

    /// Code that is not reached still runs, since a jump may lead to a label in it.
    pub fn run_all(&mut self, statements: &[Statement]) {
        self.depth += 1;
        for statement in statements {
            let is_reached = self.may_go_on();
            match statement {
                _ if self.failure.is_some() => break,
                Statement::Expr(expr) => drop(self.evaluate(expr)),
                Statement::If(condition, then, otherwise) => {
                    self.run_if(condition, then, otherwise)
                }
                Statement::Loop(it) if is_reached => self.run_loop(it),
                Statement::Jump(label) if is_reached => self.jump(*label),
                Statement::Label(label) => self.arrive(*label),
                Statement::Loop(_) | Statement::Jump(_) => {}
            }
        }
        self.depth -= 1;
    }

    // The functions that are never inlined would enlarge the frames of the recursion.
    #[inline(never)]
    fn run_if(&mut self, condition: &Expr, then: &[Statement], otherwise: &[Statement]) {
        let truth = self.condition(condition);
        let [then, otherwise] = [then, otherwise].map(|statements| {
            |this: &mut Self| {
                this.run_all(statements);
                Value::Undefined
            }
        });
        self.branch(&truth, then, otherwise);
    }

    #[inline(never)]
    fn jump(&mut self, label: Label) {
        self.arrive(label);
        let state = self.take_state();
        self.symbols.spend(state.path.size() / 2);
        self.jumped.insert(label, state);
    }

    /// Joins the states that have jumped to a label.
    #[inline(never)]
    pub fn arrive(&mut self, label: Label) {
        if let Some(state) = self.jumped.remove(&label) {
            self.join(state);
        }
    }

    /// Evaluates an expression that is 0 or 1.
    pub fn condition(&mut self, expr: &Expr) -> Form {
        self.int(expr, self.at).0
    }

    fn int(&mut self, expr: &Expr, at: At) -> (Form, IntType) {
        match self.evaluate(expr) {
            Value::Int(form, ty) => (form, ty),
            _ if self.is_dead() => (0.into(), IntType::INT),
            _ => (self.undefined(IntType::INT, &[], at), IntType::INT),
        }
    }

    fn evaluate(&mut self, expr: &Expr) -> Value {
        if !self.may_go_on() {
            return Value::Undefined;
        }
        self.depth += 1;
        let value = self.evaluate_reached(expr);
        self.depth -= 1;
        value
    }

    /// Evaluates two operands. `None` if they end the path.
    fn evaluate_pair(&mut self, [a, b]: &[Expr; 2], at: At) -> Option<[Value; 2]> {
        let values = [self.evaluate(a), self.evaluate(b)];
        self.at = at;
        (!self.is_dead()).then_some(values)
    }

    fn evaluate_reached(&mut self, expr: &Expr) -> Value {
        match expr {
            Expr::Int(value, ty) => Value::Int((*value).into(), *ty),
            Expr::Undefined => Value::Undefined,
            Expr::Unknown { operands, overflow, cause } => {
                self.unknown(operands, *overflow, *cause)
            }
            Expr::Variable(slot, at) => {
                let (value, shape) =
                    (self.state.variables[*slot].clone(), self.program.variables[*slot].shape);
                self.convert(value, shape, None, *at)
            }
            Expr::Assign(slot, value) => {
                let value = self.evaluate(value);
                self.set(*slot, value.clone());
                value
            }
            Expr::AddressOf(slot) => Value::pointer(Base::Variable(*slot)),
            Expr::LocalMemory => Value::pointer(Base::Local),
            Expr::ProgramMemory => Value::pointer(Base::Program),
            Expr::Convert(value, shape, at) => {
                let value = self.evaluate(value);
                self.at = *at;
                self.convert(value, *shape, None, *at)
            }
            Expr::Binary(operator, operands, at) => {
                let operands = [self.int(&operands[0], *at), self.int(&operands[1], *at)];
                self.at = *at;
                if self.is_dead() {
                    Value::Undefined
                } else {
                    self.binary(*operator, operands, *at)
                }
            }
            Expr::Relate(operator, operands, at) => {
                let operands = self.evaluate_pair(operands, *at);
                operands.map_or(Value::Undefined, |[a, b]| self.relate(*operator, a, b, *at))
            }
            Expr::Truth(value, at) => {
                let value = self.evaluate(value);
                Value::truth(self.truth(value, *at))
            }
            Expr::Both(operands) => self.evaluate_both(operands),
            Expr::Choose(operands) => {
                let [condition, then, otherwise] = &**operands;
                let truth = self.condition(condition);
                self.branch(&truth, |this| this.evaluate(then), |this| this.evaluate(otherwise))
            }
            Expr::Sequence(all) => all.iter().fold(Value::Undefined, |_, expr| self.evaluate(expr)),
            Expr::Offset(operands, scale, at) => {
                let operands = self.evaluate_pair(operands, *at);
                operands.map_or(Value::Undefined, |[pointer, index]| {
                    self.offset(pointer, index, *scale, *at)
                })
            }
            Expr::Load(pointer, access) => {
                let pointer = self.evaluate(pointer);
                self.at = access.at;
                let loaded =
                    if self.is_dead() { Value::Undefined } else { self.load(pointer, access) };
                self.convert(loaded, access.shape, None, access.at)
            }
            Expr::Store(operands, access) => {
                let (value, pointer) = (self.evaluate(&operands[1]), self.evaluate(&operands[0]));
                self.at = access.at;
                if !self.is_dead() {
                    self.store(pointer, &value, access);
                }
                value
            }
            Expr::Compose(parts) => {
                parts.iter().fold(Value::Opaque(Trace::default()), |whole, (bytes, part)| {
                    let part = self.evaluate(part);
                    self.with_part(whole, bytes.clone(), part)
                })
            }
            Expr::Extract(whole, offset, access) => {
                let (whole, bytes) = (self.evaluate(whole), offset.zip(access.len_bytes));
                self.extract(whole, None, bytes.map(|(start, len)| start..start + len), access)
            }
            Expr::Call(function, args, at) => self.call(*function, args, *at),
            Expr::Query(query, dimension, at) => {
                let (dimension, ty) = self.int(dimension, *at);
                let dimension = self.exact(dimension, ty);
                let bits = if *query == Query::Dimensions {
                    32
                } else {
                    self.program.dialect.address_bits
                };
                Value::Int(
                    self.query(*query, &dimension, IntType::unsigned(bits)),
                    IntType::unsigned(bits),
                )
            }
            Expr::Below(count) => {
                let (count, ty) = self.int(count, self.at);
                let count = self.exact(count, ty);
                Value::Int(
                    self.derived(Interval::new(0, (self.tight(&count).high - 1).max(0)), &[&count]),
                    ty,
                )
            }
            Expr::Collective => {
                self.shows_grouping.set(true);
                Value::Undefined
            }
        }
    }

    #[inline(never)]
    fn unknown(&mut self, operands: &[Expr], overflow: Overflow, cause: Cause) -> Value {
        let mut trace = Trace::default();
        for operand in operands {
            let value = self.evaluate(operand);
            trace.add(&self.blurred(&value));
        }
        match overflow {
            Overflow::Ends => trace.is_wild = false,
            Overflow::Passes => {}
            Overflow::MayHappen => trace.is_wild = true,
        }
        if trace.cause.is_none() || cause.reason == Reason::Float {
            trace.cause = Some(cause);
        }
        Value::Opaque(trace)
    }

    #[inline(never)]
    fn evaluate_both(&mut self, [first, second]: &[Expr; 2]) -> Value {
        let (first, mut truth) = (self.condition(first), Form::from(0));
        let then = |this: &mut Self| {
            truth = this.condition(second);
            Value::Undefined
        };
        self.branch(&first, then, |_| Value::Undefined);
        Value::truth(self.both(first, truth))
    }

    #[inline(never)]
    fn call(&mut self, id: usize, args: &[Expr], at: At) -> Value {
        let values = Vec::from_iter(args.iter().map(|arg| self.evaluate(arg)));
        self.at = at;
        if self.open_functions.contains(&id) {
            self.fail(Reason::Syntax("a recursive call"));
        }
        if self.is_dead() {
            return Value::Undefined;
        }
        let function = &self.program.functions[id];
        let result = function.slots.start;
        (result + 1..).zip(values).for_each(|(slot, value)| self.set(slot, value));
        self.open_functions.push(id);
        self.run_all(&function.body);
        self.open_functions.pop();
        let value = self.state.variables[result].clone();
        self.clear(function.slots.clone());
        self.convert(value, self.program.variables[result].shape, None, at)
    }
}
