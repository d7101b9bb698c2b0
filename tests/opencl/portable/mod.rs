//! Tests that run on PoCL, and again on Oclgrind.

mod adoption;
mod arguments;
mod footprints;
mod forms;
mod generated;
mod random;
mod stored;

use vaddr::Access;
use vaddr::job::{JobBuilder, Profile};

use crate::common::{assert_conforms, merged};
use crate::try_open;

#[test]
fn conforms() {
    // Oclgrind runs commands inside the calls that flush them, so no stream of it can be held.
    let runs_in_calls = try_open("").unwrap().properties().driver.starts_with("Oclgrind");
    for base in ["", "pool=off"] {
        assert_conforms(
            &|options| try_open(&merged(base, options)),
            if runs_in_calls { 2 } else { 0 },
        );
    }
}

#[test]
fn a_job_lists_the_buffers_that_pins_lend() {
    let stream = try_open("").unwrap().stream().unwrap();
    let (x, y) = (stream.upload(&[1u32; 8]).unwrap(), stream.upload(&[2u32; 8]).unwrap());
    let mut builder = JobBuilder::new(Profile::UNLIMITED);
    builder.regions([(&x + 1, 7), (&y + 3, 5)], Access::Read);
    let (job, pin) =
        (builder.lower(&stream).unwrap(), stream.pin(&y + 3, 5, Access::Read).unwrap());
    let found = (job.table().len(), job.table()[0].buffer, job.locations()[1].offset);
    assert_eq!(found, (1, pin.buffer(), pin.offset()));
}

#[test]
fn a_trace_has_the_times_of_commands() {
    crate::common::traces::assert_traces_commands(try_open);
}
