//! Every layer's backward pass, against finite differences of its forward pass.

use vaddr_caffe::{Net, Phase};
use vaddr_tensor::Context;

use crate::{Folder, assert_close, blob, contexts, cpu, values};

const STEP: f32 = 1.0 / 128.0;

/// `layers` turn `x` and `y`, of (2, 4, 4, 5), and 40 labels into `out`. A random projection of that is
/// the loss.
fn net_of(layers: &str, context: &Context) -> Net {
    let text = format!(
        "force_backward: true
        layer {{ type: 'Input' top: 'x' top: 'y' input_param {{ shape {{ dim: [2, 4, 4, 5] }} }} }}
        layer {{ type: 'Input' top: 'label' input_param {{ shape {{ dim: 40 }} }} }}
        {layers}"
    );
    let projection =
        "layer { name: 'sum' type: 'InnerProduct' bottom: 'out' top: 'sum' loss_weight: 0.5
        inner_product_param { num_output: 1 axis: 0 weight_filler { type: 'uniform' min: -1 } } }";
    let text = if layers.contains("'out'") { text + projection } else { text };
    let text =
        text.replace("FILLED", "weight_filler { type: 'msra' } bias_filler { type: 'gaussian' }");
    let mut net = Folder::new().net(&text, Phase::Train, context).unwrap();
    net.set_input("label", &(0..40).map(|i| (i * 7 % 4) as f32).collect::<Vec<_>>()).unwrap();
    net
}

/// No two are close, and none is close to zero, so a step crosses no kink.
fn inputs() -> [Vec<f32>; 2] {
    let mut all: Vec<f32> = (-160..160).map(|i| (i as f32 + 0.5) * 2.5 * STEP).collect();
    fastrand::Rng::with_seed(6).shuffle(&mut all);
    [all.split_off(160), all]
}

fn feed(net: &mut Net) {
    ["x", "y"]
        .iter()
        .zip(inputs())
        .for_each(|(name, values)| net.set_input(name, &values).unwrap());
}

/// The name, the values and the gradient of each input and parameter.
fn derivatives(layers: &str, context: &Context) -> Vec<(String, Vec<f32>, Vec<f32>)> {
    let mut net = net_of(layers, context);
    feed(&mut net);
    net.forward().and_then(|_| net.backward()).unwrap();
    // Once more, since nothing may be left over from an earlier pass.
    if !layers.contains("Dropout") {
        net.clear_gradients().and_then(|()| net.forward()).and_then(|_| net.backward()).unwrap();
    }
    let used = ["x", "y"]
        .into_iter()
        .zip(inputs())
        .filter(|(name, _)| layers.contains(&format!("bottom: '{name}'")));
    let of_inputs = used.map(|(name, values)| {
        (name.into(), values, net.input_gradient(name).unwrap().to_vec().unwrap())
    });
    let of_parameters = values(net.parameters()).into_iter().zip(values(net.gradients()));
    let of_parameters =
        of_parameters.map(|((name, values), (_, gradient))| (name, values, gradient));
    let is_statistic = |name: &str| {
        let layer = name.split('.').next().unwrap();
        layers.contains(&format!("name: '{layer}' type: 'BatchNorm'"))
    };
    of_inputs
        .chain(of_parameters.filter(|(name, ..)| !name.starts_with("sum") && !is_statistic(name)))
        .collect()
}

/// The differences are taken on the CPU, and every other device must agree with its gradients.
#[track_caller]
fn check(layers: &str) {
    let context = cpu();
    let (expected, mut net) = (derivatives(layers, &context), net_of(layers, &context));
    for (name, values, gradient) in &expected {
        assert!(gradient.iter().any(|&slope| slope != 0.0), "{name} has no gradient in {layers}");
        let mut loss_at = |values: &[f32]| {
            if layers.contains("Dropout") {
                // Only a first pass has the same mask.
                net = net_of(layers, &context);
            }
            feed(&mut net);
            net.set_input(name, values).or_else(|_| net.set_parameter(name, values)).unwrap();
            net.forward().unwrap()
        };
        for (i, &slope) in gradient.iter().enumerate() {
            let [below, above] = [-STEP, STEP].map(|step| {
                let mut moved = values.clone();
                moved[i] += step;
                loss_at(&moved)
            });
            let measured = (above - below) / (2.0 * STEP);
            assert!(
                (slope - measured).abs() < 2e-3 + 2e-3 * slope.abs(),
                "{name}[{i}]: {slope}, not {measured}, in {layers}"
            );
        }
        loss_at(values);
    }
    for context in contexts() {
        for (found, (name, _, gradient)) in derivatives(layers, &context).iter().zip(&expected) {
            assert_close(
                &format!("{name} on {} in {layers}", context.device()),
                &found.2,
                gradient,
            );
        }
    }
}

fn check_each(kind: &str, blobs: &str, param: &str, settings: &[&str]) {
    for settings in settings {
        check(&format!(
            "layer {{ name: 'it' type: '{kind}' {blobs} {param}_param {{ {settings} }} }}"
        ));
    }
}

const ONE: &str = "bottom: 'x' top: 'out'";
const TWO: &str = "bottom: 'x' bottom: 'y' top: 'out'";

#[test]
fn convolution() {
    let settings = [
        "num_output: 3 kernel_size: 3 FILLED",
        "num_output: 4 group: 2 kernel_h: 2 kernel_w: 3 pad_w: 2 stride_h: 1 stride_w: 2 dilation: 2 FILLED",
        "num_output: 2 kernel_size: 1 bias_term: false FILLED",
        "num_output: 2 kernel_size: 2 pad: 1 axis: 2 FILLED",
        "num_output: 2 kernel_size: 3 pad: 2 dilation: 2 FILLED",
        "num_output: 4 group: 4 kernel_size: 3 pad: 1 bias_term: false FILLED",
        "num_output: 8 group: 4 kernel_size: [2, 3] pad: 1 stride: [3, 2] FILLED",
    ];
    check_each("Convolution", ONE, "convolution", &settings);
    check_each("Deconvolution", ONE, "convolution", &settings[..6]);
    check(
        "layer { name: 'it' type: 'Convolution' bottom: 'x' bottom: 'y' top: 'a' top: 'b'
            convolution_param { num_output: 2 kernel_size: 2 FILLED } }
        layer { type: 'Concat' bottom: 'a' bottom: 'b' top: 'out' }",
    );
}

/// Oclgrind runs this, to look for races between the workers of a row.
#[test]
fn depthwise_and_normalised() {
    check(
        "layer { name: 'it' type: 'Convolution' bottom: 'x' top: 'c'
            convolution_param { num_output: 4 group: 4 kernel_size: 3 pad: 1 stride: 2 FILLED } }
        layer { type: 'TanH' bottom: 'c' top: 'c' }
        layer { name: 'b' type: 'BatchNorm' bottom: 'c' top: 'out' batch_norm_param { eps: 0.5 } }",
    );
}

#[test]
fn pooling() {
    let settings = [
        "kernel_size: 3 stride: 2 pad: 1",
        "kernel_size: 2 stride: 2 round_mode: FLOOR",
        "global_pooling: true",
        "pool: AVE kernel_h: 3 kernel_w: 2 stride: 2 pad: 1",
        "pool: AVE kernel_size: 1 stride: 3",
        "pool: AVE global_pooling: true",
    ];
    check_each("Pooling", ONE, "pooling", &settings);
}

#[test]
fn inner_product() {
    let settings =
        ["num_output: 3 FILLED", "num_output: 3 axis: -1 transpose: true bias_term: false FILLED"];
    check_each("InnerProduct", ONE, "inner_product", &settings);
}

#[test]
fn relu_and_dropout() {
    check_each("ReLU", ONE, "relu", &["", "negative_slope: 0.2"]);
    check_each("Dropout", ONE, "dropout", &["dropout_ratio: 0.3"]);
}

#[test]
fn sigmoid_tanh_and_prelu() {
    check_each("Sigmoid", ONE, "sigmoid", &[""]);
    check_each("TanH", ONE, "tanh", &[""]);
    check_each("PReLU", ONE, "prelu", &["filler { type: 'gaussian' }", "channel_shared: true"]);
}

#[test]
fn scale_and_bias() {
    let settings = [
        "filler { type: 'gaussian' }",
        "axis: -2 num_axes: -1",
        "num_axes: 0",
        "axis: 0 num_axes: 2",
    ];
    check_each("Bias", ONE, "bias", &settings);
    check_each("Scale", ONE, "scale", &settings);
    check_each("Scale", TWO, "scale", &["axis: 0 bias_term: true"]);
    check_each("Bias", TWO, "bias", &["axis: 0"]);
}

#[test]
fn batch_norm() {
    let layer = "layer { name: 'it' type: 'BatchNorm' bottom: 'x' top: 'out'";
    check(&format!("{layer} }}"));
    let sums = "blobs { shape { dim: 4 } data: [1, 2, 3, 4] }";
    check(&format!(
        "{layer} {sums} {sums} blobs {{ shape {{ dim: 1 }} data: 2 }} batch_norm_param {{ use_global_stats: true }} }}"
    ));
}

#[test]
fn crop_and_reshape() {
    check_each(
        "Reshape",
        ONE,
        "reshape",
        &["shape { dim: [0, -1, 2] }", "axis: -1 shape { dim: 1 }"],
    );
    check(
        "layer { type: 'Input' top: 'model' input_param { shape { dim: [9, 3, 2, 2] } } }
        layer { type: 'Crop' bottom: 'x' bottom: 'model' top: 'out' crop_param { axis: 1 offset: [1, 0, 2] } }",
    );
}

#[test]
fn the_other_losses() {
    check("layer { type: 'EuclideanLoss' bottom: 'x' bottom: 'y' loss_weight: 0.1 }");
    for settings in ["", "ignore_label: 1 normalize: true"] {
        check(&format!(
            "layer {{ type: 'Reshape' bottom: 'label' top: 'row' reshape_param {{ shape {{ dim: [2, 20] }} }} }}
            layer {{ type: 'Slice' bottom: 'x' top: 'a' top: 'b' slice_param {{ slice_point: 1 }} }}
            layer {{ type: 'SigmoidCrossEntropyLoss' bottom: 'a' bottom: 'row' loss_param {{ {settings} }} }}"
        ));
    }
    for is_legacy in [false, true] {
        check(&format!(
            "layer {{ type: 'Reshape' bottom: 'x' top: 'a' reshape_param {{ shape {{ dim: [40, 4] }} }} }}
            layer {{ type: 'Reshape' bottom: 'y' top: 'b' reshape_param {{ shape {{ dim: [40, 4] }} }} }}
            layer {{ type: 'ContrastiveLoss' bottom: 'a' bottom: 'b' bottom: 'label'
                contrastive_loss_param {{ margin: 5 legacy_version: {is_legacy} }} }}"
        ));
    }
}

#[test]
fn lrn() {
    check_each(
        "LRN",
        ONE,
        "lrn",
        &["local_size: 3 k: 2", "local_size: 99", "local_size: 3 norm_region: WITHIN_CHANNEL"],
    );
}

/// A batch this large is taken in several groups, of which the last is smaller.
#[test]
fn lrn_gives_each_image_of_a_large_batch_what_it_gets_alone() {
    const LEN: usize = 5 * 100 * 100;
    let mut random = fastrand::Rng::with_seed(3);
    let images = Vec::from_iter((0..11 * LEN).map(|_| random.f32() - 0.5));
    for context in contexts() {
        let run = |x: &[f32]| {
            let text = format!(
                "force_backward: true
                layer {{ type: 'Input' top: 'x' input_param {{ shape {{ dim: [{}, 5, 100, 100] }} }} }}
                layer {{ type: 'LRN' bottom: 'x' top: 'out' loss_weight: 1 lrn_param {{ local_size: 3 }} }}",
                x.len() / LEN
            );
            let mut net = Folder::new().net(&text, Phase::Train, &context).unwrap();
            net.set_input("x", x)
                .and_then(|()| net.forward())
                .and_then(|_| net.backward())
                .unwrap();
            [blob(&net, "out"), net.input_gradient("x").unwrap().to_vec().unwrap()]
        };
        let together = run(&images);
        for start in [0, 3, 10].map(|image| image * LEN) {
            let alone = run(&images[start..][..LEN]);
            assert!(
                together.iter().zip(alone).all(|(all, one)| all[start..][..LEN] == one),
                "at {start}"
            );
        }
    }
}

#[test]
fn eltwise() {
    check_each(
        "Eltwise",
        TWO,
        "eltwise",
        &["coeff: [2, -0.5]", "operation: PROD", "operation: MAX"],
    );
    check_each(
        "Eltwise",
        "bottom: 'x' bottom: 'y' bottom: 'x' top: 'out'",
        "eltwise",
        &["", "operation: PROD"],
    );
}

#[test]
fn concat_slice_flatten_and_split() {
    check_each("Concat", TWO, "concat", &["", "concat_dim: 0", "axis: -1"]);
    check_each(
        "Slice",
        "bottom: 'x' top: 'unused' top: 'out'",
        "slice",
        &["", "slice_dim: 0", "axis: 3 slice_point: 2"],
    );
    check_each("Flatten", ONE, "flatten", &["", "axis: 0 end_axis: 2"]);
    check("layer { type: 'Split' bottom: 'x' top: 'a' top: 'b' top: 'c' loss_weight: [0, 0.1, 0] }
        layer { type: 'Eltwise' bottom: 'a' bottom: 'b' top: 'out' eltwise_param { operation: PROD } }");
}

#[test]
fn softmax_and_its_loss() {
    check_each("Softmax", ONE, "softmax", &["", "axis: -1"]);
    let settings = ["normalization: NONE", "ignore_label: 2", "normalize: false ignore_label: 0"];
    check_each("SoftmaxWithLoss", "bottom: 'x' bottom: 'label'", "loss", &settings);
}

#[test]
fn layers_in_place_spoil_no_gradient() {
    let scaled = "layer { type: 'Eltwise' bottom: 'x' bottom: 'y' top: 'out' eltwise_param { coeff: [1, 0.001] } }";
    for later in [
        "layer { type: 'ReLU' bottom: 'out' top: 'out' } layer { type: 'Dropout' bottom: 'out' top: 'out' }",
        "layer { type: 'Softmax' bottom: 'out' top: 'out' } layer { type: 'Dropout' bottom: 'out' top: 'out' }",
        "layer { type: 'LRN' bottom: 'out' top: 'out' } layer { type: 'ReLU' bottom: 'out' top: 'out' }",
        "layer { type: 'Flatten' bottom: 'out' top: 'flat' loss_weight: 0.1 } layer { type: 'ReLU' bottom: 'out' top: 'out' }",
        "layer { type: 'ReLU' bottom: 'out' top: 'out' relu_param { negative_slope: -0.5 } }",
        "layer { type: 'ReLU' bottom: 'out' top: 'out' } layer { name: 'b' type: 'BatchNorm' bottom: 'out' top: 'out' }",
        "layer { type: 'ReLU' bottom: 'out' top: 'out' } layer { type: 'Sigmoid' bottom: 'out' top: 'out' }",
        "layer { type: 'TanH' bottom: 'out' top: 'out' } layer { type: 'Dropout' bottom: 'out' top: 'out' }",
        "layer { name: 'b' type: 'BatchNorm' bottom: 'out' top: 'out' } layer { type: 'Bias' bottom: 'out' top: 'out' }",
        "layer { type: 'Scale' name: 's' bottom: 'out' top: 'out' scale_param { filler { value: -2 } } }
         layer { type: 'PReLU' bottom: 'out' top: 'out' }",
    ] {
        check(&format!("{scaled} {later}").replace("bottom: 'y'", "bottom: 'x'"));
    }
}

#[test]
fn nothing_flows_past_propagate_down() {
    let layers = "layer { type: 'Eltwise' bottom: 'x' bottom: 'y' top: 'a' }
        layer { type: 'ReLU' bottom: 'a' top: 'a' propagate_down: false }
        layer { type: 'Eltwise' bottom: 'a' bottom: 'x' top: 'out' }";
    let mut net = net_of(layers, &cpu());
    feed(&mut net);
    net.forward().and_then(|_| net.backward()).unwrap();
    let projection: Vec<f32> =
        values(net.parameters())[0].1.iter().map(|weight| weight / 2.0).collect();
    assert_close("x", &net.input_gradient("x").unwrap().to_vec().unwrap(), &projection);
    assert!(net.input_gradient("y").is_err());
}

#[test]
fn accuracy_passes_nothing_back_and_gives_ties_to_the_higher_class() {
    for context in contexts() {
        let layers =
            "layer { type: 'Accuracy' bottom: 'x' bottom: 'label' top: 'hits' loss_weight: 1 }";
        let mut net = net_of(layers, &context);
        for (label, accuracy) in [(3.0, 1.0), (0.0, 0.0)] {
            net.set_input("label", &[label; 40])
                .and_then(|()| net.forward())
                .and_then(|_| net.backward())
                .unwrap();
            assert_eq!(blob(&net, "hits"), [accuracy]);
        }
        assert!(net.input_gradient("x").is_err());
    }
}

/// A GPU has kernels of its own for many classes, for a 1×1 window on several images, and for sums over several slabs.
#[test]
fn larger_shapes_agree_on_every_device() {
    let reshaped = |dims: &str| {
        format!(
            "layer {{ type: 'Reshape' bottom: 'x' top: 'r' reshape_param {{ shape {{ dim: [{dims}] }} }} }}"
        )
    };
    let convolution = |kind: &str, top: &str, settings: &str| {
        format!(
            "layer {{ name: 'c' type: '{kind}' bottom: 'r' top: '{top}' convolution_param {{ num_output: 2 {settings} FILLED }} }}"
        )
    };
    let softmax = "layer { type: 'Softmax' bottom: 'r' top: 'out' }";
    for layers in [
        reshaped("1, 160") + softmax,
        reshaped("2, 40, 2") + softmax,
        reshaped("5, 8, 2, 2") + &convolution("Convolution", "out", "kernel_size: 1"),
        reshaped("4, 2, 4, 5") + &convolution("Deconvolution", "out", "kernel_size: 5 stride: 5"),
    ] {
        check(&layers);
    }
}
