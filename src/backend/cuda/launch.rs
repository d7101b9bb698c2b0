//! A loaded kernel, and its launch.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUfunction_attribute, CUstream};
use smallvec::SmallVec;

use super::context::DEFAULT_SHARED_BYTES;
use super::geometry::{Constraints, Geometry};
use super::module::Module;
use crate::backend::{Analysis, BoundArg, Function, RawHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{Grid, Param};

/// Enough for every vector type of the subset.
const SHARED_ALIGNMENT: usize = 16;

/// A launch with more arguments than this allocates.
const INLINE_ARGS: usize = 64;

/// A kernel's parameters, as far as they are known.
pub(super) enum Signature {
    /// OpenCL C. The entry takes the range first, and an offset for each size of local memory.
    Portable {
        params: Vec<Param>,
        required: Option<[usize; 3]>,
        uses_groups: bool,
        analysis: Box<Analysis>,
    },
    CudaC(Vec<Param>),
    /// Only each parameter's size.
    Ptx(Vec<usize>),
}

pub(super) struct CudaFunction {
    handle: RawHandle,
    signature: Signature,
    constraints: Constraints,
    max_dynamic_shared_bytes: usize,
    module: Arc<Module>,
}

impl Module {
    pub fn function(
        self: Arc<Self>,
        symbol: &str,
        signature: Signature,
    ) -> Result<Box<dyn Function>> {
        let missing = || Error::new(ErrorKind::Build, "that is no kernel, or is only declared");
        let handle = self.find(symbol)?.ok_or_else(missing)?;
        Ok(Box::new(CudaFunction::new(self, handle, signature)?))
    }
}

impl CudaFunction {
    fn new(module: Arc<Module>, handle: CUfunction, signature: Signature) -> Result<Self> {
        use CUfunction_attribute::*;
        let context = &module.context;
        let (mut max_threads, mut static_bytes) = (0, 0);
        // SAFETY: the function is the live module's, and each query writes one integer.
        let max_dynamic_shared_bytes = context.run(|| unsafe {
            cu!(cuFuncGetAttribute(
                &mut max_threads,
                CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                handle
            ))?;
            cu!(cuFuncGetAttribute(
                &mut static_bytes,
                CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                handle
            ))?;
            let dynamic_bytes =
                context.facts.max_shared_bytes.saturating_sub(static_bytes as usize);
            if context.facts.max_shared_bytes > DEFAULT_SHARED_BYTES {
                let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                cu!(cuFuncSetAttribute(handle, limit, dynamic_bytes as i32))?;
            }
            Ok(dynamic_bytes)
        })?;
        let max_threads = (max_threads as usize).max(1);
        let constraints = match signature {
            Signature::Portable { required, uses_groups, .. } => Constraints {
                max_threads,
                required,
                takes_range: true,
                needs_whole_blocks: uses_groups,
            },
            _ => Constraints {
                max_threads,
                required: None,
                takes_range: false,
                needs_whole_blocks: true,
            },
        };
        let handle = RawHandle::from_ptr(handle);
        Ok(Self { handle, signature, constraints, max_dynamic_shared_bytes, module })
    }

    /// # Safety
    ///
    /// As [`Queue::launch`](crate::backend::Queue::launch), and `stream` is of the module's context.
    #[inline]
    pub unsafe fn launch(
        &self,
        stream: CUstream,
        grid: &Grid,
        args: &[BoundArg<'_>],
    ) -> Result<()> {
        let Geometry { blocks: [x, y, z], threads: [width, height, depth], range } =
            self.constraints.plan(grid)?;
        let (mut shared_bytes, args) = match args {
            [rest @ .., BoundArg::Local(len_bytes)] if self.takes_trailing_local() => {
                (*len_bytes, rest)
            }
            _ => (0, args),
        };
        if let Signature::Ptx(sizes) = &self.signature {
            check_sizes(sizes, args)?;
        }
        let mut words: SmallVec<[u64; INLINE_ARGS]> = SmallVec::new();
        words.extend(args.iter().map(|arg| match *arg {
            BoundArg::Pointer { place, shift_bytes, .. } => {
                (place.buffer.0 + place.offset).wrapping_add_signed(shift_bytes)
            }
            BoundArg::Unknown(addr) => addr.get(),
            BoundArg::Handle(handle) => handle.0,
            BoundArg::Local(len_bytes) => {
                let offset = shared_bytes.checked_next_multiple_of(SHARED_ALIGNMENT);
                shared_bytes = offset.map_or(usize::MAX, |offset| offset.saturating_add(len_bytes));
                offset.unwrap_or(0) as u64
            }
            BoundArg::Null | BoundArg::Value(_) => 0,
        }));
        if shared_bytes > self.max_dynamic_shared_bytes {
            return Err(Error::invalid(format!(
                "{shared_bytes} bytes of local memory exceed the {} that this kernel has left",
                self.max_dynamic_shared_bytes
            )));
        }
        let mut values: SmallVec<[*const c_void; INLINE_ARGS + 1]> = SmallVec::new();
        if self.constraints.takes_range {
            values.push((&raw const range).cast());
        }
        values.extend(args.iter().zip(&words).map(|(arg, word)| match arg {
            BoundArg::Value(bytes) => bytes.as_ptr().cast(),
            _ => ptr::from_ref(word).cast(),
        }));
        let (function, values) = (self.handle.as_ptr().cast(), values.as_mut_ptr().cast());
        let (shared_bytes, extra) = (shared_bytes as u32, ptr::null_mut());
        // SAFETY: there is a value of the right size for each parameter, which the driver copies
        // before it returns. The caller vouches for the rest.
        self.module.context.run(|| unsafe {
            cu!(cuLaunchKernel(
                function,
                x,
                y,
                z,
                width,
                height,
                depth,
                shared_bytes,
                stream,
                values,
                extra
            ))
        })
    }
}

/// The driver reads as many values as the kernel has parameters, and as many bytes as each has.
fn check_sizes(sizes: &[usize], args: &[BoundArg<'_>]) -> Result<()> {
    if sizes.len() != args.len() {
        let (expected, found) = (sizes.len(), args.len());
        return Err(Error::invalid(format!("expected {expected} arguments, found {found}")));
    }
    sizes.iter().zip(args).enumerate().try_for_each(|(index, (&expected, arg))| {
        let problem = match arg {
            BoundArg::Local(_) => "a size of local memory must come last".to_owned(),
            BoundArg::Value(bytes) if bytes.len() == expected => return Ok(()),
            BoundArg::Value(bytes) => format!("expected {expected} bytes, found {}", bytes.len()),
            _ if expected == size_of::<u64>() => return Ok(()),
            _ => format!("expected {expected} bytes, found a pointer"),
        };
        Err(Error::invalid(format!("argument {index}: {problem}")))
    })
}

impl Function for CudaFunction {
    fn params(&self) -> Option<&[Param]> {
        match &self.signature {
            Signature::Portable { params, .. } | Signature::CudaC(params) => Some(params),
            Signature::Ptx(_) => None,
        }
    }

    fn analysis(&self) -> Option<&Analysis> {
        if let Signature::Portable { analysis, .. } = &self.signature {
            Some(analysis)
        } else {
            None
        }
    }

    fn takes_trailing_local(&self) -> bool {
        !self.constraints.takes_range
    }

    fn max_group_items(&self) -> Option<u64> {
        let Constraints { max_threads, required, .. } = self.constraints;
        Some(required.map_or(max_threads, |sizes| sizes.iter().product()) as u64)
    }
}
