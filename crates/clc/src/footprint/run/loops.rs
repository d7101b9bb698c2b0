//! Finds the values that variables have at the head of a loop.
//!
//! The first turn runs as it is, and shows how each variable changes. From that comes a guess for all turns, such as
//! `start + stride * turn`. One more turn on the guessed values either proves every guess by induction, or weakens
//! some. So a wrong guess costs time and precision, and never soundness.

use super::machine::{Guess, Guesses, Machine, State};
use crate::footprint::cause::Reason;
use crate::footprint::form::{Form, Interval, Symbol};
use crate::footprint::ir::{IntType, Loop, Slot};
use crate::footprint::value::{Base, Target, Trace, Value};

/// A loop whose variables follow no stride runs turn by turn, up to this many.
const MOST_UNROLLED: usize = 9;

/// A loop takes as much more stack than another statement as this many levels do.
const EXTRA_DEPTH: usize = 2;

/// More turns than any loop can take, and more than any variable can change by.
const ENDLESS: Interval = Interval::new(0, 1 << 64);

/// An integer, or the offset of a pointer with one target.
struct Position {
    form: Form,
    ty: IntType,
    base: Option<Base>,
}

impl Position {
    fn with(&self, form: Form) -> Value {
        match self.base {
            Some(base) => Value::Pointer([Target { base, offset: form }].into()),
            None => Value::Int(form, self.ty),
        }
    }
}

/// The state in which one turn left the loop, and the [`Machine::distance`] of its condition.
struct Turn {
    exit: State,
    distance: Option<Form>,
}

/// For a loop that ends on `!=`, the number of turns that the distances of its first two tests suggest.
fn trips(first: Option<Form>, second: Option<Form>, first_symbol: Symbol) -> Option<Form> {
    let first = first?;
    let step = first.minus(&second?).as_constant().filter(|step| *step != 0)?;
    let divides = first.constant % step == 0 && first.stride() % step == 0;
    let is_fixed = first.terms().iter().all(|term| term.symbol < first_symbol);
    (divides && is_fixed).then(|| first.divided(step))
}

impl Machine<'_> {
    #[inline(never)]
    pub fn run_loop(&mut self, it: &Loop) {
        self.depth += EXTRA_DEPTH;
        self.open_loops += 1;
        let mut exits = Vec::new();
        if it.starts_with_body {
            self.run_body(it);
            exits.extend(self.jumped.remove(&it.end));
        }
        match self.settled.remove(&it.end) {
            _ if self.takes_every_turn => self.run_certain_turns(it, &mut exits),
            Some(guesses) => exits.push(self.settle(it, guesses, None)),
            None => self.run_first_turns(it, &mut exits),
        }
        self.state.path.is_dead = true;
        exits.into_iter().for_each(|exit| self.join(exit));
        self.open_loops -= 1;
        self.depth -= EXTRA_DEPTH;
        if self.open_loops == 0 {
            self.settled.clear();
        }
    }

    fn run_body(&mut self, it: &Loop) {
        self.run_all(&it.body);
        self.clear(it.slots.clone());
    }

    /// Evaluates a loop's condition, and returns its [`Machine::distance`] too.
    fn test_loop(&mut self, it: &Loop) -> (Form, Option<Form>) {
        (self.at, self.distance) = (it.at, None);
        (self.condition(&it.condition), self.distance.take())
    }

    /// Leaves the state at the head of the next turn.
    fn run_turn(&mut self, it: &Loop) -> Turn {
        let (truth, distance) = self.test_loop(it);
        let before = self.state.clone();
        self.assume(&truth, Interval::point(1));
        self.run_body(it);
        let next = std::mem::replace(&mut self.state, before);
        self.assume(&truth, Interval::point(0));
        self.arrive(it.end);
        self.at = it.at;
        Turn { exit: std::mem::replace(&mut self.state, next), distance }
    }

    fn run_certain_turns(&mut self, it: &Loop, exits: &mut Vec<State>) {
        while !self.is_dead() {
            let exit = self.run_turn(it).exit;
            if !exit.path.is_dead {
                return exits.push(exit);
            }
        }
    }

    fn run_first_turns(&mut self, it: &Loop, exits: &mut Vec<State>) {
        let mut is_unrolling = false;
        for turns in 1.. {
            let (entry, first_symbol) = (self.state.clone(), self.next_symbol());
            let turn = self.run_turn(it);
            let next = self.state.clone();
            let (truth, distance) = self.test_loop(it);
            if self.is_dead() || truth == 0.into() {
                return exits.extend([turn.exit, self.take_state()]);
            }
            self.state = next;
            let mut guesses = Guesses::new();
            self.weaken(it, &mut guesses, &entry, &entry);
            is_unrolling |= it.indexes_table
                || guesses.iter().any(|(slot, guess)| self.is_irregular(*slot, guess, &entry));
            let has_time = self.symbols.spend(0) < self.symbols.most_steps / 8;
            if is_unrolling
                && self.grid.is_some()
                && truth == 1.into()
                && turns < MOST_UNROLLED
                && has_time
            {
                exits.push(turn.exit);
                continue;
            }
            let trips = trips(turn.distance, distance, first_symbol);
            self.state = entry;
            return exits.push(self.settle(it, guesses, trips));
        }
    }

    /// Whether a variable gets a known value in each turn that no stride describes.
    fn is_irregular(&self, slot: Slot, guess: &Guess, entry: &State) -> bool {
        !matches!(guess, Guess::Stride(_))
            && entry.variables[slot] != Value::Undefined
            && matches!(&self.state.variables[slot], Value::Int(form, _) if self.trace_of(&[form]).cause.is_none())
    }

    /// Weakens the guesses until they hold, from the state before the loop. Returns the state after it.
    fn settle(&mut self, it: &Loop, mut guesses: Guesses, mut trips: Option<Form>) -> State {
        // Starting values are made exact once, so that every attempt sees the same symbols.
        let mut entry = self.state.clone();
        loop {
            self.state = entry.clone();
            for (slot, _) in &guesses {
                if let Value::Int(form, ty) = self.state.variables[*slot].clone() {
                    let exact = self.exact(form, ty);
                    self.set(*slot, Value::Int(exact, ty));
                }
            }
            entry = self.state.clone();
            trips.take_if(|trips| !self.is_within(trips, ENDLESS));
            let turn = self.fresh(ENDLESS, Trace::because(Reason::Loop.at(it.at)));
            trips.iter().for_each(|trips| self.assume(&trips.minus(&turn), Interval::at_least(0)));
            guesses.iter_mut().for_each(|(slot, guess)| self.apply(it, *slot, guess, &turn));
            let head = self.state.clone();
            let Turn { mut exit, .. } = self.run_turn(it);
            let overruns = |trips: &mut Form| {
                !self.is_dead() && !self.is_within(&trips.minus(&turn), Interval::at_least(1))
            };
            let has_failed = trips.take_if(overruns).is_some();
            if self.weaken(it, &mut guesses, &entry, &head) || has_failed {
                continue;
            }
            self.narrow(&mut exit, &guesses, [&entry, &head], &turn);
            if trips.is_none() {
                self.settled.insert(it.end, guesses);
            }
            return exit;
        }
    }

    fn position(&mut self, value: &Value) -> Option<Position> {
        let (form, ty, base) = match value {
            Value::Int(form, ty) => (self.exact(form.clone(), *ty), *ty, None),
            Value::Pointer(targets) if targets.len() == 1 => {
                (targets[0].offset.clone(), self.address_type(), Some(targets[0].base))
            }
            _ => return None,
        };
        Some(Position { form, ty, base })
    }

    /// Gives a variable the values that a guess describes.
    fn apply(&mut self, it: &Loop, slot: Slot, guess: &mut Guess, turn: &Form) {
        if !self.may_go_on() {
            return;
        }
        let (start, cause) = (self.state.variables[slot].clone(), Reason::Loop.at(it.at));
        if let (Guess::Within { range, .. }, Value::Int(form, ty)) = (&mut *guess, &start) {
            *range = range.hull(self.tight(form)).meet(ty.range());
            let mut trace = self.trace_of(&[form]);
            trace.add(&Trace::because(cause));
            let form = self.fresh(*range, trace);
            return self.set(slot, Value::Int(form, *ty));
        }
        let change = match guess {
            Guess::Stride(stride) => turn.scaled(*stride),
            Guess::Rising => Some(self.fresh(ENDLESS, Trace::because(cause))),
            Guess::Falling => self.fresh(ENDLESS, Trace::because(cause)).scaled(-1),
            Guess::Within { .. } | Guess::Any(_) => None,
        };
        if let Some((position, change)) = self.position(&start).zip(change)
            && self.is_within(&position.form, position.ty.range())
        {
            let form = position.form.plus(&change);
            self.assume(&form, position.ty.range());
            return self.set(slot, position.with(form));
        }
        let mut trace =
            if let Guess::Any(trace) = guess { trace.clone() } else { Trace::default() };
        trace.add(&self.blurred(&start));
        trace.cause = trace.cause.filter(|it| it.reason != Reason::Address).or(Some(cause));
        *guess = Guess::Any(trace.clone());
        let value =
            self.convert(Value::Opaque(trace), self.program.variables[slot].shape, None, it.at);
        self.set(slot, value);
    }

    /// Weakens each guess that the present state, one turn after `head`, does not bear out. Returns whether any was.
    fn weaken(&mut self, it: &Loop, guesses: &mut Guesses, entry: &State, head: &State) -> bool {
        let mut has_changed = false;
        self.symbols.spend(head.variables.len() / 8);
        for slot in 0..if self.is_dead() { 0 } else { head.variables.len() } {
            let place = guesses.binary_search_by_key(&slot, |it| it.0);
            let (old, now) = (place.ok(), &self.state.variables[slot]);
            if old.is_none() && (*now == head.variables[slot] || it.slots.contains(&slot))
                || *now == Value::Undefined
            {
                continue;
            } else if self.symbols.is_spent() {
                self.fail(Reason::Limit);
                return false;
            }
            let values = [&entry.variables[slot], &head.variables[slot], &now.clone()];
            let guess = self.guess(old.map(|at| &guesses[at].1), values);
            has_changed |= old.is_none_or(|at| guesses[at].1 != guess);
            self.symbols.spend(8);
            match place {
                Ok(at) => guesses[at].1 = guess,
                Err(at) => guesses.insert(at, (slot, guess)),
            }
        }
        has_changed
    }

    /// The strongest guess that is no stronger than `old`, and that one turn from `head` to `now` bears out.
    fn guess(&mut self, old: Option<&Guess>, [entry, head, now]: [&Value; 3]) -> Guess {
        let mut trace = self.blurred(now);
        if let Some(Guess::Any(old)) = old {
            trace.add(old);
            return Guess::Any(trace);
        } else if self.grid.is_none() {
            trace.is_wild = true;
        } else if let [Some(start), Some(before), Some(after)] =
            [entry, head, now].map(|it| self.position(it))
            && (start.base, start.ty) == (after.base, after.ty)
            && self.trace_of(&[&start.form]).covers(&self.trace_of(&[&after.form]))
            && !trace.is_wild
            && self.is_within(&after.form, after.ty.range())
        {
            // The facts show the stride of a variable that an inner loop changes.
            let stride = self.tight(&after.form.minus(&before.form)).as_point();
            match (old, stride) {
                (None, Some(stride)) => return Guess::Stride(stride),
                (Some(Guess::Stride(old)), Some(stride)) if *old == stride => {
                    return Guess::Stride(stride);
                }
                _ => {}
            }
            let (gain, now) = (self.tight(&after.form.minus(&start.form)), self.tight(&after.form));
            match old {
                Some(kept @ Guess::Within { range, .. }) if range.contains(now) => {
                    return kept.clone();
                }
                Some(Guess::Within { range, may_grow: true }) => {
                    return Guess::Within { range: range.hull(now), may_grow: false };
                }
                // Only some turns set a variable such as the index of the best element so far.
                None if after.base.is_none() && gain.contains(Interval::point(0)) => {
                    return Guess::Within {
                        range: now.hull(self.tight(&start.form)),
                        may_grow: true,
                    };
                }
                _ => {}
            }
            if gain.low >= 0 && old != Some(&Guess::Falling) {
                return Guess::Rising;
            } else if gain.high <= 0 && old != Some(&Guess::Rising) {
                return Guess::Falling;
            }
        }
        trace.add(&self.blurred(entry));
        Guess::Any(trace)
    }

    /// Tells the state after a loop that its last turn began with the starting values, or with those that a turn left.
    fn narrow(
        &mut self,
        exit: &mut State,
        guesses: &Guesses,
        [entry, head]: [&State; 2],
        turn: &Form,
    ) {
        let last = if self.is_dead() { 0 } else { self.tight(turn).high + 1 };
        exit.path.assume(&self.symbols, turn, Interval::at_most(last));
        for (slot, _) in guesses.iter().filter(|(_, guess)| !matches!(guess, Guess::Stride(_))) {
            if self.symbols.is_spent() {
                return;
            }
            let values = [
                &entry.variables[*slot],
                &head.variables[*slot],
                &self.state.variables[*slot].clone(),
            ];
            if let [Value::Int(start, _), Value::Int(before, ty), Value::Int(after, _)] = values
                && matches!(values[0], Value::Int(_, own) if own == ty)
                && !self.trace_of(&[before]).is_wild
            {
                let mut range = entry.path.tight(&self.symbols, start);
                if !self.is_dead() {
                    let after = self.exact(after.clone(), *ty);
                    range = range.hull(self.tight(&after));
                }
                exit.path.assume(&self.symbols, before, range);
            }
        }
    }
}
