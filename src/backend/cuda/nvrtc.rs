//! Compiles CUDA C++ with NVRTC, which is loaded at run time and needs no GPU.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::ptr;

use cudarc::nvrtc::sys::nvrtcProgram;

use super::nvrtc_loader::{self, Nvrtc};
use crate::backend::disk_cache::{DiskCache, Entry};
use crate::error::{Error, ErrorKind, Result};

/// NVRTC's output for one source.
#[cfg_attr(feature = "disk-cache", derive(borsh::BorshSerialize, borsh::BorshDeserialize))]
pub(super) struct Compiled {
    /// The PTX text, with its terminating NUL.
    pub ptx: Vec<u8>,
    cubin: Vec<u8>,
    symbols: BTreeMap<String, String>,
}

/// A compiler's inputs beside the text.
#[derive(Clone)]
pub(super) struct Settings {
    pub architecture: i32,
    pub options: Vec<String>,
    /// With the headers that the text includes, as part of the key.
    pub cache: Option<(DiskCache, String)>,
}

/// A program that has compiled.
struct Program {
    nvrtc: &'static Nvrtc,
    handle: nvrtcProgram,
}

/// Asks for machine code where possible, since a driver older than NVRTC refuses its PTX. A GPU that is
/// newer than NVRTC gets PTX, which its driver finishes.
fn target_option(nvrtc: &Nvrtc, architecture: i32) -> Result<String> {
    match nvrtc.architectures.iter().filter(|&&known| known <= architecture).max() {
        Some(&known) if known == architecture => Ok(format!("-arch=sm_{known}")),
        Some(known) => Ok(format!("-arch=compute_{known}")),
        None => Err(Error::unsupported(format!(
            "NVRTC {}.{} does not compile for sm_{architecture}; set VADDR_NVRTC to an older one",
            nvrtc.major, nvrtc.minor
        ))),
    }
}

fn c_string(text: &str, what: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid(format!("{what} contains a NUL")))
}

impl Compiled {
    /// Each of `names` is a C++ expression for [`Self::lowered_name`]. A compiler's refusal has the
    /// kind `Build`, and carries its log.
    pub fn new(source: &str, settings: &Settings, names: &[&str]) -> Result<Self> {
        let (nvrtc, Settings { architecture, options, cache }) = (nvrtc_loader::load()?, settings);
        let entry = cache.as_ref().map(|(cache, headers)| {
            let setting =
                format!("{}.{} {architecture} {options:?} {names:?}", nvrtc.major, nvrtc.minor);
            cache.entry(&["NVRTC 1", &setting, source, headers])
        });
        if let Some(saved) = entry.as_ref().and_then(Entry::load) {
            return Ok(saved);
        }
        let program = Program::new(nvrtc, source, *architecture, options, names)?;
        let symbol = |&name: &&str| Ok((name.to_owned(), program.lowered_name(name)?));
        let compiled = Self {
            ptx: program.ptx()?,
            cubin: program.cubin()?,
            symbols: names.iter().map(symbol).collect::<Result<_>>()?,
        };
        entry.iter().for_each(|entry| entry.store(&compiled));
        Ok(compiled)
    }

    /// The image that the driver loads: a cubin if there is one, or else PTX.
    pub fn image(&self) -> Result<&[u8]> {
        let image = if self.cubin.is_empty() { &self.ptx } else { &self.cubin };
        if image.len() <= 1 {
            return Err(Error::invalid(
                "with these options NVRTC makes no code that can be loaded",
            ));
        }
        Ok(image)
    }

    /// The symbol for one of the names that it was compiled with.
    pub fn lowered_name(&self, name: &str) -> &str {
        &self.symbols[name]
    }
}

impl Program {
    fn new(
        nvrtc: &'static Nvrtc,
        source: &str,
        architecture: i32,
        options: &[String],
        names: &[&str],
    ) -> Result<Self> {
        let target = target_option(nvrtc, architecture)?;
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
        unsafe {
            nvrtc!(nvrtc, nvrtcCreateProgram(&mut handle, source.as_ptr(), file, 0, none, none))
        }?;
        let program = Self { nvrtc, handle };
        for name in names {
            // SAFETY: the program is live, and copies the string.
            unsafe {
                nvrtc!(nvrtc, nvrtcAddNameExpression(handle, c_string(name, "the name")?.as_ptr()))
            }?;
        }
        // SAFETY: there are this many options.
        match unsafe {
            nvrtc!(nvrtc, nvrtcCompileProgram(handle, options.len() as i32, options.as_ptr()))
        } {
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
            // SAFETY: the call writes one size.
            |len| unsafe { nvrtc!(self.nvrtc, nvrtcGetProgramLogSize(self.handle, len)) },
            // SAFETY: there is room for that size.
            |bytes| unsafe { nvrtc!(self.nvrtc, nvrtcGetProgramLog(self.handle, bytes)) },
        )?;
        Ok(String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned())
    }

    fn ptx(&self) -> Result<Vec<u8>> {
        Self::output(
            // SAFETY: the call writes one size.
            |len| unsafe { nvrtc!(self.nvrtc, nvrtcGetPTXSize(self.handle, len)) },
            // SAFETY: there is room for that size.
            |bytes| unsafe { nvrtc!(self.nvrtc, nvrtcGetPTX(self.handle, bytes)) },
        )
    }

    fn cubin(&self) -> Result<Vec<u8>> {
        Self::output(
            // SAFETY: the call writes one size.
            |len| unsafe { nvrtc!(self.nvrtc, nvrtcGetCUBINSize(self.handle, len)) },
            // SAFETY: there is room for that size.
            |bytes| unsafe { nvrtc!(self.nvrtc, nvrtcGetCUBIN(self.handle, bytes)) },
        )
    }

    fn lowered_name(&self, name: &str) -> Result<String> {
        let (name, mut lowered) = (c_string(name, "the name")?, ptr::null());
        // SAFETY: on success it leaves a string that lives as long as the program.
        unsafe {
            nvrtc!(self.nvrtc, nvrtcGetLoweredName(self.handle, name.as_ptr(), &mut lowered))?;
            Ok(CStr::from_ptr(lowered).to_string_lossy().into_owned())
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours. No caller is left to report a failure to.
        let _ = unsafe { nvrtc!(self.nvrtc, nvrtcDestroyProgram(&mut self.handle)) };
    }
}
