//! The objects that a client holds by handle.

use std::cell::OnceCell;
use std::rc::Rc;

use vaddr::{Kernel, Param};

use super::memory::{Block, Charge};

/// An object that a client releases with `FreeHandle`.
#[derive(Clone)]
pub enum Handle {
    /// A global function, by its index in their table.
    Global(usize),
    Kernel(Rc<ClientKernel>),
    Module(Rc<Source>),
    /// The owner of a tensor that a function returned.
    View(Rc<Block>),
}

pub struct Source {
    pub text: String,
    pub options: String,
    /// Where it is built first, and where it runs if no argument says otherwise.
    pub default_device: usize,
    pub _charge: Charge,
}

pub struct ClientKernel {
    pub source: Rc<Source>,
    pub name: String,
    pub params: Vec<Param>,
    /// For each device.
    pub built: Vec<OnceCell<Kernel>>,
    pub _token: Rc<()>,
}
