//! Keeps imports pointing one way, so that each file can be understood from those below it.
//! A folder's `mod.rs` counts for the items that it defines. A re-export is not an import: whoever
//! uses the name imports the file that defines it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::{fs, path::Path};

/// The top-level modules of `src/`. Each may import only from those before it.
const LAYERS: &str = "addr sync error fork files pages stable_slab headroom spec kernel trace backend space pool plan forecast heap schedule alloc paging ranges api";

/// The segments of a path. The crate's root is empty.
type Name = Vec<String>;

#[derive(Default)]
struct Module {
    file: String,
    imports: Vec<Name>,
    /// The item behind each name that a `use` brings in.
    aliases: BTreeMap<String, Name>,
}

/// Splits Rust into words, `::` and single marks, leaving out comments, strings and characters.
fn tokenize(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let past = |from: usize, end: &str| from + text[from..].find(end).unwrap() + end.len();
        let word = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
        let hashes = text[word..].bytes().take_while(|&b| b == b'#').count();
        let is_raw = ["r", "br", "cr"].contains(&&text[..word]);
        let (len, keep) = match text.as_bytes() {
            [b'/', b'/', ..] => (past(2, "\n"), false),
            [b'/', b'*', ..] => (past(2, "*/"), false),
            [b'\'', b'\\', ..] => (past(3, "'"), false),
            [b'\'', _, b'\'', ..] => (3, false),
            [b':', b':', ..] => (2, true),
            [b'"', rest @ ..] => {
                let mut end = 0;
                while rest[end] != b'"' {
                    end += if rest[end] == b'\\' { 2 } else { 1 };
                }
                (end + 2, false)
            }
            _ if is_raw && text[word + hashes..].starts_with('"') => {
                (past(word + hashes + 1, &format!("\"{}", "#".repeat(hashes))), false)
            }
            _ => (word.max(first.len_utf8()), !first.is_whitespace()),
        };
        tokens.extend(keep.then_some(&text[..len]));
        text = &text[len..];
    }
    tokens
}

/// Counts the tokens of the first item, which ends with a semicolon or its closing brace.
fn item_len(tokens: &[&str]) -> usize {
    let mut depth = 0;
    let end = tokens.iter().position(|&token| {
        depth += i32::from(["{", "["].contains(&token)) - i32::from(["}", "]"].contains(&token));
        depth == 0 && [";", "}"].contains(&token)
    });
    end.unwrap() + 1
}

/// Reads a path such as `a::{b, c::d as e}`, and returns each leaf with the name that it gets.
fn read_path(tokens: &mut &[&str], mut path: Name) -> Vec<(String, Name)> {
    let mut leaves = Vec::new();
    match *tokens.split_off_first().unwrap() {
        "{" => {
            while tokens[0] != "}" {
                leaves.extend(read_path(tokens, path.clone()));
                *tokens = tokens.strip_prefix(&[","]).unwrap_or(tokens);
            }
            *tokens = &tokens[1..];
            return leaves;
        }
        "crate" => path.clear(),
        "super" => drop(path.pop()),
        "self" => {}
        segment => path.push(segment.into()),
    }
    match tokens {
        ["::", rest @ ..] => {
            *tokens = rest;
            read_path(tokens, path)
        }
        ["as", alias, rest @ ..] => {
            *tokens = rest;
            vec![(alias.to_string(), path)]
        }
        _ => vec![(path.last().cloned().unwrap_or_default(), path)],
    }
}

impl Module {
    /// Records the paths in `tokens`, which are the body of the module `scope`.
    fn read(&mut self, mut tokens: &[&str], scope: &Name) {
        let mut previous = "";
        while let [first, ..] = tokens {
            match tokens {
                ["#", "[", "cfg", "(", "test", ..] => tokens = &tokens[item_len(tokens)..],
                ["mod", name, "{", ..] => {
                    let item = tokens.split_off(..item_len(tokens)).unwrap();
                    self.read(&item[3..], &[&scope[..], &[name.to_string()]].concat());
                }
                ["use", next, ..] if *next != "<" => {
                    tokens = &tokens[1..];
                    let leaves = read_path(&mut tokens, scope.clone());
                    if !["pub", ")"].contains(&previous) {
                        self.imports.extend(leaves.iter().map(|(_, path)| path.clone()));
                    }
                    self.aliases.extend(leaves);
                }
                [_, "::", ..] => {
                    let leaves = read_path(&mut tokens, scope.clone());
                    self.imports.extend(leaves.into_iter().map(|(_, path)| path));
                }
                _ => tokens = &tokens[1..],
            }
            previous = first;
        }
    }
}

/// Finds the module that defines `path`. A path into another crate stays with its writer.
fn definer(modules: &BTreeMap<Name, Module>, path: &[String]) -> Name {
    let len = (0..=path.len()).rfind(|&len| modules.contains_key(&path[..len])).unwrap();
    let (module, rest) = path.split_at(len);
    match rest.first().and_then(|item| modules[module].aliases.get(item)) {
        Some(target) if !target.starts_with(&path[..=len]) => {
            definer(modules, &[target, &rest[1..]].concat())
        }
        _ => module.to_vec(),
    }
}

/// Checks a crate, given as paths below its `src` and their text, against both rules.
fn violations(files: &[(String, String)], layers: Option<&str>) -> BTreeSet<String> {
    let mut modules = BTreeMap::new();
    for (file, text) in files {
        let mut name: Name = file.trim_end_matches(".rs").split('/').map(String::from).collect();
        name.pop_if(|last| ["mod", "lib", "main"].contains(&last.as_str()));
        let mut module = Module { file: file.clone(), ..Module::default() };
        module.read(&tokenize(text), &name);
        modules.insert(name, module);
    }
    let mut found = BTreeSet::new();
    // Each import joins two siblings: the entries of the deepest folder that holds both its ends.
    let mut edges = BTreeMap::new();
    for (from, module) in &modules {
        let rank =
            |name: &Name| layers?.split(' ').position(|layer| name.starts_with(&[layer.into()]));
        if layers.is_some() && !from.is_empty() && rank(from).is_none() {
            found.insert(format!("{} is missing from LAYERS", from[0]));
        }
        for to in module.imports.iter().map(|path| definer(&modules, path)).filter(|to| to != from)
        {
            let import = format!("{} imports {}", module.file, modules[&to].file);
            if rank(from).is_some() && rank(from) < rank(&to) {
                found.insert(format!("{import}, which is in a later layer"));
            }
            let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
            let sibling = |file: &str| Vec::from_iter(file.split('/').take(shared + 1)).join("/");
            edges.insert((sibling(&module.file), sibling(&modules[&to].file)), import);
        }
    }
    // A breadth-first search from each sibling finds the shortest circle through it.
    for (start, _) in edges.keys() {
        let mut seen = BTreeSet::new();
        let mut queue = VecDeque::from([(start, Vec::new())]);
        while let Some((at, mut trail)) = queue.pop_front() {
            if at == start && !trail.is_empty() {
                trail.sort();
                found.insert(format!("a circle: {}", trail.join("; ")));
            }
            for ((from, to), import) in &edges {
                if from == at && seen.insert(to) {
                    queue.push_back((to, [&trail[..], &[import.as_str()]].concat()));
                }
            }
        }
    }
    found
}

/// Reads the Rust files below `folder`, except the unit tests that have a file of their own.
fn read_files(folder: &Path, prefix: &str) -> Vec<(String, String)> {
    let mut files = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = format!("{prefix}{}", path.file_name().unwrap().display());
        if path.is_dir() {
            files.extend(read_files(&path, &format!("{name}/")));
        } else if name.ends_with(".rs") && !path.ends_with("tests.rs") {
            files.push((name, fs::read_to_string(path).unwrap()));
        }
    }
    files
}

#[test]
fn imports_point_one_way() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let crates = fs::read_dir(root.join("crates")).unwrap().map(|entry| entry.unwrap().path());
    let mut report = String::new();
    for (folder, layers) in crates.map(|folder| (folder, None)).chain([(root.into(), Some(LAYERS))])
    {
        let src = folder.join("src");
        for violation in violations(&read_files(&src, ""), layers) {
            report += &format!("\n{}: {violation}", src.display());
        }
    }
    assert!(report.is_empty(), "{report}");
}

#[test]
fn each_rule_catches_a_violation() {
    let files = [
        ("lib.rs", "pub use high::Thing;"),
        ("low.rs", "use crate::{Thing as Other};"),
        ("high/mod.rs", "pub use a::Thing; struct Shared; fn f() { a::g() }"),
        ("high/a.rs", "use super::b::{self, X};"),
        ("high/b.rs", "fn h(_: super::Shared) {}"),
        ("new.rs", ""),
        // None of these is an import.
        ("base.rs", "// crate::low\n f('\"', \"crate::low\"); #[cfg(test)] use crate::low;"),
    ];
    let files = files.map(|(file, text)| (file.into(), text.into()));
    let expected = [
        "a circle: high/a.rs imports high/b.rs; high/b.rs imports high/mod.rs; high/mod.rs imports high/a.rs",
        "low.rs imports high/a.rs, which is in a later layer",
        "new is missing from LAYERS",
    ];
    assert_eq!(Vec::from_iter(violations(&files, Some("base low high"))), expected);
}
