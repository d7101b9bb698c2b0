//! Expands the user's macros, and remembers which stretch of source each resulting word came from.
//! The driver's own macros are left as they are.

use std::collections::VecDeque;
use std::ops::Range;

use super::lex::{Line, Role, Token};
use super::macros::{Macro, Macros};

const MAX_DEPTH: usize = 128;
/// Words made by macros, in all. Beyond this the kernel is wrapped instead.
const MAX_MADE_WORDS: usize = 1 << 22;

pub(super) struct Expansion {
    pub words: Vec<String>,
    /// In source order. Each word belongs to exactly one.
    pub sites: Vec<Site>,
    /// Whether there may be macros or code that were not seen.
    pub incomplete: bool,
}

/// One token of the source, or one whole macro invocation.
pub(super) struct Site {
    pub span: Range<usize>,
    pub words: Range<usize>,
    /// Whether writing the words in place of the span is sure to mean the same.
    pub can_spell_out: bool,
}

#[derive(Clone)]
struct Word {
    text: String,
    /// Met during its own macro's expansion, so it is never expanded again.
    frozen: bool,
}

enum Pending {
    Word(Word),
    EndOfMacro,
}

enum Input {
    Token(Token),
    Directive(Line),
}

/// Whether a scan may read on into the source when its pending words run out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Source,
    Argument,
}

struct Expander {
    input: VecDeque<Input>,
    macros: Macros,
    /// The macros whose expansions are being scanned, outermost first.
    open: Vec<String>,
    depth: usize,
    made_words: usize,
    site_end: usize,
    site_is_doubtful: bool,
}

impl Expansion {
    pub fn new(lines: Vec<Line>, options: &str) -> Option<Self> {
        let mut input = VecDeque::new();
        for line in lines {
            match line.role() {
                Role::Code => input.extend(line.tokens.into_iter().map(Input::Token)),
                _ => input.push_back(Input::Directive(line)),
            }
        }
        let macros = Macros::from_options(options);
        let mut expander = Expander {
            input,
            macros,
            open: Vec::new(),
            depth: 0,
            made_words: 0,
            site_end: 0,
            site_is_doubtful: false,
        };
        let mut expansion = Self { words: Vec::new(), sites: Vec::new(), incomplete: false };
        while let Some(token) = expander.next_token() {
            expander.site_is_doubtful = false;
            let words = expander.scan(vec![Word::new(token.text)], Scope::Source)?;
            // The driver would expand a macro's name that is left over, if it were written out.
            let leftover = words.iter().any(|word| expander.macros.get(&word.text).is_some());
            // Their values depend on where, and how often, they are expanded.
            let placed = words.iter().any(|word| matches!(&*word.text, "__LINE__" | "__COUNTER__"));
            expander.macros.incomplete |=
                words.iter().any(|word| word.text.starts_with("\"pop_macro"));
            let first = expansion.words.len();
            expansion.words.extend(words.into_iter().map(|word| word.text));
            expansion.sites.push(Site {
                span: token.span.start..expander.site_end,
                words: first..expansion.words.len(),
                can_spell_out: !expander.site_is_doubtful && !leftover && !placed,
            });
        }
        Some(Self { incomplete: expander.macros.incomplete, ..expansion })
    }

    pub fn site_of(&self, word: usize) -> usize {
        self.sites.partition_point(|site| site.words.end <= word)
    }
}

impl Word {
    fn new(text: String) -> Self {
        Self { text, frozen: false }
    }
}

impl Expander {
    /// The next token of the source, after obeying the directives before it.
    fn next_token(&mut self) -> Option<Token> {
        loop {
            let line = match self.input.pop_front()? {
                Input::Token(token) => {
                    self.site_end = token.span.end;
                    return Some(token);
                }
                Input::Directive(line) => line,
            };
            // If this is among a macro's arguments, spelling the macro out would erase it.
            self.site_is_doubtful = true;
            match (line.role(), line.tokens.get(2)) {
                (Role::Define, _) => self.macros.define(&line.tokens[2..], false),
                (Role::Undef, Some(name)) => self.macros.undefine(&name.text),
                (Role::Opaque, _) => self.macros.incomplete = true,
                _ => {}
            }
        }
    }

    /// Expands `words` completely. `None` means that a limit was passed, or the source is broken.
    fn scan(&mut self, words: Vec<Word>, scope: Scope) -> Option<Vec<Word>> {
        let mut pending: Vec<Pending> = words.into_iter().rev().map(Pending::Word).collect();
        let mut output = Vec::new();
        while let Some(word) = self.pop(&mut pending) {
            let definition = self.macros.get(&word.text).filter(|_| !word.frozen);
            let Some(definition) =
                definition.filter(|d| d.params.is_none() || self.at_paren(&pending, scope))
            else {
                output.push(word);
                continue;
            };
            let args = match &definition.params {
                Some(params) => self.arguments(
                    &mut pending,
                    scope,
                    definition.variadic.then_some(params.len()),
                )?,
                None => Vec::new(),
            };
            let replacement = self.substitute(&definition, &args)?;
            self.made_words += replacement.len() + 1;
            if self.made_words > MAX_MADE_WORDS || self.open.len() > MAX_DEPTH {
                return None;
            }
            self.site_is_doubtful |= self.macros.incomplete || definition.doubtful;
            self.open.push(word.text);
            pending.push(Pending::EndOfMacro);
            pending.extend(replacement.into_iter().rev().map(Pending::Word));
        }
        Some(output)
    }

    fn pop(&mut self, pending: &mut Vec<Pending>) -> Option<Word> {
        loop {
            match pending.pop()? {
                Pending::EndOfMacro => drop(self.open.pop()),
                Pending::Word(word) => {
                    return Some(Word {
                        frozen: word.frozen || self.open.contains(&word.text),
                        ..word
                    });
                }
            }
        }
    }

    fn at_paren(&self, pending: &[Pending], scope: Scope) -> bool {
        let next = pending.iter().rev().find_map(|item| match item {
            Pending::Word(word) => Some(&word.text),
            Pending::EndOfMacro => None,
        });
        match (next, self.input.front()) {
            (Some(text), _) => text == "(",
            (None, Some(Input::Token(token))) => scope == Scope::Source && token.text == "(",
            _ => false,
        }
    }

    /// Reads from an opening parenthesis to its partner. The argument numbered `most`, if given,
    /// takes all the rest.
    fn arguments(
        &mut self,
        pending: &mut Vec<Pending>,
        scope: Scope,
        most: Option<usize>,
    ) -> Option<Vec<Vec<Word>>> {
        let (mut args, mut depth) = (vec![Vec::new()], 0);
        loop {
            let word = match self.pop(pending) {
                Some(word) => word,
                None if scope == Scope::Source => Word::new(self.next_token()?.text),
                None => return None,
            };
            depth += i32::from(word.text == "(") - i32::from(word.text == ")");
            match (word.text.as_str(), depth) {
                ("(", 1) => {}
                (")", 0) => return Some(args),
                (",", 1) if most != Some(args.len()) => args.push(Vec::new()),
                _ => args.last_mut()?.push(word),
            }
        }
    }

    fn substitute(&mut self, definition: &Macro, args: &[Vec<Word>]) -> Option<Vec<Word>> {
        let argument = |name: &String| {
            let index = definition.params.as_ref()?.iter().position(|param| param == name)?;
            Some(args.get(index).cloned().unwrap_or_default())
        };
        let mut output: Vec<Word> = Vec::new();
        // Whether `##` came last, and whether its left operand was an empty argument.
        let (mut pasting, mut left_is_empty) = (false, true);
        let mut body = definition.body.iter().peekable();
        while let Some(text) = body.next() {
            if text == "##" {
                pasting = true;
                continue;
            }
            let beside_paste = pasting || body.peek().is_some_and(|next| *next == "##");
            let mut words = match argument(text) {
                Some(words) if beside_paste => words,
                Some(words) => self.scan_argument(words)?,
                None if text == "#" && definition.params.is_some() => {
                    // A string's text does not matter for finding kernels.
                    self.site_is_doubtful = true;
                    body.next();
                    vec![Word::new("\"\"".to_owned())]
                }
                None => vec![Word::new(text.clone())],
            };
            self.site_is_doubtful |= text == "__VA_OPT__";
            let is_empty = words.is_empty();
            if pasting && !left_is_empty {
                self.paste(&mut output, &mut words);
            }
            (left_is_empty, pasting) = (is_empty && (left_is_empty || !pasting), false);
            output.extend(words);
            if output.len() > MAX_MADE_WORDS {
                return None;
            }
        }
        Some(output)
    }

    /// Joins the last word of `left` to the first of `right`.
    fn paste(&mut self, left: &mut Vec<Word>, right: &mut [Word]) {
        let Some(last) = left.pop() else { return };
        match right.first_mut() {
            // The GNU form `, ## __VA_ARGS__` keeps its comma only before an argument.
            None if last.text == "," => {}
            Some(first) if last.text != "," => {
                // The driver would have replaced a macro of its own first.
                self.site_is_doubtful |=
                    may_be_predefined(&last.text) || may_be_predefined(&first.text);
                *first = Word::new(last.text + &first.text);
            }
            _ => left.push(last),
        }
    }

    fn scan_argument(&mut self, words: Vec<Word>) -> Option<Vec<Word>> {
        self.depth += 1;
        self.made_words += words.len();
        let within_limits = self.depth <= MAX_DEPTH && self.made_words <= MAX_MADE_WORDS;
        let expanded = within_limits.then(|| self.scan(words, Scope::Argument))?;
        self.depth -= 1;
        expanded
    }
}

/// Whether a name has the form of one of OpenCL C's predefined macros.
fn may_be_predefined(name: &str) -> bool {
    const FAMILIES: [&str; 18] = [
        "CHAR", "SCHAR", "UCHAR", "SHRT", "USHRT", "INT", "UINT", "LONG", "ULONG", "FLT", "DBL",
        "HALF", "HUGE", "M", "FP", "CL", "CLK", "cl",
    ];
    match name.split_once('_') {
        Some(("", rest)) => rest.len() > 1,
        Some((family, rest)) => FAMILIES.contains(&family) && !rest.is_empty(),
        None => matches!(name, "MAXFLOAT" | "INFINITY" | "NAN" | "NULL"),
    }
}
