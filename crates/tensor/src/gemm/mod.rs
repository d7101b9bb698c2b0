//! Runs a matrix product: by a library or by one of our kernels, and whole or by tiles.

mod host;
mod host_gemv;
mod method;
mod tiles;
mod tiling;
#[cfg(target_arch = "x86_64")]
mod x86;

use vaddr::Result;

use crate::context::Context;
use crate::element::Real;
use crate::engines::{Outcome, Product};
use method::{Carry, Method};
use tiles::Tiles;

impl Context {
    pub(crate) fn multiply<T: Real>(&self, product: Product<T>) -> Result<()> {
        let engine = self.engine();
        let windows = &mut product.operands()?.map(|operand| operand.addresses());
        let fits = self.holds(windows, &[]);
        // A library picks its kernels by shape, so tiles could give other bits than the whole.
        let with_remedy = |error: vaddr::Error| {
            if fits || !error.is_shortage() {
                return error;
            }
            let remedy = format!(
                "the engine {engine:?} cannot keep its bits by tiles, which LocalTiled can"
            );
            vaddr::Error::new(error.kind(), format!("{remedy}: {}", error.without_context()))
        };
        let outcome = self.0.gemm.try_library(self.stream(), &product).map_err(with_remedy)?;
        let Outcome::LeftTo(engine) = outcome else { return Ok(()) };
        let product = product.as_column().unwrap_or(product);
        let method = Method::choose(engine, &product);
        let whole = || method.launch(self.stream(), &self.0.kernels, &product, Carry::NONE);
        let Some(summation) = method.summation() else { return whole() };
        let divide = |part_bytes| Tiles::new(self, product, (method, summation), part_bytes);
        self.whole_or(fits, whole, || self.rehearsed(divide, Tiles::run))
    }
}
