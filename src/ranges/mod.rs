//! Reserved ranges.

mod discard;
mod merge;
mod merge_plan;
mod page_counts;
mod pages;
mod pieces;
mod reserve;
mod secure;
mod segments;
mod supply;
mod windows;

pub(crate) use pieces::Piece;
pub(crate) use windows::{Lack, Window};
