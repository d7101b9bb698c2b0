//! Runs a product by tiles, with the bits that it would have as one launch.
//!
//! Results do not depend on each other, so rows and columns divide anywhere. The terms of a sum divide into slabs, in
//! the way that the kernel's [`Summation`] allows.

use std::ops::Range;

use vaddr::{Allocation, Result, Rows};

use super::method::{Carry, Method, Summation};
use super::tiling::{COMMAND_BYTES, Tiling};
use crate::context::Context;
use crate::element::Real;
use crate::engines::Product;
use crate::kernels::Source;
use crate::matrix::Matrix;
use crate::parts::{Pass, runs};

/// A divided product, with the temporaries that its tiles share.
pub(super) struct Tiles<'a, T: Real> {
    context: &'a Context,
    product: Product<T>,
    method: Method,
    summation: Summation,
    tiling: Tiling,
    /// For those of `a`, `b` and `c` that are packed.
    packed: [Option<Allocation<T>>; 3],
    carried: Option<Allocation<T>>,
}

/// Where the tile in an input's temporary starts: its product in the batch, its row or column, and its first term.
type Origin = [usize; 3];

impl<'a, T: Real> Tiles<'a, T> {
    pub fn new(
        context: &'a Context,
        product: Product<T>,
        (method, summation): (Method, Summation),
        part_bytes: u64,
    ) -> Result<Self> {
        let tiling = Tiling::choose(&product, summation, part_bytes);
        let allocate = |len| (len > 0).then(|| context.stream().allocate(len)).transpose();
        let [a, b, c] = [0, 1, 2].map(|index| {
            let [rows, columns] = tiling.first_tiles(&product)[index].stored;
            allocate(if tiling.is_packed[index] { rows * columns } else { 0 })
        });
        let (packed, carried) = ([a?, b?, c?], allocate(tiling.carried_len(&product, summation))?);
        Ok(Self { context, product, method, summation, tiling, packed, carried })
    }

    pub fn run(&self, pass: Pass) -> Result<()> {
        let ([m, n, _], [height, width, _]) = (self.product.sizes(), self.tiling.sizes);
        let mut held = [None; 2];
        for batch in runs(self.product.count, self.tiling.count) {
            for rows in runs(m, height) {
                for columns in runs(n, width) {
                    self.run_tile(batch.clone(), [rows.clone(), columns], &mut held, pass)?;
                }
            }
        }
        Ok(())
    }

    /// Computes one tile of `c`. `held` says which tiles of `a` and `b` are packed already.
    fn run_tile(
        &self,
        batch: Range<usize>,
        [rows, columns]: [Range<usize>; 2],
        held: &mut [Option<Origin>; 2],
        pass: Pass,
    ) -> Result<()> {
        let (k, starts) = (self.product.sizes()[2], [rows.start, columns.start]);
        let all_terms = self.product.tile(batch.clone(), [rows, columns, 0..k]);
        let packed_c = self.packed[2].as_ref().map(|memory| all_terms.c.packed_at(memory.ptr()));
        // A rehearsal writes the tile back too, so it needs the old values whatever `beta` is.
        if let Some(c) = packed_c
            && (all_terms.beta != T::ZERO || pass == Pass::Rehearsal)
        {
            self.copy(c, all_terms.c)?;
        }
        for slab in runs(k, self.tiling.sizes[2]) {
            // With `a` transposed, the terms run down the rows of both inputs.
            let mut inputs = [all_terms.a.transposed(), all_terms.b];
            for (index, input) in inputs.iter_mut().enumerate() {
                let whole = *input;
                *input = whole.rows(slab.clone());
                let Some(memory) = &self.packed[index] else { continue };
                *input = input.packed_at(memory.ptr());
                let origin = Some([batch.start, starts[index], slab.start]);
                if std::mem::replace(&mut held[index], origin) != origin {
                    self.pack_slab(*input, whole, &slab)?;
                }
            }
            let (a, b, c) = (inputs[0].transposed(), inputs[1], packed_c.unwrap_or(all_terms.c));
            self.run_slab(Product { a, b, c, ..all_terms }, &slab, pass)?;
        }
        packed_c.map_or(Ok(()), |c| self.copy(all_terms.c, c))
    }

    fn run_slab(&self, mut tile: Product<T>, slab: &Range<usize>, pass: Pass) -> Result<()> {
        let context = self.context;
        if pass == Pass::Rehearsal {
            let [a, b, c] = tile.operands()?;
            return context.touch(c, [a, b], self.carried.as_ref());
        }
        let (mut carry, sums) = (Carry::NONE, self.carried.as_ref().map(Allocation::ptr));
        if slab.start > 0 {
            carry.resumed = sums;
            tile.beta = if sums.is_some() { tile.beta } else { T::ONE };
        }
        if slab.end < self.product.sizes()[2] {
            carry.paused = sums;
        }
        self.method.launch(context.stream(), &context.0.kernels, &tile, carry)
    }

    /// Packs the rows of `whole` whose terms the kernel would add as its `slab`.
    fn pack_slab(&self, packed: Matrix<T>, whole: Matrix<T>, slab: &Range<usize>) -> Result<()> {
        let (lines, k) = (self.summation.interleaved, whole.shape()[0]);
        let (turns, first, last) = (k / lines, slab.start / lines, slab.end / lines);
        let remainder = lines * turns..lines * turns + slab.end % lines;
        let from_each_line = (0..lines).map(|line| line * turns + first..line * turns + last);
        let mut done = 0;
        for terms in from_each_line.chain([remainder]).filter(|terms| !terms.is_empty()) {
            let into = done..done + terms.len();
            done = into.end;
            self.copy(packed.rows(into), whole.rows(terms))?;
        }
        Ok(())
    }

    /// Copies one matrix to another that is stored the same way round.
    fn copy(&self, to: Matrix<T>, from: Matrix<T>) -> Result<()> {
        let ([height, width], bytes) = (to.stored, |len| len as u64 * size_of::<T>() as u64);
        // `copy_2d` may take a command for each row, and a kernel pages in the gaps between the rows.
        if bytes(to.leading.max(from.leading) - width) <= COMMAND_BYTES {
            return self.context.assign(to.strided(1)?, Source::Elements(from.strided(1)?));
        }
        let rows = Rows {
            width_bytes: bytes(width),
            height: height as u64,
            dst_pitch_bytes: bytes(to.leading),
            src_pitch_bytes: bytes(from.leading),
        };
        self.context.stream().copy_2d(to.ptr, from.ptr, rows)
    }
}
