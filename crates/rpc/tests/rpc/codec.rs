//! Round trips, and packets that are damaged.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::raw::{CPU, OPENCL, Raw, encoded};
use crate::serve;
use crate::wire::{DataType, DeviceRef, Packet, ReadError, Reader, Syscall, Tensor, Value};

fn number() -> impl Strategy<Value = u64> {
    prop_oneof![4 => 0..20u64, 1 => any::<u64>(), 1 => select(vec![u64::MAX, 1 << 63, (1 << 63) - 1])]
}

fn device() -> impl Strategy<Value = DeviceRef> {
    prop_oneof![
        Just(CPU),
        Just(OPENCL),
        any::<(i32, i32)>().prop_map(|(kind, id)| DeviceRef { kind, id })
    ]
}

fn data_type() -> impl Strategy<Value = DataType> {
    let any_type =
        any::<(u8, u8, u16)>().prop_map(|(code, bits, lanes)| DataType { code, bits, lanes });
    prop_oneof![Just(DataType::BYTE), any_type]
}

fn tensor() -> impl Strategy<Value = Tensor> {
    let shape = vec(number().prop_map(|extent| extent as i64), 0..4);
    (number(), device(), data_type(), shape, number()).prop_map(
        |(data, device, data_type, shape, byte_offset)| Tensor {
            data,
            device,
            data_type,
            shape,
            byte_offset,
        },
    )
}

fn values() -> impl Strategy<Value = Vec<Value>> {
    let handle = (
        select(vec![Value::Handle as fn(_) -> _, Value::Function, Value::Module, Value::Object]),
        number(),
    );
    let value = prop_oneof![
        Just(Value::None),
        number().prop_map(|number| Value::Int(number as i64)),
        any::<bool>().prop_map(Value::Bool),
        any::<f64>().prop_map(Value::Float),
        handle.prop_map(|(kind, id)| kind(id)),
        data_type().prop_map(Value::DataType),
        device().prop_map(Value::Device),
        tensor().prop_map(Value::Tensor),
        ".{0,20}".prop_map(Value::Text),
        vec(any::<u8>(), 0..20).prop_map(Value::Bytes),
    ];
    vec(value, 0..5)
}

/// With its data.
fn request() -> impl Strategy<Value = (Packet, Vec<u8>)> {
    let bare = prop_oneof![
        1 => (".{0,8}", values()).prop_map(|(version, args)| Packet::Init { version, args }),
        8 => (number(), values()).prop_map(|(function, args)| Packet::Call { function, args }),
        1 => values().prop_map(Packet::Return),
        1 => ".{0,20}".prop_map(Packet::Exception),
        2 => (tensor(), number()).prop_map(|(tensor, len_bytes)| Packet::CopyFrom { tensor, len_bytes }),
        8 => (select(Syscall::ALL.to_vec()), values()).prop_map(|(call, args)| Packet::System(call, args)),
    ];
    let copy = (prop::option::of(tensor()), vec(any::<u8>(), 0..20)).prop_map(|(tensor, data)| {
        let len_bytes = data.len() as u64;
        (
            tensor.map_or(Packet::CopyAck { len_bytes }, |tensor| Packet::CopyTo {
                tensor,
                len_bytes,
            }),
            data,
        )
    });
    prop_oneof![8 => bare.prop_map(|packet| (packet, Vec::new())), 1 => copy]
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(config(1000))]

    #[test]
    fn packets_survive_a_round_trip(mut packets in vec(request(), 0..5)) {
        packets.extend([(Packet::Empty, Vec::new()), (Packet::Shutdown, Vec::new())]);
        let bytes: Vec<u8> = packets.iter().flat_map(|(packet, data)| [encoded(packet), data.clone()].concat()).collect();
        let mut reader = Reader::new(&bytes[..]);
        for (packet, data) in packets {
            prop_assert_eq!(reader.packet(u64::MAX).unwrap(), packet);
            let mut found = vec![0; reader.left_bytes() as usize];
            reader.data(&mut found).unwrap();
            prop_assert_eq!(found, data);
        }
        prop_assert!(reader.input.is_empty());
    }

    #[test]
    fn a_damaged_body_never_costs_the_next_packet((packet, data) in request(), at: Index, byte: u8, cut: Index) {
        let mut bytes = [encoded(&packet), data].concat();
        let whole = bytes.len();
        let mut cut_short = Reader::new(&bytes[..cut.index(whole)]);
        prop_assert!(matches!(cut_short.packet(u64::MAX), Err(ReadError::Io(_))) || cut_short.skip_rest().is_err());

        bytes[8 + at.index(whole - 8)] = byte;
        bytes.extend(encoded(&Packet::Shutdown));
        let mut reader = Reader::new(&bytes[..]);
        prop_assert!(!matches!(reader.packet(u64::MAX), Err(ReadError::Io(_))));
        reader.skip_rest().unwrap();
        prop_assert_eq!(reader.packet(u64::MAX).unwrap(), Packet::Shutdown);
    }
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn every_request_gets_a_reply_and_harms_no_other_client(requests in vec(request(), 300)) {
        let (server, _) = serve(&["cpu"], |config| config.client_memory_bytes = 1 << 20);
        let [mut wild, mut bystander] = [(); 2].map(|()| Raw::connect(&server));
        let (own, theirs) = (wild.allocate(CPU, 16).unwrap(), bystander.allocate(CPU, 16).unwrap());
        bystander.write(&theirs, &[7; 16]).unwrap();
        for name in ["slice", "echo", "fill", "stats", "compile", "signature"] {
            wild.handle(Syscall::GetGlobalFunc, &[Value::Text(format!("vaddr.{name}"))]).unwrap();
        }
        let aim = |tensor: &mut Tensor| tensor.data = [own.data, theirs.data][tensor.data as usize % 2] + tensor.data % 5;
        for (mut packet, data) in requests {
            match &mut packet {
                Packet::CopyFrom { tensor, .. } | Packet::CopyTo { tensor, .. } => aim(tensor),
                Packet::Call { args, .. } | Packet::System(_, args) => {
                    args.iter_mut().for_each(|arg| if let Value::Tensor(tensor) = arg { aim(tensor) });
                }
                _ => {}
            }
            wild.send(&[encoded(&packet), data].concat());
            let _ = wild.reply();
        }
        prop_assert_eq!(bystander.read(&theirs, 16).unwrap(), [7; 16]);
    }
}

#[test]
fn objects_repeat_their_index() {
    let object = |outer: i32, inner: i32, payload: &[u8]| {
        let body = [
            &[4, 1, outer, inner].map(i32::to_le_bytes).concat(),
            &2u64.to_le_bytes()[..],
            payload,
        ]
        .concat();
        Reader::new(&[&(body.len() as u64).to_le_bytes(), &body[..]].concat()[..])
            .packet(100)
            .unwrap()
    };
    for (outer, inner, value) in
        [(11, 65, Value::Text("ab".into())), (12, 66, Value::Bytes(b"ab".into()))]
    {
        assert_eq!(object(outer, inner, b"ab"), Packet::Return(vec![value.clone()]));
        assert_eq!(object(inner, inner, b"ab"), Packet::Return(vec![value]));
    }
    assert_eq!(object(115, 115, b""), Packet::Return(vec![Value::Object(2)]));
}
