//! The seven rules of copy-on-write, on the simulated device, which counts calls and finds hazards.

use vaddr::{Arg, ErrorKind, Grid};
use vaddr_tensor::{Context, Tensor};
use vaddr_testkit::{Sim, Stall};

use crate::{assert_refused, contexts};

/// Two contexts on one simulated device, and a tensor of 0 to 5 on the first.
fn with_rig(options: &str, body: impl FnOnce(&Sim, [&Context; 2], Tensor<i32>)) {
    let sim = Sim::new();
    let device = sim.open(options).unwrap();
    let [first, second] = [(); 2].map(|()| Context::new(&device.stream().unwrap()).unwrap());
    body(&sim, [&first, &second], Tensor::from_slice(&first, &[6], &[0, 1, 2, 3, 4, 5]).unwrap());
    assert_eq!((sim.violations(), device.stats().live_allocations), (vec![], 0));
}

#[test]
fn views_make_no_driver_call_and_allocate_nothing() {
    with_rig("", |sim, [first, second], _| {
        let t = Tensor::<f32>::unfilled(first, &[1 << 12, 1 << 12]).unwrap();
        let before = (sim.calls(), first.device().stats());
        let view = t.clone().slice(0, 1..9, -2).unwrap().transpose(0, 1).unwrap().flip(0).unwrap();
        let view = view.broadcast(&[3, 1 << 12, 4]).unwrap().permute(&[2, 0, 1]).unwrap();
        let view =
            view.reshape(&[2, 2, 3, 64, 64]).unwrap().select(2, 1).unwrap().to(second).unwrap();
        assert_eq!(view.strides(), [-16384, -8192, -64, -1]);
        assert_eq!((sim.calls(), first.device().stats()), before);
    });
}

#[test]
fn the_first_write_copies_only_the_view_and_later_ones_nothing() {
    with_rig("", |_, [context, _], t| {
        let mut odd = t.slice(0, 1.., 2).unwrap();
        assert_refused(odd.try_view_mut(), ErrorKind::Owned, &["shares"]);
        (0..3).for_each(|_| odd.add_assign(1).unwrap());
        assert_eq!((context.detaching_copies(), context.device().stats().live_bytes), (1, 24 + 12));
        assert_eq!(
            (odd.to_vec().unwrap(), t.to_vec().unwrap()),
            (vec![4, 6, 8], vec![0, 1, 2, 3, 4, 5])
        );
    });
}

#[test]
fn rule_1_queued_work_is_no_owner() {
    with_rig("", |_, [context, _], mut t| {
        let (place, stall) = (t.ptr().unwrap(), Stall::new(context.stream()).unwrap());
        let doubled = t.mul(2).unwrap();
        t.try_view_mut().unwrap().fill(9).unwrap();
        drop(stall);
        assert_eq!((t.ptr().unwrap(), context.detaching_copies()), (place, 0));
        assert_eq!(doubled.to_vec().unwrap(), [0, 2, 4, 6, 8, 10]);
    });
}

#[test]
fn rule_2_a_sole_owner_waits_for_pending_reads() {
    with_rig("", |_, [first, second], mut t| {
        let (clone, stall) = (t.to(second).unwrap(), Stall::new(second.stream()).unwrap());
        let read = clone.add(0).unwrap();
        drop(clone);
        t.fill(9).unwrap();
        assert!(!first.stream().record().unwrap().is_done().unwrap(), "the write did not wait");
        drop(stall);
        assert_eq!(
            (read.to_vec().unwrap(), t.to_vec().unwrap()),
            (vec![0, 1, 2, 3, 4, 5], vec![9; 6])
        );
        assert_eq!(first.detaching_copies(), 0);
    });
}

#[test]
fn rule_3_the_copy_runs_on_the_device_after_the_last_writer() {
    with_rig("", |_, [first, second], mut t| {
        let stall = Stall::new(first.stream()).unwrap();
        t.fill(7).unwrap();
        let mut clone = t.to(second).unwrap();
        // A copy through the host would wait here for ever.
        clone.add_assign(1).unwrap();
        drop(stall);
        assert_eq!((clone.to_vec().unwrap(), t.to_vec().unwrap()), (vec![8; 6], vec![7; 6]));
        assert_eq!(second.detaching_copies(), 1);
    });
}

#[test]
fn rule_4_every_write_uses_the_address_and_strides_from_after_the_gate() {
    type Write = fn(&mut Tensor<i32>) -> vaddr::Result<()>;
    let writes: [(Write, [i32; 3]); 7] = [
        (|t| t.fill(8), [8, 8, 8]),
        (|t| t.assign(&t.flip(0)?), [1, 3, 5]),
        (|t| t.add_assign(&t.clone()), [10, 6, 2]),
        (|t| t.sub_assign(1), [4, 2, 0]),
        (|t| t.mul_assign(2), [10, 6, 2]),
        (|t| t.div_assign(2), [2, 1, 0]),
        (
            |t| {
                t.view_mut()?
                    .reshape(&[1, 3])?
                    .transpose(0, 1)?
                    .permute(&[1, 0])?
                    .flip(1)?
                    .select(1, 0)?
                    .fill(0)
            },
            [5, 3, 0],
        ),
    ];
    with_rig("", |_, [context, _], t| {
        for (write, expected) in writes {
            let mut view = t.slice(0, .., -2).unwrap();
            write(&mut view).unwrap();
            assert_eq!((view.to_vec().unwrap(), view.strides()), (expected.to_vec(), &[1][..]));
        }
        let mut tail = t.slice(0, 4.., 1).unwrap();
        context.stream().set(tail.ptr_mut().unwrap(), 9).unwrap();
        assert_eq!(
            (tail.to_vec().unwrap(), t.to_vec().unwrap()),
            (vec![9, 5], vec![0, 1, 2, 3, 4, 5])
        );
    });
}

#[test]
fn rule_5_a_sole_owner_that_repeats_elements_still_detaches() {
    for context in contexts() {
        let mut five = Tensor::from_slice(&context, &[1], &[5]).unwrap().broadcast(&[3]).unwrap();
        assert_refused(five.try_view_mut(), ErrorKind::Owned, &["broadcast"]);
        five.add_assign(&Tensor::from_slice(&context, &[3], &[1, 2, 3]).unwrap()).unwrap();
        assert_eq!(five.to_vec().unwrap(), [6, 7, 8]);

        let mut square = Tensor::from_slice(&context, &[2, 2], &[1, 2, 3, 4]).unwrap();
        square.add_assign(&square.transpose(0, 1).unwrap()).unwrap();
        assert_eq!((square.to_vec().unwrap(), context.detaching_copies()), (vec![2, 5, 5, 8], 2));
    }
}

#[test]
fn rule_6_a_failure_while_detaching_leaves_the_tensor_whole() {
    with_rig("budget=64KiB", |sim, [context, _], small| {
        let whole = Tensor::full(context, &[10_000], 3).unwrap();
        let mut view = whole.flip(0).unwrap();
        assert_refused(view.fill(1), ErrorKind::OutOfMemory, &["[10000]"]);
        assert_eq!(
            (view.strides(), view.get(&[9999]).unwrap(), context.detaching_copies()),
            (&[-1][..], 3, 0)
        );
        drop(whole);
        view.fill(1).unwrap();

        let mut view = small.flip(0).unwrap();
        sim.fail_call(0, ErrorKind::Driver);
        assert_refused(view.add_assign(1), ErrorKind::Driver, &[]);
        assert_eq!(
            (view.to_vec().unwrap(), context.detaching_copies()),
            (vec![5, 4, 3, 2, 1, 0], 0)
        );
    });
}

#[test]
fn rule_7_a_writable_pointer_blocks_sharing() {
    with_rig("budget=64KiB", |_, [context, _], mut t| {
        // SAFETY: the launch states one element.
        let negate = context
            .device()
            .host_kernel("negate", |_: &Grid, p: *mut i32| unsafe { *p = -*p })
            .unwrap();
        let first = t.ptr_mut().unwrap();
        let (clone, view) = (t.clone(), t.slice(0, 1..3, 1).unwrap());
        t.add_assign(10).unwrap();
        // SAFETY: the kernel uses that one element.
        unsafe { context.stream().launch(&negate, 1, (Arg::writes(first + 1, 1),)) }.unwrap();
        assert_eq!([&t, &clone].map(|tensor| tensor.get(&[1]).unwrap()), [-11, 1]);
        assert_eq!((view.to_vec().unwrap(), context.detaching_copies()), (vec![1, 2], 2));
        t.end_ptr_mut();
        assert_eq!(t.clone().ptr().unwrap(), first);

        let mut large = Tensor::full(context, &[10_000], 3).unwrap();
        large.ptr_mut().unwrap();
        assert_refused(large.flip(0), ErrorKind::OutOfMemory, &[]);
        assert_refused(
            large.clone().clone().fill(0),
            ErrorKind::OutOfMemory,
            &["clone of a lent tensor"],
        );
        assert!(large.clone().to_string().contains("cannot be read"));
    });
}
