//! Keeps the facts that hold at one point of a kernel, and bounds linear forms by them.
//!
//! Every limit in this file only forgets facts, which widens an interval and is always sound.

use std::cell::Cell;

use super::form::{Form, Interval, Symbol, gcd};
use super::value::Trace;

const MOST_FACTS: usize = 48;
const MOST_NARROWED: usize = 256;
/// The eliminations that one bound may try.
const MOST_ELIMINATIONS: usize = 48;
/// The facts that one guard may pass its news through.
const MOST_PROPAGATIONS: usize = 24;
/// How deep a condition that was kept in variables is followed.
const MOST_DEPTH: usize = 32;

/// The meaning of a symbol that is 0 or 1.
#[derive(Clone, Debug)]
pub(super) enum Test {
    Within(Form, Interval),
    /// Both forms are 0 or 1. The second means something only where the first is 1.
    Both(Form, Form),
}

#[derive(Debug)]
pub(super) struct Meaning {
    /// Its bounds on the path where it was made. No other path has a value that mentions it.
    pub range: Interval,
    pub trace: Trace,
    pub test: Option<Test>,
    /// Whether it depends on a work-group size that the driver chooses.
    pub shows_grouping: bool,
}

/// The symbols of one run, and the work that the run has done.
#[derive(Debug)]
pub(super) struct Symbols {
    pub all: Vec<Meaning>,
    pub most_steps: usize,
    steps: Cell<usize>,
}

impl Symbols {
    pub fn new(most_steps: usize) -> Self {
        Self { all: Vec::new(), most_steps, steps: Cell::new(0) }
    }

    pub fn is_spent(&self) -> bool {
        self.steps.get() > self.most_steps
    }

    pub fn add(&mut self, range: Interval, trace: Trace) -> Symbol {
        self.all.push(Meaning { range, trace, test: None, shows_grouping: false });
        (self.all.len() - 1) as Symbol
    }

    pub fn get(&self, symbol: Symbol) -> &Meaning {
        &self.all[symbol as usize]
    }

    /// Counts work, and returns the total.
    pub fn spend(&self, steps: usize) -> usize {
        self.steps.set(self.steps.get() + steps);
        self.steps.get()
    }
}

/// `form` lies in `range`. The form has several terms, no constant, and no common factor.
#[derive(Clone, Debug)]
struct Fact {
    form: Form,
    range: Interval,
}

/// `dividend = divisor * quotient + remainder`, with a remainder from 0 up to the divisor.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Division {
    pub dividend: Form,
    pub divisor: i128,
    pub quotient: Symbol,
    pub remainder: Symbol,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Path {
    /// Whether no work-item gets here.
    pub is_dead: bool,
    narrowed: Vec<(Symbol, Interval)>,
    /// The oldest come first.
    facts: Vec<Fact>,
    divisions: Vec<Division>,
}

impl Path {
    pub fn dead() -> Self {
        Self { is_dead: true, ..Self::default() }
    }

    /// The facts and the narrowed symbols, by which the cost of a copy grows.
    pub fn size(&self) -> usize {
        self.narrowed.len() + self.facts.len() + self.divisions.len()
    }

    pub fn range_of(&self, symbols: &Symbols, symbol: Symbol) -> Interval {
        let narrowed = self.narrowed.iter().find(|(it, _)| *it == symbol);
        narrowed.map_or(symbols.get(symbol).range, |&(_, range)| range)
    }

    /// Bounds a form by its symbols alone.
    pub fn rough(&self, symbols: &Symbols, form: &Form) -> Interval {
        symbols.spend(self.narrowed.len() * form.terms().len() / 16);
        form.terms().iter().fold(Interval::point(form.constant), |sum, term| {
            sum.plus(self.range_of(symbols, term.symbol).scaled(term.factor))
        })
    }

    /// Bounds a form by the facts too.
    pub fn tight(&self, symbols: &Symbols, form: &Form) -> Interval {
        if symbols.is_spent() {
            return self.rough(symbols, form);
        }
        let mut tries = MOST_ELIMINATIONS;
        let range = self.eliminating(symbols, form, &self.facts, &mut tries);
        symbols.spend(4 * (MOST_ELIMINATIONS - tries));
        if range.is_empty() { self.rough(symbols, form) } else { range }
    }

    /// Writes the form as a multiple of a fact plus a rest that is no longer, and bounds that by the older facts.
    fn eliminating(
        &self,
        symbols: &Symbols,
        form: &Form,
        facts: &[Fact],
        tries: &mut usize,
    ) -> Interval {
        let mut best = self.rough(symbols, form);
        symbols.spend(facts.len() * form.terms().len() / 16);
        for (index, fact) in facts.iter().enumerate().rev() {
            let mut last_ratio = None;
            for term in form.terms() {
                let theirs = fact.form.factor_of(term.symbol);
                if theirs == 0 || *tries == 0 {
                    continue;
                }
                let common = gcd(term.factor, theirs);
                let ratio = (term.factor / common, theirs / common);
                if last_ratio.replace(ratio) == Some(ratio) {
                    continue;
                }
                *tries -= 1;
                let Some((ours, theirs)) = form.scaled(ratio.1).zip(fact.form.scaled(ratio.0))
                else {
                    continue;
                };
                let rest = ours.minus(&theirs);
                if rest.terms().len() <= form.terms().len() {
                    let rest = self.eliminating(symbols, &rest, &facts[..index], tries);
                    best = best.meet(fact.range.scaled(ratio.0).plus(rest).unscaled(ratio.1));
                }
            }
        }
        best
    }

    /// Keeps only the work-items for which `form` lies in `range`.
    pub fn assume(&mut self, symbols: &Symbols, form: &Form, range: Interval) {
        self.assume_within(symbols, form, range, MOST_DEPTH);
    }

    fn assume_within(&mut self, symbols: &Symbols, form: &Form, range: Interval, depth: usize) {
        let known = self.rough(symbols, form);
        let range = known.meet(range);
        self.is_dead |= range.is_empty();
        if self.is_dead || range == known || !range.is_finite() {
            return;
        }
        let scale = form.stride() * form.terms()[0].factor.signum();
        let range = range.plus(Interval::point(-form.constant)).unscaled(scale);
        let form = form.shifted(-form.constant).divided(scale);
        let mut changed = Vec::new();
        if let [only] = form.terms() {
            self.narrow(symbols, only.symbol, range, &mut changed);
        } else {
            let old = self.facts.iter().position(|fact| fact.form == form);
            let range = old.map_or(range, |at| self.facts[at].range.meet(range));
            let fact = Fact { form, range };
            self.apply(symbols, &fact, &mut changed);
            self.narrow_quotients(symbols, &fact, &mut changed);
            match old {
                Some(at) => self.facts[at] = fact,
                None => self.facts.push(fact),
            }
            self.facts.drain(..self.facts.len().saturating_sub(MOST_FACTS));
        }
        self.propagate(symbols, changed, depth);
    }

    fn narrow(
        &mut self,
        symbols: &Symbols,
        symbol: Symbol,
        to: Interval,
        changed: &mut Vec<Symbol>,
    ) {
        let known = self.range_of(symbols, symbol);
        let range = known.meet(to);
        self.is_dead |= range.is_empty();
        if range != known && !self.is_dead {
            self.narrowed.retain(|(it, _)| *it != symbol);
            self.narrowed.push((symbol, range));
            self.narrowed.drain(..self.narrowed.len().saturating_sub(MOST_NARROWED));
            changed.push(symbol);
        }
    }

    /// Narrows each symbol of a fact by the others.
    fn apply(&mut self, symbols: &Symbols, fact: &Fact, changed: &mut Vec<Symbol>) {
        self.is_dead |= fact.range.is_empty();
        symbols.spend(fact.form.terms().len());
        for term in fact.form.terms() {
            let others = fact.form.terms().iter().filter(|other| other.symbol != term.symbol);
            let own = others.fold(fact.range, |left, other| {
                left.plus(self.range_of(symbols, other.symbol).scaled(-other.factor))
            });
            self.narrow(symbols, term.symbol, own.unscaled(term.factor), changed);
        }
    }

    /// Narrows the quotients of the dividends that contain a fact's form, which its single symbols would do only roughly.
    fn narrow_quotients(&mut self, symbols: &Symbols, fact: &Fact, changed: &mut Vec<Symbol>) {
        let first = fact.form.terms()[0];
        for at in 0..self.divisions.len() {
            let Division { ref dividend, divisor, quotient, .. } = self.divisions[at];
            let times = dividend.factor_of(first.symbol) / first.factor;
            if times != 0
                && let Some(part) = fact.form.scaled(times)
                && let range =
                    self.rough(symbols, &dividend.minus(&part)).plus(fact.range.scaled(times))
                && range.is_finite()
            {
                symbols.spend(4);
                self.narrow(symbols, quotient, range.quotients(divisor), changed);
            }
        }
    }

    fn propagate(&mut self, symbols: &Symbols, mut changed: Vec<Symbol>, depth: usize) {
        let mut left = MOST_PROPAGATIONS;
        while !self.is_dead
            && let Some(symbol) = changed.pop()
        {
            if let Some(test) = &symbols.get(symbol).test
                && depth > 0
                && !symbols.is_spent()
                && let Some(truth) = self.range_of(symbols, symbol).as_point()
            {
                self.assume_test(symbols, test, truth == 1, depth - 1);
            }
            let mut at = 0;
            while left > 0
                && let Some(fact) = self.facts.get(at)
            {
                if fact.form.factor_of(symbol) != 0 {
                    left -= 1;
                    self.apply(symbols, &fact.clone(), &mut changed);
                }
                at += 1;
            }
        }
    }

    fn assume_test(&mut self, symbols: &Symbols, test: &Test, holds: bool, depth: usize) {
        let (no, yes) = (Interval::point(0), Interval::point(1));
        symbols.spend(2);
        match (test, holds) {
            (Test::Within(form, range), true) => self.assume_within(symbols, form, *range, depth),
            (Test::Within(form, range), false) => {
                let is_bounded = Interval::ALL.low < range.low;
                let known = if is_bounded { self.tight(symbols, form) } else { *range };
                if known.low >= range.low {
                    self.assume_within(symbols, form, Interval::at_least(range.high + 1), depth);
                } else if known.high <= range.high {
                    self.assume_within(symbols, form, Interval::at_most(range.low - 1), depth);
                }
            }
            (Test::Both(first, second), true) => {
                self.assume_within(symbols, first, yes, depth);
                self.assume_within(symbols, second, yes, depth);
            }
            // Conditions can share their parts, so the work could otherwise double with each level.
            (Test::Both(first, second), false) => {
                let mut other = self.clone();
                other.assume_within(symbols, first, no, depth * 3 / 4);
                self.assume_within(symbols, first, yes, depth / 2);
                self.assume_within(symbols, second, no, depth / 2);
                self.join(symbols, other);
            }
        }
    }

    /// Keeps the facts that hold on both paths.
    pub fn join(&mut self, symbols: &Symbols, other: Self) {
        if self.is_dead {
            *self = other;
            return;
        } else if other.is_dead {
            return;
        }
        symbols.spend(self.size() / 2);
        self.narrowed.retain_mut(|(symbol, range)| {
            *range = range.hull(other.range_of(symbols, *symbol));
            *range != symbols.get(*symbol).range
        });
        self.facts.retain_mut(|fact| {
            let theirs = other.facts.iter().find(|it| it.form == fact.form);
            theirs.inspect(|theirs| fact.range = fact.range.hull(theirs.range)).is_some()
        });
        self.divisions.retain(|division| other.divisions.contains(division));
    }

    pub fn divisions(&self) -> &[Division] {
        &self.divisions
    }

    pub fn add_division(&mut self, symbols: &Symbols, division: Division) {
        let Division { dividend, divisor, quotient, remainder } = &division;
        if let Some(multiple) = Form::of(*quotient).scaled(*divisor) {
            let zero = dividend.minus(&multiple).minus(&Form::of(*remainder));
            self.assume(symbols, &zero, Interval::point(0));
        }
        self.divisions.push(division);
        self.divisions.drain(..self.divisions.len().saturating_sub(MOST_FACTS));
    }
}
