//! The layers that only move values: Concat, Slice, Split, Flatten, Reshape and Crop.

use vaddr::{Result, VPtr};

use super::interface::{Blob, Io, Layer, MANY, Pass, Reuse, Setup};
use crate::kernels::Kernels;
use crate::require;
use crate::shape::Shape;

/// A whole blob whose `rows` rows are each made of one row of every part.
struct Parts {
    rows: usize,
    parts_are_bottoms: bool,
}

/// `old` is `concat_dim` or `slice_dim`.
fn axis_of(shape: &Shape, axis: Option<i32>, old: Option<u32>) -> Result<usize> {
    require!(axis.is_none() || old.is_none(), "give axis or its older form, not both");
    shape.axis(axis.map(i64::from).or(old.map(i64::from)).unwrap_or(1))
}

pub fn concat(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    setup.expect(MANY, 1..=1)?;
    let (given, first) = (setup.def.concat_param.unwrap_or_default(), &setup.bottoms[0]);
    let (axis, mut total) = (axis_of(first, given.axis, given.concat_dim)?, 0usize);
    for other in &setup.bottoms {
        require!(
            other.len() == first.len() && other.with_axis(axis, 1)? == first.with_axis(axis, 1)?,
            "the shapes {first} and {other} must differ only in axis {axis}"
        );
        total = total.saturating_add(other[axis]);
    }
    setup.tops.push(first.with_axis(axis, total)?);
    Ok(Box::new(Parts { rows: first.count(..axis), parts_are_bottoms: true }))
}

pub fn slice(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    setup.expect(1..=1, MANY)?;
    let (given, bottom) = (setup.def.slice_param.clone().unwrap_or_default(), &setup.bottoms[0]);
    let (axis, tops) = (axis_of(bottom, given.axis, given.slice_dim)?, setup.def.top.len());
    let (len, points) = (bottom[axis], given.slice_point);
    let edges: Vec<usize> = if points.is_empty() {
        require!(
            len.is_multiple_of(tops),
            "{tops} tops do not divide axis {axis} of {bottom} evenly"
        );
        (0..=tops).map(|top| len / tops * top).collect()
    } else {
        [0].into_iter().chain(points.iter().map(|&point| point as usize)).chain([len]).collect()
    };
    require!(
        edges.len() == tops + 1 && edges.is_sorted_by(|a, b| a < b),
        "slice_point {points:?} must cut the {len} of axis {axis} into {tops} parts, in rising order"
    );
    setup.tops = edges
        .windows(2)
        .map(|edge| bottom.with_axis(axis, edge[1] - edge[0]))
        .collect::<Result<_>>()?;
    Ok(Box::new(Parts { rows: bottom.count(..axis), parts_are_bottoms: false }))
}

impl Parts {
    /// Copies between the whole and each part that has a `side`, which is its data or its diff.
    fn copy(
        &self,
        on: &Kernels,
        io: &Io,
        side: fn(&Blob) -> Option<VPtr<f32>>,
        gathers: bool,
    ) -> Result<()> {
        let (whole, parts) = if self.parts_are_bottoms {
            (&io.tops[0], &io.bottoms)
        } else {
            (&io.bottoms[0], &io.tops)
        };
        let (whole_step, mut offset) = (whole.len / self.rows, 0);
        for part in parts {
            let len = part.len / self.rows;
            if let (Some(whole), Some(part)) = (side(whole), side(part)) {
                let ends = [(part, len), (whole + offset, whole_step)];
                let [(from, from_step), (to, to_step)] =
                    if gathers { ends } else { [ends[1], ends[0]] };
                match self.rows {
                    1 => on.copy(len, from, to)?,
                    rows => on.copy_rows(rows, len, from, from_step, to, to_step)?,
                }
            }
            offset += len;
        }
        Ok(())
    }
}

impl Layer for Parts {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        self.copy(on, io, |blob| Some(blob.data), self.parts_are_bottoms)
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        self.copy(on, io, Blob::wanted_diff, !self.parts_are_bottoms)
    }
}

/// Each top has the bottom's values.
struct Copies;

pub fn split(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    setup.expect(1..=1, MANY)?;
    setup.tops = vec![setup.bottoms[0].clone(); setup.def.top.len()];
    Ok(Box::new(Copies))
}

pub fn flatten(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    let (given, bottom) = (setup.def.flatten_param.unwrap_or_default(), setup.only_bottom()?);
    let (first, last) = (bottom.axis(given.axis())?, bottom.axis(given.end_axis())?);
    require!(first <= last, "its axis {first} comes after its end_axis {last}");
    setup.tops.push(Shape::new(
        &[&bottom[..first], &[bottom.count(first..=last)], &bottom[last + 1..]].concat(),
    )?);
    setup.reuse = Reuse::Unchanged;
    Ok(Box::new(Copies))
}

pub fn reshape(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    let (given, bottom) =
        (setup.def.reshape_param.clone().unwrap_or_default(), setup.only_bottom()?);
    let (axis, axes, rank) =
        (i64::from(given.axis()), i64::from(given.num_axes()), bottom.len() as i64);
    // Here -1 stands for the place after the last axis.
    let start = if axis < 0 { rank + axis + 1 } else { axis };
    let end = if axes == -1 { rank } else { start + axes };
    require!(
        0 <= start && start <= end && end <= rank,
        "the shape {bottom} has no {axes} axes from axis {axis} on"
    );
    let (start, dims) = (start as usize, given.shape.unwrap_or_default().dim);
    let mut lens: Vec<i64> = bottom.to_proto().dim;
    let kept = |(i, &len): (usize, &i64)| {
        if len == 0 { lens.get(start + i).copied().unwrap_or(0) } else { len }
    };
    let middle: Vec<i64> = dims.iter().enumerate().map(kept).collect();
    lens.splice(start..end as usize, middle);
    if let Some(open) = lens.iter().position(|&len| len == -1) {
        lens[open] = 1;
        lens[open] = (bottom.count(..) / Shape::new(&lens)?.count(..)).max(1) as i64;
    }
    let top = Shape::new(&lens)?;
    require!(
        top.count(..) == bottom.count(..),
        "the shape {dims:?} cannot hold the elements of {bottom}"
    );
    setup.tops.push(top);
    setup.reuse = Reuse::Unchanged;
    Ok(Box::new(Copies))
}

impl Layer for Copies {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        io.tops.iter().try_for_each(|top| on.copy(top.len, io.bottoms[0].data, top.data))
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        let bottom = io.bottoms[0];
        on.copy(bottom.len, io.tops[0].diff, bottom.diff)?;
        io.tops[1..].iter().try_for_each(|top| on.add(bottom.len, 1.0, top.diff, bottom.diff))
    }
}

/// One axis is cut at a time. The intermediate results are in the kept memory.
struct Crop(Vec<Cut>);

/// Takes `len` elements from `start` on in each of `rows` rows of `step`.
struct Cut {
    rows: usize,
    step: usize,
    start: usize,
    len: usize,
}

pub fn crop(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    setup.expect(2..=2, 1..=1)?;
    let (given, [bottom, model]) =
        (setup.def.crop_param.clone().unwrap_or_default(), [0, 1].map(|i| &setup.bottoms[i]));
    let (first, offsets) = (bottom.axis(given.axis())?, &given.offset);
    require!(bottom.len() == model.len(), "the shapes {bottom} and {model} must have as many axes");
    let axes = bottom.len() - first;
    require!(
        offsets.len() <= 1 || offsets.len() == axes,
        "it needs one offset, or one for each of {axes} axes"
    );
    let (mut shape, mut cuts) = (bottom.clone(), Vec::new());
    for axis in first..bottom.len() {
        let offset =
            offsets.get(axis - first).or(offsets.first()).map_or(0, |&offset| offset as usize);
        require!(
            offset.saturating_add(model[axis]) <= bottom[axis],
            "{model} does not fit into {bottom} with an offset of {offset} on axis {axis}"
        );
        let [rows, len, inner] = shape.around(axis);
        if model[axis] < len || (cuts.is_empty() && axis + 1 == bottom.len()) {
            cuts.push(Cut {
                rows,
                step: len * inner,
                start: offset * inner,
                len: model[axis] * inner,
            });
        }
        shape = shape.with_axis(axis, model[axis])?;
    }
    setup.kept = cuts[1..].iter().map(|cut| cut.rows * cut.step).collect();
    setup.tops.push(shape);
    setup.differentiable = 1;
    Ok(Box::new(Crop(cuts)))
}

impl Layer for Crop {
    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        let stages = [&[io.bottoms[0].data][..], &io.kept, &[io.tops[0].data]].concat();
        self.0.iter().zip(stages.windows(2)).try_for_each(|(cut, ends)| {
            on.copy_rows(cut.rows, cut.len, ends[0] + cut.start, cut.step, ends[1], cut.len)
        })
    }

    fn backward(&self, on: &Kernels, io: &Io) -> Result<()> {
        let stages = [&[io.bottoms[0].diff][..], &io.kept, &[io.tops[0].diff]].concat();
        self.0.iter().zip(stages.windows(2)).rev().try_for_each(|(cut, ends)| {
            on.stream().fill(ends[0], 0.0, cut.rows * cut.step)?;
            on.copy_rows(cut.rows, cut.len, ends[1], cut.len, ends[0] + cut.start, cut.step)
        })
    }
}
