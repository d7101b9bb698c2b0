//! The names that OpenCL C predefines.

use super::builder::Typed;
use crate::footprint::cause::{At, Reason};
use crate::footprint::ir::{IntType, Overflow, Query};
use crate::footprint::types::Kind;

/// The value of a macro that the standard fixes, or an unknown float.
pub(super) fn predefined(name: &str, at: At) -> Option<Typed> {
    let limits = |family| match family {
        "CHAR" | "SCHAR" => Some(IntType::signed(8)),
        "UCHAR" => Some(IntType::unsigned(8)),
        "SHRT" => Some(IntType::signed(16)),
        "USHRT" => Some(IntType::unsigned(16)),
        "INT" => Some(IntType::INT),
        "UINT" => Some(IntType::unsigned(32)),
        "LONG" => Some(IntType::signed(64)),
        "ULONG" => Some(IntType::unsigned(64)),
        _ => None,
    };
    match name.split_once('_').unwrap_or((name, "")) {
        ("true", "") => Some(Typed::int(1, IntType::INT)),
        ("false" | "NULL" | "nullptr", "") => Some(Typed::int(0, IntType::INT)),
        ("M" | "HUGE", _)
        | ("INFINITY" | "NAN" | "MAXFLOAT", "")
        | ("FLT" | "DBL" | "HALF", "MAX" | "MIN" | "EPSILON") => {
            Some(Typed::unknown([], Kind::Float(None).into(), Overflow::Ends, Reason::Float.at(at)))
        }
        (family, end @ ("MIN" | "MAX")) => {
            let int = limits(family)?;
            let value = if end == "MIN" { int.range().low } else { int.range().high };
            Some(Typed::int(value, if int.bits < 32 { IntType::INT } else { int }))
        }
        _ => None,
    }
}

pub(super) fn query(name: &str) -> Option<Query> {
    Some(match name {
        "get_global_id" => Query::GlobalId,
        "get_local_id" => Query::LocalId,
        "get_group_id" => Query::GroupId,
        "get_global_size" => Query::GlobalSize,
        "get_local_size" => Query::LocalSize,
        "get_enqueued_local_size" => Query::EnqueuedLocalSize,
        "get_num_groups" => Query::Groups,
        "get_global_offset" => Query::GlobalOffset,
        "get_work_dim" => Query::Dimensions,
        _ => return None,
    })
}

/// Whether a function reads and writes one element at each pointer that it gets.
pub(super) fn updates_one_element(name: &str) -> bool {
    name.starts_with("atom_")
        || name.starts_with("atomic_")
        || matches!(name, "frexp" | "modf" | "fract" | "sincos" | "lgamma_r" | "remquo")
}

/// Whether a function accesses no buffer through the pointers that it gets.
pub(super) fn ignores_pointees(name: &str) -> bool {
    matches!(name, "printf" | "prefetch" | "wait_group_events" | "get_fence")
}

/// Whether a function's effect depends on the other work-items of its group.
pub(super) fn is_collective(name: &str) -> bool {
    name.contains("sub_group") || name.contains("work_group") && name != "work_group_barrier"
}

/// Whether a function that the analysis does not know could ask about the grid.
pub(super) fn may_query_grid(name: &str) -> bool {
    name.starts_with("__")
        || name.starts_with("get_") && !name.starts_with("get_image") && !name.contains("sub_group")
}

/// A call of `vload` or `vstore` in any of their forms.
pub(super) struct VectorAccess {
    pub stores: bool,
    pub len: u64,
    /// Whether it needs the alignment of a whole vector, and counts three elements as four.
    pub is_aligned: bool,
    pub converts_halves: bool,
}

impl VectorAccess {
    pub fn named(name: &str) -> Option<Self> {
        let (rest, stores) = match name.strip_prefix("vload") {
            Some(rest) => (rest, false),
            None => (name.strip_prefix("vstore")?, true),
        };
        let (rest, is_aligned) = rest.strip_prefix('a').map_or((rest, false), |it| (it, true));
        let (rest, converts_halves) =
            rest.strip_prefix("_half").map_or((rest, false), |it| (it, true));
        let len = match rest.split('_').next()? {
            "" => 1,
            len => len.parse().ok().filter(|len| *len <= 16)?,
        };
        Some(Self { stores, len, is_aligned, converts_halves })
    }
}
