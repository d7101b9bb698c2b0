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
    /// Whether the driver may have read the body differently.
    pub is_ambiguous: bool,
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
            // Drivers differ in how they read quotes.
            let is_ambiguous = value.contains(['"', '\'', '\\']);
            if name.contains(['"', '\'', '\\']) {
                macros.incomplete = Some(format!("drivers differ in how they read `-D{name}`"));
            }
            for line in lex::lines(&format!("{name} {value}")) {
                macros.define(&line.tokens, is_ambiguous);
            }
        }
        macros
    }

    pub fn get(&self, name: &str) -> Option<Arc<Macro>> {
        self.defined.get(name).cloned()
    }

    /// `tokens` are the rest of the line after `#define`.
    pub fn define(&mut self, tokens: &[Token], is_ambiguous: bool) {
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
                    is_ambiguous,
                }
            }
            body => Macro { params: None, variadic: false, body: body.to_vec(), is_ambiguous },
        };
        self.defined.insert(name.text.clone(), Arc::new(definition));
    }

    pub fn undefine(&mut self, name: &str) {
        self.defined.remove(name);
    }
}
