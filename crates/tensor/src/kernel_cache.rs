//! The kernels that a context has compiled, by element type and name.

use std::any::TypeId;
use std::collections::HashMap;

use parking_lot::Mutex;
use vaddr::{Kernel, Result};

use crate::element::Element;

#[derive(Default)]
pub(crate) struct KernelCache(Mutex<HashMap<(TypeId, &'static str), Kernel>>);

impl KernelCache {
    /// The kernel `name` for elements of `T`, which `make` creates the first time.
    pub fn get<T: Element>(
        &self,
        name: &'static str,
        make: impl FnOnce() -> Result<Kernel>,
    ) -> Result<Kernel> {
        let key = (TypeId::of::<T>(), name);
        if let Some(kernel) = self.0.lock().get(&key) {
            return Ok(kernel.clone());
        }
        let kernel = make()?;
        Ok(self.0.lock().entry(key).or_insert(kernel).clone())
    }
}
