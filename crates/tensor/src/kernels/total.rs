//! Reduces vectors to one number. Parts end where the tree's lowest branches do, so they change no bit.

use vaddr::Result;

use super::{FAN_IN, Reduce};
use crate::context::Context;
use crate::element::Element;
use crate::layout::Layout;
use crate::parts::{halved, runs};
use crate::strided::Strided;

impl Context {
    /// The sum over two vectors of one length, as [`Context::reduce`] adds it. Waits for the result.
    pub(crate) fn total<T: Element>(&self, op: Reduce, inputs: [Strided<T>; 2]) -> Result<T> {
        let len = inputs[0].layout.len();
        if len == 0 {
            return Ok(T::ZERO);
        }
        let whole = || {
            let total = self.stream().allocate(1)?;
            self.reduce(total.ptr(), op, inputs, 0)?;
            self.stream().get(&total)
        };
        let sums_bytes = (len.div_ceil(FAN_IN) * size_of::<T>()) as u64;
        let fits = self.holds(&mut inputs.map(|input| input.addresses()), &[sums_bytes]);
        self.whole_or(fits, whole, || {
            self.shrinking(|bytes| self.total_by_parts(op, inputs, bytes))
        })
    }

    fn total_by_parts<T: Element>(
        &self,
        op: Reduce,
        mut inputs: [Strided<T>; 2],
        part_bytes: u64,
    ) -> Result<T> {
        let len = inputs[0].layout.len();
        let step_bytes = |of: &Strided<T>| of.layout.strides()[0] as u64 * size_of::<T>() as u64;
        // A launch adds at least `FAN_IN` elements, so a vector whose steps are too long for that is gathered first.
        let mut copies = Vec::new();
        for index in 0..if op == Reduce::SumOfProducts { 2 } else { 1 } {
            let input = inputs[index];
            if step_bytes(&input) > part_bytes / (2 * FAN_IN as u64)
                && !input.layout.is_contiguous()
            {
                let (copy, memory) = self.dense_copy(input, false)?;
                inputs[index] = copy;
                copies.push(memory);
            }
        }
        if op != Reduce::SumOfProducts {
            inputs[1] = inputs[0];
        }
        let most = part_bytes / inputs.iter().map(step_bytes).sum::<u64>().max(1);
        let part_len = halved(most as usize + 1).max(FAN_IN);
        let sums = self.temporary(len.div_ceil(FAN_IN), false)?;
        for part in runs(len, part_len) {
            let out = &sums + part.start / FAN_IN;
            self.reduce_once(out, op, Strided::slice_each(inputs, 0, part)?, 0)?;
        }
        if sums.len() == 1 {
            return self.stream().get(&sums);
        }
        let layout = Layout::dense(&[sums.len()])?;
        self.total(Reduce::Sum, [Strided { start: sums.ptr(), layout }; 2])
    }
}
