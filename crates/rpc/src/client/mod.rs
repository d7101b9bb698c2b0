//! The `tvm` device: its spec, and the properties that it reads from the server when it opens.

mod backend;
mod connect;
mod kernels;
mod link;
mod queue;
mod remote;

use std::sync::Arc;
use std::time::Duration;

use vaddr::{Addressing, Device, DeviceSpec, Error, ErrorKind, KernelSupport, Properties, Result};

use crate::extension::{self, CPU, DeviceDescription, KINDS, attribute, device_name};
use crate::wire::{DeviceRef, Syscall, Value};
use backend::TvmBackend;
use connect::Endpoint;
use link::Link;
use remote::Remote;

/// Opens `tvm,host=H,port=P`, or any spec of [`Device::open`].
///
/// | Option | Meaning | Default |
/// |---|---|---|
/// | `host=H`, `port=P` | the server, ours or TVM's | the host is 127.0.0.1 |
/// | `key=K` | the server's key | empty |
/// | `remote=KIND[:N]` | its device, such as `cpu` or `opencl:1` | our first, or TVM's CPU |
/// | `timeout=SECONDS` | the longest wait for the server, for a kernel too | 30 |
///
/// The options of [`Device::open`] apply to the local pool. Once the connection is lost or has timed out, every
/// call that needs the server fails with `Driver`.
///
/// # Errors
///
/// `InvalidInput` for a bad option, and `NoDevice` if the server cannot be reached, refuses, or has no such device.
pub fn open(spec: &str) -> Result<Device> {
    let mut parsed: DeviceSpec = spec.parse()?;
    if parsed.kind() != "tvm" {
        return Device::open(spec);
    }
    if (parsed.index(), parsed.sub_device()) != (0, None) {
        return Err(Error::invalid(
            "`tvm` takes no index; `remote=KIND:N` chooses among the server's devices",
        ));
    }
    let wanted = parsed.take_option("remote").map(|name| parse_remote(&name)).transpose()?;
    let endpoint = parse_endpoint(&mut parsed)?;
    let backend = endpoint.connect().and_then(|link| describe(link, wanted));
    let backend = backend
        .map_err(|error| Error::new(ErrorKind::NoDevice, format!("cannot open tvm: {error}")))?;
    Device::with_backend(&parsed, Box::new(backend))
}

fn parse_endpoint(spec: &mut DeviceSpec) -> Result<Endpoint> {
    let host = spec.take_option("host").unwrap_or("127.0.0.1".into());
    let port =
        spec.take_option("port").and_then(|port| port.parse().ok()).filter(|&port| port != 0);
    let port = port.ok_or_else(|| Error::invalid("`tvm` needs `port=P`, from 1 to 65535"))?;
    let seconds = spec.take_option("timeout").map_or(Ok(30.0), |seconds| seconds.parse());
    let timeout = seconds.ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let timeout = timeout.filter(|timeout| !timeout.is_zero());
    let timeout =
        timeout.ok_or_else(|| Error::invalid("`timeout` is a positive number of seconds"))?;
    let (host, key) =
        (host.trim_matches(['[', ']']).to_owned(), spec.take_option("key").unwrap_or_default());
    Ok(Endpoint { host, port, key, timeout })
}

fn parse_remote(text: &str) -> Result<DeviceRef> {
    let (name, id) = text.split_once(':').unwrap_or((text, "0"));
    let kind = KINDS.iter().find(|known| known.0.eq_ignore_ascii_case(name));
    let found =
        kind.zip(id.parse::<u16>().ok()).map(|(&(_, kind), id)| DeviceRef { kind, id: id.into() });
    found.ok_or_else(|| {
        let kinds = KINDS.map(|known| known.0).join(", ");
        Error::invalid(format!("`remote={text}`: expected KIND[:N], with one of {kinds}"))
    })
}

fn describe(link: Arc<Link>, wanted: Option<DeviceRef>) -> Result<TvmBackend> {
    let (device, mut properties) = if link.is_ours() {
        describe_ours(&link, wanted)?
    } else {
        describe_stock(&link, wanted.unwrap_or(DeviceRef { kind: CPU, id: 0 }))?
    };
    properties.name = format!("{} at {}", properties.name, link.peer());
    let remote = Arc::new(Remote { link, device });
    Ok(TvmBackend { remote, properties })
}

fn describe_ours(link: &Link, wanted: Option<DeviceRef>) -> Result<(DeviceRef, Properties)> {
    let all: Vec<DeviceDescription> = link.call_for_json(extension::DEVICES, Vec::new())?;
    let name =
        |found: &DeviceDescription| DeviceRef { kind: found.device_type, id: found.device_id };
    let Some(found) = all.iter().find(|found| wanted.is_none_or(|wanted| wanted == name(found)))
    else {
        let served: Vec<_> = all.iter().map(|found| device_name(name(found))).collect();
        return Err(Error::invalid(format!("{} has only {}", link.peer(), served.join(", "))));
    };
    let mut properties = Properties::new(&found.name, Addressing::Pseudo);
    properties.driver.clone_from(&found.driver);
    properties.kernels = if found.kernels { KernelSupport::OpenClC } else { KernelSupport::None };
    properties.is_cpu = found.is_cpu;
    (properties.compute_units, properties.local_memory_bytes) =
        (found.compute_units, found.local_memory_bytes);
    (properties.max_group_items, properties.max_group_sizes) =
        (found.max_group_items, found.max_group_sizes);
    properties.alignment = found.alignment;
    properties.max_buffer_bytes = found.max_buffer_bytes;
    properties.memory_bytes = Some(found.memory_bytes);
    Ok((name(found), properties))
}

fn describe_stock(link: &Link, device: DeviceRef) -> Result<(DeviceRef, Properties)> {
    let ask =
        |kind| link.syscall(Syscall::DevGetAttr, vec![Value::Device(device), Value::Int(kind)]);
    if !matches!(ask(attribute::EXISTS)?, Value::Int(1..) | Value::Bool(true)) {
        return Err(Error::invalid(format!("{} has no {}", link.peer(), device_name(device))));
    }
    let mut properties = Properties::new(device_name(device), Addressing::Pseudo);
    properties.driver = "TVM".into();
    properties.is_cpu = device.kind == CPU;
    if let Ok(Value::Int(memory_bytes @ 1..)) = ask(attribute::TOTAL_MEMORY) {
        properties.memory_bytes = Some(memory_bytes as u64);
    }
    Ok((device, properties))
}
