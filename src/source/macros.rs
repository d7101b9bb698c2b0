//! Macro definitions, from `#define` lines and from `-D` options.

use std::collections::HashMap;
use std::rc::Rc;

use super::lex::{self, Token};
use super::options::Options;

pub(super) struct Macro {
    /// `None` for a macro without parentheses.
    pub params: Option<Vec<String>>,
    /// Whether the last parameter takes all the remaining arguments.
    pub variadic: bool,
    pub body: Vec<String>,
    /// Whether the driver may have read the body differently.
    pub doubtful: bool,
}

#[derive(Default)]
pub(super) struct Macros {
    defined: HashMap<String, Rc<Macro>>,
    /// Set once macros may have changed in a way that was not followed.
    pub incomplete: bool,
}

impl Macros {
    pub fn from_options(options: &str) -> Self {
        let options = Options::parse(options);
        let mut macros = Self { incomplete: options.reads_files, ..Self::default() };
        for (name, value) in options.macros {
            let Some(value) = value else {
                macros.undefine(&name);
                continue;
            };
            // Drivers differ in how they read quotes.
            let doubtful = value.contains(['"', '\'', '\\']);
            macros.incomplete |= name.contains(['"', '\'', '\\']);
            for line in lex::lines(&format!("{name} {value}")) {
                macros.define(&line.tokens, doubtful);
            }
        }
        macros
    }

    pub fn get(&self, name: &str) -> Option<Rc<Macro>> {
        self.defined.get(name).cloned()
    }

    /// `tokens` are what follows `#define`.
    pub fn define(&mut self, tokens: &[Token], doubtful: bool) {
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
                    doubtful,
                }
            }
            body => Macro { params: None, variadic: false, body: texts(body), doubtful },
        };
        self.defined.insert(name.text.clone(), Rc::new(definition));
    }

    pub fn undefine(&mut self, name: &str) {
        self.defined.remove(name);
    }
}
