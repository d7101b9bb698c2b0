//! Input: batches from `.npy` files, or the values that the caller has put in the layer's blobs.

use std::path::Path;

use vaddr::Result;

use super::interface::{Io, Layer, MANY, Need, Pass, Setup};
use crate::files::{array_path, in_file};
use crate::kernels::Kernels;
use crate::require;
use crate::shape::Shape;
use crate::staging::Staging;

struct Input {
    /// The batches of each top. Empty without files.
    arrays: Vec<(Vec<f32>, Staging)>,
}

/// One or more batches of `shape`, joined along its first axis.
fn read_batches(path: &Path, shape: &Shape) -> Result<Vec<f32>> {
    let (found, values) = vaddr_tensor::read_npy::<f32>(path)?;
    // Labels come as (n) as often as (n, 1, 1, 1).
    let sample =
        |lens: &[usize]| lens.iter().skip(1).copied().filter(|&len| len != 1).collect::<Vec<_>>();
    let check = || {
        require!(
            sample(&found) == sample(shape)
                && !values.is_empty()
                && values.len().is_multiple_of(shape.count(..)),
            "its shape {found:?} is neither the blob's shape {shape} nor several such batches"
        );
        Ok(values)
    };
    check().map_err(in_file(path))
}

pub fn make(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    setup.expect(0..=0, MANY)?;
    let (shapes, tops) =
        (setup.def.input_param.clone().unwrap_or_default().shape, setup.def.top.len());
    require!(
        [1, tops].contains(&shapes.len()),
        "it needs one shape, or one for each of its {tops} tops"
    );
    setup.tops = shapes
        .iter()
        .cycle()
        .take(tops)
        .map(|shape| Shape::new(&shape.dim))
        .collect::<Result<_>>()?;
    // The tops are written only once if there are no files.
    setup.need = Need::Values;

    let mut arrays = Vec::new();
    if let Some(folder) = setup.input_folder {
        for (name, shape) in setup.def.top.iter().zip(&setup.tops) {
            let values = read_batches(&array_path(folder, name), shape)?;
            let batches = values.len() / shape.count(..);
            let others = *setup.batches.get_or_insert(batches);
            require!(
                batches == others,
                "{name}.npy has {batches} batches of {shape}, and the other inputs have {others}"
            );
            arrays.push((values, Staging::default()));
        }
    }
    Ok(Box::new(Input { arrays }))
}

impl Layer for Input {
    fn forward(&mut self, on: &Kernels, io: &Io, pass: Pass) -> Result<()> {
        self.arrays.iter_mut().zip(&io.tops).try_for_each(|((values, staging), top)| {
            let batch = (pass.batch % (values.len() / top.len) as u64) as usize;
            staging.write(on.stream(), top.data, &values[batch * top.len..][..top.len])
        })
    }
}
