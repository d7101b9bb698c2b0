//! The global functions.

use serde_json::json;
use vaddr::{Error, Result};

use super::args::Args;
use super::handle::Handle;
use super::kernels;
use super::memory::{len_bytes, within_limit};
use super::session::Session;
use crate::extension;
use crate::wire::{Tensor, Value};

const MAX_FILES: usize = 1024;
const MAX_NAME_BYTES: usize = 1024;

/// The longest pattern of a fill.
const MAX_PATTERN_BYTES: usize = 128;

type Global = (&'static str, fn(&mut Session<'_>, &mut Args) -> Result<Value>);

const GLOBALS: &[Global] = &[
    (extension::MAX_PACKET, max_packet),
    ("tvm.rpc.server.upload", upload),
    ("tvm.rpc.server.download", download),
    ("tvm.rpc.server.remove", remove),
    ("tvm.rpc.server.listdir", list_files),
    ("tvm.rpc.server.load_module", kernels::load_module),
    ("tvm.rpc.server.ModuleGetFunction", kernels::module_function),
    (extension::COMPILE, kernels::compile),
    (extension::SIGNATURE, kernels::signature),
    (extension::DEVICES, devices),
    (extension::FILL, fill),
    ("vaddr.stats", stats),
    ("vaddr.slice", slice),
    ("vaddr.echo", echo),
];

/// The index of the function `name`, for [`call`].
pub fn find(name: &str) -> Option<usize> {
    GLOBALS.iter().position(|global| global.0 == name)
}

pub fn call(index: usize, session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    let (name, run) = GLOBALS[index];
    run(session, args).map_err(|error| error.context(name))
}

fn max_packet(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    args.end().map(|()| Value::Int(session.config().max_packet_bytes.min(i64::MAX as u64) as i64))
}

fn upload(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    let (name, mut bytes, ()) = (args.text()?, args.bytes()?, args.end()?);
    if name.len() > MAX_NAME_BYTES {
        return Err(Error::invalid(format!("a file's name has at most {MAX_NAME_BYTES} bytes")));
    }
    if !session.files.contains_key(&name) {
        within_limit(session.files.len(), MAX_FILES, "files")?;
    }
    let replaced = session.files.get(&name).map_or(0, |(old, _)| old.len());
    let charge = session.texts.charge(bytes.len() as u64, replaced as u64)?;
    bytes.shrink_to_fit();
    session.files.insert(name, (bytes, charge));
    Ok(Value::None)
}

fn download(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    Ok(Value::Bytes(session.named_file(args)?.1.to_vec()))
}

fn remove(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    let name = session.named_file(args)?.0;
    session.files.remove(&name);
    Ok(Value::None)
}

/// There are no folders, so the argument does not matter.
fn list_files(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    args.optional(Args::text).and_then(|_| args.end())?;
    Ok(Value::Text(session.files.keys().map(String::as_str).collect::<Vec<_>>().join(",")))
}

fn devices(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    let all = session.shared.devices.0.iter().map(|served| served.describe(session.config()));
    args.end().map(|()| Value::Text(json!(all.collect::<Vec<_>>()).to_string()))
}

fn stats(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    let (name, ()) = (args.optional(Args::device)?, args.end()?);
    let device = name.map_or(Ok(0), |name| session.shared.devices.find(name))?;
    let own = [
        ("client_allocations", session.memory.allocations() as u64),
        ("client_bytes", session.memory.allocated.used_bytes()),
        ("client_limit_bytes", session.config().client_memory_bytes),
    ];
    let counts = session.served(device).device.stats().named().chain(own);
    Ok(Value::Text(counts.collect::<serde_json::Value>().to_string()))
}

fn fill(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    let (tensor, pattern, ()) = (args.tensor()?, args.bytes()?, args.end()?);
    let len_bytes = len_bytes(&tensor)?;
    let (device, addr) = session.locate(&tensor, len_bytes)?;
    // Any other fill would be built whole in host memory.
    let fits = pattern.len().is_power_of_two() && pattern.len() <= MAX_PATTERN_BYTES;
    if !fits || !addr.get().is_multiple_of(pattern.len() as u64) {
        let message = format!(
            "a pattern has 1, 2, 4 ... {MAX_PATTERN_BYTES} bytes, and the tensor starts at a multiple of that"
        );
        return Err(Error::invalid(message));
    }
    session.stream(device, 0)?.fill_bytes(addr, &pattern, len_bytes)?;
    session.throttle(len_bytes).map(|()| Value::None)
}

/// Rows `start` to `stop` along the first axis. Negative numbers count from the end.
fn slice(_: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    let (mut tensor, start, stop, ()) =
        (args.tensor()?, args.int()?, args.optional(Args::int)?, args.end()?);
    len_bytes(&tensor)?;
    let &rows =
        tensor.shape.first().ok_or_else(|| Error::invalid("a scalar has no axis to slice"))?;
    let stop = stop.unwrap_or(rows);
    let [first, end] = [start, stop].map(|row| if row < 0 { row + rows } else { row });
    if first < 0 || first > end || end > rows {
        return Err(Error::invalid(format!(
            "rows {start} to {stop} are outside an axis of {rows}"
        )));
    }
    tensor.shape[0] = first;
    let skipped_bits = tensor.len_bits().expect("it is a part of the whole");
    if !skipped_bits.is_multiple_of(8) {
        return Err(Error::invalid(format!("row {first} does not start on a whole byte")));
    }
    tensor.shape[0] = end - first;
    let byte_offset = tensor.byte_offset.saturating_add(skipped_bits / 8);
    Ok(Value::Tensor(Tensor { byte_offset, ..tensor }))
}

fn echo(session: &mut Session<'_>, args: &mut Args) -> Result<Value> {
    let (value, ()) = (args.any("a value")?, args.end()?);
    let (Value::Function(id) | Value::Module(id) | Value::Object(id)) = value else {
        return Ok(value);
    };
    // The client releases each handle that it is given.
    match session.handle(id)? {
        module @ Handle::Module(_) => session.add_handle(module).map(Value::Module),
        Handle::View(_) => Err(Error::invalid("a tensor's owner is no value")),
        function => session.add_handle(function).map(Value::Function),
    }
}
