//! The server's handling of each request, and the isolation of its clients.

use crate::raw::{CPU, OPENCL, Raw, text};
use crate::wire::{DeviceRef, Packet, Syscall, Tensor, Value};
use crate::{assert_names, eventually, serve};

fn at(tensor: &Tensor, inset: u64, byte_offset: u64, len_bytes: u64) -> Tensor {
    Tensor::of_bytes(tensor.device, tensor.data + inset, byte_offset, len_bytes)
}

fn copy(raw: &mut Raw, from: Tensor, to: Tensor, stream: u64) -> Result<Value, String> {
    raw.syscall(
        Syscall::CopyAmongRemote,
        &[Value::Tensor(from), Value::Tensor(to), Value::Handle(stream)],
    )
}

#[test]
fn interior_addresses_and_byte_offsets_work_on_every_device() {
    let (server, _) = serve(&["cpu", "opencl", "cpu", "dmabuf"], |_| {});
    let mut raw = Raw::connect(&server);
    let source = raw.allocate(CPU, 4).unwrap();
    raw.write(&source, &[5, 6, 7, 8]).unwrap();
    for device in [CPU, OPENCL, DeviceRef { id: 1, ..CPU }, DeviceRef { kind: 12, id: 0 }] {
        let x = raw.allocate(device, 10).unwrap();
        raw.write(&at(&x, 1, 2, 2), &[1, 2]).unwrap();
        copy(&mut raw, at(&x, 3, 0, 2), at(&x, 0, 4, 2), 0).unwrap();
        copy(&mut raw, at(&source, 1, 1, 2), at(&x, 8, 0, 2), 0).unwrap();
        assert_eq!(raw.read(&x, 10).unwrap(), [0, 0, 0, 1, 1, 2, 0, 0, 7, 8]);
        assert_eq!(raw.read(&at(&x, 10, 0, 0), 0).unwrap(), [0u8; 0]);
        assert_names(raw.read(&at(&x, 4, 4, 3), 3).unwrap_err(), "overrun the 10 bytes");
        assert_names(raw.write(&at(&x, 0, u64::MAX, 1), &[1]).unwrap_err(), "overrun");
        assert_names(
            copy(&mut raw, at(&x, 0, 0, 2), at(&x, 5, 0, 3), 0).unwrap_err(),
            "has 2 bytes",
        );
        assert_names(raw.free(&at(&x, 1, 0, 1)).unwrap_err(), "not the start");
        raw.free(&x).unwrap();
        assert_names(raw.free(&x).unwrap_err(), "no allocation");
    }
    assert_names(
        raw.allocate(DeviceRef { id: 1, ..OPENCL }, 1).unwrap_err(),
        "no opencl:1; it has cpu:0, opencl:0",
    );
    assert_names(raw.read(&Tensor { device: OPENCL, ..source }, 1).unwrap_err(), "on that device");
}

#[test]
fn streams_are_made_chosen_and_freed() {
    use Syscall::*;
    let (server, _) = serve(&["cpu", "opencl"], |_| {});
    let (mut raw, device) = (Raw::connect(&server), [Value::Device(OPENCL)]);
    let (x, stream) =
        (raw.allocate(OPENCL, 2).unwrap(), raw.handle(DevCreateStream, &device).unwrap());
    let named = [Value::Device(OPENCL), Value::Handle(stream)];
    assert_eq!(raw.syscall(DevSetDevice, &device), Ok(Value::None));
    assert_eq!(raw.handle(DevGetCurrentStream, &device), Ok(0));
    raw.syscall(DevSetStream, &named).unwrap();
    assert_eq!(raw.handle(DevGetCurrentStream, &device), Ok(stream));
    raw.write(&x, &[9]).unwrap();
    copy(&mut raw, at(&x, 0, 0, 1), at(&x, 1, 0, 1), stream).unwrap();
    raw.syscall(DevStreamSync, &named).unwrap();
    let elsewhere = [Value::Device(CPU), Value::Handle(stream)];
    assert_names(raw.syscall(DevStreamSync, &elsewhere).unwrap_err(), "no stream");
    assert_names(Raw::connect(&server).syscall(DevFreeStream, &named).unwrap_err(), "no stream");
    raw.syscall(DevFreeStream, &named).unwrap();
    assert_eq!(raw.handle(DevGetCurrentStream, &device), Ok(0));
    assert_names(raw.syscall(DevSetStream, &named).unwrap_err(), "no stream");
    assert_eq!(raw.read(&x, 2).unwrap(), [9, 9]);
    let refusal = (0..17).find_map(|_| raw.handle(DevCreateStream, &device).err());
    assert_names(refusal.unwrap(), "at most 16 streams");
}

#[test]
fn a_client_reaches_only_its_own_memory_and_handles() {
    let (server, _) = serve(&["cpu", "opencl"], crate::allow_kernels);
    let [mut owner, mut thief] = [(); 2].map(|()| Raw::connect(&server));
    let source = text("kernel void poke(global uchar *p) { *p = 1; }");
    let Value::Handle(poke) = thief.call("vaddr.compile", &[source, text("poke")]).unwrap()[1]
    else {
        panic!()
    };
    let on_the_stack = [7u8; 8];
    for device in [CPU, OPENCL] {
        let (own, secret) =
            (thief.allocate(device, 8).unwrap(), owner.allocate(device, 8).unwrap());
        owner.write(&secret, &[7; 8]).unwrap();
        let by_offset = at(&own, 0, secret.data.wrapping_sub(own.data), 8);
        let forged = Tensor { data: on_the_stack.as_ptr() as u64, ..own.clone() };
        for target in [secret.clone(), by_offset, forged] {
            let tensor = || Value::Tensor(target.clone());
            thief.read(&target, 8).unwrap_err();
            thief.write(&target, &[0; 8]).unwrap_err();
            copy(&mut thief, target.clone(), own.clone(), 0).unwrap_err();
            copy(&mut thief, own.clone(), target.clone(), 0).unwrap_err();
            thief.call("vaddr.fill", &[tensor(), Value::Bytes(vec![0])]).unwrap_err();
            thief.call("vaddr.slice", &[tensor(), Value::Int(0)]).unwrap_err();
            thief.call("vaddr.echo", &[tensor()]).unwrap_err();
            thief
                .ask(&Packet::Call { function: poke, args: vec![tensor(), Value::Int(1)] })
                .unwrap_err();
        }
        assert_names(thief.free(&secret).unwrap_err(), "no allocation of this client");
        assert_eq!(owner.read(&secret, 8).unwrap(), [7; 8]);
    }
    assert_names(
        owner.ask(&Packet::Call { function: poke, args: Vec::new() }).unwrap_err(),
        "no handle",
    );
    assert_names(
        owner.syscall(Syscall::FreeHandle, &[Value::Handle(poke)]).unwrap_err(),
        "no handle",
    );
    owner.call("tvm.rpc.server.upload", &[text("mine"), Value::Bytes(vec![1])]).unwrap();
    assert_names(thief.call("tvm.rpc.server.download", &[text("mine")]).unwrap_err(), "no file");
}

#[test]
fn memory_that_another_client_has_used_is_zeroed() {
    // With one block, the second client can get nothing but the first one's room.
    let (server, _) = serve(
        &["cpu,budget=64KiB,max-buffer=64KiB", "opencl,budget=64KiB,max-buffer=64KiB"],
        |_| {},
    );
    let [mut first, mut second] = [(); 2].map(|()| Raw::connect(&server));
    for device in [CPU, OPENCL] {
        let whole = first.allocate(device, 64 << 10).unwrap();
        first.write(&whole, &[0xaa; 64 << 10]).unwrap();
        first.free(&whole).unwrap();
        let again = second.allocate(device, 60_001).unwrap();
        assert!(second.read(&again, 60_001).unwrap() == [0; 60_001]);
    }
}

#[test]
fn a_slice_keeps_its_memory_until_it_is_released() {
    let (server, devices) = serve(&["cpu"], |_| {});
    let mut raw = Raw::connect(&server);
    let x = raw.allocate(CPU, 4).unwrap();
    raw.write(&x, &[1, 2, 3, 4]).unwrap();
    let reply = raw
        .call("vaddr.slice", &[Value::Tensor(x.clone()), Value::Int(1), Value::Int(-1)])
        .unwrap();
    let [Value::Int(70), Value::Tensor(view), owner] = &reply[..] else { panic!("{reply:?}") };
    assert_eq!(*view, at(&x, 1, 0, 2));
    raw.free(&x).unwrap();
    assert_names(raw.free(&x).unwrap_err(), "freed already");
    assert_eq!(raw.read(view, 2).unwrap(), [2, 3]);
    raw.syscall(Syscall::FreeHandle, std::slice::from_ref(owner)).unwrap();
    assert_eq!(devices[0].stats().live_allocations, 0);
    raw.read(view, 2).unwrap_err();
}

#[test]
fn everything_is_reclaimed_wherever_a_client_leaves() {
    let (server, devices) = serve(&["cpu", "opencl"], |_| {});
    for cut in [0, 3, 10, 30, 60, 5000] {
        let mut raw = Raw::connect(&server);
        let [_, tensor] = [CPU, OPENCL].map(|device| raw.allocate(device, 1 << 20).unwrap());
        raw.call("vaddr.slice", &[Value::Tensor(tensor.clone()), Value::Int(5)]).unwrap();
        let packet = crate::raw::encoded(&Packet::CopyTo { tensor, len_bytes: 1 << 20 });
        raw.send(&[packet, vec![1; 5000]].concat()[..cut]);
        assert!(devices.iter().all(|device| device.stats().live_bytes == 1 << 20));
        drop(raw);
        eventually("all is given back", || {
            devices.iter().all(|device| device.stats().reserved_bytes == 0)
        });
    }
    let mut raw = Raw::connect(&server);
    raw.allocate(CPU, 1).unwrap();
    raw.send(&crate::raw::encoded(&Packet::Shutdown));
    assert_eq!((raw.rest(), devices[0].stats().live_allocations), (String::new(), 0));

    let mut staying = Raw::connect(&server);
    staying.allocate(CPU, 1).unwrap();
    drop(server);
    assert_eq!((devices[0].stats().live_allocations, staying.rest()), (0, String::new()));
}

#[test]
fn without_permission_no_code_is_built() {
    let (server, _) = serve(&["opencl"], |_| {});
    let (mut raw, source) = (Raw::connect(&server), text("kernel void k() {}"));
    raw.call("tvm.rpc.server.upload", &[text("k.cl"), source.clone()]).unwrap();
    assert_names(
        raw.call("tvm.rpc.server.load_module", &[text("k.cl")]).unwrap_err(),
        "--allow-kernels",
    );
    assert_names(raw.call("vaddr.compile", &[source, text("k")]).unwrap_err(), "--allow-kernels");
    let constructed =
        Packet::Init { version: "0.8.0".into(), args: vec![text("rpc.PopenSession")] };
    assert_names(raw.ask(&constructed).unwrap_err(), "no session constructors");
}
