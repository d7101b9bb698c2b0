//! Members of a group on two threads. The models with empty collectives explore only the rendezvous, and need no bound.

use vaddr::{ErrorKind, Group, Member, Reduce, VAddr};

use crate::driver::Kind;
use crate::{Rig, model, model_of};

fn members(rig: &Rig) -> [Member; 2] {
    Group::new(&rig.streams).unwrap().members().try_into().unwrap()
}

fn gather(member: &mut Member) -> Result<(), ErrorKind> {
    member.all_gather(VAddr::NULL, 0).map_err(|error| error.kind())
}

/// Fails if the last to arrive wakes nobody, or if an outcome is not used up.
#[test]
fn members_get_the_outcome_of_each_round_in_turn() {
    model("", |rig| {
        let [mut first, mut second] = members(rig);
        let disagree = |member: &mut Member| {
            member.broadcast(VAddr::NULL, 0, member.rank()).map_err(|error| error.kind())
        };
        let rounds = move |member: &mut Member| [gather(member), disagree(member), gather(member)];
        // They are dropped only afterwards, since leaving wakes the other too.
        let ((ours, _first), (theirs, _second)) =
            rig.race(move |_| (rounds(&mut first), first), move |_| (rounds(&mut second), second));
        assert_eq!([ours, theirs], [[Ok(()), Err(ErrorKind::InvalidInput), Ok(())]; 2]);
    });
}

/// Fails if leaving wakes nobody, or if it is noticed before the outcome of a round that has ended.
#[test]
fn a_member_that_leaves_ends_the_next_round_and_not_the_last() {
    model("", |rig| {
        let [mut staying, mut leaving] = members(rig);
        let (ours, theirs) = rig.race(
            move |_| [gather(&mut staying), gather(&mut staying)],
            move |_| gather(&mut leaving),
        );
        assert_eq!((ours, theirs), ([Ok(()), Err(ErrorKind::Execution)], Ok(())));
    });
}

/// Fails if a member returns before the collective is queued, or if a copy does not wait for the other device.
/// A collective takes many locks, so the bound is one preemption.
#[test]
fn an_all_reduce_on_two_devices_gives_each_member_the_sum() {
    for kind in [Kind::OpenCl, Kind::Cuda] {
        model_of(kind, "", Some(1), |rig| {
            let streams = [rig.streams[0].clone(), rig.driver.open("").stream().unwrap()];
            let [first, second] = Group::new(&streams).unwrap().members().try_into().unwrap();
            let add = |mut member: Member, value: u32| {
                let buffer = member.stream().allocate::<u32>(1).unwrap();
                member.stream().fill(&buffer, value, 1).unwrap();
                member.all_reduce(&buffer, 1, Reduce::Sum).unwrap();
                // The driver follows only the first byte.
                let sum = member.stream().get(buffer.addr()).unwrap();
                (sum, member)
            };
            let ((ours, _), (theirs, _)) =
                rig.race(move |_| add(first, 0x0101_0101), move |_| add(second, 0x0202_0202));
            assert_eq!([ours, theirs], [3; 2]);
        });
    }
}
