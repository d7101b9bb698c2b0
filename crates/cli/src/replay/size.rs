//! The sizes of a log, which a spreadsheet may have given thousands separators or decimals. `512.000` can have either, and
//! only the log's other sizes tell which.

use anyhow::{Result, anyhow, bail, ensure};

/// The marks that can separate thousands or start decimals.
const MARKS: [char; 2] = ['.', ','];

/// A size as it is written.
pub struct Size {
    /// With a lone group of three digits taken as thousands.
    bytes: u64,
    form: Form,
}

#[derive(Clone, Copy)]
enum Form {
    /// As in `8192`.
    Digits,
    /// As in `8192.0` or `8,192.000`, with the mark of the decimals.
    Decimals(char),
    /// As in `8.192.000` or `8 192`, with the separator.
    Groups(char),
    /// As in `8.192` or `512.000`.
    LoneGroup(char),
}

/// The evidence on the meaning of the marks, from the sizes so far.
#[derive(Default)]
pub struct Notation {
    marks: [Evidence; MARKS.len()],
    /// The largest size that has only digits.
    largest_plain: Option<u64>,
}

/// The first line on which a mark has had each use.
#[derive(Clone, Copy, Default)]
struct Evidence {
    starts_decimals: Option<u64>,
    separates_groups: Option<u64>,
    /// A size such as `1.024` is whole only as thousands.
    separates_lone_group: Option<u64>,
}

fn index_of(mark: char) -> Option<usize> {
    MARKS.iter().position(|&known| known == mark)
}

impl Size {
    pub fn parse(text: &str) -> Result<Self> {
        let bad = |why: &str| anyhow!("the size {text:?} {why}");
        if text.contains("e+") {
            bail!(bad("has lost digits to scientific notation; save the column as plain numbers"));
        }
        let mut number = text.strip_prefix('+').unwrap_or(text);
        let mut decimal_mark = None;
        if let Some((whole, zeros)) = number.rsplit_once(MARKS)
            && !zeros.is_empty()
            && zeros.bytes().all(|digit| digit == b'0')
        {
            let mark = char::from(number.as_bytes()[whole.len()]);
            let can_be_group =
                zeros.len() == 3 && whole != "0" && (whole.len() <= 3 || whole.contains(mark));
            if !can_be_group {
                (number, decimal_mark) = (whole, Some(mark));
            }
        }
        let groups: Vec<&str> =
            number.split([',', '.', ' ', '\'', '_', '\u{a0}', '\u{202f}', '\u{2019}']).collect();
        let is_digits =
            |group: &&str| !group.is_empty() && group.bytes().all(|byte| byte.is_ascii_digit());
        let is_grouped = groups[1..].iter().all(|group| group.len() == 3)
            && (groups.len() == 1 || (groups[0].len() <= 3 && !groups[0].starts_with('0')));
        if !groups.iter().all(is_digits) || !is_grouped {
            bail!(bad("is not a whole number of bytes"));
        }
        let mut separators = number.chars().filter(|letter| !letter.is_ascii_digit());
        let separator = separators.next();
        if separators.any(|other| Some(other) != separator) {
            bail!(bad("is not a whole number of bytes"));
        }
        let form = match (decimal_mark, separator) {
            (Some(mark), _) => Form::Decimals(mark),
            (None, Some(mark)) if groups.len() == 2 => Form::LoneGroup(mark),
            (None, Some(mark)) => Form::Groups(mark),
            (None, None) => Form::Digits,
        };
        Ok(Self { bytes: groups.concat().parse().map_err(|_| bad("does not fit 64 bits"))?, form })
    }

    /// The index of the mark, if the size is whole both with thousands and with decimals.
    fn doubtful_mark(&self) -> Option<usize> {
        match self.form {
            Form::LoneGroup(mark) if self.bytes.is_multiple_of(1000) => index_of(mark),
            _ => None,
        }
    }
}

impl Notation {
    pub fn learn(&mut self, size: &Size, line: u64) -> Result<()> {
        let mark = match size.form {
            Form::Digits => {
                self.largest_plain = self.largest_plain.max(Some(size.bytes));
                return Ok(());
            }
            Form::Decimals(mark) | Form::Groups(mark) | Form::LoneGroup(mark) => mark,
        };
        let Some(evidence) = index_of(mark).map(|index| &mut self.marks[index]) else {
            return Ok(());
        };
        let first_line = match size.form {
            Form::Decimals(_) => &mut evidence.starts_decimals,
            Form::LoneGroup(_) if size.doubtful_mark().is_some() => return Ok(()),
            Form::LoneGroup(_) => &mut evidence.separates_lone_group,
            _ => &mut evidence.separates_groups,
        };
        first_line.get_or_insert(line);
        if let (Some(decimal), Some(lone)) =
            (evidence.starts_decimals, evidence.separates_lone_group)
        {
            bail!(
                "line {lone}: the size is not a whole number of bytes, since line {decimal} shows that `{mark}` starts decimals"
            );
        }
        Ok(())
    }

    /// The bytes of a size, or `None` while the sizes so far leave them open.
    pub fn bytes(&self, size: &Size) -> Option<u64> {
        let Some(index) = size.doubtful_mark() else { return Some(size.bytes) };
        let (own, other) = (self.marks[index], self.marks[1 - index]);
        let is_separator = |it: Evidence| it.separates_groups.or(it.separates_lone_group).is_some();
        match (own.starts_decimals.is_some(), is_separator(own)) {
            (true, false) => Some(size.bytes / 1000),
            (false, true) => Some(size.bytes),
            (false, false) if other.starts_decimals.is_some() => Some(size.bytes),
            _ => None,
        }
    }

    /// The bytes of a size, once the whole log has been seen.
    pub fn final_bytes(&self, size: &Size) -> Result<u64> {
        if let Some(bytes) = self.bytes(size) {
            return Ok(bytes);
        }
        let index = size.doubtful_mark().expect("other sizes are never open");
        let (mark, thousands) = (MARKS[index], size.bytes / 1000);
        // Sizes without decimals suggest thousands. But programs write decimals with a point, and a long number without
        // separators suggests a program.
        let has_no_decimals = self.marks[index].starts_decimals.is_none()
            && self.largest_plain.is_some_and(|largest| mark == ',' || largest < 10_000);
        ensure!(
            has_no_decimals,
            "the size \"{thousands}{mark}000\" could be {thousands} or {} bytes, and the other sizes do not show which; \
            save the column as plain numbers",
            size.bytes
        );
        Ok(size.bytes)
    }
}
