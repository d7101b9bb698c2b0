//! Stored arrays, and the `.caffemodel` files that hold them.

use std::borrow::Cow;
use std::path::Path;

use vaddr::Result;

use super::proto::{BlobProto, BlobShape, Weights};
use super::read_binary;
use crate::require;
use crate::shape::Shape;

impl Shape {
    pub fn to_proto(&self) -> BlobShape {
        BlobShape { dim: self.iter().map(|&len| len as i64).collect() }
    }
}

/// The name and the arrays of each layer that has any.
pub fn read_weights(path: &Path) -> Result<Vec<(String, Vec<BlobProto>)>> {
    let Weights { layers, layer } = read_binary(path, ".caffemodel")?;
    let is_empty = layers.is_empty() && layer.is_empty();
    require!(
        !is_empty,
        "{}: it has no layers, so it is truncated or no .caffemodel",
        path.display()
    );
    let old = layers.into_iter().map(|v1| match v1.layer {
        Some(v0) => (v0.name, v0.blobs),
        None => (v1.name, v1.blobs),
    });
    let all = old.chain(layer.into_iter().map(|layer| (layer.name, layer.blobs)));
    let with_arrays = all.filter(|(_, blobs)| !blobs.is_empty());
    Ok(with_arrays.map(|(name, blobs)| (name.unwrap_or_default(), blobs)).collect())
}

/// The old form of a shape, which always has four axes.
fn legacy_shape(blob: &BlobProto) -> Option<Vec<i64>> {
    let lens = [blob.num, blob.channels, blob.height, blob.width];
    lens.iter().any(Option::is_some).then(|| lens.map(|len| len.unwrap_or(0).into()).to_vec())
}

pub fn shape_of(blob: &BlobProto) -> Result<Shape> {
    Shape::new(&legacy_shape(blob).unwrap_or_else(|| blob.shape.clone().unwrap_or_default().dim))
}

/// The elements, which must have the shape `wanted`.
pub fn values_of<'a>(blob: &'a BlobProto, wanted: &Shape) -> Result<Cow<'a, [f32]>> {
    let found = shape_of(blob)?;
    let padding = if legacy_shape(blob).is_some() { found.strip_suffix(&wanted[..]) } else { None };
    require!(
        found == *wanted || padding.is_some_and(|lens| lens.iter().all(|&len| len == 1)),
        "the stored shape {found} does not match the net's shape {wanted}"
    );
    let values = if blob.double_data.is_empty() {
        Cow::from(&blob.data)
    } else {
        blob.double_data.iter().map(|&value| value as f32).collect()
    };
    let (len, needed) = (values.len(), wanted.count(..));
    require!(len == needed, "the shape {found} needs {needed} values, and {len} are stored");
    Ok(values)
}

pub fn blob_of(shape: &Shape, data: Vec<f32>) -> BlobProto {
    BlobProto { shape: Some(shape.to_proto()), data, ..BlobProto::default() }
}
