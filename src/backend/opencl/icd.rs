//! Explains why a registered driver is missing. An ICD loader skips one that fails, and says nothing.

use std::env;
use std::path::{Path, PathBuf};

use crate::backend::shared_library;

/// Where drivers are registered, each by a `.icd` file that names its library.
const VENDORS: &str = if cfg!(target_os = "android") {
    "/system/vendor/Khronos/OpenCL/vendors"
} else {
    "/etc/OpenCL/vendors"
};

/// A driver that the ICD loader was told of.
pub(super) struct Registered {
    /// The file or the variable that registers the driver.
    pub source: String,
    /// Why its library does not load, if it does not.
    pub failure: Option<String>,
}

impl Registered {
    fn library(source: &str, library: &Path) -> Self {
        // Not every driver can be unloaded safely.
        let failure = shared_library::open(library).map(std::mem::forget).err();
        // A stray carriage return or byte order mark in the name is the cause, so it must show.
        let failure = failure.map(|why| why.replace('\r', "\\r").replace('\u{feff}', "\\u{feff}"));
        Self { source: source.to_owned(), failure }
    }

    fn file(path: &Path) -> Self {
        let source = path.display().to_string();
        let failure = match std::fs::read_to_string(path) {
            Ok(text) => match text.split('\n').next().filter(|name| !name.is_empty()) {
                Some(name) => return Self::library(&source, name.as_ref()),
                None => "the file names no library".to_owned(),
            },
            Err(error) => error.to_string(),
        };
        Self { source, failure: Some(failure) }
    }

    pub fn describe_failure(&self) -> Option<String> {
        let why = self.failure.as_ref()?;
        Some(format!("the OpenCL driver of {} failed to load: {why}", self.source))
    }
}

/// Looks where ocl-icd and Khronos's loader look, and tries to load each driver.
pub(super) fn registered() -> Vec<Registered> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let is_icd = |path: &Path| path.extension().is_some_and(|extension| extension == "icd");
    let folder = variable("OPENCL_VENDOR_PATH").unwrap_or(VENDORS.into());
    let mut drivers = match variable("OCL_ICD_VENDORS") {
        Some(path) if !path.is_dir() && is_icd(&path) => {
            let in_folder = Some(folder.join(&path)).filter(|file| file.exists());
            vec![Registered::file(&in_folder.unwrap_or(path))]
        }
        Some(path) if !path.is_dir() => vec![Registered::library("OCL_ICD_VENDORS", &path)],
        chosen => {
            let entries = chosen.unwrap_or(folder).read_dir().into_iter().flatten().flatten();
            let mut files: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
            files.sort();
            files.iter().filter(|file| is_icd(file)).map(|file| Registered::file(file)).collect()
        }
    };
    if let Some(list) = variable("OCL_ICD_FILENAMES") {
        let libraries = env::split_paths(&list).filter(|name| !name.as_os_str().is_empty());
        drivers.extend(libraries.map(|name| Registered::library("OCL_ICD_FILENAMES", &name)));
    }
    drivers
}
