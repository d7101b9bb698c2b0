//! Kernels that our server compiles and runs.

use std::sync::Arc;

use vaddr::backend::{BoundArg, Function, Program};
use vaddr::{Error, Grid, Param, Result};

use super::remote::Remote;
use crate::extension::{self, ParamDescription};
use crate::wire::{Packet, Syscall, Value};

/// The server builds the program when a kernel is requested by name, and caches the result.
pub struct TvmProgram {
    pub remote: Arc<Remote>,
    pub source: String,
    pub options: String,
}

pub struct TvmFunction {
    remote: Arc<Remote>,
    handle: u64,
    params: Vec<Param>,
}

impl Program for TvmProgram {
    fn function(&self, name: &str) -> Result<Box<dyn Function>> {
        let Remote { link, device } = &*self.remote;
        let texts = [&self.source, name, &self.options].map(|text| Value::Text(text.into()));
        let args = texts.into_iter().chain([Value::Device(*device)]).collect();
        let Value::Handle(handle) = link.call(extension::COMPILE, args)? else {
            return Err(link.unexpected());
        };
        let mut function = TvmFunction { remote: self.remote.clone(), handle, params: Vec::new() };
        let params: Vec<ParamDescription> =
            link.call_for_json(extension::SIGNATURE, vec![Value::Handle(handle)])?;
        function.params = params.into_iter().map(ParamDescription::into_param).collect();
        Ok(Box::new(function))
    }

    /// Only the server can see whether its headers have changed, so it is asked each time.
    fn is_current(&self) -> bool {
        ![&self.source, &self.options].iter().any(|text| text.contains("include"))
    }
}

impl TvmFunction {
    pub fn launch_packet(&self, grid: &Grid, args: &[BoundArg<'_>]) -> Result<Packet> {
        let size = |&size: &usize| Value::Int(i64::try_from(size).unwrap_or(i64::MAX));
        let args = args.iter().map(|arg| match *arg {
            BoundArg::Pointer { place, len_bytes, .. } => {
                Ok(Value::Tensor(self.remote.tensor(place, 0, len_bytes)))
            }
            BoundArg::Null => Ok(Value::None),
            BoundArg::Value(bytes) => Ok(Value::Bytes(bytes.into())),
            BoundArg::Local(len_bytes) => Ok(size(&len_bytes)),
            _ => Err(Error::unsupported("images and samplers cannot be sent to a server")),
        });
        let mut args = args.collect::<Result<Vec<_>>>()?;
        args.extend(grid.global().iter().map(size).chain([Value::None]));
        args.extend(grid.local().into_iter().flatten().map(size));
        Ok(Packet::Call { function: self.handle, args })
    }
}

impl Function for TvmFunction {
    fn params(&self) -> Option<&[Param]> {
        Some(&self.params)
    }
}

impl Drop for TvmFunction {
    fn drop(&mut self) {
        // If the connection is lost, the server has released it.
        let _ = self.remote.link.syscall(Syscall::FreeHandle, vec![Value::Handle(self.handle)]);
    }
}
