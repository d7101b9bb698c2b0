//! `trace=` on the CPU and on the simulated device.

use std::time::Duration;

use serde_json::json;
use vaddr::{Device, Grid};
use vaddr_testkit::Sim;

use crate::assert_clean;
use crate::common::traces::{
    Events, assert_traces_commands, assert_traces_paging, end_of, start_of,
};
use crate::common::{assert_conforms, merged, stress};

fn path_in(folder: &tempfile::TempDir) -> (std::path::PathBuf, String) {
    let path = folder.path().join("trace.json");
    let option = format!("trace={}", path.display());
    (path, option)
}

#[test]
fn the_cpu_traces_its_commands() {
    assert_traces_commands(|options| Device::open(&format!("cpu,{options}")));
}

#[test]
fn moves_agree_with_the_counts() {
    let sim = Sim::new();
    assert_traces_paging(|options| sim.open(options));
}

#[test]
fn a_traced_device_conforms_and_threads_share_it() {
    let (folder, sim) = (tempfile::tempdir().unwrap(), Sim::new());
    let (path, option) = path_in(&folder);
    assert_conforms(&|options| Device::open(&format!("cpu,{}", merged(&option, options))), 2);
    let device = sim.open(&format!("budget=12KiB,spill=on,{option}")).unwrap();
    stress::run(&device, crate::rounds(100));
    // Whether the threads spill depends on their timing, and these two cannot both be resident.
    let stream = device.stream().unwrap();
    let pair = [(); 2].map(|()| stream.upload(&[1u8; 8192]).unwrap());
    drop(stream.pin(pair[0].addr(), 8192, vaddr::Access::Read).unwrap());
    drop((pair, stream, device));
    assert_clean(&sim);
    let events = Events::read(&path);
    assert_eq!(events.all("device", "open").len(), events.all("device", "close").len());
    assert!(!events.all("move", "restore").is_empty());
}

#[test]
fn devices_share_a_timeline_together_and_in_turn() {
    let folder = tempfile::tempdir().unwrap();
    let (path, option) = path_in(&folder);
    let open = || Device::open(&format!("cpu,{option}")).unwrap().stream().unwrap();
    let (from, to) = (open(), open());
    let (x, y) = (from.upload(&[1u8; 9]).unwrap(), to.allocate::<u8>(9).unwrap());
    to.copy_from(&y, &from, &x, 9).unwrap();
    drop((x, y, from, to));
    open().upload(&[1u8]).unwrap();
    let events = Events::read(&path);
    assert_eq!(
        (folder.path().read_dir().unwrap().count(), events.all("device", "close").len()),
        (1, 3)
    );
    let writes = events.all("transfer", "write");
    assert!(writes.first().unwrap()["pid"] != writes.last().unwrap()["pid"]);
    assert!(end_of(writes[0]) < start_of(writes.last().unwrap()));

    std::fs::remove_file(&path).unwrap();
    drop(open());
    assert_eq!(Events::read(&path).all("device", "open").len(), 1, "a deleted trace starts anew");
}

#[test]
fn a_kernel_that_a_move_waits_for_is_not_idle_time() {
    const NAP: Duration = Duration::from_millis(300);
    let (folder, sim) = (tempfile::tempdir().unwrap(), Sim::new());
    let (path, option) = path_in(&folder);
    let device = sim.open(&format!("spill=on,budget=64KiB,{option}")).unwrap();
    let stream = device.stream().unwrap();
    let slow = device.host_kernel("slow", |_: &Grid, _: *mut u8| std::thread::sleep(NAP)).unwrap();
    let x = stream.allocate::<u8>(40_000).unwrap();
    // SAFETY: the kernel touches nothing.
    unsafe { stream.launch(&slow, 1, (&x,)) }.unwrap();
    let _y = stream.upload(&[1u8; 40_000]).unwrap();
    let stats = device.stats();
    let (waited, idle) =
        (Duration::from_nanos(stats.wait_nanos), Duration::from_nanos(stats.idle_nanos));
    let events = Events::read(&path);
    let gap = start_of(events.one("transfer", "write")) - end_of(events.one("kernel", "slow"));
    assert!(
        waited > NAP / 2 && !idle.is_zero() && idle.as_secs_f64() * 1e6 <= gap + 1e-3,
        "{stats:?}, {gap}"
    );
    assert!(events.one("kernel", "slow")["dur"].as_f64().unwrap() >= NAP.as_micros() as f64);
}

#[test]
fn regions_have_traffic_of_their_own_which_outlasts_them() {
    let device = Sim::new().open("spill=on,budget=64KiB").unwrap();
    let (stream, flat) =
        (device.stream().unwrap(), device.reserve::<u8>(40_000).unwrap().labelled("flat"));
    stream.write(&flat, &[1; 40_000]).unwrap();
    device.set_region(&flat + 100, 30_000, Some("weights")).unwrap();
    let _other = stream.upload(&[1u8; 65_000]).unwrap();
    drop(flat);
    let traffic = device
        .report()
        .traffic
        .into_iter()
        .map(|it| json!([it.label, it.spilled_bytes, it.restored_bytes]));
    assert_eq!(
        Vec::from_iter(traffic),
        [json!(["weights", 30_000, 0]), json!(["flat", 10_000, 0])]
    );
}

#[test]
fn a_stream_that_is_never_waited_for_is_traced_as_it_goes() {
    let folder = tempfile::tempdir().unwrap();
    let (path, option) = path_in(&folder);
    let stream = Device::open(&format!("cpu,{option}")).unwrap().stream().unwrap();
    let x = stream.allocate::<u8>(1).unwrap();
    (0..10_000).for_each(|_| stream.set(&x, 1).unwrap());
    let events = Events::read(&path);
    assert_eq!(events.all("call", "fill").len(), 10_000);
    assert!(events.all("transfer", "fill").len() > 4_000);
}
