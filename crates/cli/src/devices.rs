//! `vaddr devices`.

use std::io::Write;

use serde_json::{Value, json};
use vaddr::{Addressing, DeviceListing};

use crate::units::size;

pub fn print(out: &mut impl Write, as_json: bool) -> anyhow::Result<()> {
    let kinds = vaddr::devices();
    if as_json {
        let (mut devices, mut absent) = (Vec::new(), Vec::new());
        for listing in &kinds {
            match &listing.devices {
                Ok(found) => {
                    devices.extend(found.iter().map(|device| to_json(listing.kind, device)))
                }
                Err(reason) => {
                    absent.push(json!({ "kind": listing.kind, "reason": reason.to_string() }))
                }
            }
        }
        return Ok(writeln!(out, "{:#}", json!({ "devices": devices, "absent": absent }))?);
    }
    for listing in &kinds {
        match &listing.devices {
            Ok(found) => found.iter().try_for_each(|device| describe(out, device))?,
            Err(reason) => writeln!(out, "{:<10} absent: {reason}", listing.kind)?,
        }
    }
    Ok(())
}

fn addressing(device: &DeviceListing) -> &'static str {
    if device.properties.addressing == Addressing::Real { "real" } else { "pseudo" }
}

fn describe(out: &mut impl Write, device: &DeviceListing) -> std::io::Result<()> {
    let DeviceListing { spec, properties, sub_devices, .. } = device;
    writeln!(out, "{spec:<10} {} ({})", properties.name, properties.driver)?;
    write!(out, "{:<10} {} pointers", "", addressing(device))?;
    if let Some(memory_bytes) = properties.memory_bytes {
        write!(
            out,
            ", {}, buffers up to {}",
            size(memory_bytes),
            size(properties.max_buffer_bytes)
        )?;
    }
    if *sub_devices > 0 {
        write!(out, ", sub-devices {spec}.0 to {spec}.{}", sub_devices - 1)?;
    }
    writeln!(out)
}

fn to_json(kind: &str, device: &DeviceListing) -> Value {
    let properties = &device.properties;
    let sub_devices: Vec<String> =
        (0..device.sub_devices).map(|sub| format!("{}.{sub}", device.spec)).collect();
    json!({
        "spec": device.spec,
        "kind": kind,
        "name": properties.name,
        "driver": properties.driver,
        "addressing": addressing(device),
        "memory_bytes": properties.memory_bytes,
        "max_buffer_bytes": properties.max_buffer_bytes,
        "alignment": properties.alignment,
        "sub_devices": sub_devices,
    })
}
