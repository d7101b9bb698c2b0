//! The state machines on the device, the host, a folder and a mapped file, with failing reads and writes.

use proptest::prelude::*;
use vaddr::{Device, ErrorKind};
use vaddr_testkit::Sim;

use crate::common::faults::Faulty;
use crate::common::files::{FailingFiles, Files, contents};
use crate::common::windows::{self, RANGE_BYTES, Setup, Tiers};
use crate::common::{add_kernel, model, seeded, stress};
use crate::failures::Failing;
use crate::{assert_clean, rounds};

/// The simulated device is discrete, and the CPU is not, so their bytes take different ways to a file.
fn open(sim: &Sim, is_cpu: bool, options: &str) -> Device {
    if is_cpu { Device::open(&format!("cpu,pointers=pseudo,{options}")) } else { sim.open(options) }
        .unwrap()
}

fn host_budget(options: &str) -> Option<u64> {
    options.split_once("host-budget=").map(|(_, size)| size.parse().unwrap())
}

fn range_options() -> impl Strategy<Value = &'static str> {
    prop::sample::select(vec![
        "",
        "max-buffer=100000",
        "budget=900001,max-buffer=128KiB",
        "budget=100KiB,spill=on",
        "budget=200KiB,spill=on,host-budget=300000",
        "budget=500KiB,spill=on,host-budget=40000",
        "budget=100KiB,spill=on,spill-dir=FOLDER,host-budget=0",
        "budget=200KiB,spill=on,spill-dir=FOLDER,host-budget=150000",
        "budget=300001,spill=on,max-buffer=99999,spill-dir=FOLDER,host-budget=600000",
        "budget=200KiB,spill=on,pool=off,spill-dir=FOLDER,host-budget=50000",
        "budget=200KiB,spill=on,guard=on,spill-dir=FOLDER,host-budget=100000",
    ])
}

fn allocation_options() -> impl Strategy<Value = &'static str> {
    prop::sample::select(vec![
        "budget=280001,spill=on,spill-dir=FOLDER,host-budget=0",
        "budget=280001,spill=on,spill-dir=FOLDER,host-budget=100000",
        "budget=280KiB,spill=on,pool=off,spill-dir=FOLDER,host-budget=30000",
        "budget=70KiB,spill=on,max-buffer=33333,spill-dir=FOLDER,host-budget=50000",
    ])
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn windows_follow_a_byte_array(options in range_options(), [is_cpu, fails]: [bool; 2], streams in 1..4usize, steps in windows::steps(120)) {
        let (sim, files) = (Sim::new(), Files::new());
        let (bytes, device) = (contents(RANGE_BYTES + 13), open(&sim, is_cpu, &files.options(options)));
        let (path, failing) = (files.create("weights", &bytes), Failing(sim.clone(), ErrorKind::Driver));
        let driver = FailingFiles(&files, (!is_cpu).then_some(&failing as &dyn Faulty));
        let (host_budget, most_host_bytes) =
            if options.contains("FOLDER") { (None, host_budget(options)) } else { (host_budget(options), None) };
        let (add, spills, driver) = (add_kernel(&device).unwrap(), options.contains("spill"), fails.then_some(&driver as _));
        let setup = Setup { device: &device, add: &add, spills, host_budget, streams, scale: 1, driver };
        windows::run_in_tiers(setup, Tiers { mapped: Some(&path), most_host_bytes }, steps);
        drop((add, device));
        assert_clean(&sim);
        assert!(files.open_files().is_empty() && std::fs::read(path).unwrap() == bytes);
    }

    #[test]
    fn allocations_follow_the_model(options in allocation_options(), is_cpu: bool, steps in model::steps(250)) {
        let (sim, files) = (Sim::new(), Files::new());
        let (device, failing) = (open(&sim, is_cpu, &files.options(options)), Failing(sim.clone(), ErrorKind::Driver));
        let driver = FailingFiles(&files, (!is_cpu).then_some(&failing as &dyn Faulty));
        model::run_with_failures(&device, &add_kernel(&device).unwrap(), steps, Some(&driver));
        drop(device);
        assert_clean(&sim);
    }
}

#[test]
fn threads_share_a_folder() {
    for is_cpu in [false, true] {
        let (sim, files) = (Sim::new(), Files::new());
        let options = files.options("budget=12KiB,spill=on,spill-dir=FOLDER,host-budget=6KiB");
        let device = open(&sim, is_cpu, &options);
        stress::run_keeping(&device, rounds(400), 20);
        let stats = device.stats();
        assert!(
            stats.file_read_bytes > 0 && stats.host_bytes - stats.staging_bytes <= 6 << 10,
            "{stats:?}"
        );
        drop(device);
        assert_clean(&sim);
    }
}
