//! Macro definitions, from `#define` lines and from `-D` options.

use std::collections::HashMap;
use std::rc::Rc;

use super::lex::{self, Token};

pub(super) struct Macro {
    /// `None` for a macro without parentheses.
    pub params: Option<Vec<String>>,
    /// Whether the last parameter takes all the remaining arguments.
    pub variadic: bool,
    pub body: Vec<String>,
}

#[derive(Default)]
pub(super) struct Macros {
    defined: HashMap<String, Rc<Macro>>,
    /// Set once macros may have changed in a way that was not followed.
    pub incomplete: bool,
}

impl Macros {
    pub fn from_options(options: &str) -> Self {
        // Drivers differ in how they read quotes.
        let mut macros =
            Self { incomplete: options.contains(['"', '\'', '\\']), ..Self::default() };
        let mut words = options.split_whitespace();
        while let Some(word) = words.next() {
            let mut operand = |flag| {
                word.strip_prefix(flag).map(|rest: &str| match rest {
                    "" => words.next().unwrap_or_default(),
                    rest => rest,
                })
            };
            if let Some(definition) = operand("-D") {
                let (name, value) = definition.split_once('=').unwrap_or((definition, "1"));
                for line in lex::lines(&format!("{name} {value}")) {
                    macros.define(&line.tokens);
                }
            } else if let Some(name) = operand("-U") {
                macros.undefine(name);
            } else if word.starts_with("-include") || word.starts_with("-imacros") {
                macros.incomplete = true;
            }
        }
        macros
    }

    pub fn get(&self, name: &str) -> Option<Rc<Macro>> {
        self.defined.get(name).cloned()
    }

    /// `tokens` are what follows `#define`.
    pub fn define(&mut self, tokens: &[Token]) {
        let [name, rest @ ..] = tokens else { return };
        let texts = |tokens: &[Token]| tokens.iter().map(|token| token.text.clone()).collect();
        let definition = match rest {
            [open, rest @ ..] if open.text == "(" && !open.after_space => {
                let Some(close) = rest.iter().position(|token| token.text == ")") else { return };
                let list =
                    rest[..close].split(|token| token.text == ",").filter_map(<[Token]>::first);
                let name_of = |first: &Token| first.text.replace("...", "__VA_ARGS__");
                Macro {
                    params: Some(list.map(name_of).collect()),
                    variadic: rest[..close].last().is_some_and(|token| token.text == "..."),
                    body: texts(&rest[close + 1..]),
                }
            }
            body => Macro { params: None, variadic: false, body: texts(body) },
        };
        self.defined.insert(name.text.clone(), Rc::new(definition));
    }

    pub fn undefine(&mut self, name: &str) {
        self.defined.remove(name);
    }
}
