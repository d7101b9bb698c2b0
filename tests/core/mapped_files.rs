//! `map_file`: when a file is read, and what happens if it changes.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use vaddr::{Access, Arg, Device, ErrorKind, Stream};
use vaddr_testkit::Sim;

use crate::common::files::{Files, contents};
use crate::common::{add_kernel, assert_refused, items};

const LEN: usize = 1 << 20;

fn streams(options: &str) -> [Stream; 2] {
    let devices =
        [Device::open(&format!("cpu,pointers=pseudo,{options}")), Sim::new().open(options)];
    devices.map(|device| device.unwrap().stream().unwrap())
}

/// Reads some bytes after they have been on the device.
fn through_device(stream: &Stream, start: vaddr::VPtr<u8>, len: usize) -> vaddr::Result<Vec<u8>> {
    let _pinned = stream.pin(start, len, Access::Read)?;
    stream.read_vec(start, len)
}

#[test]
fn a_bad_file_or_part_is_refused_by_name() {
    let (files, device) = (Files::new(), Device::open("cpu").unwrap());
    let path = files.create("short", &[1; 10]);
    let map = |path: &Path, offset, len_bytes| device.map_file_raw(path, offset, len_bytes);
    assert_refused(map(&files.path().join("gone"), 0, 1), ErrorKind::Io, "gone: No such file");
    assert_refused(map(files.path(), 0, 1), ErrorKind::InvalidInput, "not a regular file");
    assert_refused(
        map(Path::new("/dev/zero"), 0, 1),
        ErrorKind::InvalidInput,
        "not a regular file",
    );
    for (offset, len_bytes) in [(0, 11), (10, 1), (11, 0), (u64::MAX, 2)] {
        assert_refused(
            map(&path, offset, len_bytes),
            ErrorKind::InvalidInput,
            "short: it has only 10 bytes",
        );
    }
    device.free(map(&path, 10, 0).unwrap()).unwrap();
    assert_eq!((device.stats().live_allocations, files.open_files().len()), (0, 0));
}

#[test]
fn real_pointers_get_all_bytes_at_once() {
    let (files, bytes) = (Files::new(), contents(5 * LEN + 7));
    let path = files.create("weights", &bytes);
    let x = Device::open("cpu").unwrap().map_file::<u8>(&path, 7, 5 * LEN).unwrap();
    fs::write(&path, b"").unwrap();
    // SAFETY: the range is this long, and no work is queued.
    let seen = unsafe { std::slice::from_raw_parts(x.addr().get() as *const u8, 5 * LEN) };
    assert!(seen == &bytes[7..]);

    let (device, path) =
        (Device::open("cpu,budget=1MiB").unwrap(), files.create("weights", &bytes));
    assert_refused(device.map_file_raw(path, 0, 2 << 20), ErrorKind::OutOfMemory, "weights");
    assert_eq!(device.stats().live_allocations, 0);
}

#[test]
fn only_the_bytes_that_are_used_are_read() {
    let files = Files::new();
    let file = File::create(files.path().join("sparse")).unwrap();
    file.write_all_at(&contents(9000), 1 << 39).unwrap();
    for stream in
        ["budget=1MiB", "budget=1MiB,spill=on,host-budget=0"].into_iter().flat_map(streams)
    {
        let device = stream.device();
        let x = device.map_file::<u8>(files.path().join("sparse"), 1, (1 << 39) + 8999).unwrap();
        let stats = device.stats();
        assert_eq!([stats.file_read_bytes, stats.reserved_bytes, stats.host_bytes], [0; 3]);
        assert_eq!([stats.mapped_bytes, stats.absent_bytes], [x.len() as u64; 2]);
        assert_eq!(stream.read_vec(&x + ((1 << 39) - 2), 3).unwrap(), [0, 0, 1]);
        assert_eq!(through_device(&stream, &x + (1 << 39), 5000).unwrap(), contents(5001)[1..]);
        assert_eq!(device.stats().file_read_bytes, 3 + 5000);
        // The file takes none of the budgets.
        assert_eq!(stream.read_vec(&stream.upload(&[5u8; 500_000]).unwrap() + 9, 1).unwrap(), [5]);
        assert_refused(
            stream.pin(&x, 2 << 20, Access::Read),
            ErrorKind::OutOfMemory,
            "mapped files",
        );
    }
}

#[test]
fn clean_parts_are_dropped_and_read_again_whatever_the_windows() {
    let (files, bytes) = (Files::new(), contents(4 * LEN));
    let path = files.create("weights", &bytes);
    for stream in streams("budget=512KiB,spill=on,host-budget=0") {
        let x = stream.device().map_file::<u8>(&path, 0, bytes.len()).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (start, len) = (random.usize(..bytes.len() - 150_000), random.usize(1..150_000));
            assert!(through_device(&stream, &x + start, len).unwrap() == bytes[start..][..len]);
        }
        let stats = stream.device().stats();
        assert!(
            stats.spilled_bytes == 0 && stats.file_read_bytes > 2 * bytes.len() as u64,
            "{stats:?}"
        );
    }
}

/// A decoder reads one row of its token table, then its layers, and then the whole table.
#[test]
fn a_table_that_was_merged_is_not_taken_for_dead() {
    const LAYER: usize = 128 << 10;
    const TABLE: usize = 17 * LAYER;
    let (files, bytes) = (Files::new(), contents(TABLE + 18 * LAYER));
    let path = files.create("weights", &bytes);
    for stream in streams("budget=4MiB,spill=on") {
        let x = stream.device().map_file::<u8>(&path, 0, bytes.len()).unwrap();
        let pass = |row: usize| {
            let layers = (0..18).map(|layer| (TABLE + layer * LAYER, LAYER));
            let all = [(row * 4096, 4096)].into_iter().chain(layers).chain([(0, TABLE)]);
            all.for_each(|(start, len)| drop(stream.pin(&x + start, len, Access::Read).unwrap()));
            stream.device().stats().restored_bytes
        };
        let restored = Vec::from_iter((0..20).map(pass));
        let per_pass = (restored[19] - restored[9]) / 10;
        assert!(per_pass < TABLE as u64 / 2, "{per_pass} on {}", stream.device());
    }
}

#[test]
fn a_write_that_has_no_room_is_refused_whole() {
    let (files, bytes) = (Files::new(), contents(4 * LEN));
    let path = files.create("weights", &bytes);
    for stream in streams("budget=1MiB,spill=on,host-budget=1MiB") {
        let x = stream.device().map_file::<u8>(&path, 0, bytes.len()).unwrap();
        assert_refused(stream.fill(&x, 1, 3 * LEN), ErrorKind::OutOfMemory, "host-budget");
        assert!(stream.read_vec(&x, bytes.len()).unwrap() == bytes);
    }
}

#[test]
fn a_changed_file_is_an_error_that_names_it() {
    let bytes = contents(LEN);
    let changes: [fn(&File); 4] = [
        |file| file.set_len(1000).unwrap(),
        |file| file.write_all_at(&[0], LEN as u64).unwrap(),
        |file| file.write_all_at(&[0xee; 10], 500_000).unwrap(),
        |file| {
            let modified = file.metadata().unwrap().modified().unwrap();
            file.write_all_at(&[0xee; 10], 500_000)
                .and_then(|()| file.set_modified(modified))
                .unwrap();
        },
    ];
    for change in changes {
        for stream in ["", "budget=256KiB,spill=on"].into_iter().flat_map(streams) {
            // The file is new, so the change may fall in the same tick of its clock.
            let files = Files::new();
            let path = files.path().join("weights");
            fs::write(&path, &bytes).unwrap();
            let (x, add) = (
                stream.device().map_file::<u8>(&path, 0, LEN).unwrap(),
                add_kernel(stream.device()).unwrap(),
            );
            // SAFETY: there is a byte for each work-item.
            let add_to = |start| unsafe {
                stream.launch(&add, items(100), (1u8, Arg::writes(&x + start, 100)))
            };
            add_to(0).unwrap();
            change(&File::options().write(true).open(&path).unwrap());

            let cause = "weights: it has been shortened or changed";
            assert_refused(stream.read_vec(&x + 500_000, 10), ErrorKind::Io, cause);
            assert_refused(add_to(500_000), ErrorKind::Io, cause);
            assert_refused(through_device(&stream, &x + 50, 100), ErrorKind::Io, cause);
            assert_eq!(stream.read_vec(&x + 98, 2).unwrap(), [99, 100]);
            stream.write(&x + 600_000, &[4; 100]).and_then(|()| add_to(600_000)).unwrap();
            assert_eq!(stream.get(&x + 600_000).unwrap(), 5);
        }
    }
}

#[test]
fn a_file_may_be_renamed_replaced_or_deleted() {
    let (files, bytes) = (Files::new(), contents(LEN));
    let changes: [fn(&Path); 4] = [
        |path| fs::rename(path, path.with_extension("old")).unwrap(),
        |path| fs::remove_file(path).unwrap(),
        |path| fs::set_permissions(path, Permissions::from_mode(0o700)).unwrap(),
        |path| {
            let new = path.with_extension("new");
            fs::write(&new, b"other").and_then(|()| fs::rename(new, path)).unwrap();
        },
    ];
    let [stream, _] = streams("");
    for (number, change) in changes.into_iter().enumerate() {
        let path = files.path().join(number.to_string());
        fs::write(&path, &bytes).unwrap();
        let x = stream.device().map_file::<u8>(&path, 0, LEN).unwrap();
        change(&path);
        for _ in 0..2 {
            assert!(stream.read_vec(&x, LEN).unwrap() == bytes, "change {number}");
        }
    }
}

#[test]
fn the_ranges_of_one_file_share_a_descriptor() {
    let (files, bytes, [stream, _]) = (Files::new(), contents(5000), streams(""));
    let path = files.create("weights", &bytes);
    let map = |offset| stream.device().map_file::<u8>(&path, offset, 1).unwrap();
    let ranges = Vec::from_iter((0..5000).map(map));
    assert_eq!(Vec::from_iter(ranges.iter().map(|x| stream.get(x).unwrap())), bytes);
    assert_eq!(files.open_files().len(), 1);
}

#[test]
fn each_window_of_a_call_is_cut_out() {
    let files = Files::new();
    let path = files.create("weights", &contents(8 * LEN));
    for stream in ["", "budget=2MiB,spill=on,max-buffer=1MiB"].into_iter().flat_map(streams) {
        let x = stream.device().map_file::<u8>(&path, 0, 8 * LEN).unwrap();
        let run = |_: &vaddr::Grid, _: *const u8, _: *const u8, _: *const u8, _: *const u8| {};
        let kernel = stream.device().host_kernel("four", run).unwrap();
        // SAFETY: the kernel touches nothing.
        unsafe {
            stream.launch(&kernel, 1, [0, 1, 2, 3].map(|it| Arg::reads(&x + it * 9000, 9000)))
        }
        .unwrap();
        assert_eq!(stream.device().stats().file_read_bytes, 4 * 9000);
    }
}

#[test]
fn a_prefetch_reads_only_its_region() {
    let files = Files::new();
    let path = files.create("weights", &contents(LEN));
    for stream in streams("budget=2MiB,spill=on") {
        let x = stream.device().map_file::<u8>(&path, 0, LEN).unwrap();
        stream.device().set_region(&x + 1000, 5000, None).unwrap();
        [500_000, 2000].into_iter().for_each(|at| stream.prefetch(&x + at).unwrap());
        stream.sync().unwrap();
        assert_eq!(stream.device().stats().file_read_bytes, 5000);
    }
}

#[test]
fn without_spilling_resident_parts_outlast_a_change_and_a_compaction() {
    let (files, bytes, part) = (Files::new(), contents(LEN), 20_000);
    for stream in streams("budget=2MiB") {
        let (device, path) = (stream.device(), files.create("weights", &bytes));
        let x = device.map_file::<u8>(&path, 0, LEN).unwrap();
        let starts = (0..40).map(|number| number * (part + 1000));
        let between = Vec::from_iter(starts.clone().map(|start| {
            through_device(&stream, &x + start, part).unwrap();
            device.allocate::<u8>(part).unwrap()
        }));
        drop(between);
        fs::write(&path, b"").unwrap();
        device.set_budget(device.stats().reserved_bytes).unwrap();
        assert!(device.compact(u64::MAX).unwrap() > 0);
        for start in starts {
            assert!(stream.read_vec(&x + start, part).unwrap() == bytes[start..][..part]);
        }
    }
}

#[test]
fn a_column_needs_no_room_for_the_bytes_between_its_rows() {
    let (files, bytes) = (Files::new(), contents(64 * LEN));
    let path = files.create("matrix", &bytes);
    let rows = |dst_pitch_bytes, src_pitch_bytes| vaddr::Rows {
        width_bytes: 4,
        height: 8,
        dst_pitch_bytes,
        src_pitch_bytes,
    };
    for stream in streams("budget=24MiB") {
        let matrix = stream.device().map_file::<u8>(&path, 0, bytes.len()).unwrap();
        let column = stream.allocate::<u8>(32).unwrap();
        stream.copy_2d(&column, &matrix, rows(4, 8 << 20)).unwrap();
        let expected = Vec::from_iter(bytes.chunks(8 << 20).flat_map(|row| row[..4].to_vec()));
        assert_eq!(stream.read_vec(&column, 32).unwrap(), expected);
        stream.write_2d(&matrix + 4, &[9; 32], rows(8 << 20, 4)).unwrap();
        assert_eq!(
            stream.read_vec(&matrix + (56 << 20), 8).unwrap(),
            [&expected[28..], &[9; 4]].concat()
        );
        stream.device().allocate::<u8>(12 << 20).unwrap();
    }
}
