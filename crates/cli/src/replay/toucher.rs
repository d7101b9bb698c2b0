//! Stands in for a trace's kernels: it needs their memory, and changes none of it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt::Write;

use anyhow::Result;
use vaddr::{Access, Arg, Grid, Kernel, KernelSupport, Stream, VAddr};

/// A kernel's arguments may take 1,024 bytes, and an operand takes 24 with its size and its offset.
const MOST_OPERANDS: usize = 32;

/// The work-groups of a launch that may run in pieces. Each touches an equal part of every operand.
const GROUPS: usize = 256;

/// Memory of the replay, with its size, which is not 0.
pub type Touch = (VAddr, u64, Access);

/// The kernels, by their numbers of operands.
#[derive(Default)]
pub struct Toucher(HashMap<usize, Kernel>);

/// The footprint analysis does not follow floats, so it counts reads that never happen.
fn source(operands: usize) -> String {
    let (mut params, mut reads) = (String::new(), String::new());
    for it in 0..operands {
        let _ = write!(params, ", global char *p{it}, ulong n{it}");
        let _ =
            write!(reads, " + p{it}[i * n{it} / groups] + p{it}[((i + 1) * n{it} - 1) / groups]");
    }
    "kernel void touch(float never, ulong groups /* params */) { ulong i = get_global_id(0); if (never > 0) never = 0 /* reads */; }"
        .replace("/* params */", &params)
        .replace("/* reads */", &reads)
}

impl Toucher {
    pub fn touch(&mut self, stream: &Stream, touches: &[Touch], is_divisible: bool) -> Result<()> {
        if matches!(stream.device().properties().kernels, KernelSupport::None | KernelSupport::Host)
        {
            let pins = touches
                .iter()
                .map(|&(addr, len_bytes, access)| stream.pin(addr, len_bytes as usize, access));
            return Ok(pins.collect::<vaddr::Result<Vec<_>>>().map(drop)?);
        }
        let groups = if is_divisible { GROUPS } else { 1 };
        for touches in touches.chunks(MOST_OPERANDS) {
            let operands = if touches.len() <= 8 { 8 } else { MOST_OPERANDS };
            let kernel = match self.0.entry(operands) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(stream.device().compile(&source(operands), "", "touch")?)
                }
            };
            let mut args = vec![Arg::from(0f32), Arg::from(groups as u64)];
            for &(addr, len_bytes, access) in touches {
                args.extend([
                    Arg::pointer(addr, Some(len_bytes), Some(access)),
                    Arg::from(len_bytes),
                ]);
            }
            (touches.len()..operands)
                .for_each(|_| args.extend([Arg::from(VAddr::NULL), Arg::from(1u64)]));
            // SAFETY: `never` is 0, so the kernel touches nothing.
            unsafe { stream.launch(kernel, Grid::new([groups]).with_local([1]), &args[..]) }?;
        }
        Ok(())
    }
}
