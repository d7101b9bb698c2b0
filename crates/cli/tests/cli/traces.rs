//! `vaddr profile`, and `vaddr replay` of a trace.

use std::process::Output;

use serde_json::{Value, json};
use vaddr::{Access, Device, Report};

use crate::{LOG, assert_fails, gzip, report, stdout, vaddr};

/// Written by `record` in `SMALL`, in version 1 of the format. It must open for good.
const STORED: &str = include_str!("trace-v1.json");

const SMALL: &str = "opencl,spill=on,budget=5MiB";

const LABEL: &str = "<b>\"w\"\u{1b}[2J";

fn run_on(command: &str, trace: impl AsRef<[u8]>, args: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, trace).unwrap();
    vaddr(&[&[command, file.path().to_str().unwrap()], args].concat(), &[])
}

fn replay(trace: impl AsRef<[u8]>, device: &str) -> Output {
    run_on("replay", trace, &["--json", "--device", device])
}

fn profile(trace: impl AsRef<[u8]>) -> Output {
    run_on("profile", trace, &["--json"])
}

/// Traces steps that work through a flat buffer of 8 MiB by quarters, and then update it in one launch.
fn record(spec: &str, steps: usize) -> (String, Report) {
    const QUARTER: usize = 1 << 19;
    let file = tempfile::NamedTempFile::new().unwrap();
    let device = Device::open(&format!("{spec},trace={}", file.path().display())).unwrap();
    let source = "kernel void layer(global float *y, global const float *w) { y[get_global_id(0) / 2] = w[get_global_id(0)]; }
        kernel void update(global float *w) { w[get_global_id(0)] += 1; }";
    let [layer, update] = ["layer", "update"].map(|name| device.compile(source, "", name).unwrap());
    let (stream, flat) =
        (device.stream().unwrap(), device.allocate::<f32>(4 * QUARTER).unwrap().labelled(LABEL));
    let cache = device.reserve::<f32>(1 << 30).unwrap();
    device.set_region(&cache + 1000, 1000, Some("cache")).unwrap();
    stream.fill(&flat, 1.0, 4 * QUARTER).unwrap();
    for _ in 0..steps {
        let _step = stream.span("step");
        for quarter in 0..4 {
            let y = stream.allocate::<f32>(QUARTER / 2).unwrap().labelled("y");
            // SAFETY: the kernel reads one quarter, and both of an element's writers give it the same value.
            unsafe { stream.launch(&layer, QUARTER, (&y, &flat + quarter * QUARTER)) }.unwrap();
            stream.copy(&cache + 1000, &y, 1000).unwrap();
        }
        drop(stream.pin(&cache + 1000, 1000, Access::Read).unwrap());
        // SAFETY: the kernel has an element for each work-item.
        unsafe { stream.launch(&update, 4 * QUARTER, (&flat,)) }.unwrap();
        stream.get(&cache + 1500).unwrap();
        stream.discard(&cache + 1000, 1000).unwrap();
    }
    device.sync().unwrap();
    let report = device.report();
    drop((flat, cache, layer, update, stream, device));
    (std::fs::read_to_string(file).unwrap(), report)
}

#[test]
fn a_replay_moves_what_the_program_would() {
    let ((small, run), (ample, _)) = (record(SMALL, 8), record("opencl", 8));
    if let Some(path) = std::env::var_os("WRITE_TRACE") {
        std::fs::write(path, record(SMALL, 2).0).unwrap();
    }
    for trace in [&small, &ample] {
        let replayed = report(replay(trace, SMALL));
        let ratio = replayed["restored_bytes"].as_f64().unwrap() / run.stats.restored_bytes as f64;
        assert!((0.9..=1.1).contains(&ratio), "{ratio}");
        assert_eq!(replayed["traffic"][0]["label"], LABEL);
        for device in ["opencl,spill=on", "cpu"] {
            assert_eq!(report(replay(trace, device))["restored_bytes"], 0);
        }
    }
    let profiled = &report(profile(&small))["devices"][0];
    assert_eq!(
        [&profiled["spilled_bytes"], &profiled["restored_bytes"]],
        [run.stats.spilled_bytes, run.stats.restored_bytes]
    );
    let idle_micros = profiled["idle_for_memory_micros"].as_f64().unwrap();
    assert!(idle_micros > 0.0 && (idle_micros - run.stats.idle_nanos as f64 / 1e3).abs() < 1.0);
    assert_eq!(report(profile(&ample))["devices"][0]["idle_for_memory_micros"], 0.0);
}

#[test]
fn the_stored_trace_opens_however_it_was_saved() {
    let (replayed, profiled) = (report(replay(STORED, "opencl")), report(profile(STORED)));
    assert_eq!(
        [&replayed["allocations"], &replayed["live_at_end"], &replayed["unmatched_frees"]],
        [10, 0, 0]
    );
    assert_eq!(replayed["peak_live_bytes"], (9 << 20) + 4000);
    let device = &profiled["devices"][0];
    assert_eq!(
        (&device["spans"][0]["count"], &device["labels"][0]["label"]),
        (&json!(2), &json!(LABEL))
    );
    let events: Value = serde_json::from_str(STORED).unwrap();
    let utf16 = format!("\u{feff}{}", STORED.replace('\n', "\r\n"));
    let forms = [
        gzip(STORED),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("\u{feff}{events:#}").into_bytes(),
        json!({ "metadata": { "by": "a viewer" }, "traceEvents": events }).to_string().into_bytes(),
    ];
    for form in forms {
        let output = profile(&form);
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        assert_eq!(
            (report(output), &report(replay(&form, "opencl"))["events"]),
            (profiled.clone(), &replayed["events"])
        );
    }
}

#[test]
fn labels_stay_text() {
    let page = tempfile::NamedTempFile::new().unwrap();
    let replayed = stdout(run_on(
        "replay",
        STORED,
        &["--device", SMALL, "--html", page.path().to_str().unwrap()],
    ));
    for text in [replayed, stdout(run_on("profile", STORED, &[]))] {
        assert!(text.contains("<b>\"w\"\\u{1b}[2J") && !text.contains('\u{1b}'), "{text}");
    }
    let page = std::fs::read_to_string(page).unwrap();
    assert!(
        page.contains("Brought back\n<tr><td>&#60;b&#62;")
            && !page.contains("<b>")
            && !page.contains("spilled 0 B")
    );
}

#[test]
fn a_trace_that_ends_early_gets_a_warning() {
    let (packed, last) = (gzip(STORED), STORED.rfind(",\n").unwrap());
    let mut cases = vec![
        (packed[..packed.len() / 2].to_vec(), "cut off"),
        ([&STORED[..last], "]"].concat().into(), "never closes"),
    ];
    cases.extend(
        (1000..STORED.len() - 2)
            .step_by(STORED.len() / 7)
            .map(|len| (STORED.as_bytes()[..len].to_vec(), "cut off")),
    );
    for (trace, naming) in cases {
        for output in [profile(&trace), replay(&trace, "cpu")] {
            assert!(
                output.status.success() && String::from_utf8_lossy(&output.stderr).contains(naming),
                "{output:?}"
            );
        }
    }
}

#[test]
fn other_files_are_refused_with_the_cause() {
    for (text, naming) in [
        (
            r#"[{"ph":"X","name":"aten::mm","pid":"GPU 0","ts":1,"dur":2}]"#.to_owned(),
            "not a trace of vaddr's",
        ),
        (r#"{"schemaVersion":1,"traceEvents":[{"ph":"X"}]}"#.to_owned(), "not a trace of vaddr's"),
        (r#"{"device":"a report"}"#.to_owned(), "not a trace"),
        (STORED.replace(r#""version":1"#, r#""version":2"#), "has version 2"),
        (STORED.replacen(r#""address":"0x"#, r#""address":"0y"#, 1), "not a hexadecimal address"),
        (STORED[..30].to_owned(), "cut off before its first event"),
    ] {
        assert_fails(profile(&text), 1, naming);
        assert_fails(replay(&text, "cpu"), 1, naming);
    }
    assert_fails(profile(LOG), 1, "a log has no times");
    assert_fails(replay(STORED, "opencl,budget=5MiB"), 1, "(`allocate`): ");
    assert_fails(
        run_on("replay", STORED, &["--device", "cpu", "--verify"]),
        2,
        "--verify takes a log",
    );
    assert_fails(
        run_on("replay", STORED, &["--device", "cpu", "--traced-device", "999"]),
        2,
        "not on 999",
    );
    assert_eq!(report(replay(format!("[run 1]\n{LOG}"), "cpu"))["events"], 4);
}
