//! `--verify`: a kernel writes a pattern through an interior pointer, and the host checks it.
//!
//! The pattern depends on the allocation and on the position, so an overlap and a lost offset both
//! show. The bytes before the interior pointer, and those after its last whole word, are written by
//! the host. The check reads from the base, without the kernel.

use std::ops::Range;

use anyhow::{Result, bail};
use vaddr::{Access, Allocation, Arg, BufferId, Device, Grid, Kernel, KernelSupport, Stream};

const SOURCE: &str = "
kernel void pattern(global uint *words, uint count, uint first) {
    uint i = get_global_id(0);
    if (i < count) words[i] = first + i * 2654435761u;
}";

/// The multiplier in `SOURCE`.
const STEP: u32 = 2_654_435_761;

const GROUP: usize = 64;

/// The most words of one launch or one read. This limit keeps the host's buffer in cache.
const CHUNK_WORDS: usize = 1 << 18;

fn pattern(grid: &Grid, words: *mut u32, count: u32, first: u32) {
    // SAFETY: `Verifier::write` states this extent, and the launch checked it.
    let words = unsafe { std::slice::from_raw_parts_mut(words, grid.items().min(count as usize)) };
    for (i, word) in words.iter_mut().enumerate() {
        *word = first.wrapping_add((i as u32).wrapping_mul(STEP));
    }
}

fn word(seed: u64, index: usize) -> u32 {
    let start = (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
    start.wrapping_add((index as u32).wrapping_mul(STEP))
}

fn bytes(seed: u64, range: Range<usize>) -> Vec<u8> {
    range.map(|at| word(seed, at / 4).to_ne_bytes()[at % 4]).collect()
}

pub struct Verifier {
    stream: Stream,
    /// `None` if the device runs none. The host then writes everything.
    kernel: Option<Kernel>,
}

impl Verifier {
    pub fn new(device: &Device) -> Result<Self> {
        let kernel = match device.properties().kernels {
            KernelSupport::None => None,
            KernelSupport::Host => Some(device.host_kernel("pattern", pattern)?),
            _ => Some(device.compile(SOURCE, "", "pattern")?),
        };
        Ok(Self { stream: device.stream()?, kernel })
    }

    pub fn write(&self, memory: &Allocation<u8>, seed: u64) -> Result<()> {
        let words = memory.len() / 4;
        // An odd number of words, so never a multiple of any device's sub-buffer alignment.
        let skipped = if words > 7 { 1 + 2 * (seed % 4) as usize } else { words.min(1) };
        for first in (skipped..words).step_by(CHUNK_WORDS) {
            let count = CHUNK_WORDS.min(words - first);
            let start = memory.ptr().cast::<u32>() + first;
            let Some(kernel) = &self.kernel else {
                let pattern: Vec<u32> = (first..first + count).map(|at| word(seed, at)).collect();
                self.stream.write(start, &pattern)?;
                continue;
            };
            let grid = Grid::new([count.next_multiple_of(GROUP)]).with_local([GROUP]);
            let args = (Arg::writes(start, count), count as u32, word(seed, first));
            // SAFETY: the kernel writes `count` words, which the launch checks against the allocation.
            unsafe { self.stream.launch(kernel, grid, args) }?;
        }
        for edge in [0..skipped * 4, words * 4..memory.len()] {
            self.stream.write(memory + edge.start, &bytes(seed, edge))?;
        }
        Ok(())
    }

    pub fn check(&self, memory: &Allocation<u8>, seed: u64) -> Result<()> {
        let words = memory.len() / 4;
        let mut buffer = vec![0u32; CHUNK_WORDS.min(words)];
        for first in (0..words).step_by(CHUNK_WORDS) {
            let found = &mut buffer[..CHUNK_WORDS.min(words - first)];
            let start = memory.ptr().cast::<u32>() + first;
            // A read would take spilled memory from the host, and leave its way back unchecked.
            if self.stream.device().resolve(start)?.buffer == BufferId::SPILLED {
                match self.stream.pin(start, found.len(), Access::Read) {
                    Err(error) if !error.is_shortage() => return Err(error.into()),
                    pinned => drop(pinned),
                }
            }
            self.stream.read(found, start)?;
            let difference = |(i, found): (usize, &u32)| found ^ word(seed, first + i);
            // The fold has no early exit, so it is vectorised.
            if found.iter().enumerate().fold(0, |any, pair| any | difference(pair)) != 0 {
                let wrong =
                    found.iter().enumerate().take_while(|&pair| difference(pair) == 0).count();
                bail!(
                    "the word at byte {} of {} is not what was written",
                    (first + wrong) * 4,
                    memory.len()
                );
            }
        }
        let tail = words * 4..memory.len();
        if self.stream.read_vec(memory + tail.start, tail.len())? != bytes(seed, tail) {
            bail!("the last bytes of {} are not what was written", memory.len());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_byte_is_found() {
        let device = Device::open("cpu").unwrap();
        let verifier = Verifier::new(&device).unwrap();
        let spans_chunks = 4 * CHUNK_WORDS + 43;
        for (len, at) in
            [(1, 0), (4, 3), (43, 0), (43, 20), (43, 42), (spans_chunks, spans_chunks - 4)]
        {
            let memory = device.allocate(len).unwrap();
            verifier.write(&memory, 7).unwrap();
            verifier.check(&memory, 7).unwrap();
            assert!(verifier.check(&memory, 8).is_err(), "another allocation's pattern passed");
            let byte = verifier.stream.get(&memory + at).unwrap();
            verifier.stream.set(&memory + at, byte ^ 1).unwrap();
            assert!(verifier.check(&memory, 7).is_err(), "byte {at} of {len}");
        }
    }
}
