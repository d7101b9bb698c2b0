//! Keeps a source's program-scope variables in one build, since each build has its own copy of them.

use parking_lot::Mutex;
use vaddr_clc::Variables;

use crate::error::{Error, Result};

pub(super) struct ProgramScope {
    pub variables: Variables,
    /// The first kernel that was handed out, and whether it is from the build that has all kernels.
    first: Mutex<Option<(String, bool)>>,
}

impl ProgramScope {
    pub fn new(variables: Variables) -> Self {
        Self { variables, first: Mutex::default() }
    }

    /// Refuses the kernel `name` if it would not share the variables of those before it. `apart` is the reason why it needs
    /// a build of its own, if it does.
    pub fn admit(&self, name: &str, apart: Option<&str>) -> Result<()> {
        if self.variables != Variables::Mutable {
            return Ok(());
        }
        let mut first = self.first.lock();
        let (first, is_together) = first.get_or_insert_with(|| (name.to_owned(), apart.is_none()));
        if first == name || *is_together && apart.is_none() {
            return Ok(());
        }
        let reason = apart.unwrap_or("that kernel has a build of its own");
        Err(Error::unsupported(format!(
            "it would not share the source's program-scope variables with `{first}`, because {reason}; \
             pass that memory as an argument, or compile the two from different sources"
        )))
    }
}
