//! A transport between threads.

use std::sync::mpsc::{Receiver, Sender, channel};

use vaddr::{Result, Transport};

/// A [`Transport`] for tests, in which threads stand for processes. Like MPI, it does not tell a thread that another has gone.
#[derive(Debug)]
pub struct Mailbox {
    rank: usize,
    outgoing: Vec<Sender<Vec<u8>>>,
    incoming: Vec<Receiver<Vec<u8>>>,
    awaited: Vec<(usize, *mut [u8])>,
}

// SAFETY: the group lends the awaited bytes to whichever thread has the mailbox.
unsafe impl Send for Mailbox {}

impl Mailbox {
    /// One for each of `size` threads, in the order of their ranks.
    pub fn connect(size: usize) -> Vec<Self> {
        let new =
            |rank| Self { rank, outgoing: Vec::new(), incoming: Vec::new(), awaited: Vec::new() };
        let mut all = Vec::from_iter((0..size).map(new));
        for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
            let (sender, receiver) = channel();
            all[from].outgoing.push(sender);
            all[to].incoming.push(receiver);
        }
        all
    }
}

impl Transport for Mailbox {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.outgoing.len()
    }

    unsafe fn send(&mut self, to: usize, bytes: *const [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the bytes.
        let _ = self.outgoing[to].send(unsafe { &*bytes }.to_vec());
        Ok(())
    }

    unsafe fn receive(&mut self, from: usize, bytes: *mut [u8]) -> Result<()> {
        self.awaited.push((from, bytes));
        Ok(())
    }

    fn is_done(&mut self) -> Result<bool> {
        while let Some(&(from, bytes)) = self.awaited.last() {
            let Ok(message) = self.incoming[from].try_recv() else { return Ok(false) };
            // SAFETY: `receive` was lent the bytes until now.
            unsafe { &mut *bytes }.copy_from_slice(&message);
            self.awaited.pop();
        }
        Ok(true)
    }
}
