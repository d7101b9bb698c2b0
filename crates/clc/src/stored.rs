//! Finds kernels that may dereference a pointer which they read from memory.
//!
//! A table of pointers (`T **`) passes only if each use of it is known to be harmless. A struct with
//! pointers is often shared with host code that alone uses them, so it is reported only if the kernel
//! reads such a member in a way that may dereference it, and the source never puts a pointer there itself.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::declarations::{Base, Record, is_qualifier, is_record_keyword};
use crate::lex::{is_name, words};
use crate::macros::Obstacle;
use crate::unit::Unit;

/// Bounds the chains of typedefs, which C lets refer to themselves through a tag.
const MAX_TYPEDEFS: usize = 64;

/// A parameter as the driver reports it.
#[derive(Debug)]
pub struct TypedParam<'a> {
    /// The parameter's name.
    pub name: &'a str,
    /// The type's name, which may be a typedef.
    pub type_name: &'a str,
    /// Whether the compiler reports that the parameter points at pointers.
    pub measured_as_table: bool,
}

/// Finds the kernel parameters whose memory holds pointers that the kernel may dereference.
#[derive(Debug)]
pub struct StoredPointers<'a> {
    unit: Result<&'a Unit, &'a Obstacle>,
    /// Each typedef's stars, and the type that it starts from.
    typedefs: HashMap<&'a str, (usize, Base)>,
    tags: HashMap<&'a str, Record>,
    records: Vec<Record>,
}

/// The members that are pointers, each with its number of array dimensions.
type Members<'a> = HashMap<&'a str, usize>;

impl<'a> StoredPointers<'a> {
    /// Collects the typedefs and structs of `unit`. If the source could not be read, every table of pointers is reported.
    pub fn new(unit: Result<&'a Unit, &'a Obstacle>) -> Self {
        let mut types =
            Self { unit, typedefs: HashMap::new(), tags: HashMap::new(), records: Vec::new() };
        let Ok(unit) = unit else { return types };
        for at in 0..unit.expansion.words.len() {
            if let Some(record) = unit.record_at(at) {
                types.records.push(record);
                if let Some(tag) = record.tag {
                    types.tags.entry(unit.word(tag)).or_insert(record);
                }
            }
            if unit.word(at) != "typedef" {
                continue;
            }
            let Some(typedef) = unit.declaration(at..unit.statement_end(at)) else { continue };
            for declarator in typedef.declarators {
                let meaning = (declarator.stars, typedef.base);
                types.typedefs.entry(unit.word(declarator.name)).or_insert(meaning);
            }
        }
        types
    }

    /// For each of a kernel's parameters, a description of a possible dereference of a pointer that is stored in it.
    pub fn dereferences(&self, kernel: &str, params: &[TypedParam<'_>]) -> Vec<Option<String>> {
        let shapes: Vec<_> = params.iter().map(|param| self.shape(param)).collect();
        let tables = params.iter().zip(&shapes).filter(|(_, shape)| shape.0 > 1);
        let tables: Vec<&str> = tables.map(|(param, _)| param.name).collect();
        let dereference = |(param, shape): (&TypedParam<'_>, (usize, Option<Record>))| match shape {
            (2.., _) => {
                self.table_dereference(kernel, param.name, &tables).unwrap_or_else(|obstacle| {
                    Some(format!(
                        "it points at pointers, whose uses cannot be checked since {obstacle}"
                    ))
                })
            }
            (_, record) => self.member_dereference(self.unit.ok()?, kernel, record?),
        };
        params.iter().zip(shapes).map(dereference).collect()
    }

    /// The levels of pointer in a parameter's type, and the struct behind them.
    fn shape(&self, param: &TypedParam<'_>) -> (usize, Option<Record>) {
        let words = words(param.type_name);
        let stars = words.iter().filter(|word| matches!(word.as_str(), "*" | "&")).count();
        let is_type =
            |word: &&String| is_name(word) && !is_qualifier(word) && !is_record_keyword(word);
        let name = words.iter().rfind(is_type).map_or("", String::as_str);
        if param.measured_as_table && !self.typedefs.contains_key(name) {
            return (2, None);
        }
        let (more, record) = self.resolve(name, words.iter().any(|word| is_record_keyword(word)));
        (stars + more, record)
    }

    /// The stars that typedefs add to a type's name, and the struct at their end.
    fn resolve<'n>(&self, mut name: &'n str, mut is_tag: bool) -> (usize, Option<Record>)
    where
        'a: 'n,
    {
        let (Ok(unit), mut stars) = (self.unit, 0) else { return (0, None) };
        for _ in 0..MAX_TYPEDEFS {
            if is_tag {
                break;
            }
            let Some(&(more, base)) = self.typedefs.get(name) else { break };
            stars += more;
            match base {
                Base::Defined(record) => return (stars, Some(record)),
                Base::Named(at) => {
                    (name, is_tag) = (unit.word(at), is_record_keyword(unit.before(at)))
                }
            }
        }
        (stars, self.tags.get(name).copied())
    }

    fn table_dereference(
        &self,
        kernel: &str,
        name: &str,
        tables: &[&str],
    ) -> Result<Option<String>, Obstacle> {
        let unit = self.unit?;
        unit.check_complete()?;
        let (_, brace) = unit.definition(kernel)?;
        let ends_a_slot =
            |at| unit.word(at) == "]" && tables.contains(&unit.before(unit.opening(at)));
        let is_use = |&at: &usize| unit.word(at) == name && !unit.is_member(at);
        let value = |at: usize| match (unit.before(at), unit.word(at + 1)) {
            (_, "[") => at..unit.outline.end_of(at + 1) + 1,
            ("*", _) => at - 1..at + 1,
            _ => at..at + 1,
        };
        let mut uses = (brace..unit.outline.end_of(brace)).filter(is_use);
        let found = uses.find(|&at| !unit.is_harmless(value(at), ends_a_slot));
        Ok(found
            .map(|at| format!("it points at pointers, and {} may follow one", unit.location(at))))
    }

    fn member_dereference(&self, unit: &'a Unit, kernel: &str, record: Record) -> Option<String> {
        let (mut members, mut inside) = (Members::new(), HashSet::new());
        self.collect(unit, record, &mut members, &mut inside);
        if members.is_empty() {
            return None;
        }
        let is_use = |at: usize| unit.is_member(at) && members.contains_key(unit.word(at));
        let value = |at: usize| {
            let index = |end: usize, _| {
                if unit.word(end) == "[" { unit.outline.end_of(end) + 1 } else { end }
            };
            unit.postfix_start(at)..(0..members[unit.word(at)]).fold(at + 1, index)
        };
        let uses: Vec<usize> = (0..unit.expansion.words.len()).filter(|&at| is_use(at)).collect();
        let slot_ends: HashSet<usize> = uses.iter().map(|&at| value(at).end - 1).collect();
        // A kernel's own pointers are real ones, so a member that gets one is safe to dereference.
        let gets_real_pointer = |&&at: &&usize| {
            let equals = value(at).end;
            unit.word(equals) == "=" && {
                let last = unit.statement_end(equals) - 1;
                !slot_ends.contains(&last) && !matches!(unit.word(last), "0" | "NULL" | "nullptr")
            }
        };
        let filled: HashSet<&str> =
            uses.iter().filter(gets_real_pointer).map(|&at| unit.word(at)).collect();
        // Expressions are not typed here, so a name that another struct has too counts only behind a
        // variable that is declared with one of these types.
        let others = self.records.iter().filter(|other| !inside.contains(&other.keyword));
        let declarators = others
            .flat_map(|&other| unit.members(other))
            .flatten()
            .flat_map(|member| member.declarators);
        let shared: HashSet<&str> =
            declarators.map(|declarator| unit.word(declarator.name)).collect();

        let functions = unit.outline.reachable_from(kernel).into_iter().chain([kernel]);
        let braces = functions
            .flat_map(|name| unit.outline.mentions(name))
            .filter_map(|mention| mention.body());
        let bodies: Vec<_> = braces.map(|brace| brace..unit.outline.end_of(brace)).collect();
        let found = uses.iter().copied().find(|&at| {
            bodies.iter().any(|body| body.contains(&at))
                && !filled.contains(unit.word(at))
                && (!shared.contains(unit.word(at))
                    || self
                        .declared_as(unit, value(at).start)
                        .is_some_and(|of| inside.contains(&of.keyword)))
                && !unit.is_harmless(value(at), |end| slot_ends.contains(&end))
        })?;
        let (member, location) = (unit.word(found), unit.location(found));
        Some(format!("its member `{member}` is a pointer, which {location} may follow"))
    }

    /// The struct in the last declaration of the variable that is used at `used`.
    fn declared_as(&self, unit: &Unit, used: usize) -> Option<Record> {
        let mut earlier = (0..used).rev().filter(|&at| unit.word(at) == unit.word(used));
        earlier.find_map(|name| {
            let at = (0..name).rfind(|&at| unit.word(at) != "*" && !is_qualifier(unit.word(at)))?;
            self.resolve(unit.word(at), is_record_keyword(unit.before(at))).1
        })
    }

    /// Adds the pointers of `record` and of the structs inside it. `inside` gets their keywords.
    fn collect(
        &self,
        unit: &'a Unit,
        record: Record,
        members: &mut Members<'a>,
        inside: &mut HashSet<usize>,
    ) {
        let mut queue = vec![record];
        while let Some(record) = queue.pop() {
            if !inside.insert(record.keyword) {
                continue;
            }
            for member in unit.members(record).into_iter().flatten() {
                let (stars, inner) = match member.base {
                    Base::Defined(inner) => (0, Some(inner)),
                    Base::Named(at) => {
                        self.resolve(unit.word(at), is_record_keyword(unit.before(at)))
                    }
                };
                let (pointers, values): (Vec<_>, Vec<_>) =
                    member.declarators.iter().partition(|declarator| stars + declarator.stars > 0);
                members.extend(
                    pointers.iter().map(|pointer| (unit.word(pointer.name), pointer.dimensions)),
                );
                if pointers.is_empty() || !values.is_empty() {
                    queue.extend(inner);
                }
            }
        }
    }
}

impl Unit {
    /// The word in front of `at`, which is empty at the start.
    fn before(&self, at: usize) -> &str {
        self.word(at.wrapping_sub(1))
    }

    fn is_member(&self, at: usize) -> bool {
        matches!(self.before(at), "." | "->")
    }

    /// The position of the next semicolon outside brackets.
    fn statement_end(&self, mut at: usize) -> usize {
        while !matches!(self.word(at), ";" | "") {
            at = self.outline.end_of(at) + 1;
        }
        at
    }

    /// The position of the bracket that the one at `close` closes.
    fn opening(&self, close: usize) -> usize {
        (0..close).rfind(|&at| self.outline.end_of(at) == close).unwrap_or(close)
    }

    /// The start of an expression such as `a[i].b->c`, given the position of its last name.
    fn postfix_start(&self, mut at: usize) -> usize {
        loop {
            at = match (self.before(at), self.word(at)) {
                ("." | "->", _) => at - 1,
                ("]" | ")", "." | "->" | "[") => self.opening(at - 1).min(at - 1),
                (name, "." | "->" | "[") if is_name(name) => at - 1,
                _ => return at,
            };
        }
    }

    /// Whether the pointer that `value` yields is only compared, replaced, cast to a number, or copied to a
    /// slot whose uses are checked too. `ends_a_slot` tells whether such a slot ends at a position.
    fn is_harmless(&self, mut value: Range<usize>, ends_a_slot: impl Fn(usize) -> bool) -> bool {
        loop {
            let mut cast = value.start;
            while self.follows_a_cast(cast) {
                cast = self.opening(cast - 1);
            }
            value = match (self.before(value.start), self.word(value.end)) {
                ("sizeof", _) => return true,
                ("*" | "&", _) | (_, "[" | "->" | "." | "++" | "--") => return false,
                _ if cast < value.start && self.is_cast_to_number(cast) => return true,
                _ if cast < value.start => cast..value.end,
                ("(", ")") => match self.before(value.start - 1) {
                    "if" | "while" | "sizeof" => return true,
                    callee if is_name(callee) => return false,
                    _ => value.start - 1..value.end + 1,
                },
                _ => break,
            };
        }
        let is_test = |word| matches!(word, "==" | "!=" | "<" | ">" | "<=" | ">=" | "&&" | "||");
        match (self.before(value.start), self.word(value.end)) {
            ("=", ";") => value.start >= 2 && ends_a_slot(value.start - 2),
            (before, after) => {
                before == "!" || is_test(before) || is_test(after) || matches!(after, "=" | "?")
            }
        }
    }

    /// Whether a cast stands in front of `at`.
    fn follows_a_cast(&self, at: usize) -> bool {
        self.before(at) == ")" && {
            let open = self.opening(at - 1);
            open < at - 1 && !matches!(self.before(open), "if" | "while" | "for")
        }
    }

    /// Whether the cast that starts at `open` is to an integer, or to `void`.
    fn is_cast_to_number(&self, open: usize) -> bool {
        const NUMBERS: [&str; 10] = [
            "void",
            "bool",
            "unsigned",
            "int",
            "uint",
            "long",
            "ulong",
            "size_t",
            "intptr_t",
            "uintptr_t",
        ];
        (open + 1..self.outline.end_of(open)).all(|at| NUMBERS.contains(&self.word(at)))
    }
}
