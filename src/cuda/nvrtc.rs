//! Compiles CUDA C++ with NVRTC, which is loaded at run time and needs no GPU.

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::OnceLock;

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

use crate::error::{Error, ErrorKind, Result};

/// Calls an NVRTC function, in an `unsafe` block of the caller's, and checks its result.
macro_rules! nvrtc {
    ($function:ident($($arg:expr),*)) => {
        check(stringify!($function), sys::$function($($arg),*))
    };
}

/// Every function that is called here. cudarc panics on one that is missing, so each is looked up
/// first. A test checks this list against the source.
const FUNCTIONS: &str = "nvrtcAddNameExpression nvrtcCompileProgram nvrtcCreateProgram \
    nvrtcDestroyProgram nvrtcGetCUBIN nvrtcGetCUBINSize nvrtcGetErrorString nvrtcGetLoweredName \
    nvrtcGetNumSupportedArchs nvrtcGetPTX nvrtcGetPTXSize nvrtcGetProgramLog \
    nvrtcGetProgramLogSize nvrtcGetSupportedArchs";

/// A program that has compiled.
pub(super) struct Compiled(nvrtcProgram);

fn check(call: &'static str, result: nvrtcResult) -> Result<()> {
    let kind = match result {
        nvrtcResult::NVRTC_SUCCESS => return Ok(()),
        nvrtcResult::NVRTC_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        nvrtcResult::NVRTC_ERROR_COMPILATION | nvrtcResult::NVRTC_ERROR_INVALID_OPTION => {
            ErrorKind::Build
        }
        _ => ErrorKind::Driver,
    };
    // SAFETY: it returns a static string for any result.
    let name = unsafe { CStr::from_ptr(sys::nvrtcGetErrorString(result)) }.to_string_lossy();
    Err(Error::driver(kind, call, result as i32, &name))
}

/// The architectures that NVRTC compiles for.
fn load() -> Result<&'static [i32]> {
    static LOADED: OnceLock<Vec<i32>> = OnceLock::new();
    if let Some(architectures) = LOADED.get() {
        return Ok(architectures);
    }
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::unsupported(
            "NVRTC is not installed: libnvrtc did not load. It comes with the CUDA toolkit, or with \
             PyPI's nvidia-cuda-nvrtc-cu12 (add its lib folder to LD_LIBRARY_PATH). PTX needs none",
        ));
    }
    // SAFETY: the library is present, and a symbol's address is not used.
    let is_missing = |name: &&str| unsafe { sys::culib().get::<*const ()>(*name).is_err() };
    if let Some(name) = FUNCTIONS.split_whitespace().find(is_missing) {
        return Err(Error::unsupported(format!("NVRTC is too old: no {name}")));
    }
    let mut count = 0;
    // SAFETY: it writes one integer.
    unsafe { nvrtc!(nvrtcGetNumSupportedArchs(&mut count)) }?;
    let mut architectures = vec![0; count as usize];
    // SAFETY: it writes `count` integers.
    unsafe { nvrtc!(nvrtcGetSupportedArchs(architectures.as_mut_ptr())) }?;
    Ok(LOADED.get_or_init(|| architectures))
}

/// Machine code where possible, since a driver older than NVRTC refuses its PTX. A GPU that is
/// newer than NVRTC gets PTX, which its driver finishes.
fn target_option(architecture: i32) -> Result<String> {
    match load()?.iter().filter(|&&known| known <= architecture).max() {
        Some(&known) if known == architecture => Ok(format!("-arch=sm_{known}")),
        Some(known) => Ok(format!("-arch=compute_{known}")),
        None => Err(Error::unsupported(format!(
            "this NVRTC no longer compiles for sm_{architecture}; install an older one"
        ))),
    }
}

fn c_string(text: &str, what: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid(format!("{what} contains a NUL")))
}

impl Compiled {
    /// Each of `names` is a C++ expression for [`Self::lowered_name`]. A compiler's refusal has the
    /// kind `Build`, and carries its log.
    pub fn new(
        source: &str,
        architecture: i32,
        options: &[String],
        names: &[&str],
    ) -> Result<Self> {
        let target = target_option(architecture)?;
        let is_given = |flags: [&str; 2]| {
            options.iter().any(|option| flags.iter().any(|flag| option.starts_with(flag)))
        };
        let defaults = [
            (!is_given(["-arch", "--gpu-architecture"])).then_some(target.as_str()),
            (!is_given(["-std", "--std"])).then_some("-std=c++17"),
        ];
        let options = defaults.into_iter().flatten().chain(options.iter().map(String::as_str));
        let options: Vec<CString> =
            options.map(|option| c_string(option, "an option")).collect::<Result<_>>()?;
        let options: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();

        let (source, mut handle) = (c_string(source, "the source")?, ptr::null_mut());
        let (file, none) = (c"source".as_ptr(), ptr::null());
        // SAFETY: the strings end in NUL, and there are no headers.
        unsafe { nvrtc!(nvrtcCreateProgram(&mut handle, source.as_ptr(), file, 0, none, none)) }?;
        let program = Self(handle);
        for name in names {
            // SAFETY: the program is live, and copies the string.
            unsafe {
                nvrtc!(nvrtcAddNameExpression(handle, c_string(name, "the name")?.as_ptr()))
            }?;
        }
        // SAFETY: there are this many options.
        match unsafe { nvrtc!(nvrtcCompileProgram(handle, options.len() as i32, options.as_ptr())) }
        {
            Ok(()) => Ok(program),
            Err(error) if error.kind() == ErrorKind::Build => Err(Error::new(
                ErrorKind::Build,
                format!("the source does not compile:\n{}", program.log()?.trim_end()),
            )),
            Err(error) => Err(error.context(program.log()?.trim_end())),
        }
    }

    /// Asks for a size, and then for that many bytes.
    fn output(
        size: impl FnOnce(&mut usize) -> Result<()>,
        content: impl FnOnce(*mut c_char) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        size(&mut len)?;
        let mut bytes = vec![0u8; len];
        if len > 0 {
            content(bytes.as_mut_ptr().cast())?;
        }
        Ok(bytes)
    }

    fn log(&self) -> Result<String> {
        let log = Self::output(
            // SAFETY: it writes one size.
            |len| unsafe { nvrtc!(nvrtcGetProgramLogSize(self.0, len)) },
            // SAFETY: there is room for that size.
            |bytes| unsafe { nvrtc!(nvrtcGetProgramLog(self.0, bytes)) },
        )?;
        Ok(String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned())
    }

    /// With its NUL.
    pub fn ptx(&self) -> Result<Vec<u8>> {
        Self::output(
            // SAFETY: it writes one size.
            |len| unsafe { nvrtc!(nvrtcGetPTXSize(self.0, len)) },
            // SAFETY: there is room for that size.
            |bytes| unsafe { nvrtc!(nvrtcGetPTX(self.0, bytes)) },
        )
    }

    /// What the driver loads: a cubin if there is one, or else PTX.
    pub fn image(&self) -> Result<Vec<u8>> {
        let cubin = Self::output(
            // SAFETY: it writes one size.
            |len| unsafe { nvrtc!(nvrtcGetCUBINSize(self.0, len)) },
            // SAFETY: there is room for that size.
            |bytes| unsafe { nvrtc!(nvrtcGetCUBIN(self.0, bytes)) },
        )?;
        let image = if cubin.is_empty() { self.ptx()? } else { cubin };
        if image.len() <= 1 {
            return Err(Error::invalid(
                "with these options NVRTC makes no code that can be loaded",
            ));
        }
        Ok(image)
    }

    /// The symbol for one of the names that it was compiled with.
    pub fn lowered_name(&self, name: &str) -> Result<String> {
        let (name, mut lowered) = (c_string(name, "the name")?, ptr::null());
        // SAFETY: on success it leaves a string that lives as long as the program.
        unsafe {
            nvrtc!(nvrtcGetLoweredName(self.0, name.as_ptr(), &mut lowered))?;
            Ok(CStr::from_ptr(lowered).to_string_lossy().into_owned())
        }
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        // SAFETY: it is ours. Nobody is left to hear of a failure.
        let _ = unsafe { nvrtc!(nvrtcDestroyProgram(&mut self.0)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_function_that_is_called_is_looked_up_first() {
        let mut called = crate::cuda::driver::names_after("nvrtc!(", &[include_str!("nvrtc.rs")]);
        called.insert("nvrtcGetErrorString".into());
        assert_eq!(called, FUNCTIONS.split_whitespace().map(str::to_owned).collect());
    }
}
