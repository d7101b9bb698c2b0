//! Intervals, and linear forms over symbols. Both are exact mathematics, and never wrap.

use std::rc::Rc;

/// Stands for infinity, but leaves room for sums and keeps every product checkable.
const HUGE: i128 = 1 << 100;

/// The largest coefficient that scaling may produce.
const LARGEST_FACTOR: i128 = 1 << 70;

/// The integers from `low` to `high`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Interval {
    pub low: i128,
    pub high: i128,
}

impl Interval {
    pub const ALL: Self = Self::new(-HUGE, HUGE);
    pub const BOOLEAN: Self = Self::new(0, 1);

    pub const fn new(low: i128, high: i128) -> Self {
        Self { low, high }
    }

    pub const fn point(value: i128) -> Self {
        Self::new(value, value)
    }

    pub const fn at_least(low: i128) -> Self {
        Self::new(low, HUGE)
    }

    pub const fn at_most(high: i128) -> Self {
        Self::new(-HUGE, high)
    }

    pub fn is_empty(self) -> bool {
        self.low > self.high
    }

    pub fn is_finite(self) -> bool {
        -HUGE < self.low && self.high < HUGE
    }

    pub fn as_point(self) -> Option<i128> {
        (self.low == self.high).then_some(self.low)
    }

    pub fn contains(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    pub fn magnitude(self) -> i128 {
        self.low.abs().max(self.high.abs())
    }

    pub fn hull(self, other: Self) -> Self {
        Self::new(self.low.min(other.low), self.high.max(other.high))
    }

    pub fn meet(self, other: Self) -> Self {
        Self::new(self.low.max(other.low), self.high.min(other.high))
    }

    fn or_all(self, operands: [Self; 2]) -> Self {
        if self.is_finite() && operands.iter().all(|it| it.is_finite()) { self } else { Self::ALL }
    }

    pub fn plus(self, other: Self) -> Self {
        Self::new(self.low + other.low, self.high + other.high).or_all([self, other])
    }

    pub fn scaled(self, factor: i128) -> Self {
        let (a, b) = match factor {
            1 => return self,
            _ => (self.low.saturating_mul(factor), self.high.saturating_mul(factor)),
        };
        Self::new(a.min(b), a.max(b)).or_all([self; 2])
    }

    pub fn times(self, other: Self) -> Self {
        self.scaled(other.low).hull(self.scaled(other.high)).or_all([self, other])
    }

    /// The quotients, rounded down, of a division by a positive number.
    pub fn quotients(self, divisor: i128) -> Self {
        Self::new(self.low.div_euclid(divisor), self.high.div_euclid(divisor))
    }

    /// The integers whose product with `factor` lies in this interval.
    pub fn unscaled(self, factor: i128) -> Self {
        match factor {
            _ if !self.is_finite() => Self::ALL,
            1 => self,
            ..=-1 => Self::new(-self.high, -self.low).unscaled(-factor),
            _ => Self::new(-(-self.low).div_euclid(factor), self.high.div_euclid(factor)),
        }
    }
}

/// Stands for one value that a work-item has computed or been given, and that never changes.
pub(super) type Symbol = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Term {
    pub symbol: Symbol,
    pub factor: i128,
}

/// A constant plus multiples of symbols.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Form {
    pub constant: i128,
    /// Sorted by symbol, with no factor of zero. `None` instead of an empty list, so that constants allocate nothing.
    terms: Option<Rc<[Term]>>,
}

impl From<i128> for Form {
    fn from(constant: i128) -> Self {
        Self { constant, terms: None }
    }
}

impl Form {
    pub fn of(symbol: Symbol) -> Self {
        Self { constant: 0, terms: Some(Rc::new([Term { symbol, factor: 1 }])) }
    }

    fn new(constant: i128, terms: Vec<Term>) -> Self {
        Self { constant, terms: (!terms.is_empty()).then(|| terms.into()) }
    }

    pub fn terms(&self) -> &[Term] {
        self.terms.as_deref().unwrap_or_default()
    }

    pub fn as_constant(&self) -> Option<i128> {
        self.terms.is_none().then_some(self.constant)
    }

    pub fn factor_of(&self, symbol: Symbol) -> i128 {
        self.terms().iter().find(|term| term.symbol == symbol).map_or(0, |term| term.factor)
    }

    /// Whether further sums stay cheap, and cannot overflow.
    pub fn is_small(&self) -> bool {
        const MOST_TERMS: usize = 12;
        let mut factors = self.terms().iter().map(|term| term.factor).chain([self.constant]);
        self.terms().len() <= MOST_TERMS && factors.all(|factor| factor.abs() <= LARGEST_FACTOR)
    }

    pub fn shifted(&self, by: i128) -> Self {
        Self { constant: self.constant + by, terms: self.terms.clone() }
    }

    pub fn plus(&self, other: &Self) -> Self {
        match self.as_constant() {
            Some(constant) => other.shifted(constant),
            None => self.combined(other, 1),
        }
    }

    pub fn minus(&self, other: &Self) -> Self {
        self.combined(other, -1)
    }

    /// One minus a form that is 0 or 1.
    pub fn not(&self) -> Self {
        Self::from(1).minus(self)
    }

    fn combined(&self, other: &Self, sign: i128) -> Self {
        if let Some(constant) = other.as_constant() {
            return self.shifted(sign * constant);
        }
        let mut terms = Vec::with_capacity(self.terms().len() + other.terms().len());
        terms.extend_from_slice(self.terms());
        for &Term { symbol, factor } in other.terms() {
            match terms.binary_search_by_key(&symbol, |term| term.symbol) {
                Ok(at) => terms[at].factor += sign * factor,
                Err(at) => terms.insert(at, Term { symbol, factor: sign * factor }),
            }
        }
        terms.retain(|term| term.factor != 0);
        Self::new(self.constant + sign * other.constant, terms)
    }

    /// `None` if a coefficient would be too large.
    pub fn scaled(&self, by: i128) -> Option<Self> {
        let scale = |factor: i128| {
            factor.checked_mul(by).filter(|it| it.unsigned_abs() <= LARGEST_FACTOR as u128)
        };
        match by {
            0 => Some(0.into()),
            1 => Some(self.clone()),
            _ => {
                let term = |term: &Term| Some(Term { factor: scale(term.factor)?, ..*term });
                let terms = self.terms().iter().map(term).collect::<Option<_>>()?;
                Some(Self::new(scale(self.constant)?, terms))
            }
        }
    }

    /// The terms that `keeps`, with no constant.
    pub fn only(&self, keeps: impl Fn(&Term) -> bool) -> Self {
        Self::new(0, self.terms().iter().copied().filter(keeps).collect())
    }

    /// The greatest common divisor of the symbols' factors, or 0 if there is none.
    pub fn stride(&self) -> i128 {
        self.terms().iter().fold(0, |all, term| gcd(all, term.factor))
    }

    /// Divides every coefficient by a divisor of them all.
    pub fn divided(&self, by: i128) -> Self {
        if by == 1 {
            return self.clone();
        }
        let terms = self.terms().iter().map(|term| Term { factor: term.factor / by, ..*term });
        Self::new(self.constant / by, terms.collect())
    }
}

pub(super) fn gcd(a: i128, b: i128) -> i128 {
    let (mut a, mut b) = (a.unsigned_abs(), b.unsigned_abs());
    while b > 1 {
        (a, b) = (b, a % b);
    }
    if b == 1 { 1 } else { a as i128 }
}
