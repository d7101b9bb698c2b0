//! The well-known nets for ImageNet, without their data. Each reads the blobs `data` and `label`.

#![allow(dead_code, reason = "each benchmark takes some")]

use std::fmt::Write;

/// A net's text, and the blob that its next layer reads.
struct Text {
    layers: String,
    top: String,
    count: usize,
}

/// The layer that feeds a net from `.npy` files, or with zeros.
pub fn input(batch: usize, side: usize) -> String {
    let shapes = format!("shape {{ dim: [{batch}, 3, {side}, {side}] }} shape {{ dim: {batch} }}");
    format!("layer {{ type: 'Input' top: 'data' top: 'label' input_param {{ {shapes} }} }}\n")
}

impl Text {
    fn new() -> Self {
        Self { layers: String::new(), top: "data".into(), count: 0 }
    }

    fn add(&mut self, kind: &str, settings: &str) -> &mut Self {
        self.count += 1;
        let (name, bottom) = (format!("{kind}{}", self.count), self.top.clone());
        if !matches!(kind, "ReLU" | "Dropout" | "BatchNorm" | "Scale") {
            self.top = name.clone();
        }
        let top = &self.top;
        writeln!(
            self.layers,
            "layer {{ name: '{name}' type: '{kind}' bottom: '{bottom}' top: '{top}' {settings} }}"
        )
        .unwrap();
        self
    }

    fn filter(&mut self, filters: usize, size: usize, more: &str) -> &mut Self {
        let pad = if size == 11 { 0 } else { size / 2 };
        let settings = format!(
            "num_output: {filters} kernel_size: {size} pad: {pad} {more} weight_filler {{ type: 'msra' }}"
        );
        self.add("Convolution", &format!("convolution_param {{ {settings} }}"))
    }

    fn convolve(&mut self, filters: usize, size: usize, more: &str) -> &mut Self {
        self.filter(filters, size, more).add("ReLU", "")
    }

    fn normalised(
        &mut self,
        filters: usize,
        size: usize,
        stride: usize,
        groups: usize,
    ) -> &mut Self {
        self.filter(filters, size, &format!("stride: {stride} group: {groups} bias_term: false"));
        self.add("BatchNorm", "").add("Scale", "scale_param { bias_term: true }")
    }

    fn pool(&mut self, size: usize, more: &str) -> &mut Self {
        self.add("Pooling", &format!("pooling_param {{ kernel_size: {size} {more} }}"))
    }

    /// Each width but the last is a hidden layer.
    fn classify(&mut self, widths: &[usize]) -> String {
        for (number, width) in widths.iter().enumerate() {
            self.add("InnerProduct", &format!("inner_product_param {{ num_output: {width} weight_filler {{ type: 'xavier' }} }}"));
            if number + 1 < widths.len() {
                self.add("ReLU", "").add("Dropout", "");
            }
        }
        self.add("SoftmaxWithLoss", "bottom: 'label'").layers.clone()
    }

    fn inception(&mut self, [direct, before_3, of_3, before_5, of_5, pooled]: [usize; 6]) {
        let (input, mut bottoms) = (self.top.clone(), String::new());
        for (first, second) in
            [(direct, None), (before_3, Some((of_3, 3))), (before_5, Some((of_5, 5)))]
        {
            self.convolve(first, 1, "");
            second.into_iter().for_each(|(filters, size)| _ = self.convolve(filters, size, ""));
            write!(bottoms, "bottom: '{}' ", std::mem::replace(&mut self.top, input.clone()))
                .unwrap();
        }
        self.pool(3, "pad: 1").convolve(pooled, 1, "").add("Concat", &bottoms);
    }
}

/// AlexNet takes images of 227 pixels, as CaffeNet does. The other nets take 224.
pub fn alexnet() -> String {
    five_convolutions(|net| _ = net.add("LRN", "").pool(3, "stride: 2"))
}

pub fn caffenet() -> String {
    five_convolutions(|net| _ = net.pool(3, "stride: 2").add("LRN", ""))
}

fn five_convolutions(shrink: fn(&mut Text)) -> String {
    let mut net = Text::new();
    shrink(net.convolve(96, 11, "stride: 4"));
    shrink(net.convolve(256, 5, "group: 2"));
    net.convolve(384, 3, "")
        .convolve(384, 3, "group: 2")
        .convolve(256, 3, "group: 2")
        .pool(3, "stride: 2");
    net.classify(&[4096, 4096, 1000])
}

pub fn vgg_16() -> String {
    let mut net = Text::new();
    for (filters, layers) in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)] {
        (0..layers).for_each(|_| _ = net.convolve(filters, 3, ""));
        net.pool(2, "stride: 2");
    }
    net.classify(&[4096, 4096, 1000])
}

/// Without its two auxiliary classifiers.
pub fn googlenet() -> String {
    let mut net = Text::new();
    net.convolve(64, 7, "stride: 2").pool(3, "stride: 2").add("LRN", "");
    net.convolve(64, 1, "").convolve(192, 3, "").add("LRN", "");
    let stages: [&[[usize; 6]]; 3] = [
        &[[64, 96, 128, 16, 32, 32], [128, 128, 192, 32, 96, 64]],
        &[
            [192, 96, 208, 16, 48, 64],
            [160, 112, 224, 24, 64, 64],
            [128, 128, 256, 24, 64, 64],
            [112, 144, 288, 32, 64, 64],
            [256, 160, 320, 32, 128, 128],
        ],
        &[[256, 160, 320, 32, 128, 128], [384, 192, 384, 48, 128, 128]],
    ];
    for modules in stages {
        net.pool(3, "stride: 2");
        modules.iter().for_each(|&widths| net.inception(widths));
    }
    net.pool(7, "pool: AVE").add("Dropout", "").classify(&[1000])
}

pub fn resnet_50() -> String {
    let mut net = Text::new();
    net.normalised(64, 7, 2, 1).add("ReLU", "").pool(3, "stride: 2");
    for (width, blocks) in [(64, 3), (128, 4), (256, 6), (512, 3)] {
        for block in 0..blocks {
            let (input, stride) = (net.top.clone(), if block == 0 && width > 64 { 2 } else { 1 });
            if block == 0 {
                net.normalised(4 * width, 1, stride, 1);
            }
            let shortcut = std::mem::replace(&mut net.top, input);
            net.normalised(width, 1, stride, 1)
                .add("ReLU", "")
                .normalised(width, 3, 1, 1)
                .add("ReLU", "");
            net.normalised(4 * width, 1, 1, 1)
                .add("Eltwise", &format!("bottom: '{shortcut}'"))
                .add("ReLU", "");
        }
    }
    net.pool(7, "pool: AVE").classify(&[1000])
}

pub fn mobilenet() -> String {
    let (mut net, mut channels) = (Text::new(), 32);
    net.normalised(channels, 3, 2, 1).add("ReLU", "");
    for width in [64, 128, 128, 256, 256, 512, 512, 512, 512, 512, 512, 1024, 1024] {
        let stride = if width > channels && width > 64 { 2 } else { 1 };
        net.normalised(channels, 3, stride, channels)
            .add("ReLU", "")
            .normalised(width, 1, 1, 1)
            .add("ReLU", "");
        channels = width;
    }
    net.pool(7, "pool: AVE").classify(&[1000])
}
