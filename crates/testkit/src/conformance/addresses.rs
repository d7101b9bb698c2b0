//! Arithmetic, decoding, limits, and the errors of bad addresses.

use vaddr::{Addressing, Allocation, ErrorKind, Request, VAddr, VPtr};

use super::rig::{Check, Outcome, Rig, Verdict, holds, ramp, refused, same};

pub(super) const CHECKS: &[Check] = &[
    ("arithmetic is plain, and every interior address decodes exactly", arithmetic),
    ("an end address is valid for no bytes, and starts no allocation", end_addresses),
    ("empty allocations are unique, and freeing them harms no other", empty_allocations),
    ("only a live start can be freed, and only by its owner", freeing),
    ("null, overrun and foreign addresses are refused by name", bad_addresses),
    ("freed and never-allocated pseudo-pointers are told apart", stale_pseudo_pointers),
    ("alignments are honoured", alignments),
    ("too large is not out of memory", largest_buffer),
    ("the budget holds, and can be used to its last byte", budget),
    ("dropping one device's memory changes no other's counts", independent_devices),
];

const MIB: usize = 1 << 20;

fn arithmetic(rig: &Rig<'_>) -> Verdict {
    let _neighbour = rig.stream.allocate::<u8>(77)?;
    let p = rig.stream.upload(&ramp::<f32>(200))?;
    same("(p + 100) + 28 - 8", rig.stream.get((&p + 100) + 28 - 8)?, 120.0)?;
    let is_pseudo = rig.device.properties().addressing == Addressing::Pseudo;
    same("is a pseudo-pointer", p.addr().is_pseudo(), is_pseudo)?;
    let start = rig.device.resolve(&p)?;
    (0..=800).try_for_each(|inset| {
        let found = rig.device.resolve(p.addr() + inset)?;
        let expected = (p.addr(), 800, start.buffer, start.offset + inset);
        same("decoded", (found.base, found.len_bytes, found.buffer, found.offset), expected)
    })
}

fn end_addresses(rig: &Rig<'_>) -> Verdict {
    let sizes = [0, 1, 64, 128, 128, 4096, 4096, MIB, MIB, 2 * MIB];
    let all: Vec<Allocation<u8>> =
        sizes.iter().map(|&len| rig.device.allocate(len)).collect::<Result<_, _>>()?;
    all.iter().try_for_each(|allocation| {
        let end = allocation + allocation.len();
        same("the end's allocation", rig.device.resolve(end)?.base, allocation.addr())?;
        rig.stream.write(end, &[])?;
        refused("a byte at the end", rig.stream.write(end, &[1]), ErrorKind::OutOfBounds, &[])
    })
}

fn empty_allocations(rig: &Rig<'_>) -> Verdict {
    let [first, second, third] = [0, 0, 16].map(|len| rig.device.allocate_raw(Request::bytes(len)));
    let (first, second, third) = (first?, second?, third?);
    holds("they are not null", !first.is_null() && !second.is_null())?;
    holds("they differ", first != second && second != third && first != third)?;
    rig.stream.write(third, &[7; 16])?;
    rig.stream.copy(first, second, 0)?;
    rig.stream.copy(VAddr::NULL, VAddr::NULL, 0)?;
    rig.device.free(first)?;
    rig.device.free(second)?;
    same("the third", rig.stream.read_vec(third, 16)?, vec![7; 16])?;
    Ok(rig.device.free(third)?)
}

fn freeing(rig: &Rig<'_>) -> Verdict {
    let device = &rig.device;
    let owned = device.allocate::<u32>(8)?.labelled("owned");
    refused("freeing an owned address", device.free(&owned), ErrorKind::Owned, &["\"owned\""])?;
    refused("a second owner", Allocation::from_raw(device, owned.ptr()), ErrorKind::Owned, &[])?;
    let raw = owned.into_raw();
    refused(
        "freeing an interior address",
        device.free(raw + 1),
        ErrorKind::Interior,
        &["\"owned\""],
    )?;
    refused("freeing the end address", device.free(raw + 8), ErrorKind::Interior, &[])?;
    let triples = Allocation::from_raw(device, raw.cast::<[u8; 3]>());
    refused("owning 32 bytes as triples", triples, ErrorKind::InvalidInput, &[])?;
    same("owned again", Allocation::from_raw(device, raw)?.len(), 8)?;
    refused("a double free", device.free(raw), ErrorKind::Freed, &[&device.to_string()])?;
    Ok(device.free(VAddr::NULL)?)
}

fn bad_addresses(rig: &Rig<'_>) -> Verdict {
    let (stream, here) = (&rig.stream, rig.device.to_string());
    let x = rig.device.allocate::<f32>(10)?.labelled("conv1.weights");
    let naming = ["\"conv1.weights\"", &here];
    refused("null", stream.get(VPtr::<f32>::NULL), ErrorKind::Null, &[&here])?;
    refused("an overrun", stream.fill(&x + 5, 0.0, 6), ErrorKind::OutOfBounds, &naming)?;
    refused("past the end", stream.get(&x + 11), ErrorKind::OutOfBounds, &naming)?;
    refused(
        "an overflowing length",
        stream.fill(&x, 0.0, usize::MAX),
        ErrorKind::OutOfBounds,
        &naming,
    )?;
    refused(
        "the last address",
        stream.get(VAddr::new(u64::MAX)),
        ErrorKind::Unallocated,
        &[&here],
    )?;
    let other = (rig.open)("")?;
    let naming = ["\"conv1.weights\"", &here, &other.to_string()];
    refused("on another device", other.stream()?.get(&x + 1), ErrorKind::Foreign, &naming)?;
    refused("freed on another device", other.free(&x), ErrorKind::Foreign, &naming)
}

fn stale_pseudo_pointers(rig: &Rig<'_>) -> Verdict {
    if rig.device.properties().addressing != Addressing::Pseudo {
        return Err(Outcome::NotApplicable("real pointers are reused at once"));
    }
    let stale = rig.device.allocate::<u8>(100)?.labelled("scratch").addr();
    let successor = rig.device.allocate::<u8>(100)?;
    let here = rig.device.to_string();
    refused(
        "a freed address",
        rig.stream.get(stale + 9),
        ErrorKind::Freed,
        &["\"scratch\"", &here],
    )?;
    refused("an underrun", rig.stream.get(successor.addr() - 4), ErrorKind::OutOfBounds, &[&here])?;
    refused(
        "a far overrun",
        rig.stream.get(successor.addr() + 1_000_000),
        ErrorKind::OutOfBounds,
        &[],
    )?;
    refused(
        "a forged address",
        rig.stream.get(stale + (1 << 40)),
        ErrorKind::Unallocated,
        &[&here],
    )?;
    let other = (rig.open)("")?;
    let (orphan, name) = (other.allocate_raw(Request::bytes(8))?, other.to_string());
    drop(other);
    refused(
        "a closed device's address",
        rig.stream.get(orphan),
        ErrorKind::Foreign,
        &[&name, "closed"],
    )
}

fn alignments(rig: &Rig<'_>) -> Verdict {
    let natural = rig.device.properties().alignment;
    let _neighbour = rig.device.allocate::<u8>(1)?;
    for alignment in [1, 256, 4096, 512 << 10] {
        let addr = rig.device.allocate_raw(Request::bytes(3).aligned(alignment))?;
        let owner = Allocation::from_raw(&rig.device, addr.cast::<u8>())?;
        same("address modulo alignment", addr.get() % alignment.max(natural), 0)?;
        if addr.is_pseudo() {
            same(
                "offset modulo alignment",
                rig.device.resolve(addr)?.offset % alignment.max(natural),
                0,
            )?;
        }
        rig.stream.write(&owner, &[1, 2, 3])?;
        same("contents", rig.stream.read_vec(&owner, 3)?, vec![1, 2, 3])?;
    }
    [0, 3, 1 << 20].into_iter().try_for_each(|alignment| {
        let result = rig.device.allocate_raw(Request::bytes(3).aligned(alignment));
        refused("a bad alignment", result, ErrorKind::InvalidInput, &["alignment"])
    })
}

fn largest_buffer(rig: &Rig<'_>) -> Verdict {
    // More than a block, and no more than that needs: Oclgrind's race detector takes 40 bytes for each.
    let most = (2 * rig.device.properties().block_bytes.clamp(8 << 20, 32 << 20))
        .next_power_of_two() as usize;
    let device = (rig.open)(&format!("max-buffer={most},budget={},spill=off,guard=off", 4 * most))?;
    let stream = device.stream()?;
    let whole = device.allocate::<u8>(most)?;
    stream.set(&whole + (most - 1), 9)?;
    same("the last byte", stream.get(&whole + (most - 1))?, 9)?;
    drop(whole);
    let _three: Vec<_> =
        (0..3).map(|_| device.allocate::<u8>(most / 4 * 3)).collect::<Result<_, _>>()?;
    refused(
        "one byte over",
        device.allocate::<u8>(most + 1),
        ErrorKind::TooLarge,
        &[&most.to_string()],
    )?;
    for len_bytes in [u64::MAX, u64::MAX - 1, u64::MAX - 127, 1 << 63] {
        let result = device.allocate_raw(Request::bytes(len_bytes).aligned(4096));
        refused("a size near the top", result, ErrorKind::TooLarge, &[])?;
    }
    refused("an overflowing length", device.allocate::<u64>(usize::MAX), ErrorKind::TooLarge, &[])
}

fn budget(rig: &Rig<'_>) -> Verdict {
    let device = (rig.open)("max-buffer=4MiB,budget=4MiB,spill=off,guard=off")?;
    let stream = device.stream()?;
    let quarters: Vec<_> = (0..4).map(|_| device.allocate::<u8>(MIB)).collect::<Result<_, _>>()?;
    let before = device.stats();
    refused("one byte more", device.allocate::<u8>(1), ErrorKind::OutOfMemory, &["4194304"])?;
    same("the counts after a refusal", device.stats(), before)?;
    quarters.iter().try_for_each(|quarter| stream.fill(quarter, 1, MIB))?;
    drop(quarters);
    drop(device.allocate::<u8>(4 * MIB)?);
    device.trim()?;
    let stats = device.stats();
    same(
        "reserved, now and at most",
        (stats.reserved_bytes, stats.peak_reserved_bytes),
        (0, 4 << 20),
    )?;
    same("buffers released", stats.driver_frees, stats.driver_allocations)
}

fn independent_devices(rig: &Rig<'_>) -> Verdict {
    let other = (rig.open)("")?;
    let (ours, theirs) = (rig.stream.upload(&[5u32])?, other.allocate::<u32>(100)?);
    let before = rig.device.stats();
    drop(theirs);
    same("this device's counts", rig.device.stats(), before)?;
    same("the other's live bytes", other.stats().live_bytes, 0)?;
    same("this device's memory", rig.stream.get(&ours)?, 5)
}
