//! A device spec. It must print so that it parses the same, and any sizes in it must be safe to allocate under.

#![no_main]

use vaddr::{CpuBackend, Device, DeviceSpec};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = DeviceSpec::parse_size(text);
    let Ok(mut spec) = text.parse::<DeviceSpec>() else { return };
    assert_eq!(spec.to_string().parse::<DeviceSpec>().unwrap(), spec);
    // These would create files.
    spec.take_option("log");
    spec.take_option("report");
    if let Ok(device) = Device::with_backend(&spec, Box::new(CpuBackend::default())) {
        drop([0, 100].map(|len| device.allocate::<u8>(len)));
        assert!(device.stats().peak_reserved_bytes <= device.stats().budget_bytes);
    }
});
