//! The `vaddr` command, run as users run it.

mod caffe;
mod gpu_check;
mod logs;
mod outputs;
mod serve;
mod traces;

use std::io::Write;
use std::process::{Command, Output};

use serde_json::Value;

const LOG: &str = "Thread,Time,Action,Pointer,Size,Stream
1,00:00:00.000000,free,0x10,64,0x0
1,00:00:00.000001,allocate,0x1a00,1048576,0x0
1,00:00:00.000002,allocate failure,(nil),99999999999999,0x0
1,00:00:00.000003,allocate,0x2b00,1000,0x0
1,00:00:00.000004,free,0x1a00,1048576,0x0
1,00:00:00.000005,allocate,0x1a00,7,0x0
";

fn vaddr(args: &[&str], env: &[(&str, &str)]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_vaddr")).args(args).envs(env.iter().copied()).output().unwrap()
}

#[track_caller]
fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(output: Output, code: i32, naming: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), &*output.stdout), (Some(code), &[][..]), "{message}");
    assert!(message.contains(naming), "`{message}` does not name `{naming}`");
}

fn replay(log: impl AsRef<[u8]>, device: &str) -> Output {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(log.as_ref()).unwrap();
    vaddr(&["replay", file.path().to_str().unwrap(), "--device", device, "--verify", "--json"], &[])
}

fn report(output: Output) -> Value {
    serde_json::from_str(&stdout(output)).unwrap()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn check_passes_on_every_device() {
    let text = stdout(vaddr(&["check"], &[]));
    assert!(
        text.contains("cpu:0: ") && text.contains("opencl:0: ") && text.contains(" 0 failed"),
        "{text}"
    );
}

#[test]
fn check_fails_where_a_claim_does_not_hold() {
    let output = vaddr(&["check", "--device", "cpu,budget=100"], &[]);
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stdout).contains("FAILED"));
}

#[test]
fn without_a_driver_the_cpu_works_and_the_reason_is_given() {
    let empty = tempfile::tempdir().unwrap();
    let env = [("OCL_ICD_VENDORS", empty.path().to_str().unwrap())];
    assert!(stdout(vaddr(&["check"], &env)).contains("opencl: not checked: no OpenCL driver"));
    let listing = report(vaddr(&["devices", "--json"], &env));
    assert_eq!(
        (&listing["devices"][0]["spec"], &listing["absent"][0]["kind"]),
        (&"cpu:0".into(), &"opencl".into())
    );
    assert_fails(vaddr(&["check", "--device", "opencl"], &env), 1, "no OpenCL driver");
}

#[test]
fn wrong_usage_exits_with_2() {
    assert_fails(vaddr(&["replay", "log.csv"], &[]), 2, "--device");
    assert_fails(vaddr(&["check", "--device", "opencl:x"], &[]), 2, "not a device index");
    assert_fails(vaddr(&["check", "--device", "cpu,bugdet=1"], &[]), 2, "unknown option");
    assert_fails(vaddr(&["replay", "absent.csv", "--device", "cpu"], &[]), 1, "absent.csv");
}

#[test]
fn recorded_traces_verify_within_the_pools_targets() {
    let traces = [
        ("resnet18-train", "opencl", 2676, 1.05),
        ("resnet18-train", "cpu", 2676, 1.05),
        ("gpt2-train-ragged", "opencl", 11309, 1.05),
        ("gpt2-decode", "opencl", 17356, 1.10),
        ("gpt2-decode", "cpu", 17356, 1.10),
    ];
    for (name, device, allocations, most) in traces {
        let trace = format!("{}/../../traces/{name}.csv.gz", env!("CARGO_MANIFEST_DIR"));
        let report =
            report(vaddr(&["replay", &trace, "--device", device, "--verify", "--json"], &[]));
        let number = |key: &str| report[key].as_f64().unwrap();
        assert_eq!(report["events"], 2 * allocations);
        assert!(number("peak_reserved_bytes") <= most * number("peak_live_bytes"), "{report}");
        assert!(number("driver_allocations") < 0.05 * number("allocations"), "{report}");
    }
}

#[test]
fn a_log_gives_the_same_result_however_it_was_saved() {
    let expected = report(replay(LOG, "cpu"));
    assert_eq!(report(replay(LOG, "dmabuf"))["peak_live_bytes"], expected["peak_live_bytes"]);
    let counts =
        ["events", "peak_live_bytes", "live_at_end", "unmatched_frees", "skipped_failures"];
    assert_eq!(counts.map(|key| expected[key].as_u64().unwrap()), [4, 1_049_576, 2, 1, 1]);

    let (rows, semicolons) = (LOG.split_once('\n').unwrap().1, LOG.replace(',', ";"));
    let each_line =
        |change: fn(&str) -> String| LOG.lines().map(change).collect::<Vec<_>>().join("\n");
    let texts = [
        rows.to_owned(),
        format!("\u{feff}{}", LOG.replace('\n', "\r\n")),
        LOG.replace('\n', "\r"),
        LOG.to_uppercase().replace(',', "\t"),
        LOG.replace(',', " "),
        LOG.replace('\n', "\n\n,,,,,\n"),
        format!("sep=;\nAllocations, free, and more;;;\nstream 0x0 of GPU 1\n\n{semicolons}"),
        format!("My log\n{rows}"),
        format!("BZh is how a bzip2 file starts\n{rows}"),
        semicolons.replace("1048576", "1.048.576").replace(";1000;", ";1000,00;"),
        LOG.replace("1048576", "\"1,048,576\"")
            .replace(",1000,", ",\"1,000\",")
            .replace(",7,", ",7.0,"),
        LOG.replace("\n1,", "\n#N/A,") + "# the end\n",
        each_line(|line| format!("\"{}\",,", line.replace(',', "\", \""))),
        each_line(|line| line.split(',').rev().collect::<Vec<_>>().join(",")),
    ];
    let utf16: Vec<u8> =
        format!("\u{feff}{LOG}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let (head, tail) = LOG.split_at(100);
    let binary = [
        utf16,
        gzip(LOG),
        [gzip(head), gzip(tail)].concat(),
        [b"caf\xe9\n", LOG.as_bytes()].concat(),
    ];
    for log in texts.map(String::into_bytes).into_iter().chain(binary) {
        assert_eq!(report(replay(&log, "cpu")), expected, "{}", String::from_utf8_lossy(&log));
    }
}

#[test]
fn a_broken_row_gets_its_line_and_the_cause() {
    for (row, cause) in [
        ("1,t,alocate,0x5,8,0x0", "the action \"alocate\""),
        ("1,t,allocate,0xZ,8,0x0", "the pointer \"0xz\""),
        ("1,t,allocate,0x5,-8,0x0", "the size \"-8\" is not a whole number"),
        ("1,t,allocate,0x5,8.5,0x0", "the size \"8.5\" is not a whole number"),
        ("1,t,allocate,0x5,1.05E+06,0x0", "the size \"1.05e+06\" has lost digits"),
        (
            "1,t,allocate,0x5,99999999999999999999,0x0",
            "the size \"99999999999999999999\" does not fit",
        ),
        ("1,t,allocate,0x5,1,000,0x0", "the row has 7 fields"),
        ("1,t,allocate,0x5,10", "the row ends early"),
        ("1,t,allocate,0x5", "the size is missing"),
        ("1,t,allocate,0x2b00,8,0x0", "0x2b00 is allocated again, but line 5"),
        ("1,t,allocate,0x5,9999999999999,0x0", "9999999999999 bytes is too large"),
        ("1,t,allocate,0x5,9000000,0x0", "out of memory"),
    ] {
        let log = format!("{LOG}\n{row}\n").replace('\n', "\r\n");
        assert_fails(replay(log, "cpu,budget=8MiB"), 1, &format!("line 9: {cause}"));
    }
    assert_fails(
        replay("1,t,alocate,0x5,8,0x0\n1,t,free,0x5,8,0x0", "cpu"),
        1,
        "line 1: the action",
    );
    assert_fails(replay("", "cpu"), 1, "no header or row");
    assert_fails(replay("prose\n".repeat(10_000), "cpu"), 1, "no header or row");
    assert_fails(replay([0u8; 100], "cpu"), 1, "not text");
    let mut corrupt = gzip(LOG);
    *corrupt.iter_mut().nth_back(5).unwrap() ^= 1;
    assert_fails(replay(corrupt, "cpu"), 1, "cannot read line 8");
}

#[test]
fn a_trace_verifies_in_a_tight_budget_and_in_half_of_it_with_spilling() {
    let trace = concat!(env!("CARGO_MANIFEST_DIR"), "/../../traces/gpt2-decode.csv.gz");
    for (budget, spill, key) in
        [(64_439_463, "off", "moved_bytes"), (31_587_972, "on", "spilled_bytes")]
    {
        let device = format!("opencl,budget={budget},spill={spill}");
        let report =
            report(vaddr(&["replay", trace, "--device", &device, "--verify", "--json"], &[]));
        assert!(
            report[key].as_u64() > Some(0)
                && report["peak_reserved_bytes"].as_u64() <= Some(budget),
            "{report}"
        );
    }
}

#[test]
fn the_environment_records_a_log_that_replays_and_is_not_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let [given, recorded, end] =
        ["given", "recorded", "end"].map(|name| folder.path().join(name).display().to_string());
    std::fs::write(&given, LOG).unwrap();
    let options = format!("log={recorded},report={end};opencl,spill=on");
    let replay = |file: &str, options: &str| {
        vaddr(&["replay", file, "--device", "cpu", "--json"], &[("VADDR_OPTIONS", options)])
    };
    let first = report(replay(&given, &options));
    assert_eq!(
        serde_json::from_slice::<Value>(&std::fs::read(&end).unwrap()).unwrap()["peak_live_bytes"],
        first["peak_live_bytes"]
    );
    assert_fails(replay(&recorded, &options), 1, "would be overwritten");
    assert_eq!(report(replay(&recorded, ""))["peak_live_bytes"], first["peak_live_bytes"]);
    assert_fails(replay(&given, "bugdet=1"), 2, "VADDR_OPTIONS: `bugdet=1`");
    assert_fails(replay(&given, "spill=on"), 1, "real pointers");
}

#[test]
fn the_page_keeps_names_as_text_and_is_drawn_after_a_failure_too() {
    let folder = tempfile::tempdir().unwrap();
    let [log, page] =
        ["<b>&.csv", "page.html"].map(|name| folder.path().join(name).display().to_string());
    let rows = "Action,Pointer,Size,Label\nallocate,0x1,9000,<Script>x</script>\nallocate,0x2,9000,\nfree,0x1,9000,\n";
    std::fs::write(&log, rows).unwrap();
    for (device, heading) in
        [("opencl", "peak, after event 2"), ("opencl,budget=10000", "failure, after event 1")]
    {
        let output = vaddr(&["replay", &log, "--device", device, "--html", &page], &[]);
        let html = std::fs::read_to_string(&page).unwrap();
        assert_eq!(output.status.success(), device == "opencl", "{output:?}");
        assert!(
            html.contains(heading)
                && html.contains("<title>&#60;Script&#62;x&#60;/script&#62;: 8.8 KiB"),
            "{html}"
        );
        assert!(
            ["<Script", "<b>", "http", "src="].iter().all(|markup| !html.contains(markup)),
            "{html}"
        );
    }
}

#[test]
fn the_page_shows_what_was_spilled_and_what_that_cost() {
    let folder = tempfile::tempdir().unwrap();
    let [log, page] =
        ["log.csv", "page.html"].map(|name| folder.path().join(name).display().to_string());
    std::fs::write(&log, "Action,Pointer,Size\nallocate,0x1,9000\nallocate,0x2,9000\n").unwrap();
    for (budget, flags, spills, cost) in [
        ("1MiB", &["--verify"][..], false, false),
        ("10000", &[], true, false),
        ("10000", &["--verify"], true, true),
    ] {
        let device = format!("opencl,spill=on,budget={budget}");
        let output =
            vaddr(&[&["replay", &log, "--device", &device, "--html", &page], flags].concat(), &[]);
        assert!(output.status.success(), "{output:?}");
        let html = std::fs::read_to_string(&page).unwrap();
        assert_eq!(
            (html.contains("live on the host"), html.contains("2 demand misses")),
            (spills, cost),
            "{html}"
        );
    }
}
