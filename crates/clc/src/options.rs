//! Build options, with those of the preprocessor picked out.

use std::path::PathBuf;

/// The options of `clBuildProgram`, sorted by purpose.
#[derive(Debug, Default)]
pub struct Options {
    /// `-D` and `-U` in order: a name, with its value if it is defined.
    pub macros: Vec<(String, Option<String>)>,
    /// The folders of `-I`, in order.
    pub include_folders: Vec<PathBuf>,
    /// The files of `-include` and `-imacros`.
    pub(crate) forced_includes: Vec<String>,
    /// Whether some other option may make the compiler read a file.
    pub(crate) has_hidden_files: bool,
    /// Whether the language is C++ for OpenCL.
    pub is_cpp: bool,
    /// All options but `-D`, `-U` and `-I`.
    pub others: Vec<String>,
}

impl Options {
    /// Splits `text` at white space outside double quotes. An unknown option goes to [`Self::others`].
    pub fn parse(text: &str) -> Self {
        let mut in_quotes = false;
        let mut words = text
            .split(|c: char| {
                in_quotes ^= c == '"';
                c.is_whitespace() && !in_quotes
            })
            .filter(|word| !word.is_empty());
        let mut options = Self::default();
        while let Some(word) = words.next() {
            let mut operand = |flag| {
                word.strip_prefix(flag).map(|rest: &str| match rest {
                    "" => words.next().unwrap_or_default(),
                    rest => rest,
                })
            };
            if let Some(definition) = operand("-D") {
                let (name, value) = definition.split_once('=').unwrap_or((definition, "1"));
                options.macros.push((name.to_owned(), Some(value.to_owned())));
            } else if let Some(name) = operand("-U") {
                options.macros.push((name.to_owned(), None));
            } else if let Some(folder) = operand("-I") {
                options.include_folders.push(folder.trim_matches('"').into());
            } else if let Some((flag, file)) =
                ["-include", "-imacros"].into_iter().find_map(|flag| Some((flag, operand(flag)?)))
            {
                options.forced_includes.push(file.trim_start_matches('=').trim_matches('"').into());
                if word == flag {
                    options.others.extend([word, file].map(str::to_owned));
                } else {
                    options.others.push(word.to_owned());
                }
            } else {
                options.has_hidden_files |= word.contains("include")
                    || word.starts_with('@')
                    || word.starts_with("-isystem")
                    || word.starts_with("-iquote");
                options.others.push(word.to_owned());
            }
            if let Some(language) = word.strip_prefix("-cl-std=") {
                options.is_cpp = language.contains("++");
            }
        }
        options
    }
}
