//! The values of all variables at one point of a kernel. Every branch and loop keeps a copy, so copies share their pages.

use std::ops::Index;
use std::rc::Rc;

use crate::footprint::ir::Slot;
use crate::footprint::value::Value;

const PAGE: usize = 8;

#[derive(Clone)]
pub(super) struct Slots {
    pages: Rc<[Rc<[Value; PAGE]>]>,
    len: usize,
}

impl Slots {
    pub fn undefined(len: usize) -> Self {
        let page = Rc::new([const { Value::Undefined }; PAGE]);
        Self { pages: vec![page; len.div_ceil(PAGE)].into(), len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_shared(&self) -> bool {
        Rc::strong_count(&self.pages) > 1
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.pages, &other.pages)
    }

    pub fn set(&mut self, slot: Slot, value: Value) {
        Rc::make_mut(&mut Rc::make_mut(&mut self.pages)[slot / PAGE])[slot % PAGE] = value;
    }

    /// The slots whose values differ in `other`.
    pub fn differences(&self, other: &Self) -> Vec<Slot> {
        let pages =
            (0..self.pages.len()).filter(|&at| !Rc::ptr_eq(&self.pages[at], &other.pages[at]));
        pages
            .flat_map(|at| at * PAGE..(at + 1) * PAGE)
            .filter(|&slot| self[slot] != other[slot])
            .collect()
    }
}

impl Index<Slot> for Slots {
    type Output = Value;

    fn index(&self, slot: Slot) -> &Value {
        &self.pages[slot / PAGE][slot % PAGE]
    }
}
