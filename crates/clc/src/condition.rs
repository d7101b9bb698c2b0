//! Evaluates the expression of an `#if`, for a guess that the driver then checks.

use crate::expand;
use crate::lex::{self, Line, Token};
use crate::macros::Macros;

/// The binary operators, from the lowest precedence to the highest.
const OPERATORS: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", ">", "<=", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

/// A longer condition is not read, which bounds the recursion.
const MAX_WORDS: usize = 256;

/// Whether the condition of a branch holds. A condition that cannot be parsed counts as false.
pub(crate) fn holds(line: &Line, macros: &mut Macros) -> bool {
    match line.word(1) {
        "else" => true,
        "ifdef" | "elifdef" => macros.get(line.word(2)).is_some(),
        "ifndef" | "elifndef" => macros.get(line.word(2)).is_none(),
        _ => {
            let tokens = without_defined(&line.tokens[2..], macros);
            let words = lex::words(&expand::operand(macros, &tokens).0.unwrap_or_default());
            words.len() <= MAX_WORDS
                && expression(&mut &words[..], 0).is_some_and(|value| value != 0)
        }
    }
}

fn without_defined(mut tokens: &[Token], macros: &Macros) -> Vec<Token> {
    let mut replaced = Vec::new();
    while let [first, rest @ ..] = tokens {
        let (name, rest) = match rest {
            _ if first.text != "defined" => (None, rest),
            [open, name, _, rest @ ..] if open.text == "(" => (Some(name), rest),
            [name, rest @ ..] => (Some(name), rest),
            [] => (None, rest),
        };
        let text = name.map_or(first.text.clone(), |name| {
            u8::from(macros.get(&name.text).is_some()).to_string()
        });
        replaced.push(Token { text, ..first.clone() });
        tokens = rest;
    }
    replaced
}

fn expression(words: &mut &[String], least_level: usize) -> Option<i64> {
    let mut left = operand(words)?;
    let level_of =
        |word: &String| OPERATORS.iter().position(|level| level.contains(&word.as_str()));
    while let Some(level) = words.first().and_then(level_of).filter(|&level| level >= least_level) {
        let (operator, right) = (words.split_off_first()?, expression(words, level + 1)?);
        left = match operator.as_str() {
            "||" => (left != 0 || right != 0).into(),
            "&&" => (left != 0 && right != 0).into(),
            "|" => left | right,
            "^" => left ^ right,
            "&" => left & right,
            "==" => (left == right).into(),
            "!=" => (left != right).into(),
            "<" => (left < right).into(),
            ">" => (left > right).into(),
            "<=" => (left <= right).into(),
            ">=" => (left >= right).into(),
            "<<" => left.wrapping_shl(right as u32),
            ">>" => left.wrapping_shr(right as u32),
            "+" => left.wrapping_add(right),
            "-" => left.wrapping_sub(right),
            "*" => left.wrapping_mul(right),
            "/" => left.checked_div(right).unwrap_or(0),
            _ => left.checked_rem(right).unwrap_or(0),
        };
    }
    Some(left)
}

fn operand(words: &mut &[String]) -> Option<i64> {
    match words.split_off_first()?.as_str() {
        "(" => {
            let value = expression(words, 0)?;
            (words.split_off_first()? == ")").then_some(value)
        }
        "!" => Some((operand(words)? == 0).into()),
        "-" => Some(operand(words)?.wrapping_neg()),
        "~" => Some(!operand(words)?),
        name if lex::is_name(name) => Some(0),
        number => {
            let digits = number.trim_end_matches(['u', 'U', 'l', 'L']);
            digits
                .strip_prefix("0x")
                .map_or(digits.parse(), |hex| i64::from_str_radix(hex, 16))
                .ok()
        }
    }
}

#[test]
fn conditions_follow_c() {
    for (condition, expected) in [
        ("if defined(A) && !defined B", true),
        ("if A * 2 + 1 == 7 && TWICE(A) - 1 - 1 == 4", true),
        ("if (1 << A) % 5 >= 0x4u || B", false),
        ("if -A < 0 == 1", true),
        ("if 1 / 0", false),
        ("if (A", false),
        ("ifndef A", false),
        ("elifdef A", true),
    ] {
        let mut macros = Macros::from_options("-DA=3 -DTWICE(x)=2*x");
        assert_eq!(
            holds(&lex::lines(&format!("#{condition}"))[0], &mut macros),
            expected,
            "{condition}"
        );
    }
}
