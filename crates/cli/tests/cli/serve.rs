//! `vaddr serve`.

use std::process::Command;

use crate::{assert_fails, vaddr};

#[test]
fn the_stock_client_works() {
    let here = env!("CARGO_MANIFEST_DIR");
    let mut python = Command::new(format!("{here}/../../scripts/with-tvm"));
    python.args(["python3", &format!("{here}/tests/stock_client.py"), env!("CARGO_BIN_EXE_vaddr")]);
    let output = python.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn other_commands_open_a_served_device() {
    let cpu = vec![vaddr::Device::open("cpu").unwrap()];
    let server = vaddr_rpc::Server::start("127.0.0.1:0", cpu, Default::default()).unwrap();
    let port = server.local_addr().port().to_string();
    let report = crate::stdout(vaddr(&["check", "--device", &format!("tvm,port={port}")], &[]));
    assert!(report.contains(" 0 failed"), "{report}");
    assert_fails(vaddr(&["serve", "--port", &port, "--device", "cpu"], &[]), 1, "cannot listen");
}

#[test]
fn senseless_flags_are_wrong_usage() {
    for (flag, value, naming) in [
        ("--client-memory", "1GB", "KiB"),
        ("--max-packet", "10", "at least 1024"),
        ("--stall-timeout", "0", "cannot be zero"),
        ("--key", "a b", "no spaces"),
    ] {
        assert_fails(
            vaddr(&["serve", "--port", "0", "--device", "cpu", flag, value], &[]),
            2,
            naming,
        );
    }
}
