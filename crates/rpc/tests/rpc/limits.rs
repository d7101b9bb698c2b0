//! The handshake, malformed packets, and each stated limit.

use std::io::Write;
use std::time::Duration;

use crate::raw::{CPU, Raw, encoded, text};
use crate::wire::{KEY_MISMATCH, MAGIC, Packet, Syscall, Tensor, Value};
use crate::{assert_names, eventually, serve};

const MOMENT: Duration = Duration::from_millis(300);

fn framed(words: &[i32]) -> Vec<u8> {
    let body = words.iter().flat_map(|word| word.to_le_bytes());
    (4 * words.len() as u64).to_le_bytes().into_iter().chain(body).collect()
}

#[test]
fn the_handshake_checks_the_magic_the_key_and_the_version() {
    let (server, _) = serve(&["cpu"], |config| config.key = "lab".into());
    for wrong in ["client:", "client:lab2", "lab", ""] {
        assert_eq!(Raw::greet(&server, wrong).err(), Some(KEY_MISMATCH));
    }
    for opening in [b"GET / HTTP/1.1\r\n\r\n".to_vec(), [MAGIC, -1].map(i32::to_le_bytes).concat()]
    {
        let mut raw = Raw::dial(&server);
        raw.send(&opening);
        assert_eq!(raw.rest(), "");
    }
    let mut raw = Raw::greet(&server, "client:lab -timeout=1e300").unwrap();
    assert_names(raw.allocate(CPU, 1).unwrap_err(), "InitServer");
    assert_names(
        raw.ask(&Packet::Init { version: "0.7.0".into(), args: Vec::new() }).unwrap_err(),
        "0.8.0, not 0.7.0",
    );
    raw.init().unwrap();
    raw.allocate(CPU, 1).unwrap();
}

#[test]
fn a_malformed_packet_is_named_and_the_connection_goes_on() {
    let (server, _) = serve(&["cpu"], |config| config.max_packet_bytes = 4096);
    let mut raw = Raw::connect(&server);
    let x = raw.allocate(CPU, 10_000).unwrap();
    let system = |call, args: &[Value]| encoded(&Packet::System(call, args.to_vec()));
    let scoped = |shape: Vec<i64>, scope| {
        system(
            Syscall::DevAllocDataWithScope,
            &[Value::Tensor(Tensor { shape, ..x.clone() }), scope],
        )
    };
    let mut lying = encoded(&Packet::CopyTo { tensor: x.clone(), len_bytes: 0 });
    *lying.last_mut().unwrap() = 0x40;
    for (bytes, naming) in [
        (framed(&[99]), "unknown packet code 99"),
        ([&2u64.to_le_bytes()[..], &[1, 0]].concat(), "overruns its packet"),
        (framed(&[9, 257]), "argument count 257 is outside the limit of 0 to 256"),
        (framed(&[9, -1]), "argument count -1"),
        (framed(&[9, 1, 8, -1, i32::MAX]), "overruns its packet"),
        (framed(&[9, 1, 8, 4, 0, -1]), "not UTF-8"),
        (framed(&[9, 1, 44]), "unknown value type 44"),
        (framed(&[9, 0, 0]), "4 bytes are left over"),
        (framed(&[9; 1025]), "4100 bytes exceeds the limit of 4096"),
        (framed(&[8, 1, 2]), "not a request"),
        (lying, "carries 0"),
        (scoped(vec![1; 65], Value::None), "rank 65 is outside the limit of 0 to 64"),
        (scoped(vec![-1], Value::None), "negative or overflows"),
        (scoped(vec![1 << 40; 2], Value::None), "negative or overflows"),
        (scoped(vec![1], text("global.texture")), "`global.texture`"),
        (
            system(Syscall::DevFreeData, &[Value::Int(1)]),
            "argument 0: expected a device, found an int",
        ),
        (
            system(Syscall::DevSetDevice, &[Value::Device(CPU), Value::None]),
            "expected 1 arguments, found 2",
        ),
    ] {
        raw.send(&[encoded(&Packet::Empty), bytes].concat());
        assert_names(raw.reply().unwrap_err(), naming);
        raw.write(&x, &[1; 10_000]).unwrap();
    }
    raw.send(&[(1u64 << 62).to_le_bytes(), [3; 8]].concat());
    assert_names(raw.rest(), "exceeds the limit of 4096");
}

#[test]
fn a_clients_memory_is_limited_and_its_own() {
    let (server, _) = serve(&["cpu"], |config| {
        (config.client_memory_bytes, config.max_packet_bytes) = (1000, 1024)
    });
    let [mut raw, mut other] = [(); 2].map(|()| Raw::connect(&server));
    let x = raw.allocate(CPU, 900).unwrap();
    assert_names(
        raw.allocate(CPU, 101).unwrap_err(),
        "limit of 1000 for a client's allocations, which take 900",
    );
    other.allocate(CPU, 1000).unwrap();
    raw.free(&x).unwrap();
    assert_names(raw.allocate(CPU, i64::MAX as u64).unwrap_err(), "which take 0");

    let mut upload =
        |name| raw.call("tvm.rpc.server.upload", &[text(name), Value::Bytes(vec![0; 900])]);
    for name in ["a", "b", "c", "d", "a"] {
        upload(name).unwrap();
    }
    assert_names(upload("e").unwrap_err(), "limit of 4096 for a client's uploads");
}

#[test]
fn a_client_cannot_keep_the_device_by_scattering_small_allocations() {
    let (server, devices) =
        serve(&["cpu,budget=128MiB"], |config| config.client_memory_bytes = 4 << 20);
    let mut raw = Raw::connect(&server);
    for n in 0..64 {
        let large = raw.allocate(CPU, (1 << 20) + 256 * n).unwrap();
        raw.allocate(CPU, 64).and_then(|_| raw.read(&large, 1)).unwrap();
        raw.free(&large).unwrap();
    }
    assert!(devices[0].stats().peak_reserved_bytes <= 4 << 20);
    Raw::connect(&server).allocate(CPU, 4 << 20).unwrap();
}

#[test]
fn the_driver_buffers_that_a_client_keeps_are_limited() {
    let (server, _) = serve(&["cpu,pool=off"], |config| config.client_memory_bytes = 4 << 20);
    let mut raw = Raw::connect(&server);
    let refusal = (0..64).find_map(|_| raw.allocate(CPU, 64).err());
    assert_names(refusal.unwrap(), "scattered driver buffers");
}

#[test]
fn a_client_cannot_pass_its_limit_by_rotating_streams() {
    let (server, devices) = serve(&["cpu"], |config| config.client_memory_bytes = 32 << 20);
    let (mut raw, device) = (Raw::connect(&server), Value::Device(CPU));
    for _ in 0..16 {
        let stream = raw.handle(Syscall::DevCreateStream, std::slice::from_ref(&device)).unwrap();
        raw.syscall(Syscall::DevSetStream, &[device.clone(), Value::Handle(stream)]).unwrap();
        let all = [(); 16].map(|()| raw.allocate(CPU, 2 << 20).unwrap());
        all.iter().for_each(|tensor| drop(raw.free(tensor).unwrap()));
    }
    let peak_bytes = devices[0].stats().peak_reserved_bytes;
    assert!(peak_bytes <= (2 * 32 + 64) << 20, "{peak_bytes}");
}

#[test]
fn a_small_allocation_cannot_keep_a_large_ones_room() {
    let (server, devices) = serve(&["cpu"], |_| {});
    let mut raw = Raw::connect(&server);
    let large = raw.allocate(CPU, 50 << 20).unwrap();
    raw.read(&large, 1).unwrap();
    raw.free(&large).unwrap();
    raw.allocate(CPU, 1).unwrap();
    assert_eq!(devices[0].stats().reserved_bytes, 2 << 20);
}

#[test]
fn a_client_beyond_the_limit_is_told_so_until_another_leaves() {
    let (server, _) = serve(&["cpu"], |config| config.max_connections = 2);
    let [first, _second] = [(); 2].map(|()| Raw::connect(&server));
    let try_third = || Raw::greet(&server, "client:").unwrap().init();
    assert_names(try_third().unwrap_err(), "limit of 2 connections");
    drop(first);
    eventually("there is room", || try_third().is_ok());
}

#[test]
fn a_client_that_stalls_is_dropped_and_one_that_is_idle_is_not() {
    let (server, devices) = serve(&["cpu"], |config| config.stall_timeout = 3 * MOMENT);
    let (silent, mut idle) = (Raw::dial(&server), Raw::connect(&server));
    let [mut stalled, mut trickling, mut deaf] = [(); 3].map(|()| Raw::connect(&server));
    let tensor = deaf.allocate(CPU, 200 << 20).unwrap();
    deaf.send(&encoded(&Packet::CopyFrom { tensor, len_bytes: 200 << 20 }));
    stalled.allocate(CPU, 1).unwrap();
    stalled.send(&[50, 0, 0]);
    let tensor = trickling.allocate(CPU, 1 << 20).unwrap();
    trickling.send(&encoded(&Packet::CopyTo { tensor, len_bytes: 1 << 20 }));
    eventually("all three are dropped", || {
        let _ = (&trickling.0.input).write(&[1]);
        devices[0].stats().live_allocations == 0
    });
    assert_names(stalled.rest(), "timed out after 900ms");
    assert_eq!(silent.rest(), "");
    idle.allocate(CPU, 1).unwrap();
}

#[test]
fn idle_time_and_a_sessions_own_limit_end_it() {
    let (server, _) = serve(&["cpu"], |config| config.idle_timeout = Some(MOMENT));
    assert_names(Raw::connect(&server).rest(), "timed out after 300ms");
    let (server, _) = serve(&["cpu"], |_| {});
    let mut raw = Raw::greet(&server, "client: -timeout=0.3").unwrap();
    assert!(raw.reply().unwrap_err().starts_with("RPCSessionTimeoutError: "));
}
