//! The state of a run, and how the states of two branches are joined.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;

use super::slots::Slots;
use crate::footprint::cause::{At, Cause, Reason};
use crate::footprint::form::{Form, Interval, Symbol};
use crate::footprint::ir::{IntType, Label, Program, Query, Slot};
use crate::footprint::path::{Path, Symbols};
use crate::footprint::report::{Argument, Grid, Report};
use crate::footprint::value::{Base, Block, Target, Trace, Value};

/// The values and the facts at one point of the kernel.
#[derive(Clone)]
pub(super) struct State {
    pub variables: Slots,
    pub path: Path,
}

/// A guess at the values that a variable has at the head of a loop.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Guess {
    /// The variable changes by this much in each turn.
    Stride(i128),
    /// The variable stays in a range, which may be enlarged once.
    Within {
        range: Interval,
        may_grow: bool,
    },
    /// The variable never gets smaller than its starting value.
    Rising,
    Falling,
    Any(Trace),
}

/// Sorted by slot.
pub(super) type Guesses = Vec<(Slot, Guess)>;

pub(super) struct Machine<'a> {
    pub program: &'a Program,
    /// `None` stands for any grid.
    pub grid: Option<&'a Grid>,
    pub args: &'a [Argument<'a>],
    /// Whether loops run turn by turn, which is exact but leaves out the turns that are not certain.
    pub takes_every_turn: bool,
    pub symbols: Symbols,
    pub state: State,
    /// The states that have jumped to each label.
    pub jumped: HashMap<Label, State>,
    /// The answers of the work-item functions so far, with their dimensions.
    pub queries: Vec<(Query, usize, Form)>,
    /// The guesses that held for each inner loop at its last visit.
    pub settled: HashMap<Label, Guesses>,
    /// The difference between the sides of the first `==` or `!=` in a loop's condition, which only guides a guess.
    pub distance: Option<Form>,
    pub report: Report,
    pub shows_grouping: Cell<bool>,
    /// The first place that follows a pointer from memory.
    pub indirect: Option<At>,
    pub failure: Option<Cause>,
    pub depth: usize,
    pub open_loops: usize,
    pub open_functions: Vec<usize>,
    /// The last place that was reached, for messages.
    pub at: At,
}

impl Machine<'_> {
    pub fn is_dead(&self) -> bool {
        self.state.path.is_dead
    }

    /// Ends the run with no result.
    pub fn fail(&mut self, reason: Reason) {
        self.failure.get_or_insert(reason.at(self.at));
        self.state.path.is_dead = true;
    }

    pub fn address_type(&self) -> IntType {
        IntType::signed(self.program.dialect.address_bits)
    }

    pub fn set(&mut self, slot: Slot, value: Value) {
        if self.state.variables.is_shared() {
            self.symbols.spend(self.state.variables.len() / 8);
        }
        self.state.variables.set(slot, value);
    }

    pub fn clear(&mut self, slots: Range<Slot>) {
        self.symbols.spend(slots.len() / 8);
        for slot in slots {
            if self.state.variables[slot] != Value::Undefined {
                self.set(slot, Value::Undefined);
            }
        }
    }

    pub fn rough(&self, form: &Form) -> Interval {
        self.state.path.rough(&self.symbols, form)
    }

    pub fn tight(&self, form: &Form) -> Interval {
        match form.as_constant() {
            Some(value) => Interval::point(value),
            None => self.state.path.tight(&self.symbols, form),
        }
    }

    /// Whether a form is known to lie in `range`. The facts are consulted only if they are needed.
    pub fn is_within(&self, form: &Form, range: Interval) -> bool {
        range.contains(self.rough(form)) || range.contains(self.tight(form))
    }

    pub fn assume(&mut self, form: &Form, range: Interval) {
        self.state.path.assume(&self.symbols, form, range);
    }

    /// A new value somewhere in `range`.
    pub fn fresh(&mut self, range: Interval, trace: Trace) -> Form {
        match range.as_point() {
            Some(value) if trace == Trace::default() => value.into(),
            _ => Form::of(self.symbols.add(range, trace)),
        }
    }

    /// The trace of a form that something other than linear arithmetic is about to use.
    pub fn trace_of(&self, forms: &[&Form]) -> Trace {
        let mut trace = Trace::default();
        for term in forms.iter().flat_map(|form| form.terms()) {
            let meaning = self.symbols.get(term.symbol);
            self.symbols.spend(meaning.trace.bases.len());
            trace.add(&meaning.trace);
            self.shows_grouping.set(self.shows_grouping.get() || meaning.shows_grouping);
        }
        trace
    }

    /// All that is left of a value once it is no longer followed.
    pub fn blurred(&self, value: &Value) -> Trace {
        match value {
            Value::Undefined => Trace::default(),
            Value::Int(form, _) => self.trace_of(&[form]),
            Value::Pointer(targets) => {
                self.symbols.spend(targets.len());
                let mut trace = Trace::because(Reason::Address.at(self.at));
                for Target { base, offset } in targets.iter() {
                    trace.add(&self.trace_of(&[offset]));
                    trace.add_base(*base);
                }
                trace
            }
            Value::Given { param, .. } => Trace::because(Reason::Loaded(Some(*param)).at(self.at)),
            Value::Block(block) => {
                block.cells.iter().fold(block.rest.clone(), |mut all, (_, it)| {
                    self.symbols.spend(1);
                    all.add(&self.blurred(it));
                    all
                })
            }
            Value::Opaque(trace) => {
                self.symbols.spend(trace.bases.len());
                trace.clone()
            }
        }
    }

    /// Takes the present state, and leaves a dead one.
    pub fn take_state(&mut self) -> State {
        let path = std::mem::replace(&mut self.state.path, Path::dead());
        State { variables: self.state.variables.clone(), path }
    }

    /// Runs `then` where `truth` is 1 and `otherwise` where it is 0, and joins the results.
    pub fn branch(
        &mut self,
        truth: &Form,
        then: impl FnOnce(&mut Self) -> Value,
        otherwise: impl FnOnce(&mut Self) -> Value,
    ) -> Value {
        let before = self.state.clone();
        self.assume(truth, Interval::point(1));
        let first_value = then(self);
        let first = std::mem::replace(&mut self.state, before);
        self.assume(truth, Interval::point(0));
        let second_value = otherwise(self);
        self.join_with(first, first_value, second_value)
    }

    pub fn join(&mut self, other: State) {
        self.join_with(other, Value::Undefined, Value::Undefined);
    }

    /// Joins another state into the present one, and `theirs` with `ours`.
    fn join_with(&mut self, other: State, theirs: Value, ours: Value) -> Value {
        if other.path.is_dead {
            return ours;
        } else if self.is_dead() {
            self.state = other;
            return theirs;
        }
        let mut bounds = Vec::new();
        if !self.state.variables.is_same_as(&other.variables) {
            self.symbols.spend(other.variables.len() / 8);
            for slot in other.variables.differences(&self.state.variables) {
                let theirs = &other.variables[slot];
                if *theirs != Value::Undefined {
                    let ours = self.state.variables[slot].clone();
                    let joined = self.either(&ours, theirs, &other.path, &mut bounds);
                    self.set(slot, joined);
                }
            }
        }
        let value = self.either(&ours, &theirs, &other.path, &mut bounds);
        self.state.path.join(&self.symbols, other.path);
        bounds.into_iter().for_each(|(form, range)| self.assume(&form, range));
        value
    }

    /// A value that stands for `ours`, and for `theirs` on `path`. `bounds` gets facts that hold after the join.
    pub fn either(
        &mut self,
        ours: &Value,
        theirs: &Value,
        path: &Path,
        bounds: &mut Vec<(Form, Interval)>,
    ) -> Value {
        match (ours, theirs) {
            _ if ours == theirs => ours.clone(),
            // Reading a variable that was not set is undefined, so only the other branch counts.
            (Value::Undefined, only) | (only, Value::Undefined) => only.clone(),
            (Value::Int(a, ty), Value::Int(b, other)) if ty == other => {
                Value::Int(self.either_form(a, b, path, bounds), *ty)
            }
            (Value::Pointer(ours), Value::Pointer(theirs)) => {
                self.symbols.spend(ours.len() * theirs.len() / 8);
                let mut all = ours.to_vec();
                for target in theirs.iter() {
                    // Where the pointer may have another base, its offset has no value to state facts about.
                    let mut dropped = Vec::new();
                    let bounds =
                        if ours.len() + theirs.len() == 2 { &mut *bounds } else { &mut dropped };
                    match all.iter_mut().find(|it| it.base == target.base) {
                        Some(it) => {
                            it.offset = self.either_form(&it.offset, &target.offset, path, bounds)
                        }
                        None => all.push(target.clone()),
                    }
                }
                Value::Pointer(all.into())
            }
            (Value::Block(a), Value::Block(b))
                if a.cells.iter().map(|it| &it.0).eq(b.cells.iter().map(|it| &it.0)) =>
            {
                let cells = a.cells.iter().zip(&b.cells);
                let cells =
                    cells.map(|(a, b)| (a.0.clone(), self.either(&a.1, &b.1, path, bounds)));
                let (cells, mut rest) = (cells.collect(), a.rest.clone());
                rest.add(&b.rest);
                Block { cells, rest }.into()
            }
            _ => {
                let mut trace = self.blurred(ours);
                trace.add(&self.blurred(theirs));
                Value::Opaque(trace)
            }
        }
    }

    /// The terms that both forms share, plus a new symbol for the rest.
    fn either_form(
        &mut self,
        ours: &Form,
        theirs: &Form,
        path: &Path,
        bounds: &mut Vec<(Form, Interval)>,
    ) -> Form {
        if ours == theirs {
            return ours.clone();
        }
        let hull =
            |this: &Self, a: &Form, b: &Form| this.tight(a).hull(path.tight(&this.symbols, b));
        let shared = ours.only(|term| theirs.factor_of(term.symbol) == term.factor);
        let (a, b) = (ours.minus(&shared), theirs.minus(&shared));
        let mut trace = self.trace_of(&[&a, &b]);
        for side in [ours, theirs].map(|it| self.trace_of(&[it])) {
            // A number that stands in for an address may be one that the host has stored.
            if let (Some(Cause { reason: Reason::Loaded(param), .. }), []) =
                (side.cause, &side.bases[..])
                && !trace.bases.is_empty()
            {
                trace.add_base(Base::Stored { param, member: None });
            }
        }
        let rest = self.fresh(hull(self, &a, &b), trace);
        let joined = shared.plus(&rest);
        if !shared.terms().is_empty() {
            bounds.push((joined.clone(), hull(self, ours, theirs)));
        }
        joined
    }

    /// A pointer to any byte of the memory whose addresses are in `trace`. With none, the pointer came from the host.
    pub fn pointer_from(
        &mut self,
        trace: Trace,
        is_local: bool,
        member: Option<usize>,
        at: At,
    ) -> Value {
        let mut bases = trace.bases;
        let cause = trace.cause.filter(|it| it.reason != Reason::Float);
        if is_local {
            bases = vec![Base::Local];
        } else if bases.is_empty() {
            let param = match cause {
                Some(Cause { reason: Reason::Loaded(param), .. }) => param,
                _ => None,
            };
            bases.push(Base::Stored { param, member });
        }
        if !bases.contains(&Base::Null) {
            bases.push(Base::Null);
        }
        let cause = cause.unwrap_or(Reason::Address.at(at));
        let offset = self.fresh(self.address_type().range(), Trace::wild(cause));
        Value::Pointer(
            bases.into_iter().map(|base| Target { base, offset: offset.clone() }).collect(),
        )
    }

    /// The newest symbol so far, plus one.
    pub fn next_symbol(&self) -> Symbol {
        self.symbols.all.len() as Symbol
    }
}
