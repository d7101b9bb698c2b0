//! Forward passes, gradients and solver steps, against those of real Caffe.

use std::path::Path;

use vaddr_caffe::{Net, NetOptions, Phase, Solver, TrainOptions};
use vaddr_tensor::Tensor;

use crate::{Folder, assert_close, case, contexts, cpu, specs, train, values};

#[track_caller]
fn assert_match(folder: &Path, found: vaddr::Result<Vec<(String, Tensor<f32>)>>) {
    let (found, files) = (found.unwrap(), folder.read_dir().unwrap());
    let compared = files.map(|file| {
        let path = file.unwrap().path();
        let (name, expected) =
            (path.file_stem().unwrap(), Tensor::<f32>::read_npy(&cpu(), &path).unwrap());
        let (_, found) =
            found.iter().find(|(known, _)| **known == *name).expect("Caffe has this array");
        assert_eq!(found.shape(), expected.shape(), "{path:?}");
        assert_close(
            &format!("{path:?} on {}", found.context().device()),
            &found.to_vec().unwrap(),
            &expected.to_vec().unwrap(),
        );
    });
    assert!(compared.count() > 0);
}

fn check(name: &str, has_gradients: bool) {
    let (case, mut options) = (case(name), NetOptions::default());
    let (model, weights) = (case.join("net.prototxt"), case.join("weights.caffemodel"));
    options.input = Some(case.join("input"));
    for (context, spec) in contexts().zip(specs()) {
        let forward = |phase| {
            let mut net = Net::open(&model, phase, &options, &context).unwrap();
            net.load_weights(&weights).and_then(|()| net.forward()).map(|_| net).unwrap()
        };
        assert_match(&case.join("forward"), forward(Phase::Test).blobs());
        if has_gradients {
            let mut net = forward(Phase::Train);
            net.backward().unwrap();
            assert_match(&case.join("grad"), net.gradients());
        }

        let (folder, text) =
            (Folder::new(), std::fs::read_to_string(case.join("solver.prototxt")).unwrap());
        let solver =
            folder.write("solver.prototxt", text.replace("net.prototxt", model.to_str().unwrap()));
        let (solver, state) =
            (Solver::open(solver).unwrap(), case.join("caffes_iter_2.solverstate"));
        let mut start = TrainOptions::default();
        (start.net, start.weights) = (options.clone(), vec![weights.clone()]);
        assert_match(
            &case.join("step3"),
            train(&solver, &[&spec], start.clone()).unwrap().net.parameters(),
        );
        if name.starts_with("random-10") {
            // Two devices that get the same batch take the step of one.
            (start.weights, start.resume) = (Vec::new(), Some(state));
            assert_match(
                &case.join("step3"),
                train(&solver, &[&spec, "cpu"], start).unwrap().net.parameters(),
            );
        }
    }
}

#[test]
fn lenet() {
    check("lenet", true);
}

#[test]
fn groups() {
    check("groups", true);
}

#[test]
fn branches() {
    check("branches", true);
}

#[test]
fn random_nets_with_the_other_settings() {
    let names =
        case("").read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    assert!(
        names.filter(|name| name.starts_with("random")).map(|name| check(&name, false)).count()
            >= 9
    );
}

#[test]
fn weights_load_in_the_old_shapes_and_as_we_save_them() {
    let (case, folder) = (case("lenet"), Folder::new());
    let loaded = |weights: &Path| {
        let mut net =
            Net::open(case.join("net.prototxt"), Phase::Test, &NetOptions::default(), &cpu())
                .unwrap();
        net.load_weights(weights).map(|()| net).unwrap()
    };
    let net = loaded(&case.join("weights.caffemodel"));
    net.save_weights(folder.path("ours")).unwrap();
    for other in [case.join("weights-legacy-shapes.caffemodel"), folder.path("ours")] {
        assert_eq!(values(loaded(&other).parameters()), values(net.parameters()));
    }
}

/// The same seed draws the same weights, crops and masks, and so does the one that a snapshot holds.
#[test]
fn the_files_of_each_release_give_its_results() {
    ["tests/released", "tests/released/df85fab"]
        .map(Path::new)
        .into_iter()
        .for_each(assert_repeats);
}

fn assert_repeats(folder: &Path) {
    let (mut seeded, mut resumed) = (TrainOptions::default(), TrainOptions::default());
    (seeded.net.seed, resumed.resume) = (Some(9), Some(folder.join("run_iter_5.solverstate")));
    for options in [seeded, resumed] {
        let trained =
            train(&Solver::open(folder.join("solver.prototxt")).unwrap(), &[&specs()[0]], options);
        assert_match(&folder.join("step20"), trained.unwrap().net.parameters());
    }
}
