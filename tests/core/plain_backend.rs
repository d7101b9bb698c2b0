//! A backend that implements only what is required, on top of the CPU's, keeps every rule of `vaddr::backend`.

use std::sync::Arc;

use vaddr::backend::{Backend, BoundArg, Buffer, Fence, Function, Place, Queue};
use vaddr::{CpuBackend, Device, Error, ErrorKind, Grid, HostFunction, Param, Properties, Result};
use vaddr_testkit::{Sim, Stall};

use crate::common::{assert_conforms, assert_refused};
use crate::ordering::is_blocked;
use crate::overlap::beside;

struct Plain<T>(T);

// SAFETY: everything is the CPU backend's.
unsafe impl Backend for Plain<CpuBackend> {
    fn properties(&self) -> Properties {
        self.0.properties()
    }

    fn create_buffer(&self, len_bytes: u64) -> Result<Box<dyn Buffer>> {
        self.0.create_buffer(len_bytes)
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Plain(self.0.create_queue()?)))
    }

    fn host_function(&self, params: Vec<Param>, run: HostFunction) -> Result<Box<dyn Function>> {
        self.0.host_function(params, run)
    }
}

impl Queue for Plain<Box<dyn Queue>> {
    unsafe fn write(&self, dst: Place, src: *const u8, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.0.write(dst, src, len_bytes) }
    }

    unsafe fn read(&self, dst: *mut u8, src: Place, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.0.read(dst, src, len_bytes) }
    }

    unsafe fn fill(&self, dst: Place, pattern: &[u8], len_bytes: u64) -> Result<()> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.0.fill(dst, pattern, len_bytes) }
    }

    unsafe fn copy(&self, dst: Place, src: Place, len_bytes: u64) -> Result<()> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.0.copy(dst, src, len_bytes) }
    }

    unsafe fn launch(
        &self,
        kernel: &dyn Function,
        grid: &Grid,
        args: &[BoundArg<'_>],
    ) -> Result<()> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.0.launch(kernel, grid, args) }
    }

    fn mark(&self) -> Result<Arc<dyn Fence>> {
        self.0.mark()
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.0.wait_for(fence)
    }

    fn finish(&self) -> Result<()> {
        self.0.finish()
    }

    fn take_failures(&self, report: &mut dyn FnMut(Option<u64>, Error)) -> Result<()> {
        self.0.take_failures(&mut |_, error| report(None, error))
    }
}

fn open(options: &str) -> Result<Device> {
    Device::with_backend(
        &format!("plain,{options}").parse()?,
        Box::new(Plain(CpuBackend::default())),
    )
}

#[test]
fn it_conforms() {
    assert_conforms(&open, 9);
}

#[test]
fn two_streams_never_share_a_buffer_and_still_wait_for_one_command_only() {
    let device = open("").unwrap();
    let [first, second] = [(); 2].map(|()| device.stream().unwrap());
    let ([x, neighbour], own) =
        ([(); 2].map(|()| device.allocate::<u8>(8).unwrap()), first.allocate::<u8>(8).unwrap());
    first.fill(&own, 1, 8).unwrap();
    let stall = Stall::new(&first).unwrap();
    first.fill(&x, 2, 8).unwrap();
    beside(stall, || {
        assert_eq!(second.get(&own).unwrap(), 1);
        second.fill(&neighbour, 3, 8).unwrap();
        assert!(is_blocked(&second));
    });
}

#[test]
fn a_failure_follows_the_data_and_is_not_blamed_on_a_later_write() {
    let device = open("").unwrap();
    let [first, second] = [(); 2].map(|()| device.stream().unwrap());
    let [x, y] = [(); 2].map(|()| first.upload(&[1u8]).unwrap());
    let faulty = device.host_kernel("faulty", |_: &Grid, _: *mut u8| panic!("broken")).unwrap();
    // SAFETY: the kernel touches no memory.
    unsafe { first.launch(&faulty, 1, (&x,)) }.unwrap();
    first.write(&y, &[2]).unwrap();
    assert_eq!(second.get(&y).unwrap(), 2);
    assert_refused(second.get(&x), ErrorKind::Execution, "broken");
    assert_refused(first.sync(), ErrorKind::Execution, "broken");
}

/// They are waited for in batches, so that the host's memory does not grow with their number.
#[test]
fn thousands_of_rows_go_one_by_one() {
    let stream = Sim::new().open("").unwrap().stream().unwrap();
    let (x, column) = (stream.upload(&[0u16; 5000]).unwrap(), Vec::from_iter(1..=2500u16));
    let rows = vaddr::Rows { width_bytes: 2, height: 2500, dst_pitch_bytes: 4, src_pitch_bytes: 2 };
    stream.write_2d(&x + 1, &column, rows).unwrap();
    assert_eq!(
        stream.read_vec(&x, 5000).unwrap(),
        Vec::from_iter(column.iter().flat_map(|&it| [0, it]))
    );
    let mut found = vec![0; 2500];
    stream
        .read_2d(&mut found, &x + 1, vaddr::Rows { dst_pitch_bytes: 2, src_pitch_bytes: 4, ..rows })
        .unwrap();
    assert_eq!(found, column);
}
