//! Filling, loading, saving and lending a net's parameters.

use std::borrow::Cow;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use vaddr::{Result, VPtr};
use vaddr_tensor::Tensor;

use super::Net;
use super::parameters::Parameter;
use super::plan::{Node, describe};
use crate::files::proto::{BlobProto, LayerParameter, NetParameter};
use crate::files::{Outputs, blob_of, encode, in_file, read_weights, values_of};
use crate::layers::Blob;
use crate::shape::Shape;
use crate::{DOUBTS, invalid, require, seed_from};

type Write<'a> = (VPtr<f32>, Cow<'a, [f32]>);

impl Net {
    /// Loads the layers of a `.caffemodel` that have the name of one of this net's. Logs a warning
    /// for the others, and for the net's layers that get nothing. After an error, nothing has changed.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result<()> {
        load_into(&[self], path.as_ref(), false).map(drop)
    }

    /// Writes a `.caffemodel`, atomically.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, mut outputs) = (path.as_ref(), Outputs::default());
        outputs.write(path, &encode(&self.with_weights()?).map_err(in_file(path))?)?;
        outputs.commit()
    }

    /// The contents of a `.caffemodel`.
    pub(crate) fn with_weights(&self) -> Result<NetParameter> {
        let stored = |(node, blobs): (&Node, &[Blob])| {
            let blobs = node
                .params
                .iter()
                .zip(blobs)
                .map(|(param, &blob)| Ok(blob_of(&param.shape, self.read(blob)?)));
            Ok(LayerParameter { blobs: blobs.collect::<Result<_>>()?, ..node.def.clone() })
        };
        let layer = self.layers().map(stored).collect::<Result<_>>()?;
        Ok(NetParameter {
            name: self.definition.net.name.clone(),
            layer,
            ..NetParameter::default()
        })
    }

    /// Each layer's parameters, as `<layer>.<i>`. A shared one appears under each of its users.
    pub fn parameters(&self) -> Result<Vec<(String, Tensor<f32>)>> {
        self.named_parameters()
            .map(|(name, shape, _, blob)| Ok((name, self.copied(blob.data, shape)?)))
            .collect()
    }

    /// The gradients of the [parameters](Net::parameters), without decay or `lr_mult`.
    pub fn gradients(&self) -> Result<Vec<(String, Tensor<f32>)>> {
        let gradient = |shape: &Shape, offset: usize| match self
            .store
            .gradients
            .as_ref()
            .filter(|all| offset < all.len())
        {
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
    pub(crate) fn parameter_names(&self) -> impl Iterator<Item = String> {
        self.named_parameters().map(|(name, ..)| name)
    }

    /// Where each parameter lies among them all.
    pub(crate) fn layout(&self) -> &[Parameter] {
        &self.plan.parameters.all
    }

    /// All the parameters, and the derivatives of those at their start that a solver updates.
    pub(crate) fn flat(&self) -> Blob {
        let diff = self.store.gradients.as_ref().map_or(VPtr::NULL, |all| all.ptr());
        Blob { data: self.store.values.ptr(), diff, len: self.store.values.len() }
    }

    /// Skips the parameters that are borrowed from another net, and those that start at `loaded`.
    fn fill_parameters(&self, loaded: &HashSet<VPtr<f32>>) -> Result<()> {
        let flat = self.flat();
        let starts = self.store.starts.iter().flatten().copied();
        let wanted: HashSet<_> = starts
            .filter(|start| {
                (flat.data..flat.data + flat.len).contains(start) && !loaded.contains(start)
            })
            .collect();
        for parameter in self
            .layout()
            .iter()
            .filter(|parameter| wanted.contains(&(flat.data + parameter.offset)))
        {
            let seed = seed_from(!self.pass.seed, parameter.offset as u64);
            let write = |start, values: &[f32]| {
                self.on.stream().write(flat.data + parameter.offset + start, values)
            };
            parameter.filler.fill(parameter.shape.count(..), seed, write)?;
        }
        for (node, blobs) in self.layers().filter(|(node, _)| !node.def.blobs.is_empty()) {
            self.write_all(
                writes_for(node, blobs, &node.def.blobs)?
                    .into_iter()
                    .filter(|write| wanted.contains(&write.0)),
            )?;
        }
        Ok(())
    }

    /// The parameters of this net's layer that is named as `node`.
    pub(super) fn lend_to(&self, node: &Node) -> Result<Option<Vec<VPtr<f32>>>> {
        if node.params.is_empty() {
            return Ok(None);
        }
        let is_twin =
            |(ours, _): &(&Node, _)| ours.def.name() == node.def.name() && !ours.params.is_empty();
        let Some((ours, blobs)) = self.layers().find(is_twin) else {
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

/// Loads `weights` into nets of one device, and fills the rest. Each net comes with its file.
pub(crate) fn start_from(
    nets: &[(&Net, &Path)],
    weights: &[PathBuf],
    must_cover: bool,
) -> Result<()> {
    let (all, mut loaded) = (Vec::from_iter(nets.iter().map(|(net, _)| *net)), HashSet::new());
    for path in weights {
        loaded.extend(load_into(&all, path, must_cover)?);
    }
    nets.iter().try_for_each(|(net, path)| net.fill_parameters(&loaded).map_err(in_file(path)))
}

/// Only the first net is expected to be covered. Returns the starts of the loaded parameters.
fn load_into(nets: &[&Net], path: &Path, must_cover: bool) -> Result<Vec<VPtr<f32>>> {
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
    if writes.is_empty() && nets.iter().any(|net| !net.layout().is_empty()) {
        log::warn!(target: DOUBTS, "{file} matches no layer at all, so none of its weights were loaded");
    }
    let starts = writes.iter().map(|write| write.0).collect();
    nets[0].write_all(writes).map(|()| starts)
}
