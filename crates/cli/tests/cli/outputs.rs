//! The command never harms a user's files.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::caffe::{command, job, run};
use crate::{LOG, assert_fails, stdout};

const DATA_NET: &str = "
    layer { type: 'ImageData' top: 'x' image_data_param { source: 'list' } transform_param { mean_file: 'mean' } }
    layer { type: 'Data' top: 'y' data_param { source: 'made' batch_size: 1 } }";

/// LeNet's files, with a list, a database, a mean, a log and a snapshot.
fn files() -> TempDir {
    let job = job("max_iter: 1 snapshot_prefix: 'run'");
    for (name, text) in
        [("a.pgm", "P2 1 1 255 7\n"), ("list", "a.pgm 1\n"), ("log", LOG), ("data", DATA_NET)]
    {
        fs::write(job.path().join(name), text).unwrap();
    }
    stdout(run(&job, "convert . list made --mean mean"));
    stdout(run(&job, "train --solver long.prototxt"));
    job
}

/// Every path under `folder`, with the bytes of the files.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let mut all = BTreeMap::new();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        let kind = entry.file_type().unwrap();
        all.insert(entry.path(), kind.is_file().then(|| fs::read(entry.path()).unwrap()));
        if kind.is_dir() {
            all.append(&mut contents(&entry.path()));
        }
    }
    all
}

#[track_caller]
fn assert_fails_and_changes_nothing(job: &TempDir, words: &str, naming: &str) {
    let before = contents(job.path());
    assert_fails(run(job, words), 1, naming);
    assert!(contents(job.path()) == before, "{words}");
}

fn hidden(folder: &Path) -> Vec<PathBuf> {
    let is_hidden = |path: &PathBuf| path.file_name().unwrap().as_bytes().starts_with(b".");
    contents(folder).into_keys().filter(is_hidden).collect()
}

#[test]
fn no_output_may_be_an_input_under_any_name() {
    let job = files();
    let test = "test --model net.prototxt --weights weights.caffemodel --input input";
    let data = "time --model data --iterations 1";
    let train = "train --solver long.prototxt --snapshot run_iter_1.solverstate";
    let state =
        ["long.prototxt", "net.prototxt", "run_iter_1.solverstate", "run_iter_1.caffemodel"];
    let cases: [(String, &str, &[&str]); 9] = [
        ("convert . list db --mean @".into(), "link", &["list", "a.pgm"]),
        ("replay log --device cpu --html @".into(), "link", &["log"]),
        ("replay log --device cpu,report=@".into(), "link", &["log"]),
        (format!("{test} --dump out"), "out/ip2.npy", &["net.prototxt", "input/label.npy"]),
        (format!("{test} --device cpu,log=@"), "link", &["weights.caffemodel"]),
        (format!("{data} --device cpu,log=@"), "link", &["list", "a.pgm", "mean", "made/data.mdb"]),
        (format!("{train} --dump out"), "out/ip2.1.npy", &state),
        (format!("{train} --device cpu,report=@"), "link", &state),
        ("train --solver long.prototxt".into(), "run_iter_1.solverstate", &["net.prototxt"]),
    ];
    fs::create_dir(job.path().join("out")).unwrap();
    for (words, link, inputs) in cases {
        let refused = |name: &str| {
            assert_fails_and_changes_nothing(
                &job,
                &words.replace('@', name),
                "would be overwritten",
            );
        };
        for input in inputs {
            for make in [symlink::<PathBuf, PathBuf>, fs::hard_link] {
                let _ = fs::remove_file(job.path().join(link));
                make(job.path().join(input), job.path().join(link)).unwrap();
                refused(link);
            }
            if words.contains('@') {
                refused(&format!("./missing/../{input}"));
            }
        }
        fs::remove_file(job.path().join(link)).unwrap();
    }
    assert_fails_and_changes_nothing(&job, &format!("{test} --dump input/"), "input/data.npy");
    let log = File::open(job.path().join("log")).unwrap();
    let redirected = command(&job, "replay - --device cpu --html log").stdin(log).output();
    assert_fails(redirected.unwrap(), 1, "would be overwritten");
}

#[test]
fn an_output_that_cannot_be_written_is_refused_before_the_work() {
    let job = files();
    let solver = "net: 'net.prototxt' lr_policy: 'fixed' max_iter: 999999999 solver_mode: CPU";
    fs::write(job.path().join("endless"), solver).unwrap();
    fs::create_dir_all(job.path().join("out/ip2.1.npy")).unwrap();
    fs::create_dir(job.path().join("out/ip2.npy")).unwrap();
    fs::set_permissions(job.path().join("mean"), PermissionsExt::from_mode(0o444)).unwrap();
    // The conversion would fail on this image, were it to begin.
    fs::write(job.path().join("a.pgm"), "broken").unwrap();
    let test = "test --model net.prototxt --weights weights.caffemodel --iterations 999999999";
    for (words, naming) in [
        ("train --solver endless --dump out", "is a folder"),
        (&format!("{test} --dump out"), "is a folder"),
        (&format!("{test} --dump new/{}", "n".repeat(300)), "too long"),
        ("convert . list db --mean out", "is a folder"),
        ("convert . list db --mean mean", "read-only"),
        ("convert . list db --mean log/mean", "cannot write in log"),
        ("convert . list db --mean db", "collides"),
        ("convert . list db --mean db/data.mdb", "collides"),
        ("convert . list out", "exists already"),
        ("replay log --device cpu,log=page --html page", "collides"),
    ] {
        assert_fails_and_changes_nothing(&job, words, naming);
    }
    fs::create_dir(job.path().join("endless_iter_999999999.solverstate")).unwrap();
    assert_fails_and_changes_nothing(&job, "train --solver endless", "is a folder");
}

#[test]
fn a_command_that_fails_late_replaces_nothing() {
    let job = files();
    fs::write(job.path().join("bad"), "a.pgm 0\nlog 1\n").unwrap();
    assert_fails_and_changes_nothing(&job, "convert . bad new/db --mean mean", "bad:2");
    assert_fails_and_changes_nothing(&job, "replay list --device cpu --html mean", "no header");

    // The limit on a file's size lets the first blobs through, and then ends the command.
    let test = "test --model net.prototxt --weights weights.caffemodel --dump forward";
    let before = contents(job.path());
    let script = format!("trap '' XFSZ; ulimit -f 32; exec {} {test}", env!("CARGO_BIN_EXE_vaddr"));
    let limited = Command::new("sh").args(["-c", &script]).current_dir(&job).output();
    assert_fails(limited.unwrap(), 1, "forward/conv1.npy");
    assert!(contents(job.path()) == before);
}

#[test]
fn an_output_keeps_its_link_and_its_permissions_and_may_be_a_pipe() {
    let job = files();
    let [mean, link] = ["mean", "link"].map(|name| job.path().join(name));
    symlink("mean", &link).unwrap();
    fs::set_permissions(&mean, PermissionsExt::from_mode(0o640)).unwrap();
    fs::write(job.path().join("a.pgm"), "P2 1 1 255 9\n").unwrap();
    stdout(run(&job, "convert . list db --mean link"));
    assert!(link.is_symlink() && fs::read(&mean).unwrap().ends_with(&9f32.to_le_bytes()));
    assert_eq!(mean.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    stdout(run(&job, "convert . list new/db --mean new/db/mean"));
    assert_eq!(fs::read(job.path().join("new/db/mean")).unwrap(), fs::read(mean).unwrap());
    assert!(stdout(run(&job, "replay log --device cpu --html /dev/stdout")).contains("<svg"));
}

/// A conversion that has begun to write, and waits for its image on standard input. The shell runs `setup` first.
fn stalled_conversion(job: &TempDir, setup: &str) -> Child {
    fs::write(job.path().join("labels"), [0, 0, 8, 1, 0, 0, 0, 1, 0]).unwrap();
    let script =
        format!("{setup}; exec {} convert /dev/stdin labels db", env!("CARGO_BIN_EXE_vaddr"));
    let mut shell = Command::new("env");
    shell.args(["--default-signal", "sh", "-c", &script]).current_dir(job);
    let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let header = [0, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1];
    child.stdin.as_mut().unwrap().write_all(&header).unwrap();
    let has_draft = |entry: std::io::Result<fs::DirEntry>| {
        entry.unwrap().path().join("new/db/data.mdb").metadata().is_ok_and(|it| it.len() > 0)
    };
    let start = Instant::now();
    while !job.path().read_dir().unwrap().any(has_draft) {
        assert!(start.elapsed() < Duration::from_secs(60), "the conversion did not begin");
        std::thread::sleep(Duration::from_millis(10));
    }
    child
}

fn send(signal: i32, child: &Child) {
    let script = format!("kill -{signal} {}", child.id());
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
}

fn end_with(signal: i32, mut child: Child) {
    let _open_until_the_end = child.stdin.take();
    send(signal, &child);
    assert_eq!(child.wait().unwrap().signal(), Some(signal));
}

#[test]
fn a_signal_removes_the_unfinished_database_unless_it_is_ignored() {
    let job = TempDir::new().unwrap();
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1] {
        end_with(signal, stalled_conversion(&job, "ulimit -c 0"));
        assert_eq!(Vec::from_iter(contents(job.path()).into_keys()), [job.path().join("labels")]);
    }
    let mut child = stalled_conversion(&job, "trap '' HUP");
    send(libc::SIGHUP, &child);
    child.stdin.take().unwrap().write_all(&[5]).unwrap();
    assert_eq!(stdout(child.wait_with_output().unwrap()), "db: 1 records\n");
}

#[test]
fn a_later_command_removes_what_a_killed_one_left_and_nothing_else() {
    for later in ["train --solver long.prototxt", "convert . list db/first"] {
        let job = files();
        let child = stalled_conversion(&job, "true");
        let [left] = &hidden(job.path())[..] else { panic!("there is not one hidden folder") };
        let mut similar = left.clone().into_os_string().into_string().unwrap();
        let other_digit = if similar.pop() == Some('0') { '1' } else { '0' };
        fs::create_dir(format!("{similar}{other_digit}")).unwrap();
        fs::create_dir(job.path().join(".vaddr-a1B2c3")).unwrap();
        fs::write(job.path().join(".vaddr-config"), "mine").unwrap();

        let mut expected = hidden(job.path());
        stdout(run(&job, later));
        assert_eq!(hidden(job.path()), expected);
        end_with(libc::SIGKILL, child);
        stdout(run(&job, &later.replace("first", "second")));
        expected.retain(|path| path != left);
        assert_eq!(expected.len(), 3);
        assert_eq!(hidden(job.path()), expected);
    }
}

#[test]
fn names_on_the_command_line_need_not_be_utf_8() {
    let job = job("max_iter: 1");
    let run = |words: &[u8]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_vaddr"));
        command.args(words.split(|&byte| byte == b' ').map(OsStr::from_bytes));
        let output = command.current_dir(&job).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    };
    let path = |name| job.path().join(OsStr::from_bytes(name));
    fs::rename(path(b"long.prototxt"), path(b"\xe9.prototxt")).unwrap();
    assert_eq!(run(b"train -solver=\xe9.prototxt"), b"weights: \xe9_iter_1.caffemodel\n");
    fs::rename(path(b"\xe9_iter_1.solverstate"), path(b"state")).unwrap();
    run(b"train -solver \xe9.prototxt -snapshot state -dump \xe8");
    run(b"test -model net.prototxt -weights weights.caffemodel,\xe9_iter_1.caffemodel -dump \xe8");
    assert!(path(b"\xe8/ip2.1.npy").exists() && path(b"\xe8/ip2.npy").exists());
}
