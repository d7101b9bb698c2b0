//! Splits source into preprocessor tokens, a logical line at a time. Comments are dropped.

use std::ops::Range;

#[derive(Clone, Debug)]
pub(crate) struct Token {
    pub text: String,
    pub span: Range<usize>,
    pub after_space: bool,
    /// The physical line, counted from 1. `#line` does not affect it.
    pub line: usize,
}

pub(crate) struct Line {
    /// A line has at least one token.
    pub tokens: Vec<Token>,
    /// The byte offset of the line's break.
    pub end: usize,
    /// The number of the next line, counted as [`Token::line`] is.
    pub next: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Code,
    If,
    /// `#else` or any `#elif`.
    Else,
    EndIf,
    Define,
    Undef,
    /// Changes macros in ways that cannot be followed here.
    Opaque,
    OtherDirective,
}

impl Role {
    pub fn is_conditional(self) -> bool {
        matches!(self, Self::If | Self::Else | Self::EndIf)
    }
}

impl Line {
    /// The text of a token, or an empty string past the line's end.
    pub fn word(&self, index: usize) -> &str {
        self.tokens.get(index).map_or("", |token| &token.text)
    }

    pub fn role(&self) -> Role {
        match (self.word(0), self.word(1)) {
            ("#", "if" | "ifdef" | "ifndef") => Role::If,
            ("#", "else" | "elif" | "elifdef" | "elifndef") => Role::Else,
            ("#", "endif") => Role::EndIf,
            ("#", "define") => Role::Define,
            ("#", "undef") => Role::Undef,
            ("#", "include" | "include_next" | "import") => Role::Opaque,
            ("#", "pragma") if self.word(2) == "pop_macro" => Role::Opaque,
            ("#", _) => Role::OtherDirective,
            _ => Role::Code,
        }
    }
}

pub(crate) fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '$'
}

pub(crate) fn is_name(text: &str) -> bool {
    text.chars().all(is_name_char) && text.starts_with(|c: char| !c.is_ascii_digit())
}

pub(crate) fn line_breaks(text: &str) -> usize {
    text.matches(['\n', '\r']).count() - text.matches("\r\n").count()
}

/// Replaces trigraphs, as the first phase of translating C does. C++17 has no trigraphs.
pub(crate) fn without_trigraphs(source: &str) -> String {
    let pairs = "=(/)'<!>-".chars().zip(["#", "[", "\\", "]", "^", "{", "|", "}", "~"]);
    pairs.fold(source.to_owned(), |text, (last, meant)| text.replace(&format!("??{last}"), meant))
}

/// Each character with its position, without the backslash-newline pairs.
fn splice(source: &str) -> Vec<(usize, char)> {
    let mut spliced = Vec::with_capacity(source.len());
    let mut resume = 0;
    for (position, c) in source.char_indices() {
        if position < resume {
            continue;
        }
        // Compilers accept spaces between the backslash and the line break.
        let rest = (c == '\\')
            .then(|| source[position + 1..].trim_start_matches([' ', '\t', '\x0b', '\x0c']));
        let next_line = rest.and_then(|rest| {
            ["\r\n", "\n\r", "\n", "\r"].iter().find_map(|end| rest.strip_prefix(end))
        });
        match next_line {
            Some(next_line) => resume = source.len() - next_line.len(),
            None => spliced.push((position, c)),
        }
    }
    spliced
}

pub(crate) fn lines(source: &str) -> Vec<Line> {
    let (positions, chars): (Vec<usize>, Vec<char>) = splice(source).into_iter().unzip();
    let (mut lines, mut tokens) = (Vec::new(), Vec::new());
    let (mut at, mut after_space) = (0, false);
    let (mut counted, mut number) = (0, 1);
    let mut line_at = |position: usize| {
        number += line_breaks(&source[counted..position]);
        counted = position;
        number
    };
    while at < chars.len() {
        let rest = &chars[at..];
        if matches!(rest[0], '\n' | '\r') && !tokens.is_empty() {
            let end = positions[at];
            lines.push(Line { tokens: std::mem::take(&mut tokens), end, next: line_at(end) + 1 });
        }
        if let Some(len) = space_len(rest) {
            (at, after_space) = (at + len, true);
            continue;
        }
        let last = at + token_len(rest) - 1;
        let span = positions[at]..positions[last] + chars[last].len_utf8();
        let (text, line) =
            (without_digraph(chars[at..=last].iter().collect()), line_at(span.start));
        tokens.push(Token { text, span, after_space, line });
        (at, after_space) = (last + 1, false);
    }
    if !tokens.is_empty() {
        lines.push(Line { tokens, end: source.len(), next: line_at(source.len()) + 1 });
    }
    lines
}

/// The text of each preprocessor token in `source`, without comments.
pub fn words(source: &str) -> Vec<String> {
    lines(source).into_iter().flat_map(|line| line.tokens).map(|token| token.text).collect()
}

/// Each line, with the value of `__LINE__` on the line after it.
pub(crate) fn numbered_lines(source: &str) -> impl Iterator<Item = (Line, usize)> {
    let mut shift = 0usize;
    lines(source).into_iter().map(move |line| {
        if let ("#", "line", Ok(number)) = (line.word(0), line.word(1), line.word(2).parse()) {
            shift = usize::wrapping_sub(number, line.next);
        }
        let next_number = line.next.wrapping_add(shift);
        (line, next_number)
    })
}

pub(crate) fn without_digraph(token: String) -> String {
    match token.as_str() {
        "%:%:" => "##",
        "%:" => "#",
        "<:" => "[",
        ":>" => "]",
        "<%" => "{",
        "%>" => "}",
        _ => return token,
    }
    .to_owned()
}

fn space_len(rest: &[char]) -> Option<usize> {
    match rest {
        ['/', '/', ..] => {
            Some(rest.iter().position(|c| matches!(c, '\n' | '\r')).unwrap_or(rest.len()))
        }
        ['/', '*', body @ ..] => Some(
            body.windows(2).position(|pair| pair == ['*', '/']).map_or(rest.len(), |end| end + 4),
        ),
        [c, ..] if c.is_whitespace() => Some(1),
        _ => None,
    }
}

fn token_len(rest: &[char]) -> usize {
    const OPERATORS: [&str; 32] = [
        "%:%:", "->*", "<<=", ">>=", "...", "->", "++", "--", "<<", ">>", "<=", ">=", "==", "!=",
        "&&", "||", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "##", "::", ".*", "%:", "<:",
        ":>", "<%", "%>",
    ];
    match rest {
        // As in C++'s `Pair<::T>`.
        ['<', ':', ':', next, ..] if !matches!(next, ':' | '>') => 1,
        ['0'..='9', ..] | ['.', '0'..='9', ..] => {
            let continues = |pair: &[char]| {
                matches!(pair, ['e' | 'E' | 'p' | 'P', '+' | '-'] | [_, '.'])
                    || is_name_char(pair[1])
                    || (pair[0].is_ascii_hexdigit() && pair[1] == '\'')
            };
            1 + rest.windows(2).take_while(|pair| continues(pair)).count()
        }
        [c, ..] if is_name_char(*c) => rest.iter().take_while(|&&c| is_name_char(c)).count(),
        [quote @ ('"' | '\''), ..] => {
            // An open quote ends with its line, as an apostrophe in `#if 0` prose does.
            let mut len = 1;
            while let Some(&c) = rest.get(len).filter(|c| !matches!(c, '\n' | '\r')) {
                len += if c == '\\' { 2 } else { 1 };
                if c == *quote {
                    break;
                }
            }
            len.min(rest.len())
        }
        _ => {
            let starts =
                |operator: &&&str| operator.chars().eq(rest.iter().copied().take(operator.len()));
            OPERATORS.iter().find(starts).map_or(1, |operator| operator.len())
        }
    }
}
