//! Importing and exporting descriptors.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use vaddr::job::{JobBuilder, Profile};
use vaddr::{Access, Device, ErrorKind, External, Result, VAddr, dmabuf};

use crate::common::assert_refused;
use crate::{MIB, alone, on_each_source};

pub fn import(device: &Device, fd: impl AsFd) -> Result<VAddr> {
    // SAFETY: the descriptor is open, and no test shrinks its file or uses it from two sides at once.
    unsafe { device.adopt(External::Descriptor(fd.as_fd().as_raw_fd())) }
}

/// Reads as another process would.
fn peek(fd: BorrowedFd<'_>, offset: u64, len: usize) -> Vec<u8> {
    // SAFETY: nothing writes meanwhile.
    unsafe { memmap2::Mmap::map(&fd) }.unwrap()[offset as usize..][..len].to_vec()
}

#[test]
fn an_export_shows_queued_writes_and_outlives_its_allocation() {
    on_each_source(|open| {
        let stream = open("").unwrap().stream().unwrap();
        let (_neighbour, x) = (stream.upload(&[1u8]).unwrap(), stream.allocate(4 * MIB).unwrap());
        stream.device().stream().unwrap().fill(&x, 7u8, x.len()).unwrap();
        let export = dmabuf::export(&stream, &x + (4 * MIB - 3), 3, Access::Read).unwrap();
        assert_eq!(peek(export.as_fd(), export.offset(), 4), [7, 7, 7, 0]);
        drop(x);
        let _successor = stream.upload(&vec![9u8; 4 * MIB]).unwrap();
        stream.device().compact(u64::MAX).unwrap();
        assert_eq!(peek(export.as_fd(), export.offset(), 3), [7; 3]);
        let flags = rustix::io::fcntl_getfd(&export).unwrap();
        assert!(flags.contains(rustix::io::FdFlags::CLOEXEC));
        assert!(rustix::fs::ftruncate(&export, 0).is_err(), "a borrower shrank it");
    });
}

#[test]
fn a_frame_of_one_device_is_imported_by_another() {
    on_each_source(|open| {
        let [camera, user] = [(); 2].map(|()| open("").unwrap().stream().unwrap());
        let frame = dmabuf::create(camera.device(), 2 * 65_536).unwrap();
        let [ours, theirs] = [&user, &camera].map(|side| import(side.device(), &frame).unwrap());
        drop(frame);
        camera.write(theirs + 5000, &[1, 2, 3]).unwrap();
        let copy = user.allocate::<u8>(4).unwrap();
        user.copy(&copy, ours + 4999, 4).unwrap();
        assert_eq!(user.read_vec(&copy, 4).unwrap(), [0, 1, 2, 3]);
        assert_refused(user.get(ours + 2 * 65_536), ErrorKind::OutOfBounds, "131072 bytes");

        let mut builder = JobBuilder::new(Profile::VISCONTI);
        builder.range(&copy, 4, Access::Write);
        builder.range(ours + 5000, 3, Access::Read);
        let job = builder.lower(&user).unwrap();
        user.device().free(ours).unwrap();
        let (encoded, fds) = (job.encode().unwrap(), dmabuf::descriptors(&job).unwrap());
        let entry = |fd: BorrowedFd<'_>, direction| [fd.as_raw_fd(), 0, direction];
        let table = [entry(fds[0], 2), entry(fds[1], 1)].concat();
        assert_eq!(encoded.table, table.into_iter().flat_map(i32::to_le_bytes).collect::<Vec<_>>());
        assert_eq!(encoded.addresses, [0, 5000 << 4 | 1]);
        assert_eq!(peek(fds[1], 5000, 3), [1, 2, 3]);
    });
}

#[test]
fn memory_never_gets_two_addresses() {
    on_each_source(|open| {
        let stream = open("").unwrap().stream().unwrap();
        let (device, x) = (stream.device(), stream.upload(&[1u8]).unwrap());
        let own = dmabuf::export(&stream, &x, 1, Access::Read).unwrap();
        assert_refused(import(device, own), ErrorKind::InvalidInput, "already has an address");
        let frame = dmabuf::create(device, 1).unwrap();
        let first = import(device, &frame).unwrap();
        let again = import(device, frame.try_clone().unwrap());
        assert_refused(again, ErrorKind::InvalidInput, "already has an address");
        stream.set(first, 5).unwrap();
        device.free(first).unwrap();
        assert_eq!(stream.get(import(device, &frame).unwrap()).unwrap(), 5);
    });
}

#[test]
fn a_descriptor_allows_only_what_it_was_opened_for() {
    alone(|| {
        let stream = Device::open("dmabuf").unwrap().stream().unwrap();
        let (device, file) = (stream.device(), tempfile::NamedTempFile::new().unwrap());
        assert_refused(import(device, &file), ErrorKind::InvalidInput, "empty");
        std::fs::write(&file, [1, 2, 3]).unwrap();

        let read_only = import(device, File::open(&file).unwrap()).unwrap();
        assert_refused(stream.set(read_only, 9), ErrorKind::Unsupported, "read-only");
        assert_eq!(stream.read_vec(read_only, 3).unwrap(), [1, 2, 3]);
        device.free(read_only).unwrap();

        let unmappable = import(device, File::options().write(true).open(&file).unwrap()).unwrap();
        assert_refused(stream.get(unmappable), ErrorKind::Driver, "the CPU cannot reach it");
        assert_eq!(dmabuf::export(&stream, unmappable + 1, 2, Access::Write).unwrap().offset(), 1);

        assert_refused(
            import(device, std::io::pipe().unwrap().0),
            ErrorKind::InvalidInput,
            "neither",
        );
        // SAFETY: a negative number is refused unused.
        let negative = unsafe { device.adopt(External::Descriptor(-1)) };
        assert_refused(negative, ErrorKind::InvalidInput, "-1 is no descriptor");
        assert_refused(dmabuf::create(device, 0), ErrorKind::InvalidInput, "not 0");
        assert_refused(dmabuf::create(device, u64::MAX), ErrorKind::TooLarge, "bytes");
    });
}
