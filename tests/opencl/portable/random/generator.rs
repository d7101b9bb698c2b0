//! Makes random kernels. A kernel is a `switch` over many cases, since a driver is slow to compile each kernel.
//!
//! The text is written in macros, which `plain.cl` and `twin.cl` define. Work-items add atomically to `a` and `b`, store
//! to `out` and load from `in`. Their accesses start `stride` elements apart, so that a launch can be worth dividing.

use fastrand::Rng;

use super::expressions::{BOOL, Expr, Expressions, INT, LONG, SHORT, UCHAR, UINT};

/// The number of last accesses in a case, from which the argument `probe` chooses.
pub const PROBES: usize = 8;

const TYPES: &str = "
typedef struct { uchar tag; short sizes[3]; int len; } Shape;
typedef struct { short low; uint high; } Pair;
";

const HEAD: &str = "
kernel void k(POINTERS, int which, int probe, int stride, int n, uint m, char c, ulong w, Shape shape) {
#define ITEM(d) (get_global_id(d) - get_global_offset(d))
int item = (ITEM(2) * get_global_size(1) + ITEM(1)) * get_global_size(0) + ITEM(0), base = item * stride;
uint sum = item;
ENTER
switch (which) {
";

pub struct Case {
    pub helpers: String,
    pub body: String,
}

pub struct Program {
    pub cases: Vec<Case>,
}

impl Program {
    /// Unless `sees_groups`, the kernel's effect is the same for every local size.
    pub fn new(rng: &mut Rng, cases: usize, dimensions: usize, sees_groups: bool) -> Self {
        let case = |number| {
            let variables = Vec::new();
            let of = Expressions { rng, variables, is_in_kernel: true, sees_groups, dimensions };
            Writer { of, number, names: 0, helpers: String::new(), jumps: Vec::new() }.case()
        };
        Self { cases: (0..cases).map(case).collect() }
    }

    pub fn plain(&self) -> String {
        self.after(include_str!("plain.cl"))
    }

    pub fn twin(&self) -> String {
        self.after(include_str!("twin.cl"))
    }

    fn after(&self, macros: &str) -> String {
        let helpers = String::from_iter(self.cases.iter().map(|it| &*it.helpers));
        let cases = self.cases.iter().enumerate();
        let cases = cases.map(|(number, it)| format!("case {number}: {{\n{}}} break;\n", it.body));
        format!("{macros}{TYPES}{helpers}{HEAD}{}}}\n}}\n", String::from_iter(cases))
    }
}

/// Writes one case.
struct Writer<'a> {
    of: Expressions<'a>,
    number: usize,
    names: usize,
    helpers: String,
    /// The statements that can jump away from the present place.
    jumps: Vec<String>,
}

impl Writer<'_> {
    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}_{}", self.number, self.names)
    }

    fn case(mut self) -> Case {
        let mut body = "Pointer r = a + base;\n".to_owned();
        for _ in 0..self.of.rng.u32(1..4) {
            body += &self.declaration();
        }
        if self.of.one_in(3) {
            body += &self.aggregate();
        }
        self.jumps.push("return;".to_owned());
        for _ in 0..self.of.rng.u32(1..4) {
            body += &self.statement(2);
        }
        // A launch makes one of these accesses, so that the others cannot hide a fault at its ends.
        body += "switch (probe) {\n";
        for probe in 0..PROBES {
            body += &format!("case {probe}: ADD((b + base), {}, sum | 1); break;\n", self.index());
        }
        body += "}\n";
        Case { helpers: self.helpers, body }
    }

    fn declaration(&mut self) -> String {
        let (ty, value) = if self.of.one_in(5) {
            (self.of.pick(&[BOOL, INT]), self.of.truth(1))
        } else {
            (self.of.any_type(), self.of.value(1))
        };
        let name = self.name("v");
        self.of.variables.push(Expr::new(ty, &name));
        format!("{} {name} = {value};\n", ty.name)
    }

    /// Declares a private array, a struct, or a pointer to a variable.
    fn aggregate(&mut self) -> String {
        let (x, y, other) = (self.of.value(1), self.of.operand(0), self.of.variable());
        let (text, places) = match self.of.rng.u32(..3) {
            0 => (
                format!("int table[3] = {{{x}, {y}}};\n"),
                vec![(INT, "table[0]"), (INT, "table[2]"), (INT, "table[item & 1]")],
            ),
            1 => (
                format!("Pair first = {{{x}, {y}}}, pair = first;\n"),
                vec![(SHORT, "pair.low"), (UINT, "pair.high")],
            ),
            _ => (format!("{} *alias = &{other};\n", other.ty.name), vec![(other.ty, "(*alias)")]),
        };
        self.of.variables.extend(places.into_iter().map(|(ty, text)| Expr::new(ty, text)));
        text
    }

    fn block(&mut self, depth: u32) -> String {
        let outer = self.of.variables.len();
        let text = String::from_iter((0..self.of.rng.u32(1..4)).map(|_| self.statement(depth)));
        self.of.variables.truncate(outer);
        format!("{{\n{text}}}\n")
    }

    /// A block in which `jumps` are allowed too.
    fn block_with(&mut self, jumps: &[&str], depth: u32) -> String {
        let outer = self.jumps.len();
        self.jumps.extend(jumps.iter().map(|it| it.to_string()));
        let text = self.block(depth);
        self.jumps.truncate(outer);
        text
    }

    fn statement(&mut self, depth: u32) -> String {
        match self.of.rng.u32(..if depth == 0 { 12 } else { 23 }) {
            0..=3 => self.access(),
            4..=6 => format!("{};\n", self.assignment()),
            7 => self.declaration(),
            8 | 9 => {
                let jump = self.jumps[self.of.rng.usize(..self.jumps.len())].clone();
                format!("if ({}) {jump}\n", self.condition())
            }
            10 => self.pointer_change(),
            11 if self.of.rng.bool() => self.call(),
            11 => self.guarded_load(),
            12 | 13 => format!("if ({}) {}", self.condition(), self.block(depth - 1)),
            14 | 15 => {
                let condition = self.condition();
                format!("if ({condition}) {}else {}", self.block(depth - 1), self.block(depth - 1))
            }
            16 => self.switch(depth - 1),
            17 => {
                let (label, condition) = (self.name("past"), self.condition());
                let jump = format!("goto {label};");
                format!(
                    "if ({condition}) {jump}\n{}{label}:;\n",
                    self.block_with(&[&jump], depth - 1)
                )
            }
            _ => self.repetition(depth - 1),
        }
    }

    fn index(&mut self) -> Expr {
        let index = if self.of.one_in(3) { self.of.variable() } else { self.of.value(2) };
        // An unsigned index that has wrapped would lie outside the memory, and only the twin could run.
        if index.ty == UINT && !self.of.one_in(4) { index.cast(INT) } else { index }
    }

    fn access(&mut self) -> String {
        let (index, lanes) = (self.index(), self.of.pick(&[2, 3, 4]));
        match self.of.rng.u32(..10) {
            0..=2 => format!("ADD(r, {index}, sum | 1);\n"),
            3 => format!("ADD(a, {}, sum | 1);\n", Expr::new(INT, "base").binary("+", &index)),
            4 | 5 => format!("STORE((out + base), {index}, sum);\n"),
            6 => format!("VSTORE({lanes}, (out + base), {}, sum);\n", index.cast(LONG)),
            7 => format!("sum += VLOAD({lanes}, (in + base), {});\n", index.cast(LONG)),
            _ => format!("sum = sum * 3 + LOAD((in + base), {index});\n"),
        }
    }

    fn guarded_load(&mut self) -> String {
        let (ty, name, index) = (self.of.any_type(), self.name("loaded"), self.index());
        let (low, high) = (self.of.rng.i32(-9..3), self.of.operand(0).cast(INT));
        let guards = [
            format!("{name} >= {} && {name} < {high}", if ty == INT { low } else { low.abs() }),
            format!("(ulong){name} <= {}", low + 20),
            format!("!({name} < 2 || {name} > {high})"),
        ];
        let guard = self.of.pick(&guards);
        self.of.variables.push(Expr::new(ty, &name));
        let access = self.access();
        self.of.variables.pop();
        format!("{} {name} = LOAD((in + base), {index});\nif ({guard}) {access}", ty.name)
    }

    fn pointer_change(&mut self) -> String {
        let (step, truth) = (self.of.value(1).cast(INT), self.of.truth(1));
        self.of.pick(&[
            "r++;\n".to_owned(),
            format!("r += STEP({step});\n"),
            format!("r -= STEP({step});\n"),
            format!("r = {truth} ? r : b + base + STEP({step});\n"),
        ])
    }

    /// Adds to a variable, or subtracts from it.
    fn step(&mut self, place: &Expr, sign: &str) -> String {
        match self.of.rng.u32(..8) {
            0 | 1 => format!("{}{sign}{sign}", place.roomy()),
            2 => format!("{sign}{sign}{}", place.roomy()),
            3 => format!("{} {sign}= {}", place.roomy(), self.of.value(0).within(-999, 999)),
            _ => format!("{} {sign}= {}", place.roomy(), self.of.small()),
        }
    }

    fn assignment(&mut self) -> String {
        let place = self.of.variable();
        match self.of.rng.u32(..8) {
            _ if place.ty == BOOL => format!("{place} = {}", self.of.value(1)),
            0..=2 => {
                let sign = self.of.pick(&["+", "+", "-"]);
                self.step(&place, sign)
            }
            3 => {
                let operator = self.of.pick(&["*", "/", "%", "&", "|", "^", ">>"]);
                format!("{} {operator}= {}", place.roomy(), self.of.small())
            }
            _ => format!("{place} = {}", self.of.value(2)),
        }
    }

    /// A condition, which may have a side effect behind a sequence point.
    fn condition(&mut self) -> String {
        let truth = self.of.truth(1);
        match self.of.rng.u32(..8) {
            0 | 1 => {
                let (operator, effect) = (self.of.pick(&["&&", "||"]), self.assignment());
                format!("{truth} {operator} ({effect}) > {}", self.of.rng.i32(0..9))
            }
            2 => self.of.variable().text,
            _ => truth.text,
        }
    }

    fn switch(&mut self, depth: u32) -> String {
        let selector = self.of.value(1).binary("%", &Expr::int(4));
        let mut labels = ["case 0", "case 1", "case 2", "case -1", "default"];
        self.of.rng.shuffle(&mut labels);
        let mut text = format!("switch ({selector}) {{\n");
        for label in &labels[..self.of.rng.usize(2..4)] {
            let block = self.block_with(&["break;"], depth.saturating_sub(1));
            text += &format!("{label}: {block}{}", self.of.pick(&["", "break;\n"]));
        }
        text + "}\n"
    }

    /// A value that a counter can reach in a few turns.
    fn limit(&mut self) -> Expr {
        match self.of.rng.u32(..4) {
            0 => self.of.small(),
            1 => self.of.query(),
            2 => self.of.value(1).binary("%", &self.of.small()),
            _ => self.of.value(0),
        }
    }

    fn repetition(&mut self, depth: u32) -> String {
        let (ty, limit, turns) = (self.of.any_type(), self.limit(), self.of.rng.i32(0..12));
        let start =
            if self.of.rng.bool() { Expr::int(self.of.rng.i32(0..3)) } else { self.limit() };
        let (i, j) = (Expr::new(ty, self.name("i")), Expr::new(INT, self.name("j")));
        let (up, down, by) = (self.step(&i, "+"), self.step(&i, "-"), self.of.rng.i32(1..4));
        let (less, place) = (self.of.pick(&["<", "<", "<="]), i.roomy());
        let (first, condition, next) = match self.of.rng.u32(..12) {
            0 => (limit, format!("{i} > {start}"), down),
            1 => (limit, format!("{place}-- > 0"), String::new()),
            2 => {
                let end = start.cast(ty).binary("+", &Expr::int(turns * by)).cast(ty);
                (start, format!("{i} != {end}"), format!("{place} += {by}"))
            }
            3 => (limit.cast(UCHAR), format!("{i} != 0"), format!("{place}--")),
            4 => (start, format!("{i} < {j}"), format!("{up}, {}", self.step(&j, "-"))),
            5 => (start, format!("{i} {less} {limit}"), format!("{up}, {}", self.step(&j, "+"))),
            6 => (Expr::int(by), format!("{i} {less} {limit}"), format!("{place} *= 2")),
            7 => (limit, format!("{i} > 0"), format!("{i} >>= 1")),
            8 => (start, format!("{i} < {limit} && {}", self.of.truth(0)), format!("{up}, r++")),
            9 => (self.of.query(), format!("{i} < 40"), format!("{place} += get_global_size(0)")),
            _ => (start, format!("{i} {less} {limit}"), up),
        };
        let declared = format!("{} {i} = {first};", ty.name);
        let mut text = format!("int {j} = {turns};\n");
        let has_j = condition.contains(&j.text) || next.contains(&j.text);
        self.of.variables.extend(has_j.then_some(j));
        self.of.variables.push(i.clone());
        let form = self.of.rng.u32(..9);
        let jumps: &[&str] = match form {
            0 => &[],
            1 | 2 => &["break;"],
            _ => &["break;", "continue;"],
        };
        let body = self.block_with(jumps, depth);
        text += &match form {
            0 => {
                let label = self.name("again");
                format!(
                    "{declared}\n{label}:; TURN {body}{next};\nif ({condition}) goto {label};\n"
                )
            }
            1 => format!("{declared}\nwhile ({condition}) {{ TURN {body}{next}; }}\n"),
            2 => format!(
                "{declared}\nfor (;;) {{ TURN if (!({condition})) break;\n{body}{next}; }}\n"
            ),
            3 => format!("{declared}\ndo {{ TURN {next};\n{body}}} while ({condition});\n"),
            4 => {
                let (p, less) = (self.name("p"), self.of.pick(&["<", "!="]));
                let head = format!("Pointer {p} = r, end = r + {turns}; {p} {less} end; {p}++");
                format!("{declared}\nfor ({head}) {{ TURN ADD({p}, 0, sum | 1);\n{body}}}\n")
            }
            5 | 6 => format!("{declared}\nfor (; {condition}; {next}) {{ TURN {body}}}\n"),
            _ => {
                self.of.variables.pop();
                format!("for ({declared} {condition}; {next}) {{ TURN {body}}}\n")
            }
        };
        text
    }

    /// Defines a helper with a result and an out-parameter, and calls it.
    fn call(&mut self) -> String {
        let (name, place, ty) = (self.name("helper"), self.of.variable(), self.of.any_type());
        let (argument, result) = (self.of.value(1), self.of.any_type());
        let params = vec![Expr::new(ty, "x"), Expr::new(place.ty, "(*result)")];
        let outer = std::mem::replace(&mut self.of.variables, params);
        self.of.is_in_kernel = false;
        let (truth, early, index) = (self.of.truth(1), self.of.value(1), self.index());
        let (effect, late) = (self.assignment(), self.of.value(1));
        self.helpers += &format!(
            "{} {name}(TRACE Pointer p, {} x, {} *result) {{\nif ({truth}) return {early};\n\
             ADD(p, {index}, 1);\n{effect};\nreturn {late};\n}}\n",
            result.name, ty.name, place.ty.name
        );
        (self.of.variables, self.of.is_in_kernel) = (outer, true);
        let returned = Expr::new(result, self.name("v"));
        self.of.variables.push(returned.clone());
        format!("{} {returned} = {name}(PASS r, {argument}, &{place});\n", result.name)
    }
}
