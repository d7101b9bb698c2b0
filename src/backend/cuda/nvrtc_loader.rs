//! Chooses an NVRTC and loads it. cudarc's loader cannot be given a file, and never tries NVRTC 11's.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::sync::OnceLock;

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use libloading::Library;

use super::driver;
use crate::backend::shared_library;
use crate::error::{Error, ErrorKind, Result};

/// Names the library to use, by path or by file name.
const VARIABLE: &str = "VADDR_NVRTC";

/// The toolkit's own choice, and then the newest first. NVRTC 11.2 to 11.8 share one name, and earlier
/// ones cannot list their architectures.
const NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll", "nvrtc64_112_0.dll"]
} else {
    &["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"]
};

/// Calls a function of an [`Nvrtc`], in an `unsafe` block of the caller's, and checks its result.
macro_rules! nvrtc {
    ($nvrtc:expr, $function:ident($($arg:expr),*)) => {
        $nvrtc.check(stringify!($function), ($nvrtc.functions.$function)($($arg),*))
    };
}

type Text = *const c_char;

functions! {
    nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    nvrtcGetErrorString(c_int) -> Text;
    nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
    nvrtcGetSupportedArchs(*mut c_int) -> c_int;
    nvrtcCreateProgram(*mut nvrtcProgram, Text, Text, c_int, *const Text, *const Text) -> c_int;
    nvrtcDestroyProgram(*mut nvrtcProgram) -> c_int;
    nvrtcAddNameExpression(nvrtcProgram, Text) -> c_int;
    nvrtcCompileProgram(nvrtcProgram, c_int, *const Text) -> c_int;
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> c_int;
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> c_int;
    nvrtcGetPTXSize(nvrtcProgram, *mut usize) -> c_int;
    nvrtcGetPTX(nvrtcProgram, *mut c_char) -> c_int;
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> c_int;
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> c_int;
    nvrtcGetLoweredName(nvrtcProgram, Text, *mut Text) -> c_int;
}

pub(super) struct Nvrtc {
    pub functions: Functions,
    pub major: i32,
    pub minor: i32,
    /// The architectures that this NVRTC compiles for, as in `90`.
    pub architectures: Vec<i32>,
    _library: Library,
}

/// The process's NVRTC. A failure is not kept, so that the user can install one and try again.
pub(super) fn load() -> Result<&'static Nvrtc> {
    static LOADED: OnceLock<Nvrtc> = OnceLock::new();
    if let Some(nvrtc) = LOADED.get() {
        return Ok(nvrtc);
    }
    let nvrtc = match std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
        Some(name) => Nvrtc::open(&name).map_err(|why| {
            Error::unsupported(format!("the NVRTC that {VARIABLE} names cannot be used: {why}"))
        })?,
        None => search(driver::load()?.major())?,
    };
    Ok(LOADED.get_or_init(|| nvrtc))
}

/// A driver refuses code from a later major version, so such an NVRTC is the last resort.
fn search(driver_major: i32) -> Result<Nvrtc> {
    let (mut too_new, mut reasons) = (None, Vec::new());
    // A user may have linked NVRTC to one of the other names that cudarc tries.
    let mut aliases = cudarc::get_lib_name_candidates("nvrtc");
    aliases.retain(|alias| !NAMES.contains(&alias.as_str()));
    for name in NAMES.iter().copied().chain(aliases.iter().map(String::as_str)) {
        match Nvrtc::open(name.as_ref()) {
            Ok(nvrtc) if nvrtc.major <= driver_major => return Ok(nvrtc),
            Ok(nvrtc) => too_new = too_new.or(Some(nvrtc)),
            Err(why) => reasons.extend(NAMES.contains(&name).then_some(why)),
        }
    }
    too_new.ok_or_else(|| {
        Error::unsupported(format!(
            "NVRTC is not installed, or does not load. It comes with the CUDA toolkit, or with PyPI's \
             nvidia-cuda-nvrtc-cu12 (set {VARIABLE} to its libnvrtc). PTX needs none. Tried: {}",
            reasons.join("; ")
        ))
    })
}

impl Nvrtc {
    fn open(name: &OsStr) -> Result<Self, String> {
        let _library = shared_library::open(name)?;
        let functions = Functions::find(&_library).map_err(|missing| {
            format!("{} is not NVRTC 11.2 or later: it has no {missing}", name.display())
        })?;
        let mut nvrtc = Self { functions, major: 0, minor: 0, architectures: Vec::new(), _library };
        nvrtc.query().map_err(|error| error.to_string())?;
        Ok(nvrtc)
    }

    fn query(&mut self) -> Result<()> {
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: each output is one integer.
        unsafe {
            nvrtc!(self, nvrtcVersion(&mut major, &mut minor))?;
            nvrtc!(self, nvrtcGetNumSupportedArchs(&mut count))?;
        }
        let mut architectures = vec![0; count as usize];
        // SAFETY: the call writes `count` integers.
        unsafe { nvrtc!(self, nvrtcGetSupportedArchs(architectures.as_mut_ptr())) }?;
        (self.major, self.minor, self.architectures) = (major, minor, architectures);
        Ok(())
    }

    pub fn check(&self, call: &'static str, result: c_int) -> Result<()> {
        use nvrtcResult::*;
        let is = |known: nvrtcResult| result == known as c_int;
        let kind = if is(NVRTC_SUCCESS) {
            return Ok(());
        } else if is(NVRTC_ERROR_OUT_OF_MEMORY) {
            ErrorKind::OutOfMemory
        } else if is(NVRTC_ERROR_COMPILATION) || is(NVRTC_ERROR_INVALID_OPTION) {
            ErrorKind::Build
        } else {
            ErrorKind::Driver
        };
        // SAFETY: the call returns a static string for any result.
        let name = unsafe { CStr::from_ptr((self.functions.nvrtcGetErrorString)(result)) };
        Err(Error::driver(kind, call, result, &name.to_string_lossy()))
    }
}
