//! Pooling: the largest or the mean of each window.

use vaddr::Result;

use super::interface::{Io, Layer, Pass, Setup};
use super::window::{pair, slide};
use crate::files::proto::pooling_parameter::{PoolMethod, RoundMode};
use crate::kernels::{Kernels, Window};
use crate::require;
use crate::shape::Shape;

struct Pooling {
    window: Window,
    planes: usize,
    takes_largest: bool,
}

pub fn make(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    let given = setup.def.pooling_param.unwrap_or_default();
    let [images, channels, height, width] = setup.only_bottom()?.images()?;
    let pad = pair(["pad"; 2], given.pad.as_slice(), [given.pad_h, given.pad_w], Some(0))?;
    let stride =
        pair(["stride"; 2], given.stride.as_slice(), [given.stride_h, given.stride_w], Some(1))?;
    let size = if given.global_pooling() {
        let is_sized = given.kernel_size.or(given.kernel_h).or(given.kernel_w).is_some();
        require!(
            !is_sized && (pad, stride) == ([0; 2], [1; 2]),
            "global_pooling takes no kernel_size, pad or stride"
        );
        [height as u32, width as u32]
    } else {
        pair(
            ["kernel_size", "kernel"],
            given.kernel_size.as_slice(),
            [given.kernel_h, given.kernel_w],
            None,
        )?
    };
    let along = |input: usize, axis: usize| {
        require!(
            pad[axis] < size[axis],
            "its pad {pad:?} must be less than its kernel_size {size:?}"
        );
        slide(input, [size[axis], pad[axis], stride[axis], 1], |room| {
            let step = i64::from(stride[axis]);
            let rounding = if given.round_mode() == RoundMode::Ceil { step - 1 } else { 0 };
            let last = (room + rounding).div_euclid(step);
            // Caffe drops a last window that starts beyond the image only if there is padding.
            let is_dropped = pad != [0; 2] && last * step >= input as i64 + i64::from(pad[axis]);
            last + i64::from(!is_dropped)
        })
    };
    let window = Window { y: along(height, 0)?, x: along(width, 1)? };
    let top = Shape::new(&[images, channels, window.y.output as usize, window.x.output as usize])?;
    let takes_largest = given.pool() == PoolMethod::Max;
    setup.kept.extend(takes_largest.then(|| top.count(..)));
    setup.tops.push(top);
    Ok(Box::new(Pooling { window, planes: images * channels, takes_largest }))
}

impl Layer for Pooling {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        let (rows, x, y) =
            (self.planes * self.window.y.output as usize, io.bottoms[0].data, io.tops[0].data);
        if self.takes_largest {
            on.pool_largest(rows, self.window, x, y, io.kept[0].cast())
        } else {
            on.pool_mean(rows, self.window, x, y)
        }
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        let (&Self { window, planes, .. }, dy, dx) = (self, io.tops[0].diff, io.bottoms[0].diff);
        if self.takes_largest && on.tuning.is_gpu() {
            on.unpool_pixels(planes * window.inputs(), window, io.kept[0].cast(), dy, dx)
        } else if self.takes_largest {
            on.unpool_largest(planes, window.inputs(), window.outputs(), io.kept[0].cast(), dy, dx)
        } else {
            on.unpool_mean(planes * window.y.input as usize, window, dy, dx)
        }
    }
}
