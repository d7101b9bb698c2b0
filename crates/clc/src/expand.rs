//! Expands the user's macros, and remembers which stretch of source each resulting word came from.
//! The driver's own macros are left as they are.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::lex::{Line, Role, Token, without_digraph};
use crate::macros::{Macro, Macros, Obstacle};

const MAX_DEPTH: usize = 128;
/// The most words that all macros together may produce. Beyond this limit, the kernel gets a wrapper instead of edits.
const MAX_EXPANDED_WORDS: usize = 1 << 22;

/// The file name that `#line` gives to the user's own text. NVRTC's log uses the same name.
pub(crate) const MAIN_FILE: &str = "\"source\"";

/// A source after macro expansion. A *word* is the text of one token.
#[derive(Debug)]
pub(crate) struct Expansion {
    pub words: Vec<String>,
    /// The sites in source order. Each word belongs to exactly one site.
    pub sites: Vec<Site>,
    /// The macros that are defined at the end of the source.
    pub macros: Macros,
    /// Whether a pragma may change the layouts of structs.
    pub has_packing: bool,
}

/// One token of the source, or one whole macro invocation.
#[derive(Debug)]
pub(crate) struct Site {
    pub span: Range<usize>,
    pub words: Range<usize>,
    pub location: Location,
    /// The reason why replacing the span by its words might change the meaning.
    pub ambiguity: Option<Ambiguity>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Ambiguity {
    /// Macros that were not seen may take part.
    Incomplete,
    /// The words are right, but include a macro's name, which the driver would expand if they were written out.
    Leftover,
    /// The macro does something that drivers may treat differently, which the text describes.
    Macro(&'static str),
}

/// A line as the user's editor numbers it.
#[derive(Clone, Debug)]
pub(crate) struct Location {
    line: usize,
    /// The name of an included file, in quotes.
    file: Option<Arc<str>>,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}", self.line)?;
        self.file.as_ref().map_or(Ok(()), |file| write!(f, " of {file}"))
    }
}

#[derive(Clone)]
struct Word {
    text: String,
    after_space: bool,
    /// The value of `__LINE__` here. As in Clang, a macro's words are on the line where its invocation ends.
    line: usize,
    /// Whether the word was met while its own macro was being expanded. Such a word is never expanded again.
    frozen: bool,
    /// Part of an expanded argument, in which the driver has replaced its own macros too.
    prescanned: bool,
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

#[derive(Default)]
struct Expander {
    input: VecDeque<Input>,
    macros: Macros,
    /// The macros whose expansions are being scanned, outermost first.
    open: Vec<String>,
    depth: usize,
    made_words: usize,
    site_end: usize,
    ambiguity: Option<Ambiguity>,
    /// Whether a name in [`Macros::conditional`] was met.
    met_conditional: bool,
    has_packing: bool,
    /// The amount that the last `#line` adds to each token's line number.
    line_shift: usize,
    /// The file that the last `#line` named.
    file: Option<Arc<str>>,
}

impl Expansion {
    pub fn new(lines: Vec<Line>, options: &str) -> Result<Self, Obstacle> {
        let mut expander =
            Expander { macros: Macros::from_options(options), ..Expander::default() };
        for line in lines {
            match line.role() {
                Role::Code => expander.input.extend(line.tokens.into_iter().map(Input::Token)),
                _ => expander.input.push_back(Input::Directive(line)),
            }
        }
        let (mut all, mut sites) = (Vec::new(), Vec::new());
        while let Some(token) = expander.next_token() {
            expander.ambiguity = None;
            let (start, location) = (token.span.start, expander.location(&token));
            let words =
                expander.scan(vec![expander.word(token)], Scope::Source).ok_or_else(|| {
                    format!("the macro at {location} nests too deeply, or expands to too much")
                })?;
            for (at, Word { text, .. }) in words.iter().enumerate() {
                let may_be_called = words.get(at + 1).is_none_or(|next| next.text == "(");
                if expander.macros.get(text).is_some_and(|it| it.params.is_none() || may_be_called)
                {
                    expander.ambiguity.get_or_insert(Ambiguity::Leftover);
                } else if text == "__COUNTER__" {
                    expander.mark_ambiguous("uses `__COUNTER__`");
                } else if text.starts_with('"') && text.contains("pop_macro") {
                    expander.lose_track(|| format!("{location} has a `pop_macro` pragma"));
                } else if text.starts_with('"') && text.contains("pack") {
                    expander.has_packing = true;
                }
            }
            let first = all.len();
            all.extend(words.into_iter().map(|word| word.text));
            let (span, words) = (start..expander.site_end, first..all.len());
            sites.push(Site { span, words, location, ambiguity: expander.ambiguity });
        }
        Ok(Self { words: all, sites, macros: expander.macros, has_packing: expander.has_packing })
    }

    /// The sites that some words come from, and those between them that gave no word.
    pub fn sites_of(&self, words: &Range<usize>) -> &[Site] {
        let end = self.sites.partition_point(|site| site.words.start < words.end);
        &self.sites[self.site_of(words.start)..end]
    }

    pub fn site_of(&self, word: usize) -> usize {
        self.sites.partition_point(|site| site.words.end <= word)
    }
}

/// The text that the operand of a directive expands to, and whether it depends on one of
/// [`Macros::conditional`].
pub(crate) fn operand(macros: &mut Macros, tokens: &[Token]) -> (Option<String>, bool) {
    let mut expander = Expander { macros: std::mem::take(macros), ..Expander::default() };
    let words = expander.scan_operand(tokens);
    *macros = expander.macros;
    (words.map(|words| spelling(&words, str::to_owned)), expander.met_conditional)
}

/// The words, with a space wherever the source has any between them.
fn spelling(words: &[Word], spell: impl Fn(&str) -> String) -> String {
    let spaced = |(index, word): (usize, &Word)| {
        format!("{}{}", if index > 0 && word.after_space { " " } else { "" }, spell(&word.text))
    };
    words.iter().enumerate().map(spaced).collect()
}

impl Expander {
    fn word(&self, token: Token) -> Word {
        let (line, after_space) = (token.line.wrapping_add(self.line_shift), token.after_space);
        Word { text: token.text, after_space, line, frozen: false, prescanned: false }
    }

    fn location(&self, token: &Token) -> Location {
        Location { line: token.line.wrapping_add(self.line_shift), file: self.file.clone() }
    }

    fn mark_ambiguous(&mut self, reason: &'static str) {
        self.ambiguity.get_or_insert(Ambiguity::Macro(reason));
    }

    fn lose_track(&mut self, reason: impl FnOnce() -> Obstacle) {
        self.macros.incomplete.get_or_insert_with(reason);
    }

    /// The next token of the source, after obeying the directives before it.
    fn next_token(&mut self) -> Option<Token> {
        loop {
            match self.input.pop_front()? {
                Input::Token(token) => {
                    self.site_end = token.span.end;
                    return Some(token);
                }
                Input::Directive(line) => self.obey(&line),
            }
            // Spelling the macro out would erase the directive.
            self.mark_ambiguous("has a directive among its arguments");
        }
    }

    fn obey(&mut self, line: &Line) {
        match (line.role(), line.word(1)) {
            (Role::Define, _) => self.macros.define(&line.tokens[2..], None),
            (Role::Undef, _) => self.macros.undefine(line.word(2)),
            (Role::Opaque, name) => {
                let location = self.location(&line.tokens[0]);
                self.lose_track(|| match name {
                    "pragma" => format!("{location} has a `pop_macro` pragma"),
                    "include" => {
                        format!(
                            "the `#include` at {location} does not lead to exactly one text file"
                        )
                    }
                    _ => format!("{location} has an `#{name}`"),
                });
            }
            (_, "pragma") => {
                self.has_packing |= matches!(line.word(2), "pack" | "options" | "align")
            }
            (_, "line") => self.renumber(line, 2),
            // A preprocessor's output has these, as in `# 7 "file"`.
            (_, name) if name.starts_with(|c: char| c.is_ascii_digit()) => self.renumber(line, 1),
            _ => {}
        }
    }

    fn renumber(&mut self, line: &Line, operand: usize) {
        let words = self.scan_operand(&line.tokens[operand..]).unwrap_or_default();
        if let Some(number) = words.first().and_then(|word| word.text.parse().ok()) {
            self.line_shift = usize::wrapping_sub(number, line.next);
        }
        if let Some(file) = words.get(1) {
            self.file = (file.text != MAIN_FILE).then(|| file.text.as_str().into());
        }
    }

    fn scan_operand(&mut self, tokens: &[Token]) -> Option<Vec<Word>> {
        self.scan_argument(tokens.iter().map(|token| self.word(token.clone())).collect())
    }

    /// Expands `words` completely. `None` means that a limit was passed, or the source is broken.
    fn scan(&mut self, words: Vec<Word>, scope: Scope) -> Option<Vec<Word>> {
        let mut pending: Vec<Pending> = words.into_iter().rev().map(Pending::Word).collect();
        let mut output = Vec::new();
        while let Some(mut word) = self.pop(&mut pending) {
            self.met_conditional |= self.macros.conditional.contains(&word.text);
            let definition = if word.frozen { None } else { self.macros.get(&word.text) };
            let Some(definition) =
                definition.filter(|d| d.params.is_none() || self.at_paren(&pending, scope))
            else {
                if word.text == "__LINE__" {
                    word.text = word.line.to_string();
                }
                output.push(word);
                continue;
            };
            let (args, last_line) = match &definition.params {
                Some(params) => self.arguments(
                    &mut pending,
                    scope,
                    definition.variadic.then_some(params.len()),
                )?,
                None => (Vec::new(), word.line),
            };
            let mut replacement = self.substitute(&definition, &args)?;
            self.made_words += replacement.len() + 1;
            if self.made_words > MAX_EXPANDED_WORDS || self.open.len() > MAX_DEPTH {
                return None;
            }
            if self.macros.incomplete.is_some() {
                self.ambiguity = Some(Ambiguity::Incomplete);
            } else if let Some(reason) = definition.ambiguity {
                self.mark_ambiguous(reason);
            }
            replacement.iter_mut().for_each(|made| made.line = last_line);
            if let Some(first) = replacement.first_mut() {
                first.after_space = word.after_space;
            }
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

    /// Reads from an opening parenthesis to the closing one, and returns the line of the latter too. The argument
    /// numbered `most`, if given, takes all the rest.
    fn arguments(
        &mut self,
        pending: &mut Vec<Pending>,
        scope: Scope,
        most: Option<usize>,
    ) -> Option<(Vec<Vec<Word>>, usize)> {
        let (mut args, mut depth) = (vec![Vec::new()], 0);
        loop {
            let word = match self.pop(pending) {
                Some(word) => word,
                None if scope == Scope::Source => {
                    self.next_token().map(|token| self.word(token))?
                }
                None => return None,
            };
            depth += i32::from(word.text == "(") - i32::from(word.text == ")");
            match (word.text.as_str(), depth) {
                ("(", 1) => {}
                (")", 0) => return Some((args, word.line)),
                (",", 1) if most != Some(args.len()) => args.push(Vec::new()),
                _ => args.last_mut()?.push(word),
            }
        }
    }

    fn substitute(&mut self, definition: &Macro, args: &[Vec<Word>]) -> Option<Vec<Word>> {
        let params = definition.params.as_deref().unwrap_or_default();
        let argument = |name: &String| {
            let index = params.iter().position(|param| param == name)?;
            Some(args.get(index).cloned().unwrap_or_default())
        };
        let mut output: Vec<Word> = Vec::new();
        // Whether `##` came last, and whether its left operand was an empty argument.
        let (mut pasting, mut left_is_empty) = (false, true);
        let mut body = definition.body.iter().peekable();
        while let Some(token) = body.next() {
            let text = &token.text;
            if text == "##" {
                pasting = true;
                continue;
            }
            let beside_paste = pasting || body.peek().is_some_and(|next| next.text == "##");
            let mut words = match argument(text) {
                Some(words) if beside_paste => words,
                Some(words) => self.scan_argument(words)?,
                None if text == "#" && definition.params.is_some() => {
                    let quoted = body.next().and_then(|param| argument(&param.text));
                    let text = self.stringify(quoted.as_deref());
                    vec![Word { text, ..self.word(token.clone()) }]
                }
                None => vec![self.word(token.clone())],
            };
            if text == "__VA_OPT__" {
                self.mark_ambiguous("uses `__VA_OPT__`");
            }
            if let Some(first) = words.first_mut() {
                first.after_space = token.after_space;
            }
            let is_empty = words.is_empty();
            let is_rest = definition.variadic && params.last() == Some(text);
            if pasting && !left_is_empty && is_rest && is_empty {
                // GNU's `, ## __VA_ARGS__` drops the comma. Compilers agree on that only where the argument is left out.
                if output.pop_if(|last| last.text == ",").is_some() && args.len() >= params.len() {
                    self.mark_ambiguous("pastes a comma to an empty list of arguments");
                }
            } else if pasting && !left_is_empty {
                self.paste(&mut output, &mut words);
            }
            (left_is_empty, pasting) = (is_empty && (left_is_empty || !pasting), false);
            output.extend(words);
            if output.len() > MAX_EXPANDED_WORDS {
                return None;
            }
        }
        Some(output)
    }

    /// The string literal that `#` makes of an argument.
    fn stringify(&mut self, argument: Option<&[Word]>) -> String {
        if argument.is_none() {
            self.mark_ambiguous("applies `#` to something other than a parameter");
        }
        let words = argument.unwrap_or_default();
        if words.iter().any(Word::may_be_replaced) {
            self.mark_ambiguous("applies `#` to what may be one of the driver's macros");
        }
        let escaped = |text: &str| {
            if text.starts_with(['"', '\'']) {
                text.replace('\\', "\\\\").replace('"', "\\\"")
            } else {
                text.to_owned()
            }
        };
        format!("\"{}\"", spelling(words, escaped))
    }

    /// Joins the last word of `left` to the first of `right`.
    fn paste(&mut self, left: &mut Vec<Word>, right: &mut [Word]) {
        let Some(last) = left.pop() else { return };
        match right.first_mut() {
            Some(first) if last.text != "," => {
                if last.may_be_replaced() || first.may_be_replaced() {
                    self.mark_ambiguous("applies `##` to what may be one of the driver's macros");
                }
                let text = without_digraph(format!("{}{}", last.text, first.text));
                *first = Word { text, frozen: false, prescanned: false, ..last };
            }
            _ => left.push(last),
        }
    }

    fn scan_argument(&mut self, words: Vec<Word>) -> Option<Vec<Word>> {
        self.depth += 1;
        self.made_words += words.len();
        let within_limits = self.depth <= MAX_DEPTH && self.made_words <= MAX_EXPANDED_WORDS;
        let expanded = within_limits.then(|| self.scan(words, Scope::Argument))?;
        self.depth -= 1;
        Some(expanded?.into_iter().map(|word| Word { prescanned: true, ..word }).collect())
    }
}

impl Word {
    /// Whether the driver may have put the value of one of its own macros here.
    fn may_be_replaced(&self) -> bool {
        self.prescanned && may_be_predefined(&self.text)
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
