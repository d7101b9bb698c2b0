//! A stand-in for an accelerator, in a process of its own. It knows Visconti's format, and nothing of vaddr.
//!
//! A job's addresses are a configuration (a region's length, and a gain), then the inputs, then as many outputs.

use std::fs::File;
use std::io::{IoSliceMut, Write};
use std::mem::MaybeUninit;

use memmap2::{MmapOptions, MmapRaw};
use rustix::io::Errno;
use rustix::ioctl::{Setter, ioctl, opcode};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage};

use crate::Result;

pub const FLAG: &str = "--stand-in";
pub const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(17));

const TO_DEVICE: u32 = 1;

struct Buffer {
    file: File,
    memory: MmapRaw,
    is_writable: bool,
}

impl Buffer {
    /// The mapping's protection follows the table's direction, so a wrong direction would fault.
    fn map(file: File, direction: u32) -> Result<Self> {
        let (options, is_writable) = (MmapOptions::new(), direction != TO_DEVICE);
        let memory =
            if is_writable { options.map_raw(&file) } else { options.map_raw_read_only(&file) }?;
        Ok(Self { file, memory, is_writable })
    }

    /// Unlike hardware, a stand-in is a CPU, and so has to bracket its access.
    fn sync(&self, is_end: bool) -> Result<()> {
        const SYNC: rustix::ioctl::Opcode = opcode::write::<u64>(b'b', 0);
        let flags = 1 | u64::from(self.is_writable) << 1 | u64::from(is_end) << 2;
        // SAFETY: the opcode takes one `u64`, and only reads it.
        let sync = || unsafe { ioctl(&self.file, Setter::<SYNC, u64>::new(flags)) };
        match rustix::io::retry_on_intr(sync) {
            Err(Errno::NOTTY) | Ok(()) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

fn locate<T>(buffers: &[Buffer], address: u32, len: usize) -> *mut T {
    let (memory, offset) = (&buffers[address as usize & 15].memory, address as usize >> 4);
    assert!(offset + len * size_of::<T>() <= memory.len(), "a range leaves its buffer");
    memory.as_mut_ptr().wrapping_add(offset).cast()
}

/// Runs one job from the socket on standard input. `fault` is `none`, `die` or `hang`.
pub fn serve(fault: &str) -> Result<()> {
    let (mut message, mut space) = ([0u32; 1024], [MaybeUninit::uninit(); CONTROL_BYTES]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(bytemuck::cast_slice_mut(&mut message))];
    let received = net::recvmsg(std::io::stdin(), parts, &mut control, net::RecvFlags::empty())?;
    let Some(RecvAncillaryMessage::ScmRights(descriptors)) = control.drain().next() else {
        return Err("the job has no descriptors".into());
    };
    let mut files: Vec<File> = descriptors.map(File::from).collect();
    let mut signal = files.pop().ok_or("the job has nothing to signal on")?;

    // The table's own descriptor numbers are the sender's, so its entries are matched by position.
    let (table, addresses) = message[..received.bytes / 4].split_at(3 * files.len());
    let map = |(file, entry): (File, &[u32])| Buffer::map(file, entry[2]);
    let buffers = files.into_iter().zip(table.chunks(3)).map(map).collect::<Result<Vec<_>>>()?;
    let (inputs, outputs) = addresses[1..].split_at(addresses.len() / 2);

    buffers.iter().try_for_each(|buffer| buffer.sync(false))?;
    // SAFETY: `locate` checked the range.
    let [len, gain] = unsafe { locate::<[u32; 2]>(&buffers, addresses[0], 1).read_unaligned() };
    for (&input, &output) in inputs.iter().zip(outputs) {
        let len = len as usize;
        let (from, to) = (locate::<u8>(&buffers, input, len), locate::<u32>(&buffers, output, len));
        // SAFETY: `locate` checked both ranges, and the caller leaves them alone during the job.
        (0..len).for_each(|i| unsafe { to.add(i).write_unaligned(u32::from(*from.add(i)) * gain) });
        match fault {
            "die" => std::process::exit(1),
            "hang" => loop {
                std::thread::park();
            },
            _ => {}
        }
    }
    buffers.iter().try_for_each(|buffer| buffer.sync(true))?;
    Ok(signal.write_all(&[1])?)
}
