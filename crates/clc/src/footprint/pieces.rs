//! Rewrites a source so that a launch on some of the work-groups sees the whole grid.
//!
//! A global offset moves `get_global_id` and nothing else. So every function gets one more parameter, which describes the
//! whole launch, and the other work-item functions are replaced by ones that read it.
//!
//! ```text
//!  int row(void) { return get_group_id(0); }
//!  int row(__vaddr_grid __vaddr_whole) { return __vaddr_get_group_id(__vaddr_whole, 0); }
//! ```

use crate::edit::Edits;
use crate::macros::Obstacle;
use crate::outline::MentionKind;
use crate::unit::Unit;

const PARAMETER: &str = "__vaddr_grid __vaddr_whole";
const ARGUMENT: &str = "__vaddr_whole";

/// The work-item functions that differ in a piece, with their definitions for a dimension `__d` below 3.
const REPLACED: [(&str, &str); 4] = [
    ("get_group_id", "get_group_id(__d) + __w.__values[0][__d]"),
    ("get_num_groups", "__w.__values[1][__d]"),
    ("get_global_size", "__w.__values[2][__d]"),
    ("get_global_offset", "__w.__values[3][__d]"),
];

const LINEAR_ID: &str = "get_global_linear_id";

/// The last argument of a kernel from [`Analysis::source_for_pieces`](super::Analysis::source_for_pieces): the number of the
/// piece's first work-group, and the whole launch's work-groups, work-items and global offset.
pub type WholeGrid = [[u64; 3]; 4];

fn definitions() -> String {
    let mut text = "typedef struct { ulong __values[4][3]; } __vaddr_grid;".to_owned();
    for (name, value) in REPLACED {
        text += &format!(
            " size_t __vaddr_{name}(__vaddr_grid __w, uint __d) {{ return __d < 3 ? (size_t)({value}) : {name}(__d); }}"
        );
    }
    let item = |d| format!("(get_global_id({d}) - __w.__values[3][{d}])");
    let id = format!(
        "({} * __w.__values[2][1] + {}) * __w.__values[2][0] + {}",
        item(2),
        item(1),
        item(0)
    );
    text + &format!(
        " size_t __vaddr_{LINEAR_ID}(__vaddr_grid __w) {{ return (size_t)({id}); }}\n#line 1\n"
    )
}

impl Unit {
    /// Whether the kernel `name` could tell a piece from the whole launch.
    pub(super) fn sees_whole_grid(&self, name: &str) -> bool {
        let is_replaced =
            |callee: &&str| *callee == LINEAR_ID || REPLACED.iter().any(|(it, _)| it == callee);
        self.outline.reachable_from(name).iter().any(is_replaced)
    }

    pub(super) fn for_pieces(&self, source: &str) -> Result<String, Obstacle> {
        let mut edits = Edits::new();
        for name in self.items().iter().filter_map(|item| Some(self.word(item.function?))) {
            for mention in self.outline.mentions(name) {
                let added = if mention.kind == MentionKind::Call { ARGUMENT } else { PARAMETER };
                let has_void =
                    mention.close == mention.open + 2 && self.word(mention.open + 1) == "void";
                let comma = if has_void || mention.close == mention.open + 1 { "" } else { "," };
                edits.extend(has_void.then(|| (mention.open + 1, String::new())));
                edits.insert(mention.close, format!("{comma} {added})"));
            }
        }
        for name in REPLACED.map(|(name, _)| name).into_iter().chain([LINEAR_ID]) {
            for mention in self.outline.mentions(name) {
                edits.insert(mention.open - 1, format!("__vaddr_{name}"));
                edits.insert(
                    mention.open,
                    format!("({ARGUMENT}{}", if name == LINEAR_ID { "" } else { "," }),
                );
            }
        }
        self.check_spelling(edits.keys())?;
        Ok(definitions() + &self.apply(source, &edits))
    }
}
