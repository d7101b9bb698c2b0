//! Makes random integer expressions. They have no side effects, so their order of evaluation does not matter.
//!
//! Types are tracked as C gives them, so that each operation that could be undefined goes through a macro.

use std::fmt;

use fastrand::Rng;

#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    pub name: &'static str,
    bits: u32,
    is_signed: bool,
}

const fn integer(name: &'static str, bits: u32, is_signed: bool) -> Type {
    Type { name, bits, is_signed }
}

pub const BOOL: Type = integer("bool", 1, false);
const CHAR: Type = integer("char", 8, true);
pub const UCHAR: Type = integer("uchar", 8, false);
pub const SHORT: Type = integer("short", 16, true);
const USHORT: Type = integer("ushort", 16, false);
pub const INT: Type = integer("int", 32, true);
pub const UINT: Type = integer("uint", 32, false);
pub const LONG: Type = integer("long", 64, true);
const ULONG: Type = integer("ulong", 64, false);
const SIZE: Type = integer("size_t", 64, false);

impl Type {
    fn promoted(self) -> Self {
        if self.bits < 32 { INT } else { self }
    }

    /// The result of C's usual arithmetic conversions.
    fn common(self, other: Self) -> Self {
        std::cmp::max_by_key(self.promoted(), other.promoted(), |it| (it.bits, !it.is_signed))
    }

    fn unsigned(self) -> Self {
        [UCHAR, USHORT, UINT, ULONG].into_iter().find(|it| it.bits >= self.bits).unwrap()
    }
}

/// The text can be the operand of any binary operator.
#[derive(Clone)]
pub struct Expr {
    pub text: String,
    pub ty: Type,
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Expr {
    pub fn new(ty: Type, text: impl Into<String>) -> Self {
        Self { text: text.into(), ty }
    }

    pub fn int(value: i32) -> Self {
        Self::new(INT, if value < 0 { format!("({value})") } else { value.to_string() })
    }

    pub fn cast(&self, to: Type) -> Self {
        if self.ty == to { self.clone() } else { Self::new(to, format!("({}){self}", to.name)) }
    }

    /// The same value, which the twin requires to lie between two bounds.
    pub fn within(&self, low: i64, high: i64) -> Self {
        Self::new(self.ty, format!("WITHIN({}, {self}, {low}L, {high}L)", self.ty.name))
    }

    /// `+`, `-`, `*`, `/`, `%`, `&`, `|` or `^`.
    pub fn binary(&self, operator: &str, other: &Self) -> Self {
        let ty = self.ty.common(other.ty);
        let text = match operator {
            "/" | "%" => format!("({self} {operator} DIVISOR({}, {other}))", other.ty.name),
            "+" | "-" | "*" if ty == INT => format!("INT({self}, {operator}, {other})"),
            "+" | "-" | "*" if ty == LONG => {
                let most = if operator == "*" { 1 << 31 } else { 1 << 61 };
                format!("({} {operator} {})", self.within(-most, most), other.within(-most, most))
            }
            _ => format!("({self} {operator} {other})"),
        };
        Self::new(ty, text)
    }

    /// The same place, where the twin requires room for a small step.
    pub fn roomy(&self) -> String {
        if [INT, LONG].contains(&self.ty) {
            format!("ROOMY({}, {self})", self.ty.name)
        } else {
            self.text.clone()
        }
    }
}

pub struct Expressions<'a> {
    pub rng: &'a mut Rng,
    /// The places in scope that can be assigned to.
    pub variables: Vec<Expr>,
    /// Whether the kernel's parameters and the case's private array are in scope.
    pub is_in_kernel: bool,
    /// Whether a value may depend on the local size.
    pub sees_groups: bool,
    pub dimensions: usize,
}

impl Expressions<'_> {
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    pub fn any_type(&mut self) -> Type {
        self.pick(&[INT, INT, INT, INT, UINT, UINT, LONG, ULONG, SIZE, CHAR, UCHAR, SHORT, USHORT])
    }

    pub fn small(&mut self) -> Expr {
        Expr::int(self.pick(&[1, 1, 2, 2, 3, 4, 5, 7, 8, 16]))
    }

    /// Prefers the innermost ones, such as the counter of a loop.
    pub fn variable(&mut self) -> Expr {
        let len = self.variables.len();
        let first = if self.rng.bool() { len.saturating_sub(2) } else { 0 };
        self.variables[self.rng.usize(first..len)].clone()
    }

    fn constant(&mut self) -> Expr {
        let value = self.rng.i32(0..20);
        match self.rng.u32(..12) {
            0 => Expr::new(UINT, format!("{value}u")),
            1 => Expr::new(LONG, format!("{value}L")),
            2 => Expr::int(self.pick(&[31, 32, 63, 100, 127, 128, 250, 255, 256, -128])),
            3 if self.rng.bool() => Expr::new(UINT, self.pick(&["0xfffffffc", "0x80000000"])),
            3..=5 => Expr::int(-value),
            _ => Expr::int(value),
        }
    }

    pub fn query(&mut self) -> Expr {
        let dimension = self.rng.usize(..self.dimensions);
        let dimension = match self.rng.u32(..16) {
            0 => self.rng.usize(..3).to_string(),
            1 if self.is_in_kernel => "m % 3".to_owned(),
            _ => dimension.to_string(),
        };
        let call = |name: &str| format!("get_{name}({dimension})");
        let text = match self.rng.u32(..if self.sees_groups { 16 } else { 9 }) {
            0 => return Expr::new(UINT, "get_work_dim()"),
            1 => call("global_size"),
            2 => call("global_offset"),
            3 => format!("({} * {} + {})", call("group_id"), call("local_size"), call("local_id")),
            4..=8 => call("global_id"),
            9..=11 => call("local_id"),
            12 | 13 => call("group_id"),
            14 => call("local_size"),
            _ => call("num_groups"),
        };
        Expr::new(SIZE, text).cast(self.pick(&[INT, INT, INT, UINT, SIZE]))
    }

    fn argument(&mut self) -> Expr {
        let (ty, text) = self.pick(&[
            (INT, "n"),
            (INT, "n"),
            (UINT, "m"),
            (CHAR, "c"),
            (ULONG, "w"),
            (UCHAR, "shape.tag"),
            (SHORT, "shape.sizes[1]"),
            (SHORT, "shape.sizes[item % 3]"),
            (INT, "shape.len"),
        ]);
        Expr::new(ty, text)
    }

    fn leaf(&mut self) -> Expr {
        match self.rng.u32(..12) {
            0..=4 if !self.variables.is_empty() => self.variable(),
            5 | 6 if self.is_in_kernel => self.argument(),
            7 => self.constant(),
            // Values on both sides of zero show how an operation rounds and wraps.
            8 | 9 => self.query().cast(INT).binary("-", &Expr::int(self.rng.i32(3..12))),
            _ => self.query(),
        }
    }

    /// The second operand of an operator, which is often a constant as in real kernels.
    pub fn operand(&mut self, depth: u32) -> Expr {
        if self.rng.bool() { self.constant() } else { self.value(depth) }
    }

    pub fn value(&mut self, depth: u32) -> Expr {
        if depth == 0 || self.one_in(6) {
            return self.leaf();
        }
        let (x, y) = (self.value(depth - 1), self.operand(depth - 1));
        match self.rng.u32(..26) {
            0..=6 => x.binary(self.pick(&["+", "-"]), &y),
            7 | 8 => x.binary("*", &y),
            9..=11 => {
                let divisor = if self.one_in(3) { y } else { self.small() };
                x.binary(self.pick(&["/", "%"]), &divisor)
            }
            12 | 13 => x.binary(self.pick(&["&", "|", "^"]), &y),
            14 => x.binary("&", &Expr::int(self.pick(&[1, 3, 15, 255, -2, -4, -16]))),
            15 | 16 => self.shift(&x, y),
            17..=19 => x.cast(self.any_type()),
            20 if self.rng.bool() => Expr::new(x.ty.promoted(), format!("(~{x})")),
            20 => Expr::new(x.ty.promoted(), format!("(-{})", x.within(-1 << 30, 1 << 30))),
            21 => Expr::new(x.ty.common(y.ty), format!("({} ? {x} : {y})", self.truth(depth - 1))),
            22 => self.truth(depth - 1),
            _ => self.built_in(&x, &y),
        }
    }

    fn shift(&mut self, x: &Expr, count: Expr) -> Expr {
        let (ty, small) = (x.ty.promoted(), self.rng.i32(0..4));
        let small = Expr::int(if self.one_in(4) { small + ty.bits as i32 } else { small });
        let operator = self.pick(&["<<", ">>"]);
        let (x, count) = if operator == "<<" && ty.is_signed {
            (x.within(0, 1 << 24), small)
        } else {
            (x.clone(), if self.one_in(3) { count } else { small })
        };
        Expr::new(ty, format!("SHIFT({x}, {operator}, {count}, {})", ty.bits - 1))
    }

    fn built_in(&mut self, x: &Expr, y: &Expr) -> Expr {
        let ty = if x.ty == BOOL || self.one_in(3) { self.any_type() } else { x.ty };
        let (x, y) = (x.cast(ty), y.cast(ty));
        let text = match self.rng.u32(..10) {
            0 | 1 => format!("min({x}, {y})"),
            2 | 3 => format!("max({x}, {y})"),
            4 => {
                let low = self.rng.i32(if ty.is_signed { -9 } else { 0 }..9);
                let [low, high] = [low, low + self.rng.i32(0..20)].map(|it| Expr::int(it).cast(ty));
                format!("clamp({x}, {low}, {high})")
            }
            5 => return Expr::new(ty.unsigned(), format!("abs({})", x.within(-1 << 30, 1 << 30))),
            6 => return Expr::new(ty.unsigned(), format!("abs_diff({x}, {y})")),
            7 => format!("select({x}, {y}, {})", self.truth(0).cast(ty)),
            8 => {
                let to = self.pick(&[CHAR, UCHAR, SHORT, INT, UINT, LONG]);
                return Expr::new(to, format!("convert_{}({x})", to.name));
            }
            _ => {
                let [x, y, z] = [x, y, self.leaf()].map(|it| it.cast(INT).within(-9999, 9999));
                let calls = [format!("mul24({x}, {y})"), format!("mad24({x}, {y}, {z})")];
                return Expr::new(INT, self.pick(&calls));
            }
        };
        Expr::new(ty, text)
    }

    /// An `int` that is 0 or 1.
    pub fn truth(&mut self, depth: u32) -> Expr {
        let text = match self.rng.u32(..10) {
            0..=2 if depth > 0 => {
                let (x, y) = (self.truth(depth - 1), self.truth(depth - 1));
                format!("({x} {} {y})", self.pick(&["&&", "&&", "||", "||", "&", "|", "^"]))
            }
            3 if depth > 0 => format!("(!{})", self.truth(depth - 1)),
            4 => format!("({}{})", self.pick(&["!", "!!"]), self.value(depth)),
            _ => {
                let (x, y) = (self.value(depth), self.operand(depth.saturating_sub(1)));
                format!("({x} {} {y})", self.pick(&["<", "<", "<=", ">", ">=", "==", "!="]))
            }
        };
        Expr::new(INT, text)
    }
}
