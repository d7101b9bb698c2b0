//! The layers that only move values: Concat, Slice, Split and Flatten.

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
        let (whole, parts) = match self.parts_are_bottoms {
            true => (&io.tops[0], &io.bottoms),
            false => (&io.bottoms[0], &io.tops),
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
