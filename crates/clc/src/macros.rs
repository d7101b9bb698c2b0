//! Macro definitions, from `#define` lines and from `-D` options.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::lex::{self, Token};
use crate::options::Options;

/// The reason why a source cannot be analysed or edited, worded as a clause of a longer message.
pub type Obstacle = String;

#[derive(Debug)]
pub(crate) struct Macro {
    /// `None` for a macro without parentheses.
    pub params: Option<Vec<String>>,
    /// Whether the last parameter takes all the remaining arguments.
    pub variadic: bool,
    pub body: Vec<Token>,
    /// The reason why the driver may have another body.
    pub ambiguity: Option<&'static str>,
}

#[derive(Debug, Default)]
pub(crate) struct Macros {
    defined: HashMap<String, Arc<Macro>>,
    /// Set once macros may have changed in a way that was not followed.
    pub incomplete: Option<Obstacle>,
    /// The names that were defined or undefined in a branch that may not be taken.
    pub conditional: HashSet<String>,
}

impl Macros {
    pub fn from_options(options: &str) -> Self {
        let options = Options::parse(options);
        let incomplete = (!options.forced_includes.is_empty())
            .then(|| "an option reads macros from a file".into());
        let mut macros = Self { incomplete, ..Self::default() };
        for (name, value) in options.macros {
            let Some(value) = value else {
                macros.undefine(&name);
                continue;
            };
            // Drivers differ in how they read quotes, and may read their own header after the options.
            let ambiguity = if value.contains(['"', '\'', '\\']) {
                Some("uses a `-D` option with quotes or backslashes")
            } else {
                is_integer_built_in(name.split('(').next().unwrap_or_default())
                    .then_some("uses a `-D` option for one of OpenCL C's own names")
            };
            if name.contains(['"', '\'', '\\']) {
                macros.incomplete = Some(format!("drivers differ in how they read `-D{name}`"));
            }
            for line in lex::lines(&format!("{name} {value}")) {
                macros.define(&line.tokens, ambiguity);
            }
        }
        macros
    }

    pub fn get(&self, name: &str) -> Option<Arc<Macro>> {
        self.defined.get(name).cloned()
    }

    /// `tokens` are the rest of the line after `#define`.
    pub fn define(&mut self, tokens: &[Token], ambiguity: Option<&'static str>) {
        let [name, rest @ ..] = tokens else { return };
        let definition = match rest {
            [open, rest @ ..] if open.text == "(" && !open.after_space => {
                let Some(close) = rest.iter().position(|token| token.text == ")") else { return };
                let list =
                    rest[..close].split(|token| token.text == ",").filter_map(<[Token]>::first);
                let name_of = |first: &Token| first.text.replace("...", "__VA_ARGS__");
                Macro {
                    params: Some(list.map(name_of).collect()),
                    variadic: rest[..close].last().is_some_and(|token| token.text == "..."),
                    body: rest[close + 1..].to_vec(),
                    ambiguity,
                }
            }
            body => Macro { params: None, variadic: false, body: body.to_vec(), ambiguity },
        };
        self.defined.insert(name.text.clone(), Arc::new(definition));
    }

    pub fn undefine(&mut self, name: &str) {
        self.defined.remove(name);
    }
}

/// Whether OpenCL C gives a name to an integer constant or function, which a driver's header may define as a macro.
fn is_integer_built_in(name: &str) -> bool {
    const FUNCTIONS: [&str; 20] = [
        "abs",
        "abs_diff",
        "add_sat",
        "bitselect",
        "clamp",
        "clz",
        "ctz",
        "hadd",
        "mad24",
        "mad_hi",
        "mad_sat",
        "max",
        "min",
        "mul24",
        "mul_hi",
        "popcount",
        "rhadd",
        "rotate",
        "select",
        "sub_sat",
    ];
    let (family, rest) = name.split_once('_').unwrap_or((name, ""));
    match family.strip_prefix('U').unwrap_or(family) {
        "CHAR" | "SCHAR" | "SHRT" | "INT" | "LONG" => matches!(rest, "MIN" | "MAX" | "BIT"),
        "FLT" | "DBL" | "HALF" => ["DIG", "EXP", "RADIX"].iter().any(|end| rest.ends_with(end)),
        "FP" => rest.starts_with("ILOGB"),
        "CLK" | "as" | "convert" | "atom" | "atomic" => !rest.is_empty(),
        _ => FUNCTIONS.contains(&name) || name.starts_with("vload") || name.starts_with("vstore"),
    }
}
