//! Compiles and launches a client's OpenCL C. Nothing here is reached without `allow_kernels`.

use std::cell::OnceCell;
use std::rc::Rc;

use serde_json::json;
use vaddr::{Arg, Error, ErrorKind, Grid, Kernel, ParamKind, Result, VAddr, ValueClass};

use super::args::{Args, type_name};
use super::handle::{ClientKernel, Handle, Source};
use super::memory::{len_bytes, within_limit};
use super::session::Session;
use crate::extension::{ParamDescription, device_name};
use crate::wire::Value;

const MAX_KERNELS: usize = 256;

/// Added to a module, so that it can be built before any of its own kernels is named.
const PROBE: &str = "vaddr_module_probe";

/// An argument whose memory is known to be the client's.
enum Checked {
    Pointer(VAddr),
    Bytes(Vec<u8>),
    Local(usize),
}

impl Source {
    fn new(
        session: &Session<'_>,
        text: String,
        options: String,
        device: Option<usize>,
    ) -> Result<Rc<Self>> {
        if !session.config().allow_kernels {
            return Err(Error::unsupported(
                "the server runs no client's code without --allow-kernels",
            ));
        }
        let mut candidates =
            session.current_device.into_iter().chain(0..session.shared.devices.0.len());
        let default_device =
            device.or(candidates.find(|&device| session.served(device).compiles()));
        let default_device = default_device
            .ok_or_else(|| Error::unsupported("no device of the server compiles OpenCL C"))?;
        let _charge = session.texts.charge((text.len() + options.len()) as u64, 0)?;
        Ok(Rc::new(Self { text, options, default_device, _charge }))
    }

    fn build(&self, session: &Session<'_>, device: usize, name: &str) -> Result<Kernel> {
        session.served(device).device.compile(&self.text, &self.options, name)
    }
}

fn add_kernel(session: &mut Session<'_>, source: Rc<Source>, name: String) -> Result<Value> {
    within_limit(Rc::strong_count(&session.kernel_token) - 1, MAX_KERNELS, "kernels")?;
    let kernel = source.build(session, source.default_device, &name)?;
    let unknown = || Error::unsupported("the driver does not describe the kernel's parameters");
    let params = kernel.params().ok_or_else(unknown)?.to_vec();
    let mut built = vec![OnceCell::new(); session.shared.devices.0.len()];
    built[source.default_device] = kernel.into();
    let kernel = ClientKernel { source, name, params, built, _token: session.kernel_token.clone() };
    session.add_handle(Handle::Kernel(Rc::new(kernel))).map(Value::Function)
}

pub fn compile(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    let (text, name) = (String::from_utf8_lossy(&args.bytes()?).into_owned(), args.text()?);
    let (options, device, ()) =
        (args.optional(Args::text)?, args.optional(Args::device)?, args.end()?);
    let device = device.map(|name| session.shared.devices.find(name)).transpose()?;
    add_kernel(session, Source::new(session, text, options.unwrap_or_default(), device)?, name)
}

pub fn load_module(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    let (name, bytes) = session.named_file(args)?;
    if bytes.contains(&0) {
        return Err(Error::unsupported(format!(
            "{name:?} is not OpenCL C as UTF-8 text, and native code is never loaded"
        )));
    }
    let text =
        format!("{}\n\nkernel void {PROBE}(global int *p) {{}}\n", String::from_utf8_lossy(bytes));
    let source = Source::new(session, text, String::new(), None)?;
    source.build(session, source.default_device, PROBE)?;
    session.add_handle(Handle::Module(source)).map(Value::Module)
}

pub fn module_function(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    let (module, name, _, ()) =
        (args.handle()?, args.text()?, args.optional(Args::int)?, args.end()?);
    let Handle::Module(source) = session.handle(module)? else {
        return Err(Error::invalid(format!("{module:#x} is no module")));
    };
    if name == PROBE {
        return Ok(Value::None);
    }
    match add_kernel(session, source, name) {
        // The module is known to build, so it has no such kernel.
        Err(error) if error.kind() == ErrorKind::Build => Ok(Value::None),
        added => added,
    }
}

pub fn signature(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    let (id, ()) = (args.handle()?, args.end()?);
    let Handle::Kernel(kernel) = session.handle(id)? else {
        return Err(Error::invalid(format!("{id:#x} is no kernel")));
    };
    Ok(Value::Text(
        json!(kernel.params.iter().map(ParamDescription::of).collect::<Vec<_>>()).to_string(),
    ))
}

impl ClientKernel {
    /// `args` are the kernel's own, the global sizes, and optionally None and the local sizes.
    pub fn launch(&self, session: &mut Session<'_>, args: &mut Args) -> Result<()> {
        let in_kernel = |error: Error| error.context(format_args!("kernel `{}`", self.name));
        let mut device = None;
        let checked = self.params.iter().map(|param| {
            let checked = check(session, param.kind, args, &mut device);
            checked
                .map_err(|error| in_kernel(error.context(format_args!("`{}`", param.declaration))))
        });
        let checked = checked.collect::<Result<Vec<_>>>()?;
        let (grid, device) =
            (grid(args).map_err(in_kernel)?, device.unwrap_or(self.source.default_device));
        if self.built[device].get().is_none() {
            let _ = self.built[device].set(self.source.build(session, device, &self.name)?);
        }
        let kernel = self.built[device].get().expect("it was just built");
        let args = checked.iter().map(|checked| match checked {
            &Checked::Pointer(addr) => addr.into(),
            Checked::Bytes(bytes) => Arg::bytes(bytes),
            &Checked::Local(len_bytes) => Arg::local::<u8>(len_bytes),
        });
        let stream = session.stream(device, 0)?;
        // SAFETY: each pointer is into this client's live memory, and no handle is passed. Whoever called
        // `allow_kernels` vouches for the way that clients' kernels use the pointers.
        unsafe { stream.launch(kernel, grid, &args.collect::<Vec<_>>()[..]) }?;
        session.throttle(0)
    }
}

/// `device` is where the earlier pointers are.
fn check(
    session: &Session<'_>,
    kind: ParamKind,
    args: &mut Args,
    device: &mut Option<usize>,
) -> Result<Checked> {
    let value = args.any(&kind.to_string())?;
    let mismatch = |found: &str| args.mismatch(&kind.to_string(), found);
    match (kind, value) {
        (ParamKind::Pointer { .. }, Value::Tensor(tensor)) => {
            let (found, addr) = session.locate(&tensor, len_bytes(&tensor)?)?;
            let first = *device.get_or_insert(found);
            if first != found {
                let [here, there] =
                    [found, first].map(|device| device_name(session.served(device).name));
                return Err(Error::invalid(format!(
                    "it is on {here}, and an earlier argument on {there}"
                )));
            }
            Ok(Checked::Pointer(addr))
        }
        (ParamKind::Pointer { .. }, Value::None) => Ok(Checked::Pointer(VAddr::NULL)),
        (ParamKind::Local, Value::Int(len_bytes)) => usize::try_from(len_bytes)
            .map(Checked::Local)
            .map_err(|_| mismatch(&len_bytes.to_string())),
        (ParamKind::Value { .. }, Value::Bytes(bytes)) => Ok(Checked::Bytes(bytes)),
        (ParamKind::Value { len_bytes: Some(len_bytes), class }, value) => {
            let found = || match value {
                Value::Int(number) => number.to_string(),
                _ => type_name(&value).to_owned(),
            };
            number(class, len_bytes, &value).map(Checked::Bytes).ok_or_else(|| mismatch(&found()))
        }
        (_, value) => Err(mismatch(type_name(&value))),
    }
}

/// The bytes of `value` as such a parameter, if it fits one with or without a sign.
fn number(class: ValueClass, len_bytes: usize, value: &Value) -> Option<Vec<u8>> {
    let (integer, float) = match *value {
        Value::Int(number) => (Some(number), number as f64),
        Value::Bool(truth) => (Some(truth.into()), f64::from(truth)),
        Value::Float(number) => (None, number),
        _ => return None,
    };
    let fitting = |bits: usize| {
        integer.filter(|&number| (-1 << (bits - 1)..1 << bits).contains(&i128::from(number)))
    };
    Some(match (class, len_bytes) {
        (ValueClass::Float, 2) => vaddr::f16::from_f64(float).to_ne_bytes().into(),
        (ValueClass::Float, 4) => (float as f32).to_ne_bytes().into(),
        (ValueClass::Float, 8) => float.to_ne_bytes().into(),
        (ValueClass::Integer, 1) => (fitting(8)? as u8).to_ne_bytes().into(),
        (ValueClass::Integer, 2) => (fitting(16)? as u16).to_ne_bytes().into(),
        (ValueClass::Integer, 4) => (fitting(32)? as u32).to_ne_bytes().into(),
        (ValueClass::Integer, 8) => integer?.to_ne_bytes().into(),
        _ => return None,
    })
}

fn grid(args: &mut Args) -> Result<Grid> {
    let sizes = |args: &mut Args| -> Result<Vec<usize>> {
        let sizes = std::iter::from_fn(|| args.optional(Args::size).transpose());
        sizes.map(|size| Ok(usize::try_from(size?).unwrap_or(usize::MAX))).collect()
    };
    if args.is_empty() {
        return Err(Error::invalid("the global sizes must follow the kernel's own arguments"));
    }
    let (grid, local, ()) = (Grid::new(&sizes(args)?), sizes(args)?, args.end()?);
    Ok(if local.is_empty() { grid } else { grid.with_local(&local) })
}
