//! Reports, logs and guards.

use std::sync::mpsc;

use vaddr::{Arg, Device, ErrorKind, Grid, Request};
use vaddr_testkit::Sim;

use crate::common::{assert_guards_find_an_overrun, assert_refused};

fn both(options: &str) -> [Device; 2] {
    [Sim::new().open(options).unwrap(), Device::open(&format!("cpu,{options}")).unwrap()]
}

#[test]
fn a_report_and_a_shortage_name_the_largest_holders() {
    for device in both("budget=1MiB") {
        let sizes = [("a\"\n", 300), ("b", 200_000), ("b", 100_000)];
        let _held = sizes.map(|(label, len)| device.allocate::<u8>(len).unwrap().labelled(label));
        let _plain = device.allocate::<u8>(5000).unwrap();
        let report = device.report();
        let groups: Vec<_> = report
            .labels
            .iter()
            .map(|it| (it.label.as_deref(), it.allocations, it.live_bytes))
            .collect();
        assert_eq!(groups, [(Some("b"), 2, 300_000), (None, 1, 5000), (Some("a\"\n"), 1, 300)]);
        assert_eq!(
            report.blocks.iter().map(|block| block.reserved_bytes).sum::<u64>(),
            report.stats.reserved_bytes
        );
        assert!(report.to_json().contains(r#""label": "a\"\u000a""#) && report.leaks.is_empty());

        let message = device.allocate::<u8>(900_000).unwrap_err().to_string();
        for part in [
            "900000 bytes requested",
            "budget of 1048576",
            "spill=on can hold more",
            "holders are \"b\" (300000 bytes in 2 allocations",
        ] {
            assert!(message.contains(part), "{message}");
        }
        // On the CPU it is the budget that ends the gap.
        let report = device.report();
        for (extra, fits) in [(0, true), (1, false)] {
            let outcome = device.allocate::<u8>(report.largest_gap_bytes as usize + extra);
            let is_same_pool = device.stats().driver_allocations == report.stats.driver_allocations;
            assert_eq!(outcome.is_ok() && is_same_pool, fits, "{device}");
        }
    }
}

#[test]
fn a_closing_device_reports_its_leaks_and_each_device_has_its_own_files() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let options = format!(
        "budget=1MiB,log={},report={}",
        path("run.csv").display(),
        path("end.json").display()
    );
    let ([first, second], (sender, receiver)) = (both(&options), mpsc::channel());
    first.on_close(move |report| sender.send(report.leaks.clone()).unwrap());
    let leaked = first.allocate_raw(Request::bytes(77).labelled("lost")).unwrap();
    let freed = first.allocate::<u8>(5).unwrap().addr();
    first.allocate::<u8>(2 << 20).unwrap_err();

    let log = std::fs::read_to_string(path("run.csv")).unwrap();
    let rows: Vec<_> = log.lines().map(|row| row.splitn(3, ',').last().unwrap()).collect();
    // RMM's parser needs addresses that fit a signed 64-bit integer.
    let [kept, freed] = [leaked, freed].map(|addr| addr.get() & i64::MAX as u64);
    assert!(leaked.is_pseudo() && kept != freed);
    let expected = format!(
        "Action,Pointer,Size,Stream|allocate,{kept:#x},77,0x0|allocate,{freed:#x},5,0x0|free,{freed:#x},5,0x0|allocate failure,0x0,2097152,0x0"
    );
    assert_eq!(rows.join("|"), expected);
    drop((first, second));
    let leaks = receiver.try_recv().unwrap();
    assert!(
        matches!(&leaks[..], [leak] if leak.base == leaked && leak.label.as_deref() == Some("lost"))
    );
    assert!(
        std::fs::read_to_string(path("end.json"))
            .unwrap()
            .contains(&format!("\"leaks\": [\n    {{\"base\": \"{leaked}\""))
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 4);
    assert_refused(Device::open("cpu,log=/no/such/folder/x"), ErrorKind::Io, "cannot create");
}

#[test]
fn guards_poison_fresh_memory_and_name_the_kernel_and_the_allocation() {
    for device in both("guard=on").into_iter().chain(both("guard=on,pool=off")) {
        assert_guards_find_an_overrun(&device);
        let stream = device.stream().unwrap();
        drop(stream.upload(&[0u8; 4096]).unwrap());
        let [x, y] = ["x", "y"].map(|label| stream.allocate::<u8>(101).unwrap().labelled(label));
        assert!(stream.get(x.ptr().cast::<f32>()).unwrap().is_nan());
        let shifted = |_: &Grid, shift: i32, from: *const u8, to: *mut u8| {
            // SAFETY: the guards are part of the pool's memory, and no shift here passes them.
            unsafe { *to.offset(shift as isize) = *from.offset(shift as isize) }
        };
        let shifted = device.host_kernel("shifted", shifted).unwrap();
        // SAFETY: as above.
        let copy_at =
            |shift: i32| unsafe { stream.launch(&shifted, 1, (shift, &x, Arg::writes(&y, 1))) };

        copy_at(100).and_then(|()| stream.sync()).unwrap();
        copy_at(101).unwrap();
        assert_refused(
            stream.sync(),
            ErrorKind::OutOfBounds,
            "`shifted`: it wrote as far as 1 bytes past the end of \"y\"",
        );
        copy_at(-8).unwrap();
        assert_refused(stream.get(&x), ErrorKind::OutOfBounds, "8 bytes before the start of \"y\"");
    }
}
