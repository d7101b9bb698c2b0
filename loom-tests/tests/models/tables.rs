//! Decoding against the tables' growth and shrinking, real pointers, and the release of pages.

use vaddr::ErrorKind;

use crate::driver::Kind;
use crate::{Rig, bounded_model, model, model_of};

/// Fails if a page's swap is not Release. A copied entry has a fence of its own, so only the first page shows it.
#[test]
fn resolve_racing_the_first_page_of_a_class_sees_all_of_it_or_none() {
    model("", |rig| {
        let in_the_next_class = rig.allocate(10) + (1 << 48);
        let resolve = move |rig: &Rig| rig.device.resolve(in_the_next_class);
        assert!(rig.race(|rig| rig.allocate(2 << 20), resolve).1.is_err());
    });
}

/// Fails if a free is not repeated in the page that is being filled.
#[test]
fn a_free_racing_the_copy_to_a_larger_table_stays_freed() {
    model("", |rig| {
        // The third starts a copy from four entries to eight, and takes the first two along.
        let [first, ..] = [(); 3].map(|()| rig.allocate(10));
        rig.race(move |rig| rig.device.free(first).unwrap(), |rig| rig.allocate(10));
        assert_eq!(rig.device.resolve(first).unwrap_err().kind(), ErrorKind::Freed);
    });
}

/// Fails if the smaller page comes into use without the live entries.
#[test]
fn resolve_racing_a_shrinking_table_always_finds_a_live_allocation() {
    bounded_model("", Some(3), |rig| {
        let [live, others @ ..] = [(); 4].map(|()| rig.allocate(10));
        others.into_iter().for_each(|addr| rig.device.free(addr).unwrap());
        let found = rig.race(|rig| rig.device.trim_idle(), move |rig| rig.device.resolve(live)).1;
        assert_eq!(found.unwrap().len_bytes, 10);
    });
}

/// Fails if a record's next allocation has the same tag, or if the page map is believed without the entry.
#[test]
fn a_real_pointer_racing_free_and_reuse_never_sees_the_next_owner() {
    model_of(Kind::Cuda, "", Some(3), |rig| {
        // The neighbour keeps the next owner of the record away from the old address.
        let [old, _neighbour] = [(); 2].map(|()| rig.allocate(10));
        match rig.race(move |rig| rig.replace(old, 200), move |rig| rig.device.resolve(old + 5)).1 {
            Ok(found) => assert_eq!((found.base, found.len_bytes, found.offset), (old, 10, 5)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Freed),
        }
    });
}

/// Fails if free pages are released without regard to their work.
#[test]
fn pages_are_not_released_under_a_racing_launch() {
    model_of(Kind::Cpu, "", Some(2), |rig| {
        let [old, _keeps_the_block] = [3000, 10].map(|len_bytes| rig.allocate(len_bytes));
        let release = move |rig: &Rig| rig.device.free(old).and_then(|()| rig.device.trim());
        let (released, launched) = rig.race(release, move |rig| rig.launch(old));
        released.unwrap();
        assert!(launched.err().is_none_or(|error| error.kind() == ErrorKind::Freed));
        assert!(rig.device.stats().reserved_bytes <= 2048);
    });
}
