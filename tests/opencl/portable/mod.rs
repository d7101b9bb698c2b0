//! Tests that run on PoCL, and again on Oclgrind.

mod adoption;
mod arguments;
mod forms;
mod generated;

use crate::common::{assert_conforms, merged};
use crate::try_open;

#[test]
fn conforms() {
    for base in ["", "pool=off"] {
        assert_conforms(&|options| try_open(&merged(base, options)), 0);
    }
}
