//! The types of layer that are implemented, by their names in a prototxt.

use vaddr::{Error, ErrorKind, Result};

#[derive(Clone, Copy)]
pub enum LayerKind {
    Accuracy,
    Concat,
    Convolution,
    Data,
    Dropout,
    Eltwise,
    Flatten,
    InnerProduct,
    Input,
    Lrn,
    Pooling,
    Relu,
    Slice,
    Softmax,
    SoftmaxWithLoss,
    Split,
}

const NAMES: [(&str, LayerKind); 16] = [
    ("Accuracy", LayerKind::Accuracy),
    ("Concat", LayerKind::Concat),
    ("Convolution", LayerKind::Convolution),
    ("Data", LayerKind::Data),
    ("Dropout", LayerKind::Dropout),
    ("Eltwise", LayerKind::Eltwise),
    ("Flatten", LayerKind::Flatten),
    ("InnerProduct", LayerKind::InnerProduct),
    ("Input", LayerKind::Input),
    ("LRN", LayerKind::Lrn),
    ("Pooling", LayerKind::Pooling),
    ("ReLU", LayerKind::Relu),
    ("Slice", LayerKind::Slice),
    ("Softmax", LayerKind::Softmax),
    ("SoftmaxWithLoss", LayerKind::SoftmaxWithLoss),
    ("Split", LayerKind::Split),
];

impl LayerKind {
    pub fn named(name: &str) -> Result<Self> {
        NAMES.iter().find(|known| known.0 == name).map(|&(_, kind)| kind).ok_or_else(|| {
            let known = NAMES.map(|(name, _)| name).join(", ");
            let message = format!("the layer type {name:?} is not implemented; these are: {known}");
            Error::new(ErrorKind::Unsupported, message)
        })
    }
}
