//! The structs that tell the kernels where their operands' elements lie, as `strided.cl` declares them.

use bytemuck::{Pod, Zeroable};

use crate::layout::{Layout, MAX_RANK, merged};

/// How a kernel finds element `i` of three operands, from the start of each one's extent.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Indexer {
    pub count: u64,
    pub rank: u64,
    pub first: [i64; 3],
    /// Innermost first.
    pub lens: [u64; MAX_RANK],
    pub strides: [[i64; 3]; MAX_RANK],
}

/// The axis that a reduction runs reduced.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ReducedAxis {
    pub len: u64,
    /// Of the two inputs.
    pub strides: [i64; 2],
    pub branches: u64,
}

impl Indexer {
    /// The layouts have one shape, which is not empty.
    pub fn new(layouts: [Layout; 3]) -> Self {
        assert!(layouts.iter().all(|layout| layout.shape() == layouts[0].shape()));
        let layouts = merged(layouts);
        let (count, rank) = (layouts[0].len() as u64, layouts[0].shape().len());
        let first = layouts.map(|layout| layout.offset as i64);
        let mut indexer =
            Self { count, rank: rank.max(1) as u64, first, lens: [1; MAX_RANK], ..Self::zeroed() };
        for (inner, axis) in (0..rank).rev().enumerate() {
            indexer.lens[inner] = layouts[0].shape()[axis] as u64;
            indexer.strides[inner] = layouts.map(|layout| layout.strides()[axis] as i64);
        }
        indexer
    }

    pub fn is_dense(&self) -> bool {
        self.rank == 1 && self.strides[0] == [1; 3]
    }
}
