//! The threads of one process, in a group with another process that agrees to everything.

use std::sync::Arc;

use loom::sync::Mutex;
use vaddr::{Group, Reduce, Result, Transport, VAddr};

use crate::driver::Kind;
use crate::{Rig, model_of};

/// The texts of the headers that have been answered, and "dropped" at the end.
type Log = Arc<Mutex<Vec<String>>>;

/// Process 0 as process 1 sees it. It repeats each header, and all its data is 2.
struct Echo {
    header: Vec<u8>,
    awaited: Option<*mut [u8]>,
    log: Log,
}

// SAFETY: the group lends the awaited bytes to whichever thread has the transport.
unsafe impl Send for Echo {}

const MOST_DATA_BYTES: usize = 8;

impl Transport for Echo {
    fn rank(&self) -> usize {
        1
    }

    fn size(&self) -> usize {
        2
    }

    unsafe fn send(&mut self, _: usize, bytes: *const [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the bytes.
        self.header = unsafe { &*bytes }.to_vec();
        Ok(())
    }

    unsafe fn receive(&mut self, _: usize, bytes: *mut [u8]) -> Result<()> {
        self.awaited = Some(bytes);
        Ok(())
    }

    fn is_done(&mut self) -> Result<bool> {
        // SAFETY: `receive` was lent the bytes until now.
        match self.awaited.take().map(|bytes| unsafe { &mut *bytes }) {
            Some(data) if data.len() <= MOST_DATA_BYTES => data.fill(2),
            Some(header) => {
                header.copy_from_slice(&self.header);
                let text = String::from_utf8_lossy(&header[1..]);
                self.log.lock().unwrap().push(text.trim_end_matches('\0').into());
            }
            None => {}
        }
        Ok(true)
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        self.log.lock().unwrap().push("dropped".into());
    }
}

fn join(rig: &Rig) -> (Group, Log) {
    let log = Log::default();
    let echo = Echo { header: Vec::new(), awaited: None, log: log.clone() };
    let group = Group::with_transport(&rig.streams[..1], echo).unwrap();
    log.lock().unwrap().clear();
    (group, log)
}

/// Fails if an exchange counts as complete before it has run, if its end wakes nobody, or if nobody goes on to leave.
#[test]
fn waiters_run_each_exchange_once_and_in_order_and_then_leave() {
    model_of(Kind::OpenCl, "", Some(3), |rig| {
        let (group, log) = join(rig);
        (0..2).for_each(|root| group.broadcast(&[VAddr::NULL], 0, root).unwrap());
        let [first, second] = rig.driver.take_foreign_fences().try_into().ok().unwrap();
        let (early, late, kept) = (log.clone(), log.clone(), second.clone());
        rig.race(
            move |_| {
                first.wait().unwrap();
                assert!(!early.lock().unwrap().is_empty());
                drop(group);
            },
            move |_| {
                second.wait().unwrap();
                assert!(late.lock().unwrap().len() >= 2);
            },
        );
        let calls = [0, 1].map(|root| format!("a broadcast from member {root} of 0 bytes"));
        assert_eq!(*log.lock().unwrap(), [&calls[0], &calls[1], "dropped"]);
        drop(kept);
    });
}

/// Fails if a call lets go of the slots before it has queued its writes. The calling threads run the exchanges here.
#[test]
fn collectives_of_two_threads_keep_their_own_slices() {
    model_of(Kind::Cuda, "", Some(1), |rig| {
        let (group, _) = join(rig);
        let add = |group: Group, value: u32| {
            move |rig: &Rig| {
                let buffer = rig.device.allocate::<u32>(1).unwrap();
                rig.streams[0].fill(&buffer, value, 1).unwrap();
                group.all_reduce(&[&buffer], 1, Reduce::Sum).unwrap();
                // The driver follows only the first byte.
                rig.streams[0].get(buffer.addr()).unwrap()
            }
        };
        assert_eq!(rig.race(add(group.clone(), 0x0101_0101), add(group, 0x0505_0505)), (3, 7));
    });
}
