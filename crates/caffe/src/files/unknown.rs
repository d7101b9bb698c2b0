//! Finds the settings of a prototxt that the schema lacks, and blanks them out, since the parser stops at the first.
//!
//! The search gives up quietly at a syntax error, which the parser then reports.

use std::iter::Peekable;
use std::ops::Range;

use prost_reflect::MessageDescriptor;

pub struct Unknown<'a> {
    pub name: &'a str,
    pub offset: usize,
    pub message: MessageDescriptor,
    /// The layer that it is in, as an index into [`Scanned::layers`].
    pub layer: Option<usize>,
}

pub struct Scanned<'a> {
    /// Everything else keeps its offset.
    pub blanked: String,
    pub unknown: Vec<Unknown<'a>>,
    /// The type of each layer's message, and the text between its braces.
    pub layers: Vec<(MessageDescriptor, Range<usize>)>,
}

const MARKS: &str = "{}<>[]:,;";

/// The offset and the text of each word, string and mark.
fn tokens(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        while rest.starts_with('#') {
            rest = rest.split_once('\n')?.1.trim_start();
        }
        let len = match rest.chars().next()? {
            quote @ ('"' | '\'') => {
                let mut is_escaped = false;
                2 + rest[1..].find(|letter| {
                    let ends = letter == quote && !is_escaped;
                    is_escaped = letter == '\\' && !is_escaped;
                    ends
                })?
            }
            mark if MARKS.contains(mark) => 1,
            _ => rest
                .find(|it: char| it.is_whitespace() || MARKS.contains(it) || "#\"'".contains(it))
                .unwrap_or(rest.len()),
        };
        let (offset, (token, after)) = (text.len() - rest.len(), rest.split_at(len));
        rest = after;
        Some((offset, token))
    })
}

/// Passes over all that follows a setting's name.
fn skip_value<'a>(tokens: &mut Peekable<impl Iterator<Item = (usize, &'a str)>>) -> Option<()> {
    let mut depth = 0usize;
    loop {
        match tokens.next()?.1 {
            "{" | "<" | "[" => depth += 1,
            "}" | ">" | "]" => depth = depth.checked_sub(1)?,
            ":" | "-" => continue,
            _ => {}
        }
        if depth == 0 && tokens.peek().is_none_or(|next| !next.1.starts_with(['"', '\''])) {
            tokens.next_if(|next| matches!(next.1, "," | ";"));
            return Some(());
        }
    }
}

pub fn scan<'a>(text: &'a str, root: &MessageDescriptor) -> Scanned<'a> {
    let (mut found, mut tokens) = (
        Scanned { blanked: text.to_owned(), unknown: Vec::new(), layers: Vec::new() },
        tokens(text).peekable(),
    );
    // Each open message, with the type of its last setting that was a message too.
    let (mut open, mut layer) = (vec![(root.clone(), None::<MessageDescriptor>)], None);
    let is_layer = |message: &MessageDescriptor| message.name().ends_with("LayerParameter");
    let mut step = || {
        let ((offset, token), (message, inner)) = (tokens.next()?, open.last_mut()?);
        match token {
            "{" | "<" => {
                let inner = inner.clone()?;
                if is_layer(&inner) {
                    layer = Some(found.layers.len());
                    found.layers.push((inner.clone(), offset + 1..text.len()));
                }
                open.push((inner, None));
            }
            "}" | ">" if is_layer(message) => {
                found.layers[open.pop().and(layer.take())?].1.end = offset
            }
            "}" | ">" => drop(open.pop()),
            "[" | "]" | ":" | "," | ";" => {}
            name => match message
                .get_field_by_name(name)
                .map(|field| field.kind().as_message().cloned())
            {
                Some(Some(kind)) => *inner = Some(kind),
                Some(None) => skip_value(&mut tokens)?,
                None => {
                    let is_word =
                        name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
                    (is_word && !name.starts_with(char::is_numeric)).then_some(())?;
                    found.unknown.push(Unknown { name, offset, message: message.clone(), layer });
                    skip_value(&mut tokens)?;
                    let end = tokens.peek().map_or(text.len(), |next| next.0);
                    found.blanked.replace_range(offset..end, &" ".repeat(end - offset));
                }
            },
        }
        Some(())
    };
    while step().is_some() {}
    found
}
