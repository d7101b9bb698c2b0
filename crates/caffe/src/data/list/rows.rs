//! The syntax of a list's lines: Caffe's name and label, or the columns of a table with a header.

use std::borrow::Cow;

use bstr::ByteSlice;

/// The separators of a table's columns, in the order in which a header is tried.
const SEPARATORS: [u8; 5] = [b'\t', b';', b',', b'|', b' '];

const LABEL_WORDS: [&str; 4] = ["label", "class", "target", "category"];
const FILE_WORDS: [&str; 7] = ["file", "path", "image", "img", "name", "picture", "photo"];

/// The texts of a line that may be its file's name, and those that may be its label.
pub struct Row<'a> {
    pub names: Vec<Cow<'a, [u8]>>,
    pub labels: Vec<Cow<'a, [u8]>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Label {
    pub value: i32,
    pub spelling: Spelling,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    /// As in `12`.
    Integer,
    /// As in `12.0` or `1.2e1`.
    Decimal,
    /// As in `12.000`, which could also mean 12000.
    ThreeZeros,
}

pub struct Columns {
    separator: u8,
    count: usize,
    names: Vec<usize>,
    labels: Vec<usize>,
    /// The column named just `label`. Unless it holds words, it wins over others such as `class_weight`.
    label: Option<usize>,
}

pub fn is_separator(letter: char) -> bool {
    letter.is_whitespace() || matches!(letter, ',' | ';' | '|')
}

fn unquoted(field: &[u8]) -> Cow<'_, [u8]> {
    match field.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")) {
        Some(inner) => inner.replace("\"\"", "\"").into(),
        None => field.into(),
    }
}

fn split(text: &[u8], separator: u8) -> Vec<Cow<'_, [u8]>> {
    let mut fields: Vec<Cow<'_, [u8]>> = if text.contains(&b'"') {
        let mut builder = csv::ReaderBuilder::new();
        let mut reader = builder.delimiter(separator).has_headers(false).from_reader(text);
        let record = reader.byte_records().flatten().next().unwrap_or_default();
        record.iter().map(|field| unquoted(field.trim_ascii()).into_owned().into()).collect()
    } else {
        text.split(|&byte| byte == separator).map(|field| field.trim_ascii().into()).collect()
    };
    // Spaces align columns, so a run of them is one separator.
    if separator == b' ' {
        fields.retain(|field| !field.is_empty());
    }
    while fields.pop_if(|last| last.is_empty()).is_some() {}
    fields
}

impl Label {
    /// A whole number, which pandas, NumPy or a spreadsheet may have written with decimals.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = text.to_str().ok()?;
        if let Ok(value) = text.parse() {
            return Some(Self { value, spelling: Spelling::Integer });
        }
        let text = text.replace(',', ".");
        let number: f64 = text.parse().ok()?;
        let value = number as i32;
        let could_be_thousands =
            text.ends_with(".000") && (1..1000).contains(&value.unsigned_abs());
        let spelling = if could_be_thousands { Spelling::ThreeZeros } else { Spelling::Decimal };
        (f64::from(value) == number).then_some(Self { value, spelling })
    }
}

impl<'a> Row<'a> {
    /// The ways to read a line without a header, best first. The label is last, so a name may hold separators.
    pub fn plain(text: &'a [u8]) -> impl Iterator<Item = Self> {
        let text = text.trim_with(is_separator);
        let split_at_last = move |splits: fn(char) -> bool| {
            let found = text.char_indices().rev().find(|&(.., letter)| splits(letter));
            let (start, end, _) = found.unwrap_or((text.len(), text.len(), ' '));
            let name = unquoted(text[..start].trim_end_with(is_separator));
            Self { names: vec![name], labels: vec![unquoted(&text[end..])] }
        };
        // The second way is for a label with a decimal comma.
        let ways: [fn(char) -> bool; 2] =
            [is_separator, |letter| letter != ',' && is_separator(letter)];
        ways.into_iter().map(split_at_last)
    }
}

impl Columns {
    /// The columns of a line that names one for labels.
    pub fn of_header(text: &[u8]) -> Option<Self> {
        SEPARATORS.into_iter().find_map(|separator| {
            let titles =
                Vec::from_iter(split(text, separator).iter().map(|it| it.to_ascii_lowercase()));
            let with_any = |words: &[&str], column: usize| {
                words.iter().any(|word| titles[column].contains_str(word))
            };
            let (labels, mut names): (Vec<_>, Vec<_>) =
                (0..titles.len()).partition(|&column| with_any(&LABEL_WORDS, column));
            if names.iter().any(|&column| with_any(&FILE_WORDS, column)) {
                names.retain(|&column| with_any(&FILE_WORDS, column));
            }
            let label = titles.iter().position(|title| title == b"label");
            let is_header = !labels.is_empty() && !names.is_empty();
            is_header.then_some(Self { separator, count: titles.len(), names, labels, label })
        })
    }

    /// Whether the table is a name and then a label, as a list without a header is.
    pub fn is_plain(&self) -> bool {
        self.count == 2 && self.labels == [1]
    }

    /// `None` if the line has more fields than the header, since a separator within a value would shift the others.
    pub fn row<'a>(&self, text: &'a [u8]) -> Option<Row<'a>> {
        let fields = split(text, self.separator);
        let pick = |columns: &[usize]| {
            columns.iter().filter_map(|&column| fields.get(column).cloned()).collect()
        };
        let label = self.label.filter(|&at| {
            fields.get(at).is_none_or(|it| it.is_empty() || Label::parse(it).is_some())
        });
        let labels = if label.is_some() { label.as_slice() } else { &self.labels };
        (fields.len() <= self.count).then(|| Row { names: pick(&self.names), labels: pick(labels) })
    }

    /// Whether a line has a gap, which reading it as a plain line would close.
    pub fn has_empty_cell(&self, text: &[u8]) -> bool {
        let fields = split(text, self.separator);
        let ends_early = self.separator != b' ' && (2..self.count).contains(&fields.len());
        ends_early || fields.iter().any(|field| field.is_empty())
    }
}
