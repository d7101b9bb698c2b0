//! Launches on a range that find their own windows, beside launches that state them.

use vaddr::{Arg, Grid};

use crate::open;
use crate::table::{Peer, Table, Target, timed};

const LAUNCHES: usize = 1000;
const LEN: usize = 64;

const EMPTY: &str =
    "kernel void k(global float *out, global const float *in, int n, int unused) {}";

/// Typical bodies for it. Each touches at most `n` elements of both pointers.
const BODIES: [(&str, &str); 5] = [
    ("element-wise", "int i = get_global_id(0); if (i < n) out[i] += in[i];"),
    ("grid-stride", "for (int i = get_global_id(0); i < n; i += get_global_size(0)) out[i] = in[n - 1 - i];"),
    ("permutation", "int i = get_global_id(0), w = n / 4; if (i < n) out[i % w * 4 + i / w] = in[i];"),
    (
        "row softmax",
        "int w = n / 4, row = get_global_id(0); if (row >= 4) return; in += row * w; out += row * w;
         float top = -INFINITY, sum = 0;
         for (int j = 0; j < w; j++) top = fmax(top, in[j]);
         for (int j = 0; j < w; j++) sum += out[j] = exp(in[j] - top);
         for (int j = 0; j < w; j++) out[j] /= sum;",
    ),
    (
        "padded convolution",
        "int w = n / 8, x = get_global_id(0) % w, y = get_global_id(0) / w; float sum = 0;
         for (int i = -1; i <= 1; i++) for (int j = -1; j <= 1; j++)
             if (y + i >= 0 && y + i < 8 && x + j >= 0 && x + j < w) sum += in[(y + i) * w + x + j];
         out[y * w + x] = sum;",
    ),
];

pub fn run(table: &mut Table) {
    let device = open("opencl");
    let (stream, flat) = (device.stream().unwrap(), device.reserve::<f32>(1 << 20).unwrap());
    let (out, input) = (&flat + 1000, &flat + 5000);
    let compile =
        |body| device.compile(&EMPTY.replace("{}", &format!("{{ {body} }}")), "", "k").unwrap();
    let launches = |kernel, pointers: [Arg<'_>; 2], unused: &mut dyn FnMut() -> i32| {
        timed(|| {
            for _ in 0..LAUNCHES {
                let args = (pointers[0], pointers[1], LEN, unused());
                // SAFETY: both pointers have `LEN` elements.
                unsafe { stream.launch(kernel, Grid::new(LEN).with_local(LEN), args) }.unwrap();
            }
            stream.sync().unwrap();
        })
    };
    let (stated, plain) =
        ([Arg::writes(out, LEN), Arg::reads(input, LEN)], [out.into(), input.into()]);
    let kernels = BODIES.map(|(name, body)| (name, compile(body)));
    let first = &kernels[0].1;
    let peer = &mut || launches(first, stated, &mut || 0);
    let peers = &mut [Peer("with extents", Target::TimeAtMost(1.05), peer)];
    table.compare(
        "footprint: a repeated launch",
        LAUNCHES,
        &mut || launches(first, plain, &mut || 0),
        peers,
    );

    let mut values = 1..;
    for (name, kernel) in &kernels {
        table.once(&format!("footprint: new values, {name}"), || {
            let mut best = |is_new: bool| {
                let mut unused = || if is_new { values.next().unwrap() } else { 0 };
                (0..5).map(|_| launches(kernel, plain, &mut unused)).min().unwrap()
            };
            format!(
                "{:.1?} more for each launch",
                best(true).saturating_sub(best(false)) / LAUNCHES as u32
            )
        });
    }
}
