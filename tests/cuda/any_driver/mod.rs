//! What must hold on a GPU and on the stand-in alike.

pub mod interop;
mod layout;
mod native;
mod portable;

use proptest::test_runner::TestRunner;

use crate::common::{add_kernel, assert_conforms, model, seeded, stress};
use crate::{try_open, with_driver};

#[test]
fn conforms() {
    with_driver(|| {
        ["", "pool=off"].into_iter().for_each(|base| {
            assert_conforms(&|options| try_open(&crate::common::merged(base, options)), 1);
        })
    });
}

#[test]
fn follows_the_model() {
    with_driver(|| {
        for options in ["", "pool=off", "budget=200KiB,max-buffer=100000"] {
            let device = try_open(options).unwrap();
            let add = add_kernel(&device).unwrap();
            let run = |steps| {
                model::run(&device, &add, steps);
                Ok(())
            };
            TestRunner::new(seeded(30)).run(&model::steps(150), run).unwrap();
        }
    });
}

#[test]
fn survives_real_threads() {
    with_driver(|| stress::run(&try_open("").unwrap(), 150));
}

#[test]
fn guards_find_an_overrun() {
    with_driver(|| crate::common::assert_guards_find_an_overrun(&try_open("guard=on").unwrap()));
}
