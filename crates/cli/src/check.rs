//! `vaddr check`: the conformance suite, on the user's drivers.

use std::io::Write;

use anyhow::{Result, ensure};
use vaddr::{Device, DeviceSpec};
use vaddr_testkit::conformance::{self, Outcome};

pub fn run(out: &mut impl Write, mut specs: Vec<DeviceSpec>) -> Result<()> {
    let every_device = specs.is_empty();
    for listing in every_device.then(vaddr::devices).unwrap_or_default() {
        match listing.devices {
            Ok(found) => found
                .iter()
                .try_for_each(|device| device.spec.parse().map(|spec| specs.push(spec)))?,
            Err(reason) => writeln!(out, "{}: not checked: {reason}", listing.kind)?,
        }
    }
    let (mut held, mut failed, mut not_applicable) = (0, 0, 0);
    for spec in &specs {
        let device = match crate::opening::open(spec) {
            Ok(device) => device,
            Err(error) if every_device => {
                writeln!(out, "{spec}\n  FAILED  {error}")?;
                failed += 1;
                continue;
            }
            Err(error) => return Err(error),
        };
        writeln!(out, "{spec}: {} ({})", device.properties().name, device.properties().driver)?;
        for (claim, outcome) in conformance::run(&|options| open_with(spec, options))? {
            let (count, line) = match outcome {
                Outcome::Held => (&mut held, format!("ok      {claim}")),
                Outcome::NotApplicable(why) => {
                    (&mut not_applicable, format!("n/a     {claim}: {why}"))
                }
                Outcome::Failed(why) => (&mut failed, format!("FAILED  {claim}: {why}")),
                other => (&mut failed, format!("FAILED  {claim}: {other:?}")),
            };
            *count += 1;
            writeln!(out, "  {line}")?;
        }
    }
    writeln!(out, "{held} held, {failed} failed, {not_applicable} not applicable")?;
    ensure!(failed == 0, "{failed} checks failed");
    Ok(())
}

/// A check's own options replace the user's.
fn open_with(spec: &DeviceSpec, options: &str) -> vaddr::Result<Device> {
    let mut spec = spec.clone();
    for (name, _) in options.split(',').filter_map(|option| option.split_once('=')) {
        spec.take_option(name);
    }
    vaddr_rpc::open(&format!("{spec},{options}"))
}
