//! Local response normalisation, across channels or within one.

use vaddr::{Result, VPtr};

use super::interface::{Io, Layer, Pass, Setup};
use crate::files::proto::lrn_parameter::NormRegion;
use crate::kernels::Kernels;
use crate::require;

struct Lrn {
    shape: [usize; 4],
    /// How many images it takes at a time. The backward pass works their factors out again, which saves two blobs.
    group: usize,
    /// How far the neighbours reach across channels, and within one.
    reach: [usize; 2],
    k: f32,
    /// Already divided by the number of neighbours.
    alpha: f32,
    beta: f32,
}

pub fn make(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    let (given, bottom) = (setup.def.lrn_param.unwrap_or_default(), setup.only_bottom()?);
    let (size, [images, channels, height, width]) = (given.local_size(), bottom.images()?);
    require!(size % 2 == 1, "local_size must be odd, and is {size}");
    let (half, side) = (size as usize / 2, size as f32);
    let (reach, k, neighbours) = match given.norm_region() {
        NormRegion::AcrossChannels => ([half, 0], given.k(), side),
        // Caffe uses no k here.
        NormRegion::WithinChannel => ([0, half], 1.0, side * side),
    };
    // Across channels a plane is one long line.
    let shape = if reach[1] == 0 {
        [images, channels, 1, height * width]
    } else {
        [images, channels, height, width]
    };
    let image_len = bottom.count(1..);
    let group = (setup.tuning.working_set / image_len).clamp(1, images);
    setup.scratch_len = 2 * group * image_len;
    setup.tops.push(bottom);
    Ok(Box::new(Lrn {
        shape,
        group,
        reach,
        k,
        alpha: given.alpha() / neighbours,
        beta: given.beta(),
    }))
}

impl Lrn {
    /// The first element and the length of each group of images.
    fn groups(&self) -> impl Iterator<Item = (usize, usize)> {
        let [images, image_len] = [self.shape[0], self.shape[1..].iter().product()];
        (0..images)
            .step_by(self.group)
            .map(move |first| (first * image_len, self.group.min(images - first) * image_len))
    }

    fn sum_products(&self, on: &Kernels, len: usize, [a, b, sums]: [VPtr<f32>; 3]) -> Result<()> {
        let ([_, channels, height, width], [across, within]) = (self.shape, self.reach);
        on.sum_neighbours(len / width, channels, height, width, across, within, a, b, sums)
    }

    /// Writes `y`, and returns the factors and the slopes, which are in the scratch memory.
    fn normalise(
        &self,
        on: &Kernels,
        io: &Io,
        len: usize,
        [x, y]: [VPtr<f32>; 2],
    ) -> Result<[VPtr<f32>; 2]> {
        let (factors, slopes) = (io.scratch, io.scratch + len);
        self.sum_products(on, len, [x, x, factors])?;
        let normalise =
            if self.beta == 0.75 { Kernels::normalise_by_roots } else { Kernels::normalise };
        normalise(on, len, self.k, self.alpha, self.beta, x, factors, slopes, y)
            .map(|()| [factors, slopes])
    }
}

impl Layer for Lrn {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        let (x, y) = (io.bottoms[0].data, io.tops[0].data);
        self.groups().try_for_each(|(start, len)| {
            self.normalise(on, io, len, [x + start, y + start]).map(drop)
        })
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        for (start, len) in self.groups() {
            let [x, dx, dy] =
                [io.bottoms[0].data, io.bottoms[0].diff, io.tops[0].diff].map(|it| it + start);
            // The values that this leaves in `dx` are not needed.
            let [factors, slopes] = self.normalise(on, io, len, [x, dx])?;
            self.sum_products(on, len, [dy, slopes, dx])?;
            on.normalise_back(len, x, factors, dy, dx)?;
        }
        Ok(())
    }
}
