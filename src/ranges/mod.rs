//! Reserved ranges: allocations that have addresses, and get storage for the parts that calls use. With pseudo-pointers
//! the storage is in segments, and with real pointers it is the pages of one sparse buffer.
//!
//! | File | Job |
//! |---|---|
//! | `reserve.rs` | reserves a range, and declares its regions |
//! | `mapping.rs` | starts a range with the bytes of a file |
//! | `allocations.rs` | makes ranges of large ordinary allocations |
//! | `windows.rs`, `supply.rs` | find the storage of a call's operands, and supply any that is missing |
//! | `zeroing.rs` | zeroes new storage before a command sees it |
//! | `claims.rs` | lets streams work on one segment at once |
//! | `merge_plan.rs`, `merge.rs` | join the segments that one operand needs in one buffer |
//! | `coalesce.rs` | joins runs of tiny segments |
//! | `pages.rs` | commits and releases the pages of real pointers |
//! | `pieces.rs`, `secure.rs` | divide a long transfer, and secure its storage first |
//! | `discard.rs` | gives storage back |

mod allocations;
mod claims;
mod coalesce;
mod discard;
mod mapping;
mod merge;
mod merge_plan;
mod pages;
mod pieces;
mod reserve;
mod secure;
mod supply;
mod windows;
mod zeroing;

pub(crate) use allocations::{
    allocate_range, can_page_by_parts, page_by_parts, page_large_by_parts, page_new_by_parts,
    place_in,
};
pub(crate) use claims::narrows_claims;
pub(crate) use coalesce::coalesce;
pub(crate) use discard::discard_storage;
pub(crate) use mapping::{clean_bytes_in, map_file};
pub(crate) use pieces::{Piece, Seams, gaps_in, is_settled_piece, pieces_of, places_of, seams_in};
pub(crate) use reserve::{declare_region, decode_reserved, range_at, reserve_range, segments_near};
pub(crate) use secure::{access_in_place, secure_storage, secure_windows};
pub(crate) use supply::{Manner, release_unwritten, session_with_windows};
pub(crate) use windows::Window;
pub(crate) use zeroing::Overwritten;
