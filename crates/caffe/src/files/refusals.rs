//! Gathers all that is not implemented of a file, so that one error names it.

use std::collections::HashMap;

use vaddr::{Error, ErrorKind, Result};

use super::layer_kind::LayerKind;
use super::proto::data_parameter::Db;
use super::proto::pooling_parameter::PoolMethod;
use super::proto::{FillerParameter, LayerParameter, NetParameter, NetState};

const FILLERS: [&str; 7] =
    ["constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball", "bilinear"];

/// More are only counted.
const MAX_NAMED: usize = 100;

#[derive(Default)]
pub struct Refusals {
    /// The place where each refused feature was first seen, and its description.
    named: Vec<(String, String)>,
    counts: HashMap<String, usize>,
    has_layer_type: bool,
}

impl Refusals {
    /// `what` goes before the words "is not implemented".
    pub fn add(&mut self, what: String, place: impl FnOnce() -> String) {
        let count = self.counts.entry(what.clone()).or_default();
        *count += 1;
        if *count == 1 && self.named.len() < MAX_NAMED {
            self.named.push((place(), what));
        }
    }

    /// Adds the layers that are in the net in any of `states`. `file` goes before each place.
    pub fn add_net(&mut self, file: &str, net: &NetParameter, states: &[&NetState]) {
        if net.debug_info() {
            self.add("debug_info".into(), || format!("{file}the net"));
        }
        let is_used = |layer: &&LayerParameter| {
            states.iter().any(|state| state.includes(layer).unwrap_or(true))
        };
        net.layer.iter().filter(is_used).for_each(|layer| self.add_layer(file, layer));
    }

    pub fn add_layer(&mut self, file: &str, layer: &LayerParameter) {
        let place = || format!("{file}layer {:?}", layer.name());
        let Some(kind) = LayerKind::named(layer.r#type()) else {
            self.has_layer_type = true;
            return self.add(format!("the layer type {:?}", layer.r#type()), place);
        };
        let (has_two_tops, backend) =
            (layer.top.len() == 2, layer.data_param.as_ref().and_then(|given| given.backend));
        for (owner, is_set, what) in [
            (LayerKind::Accuracy, has_two_tops, "a second top, for the accuracy of each class,"),
            (LayerKind::Data, backend == Some(Db::Leveldb.into()), "backend: LEVELDB"),
            (LayerKind::Pooling, has_two_tops, "a second top, for the mask,"),
            (
                LayerKind::Pooling,
                layer.pooling_param.unwrap_or_default().pool() == PoolMethod::Stochastic,
                "pool: STOCHASTIC",
            ),
        ] {
            if is_set && owner == kind {
                self.add(what.into(), place);
            }
        }
        for filler in fillers_of(layer, kind).into_iter().flatten().flatten() {
            if !FILLERS.contains(&filler.r#type()) {
                self.add(format!("the filler {:?}", filler.r#type()), place);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.named.is_empty()
    }

    pub fn into_result(self) -> Result<()> {
        let sentence = |(place, what): &(String, String)| match self.counts[what] - 1 {
            0 => format!("{place}: {what} is not implemented"),
            more => format!("{place}, and {more} more: {what} is not implemented"),
        };
        let mut parts: Vec<String> = self.named.iter().map(sentence).collect();
        let unnamed = self.counts.len() - self.named.len();
        parts.extend((unnamed > 0).then(|| format!("and {unnamed} other things")));
        parts.extend(
            self.has_layer_type
                .then(|| format!("the layer types are {}", LayerKind::NAMES.join(", "))),
        );
        if parts.is_empty() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Unsupported, parts.join("; ")))
        }
    }
}

/// Those of the weights, and of the biases.
fn fillers_of(layer: &LayerParameter, kind: LayerKind) -> Option<[Option<&FillerParameter>; 2]> {
    macro_rules! with_bias {
        ($block:ident, $first:ident) => {
            layer.$block.as_ref().map(|it| {
                let bias = if it.bias_term() { it.bias_filler.as_ref() } else { None };
                [it.$first.as_ref(), bias]
            })
        };
    }
    match kind {
        LayerKind::Convolution | LayerKind::Deconvolution => {
            with_bias!(convolution_param, weight_filler)
        }
        LayerKind::InnerProduct => with_bias!(inner_product_param, weight_filler),
        LayerKind::Scale => with_bias!(scale_param, filler),
        LayerKind::Bias => layer.bias_param.as_ref().map(|it| [it.filler.as_ref(), None]),
        LayerKind::PReLU => layer.prelu_param.as_ref().map(|it| [it.filler.as_ref(), None]),
        _ => None,
    }
}
