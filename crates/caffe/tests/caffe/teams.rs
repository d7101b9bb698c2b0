//! Nets that are large enough for several buckets, on several devices and in several processes.

use std::cell::RefCell;
use std::path::PathBuf;

use vaddr::{Device, ErrorKind, Group, Stream};
use vaddr_caffe::{Action, Solver, TrainOptions};
use vaddr_testkit::Mailbox;

use crate::training::data_set;
use crate::{Folder, assert_close, assert_refused, specs, train, values};

fn solver(folder: &Folder, batch: u32, middle: &str, settings: &str) -> Solver {
    let layer = |top: usize, outputs: usize| {
        format!(
            "layer {{ name: 'ip{top}' type: 'InnerProduct' bottom: 'x{}' top: 'x{top}'
                inner_product_param {{ num_output: {outputs} weight_filler {{ type: 'xavier' }} }} }}",
            top - 1
        )
    };
    let net = format!(
        "layer {{ type: 'Data' top: 'x0' top: 'label' transform_param {{ scale: 0.004 }} data_param {{ source: '@/db' batch_size: {batch} }} }}
        {} {middle} {} {} {} layer {{ type: 'SoftmaxWithLoss' bottom: 'x4' bottom: 'label' }}",
        layer(1, 301), layer(2, 299), layer(3, 303), layer(4, 3)
    );
    let common = "base_lr: 0.01 lr_policy: 'fixed' max_iter: 4 random_seed: 1 snapshot: 2 snapshot_prefix: '@/run'";
    folder.solver(&net, &format!("{common} {settings}")).unwrap()
}

#[test]
fn three_devices_match_one_and_leave_the_summed_gradients() {
    let (folder, last) = (data_set(), specs().pop().unwrap());
    for settings in
        ["type: 'Adam' momentum: 0.9 delta: 0.1", "momentum: 0.9 clip_gradients: 0.1 iter_size: 2"]
    {
        // Each device takes its passes in turn with the others', so the batches of a step are the same.
        let [one, three] =
            [(12, &["cpu"][..]), (4, &["cpu", &last, "cpu"])].map(|(batch, specs)| {
                train(&solver(&folder, batch, "", settings), specs, TrainOptions::default())
                    .unwrap()
                    .net
            });
        for ((name, found), (_, expected)) in
            values(three.parameters()).iter().zip(values(one.parameters()))
        {
            assert_close(name, found, &expected);
        }
        for ((name, found), (_, expected)) in
            values(three.gradients()).iter().zip(values(one.gradients()))
        {
            assert_close(name, &Vec::from_iter(found.iter().map(|sum| sum / 3.0)), &expected);
        }
    }
}

const NORMALISED: &str = "layer { name: 'bn' type: 'BatchNorm' bottom: 'x1' top: 'x1' }";

#[test]
fn a_state_resumes_with_its_statistics_and_only_under_its_own_kind_of_solver() {
    let (folder, mut resume) = (data_set(), TrainOptions::default());
    let adam = solver(&folder, 4, NORMALISED, "type: 'Adam' momentum: 0.9 snapshot_format: HDF5");
    let unbroken =
        values(train(&adam, &["cpu"; 2], TrainOptions::default()).unwrap().net.parameters());
    assert_close("the weight of four batches", &unbroken[4].1, &[3.994]);
    resume.resume = Some(folder.path("run_iter_2.solverstate"));
    assert_eq!(
        values(train(&adam, &["cpu"; 2], resume.clone()).unwrap().net.parameters()),
        unbroken
    );
    assert_refused(
        train(&solver(&folder, 4, NORMALISED, ""), &["cpu"], resume),
        ErrorKind::InvalidInput,
        &["22 arrays", "SGD keeps 1"],
    );
}

/// Trains on two threads that stand for processes, with two devices and one. Returns the parameters, which both must have.
fn train_in_processes(
    solver: &Solver,
    resume: Option<PathBuf>,
    wish: impl Fn(usize, u64) -> Action + Sync,
) -> Vec<(String, Vec<f32>)> {
    let run = |rank: usize, mailboxes: Vec<Mailbox>| {
        let (mailboxes, mut options) = (RefCell::new(mailboxes), TrainOptions::default());
        let join = |streams: &[Stream]| {
            Group::with_transport(streams, mailboxes.borrow_mut().pop().unwrap())
        };
        options.join = Some(&join);
        options.resume = resume.clone();
        let devices = Vec::from_iter((rank..2).map(|_| Device::open("cpu").unwrap()));
        let trained = solver.train(&devices, options, |progress| wish(rank, progress.iteration));
        values(trained.unwrap().net.parameters())
    };
    let pair = |_| <[Mailbox; 2]>::try_from(Mailbox::connect(2)).unwrap().into();
    let (firsts, seconds) = (0..3).map(pair).unzip();
    std::thread::scope(|scope| {
        let (second, first) = (scope.spawn(|| run(1, seconds)), run(0, firsts));
        assert_eq!(first, second.join().unwrap());
        first
    })
}

#[test]
fn processes_with_different_numbers_of_devices_agree_and_resume() {
    let folder = data_set();
    let solver = solver(&folder, 4, "", "type: 'Adam' momentum: 0.9 delta: 0.1 display: 1");
    let expected =
        values(train(&solver, &["cpu"; 3], TrainOptions::default()).unwrap().net.parameters());
    let state = |iteration: u32| Some(folder.path(&format!("run_iter_{iteration}.solverstate")));
    let resumed = train_in_processes(&solver, state(2), |_, _| Action::Continue);
    // The second process asks for a snapshot, which the first must write with the history of both.
    let unbroken = train_in_processes(&solver, None, |rank, iteration| {
        if (rank, iteration) == (1, 3) { Action::Snapshot } else { Action::Continue }
    });
    assert_eq!(train_in_processes(&solver, state(3), |_, _| Action::Continue), unbroken);
    for ((name, found), (_, expected)) in
        resumed.iter().chain(&unbroken).zip(expected.iter().cycle())
    {
        assert_close(name, found, expected);
    }
}

#[test]
fn the_first_device_needs_no_more_memory_than_the_others() {
    let folder = data_set();
    let peaks = |count| {
        let devices = Vec::from_iter((0..count).map(|_| Device::open("opencl").unwrap()));
        solver(&folder, 4, "", "type: 'Adam'")
            .train(&devices, TrainOptions::default(), |_| Action::Continue)
            .unwrap();
        Vec::from_iter(devices.iter().map(|device| device.stats().peak_live_bytes))
    };
    let (alone, together) = (peaks(1)[0], peaks(3));
    assert!(
        together[0] <= together[1].min(together[2]) * 101 / 100 && together[0] < alone,
        "{alone} and {together:?}"
    );
}
