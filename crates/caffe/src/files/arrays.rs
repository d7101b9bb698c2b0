//! Folders of `.npy` files, named after blobs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use vaddr::Result;
use vaddr_tensor::Tensor;

use super::{Outputs, in_file};

/// A slash in `name` makes a folder, as names like `conv1/7x7` suggest. No name leaves `folder`.
pub fn array_path(folder: &Path, name: &str) -> PathBuf {
    let escaped = |part: &str| match part {
        "" => "%".to_owned(),
        "." | ".." => part.replace('.', "%2E"),
        _ => part.chars().fold(String::new(), |mut text, letter| {
            let is_special = "%\\".contains(letter) || (cfg!(windows) && letter == ':');
            if is_special || letter.is_control() {
                text.push_str(&format!("%{:02X}", letter as u32));
            } else {
                text.push(letter);
            }
            text
        }),
    };
    format!("{name}.npy").split('/').fold(folder.to_owned(), |path, part| path.join(escaped(part)))
}

/// The files that [`write_arrays`] writes for arrays with these names.
pub fn array_paths(
    folder: &Path,
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> BTreeSet<PathBuf> {
    names.into_iter().map(|name| array_path(folder, name.as_ref())).collect()
}

/// Writes each array as `<name>.npy` in `folder`, which is created if need be. No file is replaced until all are written.
///
/// # Errors
///
/// Those of [`Outputs::add`], and `Io` with the path that could not be written.
pub fn write_arrays(folder: impl AsRef<Path>, arrays: &[(String, Tensor<f32>)]) -> Result<()> {
    let (folder, mut outputs) = (folder.as_ref(), Outputs::default());
    for (name, array) in arrays {
        let path = array_path(folder, name);
        array.write_npy(outputs.add(&path)?).map_err(in_file(&path))?;
    }
    std::fs::create_dir_all(folder).map_err(|error| in_file(folder)(error.into()))?;
    outputs.commit()
}
