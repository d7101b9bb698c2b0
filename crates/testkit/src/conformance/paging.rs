//! Memory that moves, which every device has with `pointers=pseudo`: to the host, and from a mapped file.

use vaddr::{Access, Allocation, Arg, Stream};

use super::rig::{Check, Outcome, Rig, Verdict, holds, kernels_of, same, same_elements};

pub(super) const CHECKS: &[Check] = &[
    ("with pointers=pseudo, calls use more memory than the budget", spilling),
    ("a mapped file is paged in a budget, and never written", mapping),
];

const PAGED: &str = "pointers=pseudo,spill=on,budget=256KiB";

/// The elements of a tensor. Three fit the budget.
const LEN: usize = 16 << 10;
const TENSORS: usize = 12;

/// A kernel on the stand-in for CUDA runs its items one at a time, so it gets only this many.
const LAUNCHED: usize = 100;

fn tensor(number: usize) -> Vec<f32> {
    (0..LEN).map(|index| (number * LEN + index) as f32).collect()
}

fn failed(error: std::io::Error) -> Outcome {
    Outcome::Failed(format!("a temporary file: {error}"))
}

/// Uses each tensor on the device twice, changes it there, and compares all.
fn change_each(stream: &Stream, tensors: &[vaddr::VPtr<f32>]) -> Verdict {
    let kernels = match kernels_of(stream.device()) {
        Err(Outcome::NotApplicable(_)) => None,
        kernels => Some(kernels?),
    };
    for &x in tensors.iter().chain(tensors) {
        drop(stream.pin(x, LEN, Access::Read)?);
        stream.copy(x, x + (LEN - 2), 2)?;
        if let Some(kernels) = &kernels {
            // SAFETY: the extent has an element for each work-item.
            unsafe { stream.launch(&kernels.add_one, LAUNCHED, (Arg::writes(x + 3, LAUNCHED),)) }?;
        }
    }
    for (number, &x) in tensors.iter().enumerate() {
        let mut expected = tensor(number);
        expected.copy_within(LEN - 2.., 0);
        if kernels.is_some() {
            expected[3..][..LAUNCHED].iter_mut().for_each(|it| *it += 2.0);
        }
        same_elements("a tensor", &stream.read_vec(x, LEN)?, &expected)?;
    }
    let stats = stream.device().stats();
    holds("the budget was kept", stats.peak_reserved_bytes <= stats.budget_bytes)?;
    holds("memory came back", stats.restored_bytes > 0)
}

fn spilling(rig: &Rig<'_>) -> Verdict {
    let stream = (rig.open)(PAGED)?.stream()?;
    let upload = |number| stream.upload(&tensor(number));
    let tensors: Vec<Allocation<f32>> = (0..TENSORS).map(upload).collect::<Result<_, _>>()?;
    holds("addresses are pseudo-pointers", tensors[0].addr().is_pseudo())?;
    change_each(&stream, &Vec::from_iter(tensors.iter().map(|it| it + 0)))
}

fn mapping(rig: &Rig<'_>) -> Verdict {
    let file = tempfile::NamedTempFile::new().map_err(failed)?;
    let all = Vec::from_iter((0..TENSORS).flat_map(tensor));
    let bytes = [&[0xff; 3], bytemuck::cast_slice::<f32, u8>(&all)].concat();
    std::fs::write(&file, &bytes).map_err(failed)?;
    let stream = (rig.open)(PAGED)?.stream()?;
    let flat = stream.device().map_file::<f32>(&file, 3, all.len())?;
    same("bytes read before a use", stream.device().stats().file_read_bytes, 0)?;
    change_each(&stream, &Vec::from_iter((0..TENSORS).map(|number| &flat + number * LEN)))?;
    holds("the file is as it was", std::fs::read(&file).map_err(failed)? == bytes)
}
