//! Reads the entry points of PTX text.

/// A kernel, with the size of each parameter. That is `None` if one could not be read.
pub(super) struct Entry {
    pub name: String,
    pub sizes: Option<Vec<usize>>,
}

/// PTX must start with its version, and C cannot.
pub(super) fn is_ptx(words: &[String]) -> bool {
    matches!(words, [dot, version, ..] if dot == "." && version == "version")
}

pub(super) fn entries(ptx: &str) -> Vec<Entry> {
    let words = vaddr_clc::words(ptx);
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let entry = |at: usize| {
        let (name, rest) = match &words[at..] {
            [".", "entry", "%", name, rest @ ..] => (format!("%{name}"), rest),
            [".", "entry", name, rest @ ..] => ((*name).to_owned(), rest),
            _ => return None,
        };
        let list =
            rest.strip_prefix(&["("]).and_then(|rest| rest.split(|&word| word == ")").next());
        let params =
            list.unwrap_or(&[]).split(|&word| word == ",").filter(|param| !param.is_empty());
        Some(Entry { name, sizes: params.map(size_of_param).collect() })
    };
    (0..words.len()).filter_map(entry).collect()
}

/// As in `.param .align 8 .b8 name[16]`, where the first type counts.
fn size_of_param(words: &[&str]) -> Option<usize> {
    let bits = words.windows(2).find_map(|pair| match pair {
        [".", kind] => kind.strip_prefix(['b', 'u', 's', 'f'])?.parse::<usize>().ok(),
        _ => None,
    })?;
    let mut lengths = words.windows(2).filter(|pair| pair[0] == "[");
    lengths.try_fold(bits / 8, |size, pair| size.checked_mul(pair[1].parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_read_with_their_sizes() {
        let ptx =
            "// .entry commented(.param .u8 a)\r\n.version 8.0\n.func helper(.param .u32 a) {}
            .visible .entry all(.param .u64 .ptr .global .align 4 p, .param .f32 b32,
                /* , */ .param .align 8 .b8 s[24], .param.u16 h) { ret; }
            .entry none() {} .entry bare .maxntid 1, 1, 1 {} .entry odd(.param .texref t) {}";
        assert!(is_ptx(&vaddr_clc::words(ptx)));
        let found: Vec<_> =
            entries(ptx).into_iter().map(|entry| (entry.name, entry.sizes)).collect();
        let expected = [
            ("all", Some(vec![8, 4, 24, 2])),
            ("none", Some(vec![])),
            ("bare", Some(vec![])),
            ("odd", None),
        ];
        assert_eq!(found, expected.map(|(name, sizes)| (name.to_owned(), sizes)));
    }
}
