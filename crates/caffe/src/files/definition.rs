//! Brings a net's old forms up to date, and picks the layers that a state includes.

use vaddr::Result;

use super::layer_kind::LayerKind;
use super::proto::v1_layer_parameter::LayerType;
use super::proto::{
    BlobShape, InputParameter, LayerParameter, NetParameter, NetState, NetStateRule, ParamSpec,
    V1LayerParameter,
};
use crate::require;

/// The same net with only `layer`s.
pub fn upgraded(mut net: NetParameter) -> Result<NetParameter> {
    require!(
        net.layer.is_empty() || net.layers.is_empty(),
        "a net cannot have both `layer` and the older `layers`"
    );
    net.layer.extend(net.layers.drain(..).map(from_v1));

    let (names, dims) = (std::mem::take(&mut net.input), std::mem::take(&mut net.input_dim));
    let mut shape = std::mem::take(&mut net.input_shape);
    require!(shape.is_empty() || dims.is_empty(), "give input_shape or input_dim, not both");
    shape.extend(
        dims.chunks(4).map(|dims| BlobShape { dim: dims.iter().map(|&dim| dim.into()).collect() }),
    );
    require!(
        shape.len() == names.len() && dims.len().is_multiple_of(4),
        "each of the {} inputs needs one input_shape, or four input_dim",
        names.len()
    );
    if !names.is_empty() {
        let input = LayerParameter {
            name: Some("input".into()),
            r#type: Some("Input".into()),
            top: names,
            input_param: Some(InputParameter { shape }),
            ..LayerParameter::default()
        };
        net.layer.insert(0, input);
    }
    Ok(net)
}

pub fn from_v1(old: V1LayerParameter) -> LayerParameter {
    let counts =
        [old.param.len(), old.blob_share_mode.len(), old.blobs_lr.len(), old.weight_decay.len()];
    let spec = |index: usize| ParamSpec {
        name: old.param.get(index).cloned(),
        share_mode: old.blob_share_mode.get(index).copied(),
        lr_mult: old.blobs_lr.get(index).copied(),
        decay_mult: old.weight_decay.get(index).copied(),
    };
    let kind = old.r#type.map(|_| match old.r#type() {
        LayerType::Relu => "ReLU".to_owned(),
        LayerType::Tanh => "TanH".to_owned(),
        LayerType::Hdf5Data => "HDF5Data".to_owned(),
        LayerType::WindowData => "WindowData".to_owned(),
        LayerType::Lrn => "LRN".to_owned(),
        LayerType::SoftmaxLoss => "SoftmaxWithLoss".to_owned(),
        // The generated names of the rest are their new ones.
        known if LayerKind::named(&format!("{known:?}")).is_some() => format!("{known:?}"),
        unknown => unknown.as_str_name().to_owned(),
    });
    LayerParameter {
        r#type: kind,
        param: (0..counts.into_iter().max().unwrap_or(0)).map(spec).collect(),
        name: old.name,
        bottom: old.bottom,
        top: old.top,
        loss_weight: old.loss_weight,
        blobs: old.blobs,
        include: old.include,
        exclude: old.exclude,
        transform_param: old.transform_param,
        loss_param: old.loss_param,
        accuracy_param: old.accuracy_param,
        concat_param: old.concat_param,
        contrastive_loss_param: old.contrastive_loss_param,
        image_data_param: old.image_data_param,
        convolution_param: old.convolution_param,
        data_param: old.data_param,
        dropout_param: old.dropout_param,
        eltwise_param: old.eltwise_param,
        inner_product_param: old.inner_product_param,
        lrn_param: old.lrn_param,
        pooling_param: old.pooling_param,
        relu_param: old.relu_param,
        softmax_param: old.softmax_param,
        slice_param: old.slice_param,
        ..LayerParameter::default()
    }
}

impl NetState {
    pub fn includes(&self, layer: &LayerParameter) -> Result<bool> {
        require!(
            layer.include.is_empty() || layer.exclude.is_empty(),
            "give include rules or exclude rules, not both"
        );
        let meets_one = |rules: &[NetStateRule]| rules.iter().any(|rule| self.meets(rule));
        Ok(if layer.include.is_empty() {
            !meets_one(&layer.exclude)
        } else {
            meets_one(&layer.include)
        })
    }

    fn meets(&self, rule: &NetStateRule) -> bool {
        (rule.phase.is_none() || rule.phase() == self.phase())
            && rule.min_level.is_none_or(|least| self.level() >= least)
            && rule.max_level.is_none_or(|most| self.level() <= most)
            && rule.stage.iter().all(|stage| self.stage.contains(stage))
            && !rule.not_stage.iter().any(|stage| self.stage.contains(stage))
    }

    /// As protobuf merges: the fields that `later` sets win, and stages add up.
    pub fn merged(mut self, later: Option<&Self>) -> Self {
        if let Some(later) = later {
            (self.phase, self.level) = (later.phase.or(self.phase), later.level.or(self.level));
            self.stage.extend_from_slice(&later.stage);
        }
        self
    }
}
