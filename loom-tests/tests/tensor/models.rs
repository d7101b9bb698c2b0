//! Loom models of the shipped tensor source, which includes this file under `cfg(loom)`. The device is
//! the real CPU backend, whose own threads loom does not see.

use loom::thread;

use crate::{Context, Tensor};

/// Two owners of `[1, 2]`, each on its own stream.
fn owners() -> [Tensor<i32>; 2] {
    let first = Context::open("cpu").unwrap();
    let second = Context::new(&first.device().stream().unwrap()).unwrap();
    let tensor = Tensor::from_slice(&first, &[2], &[1, 2]).unwrap();
    [tensor.to(&second).unwrap(), tensor]
}

/// Loom's own stacks are too small for a build that is not optimised.
fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(body).unwrap()
}

fn check(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || spawn(model).join().unwrap());
}

/// Fails if the gate lets a shared tensor through, or if an owner lets go before its copy is queued.
#[test]
fn two_owners_that_write_at_once_each_see_only_their_own_write() {
    check(|| {
        let [mut theirs, mut ours] = owners();
        let other = spawn(move || theirs.add_assign(10).map(|()| theirs));
        ours.add_assign(100).unwrap();
        let theirs = other.join().unwrap().unwrap();
        assert_eq!([ours.to_vec().unwrap(), theirs.to_vec().unwrap()], [[101, 102], [11, 12]]);
        let copies = ours.context().detaching_copies() + theirs.context().detaching_copies();
        assert!((1..=2).contains(&copies));
    });
}

/// Fails if the gate lets a shared tensor through.
#[test]
fn a_reader_that_lets_go_never_sees_the_last_owners_write() {
    check(|| {
        let [theirs, mut ours] = owners();
        let other = spawn(move || theirs.add(0));
        ours.fill(9).unwrap();
        assert_eq!(other.join().unwrap().unwrap().to_vec().unwrap(), [1, 2]);
    });
}
