//! Has the driver compile source text.

use std::ffi::CString;
use std::sync::Arc;

use vaddr_clc::{Options, with_prelude};

use super::cl::{
    self, CL_BUILD_PROGRAM_FAILURE, CL_INVALID_BUILD_OPTIONS, CL_INVALID_KERNEL_NAME,
    CL_PROGRAM_BUILD_LOG, CL_PROGRAM_KERNEL_NAMES, create_kernel,
};
use super::context::Context;
use super::raw::{ClKernel, ClProgram, DriverResult};
use crate::error::{Error, ErrorKind, Result};

/// A context, and the user's build options.
#[derive(Clone)]
pub(super) struct Builder {
    pub context: Arc<Context>,
    options: CString,
    pub is_cpp: bool,
    may_have_variables: bool,
}

impl Builder {
    pub fn new(context: Arc<Context>, options: &str) -> Result<Self> {
        let is_cpp = Options::parse(options).is_cpp;
        let may_have_variables = options.contains("-cl-std=") && !options.contains("-cl-std=CL1");
        // Drivers split options at spaces only, and PoCL keeps no argument info unless asked.
        let options =
            format!("{} -cl-kernel-arg-info", options.replace(['\t', '\r', '\n'], " ").trim());
        let options =
            CString::new(options).map_err(|_| Error::invalid("the options contain a NUL"))?;
        Ok(Self { context, options, is_cpp, may_have_variables })
    }

    /// A compiler's refusal has the kind `Build`, and carries its log.
    pub fn build(&self, source: &str) -> Result<ClProgram> {
        // A length of 0 would make the driver look for a NUL.
        let source = if source.is_empty() { "\n" } else { source };
        let program = cl::create_program_with_source(self.context.handle.0, source);
        self.finish(ClProgram(program.called("clCreateProgramWithSource")?))
    }

    /// Builds the binary that [`ClProgram::binary`] gave for this device and these options.
    pub fn load(&self, binary: &[u8]) -> Result<ClProgram> {
        let (context, device) = (self.context.handle.0, self.context.facts.device.0);
        // SAFETY: there is one binary for the one device, which is the context's.
        let program = unsafe { cl::create_program_with_binary(context, device, binary) };
        self.finish(ClProgram(program.called("clCreateProgramWithBinary")?))
    }

    fn finish(&self, program: ClProgram) -> Result<ClProgram> {
        let device = self.context.facts.device.0;
        let built = cl::build_program(program.0, device, &self.options);
        if self.context.facts.properties.is_cpu {
            super::exit::note_build();
        }
        match built {
            Err(code @ (CL_BUILD_PROGRAM_FAILURE | CL_INVALID_BUILD_OPTIONS)) => {
                let log = cl::get_program_build_info(program.0, device, CL_PROGRAM_BUILD_LOG);
                let log = log.unwrap_or_else(|_| "(the driver gave no log)".to_owned());
                let what = match code {
                    CL_BUILD_PROGRAM_FAILURE => "the source does not compile",
                    _ => "the driver refused the build options",
                };
                Err(Error::new(ErrorKind::Build, format!("{what}:\n{log}")))
            }
            built => built.called("clBuildProgram").map(|()| program),
        }
    }

    /// Whether the driver reports variables in global memory. Before OpenCL 2.0 there are none, and no such query.
    pub fn has_variables(&self, program: &ClProgram) -> bool {
        let (device, query) =
            (self.context.facts.device.0, cl::CL_PROGRAM_BUILD_GLOBAL_VARIABLE_TOTAL_SIZE);
        self.may_have_variables
            && cl::get_program_build_info(program.0, device, query)
                .is_ok_and(|len_bytes: usize| len_bytes > 0)
    }

    /// Builds text that this backend wrote.
    pub fn build_generated(&self, source: &str) -> Result<ClProgram> {
        self.build(&with_prelude(source, self.context.facts.has_32_bit_addresses))
    }

    /// Like [`Self::build_generated`]. `None` means that it should try something else.
    pub fn attempt(&self, source: &str) -> Result<Option<ClProgram>> {
        match self.build_generated(source) {
            Err(error) if error.kind() == ErrorKind::Build => Ok(None),
            built => built.map(Some),
        }
    }
}

impl ClProgram {
    /// That of the one device that it was built for.
    pub fn binary(&self) -> Option<Vec<u8>> {
        cl::get_program_binaries(self.0).ok()?.into_iter().find(|binary| !binary.is_empty())
    }

    pub fn kernel_names(&self) -> Result<Vec<String>> {
        let names: String =
            cl::get_program_info(self.0, CL_PROGRAM_KERNEL_NAMES).called("clGetProgramInfo")?;
        Ok(names.split(';').filter(|name| !name.is_empty()).map(str::to_owned).collect())
    }

    pub fn kernel(&self, name: &str) -> Result<Option<ClKernel>> {
        let Ok(name) = CString::new(name) else {
            return Ok(None);
        };
        match create_kernel(self.0, &name) {
            Err(CL_INVALID_KERNEL_NAME) => Ok(None),
            created => created.called("clCreateKernel").map(|kernel| Some(ClKernel(kernel))),
        }
    }
}
