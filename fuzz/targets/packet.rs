//! A connection's bytes. Whatever is read must be written so that it reads the same.

#![no_main]

#[expect(dead_code, unused_imports, reason = "only the reader and the writer are needed")]
#[path = "../../crates/rpc/src/wire/mod.rs"]
mod wire;

use wire::{ReadError, Reader};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = wire::read_greeting(&mut { bytes });
    let (mut reader, mut once, mut twice) = (Reader::new(bytes), Vec::new(), Vec::new());
    loop {
        match reader.packet(16 << 20) {
            Ok(packet) => {
                packet.encode(&mut once);
                Reader::new(&once[..]).packet(u64::MAX).unwrap().encode(&mut twice);
                assert_eq!(once, twice);
            }
            Err(ReadError::Malformed(why)) => assert!(!why.is_empty()),
            Err(ReadError::Io(_)) => return,
        }
        if reader.skip_rest().is_err() {
            return;
        }
    }
});
