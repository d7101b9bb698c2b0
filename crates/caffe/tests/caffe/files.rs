//! The definitions and weights that are accepted, and the errors for the rest.

use std::path::Path;

use vaddr::ErrorKind::{InvalidInput, OutOfMemory, TooLarge, Unsupported};
use vaddr_caffe::{Net, NetOptions, Phase, TrainOptions, write_arrays};
use vaddr_tensor::{Context, Tensor};

use crate::{Folder, assert_refused, blob, case, contexts, cpu, train, values};

const INPUT: &str = "layer { name: 'in' type: 'Input' top: 'x' top: 'label'
    input_param { shape { dim: [2, 4, 5, 5] } shape { dim: 2 } } }\n";

fn with_layer(layer: &str) -> vaddr::Result<Net> {
    Folder::new().net(
        &format!("{INPUT}layer {{ name: 'it' bottom: 'x' top: 'y' {layer} }}"),
        Phase::Test,
        &cpu(),
    )
}

#[test]
fn every_form_of_prototxt_is_taken_as_caffe_takes_it() {
    let refused = [
        ("slashes", ":1:1: "),
        ("scalar_no_colon", ":2:96: "),
        ("unknown_field", ":2:85: the setting foo"),
        ("unknown_bottom", "bottom \"x\""),
        ("duplicate_scalar", ":2:111: 'num_output' is already set"),
        ("float_for_int", ":2:97: "),
        ("mixed_v1", "`layers`"),
    ];
    let forms = Path::new("tests/syntax").read_dir().unwrap().map(|entry| {
        let path = entry.unwrap().path();
        let ran = Net::open(&path, Phase::Test, &NetOptions::default(), &cpu())
            .and_then(|mut net| net.forward());
        match (refused.iter().find(|(name, _)| path.file_stem().unwrap() == *name), ran) {
            (Some((_, cause)), Err(error)) => assert!(error.to_string().contains(cause), "{error}"),
            (refusal, ran) => assert!(refusal.is_none() && ran.is_ok(), "{path:?}: {ran:?}"),
        }
    });
    assert_eq!(forms.count(), 25);
}

#[test]
fn other_encodings_and_line_ends_are_read() {
    let (folder, text) = (Folder::new(), format!("# café\n{INPUT}"));
    let utf16: Vec<u8> =
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1: Vec<u8> = text.chars().map(|letter| letter as u8).collect();
    for bytes in [utf16, latin1, text.replace('\n', "\r").into()] {
        let net =
            Net::open(folder.write("net", bytes), Phase::Test, &NetOptions::default(), &cpu())
                .unwrap();
        assert_eq!(blob(&net, "x").len(), 200);
    }
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (layer, name) in [
        ("type: 'HDF5Data'", "\"HDF5Data\""),
        ("type: 'Python' python_param { module: 'm' }", "\"Python\""),
        ("type: 'ReLU' relu_param { cap: 6 }", "cap of ReLUParameter"),
        ("type: 'Pooling' pooling_param { pool: STOCHASTIC kernel_size: 2 }", "STOCHASTIC"),
        ("type: 'Pooling' top: 'mask' pooling_param { kernel_size: 2 }", "mask"),
        (
            "type: 'Convolution' convolution_param { axis: 0 num_output: 1 kernel_size: 1 }",
            "over 3 axes",
        ),
        (
            "type: 'InnerProduct' inner_product_param { num_output: 1 weight_filler { type: 'he' } }",
            "\"he\"",
        ),
    ] {
        assert_refused(with_layer(layer), Unsupported, &["net.prototxt", name]);
    }
    let old = "input: 'x' input_shape { dim: 1 } layers { type: BNLL bottom: 'x' top: 'y' }";
    assert_refused(Folder::new().net(old, Phase::Test, &cpu()), Unsupported, &["BNLL"]);
    for setting in ["type: 'AdamW'", "lr_policy: 'cosine'", "snapshot_diff: true"] {
        let name = setting.replace("true", "diff").replace('\'', "");
        assert_refused(
            Folder::new().solver(INPUT, setting),
            Unsupported,
            &[name.split(' ').next_back().unwrap()],
        );
    }
}

#[test]
fn one_error_names_all_that_is_not_implemented() {
    let layers = "layer { name: 'a' type: 'Python' top: 'a' python_param { layer: '}' # }
            } }
        layer { name: 'b' type: 'Pooling' bottom: 'x' top: 'b' pooling_param { pool: STOCHASTIC } }
        layer { name: 'c' type: 'WindowData' include { phase: TEST } window_data_param < crop_size: 1, scale: [1, - 2] >; }
        layer { name: 'd' type: 'Python' }";
    let (folder, parts) = (
        Folder::new(),
        ["layer \"a\", and 1 more: the layer type \"Python\"", "STOCHASTIC", "\"WindowData\""],
    );
    let solver = folder
        .solver(&format!("{INPUT}{layers}"), "lr_policy: 'fixed' test_iter: 1 test_interval: 1")
        .unwrap();
    assert_refused(train(&solver, &["cpu"], TrainOptions::default()), Unsupported, &parts);
    let forks = "\nlayer { type: 'ReLU' relu_param { cap: 6 } }\nlayer { type: 'ReLU' quantize { bits: 8 } }";
    assert_refused(
        folder.net(&format!("{INPUT}{layers}{forks}"), Phase::Test, &cpu()),
        Unsupported,
        &[&parts[..], &[":8:35: the setting cap", ":9:22: the setting quantize"]].concat(),
    );
}

#[test]
fn what_a_net_does_not_use_is_no_obstacle() {
    let unused = "layer { type: 'HDF5Data' top: 'h' include { phase: TRAIN } hdf5_data_param { source: 'none' } }
        layer { type: 'ReLU' bottom: 'x' top: 'y' image_data_param { source: 'none' } power_param { power: 2 } }";
    assert_eq!(
        blob(&Folder::new().net(&format!("{INPUT}{unused}"), Phase::Test, &cpu()).unwrap(), "y")
            .len(),
        200
    );
}

#[test]
fn a_solver_refuses_what_its_type_cannot_take() {
    for (settings, cause) in [
        ("type: 'AdaGrad' momentum: 0.9", "takes no momentum"),
        ("type: 'RMSProp' rms_decay: 1", "rms_decay"),
        ("type: 'Adam' momentum2: 1", "momentum2"),
        ("type: 'AdaDelta' delta: nan", "delta"),
        ("type: 'Adam' solver_type: NESTEROV", "disagree"),
    ] {
        assert_refused(
            Folder::new().solver(INPUT, &format!("lr_policy: 'fixed' {settings}")),
            InvalidInput,
            &[cause],
        );
    }
}

#[test]
fn inference_takes_no_memory_for_derivatives_and_fills_only_what_no_file_has() {
    let (folder, text) =
        (Folder::new(), std::fs::read_to_string(case("lenet/net.prototxt")).unwrap());
    let (path, mut options) = (
        folder.write("net", text.replace("name: \"ip2\"", "name: \"head\"")),
        NetOptions::default(),
    );
    options.seed = Some(1);
    let weights = [case("lenet/weights.caffemodel")];
    let [(mut tested, less), (trained, more)] = [Phase::Test, Phase::Train].map(|phase| {
        let context = Context::open("opencl").unwrap();
        (Net::open_with_weights(&path, phase, &options, &context, &weights).unwrap(), context)
    });
    let live = |context: &Context| context.device().stats().live_bytes;
    let learnt: usize = values(tested.parameters()).iter().map(|(_, values)| values.len()).sum();
    assert!(live(&less) + 4 * (learnt + blob(&tested, "conv1").len()) as u64 <= live(&more));
    tested.forward().and_then(|_| tested.backward()).unwrap();
    assert!(live(&less) >= live(&more));
    let mut in_turn = Net::open(&path, Phase::Test, &options, &cpu()).unwrap();
    in_turn.load_weights(&weights[0]).unwrap();
    assert_eq!(values(in_turn.parameters()), values(trained.parameters()));
}

#[test]
fn a_mistake_in_a_layer_is_named() {
    for (layer, cause) in [
        ("type: 'Convolution' convolution_param { num_output: 3 }", "needs a kernel_size"),
        ("type: 'Convolution' convolution_param { num_output: 3 kernel_size: 6 }", "does not fit"),
        (
            "type: 'Convolution' convolution_param { num_output: 3 kernel_size: 1 group: 2 }",
            "group 2",
        ),
        (
            "type: 'Convolution' convolution_param { num_output: 3 kernel_size: 1 stride: 0 }",
            "stride",
        ),
        (
            "type: 'Convolution' convolution_param { num_output: 1 kernel_size: 9 dilation: 4294967295 }",
            "too large",
        ),
        (
            "type: 'Convolution' convolution_param { num_output: 3 kernel_size: 1 kernel_h: 1 }",
            "kernel_w",
        ),
        ("type: 'Pooling' pooling_param { kernel_size: 2 pad: 2 }", "pad"),
        ("type: 'LRN' lrn_param { local_size: 4 }", "odd"),
        ("type: 'Dropout' dropout_param { dropout_ratio: nan }", "dropout_ratio"),
        ("type: 'Slice' top: 'z' slice_param { slice_point: 4 }", "slice_point"),
        ("type: 'Slice' top: 'y'", "made already"),
        ("type: 'Concat' bottom: 'label'", "[2, 4, 5, 5] and [2]"),
        ("type: 'Eltwise' bottom: 'label'", "[2, 4, 5, 5] and [2]"),
        ("type: 'Softmax' softmax_param { axis: 4 }", "no axis 4"),
        ("type: 'SoftmaxWithLoss' bottom: 'label'", "50 labels"),
        ("type: 'ReLU' bottom: 'x'", "1 bottom"),
        (
            "type: 'Deconvolution' convolution_param { num_output: 1 kernel_size: 1 pad: 3 }",
            "leaves nothing",
        ),
        (
            "type: 'Deconvolution' convolution_param { num_output: 1 kernel_size: 1 stride: 4294967295 }",
            "too large",
        ),
        ("type: 'Scale' bottom: 'label'", "[2] is not that of [2, 4, 5, 5] from axis 1"),
        ("type: 'Bias' bias_param { num_axes: 4 }", "no 4 axes"),
        ("type: 'BatchNorm' batch_norm_param { eps: -1 }", "eps"),
        ("type: 'Reshape' reshape_param { shape { dim: [3, -1] } }", "cannot hold"),
        ("type: 'Reshape' reshape_param { shape { dim: [-1, -1] } }", "shorter than 1"),
        ("type: 'Reshape' reshape_param { axis: 3 num_axes: 2 }", "no 2 axes"),
        ("type: 'Crop' bottom: 'x' crop_param { offset: 1 }", "does not fit"),
        ("type: 'Crop' bottom: 'label'", "as many axes"),
        ("type: 'EuclideanLoss' bottom: 'label'", "[2, 4, 5, 5] and [2]"),
        ("type: 'ContrastiveLoss' bottom: 'x' bottom: 'x'", "2 pairs"),
        ("type: 'ReLU' param { lr_mult: 1 }", "param"),
        ("type: 'ReLU' loss_weight: [1, 2]", "loss_weight"),
    ] {
        assert_refused(with_layer(layer), InvalidInput, &["layer \"it\"", cause]);
    }
}

#[test]
fn a_number_that_is_no_enum_value_and_a_name_with_two_meanings_are_refused() {
    assert_refused(
        with_layer("type: 'Pooling' pooling_param { pool: 7 }"),
        InvalidInput,
        &["7 is no value of pool"],
    );
    let product = "type: 'InnerProduct' inner_product_param { num_output: 2 }";
    let twice = format!("{product} }} layer {{ name: 'it' bottom: 'x' top: 'z' {product}");
    assert_refused(with_layer(&twice), InvalidInput, &["the same name"]);
}

#[test]
fn absurd_sizes_and_deep_nesting_are_refused() {
    let net =
        |text: &str, spec| Folder::new().net(text, Phase::Test, &Context::open(spec).unwrap());
    let input = |dims| format!("input: 'x' input_shape {{ dim: [{dims}] }}");
    assert_refused(net(&input("99999999999, 99999999999"), "cpu"), TooLarge, &["99999999999"]);
    assert_refused(net(&input("4, -1"), "cpu"), InvalidInput, &["[4, -1]"]);
    assert_refused(net(&input("1000, 1000"), "cpu,budget=1MiB"), OutOfMemory, &["x"]);
    assert_refused(
        with_layer("type: 'InnerProduct' inner_product_param { num_output: 400000000 }"),
        TooLarge,
        &[],
    );
    assert_refused(net(&"layer { ".repeat(100_000), "cpu"), Unsupported, &[":1:9: "]);
    assert_refused(net(&input(&"[".repeat(100_000)), "cpu"), InvalidInput, &[":1:32: "]);
    assert_refused(net("layer { name: 'a'\n\n", "cpu"), InvalidInput, &[":1:18: ", "end of input"]);
    let groups = Folder::new();
    let nested = groups.write("deep", vec![0x7b; 100_000]);
    assert_refused(
        with_layer("type: 'ReLU'").unwrap().load_weights(nested),
        InvalidInput,
        &["deep", "damaged"],
    );
}

#[test]
fn broken_weights_change_nothing() {
    let (folder, whole) = (Folder::new(), std::fs::read(case("lenet/weights.caffemodel")).unwrap());
    let text = std::fs::read_to_string(case("lenet/net.prototxt")).unwrap();
    let mut net =
        folder.net(&text.replace("num_output: 10", "num_output: 11"), Phase::Test, &cpu()).unwrap();
    let before = values(net.parameters());
    for (bytes, cause) in
        [(&whole[..0], "no layers"), (&whole[..9000], "truncated"), (&whole[..], "[10, 31]")]
    {
        assert_refused(net.load_weights(folder.write("w", bytes)), InvalidInput, &["/w: ", cause]);
    }
    assert_eq!(values(net.parameters()), before);
}

#[test]
fn rules_pick_layers_by_phase_level_and_stage() {
    let rules = [
        "include { phase: TRAIN }",
        "exclude { phase: TRAIN }",
        "include { min_level: 2 }",
        "include { stage: 'a' not_stage: 'b' } include { max_level: -1 }",
    ];
    let layer = |(i, rule)| format!("layer {{ type: 'ReLU' bottom: 'x' top: '{i}' {rule} }}");
    let folder = Folder::new();
    let path = folder.text(
        "net",
        &(INPUT.to_owned() + &rules.iter().enumerate().map(layer).collect::<String>()),
    );
    for (phase, level, stages, expected) in [
        (Phase::Train, 0, "", "0"),
        (Phase::Test, 2, "a", "123"),
        (Phase::Test, 1, "a,b", "1"),
        (Phase::Train, -1, "b", "03"),
    ] {
        let mut options = NetOptions::default();
        (options.level, options.stages) =
            (Some(level), stages.split(',').map(String::from).collect());
        let blobs = Net::open(&path, phase, &options, &cpu()).unwrap().blobs().unwrap();
        assert_eq!(blobs[2..].iter().map(|(name, _)| name.as_str()).collect::<String>(), expected);
    }
}

#[test]
fn v1_layers_keep_their_rates_and_their_shared_parameters() {
    let old = "input: 'x' input_dim: [2, 3, 1, 1] input: 'label' input_dim: [2, 1, 1, 1]
        layers { name: 'a' type: INNER_PRODUCT bottom: 'x' top: 'a' param: 'w' blobs_lr: [0, 2] weight_decay: [1, 0]
            inner_product_param { num_output: 3 weight_filler { value: 1 } bias_filler { value: 1 } } }
        layers { name: 'b' type: INNER_PRODUCT bottom: 'a' top: 'b' param: 'w' inner_product_param { num_output: 3 } }
        layers { type: SOFTMAX_LOSS bottom: 'b' bottom: 'label' }";
    let folder = Folder::new();
    let settings = "lr_policy: 'fixed' base_lr: 0.3 weight_decay: 1 max_iter: 1";
    let trained =
        train(&folder.solver(old, settings).unwrap(), &["cpu"], TrainOptions::default()).unwrap();
    let parameters = values(trained.net.parameters());
    for (index, expected) in
        [(0, &[1.0; 9][..]), (1, &[1.0; 3]), (2, &[1.0; 9]), (3, &[0.2, -0.1, -0.1])]
    {
        crate::assert_close(&parameters[index].0, &parameters[index].1, expected);
    }
}

#[test]
fn fillers_have_their_distributions() {
    let filled = |filler: &str| {
        let layer = format!(
            "type: 'Convolution' convolution_param {{ num_output: 400 kernel_size: 4 weight_filler {{ {filler} }} }}"
        );
        values(with_layer(&layer).unwrap().parameters()).swap_remove(0).1
    };
    for (filler, mean, variance) in [
        ("value: 2", 2.0, 0.0),
        ("type: 'uniform' min: 1 max: 4", 2.5, 0.75),
        ("type: 'gaussian' mean: 1 std: 2", 1.0, 4.0),
        ("type: 'gaussian' sparse: 200", 0.0, 0.5),
        ("type: 'xavier'", 0.0, 1.0 / 64.0),
        ("type: 'xavier' variance_norm: FAN_OUT", 0.0, 1.0 / 6400.0),
        ("type: 'msra' variance_norm: AVERAGE", 0.0, 2.0 / 3232.0),
        ("type: 'positive_unitball'", 1.0 / 64.0, 1.0 / 64.0 / 64.0 / 3.0),
    ] {
        let values = filled(filler);
        let moment = |power| {
            values.iter().map(|value| (value - mean).powi(power)).sum::<f32>() / values.len() as f32
        };
        assert!(moment(1).abs() <= 0.03 * f32::sqrt(variance), "{filler}");
        assert!((moment(2) - variance).abs() <= 0.05 * variance, "{filler}");
    }
    assert_eq!(filled("type: 'bilinear'")[..6], [0.0625, 0.1875, 0.1875, 0.0625, 0.1875, 0.5625]);
}

#[test]
fn labels_out_of_range_are_errors() {
    for (context, kind) in contexts()
        .flat_map(|context| ["SoftmaxWithLoss", "Accuracy"].map(|kind| (context.clone(), kind)))
    {
        let text = format!(
            "{INPUT}layer {{ type: 'Flatten' bottom: 'x' top: 'f' }} layer {{ type: '{kind}' bottom: 'f' bottom: 'label' top: 'y' }}"
        );
        let mut net = Folder::new().net(&text, Phase::Test, &context).unwrap();
        for label in [100.0, -1.0, 1e30, 0.5, f32::NAN] {
            net.set_input("label", &[99.0, label]).unwrap();
            assert_refused(
                net.forward(),
                InvalidInput,
                &[kind, &format!("label {label} of sample 1"), "0 to 99"],
            );
        }
    }
}

#[test]
fn input_files_hold_whole_batches_and_names_stay_in_their_folder() {
    let (folder, mut options) = (Folder::new(), NetOptions::default());
    let path = folder
        .text("net", "input: ['a/b', '../c'] input_shape { dim: [2, 3] } input_shape { dim: 2 }");
    options.input = Some(folder.path("in"));
    let open = |first: &[usize], second: &[usize]| {
        let counting = |shape: &[usize]| {
            let values: Vec<f32> = (0..shape.iter().product()).map(|i: usize| i as f32).collect();
            Tensor::from_slice(&cpu(), shape, &values).unwrap()
        };
        write_arrays(
            folder.path("in"),
            &[("a/b".into(), counting(first)), ("../c".into(), counting(second))],
        )
        .unwrap();
        Net::open(&path, Phase::Test, &options, &cpu())
    };
    let mut net = open(&[4, 3], &[4, 1]).unwrap();
    assert!(folder.path("in/a/b.npy").exists() && !folder.path("c.npy").exists());
    for expected in [[0.0, 1.0], [2.0, 3.0], [0.0, 1.0]] {
        assert_eq!(net.forward().map(|_| blob(&net, "../c")).unwrap(), expected);
    }
    assert_refused(open(&[3, 2], &[2]), InvalidInput, &["b.npy", "[3, 2]", "[2, 3]"]);
    assert_refused(open(&[3, 3], &[2]), InvalidInput, &["b.npy", "[3, 3]"]);
    assert_refused(open(&[4, 3], &[2]), InvalidInput, &["1 batches", "have 2"]);
}
