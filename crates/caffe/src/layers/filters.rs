//! The three products of a bank of filters with the images that they slide over, and with their outputs.
//!
//! A few images at a time are laid out as columns, and each group is then one product of matrices.

use vaddr::{Result, VPtr};
use vaddr_tensor::Matrix;

use super::interface::Setup;
use crate::kernels::{Channels, Kernels, Window};
use crate::shape::Shape;

type Floats = VPtr<f32>;

pub struct Filters {
    window: Window,
    images: usize,
    images_at_once: usize,
    channels: usize,
    filters: usize,
    groups: usize,
    path: Path,
    /// If given, runs of so many images get derivatives of their own, behind any columns, which are then added up.
    apart_at_once: Option<usize>,
}

#[derive(Clone, Copy)]
enum Path {
    Columns,
    /// A 1x1 window that skips nothing: the images are their own columns.
    Direct,
    /// Each filter sees one channel. These are the lines of sums for the weights' derivatives.
    Depthwise(Channels),
}

impl Filters {
    pub fn new(
        setup: &mut Setup<'_>,
        window: Window,
        images: usize,
        channels: usize,
        filters: usize,
        groups: usize,
    ) -> Result<Self> {
        let (mut images_at_once, mut path) = (images, Path::Direct);
        if groups == channels && filters / groups <= 4 {
            let lines = [images, filters * window.taps(), window.x.output as usize];
            path = Path::Depthwise(setup.summed(lines, Shape::new(&lines)?.count(..))?);
        } else if [window.y, window.x]
            .iter()
            .any(|slide| (slide.size, slide.pad, slide.stride) != (1, 0, 1))
        {
            let columns = Shape::new(&[channels, window.taps(), window.outputs()]);
            let columns =
                columns.map_err(|error| error.context("the columns of one image"))?.count(..);
            (images_at_once, path) =
                ((setup.tuning.working_set / columns).clamp(1, images), Path::Columns);
            setup.scratch_len = images_at_once * columns;
        }
        let weights_len = filters * (channels / groups) * window.taps();
        let apart_at_once = match path {
            Path::Columns
                if setup.tuning.has_dear_launches
                    && weights_len.saturating_mul(images_at_once) <= setup.tuning.working_set =>
            {
                images_at_once
            }
            Path::Direct if setup.tuning.is_gpu() => {
                images.min(setup.tuning.working_set / weights_len)
            }
            _ => 0,
        };
        let apart_at_once = (apart_at_once > 2).then_some(apart_at_once);
        setup.scratch_len += apart_at_once.unwrap_or(0) * weights_len;
        Ok(Self { window, images, images_at_once, channels, filters, groups, path, apart_at_once })
    }

    /// Overwrites the outputs, unless it `adds` to them.
    pub fn convolve(
        &self,
        on: &Kernels,
        scratch: Floats,
        weights: Floats,
        images: Floats,
        outputs: Floats,
        adds: bool,
    ) -> Result<()> {
        let &Self { filters, groups, window, .. } = self;
        if let Path::Depthwise(_) = self.path {
            return on.convolve_planes(
                self.images * filters,
                filters,
                filters / groups,
                window,
                adds,
                weights,
                images,
                outputs,
            );
        }
        for (n, count) in self.runs() {
            let columns = self.columns(on, scratch, images + n * self.image_dim(), count)?;
            for g in 0..groups {
                let seen = self.group_of(columns, self.columns_dim(), g);
                let out = self.group_of(outputs + n * self.output_dim(), self.output_dim(), g);
                on.blas.gemm_batched(
                    count,
                    1.0,
                    self.weights_of(weights, g),
                    seen,
                    adds.into(),
                    out,
                )?;
            }
        }
        Ok(())
    }

    /// Overwrites each pixel with the sum of the outputs that see it, times their weights.
    pub fn deconvolve(
        &self,
        on: &Kernels,
        scratch: Floats,
        weights: Floats,
        outputs: Floats,
        images: Floats,
    ) -> Result<()> {
        let &Self { filters, groups, window, .. } = self;
        for (n, count) in self.runs() {
            let (images, planes) = (images + n * self.image_dim(), count * self.channels);
            let strips = on.tuning.strips(planes, &window);
            let columns = match self.path {
                Path::Columns => scratch,
                Path::Direct => images,
                Path::Depthwise(_) => {
                    return on.deconvolve_planes(
                        strips,
                        planes,
                        filters,
                        filters / groups,
                        window,
                        weights,
                        outputs,
                        images,
                    );
                }
            };
            for g in 0..groups {
                let given = self.group_of(outputs + n * self.output_dim(), self.output_dim(), g);
                let out = self.group_of(columns, self.columns_dim(), g);
                on.blas.gemm_batched(
                    count,
                    1.0,
                    self.weights_of(weights, g).transposed(),
                    given,
                    0.0,
                    out,
                )?;
            }
            if columns != images {
                on.fold_columns(strips, planes, window, columns, images)?;
            }
        }
        Ok(())
    }

    /// Adds to each of `sums`, which are laid out as the weights, the outputs times the pixels that its tap sees.
    pub fn correlate(
        &self,
        on: &Kernels,
        scratch: Floats,
        images: Floats,
        outputs: Floats,
        sums: Floats,
    ) -> Result<()> {
        if let Path::Depthwise(lines) = self.path {
            on.correlate_planes(
                lines.rows(),
                self.filters / self.groups,
                self.window,
                images,
                outputs,
                scratch,
            )?;
            return on.add_channels(lines, scratch, scratch + lines.elements(), sums);
        }
        let (output_dim, columns_dim) = (self.output_dim(), self.columns_dim());
        for (first, count) in self.runs_of(self.apart_at_once.unwrap_or(self.images_at_once)) {
            let columns = self.columns(on, scratch, images + first * self.image_dim(), count)?;
            if self.apart_at_once.is_some() {
                let (apart, len) = (
                    if columns == scratch { scratch + count * columns_dim } else { scratch },
                    self.filters * (self.channels / self.groups) * self.window.taps(),
                );
                for g in 0..self.groups {
                    let (given, seen) = (
                        self.group_of(outputs + first * output_dim, output_dim, g),
                        self.group_of(columns, columns_dim, g),
                    );
                    on.blas.gemm_batched(
                        count,
                        1.0,
                        given,
                        seen.transposed(),
                        0.0,
                        self.weights_of(apart, g).with_batch_stride(len),
                    )?;
                }
                on.add_to_row(count, len, apart, sums)?;
                continue;
            }
            for (n, g) in (0..count).flat_map(|n| (0..self.groups).map(move |g| (n, g))) {
                let given = self.group_of(outputs + (first + n) * output_dim, output_dim, g);
                let seen = self.group_of(columns + n * columns_dim, columns_dim, g);
                on.blas.gemm(1.0, given, seen.transposed(), 1.0, self.weights_of(sums, g))?;
            }
        }
        Ok(())
    }

    fn image_dim(&self) -> usize {
        self.channels * self.window.inputs()
    }

    fn output_dim(&self) -> usize {
        self.filters * self.window.outputs()
    }

    fn columns_dim(&self) -> usize {
        self.channels * self.window.taps() * self.window.outputs()
    }

    /// The first image of each run, and how many it has.
    fn runs(&self) -> impl Iterator<Item = (usize, usize)> {
        self.runs_of(self.images_at_once)
    }

    fn runs_of(&self, at_once: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..self.images).step_by(at_once).map(move |n| (n, at_once.min(self.images - n)))
    }

    /// Group `g` of the weights, which serves every image.
    fn weights_of(&self, weights: Floats, g: usize) -> Matrix<f32> {
        let (rows, depth) =
            (self.filters / self.groups, self.channels / self.groups * self.window.taps());
        Matrix::new(weights + g * rows * depth, rows, depth).with_batch_stride(0)
    }

    /// Group `g` of images that have `dim` elements each, as rows of output pixels.
    fn group_of(&self, images: Floats, dim: usize, g: usize) -> Matrix<f32> {
        let (offset, pixels) = (dim / self.groups, self.window.outputs());
        Matrix::new(images + g * offset, offset / pixels, pixels).with_batch_stride(dim)
    }

    fn columns(
        &self,
        on: &Kernels,
        scratch: Floats,
        images: Floats,
        count: usize,
    ) -> Result<Floats> {
        if let Path::Direct = self.path {
            return Ok(images);
        }
        let rows = count * self.channels * self.window.taps();
        if on.tuning.is_gpu() {
            on.unfold_elements(rows * self.window.outputs(), self.window, images, scratch)?;
        } else {
            on.unfold_columns(rows, self.window, images, scratch)?;
        }
        Ok(scratch)
    }
}
