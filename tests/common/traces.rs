//! Checks of `trace=` that hold on every device.

use std::path::Path;

use serde_json::{Value, json};
use vaddr::{Access, Device, Result};

use super::{add_kernel, items};

pub const ODD_LABEL: &str = "x \"é\" \\ \n</script>";

pub struct Events(pub Vec<Value>);

pub fn end_of(span: &Value) -> f64 {
    start_of(span) + span["dur"].as_f64().unwrap()
}

pub fn start_of(event: &Value) -> f64 {
    event["ts"].as_f64().unwrap()
}

impl Events {
    /// Also checks that the spans of each track nest, as viewers need.
    pub fn read(path: &Path) -> Self {
        let events: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let mut spans = Vec::from_iter(events.iter().filter(|it| it["ph"] == "X"));
        let nanos = |micros: f64| (micros * 1e3).round() as i64;
        let track = |span: &Value| (span["pid"].as_u64(), span["tid"].as_u64());
        spans.sort_by_key(|it| (track(it), nanos(start_of(it)), -nanos(end_of(it))));
        let mut open = Vec::<&Value>::new();
        for span in spans {
            open.retain(|it| track(it) == track(span) && nanos(end_of(it)) > nanos(start_of(span)));
            assert!(
                open.iter().all(|it| nanos(end_of(it)) >= nanos(end_of(span))),
                "{span} overlaps {open:?}"
            );
            open.push(span);
        }
        Self(events)
    }

    pub fn all(&self, category: &str, name: &str) -> Vec<&Value> {
        self.0.iter().filter(|it| it["cat"] == category && it["name"] == name).collect()
    }

    #[track_caller]
    pub fn one(&self, category: &str, name: &str) -> &Value {
        let found = self.all(category, name);
        assert_eq!(found.len(), 1, "{category} {name}: {found:?}");
        found[0]
    }

    pub fn track_of(&self, event: &Value) -> &str {
        let names = |it: &&Value| {
            it["name"] == "thread_name"
                && (&it["pid"], &it["tid"]) == (&event["pid"], &event["tid"])
        };
        self.0.iter().find(names).unwrap()["args"]["name"].as_str().unwrap()
    }
}

/// Traces each kind of command, on a device that has a clock.
pub fn assert_traces_commands(open: impl Fn(&str) -> Result<Device>) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let device = open(&format!("trace={}", path.display())).unwrap();
    let (stream, add) = (device.stream().unwrap(), add_kernel(&device).unwrap());
    let x = stream.upload(&[1u8; 1000]).unwrap().labelled(ODD_LABEL);
    let y = stream.allocate::<u8>(500).unwrap();
    let step = stream.span(ODD_LABEL);
    stream.fill(&y, 7, 500).unwrap();
    // SAFETY: the kernel adds to 1,000 bytes.
    unsafe { stream.launch(&add, items(1000), (2u8, &x)) }.unwrap();
    stream.copy(&y, &x, 100).unwrap();
    drop(step);
    drop(stream.pin(&y, 10, Access::Read).unwrap());
    assert_eq!(stream.read_vec(&y + 99, 2).unwrap(), [3, 7]);
    stream.sync().unwrap();
    assert_eq!(device.stats().idle_nanos, 0);
    assert!(Events::read(&path).all("device", "close").is_empty());
    drop((x, y, add, stream, device));

    let events = Events::read(&path);
    let commands = [
        ("transfer", "write"),
        ("transfer", "fill"),
        ("kernel", "add"),
        ("transfer", "copy"),
        ("transfer", "read"),
    ];
    let [write, fill, add, copy, read] =
        commands.map(|(category, name)| events.one(category, name));
    assert_eq!(add["args"], json!({ "operands": [{ "label": ODD_LABEL, "bytes": 1000 }] }));
    assert_eq!(
        copy["args"]["operands"],
        json!([{ "label": null, "bytes": 100 }, { "label": ODD_LABEL, "bytes": 100 }])
    );
    let in_order = [write, fill, add, copy, events.one("kernel", "foreign work"), read];
    assert!(in_order.iter().all(|it| events.track_of(it) == "stream 0"));
    assert!(in_order.is_sorted_by(|a, b| end_of(a) <= start_of(b) + 1e-3));
    assert!(add["dur"].as_f64().unwrap() > 0.0);
    // The device's clock is the host's to within the time that a call takes.
    assert!(
        start_of(add) > start_of(events.one("call", "fill"))
            && end_of(add) < end_of(events.one("wait", "sync"))
    );
    let step = events.one("span", ODD_LABEL);
    assert!(start_of(step) == start_of(fill) && (end_of(step) - end_of(copy)).abs() < 1e-3);
    assert!(events.track_of(events.one("host span", ODD_LABEL)).starts_with("host thread"));
    let live = Vec::from_iter(
        events.0.iter().filter(|it| it["ph"] == "C").map(|it| it["args"]["live"].clone()),
    );
    assert!(live.contains(&json!(1500)) && live.last() == Some(&json!(0)), "{live:?}");
    assert_eq!(events.0.last(), Some(events.one("device", "close")));
}

/// Traces a loop over four allocations, of which two fit.
#[allow(dead_code, reason = "CUDA does not spill")]
pub fn assert_traces_paging(open: impl Fn(&str) -> Result<Device>) {
    const BYTES: usize = 4 << 20;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let device =
        open(&format!("spill=on,budget={},trace={}", 5 * BYTES / 2, path.display())).unwrap();
    let (stream, add) = (device.stream().unwrap(), add_kernel(&device).unwrap());
    let all =
        ["a", "b", "c", "d"].map(|label| stream.upload(&vec![1u8; BYTES]).unwrap().labelled(label));
    for x in all.iter().cycle().take(12) {
        stream.sync().unwrap();
        // SAFETY: the kernel adds to the first byte.
        unsafe {
            stream.launch(
                &add,
                items(1),
                (1u8, vaddr::Arg::pointer(x.addr(), Some(BYTES as u64), None)),
            )
        }
        .unwrap();
    }
    device.sync().unwrap();
    let (report, events) = (device.report(), Events::read(&path));
    for (name, track, total) in [
        ("spill", "moves to the host", report.stats.spilled_bytes),
        ("restore", "moves to the device", report.stats.restored_bytes),
    ] {
        let moves = events.all("move", name);
        assert!(moves.iter().all(|it| events.track_of(it).starts_with(track)));
        let mut sum = 0;
        for traffic in &report.traffic {
            let operands = moves.iter().flat_map(|it| it["args"]["operands"].as_array().unwrap());
            let own = operands.filter(|it| it["label"] == json!(traffic.label));
            let bytes: u64 = own.map(|it| it["bytes"].as_u64().unwrap()).sum();
            assert_eq!(
                bytes,
                if name == "spill" { traffic.spilled_bytes } else { traffic.restored_bytes }
            );
            sum += bytes;
        }
        assert!(sum == total && total >= 4 * BYTES as u64, "{name}: {sum} of {total}");
    }
    let stalls = events.all("idle", "waiting for memory");
    let idle_micros: f64 = stalls.iter().map(|it| it["dur"].as_f64().unwrap()).sum();
    assert!(stalls.len() >= 4 && (idle_micros * 1e3 - report.stats.idle_nanos as f64).abs() < 1.0);
    assert!(!events.all("wait", "paging").is_empty());
    assert!(
        events
            .0
            .iter()
            .any(|it| it["ph"] == "C" && it["args"]["spilled"].as_u64() >= Some(BYTES as u64))
    );
}
