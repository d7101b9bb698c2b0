//! The layers. Each sees its blobs as plain pointers, and none knows what kind of device it is on.

mod accuracy;
mod convolution;
mod data;
mod eltwise;
mod inner_product;
mod input;
mod interface;
mod labels;
mod lrn;
mod pointwise;
mod pooling;
mod routing;
mod softmax;
mod window;

use vaddr::Result;

use crate::files::LayerKind;

pub use interface::{Blob, Io, Layer, Pass, Reuse, Setup};

pub type Make = fn(&mut Setup<'_>) -> Result<Box<dyn Layer>>;

pub fn find(name: &str) -> Result<Make> {
    Ok(match LayerKind::named(name)? {
        LayerKind::Accuracy => accuracy::make,
        LayerKind::Concat => routing::concat,
        LayerKind::Convolution => convolution::make,
        LayerKind::Data => data::make,
        LayerKind::Dropout => pointwise::dropout,
        LayerKind::Eltwise => eltwise::make,
        LayerKind::Flatten => routing::flatten,
        LayerKind::InnerProduct => inner_product::make,
        LayerKind::Input => input::make,
        LayerKind::Lrn => lrn::make,
        LayerKind::Pooling => pooling::make,
        LayerKind::Relu => pointwise::relu,
        LayerKind::Slice => routing::slice,
        LayerKind::Softmax => softmax::make,
        LayerKind::SoftmaxWithLoss => softmax::with_loss,
        LayerKind::Split => routing::split,
    })
}
