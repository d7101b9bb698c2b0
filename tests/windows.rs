//! P3 and P6 across devices. This test uses up every address window, so it is a program of its own.

use std::collections::HashSet;

use vaddr::{Device, ErrorKind, Request};
use vaddr_testkit::Sim;

#[test]
fn hundreds_of_devices_are_open_at_once_and_reopen_without_end() {
    let sim = Sim::new();
    let allocate = |device: &Device| device.allocate_raw(Request::bytes(4)).unwrap();
    let mut devices: Vec<_> = (0..512).map(|_| sim.open("").unwrap()).collect();
    let addrs: Vec<_> = devices.iter().map(allocate).collect();
    for (index, device) in devices.iter().enumerate() {
        let stream = device.stream().unwrap();
        stream.set(addrs[index].cast(), index as u32).unwrap();
        assert_eq!(stream.get(addrs[index].cast::<u32>()).unwrap(), index as u32);
        for (other, &addr) in addrs.iter().enumerate().filter(|(other, _)| *other != index) {
            let error = device.resolve(addr).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Foreign);
            assert!(error.to_string().contains(&devices[other].to_string()), "{error}");
        }
    }
    assert_eq!(sim.open("").unwrap_err().kind(), ErrorKind::Unsupported);
    Device::open("cpu").expect("real pointers need no window");

    // The one free window is reused every time, which is the hardest case.
    let (mut stale, mut name) = (addrs[511], devices.pop().unwrap().to_string());
    let mut seen = HashSet::from([stale]);
    for _ in 0..20_000 {
        let device = sim.open("").unwrap();
        let fresh = allocate(&device);
        assert!(seen.insert(fresh), "{fresh} recurred");
        for asker in [&device, &devices[0]] {
            let error = asker.resolve(stale).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Foreign);
            assert!(error.to_string().ends_with(&format!("{name}, which is closed")), "{error}");
        }
        assert_eq!(device.resolve(addrs[511]).unwrap_err().kind(), ErrorKind::Foreign);
        (stale, name) = (fresh, device.to_string());
    }
    drop(devices);
    assert_eq!(sim.live_objects(), 0);
}
