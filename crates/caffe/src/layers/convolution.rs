//! Convolution: a few images at a time are laid out as columns, and each group is one matrix product.

use vaddr::{Result, VPtr};
use vaddr_tensor::Matrix;

use super::interface::{Blob, Io, Layer, MANY, Pass, Setup};
use super::window::{pair, slide};
use crate::kernels::{Kernels, Window};
use crate::shape::Shape;
use crate::{not_implemented, require};

struct Convolution {
    window: Window,
    images: usize,
    images_at_once: usize,
    channels: usize,
    filters: usize,
    groups: usize,
    /// A 1x1 window that skips nothing: the images are their own columns.
    is_direct: bool,
}

pub fn make(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    setup.expect(MANY, setup.bottoms.len()..=setup.bottoms.len())?;
    let (given, bottom) =
        (setup.def.convolution_param.clone().unwrap_or_default(), setup.common_shape()?);
    let axis = bottom.axis(given.axis())?;
    let (images, channels, sides) = (bottom.count(..axis), bottom[axis], &bottom[axis + 1..]);
    if !(1..=2).contains(&sides.len()) {
        let axes = sides.len();
        return Err(not_implemented(format_args!("convolution over {axes} axes, as of {bottom},")));
    }
    let settings = [
        pair(
            ["kernel_size", "kernel"],
            &given.kernel_size,
            [given.kernel_h, given.kernel_w],
            None,
        )?,
        pair(["pad"; 2], &given.pad, [given.pad_h, given.pad_w], Some(0))?,
        pair(["stride"; 2], &given.stride, [given.stride_h, given.stride_w], Some(1))?,
        pair(["dilation"; 2], &given.dilation, [None; 2], Some(1))?,
    ];
    let along = |input, settings: [u32; 4]| {
        slide(input, settings, |room| room.div_euclid(settings[2].into()) + 1)
    };
    let y = match sides {
        &[height, _] => along(height, settings.map(|[y, _]| y))?,
        _ => {
            require!(settings.iter().all(|[y, x]| y == x), "{bottom} has no height to set apart");
            along(1, [1, 0, 1, 1])?
        }
    };
    let window = Window { y, x: along(sides[sides.len() - 1], settings.map(|[_, x]| x))? };
    let slides = &[window.y, window.x][2 - sides.len()..];

    let (filters, groups) = (given.num_output() as usize, given.group() as usize);
    require!(filters > 0, "it needs a num_output of at least 1");
    require!(
        groups > 0 && channels.is_multiple_of(groups) && filters.is_multiple_of(groups),
        "group {groups} must divide the {channels} channels and the num_output of {filters}"
    );
    let (mut top, mut weights) =
        ([&bottom[..axis], &[filters]].concat(), vec![filters, channels / groups]);
    top.extend(slides.iter().map(|slide| slide.output as usize));
    weights.extend(slides.iter().map(|slide| slide.size as usize));
    setup.tops = vec![Shape::new(&top)?; setup.bottoms.len()];
    setup.add_param(&weights, given.weight_filler.clone())?;
    if given.bias_term() {
        setup.add_param(&[filters], given.bias_filler)?;
    }

    let columns = Shape::new(&[channels, window.taps(), window.outputs()]);
    let columns = columns.map_err(|error| error.context("the columns of one image"))?.count(..);
    let is_direct = slides.iter().all(|slide| (slide.size, slide.pad, slide.stride) == (1, 0, 1));
    let images_at_once =
        if is_direct { images } else { (setup.working_set / columns).clamp(1, images) };
    setup.scratch_len =
        (filters * window.outputs()).max(if is_direct { 0 } else { images_at_once * columns });
    Ok(Box::new(Convolution {
        window,
        images,
        images_at_once,
        channels,
        filters,
        groups,
        is_direct,
    }))
}

impl Convolution {
    fn bottom_dim(&self) -> usize {
        self.channels * self.window.inputs()
    }

    fn top_dim(&self) -> usize {
        self.filters * self.window.outputs()
    }

    fn columns_dim(&self) -> usize {
        self.channels * self.window.taps() * self.window.outputs()
    }

    /// The first image of each run, and how many it has.
    fn runs(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.images)
            .step_by(self.images_at_once)
            .map(|n| (n, self.images_at_once.min(self.images - n)))
    }

    /// Group `g` of the weights, which serves every image.
    fn weights_of(&self, weights: VPtr<f32>, g: usize) -> Matrix<f32> {
        let (rows, depth) =
            (self.filters / self.groups, self.channels / self.groups * self.window.taps());
        Matrix::new(weights + g * rows * depth, rows, depth).with_batch_stride(0)
    }

    /// Group `g` of images that have `dim` elements each, as rows of output pixels.
    fn group_of(&self, images: VPtr<f32>, dim: usize, g: usize) -> Matrix<f32> {
        let (offset, pixels) = (dim / self.groups, self.window.outputs());
        Matrix::new(images + g * offset, offset / pixels, pixels).with_batch_stride(dim)
    }

    fn columns(&self, on: &Kernels, io: &Io, images: VPtr<f32>, count: usize) -> Result<VPtr<f32>> {
        if self.is_direct {
            return Ok(images);
        }
        on.unfold_columns(
            count * self.channels * self.window.taps(),
            self.window,
            images,
            io.scratch,
        )?;
        Ok(io.scratch)
    }

    fn add_to_weight_diff(&self, on: &Kernels, io: &Io, bottom: &Blob, top: &Blob) -> Result<()> {
        let (top_dim, columns_dim) = (self.top_dim(), self.columns_dim());
        for (first, count) in self.runs() {
            let columns = self.columns(on, io, bottom.data + first * self.bottom_dim(), count)?;
            for (n, g) in (0..count).flat_map(|n| (0..self.groups).map(move |g| (n, g))) {
                let top_diff = self.group_of(top.diff + (first + n) * top_dim, top_dim, g);
                let seen = self.group_of(columns + n * columns_dim, columns_dim, g);
                on.blas.gemm(
                    1.0,
                    top_diff,
                    seen.transposed(),
                    1.0,
                    self.weights_of(io.params[0].diff, g),
                )?;
            }
        }
        Ok(())
    }

    fn find_bottom_diff(&self, on: &Kernels, io: &Io, bottom: &Blob, top: &Blob) -> Result<()> {
        for (n, count) in self.runs() {
            let images = bottom.diff + n * self.bottom_dim();
            let columns = if self.is_direct { images } else { io.scratch };
            for g in 0..self.groups {
                let weights = self.weights_of(io.params[0].data, g).transposed();
                let top_diff = self.group_of(top.diff + n * self.top_dim(), self.top_dim(), g);
                let out = self.group_of(columns, self.columns_dim(), g);
                on.blas.gemm_batched(count, 1.0, weights, top_diff, 0.0, out)?;
            }
            if !self.is_direct {
                let rows = count * self.channels * self.window.y.input as usize;
                on.fold_columns(rows, self.window, columns, images)?;
            }
        }
        Ok(())
    }
}

impl Layer for Convolution {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        let bias = io.params.get(1);
        for (bottom, top) in io.bottoms.iter().zip(&io.tops) {
            if let Some(bias) = bias {
                on.spread(
                    self.images * self.filters,
                    self.window.outputs(),
                    self.filters,
                    bias.data,
                    top.data,
                )?;
            }
            for (n, count) in self.runs() {
                let columns = self.columns(on, io, bottom.data + n * self.bottom_dim(), count)?;
                for g in 0..self.groups {
                    let weights = self.weights_of(io.params[0].data, g);
                    let seen = self.group_of(columns, self.columns_dim(), g);
                    let out = self.group_of(top.data + n * self.top_dim(), self.top_dim(), g);
                    on.blas.gemm_batched(count, 1.0, weights, seen, bias.is_some().into(), out)?;
                }
            }
        }
        Ok(())
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        for (bottom, top) in io.bottoms.iter().zip(&io.tops) {
            if let Some(bias_diff) = io.params.get(1).and_then(Blob::wanted_diff) {
                on.stream().fill(io.scratch, 0.0, self.top_dim())?;
                on.add_to_row(self.images, self.top_dim(), top.diff, io.scratch)?;
                on.add_rows(self.filters, self.window.outputs(), io.scratch, bias_diff)?;
            }
            if io.params[0].wanted_diff().is_some() {
                self.add_to_weight_diff(on, io, bottom, top)?;
            }
            if bottom.wanted_diff().is_some() {
                self.find_bottom_diff(on, io, bottom, top)?;
            }
        }
        Ok(())
    }
}
