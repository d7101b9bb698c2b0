//! P4 and P6: huge ranges, many ranges, and the distance before an address recurs.

use vaddr::{ErrorKind, Request, VAddr};
use vaddr_testkit::Sim;

use crate::common::{add_kernel, assert_refused, items};

const TIB: u64 = 1 << 40;

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "it maps more than a 32-bit host can")]
fn a_terabyte_range_works_at_both_ends_beside_small_ones() {
    let device = Sim::new().open("").unwrap();
    let (stream, add) = (device.stream().unwrap(), add_kernel(&device).unwrap());
    let small = stream.upload(&[1u8, 2, 3, 4]).unwrap();
    let huge = device.allocate_raw(Request::bytes(TIB)).unwrap();
    for offset in [0, (1 << 32) - 2, 5 << 30, TIB - 4] {
        assert_eq!(device.resolve(huge + offset).unwrap().offset, offset);
        stream.copy(huge + offset, &small, 4).unwrap();
        // SAFETY: there are four bytes.
        unsafe { stream.launch(&add, items(4), (10u8, huge + offset)) }.unwrap();
        assert_eq!(stream.read_vec(huge + offset, 4).unwrap(), [11, 12, 13, 14]);
    }
    assert_eq!(stream.get(huge + (1 << 30)).unwrap(), 0, "an offset lost its high bits");
    assert_refused(stream.get(huge + TIB), ErrorKind::OutOfBounds, "1099511627776 bytes");
    assert_refused(
        device.allocate_raw(Request::bytes(2 * TIB + 1)),
        ErrorKind::TooLarge,
        "2199023255552",
    );
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "it maps more than a 32-bit host can")]
fn a_block_is_shared_beyond_four_gibibytes() {
    let device = Sim::new().open("").unwrap();
    device.free(device.allocate_raw(Request::bytes(9 << 30)).unwrap()).unwrap();
    let [_, second] =
        [5 << 30, 3 << 30].map(|len| device.allocate_raw(Request::bytes(len)).unwrap());
    assert_eq!(device.resolve(second + 7).unwrap().offset, (5 << 30) + 7);
    assert_eq!(device.stats().driver_allocations, 1);
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "it maps more than a 32-bit host can")]
fn sixteen_million_ranges_live_at_once() {
    let device = Sim::new().open("").unwrap();
    let len_of = |index: usize| index as u64 % 100;
    let all: Vec<VAddr> =
        (0..1 << 24).map(|i| device.allocate_raw(Request::bytes(len_of(i))).unwrap()).collect();
    let before = device.stats().live_bytes;
    assert_refused(device.allocate::<u8>(1), ErrorKind::OutOfMemory, "16777216 at once");
    assert_eq!(device.stats().live_bytes, before);
    for (index, &base) in all.iter().enumerate() {
        let found = device.resolve(base + len_of(index)).unwrap();
        assert_eq!((found.base, found.len_bytes), (base, len_of(index)));
        device.free(base).unwrap();
    }
    device.trim().unwrap();
    assert_eq!(device.stats().reserved_bytes, 0);
}

#[test]
fn no_address_recurs_within_sixteen_million_allocations_of_a_mebibyte() {
    let device = Sim::new().open("").unwrap();
    // These keep the table as full as it gets, so that the cursor runs as fast as it can.
    let _kept: Vec<_> = (0..127).map(|_| device.allocate::<u8>(1).unwrap()).collect();
    // A bit for each 2 MiB slot of the class.
    let mut seen = vec![0u64; 1 << 21];
    for _ in 0..=1 << 24 {
        let addr = device.allocate::<u8>(1 << 20).unwrap().addr();
        let slot = (addr.get() >> 21) as usize % (1 << 27);
        assert_eq!(seen[slot / 64] >> (slot % 64) & 1, 0, "{addr} recurred");
        seen[slot / 64] |= 1 << (slot % 64);
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "it maps more than a 32-bit host can")]
fn a_wild_index_does_not_land_in_a_neighbour() {
    for (len, count) in [(1u64 << 20, 20_000), (8 << 20, 2000), (64 << 20, 300), (512 << 20, 40)] {
        let device = Sim::new().open("").unwrap();
        let all: Vec<_> =
            (0..count).map(|_| device.allocate_raw(Request::bytes(len)).unwrap()).collect();
        let powers = (len.ilog2()..48).map(|bit| 1 << bit);
        for distance in powers.chain((1..=64).map(|times| times * len)) {
            for wild in all.iter().flat_map(|&base| [base + distance, base - distance]) {
                assert!(device.check_range(wild, 1).is_err(), "{distance} from {len} bytes");
            }
        }
    }
}

/// The class of up to 4 GiB has 32,768 slots, so its cursor wraps many times here.
#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "it maps more than a 32-bit host can")]
fn the_distance_counts_from_the_free_however_long_an_allocation_lived() {
    const DISTANCE: usize = 4096;
    let (device, mut random) = (Sim::new().open("").unwrap(), fastrand::Rng::with_seed(6));
    let (mut freed_at, mut kept, mut recurrences) =
        (std::collections::HashMap::new(), Vec::new(), 0);
    for now in 0..400_000usize {
        let addr = device.allocate_raw(Request::bytes(1 << 30)).unwrap();
        if let Some(then) = freed_at.remove(&addr) {
            assert!(now - then >= DISTANCE, "{addr} recurred after {} allocations", now - then);
            recurrences += 1;
        }
        kept.push(addr);
        if kept.len() > 120 {
            let victim =
                kept.swap_remove(if random.u8(..200) == 0 { random.usize(..120) } else { 120 });
            device.free(victim).unwrap();
            freed_at.insert(victim, now);
        }
    }
    assert!(recurrences > 300_000);
}

#[test]
fn forged_addresses_are_errors_and_never_panics() {
    let (device, mut random) = (Sim::new().open("").unwrap(), fastrand::Rng::with_seed(9));
    let stream = device.stream().unwrap();
    let freed = device.allocate::<u8>(64).unwrap().addr();
    let live = device.allocate::<u8>(64).unwrap();
    for _ in 0..200_000 {
        let flipped = (0..random.u8(1..4)).fold(0, |bits, _| bits | 1 << random.u8(..64));
        let forged = match random.u8(..3) {
            0 => VAddr::new(random.u64(..)),
            1 => VAddr::new(freed.get() ^ flipped),
            _ => VAddr::new(live.addr().get() ^ flipped),
        };
        let offset = forged.get().wrapping_sub(live.addr().get());
        assert_eq!(device.resolve(forged).is_ok(), offset <= 64, "{forged}");
        assert_eq!(stream.set(forged, 1).is_ok(), offset < 64, "{forged}");
        assert!(device.free(forged).is_err() || forged.is_null());
    }
}
