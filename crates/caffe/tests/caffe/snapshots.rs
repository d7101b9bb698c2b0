//! Which weights a state resumes with, and which files a run may replace.

use std::fs;

use vaddr::{Device, ErrorKind::InvalidInput, Result};
use vaddr_caffe::{Action, TrainOptions, Trained};

use crate::training::{data_set, parameters, solver};
use crate::{Folder, assert_refused, train};

/// The bytes of vaddr's seed and hash, which lead a state. The rest is as Caffe writes it.
const OWN_FIELDS_BYTES: usize = (3 + 8) + (3 + 1 + 32);

fn run(folder: &Folder, seed: u32, state: Option<&str>) -> Result<Trained> {
    let mut options = TrainOptions::default();
    options.resume = state.map(|name| folder.path(name));
    train(
        &solver(folder, 4, &format!("max_iter: 4 snapshot: 2 random_seed: {seed}")),
        &["cpu"],
        options,
    )
}

fn copy(folder: &Folder, from: &str, to: &str) {
    fs::copy(folder.path(from), folder.path(to)).unwrap();
}

#[test]
fn a_pair_resumes_under_any_name_after_another_run_has_taken_its_own() {
    let folder = data_set();
    let expected = parameters(run(&folder, 1, None));
    fs::create_dir(folder.path("kept")).unwrap();
    for stem in ["best.v1", "kept/run_iter_2", "kept/run_iter_4", "caffes"] {
        for extension in ["caffemodel", "solverstate"] {
            copy(&folder, &format!("run_iter_2.{extension}"), &format!("{stem}.{extension}"));
        }
    }
    let state = fs::read(folder.path("run_iter_2.solverstate")).unwrap();
    folder.write("caffes.solverstate", &state[OWN_FIELDS_BYTES..]);
    // This state has another run's weights under its own name, and its own under the name that it stores.
    folder.write("kept/alone.solverstate", &state);
    copy(&folder, "run_iter_4.caffemodel", "kept/alone.caffemodel");
    assert_ne!(parameters(run(&folder, 2, None)), expected);
    for stem in ["best.v1", "kept/run_iter_2", "kept/run_iter_4", "caffes", "kept/alone"] {
        assert!(
            parameters(run(&folder, 1, Some(&format!("{stem}.solverstate")))) == expected,
            "{stem}"
        );
    }
}

#[test]
fn a_state_refuses_weights_that_are_not_its_own() {
    let folder = data_set();
    run(&folder, 1, None).unwrap();
    copy(&folder, "run_iter_2.solverstate", "old.solverstate");
    run(&folder, 2, None).unwrap();
    let resume = |state| run(&folder, 1, Some(state));
    assert_refused(
        resume("old.solverstate"),
        InvalidInput,
        &["other weights", "run_iter_2.caffemodel"],
    );
    // A run that is killed between its two renames leaves such a pair.
    copy(&folder, "old.solverstate", "run_iter_2.solverstate");
    assert_refused(resume("run_iter_2.solverstate"), InvalidInput, &["other weights"]);
    copy(&folder, "run_iter_2.caffemodel", "run_iter_4.caffemodel");
    assert_refused(resume("run_iter_4.solverstate"), InvalidInput, &["other weights"]);
    fs::remove_file(folder.path("run_iter_2.caffemodel")).unwrap();
    assert_refused(resume("old.solverstate"), vaddr::ErrorKind::Io, &["missing", "old.caffemodel"]);
}

#[test]
fn no_snapshot_replaces_the_files_that_its_run_started_from() {
    let folder = data_set();
    run(&folder, 1, None).unwrap();
    let read = || {
        ["run_iter_2.caffemodel", "run_iter_4.solverstate"]
            .map(|name| fs::read(folder.path(name)).unwrap())
    };
    let before = read();
    let mut options = TrainOptions::default();
    options.weights = vec![folder.path("run_iter_2.caffemodel")];
    let planned = train(&solver(&folder, 4, "max_iter: 4 snapshot: 2"), &["cpu"], options.clone());
    assert_refused(planned, InvalidInput, &["snapshot_prefix", "would be overwritten"]);

    let stopped = solver(&folder, 4, "max_iter: 9").train(
        &[Device::open("cpu").unwrap()],
        options,
        |progress| {
            if progress.iteration == 2 { Action::Stop } else { Action::Continue }
        },
    );
    assert_eq!(stopped.unwrap().snapshot, Some(folder.path("run_iter_2_new.caffemodel")));
    let finished = run(&folder, 1, Some("run_iter_4.solverstate")).unwrap();
    assert_eq!(finished.snapshot, Some(folder.path("run_iter_4.caffemodel")));
    assert!(read() == before);
}
