//! Reduces vectors to one number. Parts end where the tree's lowest branches do, so they change no bit.

use vaddr::{Result, VPtr};

use super::{FAN_IN, Reduce};
use crate::context::Context;
use crate::element::Element;
use crate::layout::Layout;
use crate::parts::runs;
use crate::strided::Strided;

impl Context {
    /// The sum over two vectors of one length, as [`Context::reduce`] adds it. Waits for the result.
    pub(crate) fn total<T: Element>(&self, op: Reduce, inputs: [Strided<T>; 2]) -> Result<T> {
        if inputs[0].layout.len() == 0 {
            return Ok(T::ZERO);
        }
        let total = self.stream().allocate(1)?;
        self.queue_total(total.ptr(), op, inputs)?;
        self.stream().get(&total)
    }

    fn queue_total<T: Element>(
        &self,
        out: VPtr<T>,
        op: Reduce,
        inputs: [Strided<T>; 2],
    ) -> Result<()> {
        let sums_bytes = (inputs[0].layout.len().div_ceil(FAN_IN) * size_of::<T>()) as u64;
        let fits = self.holds(&mut inputs.map(|input| input.addresses()), &[sums_bytes]);
        let by_parts = || self.shrinking(|bytes| self.total_by_parts(out, op, inputs, bytes));
        self.whole_or(fits, || self.reduce(out, op, inputs, 0), by_parts)
    }

    fn total_by_parts<T: Element>(
        &self,
        out: VPtr<T>,
        op: Reduce,
        [x, y]: [Strided<T>; 2],
        part_bytes: u64,
    ) -> Result<()> {
        let step_bytes = |of: &Strided<T>| of.layout.strides()[0] as u64 * size_of::<T>() as u64;
        // A launch adds at least `FAN_IN` elements, so a vector whose steps are too long for that is gathered first.
        let gathered = |input: Strided<T>| {
            if input.layout.is_contiguous()
                || step_bytes(&input) <= part_bytes / (2 * FAN_IN as u64)
            {
                return Ok((input, None));
            }
            self.dense_copy(input, false).map(|(copy, memory)| (copy, Some(memory)))
        };
        let (x, _x_memory) = gathered(x)?;
        let (y, _y_memory) = if op == Reduce::SumOfProducts { gathered(y)? } else { (x, None) };
        let len = x.layout.len();
        if len <= FAN_IN {
            return self.reduce_once(out, op, [x, y], 0);
        }
        let most = part_bytes / (step_bytes(&x) + step_bytes(&y));
        let part_len = 1 << (most.min(len as u64) as usize).max(FAN_IN).ilog2();
        let sums = self.temporary(len.div_ceil(FAN_IN), false)?;
        for part in runs(len, part_len) {
            let into = &sums + part.start / FAN_IN;
            self.reduce_once(into, op, Strided::slice_each([x, y], 0, part)?, 0)?;
        }
        let layout = Layout::dense(&[sums.len()])?;
        self.queue_total(out, Reduce::Sum, [Strided { start: sums.ptr(), layout }; 2])
    }
}
