//! Filling, loading, saving and lending a net's parameters.

use std::borrow::Cow;
use std::path::Path;

use vaddr::{Result, VPtr};
use vaddr_tensor::Tensor;

use super::Net;
use super::parameters::Parameter;
use super::plan::{Node, describe};
use crate::files::proto::{BlobProto, LayerParameter, NetParameter};
use crate::files::{blob_of, in_file, read_weights, values_of, write_binary};
use crate::layers::Blob;
use crate::shape::Shape;
use crate::{invalid, require, seed_from};

type Write<'a> = (VPtr<f32>, Cow<'a, [f32]>);

impl Net {
    /// Loads the layers of a `.caffemodel` that have the name of one of this net's. It logs a warning
    /// for the others, and for the net's layers that get nothing. After an error, nothing has changed.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result<()> {
        load_into(&[self], path.as_ref(), false)
    }

    /// Writes a `.caffemodel`, atomically.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        let stored = |(node, blobs): (&Node, &[Blob])| {
            let blobs = node
                .params
                .iter()
                .zip(blobs)
                .map(|(param, &blob)| Ok(blob_of(&param.shape, self.read(blob)?)));
            Ok(LayerParameter { blobs: blobs.collect::<Result<_>>()?, ..node.def.clone() })
        };
        let layer = self.layers().map(stored).collect::<Result<_>>()?;
        write_binary(
            path.as_ref(),
            &NetParameter { name: self.name.clone(), layer, ..NetParameter::default() },
        )
    }

    /// Each layer's parameters, as `<layer>.<i>`. A shared one appears under each of its users.
    pub fn parameters(&self) -> Result<Vec<(String, Tensor<f32>)>> {
        self.named_parameters()
            .map(|(name, shape, _, blob)| Ok((name, self.copied(blob.data, shape)?)))
            .collect()
    }

    /// The gradients of the [parameters](Net::parameters), without decay or `lr_mult`.
    pub fn gradients(&self) -> Result<Vec<(String, Tensor<f32>)>> {
        let gradient = |shape: &Shape, offset: usize| match self.memory.flat.wanted_diff() {
            Some(all) => self.copied(all + offset, shape),
            None => Tensor::zeros(&self.on.blas, shape),
        };
        self.named_parameters()
            .map(|(name, shape, offset, _)| Ok((name, gradient(shape, offset)?)))
            .collect()
    }

    /// Sets one of the [parameters](Net::parameters).
    pub fn set_parameter(&mut self, name: &str, values: &[f32]) -> Result<()> {
        let found = self.named_parameters().find(|(known, ..)| known == name);
        let (_, shape, _, blob) =
            found.ok_or_else(|| invalid(format_args!("there is no parameter {name:?}")))?;
        require!(
            values.len() == blob.len,
            "{name:?} has the shape {shape}, and got {} values",
            values.len()
        );
        self.on.stream().write(blob.data, values)
    }
}

impl Net {
    /// All the parameters, and where each lies among them.
    pub(crate) fn flat_parameters(&self) -> (Blob, &[Parameter]) {
        (self.memory.flat, &self.plan.parameters.all)
    }

    /// Leaves alone what is borrowed from another net.
    pub(crate) fn fill_parameters(&self) -> Result<()> {
        let (flat, parameters) = self.flat_parameters();
        for parameter in parameters.iter().filter(|_| flat.len > 0) {
            let seed = seed_from(!self.pass.seed, parameter.offset as u64);
            self.on.stream().write(
                flat.data + parameter.offset,
                &parameter.filler.values(parameter.shape.count(..), seed)?,
            )?;
        }
        for (node, blobs) in self.layers().filter(|(node, _)| !node.def.blobs.is_empty()) {
            let is_own = |write: &Write<'_>| (flat.data..flat.data + flat.len).contains(&write.0);
            self.write_all(writes_for(node, blobs, &node.def.blobs)?.into_iter().filter(is_own))?;
        }
        Ok(())
    }

    /// The parameters of this net's layer that is named as `node`.
    pub(super) fn lend_to(&self, node: &Node) -> Result<Option<Vec<VPtr<f32>>>> {
        let is_twin =
            |(ours, _): &(&Node, _)| ours.def.name() == node.def.name() && !ours.params.is_empty();
        let Some((ours, blobs)) = self.layers().find(is_twin).filter(|_| !node.params.is_empty())
        else {
            return Ok(None);
        };
        let [lent, wanted] = [ours, node]
            .map(|node| node.params.iter().map(|param| param.shape.to_vec()).collect::<Vec<_>>());
        require!(
            lent == wanted,
            "{} has parameters of {wanted:?}, and of {lent:?} in training",
            describe(&node.def)
        );
        Ok(Some(blobs.iter().map(|blob| blob.data).collect()))
    }

    fn layers(&self) -> impl Iterator<Item = (&Node, &[Blob])> {
        self.plan.nodes.iter().zip(self.memory.steps.iter().map(|step| &step.io.params[..]))
    }

    /// The name, the shape, the offset among all, and the memory.
    fn named_parameters(&self) -> impl Iterator<Item = (String, &Shape, usize, Blob)> {
        self.layers().flat_map(move |(node, blobs)| {
            node.params.iter().zip(blobs).enumerate().map(move |(i, (param, &blob))| {
                (
                    format!("{}.{i}", node.def.name()),
                    &param.shape,
                    self.plan.parameters.all[param.index].offset,
                    blob,
                )
            })
        })
    }

    fn write_all<'a>(&self, writes: impl IntoIterator<Item = Write<'a>>) -> Result<()> {
        writes.into_iter().try_for_each(|(start, values)| self.on.stream().write(start, &values))
    }
}

fn writes_for<'a>(node: &Node, blobs: &[Blob], stored: &'a [BlobProto]) -> Result<Vec<Write<'a>>> {
    let (layer, wanted, found) = (describe(&node.def), blobs.len(), stored.len());
    require!(wanted == found, "{layer} has {wanted} parameters, and {found} are stored for it");
    let write = |i: usize| match values_of(&stored[i], &node.params[i].shape) {
        Ok(values) => Ok((blobs[i].data, values)),
        Err(error) => Err(error.context(format_args!("parameter {i} of {layer}"))),
    };
    (0..wanted).map(write).collect()
}

/// [`Net::load_weights`] for nets of one device. Only the first is expected to be covered.
pub(crate) fn load_into(nets: &[&Net], path: &Path, must_cover: bool) -> Result<()> {
    let (stored, file, mut writes) = (read_weights(path)?, path.display(), Vec::new());
    for (name, arrays) in &stored {
        let before = writes.len();
        let named =
            nets.iter().flat_map(|net| net.layers()).filter(|(node, _)| node.def.name() == name);
        for (node, blobs) in named.filter(|(_, blobs)| !blobs.is_empty()) {
            writes.extend(writes_for(node, blobs, arrays).map_err(in_file(path))?);
        }
        if writes.len() == before {
            log::warn!(
                "{file}: ignoring the weights of {name:?}, which match no layer with parameters"
            );
        }
    }
    for (node, blobs) in nets[0].layers() {
        if !blobs.iter().all(|blob| writes.iter().any(|write| write.0 == blob.data)) {
            require!(
                !must_cover,
                "{file}: it has no weights for {}, so it is truncated or another net's",
                describe(&node.def)
            );
            log::warn!("{file} has no weights for {}, which keeps its own", describe(&node.def));
        }
    }
    nets[0].write_all(writes)
}
