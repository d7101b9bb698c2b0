//! Calls that run by parts: they are refused whole, and a later failure spares the bytes that they do not name.

use vaddr::{Access, Allocation, Device, ErrorKind, Group, Reduce, Rows, Stream};
use vaddr_testkit::Sim;

use crate::common::assert_refused;
use crate::ranges::{MIB, Rig};

const WIDTH: usize = 64 << 10;
const HEIGHT: usize = 40;

/// The left half of each row, from dense rows.
const LEFT: Rows = Rows {
    width_bytes: WIDTH as u64,
    height: HEIGHT as u64,
    dst_pitch_bytes: 2 * WIDTH as u64,
    src_pitch_bytes: WIDTH as u64,
};

fn fill_right_halves(stream: &Stream, image: &Allocation<u8>) {
    (0..HEIGHT).for_each(|row| stream.fill(image + (2 * row + 1) * WIDTH, 7, WIDTH).unwrap());
}

fn image_with(left: u8) -> Vec<u8> {
    [vec![left; WIDTH], vec![7; WIDTH]].concat().repeat(HEIGHT)
}

#[test]
fn rows_that_do_not_fit_are_refused_and_change_nothing() {
    let sim = |options| Sim::new().open(options);
    let tight = "budget=1MiB,spill=on,host-budget=3MiB";
    for device in [sim("budget=4MiB"), sim(tight), Device::open("cpu,budget=4MiB")] {
        let device = device.unwrap();
        let [stream, other] = [(); 2].map(|()| device.stream().unwrap());
        let [image, zeros] = [(); 2].map(|()| device.reserve(2 * WIDTH * HEIGHT).unwrap());
        fill_right_halves(&stream, &image);
        let live_bytes = device.stats().live_bytes;
        let written = stream.write_2d(&image, &vec![1; WIDTH * HEIGHT], LEFT);
        for call in [written, stream.copy_2d(&image, &zeros, LEFT)] {
            assert_refused(call, ErrorKind::OutOfMemory, "budget");
        }
        stream.sync().unwrap();
        assert_eq!(device.stats().live_bytes, live_bytes);
        assert!(other.read_vec(&image, image.len()).unwrap() == image_with(0));
    }
}

#[test]
fn both_budgets_can_be_filled_to_the_last_byte_and_stay_usable() {
    let rig = Rig::new("budget=1MiB,spill=on,host-budget=2000000");
    let (len, stream) = (MIB + 2_000_000, &rig.stream);
    let flat = rig.reserve(len + 1);
    assert_refused(stream.fill(&flat, 1, len + 1), ErrorKind::OutOfMemory, "host-budget");
    assert_eq!(rig.device.stats().live_bytes, 0);

    let mut expected = Vec::from_iter((0..len).map(|at| (at % 251) as u8));
    stream.write(&flat, &expected).unwrap();
    // The host can take no victim now, so these are done where the bytes lie.
    stream.copy(&flat + 5, &flat, len - 5).unwrap();
    expected.copy_within(..len - 5, 5);
    stream.fill_bytes((&flat + 1000).addr(), &[1, 2, 3], 2_400_000).unwrap();
    expected[1000..][..2_400_000].copy_from_slice(&[1, 2, 3].repeat(800_000));
    stream.sync().unwrap();
    assert!(rig.device.stream().unwrap().read_vec(&flat, len).unwrap() == expected);
    let stats = rig.device.stats();
    assert!(stats.host_bytes <= 2_000_000 && stats.peak_reserved_bytes <= MIB as u64, "{stats:?}");
}

#[test]
fn a_pin_that_takes_the_whole_device_stops_no_transfer() {
    let rig = Rig::new("budget=1MiB,spill=on");
    let (flat, ballast) = (rig.reserve(4 * MIB), rig.device.allocate::<u8>(MIB).unwrap());
    rig.stream.fill(&flat, 1, MIB).unwrap();
    let pinned = rig.stream.pin(&ballast, MIB, Access::Write).unwrap();
    rig.stream.fill(&flat + MIB / 2, 2, MIB).unwrap();
    rig.stream.copy(&flat + 2 * MIB, &flat, 2 * MIB).unwrap();
    let half = [1, 2, 2, 0].map(|value| vec![value; MIB / 2]).concat();
    assert!(rig.stream.read_vec(&flat, 4 * MIB).unwrap() == half.repeat(2));
    drop(pinned);
    rig.touch(&flat, 2 * MIB, 1).unwrap();
    assert_eq!(rig.stream.read_vec(&flat + 2 * MIB, 2).unwrap(), [2, 1]);
}

#[test]
fn damage_is_neither_hidden_nor_kept_by_a_transfer_on_the_host() {
    let rig = Rig::new("budget=1MiB,spill=on");
    let (flat, ballast) = (rig.reserve(MIB), rig.device.allocate::<u8>(MIB).unwrap());
    rig.stream.fill(&flat, 1, 1000).and_then(|()| rig.stream.sync()).unwrap();
    rig.sim.fail_next_command_later();
    assert!(rig.stream.fill(&flat, 2, 100).and_then(|()| rig.stream.sync()).is_err());
    let (_pinned, other) =
        (rig.stream.pin(&ballast, MIB, Access::Write).unwrap(), rig.device.stream().unwrap());
    assert_refused(other.get(&flat + 99), ErrorKind::Execution, "another stream");
    other.write(&flat, &[3; 100]).unwrap();
    assert_eq!(rig.device.stream().unwrap().read_vec(&flat + 99, 2).unwrap(), [3, 1]);
}

#[test]
fn failed_rows_damage_only_themselves() {
    let mut broken = 0;
    // Rows in a range go one by one, and those in an allocation are one command.
    for (is_range, skipped) in [(true, Some(30)), (true, None), (false, None)] {
        let rig = Rig::new("");
        let (len, other) = (2 * WIDTH * HEIGHT, rig.device.stream().unwrap());
        let image = if is_range { rig.reserve(len) } else { rig.device.allocate(len).unwrap() };
        let source = rig.stream.upload(&vec![1; WIDTH * HEIGHT]).unwrap();
        rig.stream.write_2d(&image, &vec![0; WIDTH * HEIGHT], LEFT).unwrap();
        fill_right_halves(&rig.stream, &image);
        rig.stream.sync().unwrap();
        match skipped {
            Some(skipped) => rig.sim.fail_call(skipped, ErrorKind::Driver),
            None => rig.sim.fail_next_command_later(),
        }
        rig.stream.copy_2d(&image, &source, LEFT).unwrap();
        assert_refused(rig.stream.sync(), ErrorKind::Execution, "");
        for row in 0..HEIGHT {
            let left = rig.device.stream().unwrap().get(&image + 2 * row * WIDTH);
            assert!(left.as_ref().is_ok_and(|&byte| byte == 1) || left.is_err());
            broken += usize::from(left.is_err());
            assert!(other.read_vec(&image + (2 * row + 1) * WIDTH, WIDTH).unwrap() == [7; WIDTH]);
        }
        other.copy_2d(&image, &source, LEFT).unwrap();
        assert!(other.read_vec(&image, len).unwrap() == image_with(1));
    }
    assert!(broken >= 3, "{broken}");
}

#[test]
fn a_collective_on_full_budgets_is_refused_or_whole() {
    const LEN: usize = 3 * MIB / 4;
    let mut outcomes = [0, 0];
    for host_budget in (0..12).map(|step| 2 * MIB + step * 40_000) {
        let options = format!("budget=1MiB,spill=on,host-budget={host_budget}");
        let streams = [(); 2].map(|()| Sim::new().open(&options).unwrap().stream().unwrap());
        let flats = streams.each_ref().map(|stream| stream.device().reserve::<u32>(LEN).unwrap());
        streams.iter().zip(&flats).for_each(|(stream, flat)| stream.fill(flat, 3, LEN).unwrap());
        let summed = Group::new(&streams).unwrap().all_reduce(&flats.each_ref(), LEN, Reduce::Sum);
        let expected = if summed.is_ok() { 6 } else { 3 };
        outcomes[usize::from(summed.is_ok())] += 1;
        for (stream, flat) in streams.iter().zip(&flats) {
            assert!(stream.read_vec(flat, LEN).unwrap() == vec![expected; LEN], "{summed:?}");
        }
    }
    assert!(outcomes[0] > 0 && outcomes[1] > 0, "{outcomes:?}");
}
