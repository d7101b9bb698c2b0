//! Plays a workload on the device of `timed.rs`.

use std::collections::HashMap;

use vaddr::{Access, Allocation, Arg, HostFunction, Param, ParamKind};

use super::loops::{Event, How, LEARNING, MEASURED, Workload};
use super::timed::Timed;

/// How far the host runs ahead of the device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syncs {
    EachPass,
    EachCall,
}

/// Of the measured passes.
#[derive(Clone, Copy)]
pub struct Cost {
    pub time: f64,
    pub restored_bytes: u64,
    pub moved_bytes: u64,
    pub new_buffers: u64,
}

impl Workload {
    pub fn play(&self, budget_bytes: u64, link_time_per_byte: f64, syncs: Syncs) -> Cost {
        let timed = Timed::new(link_time_per_byte);
        let device = timed.open(&format!("spill=on,budget={budget_bytes}"));
        let streams = [(); 2].map(|()| device.stream().unwrap());
        let kernels = [1, 2, 3, 4].map(|operands| {
            let pointer = ParamKind::Pointer { alignment: 1, access: Access::ReadWrite };
            let params = vec![Param::new("tensor", pointer); operands];
            device.host_kernel_untyped("layer", params, HostFunction::new(|_, _| Ok(()))).unwrap()
        });
        let mut live = HashMap::<usize, Allocation<u8>>::new();
        let mut apply = |event: &Event| match event {
            &Event::Allocate(id, len) => {
                drop(live.insert(id, device.allocate(len as usize).unwrap()))
            }
            Event::Free(id) => drop(live.remove(id)),
            Event::Call(stream, operands) => {
                let (stream, first) = (&streams[*stream], &live[&operands[0].0]);
                let arg = |&(id, how): &(usize, How)| {
                    let access = if how == How::Reads { Access::Read } else { Access::ReadWrite };
                    Arg::pointer(live[&id].addr(), None, Some(access))
                };
                let (kernel, args) =
                    (&kernels[operands.len() - 1], Vec::from_iter(operands.iter().map(arg)));
                match operands[..] {
                    [(_, How::Overwrites)] => stream.fill(first, 0, first.len()),
                    [(_, How::Overwrites), (src, _)] => {
                        stream.copy(first, &live[&src], first.len())
                    }
                    // SAFETY: the kernel never runs.
                    _ => unsafe { stream.launch(kernel, 1, args) },
                }
                .unwrap();
                if syncs == Syncs::EachCall {
                    stream.sync().unwrap();
                }
            }
        };
        let ends = Vec::from_iter(self.passes[..=LEARNING + MEASURED].iter().map(|pass| {
            pass.iter().for_each(&mut apply);
            streams.iter().for_each(|stream| stream.sync().unwrap());
            (timed.now(), device.stats())
        }));
        let [(start, before), (end, after)] = [ends[LEARNING], ends[LEARNING + MEASURED]];
        assert!(after.peak_reserved_bytes <= budget_bytes);
        Cost {
            time: end - start,
            restored_bytes: after.restored_bytes - before.restored_bytes,
            moved_bytes: after.moved_bytes - before.moved_bytes,
            new_buffers: after.driver_allocations - before.driver_allocations,
        }
    }

    /// The time of the measured passes with no budget.
    pub fn compute_time(&self) -> f64 {
        self.play(u64::MAX, 0.0, Syncs::EachPass).time
    }
}
