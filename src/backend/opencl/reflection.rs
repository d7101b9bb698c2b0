//! The first build of a source, from which the driver reports its kernels and the `#if` branches that it takes.
//!
//! A build is slow, so this one is of the text that will probably be needed in the end: rewritten for the likely kernels,
//! and with probes for their likely types. If that does not compile, the source is built as it is.

use std::collections::BTreeMap;

use vaddr_clc::{EMPTY_PROBE, Shift, Target, Unit};

use super::build::Builder;
use super::layout::{LAYOUT_PROBE, Layout};
use super::raw::ClProgram;
use super::signature::{Signature, source_name};
use crate::error::{Error, ErrorKind, Result};

/// The driver's description of a source.
#[derive(Clone, Default)]
#[cfg_attr(feature = "disk-cache", derive(borsh::BorshSerialize, borsh::BorshDeserialize))]
pub(super) struct Reflection {
    /// Keyed by the kernel's name in the source. The value has the driver's name for the kernel.
    pub kernels: BTreeMap<String, (String, Signature)>,
    /// The local memory that the driver reports for a kernel with no `__local` variable.
    pub base_local_bytes: u64,
    /// The probes of the branches that are taken.
    pub branches: Vec<String>,
}

/// Layouts by type name. `None` for a type that cannot be measured.
pub(super) type Layouts = BTreeMap<String, Option<Layout>>;

pub(super) struct FirstBuild {
    /// The text that all further builds start from.
    pub source: String,
    pub reflection: Reflection,
    pub layouts: Layouts,
    /// The text that `program` was built from, less its probes.
    pub text: String,
    pub program: ClProgram,
}

impl Reflection {
    /// `rewritten` are the kernels that may have been given offsets.
    fn of(builder: &Builder, program: &ClProgram, rewritten: &[Target]) -> Result<Self> {
        let mut reflection = Self::default();
        for name in
            program.kernel_names()?.into_iter().filter(|name| !name.starts_with(LAYOUT_PROBE))
        {
            if vaddr_clc::is_branch_probe(&name) {
                reflection.branches.push(name);
                continue;
            }
            let Some(kernel) = program.kernel(&name)? else { continue };
            let mut signature = Signature::query(&kernel, builder.context.facts.device)?;
            if let Ok(at) =
                rewritten.binary_search_by(|target| target.name.as_str().cmp(source_name(&name)))
            {
                signature = signature.without_offsets(&rewritten[at]);
            }
            match name.as_str() {
                EMPTY_PROBE => reflection.base_local_bytes = signature.own_local_bytes,
                _ => drop(
                    reflection.kernels.insert(source_name(&name).to_owned(), (name, signature)),
                ),
            }
        }
        Ok(reflection)
    }
}

impl FirstBuild {
    /// `flattened` is the `given` source with its headers in place.
    pub fn new(builder: &Builder, given: &str, flattened: String, options: &str) -> Result<Self> {
        let reserved = vaddr_clc::reserved_name(&flattened);
        if reserved.is_none()
            && let Some(guessed) = Self::guessed(builder, &flattened, options)?
        {
            return Ok(guessed);
        }
        let as_it_is = |source: String, program| {
            let reflection = Reflection::of(builder, &program, &[])?;
            Ok(Self { text: source.clone(), source, reflection, layouts: Layouts::new(), program })
        };
        if let Some(probed) = builder.attempt(&vaddr_clc::with_probes(&flattened))? {
            return as_it_is(flattened, probed);
        }
        // For the log, with the user's own lines.
        builder.build(given).map_err(|error| explained(error, &flattened))?;
        if let Some(name) = reserved {
            return Err(Error::unsupported(format!(
                "the source uses `{name}`, and names that start with `vaddr_` or `VADDR_` are reserved"
            )));
        }
        // Some header works only from its own folder, so the driver has to include them all.
        let source = vaddr_clc::without_trigraphs(given, options);
        let probed = builder.build_generated(&vaddr_clc::with_probes(&source));
        as_it_is(
            source,
            probed.map_err(|error| error.context("with the empty kernels that vaddr appends"))?,
        )
    }

    /// An edit can spell a macro out, and that is right only under the true branches. So the report counts only if those give
    /// the same text. If they do not, the second guess starts from them.
    fn guessed(builder: &Builder, source: &str, options: &str) -> Result<Option<Self>> {
        let mut branches =
            vaddr_clc::likely_branches(source, &builder.context.facts.likely_macros, options);
        for _ in 0..2 {
            let Ok(unit) = Unit::new(source, options, &branches) else { break };
            let (mut targets, types) = unit.likely_kernels();
            targets.retain(|_| builder.context.svm.is_none());
            let rewrite = |unit: &Unit| {
                unit.rewrite(source, &targets, Shift::Assign).unwrap_or_else(|_| source.to_owned())
            };
            let types: Vec<&str> = types
                .iter()
                .map(String::as_str)
                .filter(|name| Layout::of_built_in(name).is_none())
                .collect();
            let text = rewrite(&unit);
            if text == source && types.is_empty() {
                break;
            }
            let probed = Layout::with_probes(&vaddr_clc::with_probes(&text), &[], &types);
            let Some(program) = builder.attempt(&probed)? else { break };
            let reflection = Reflection::of(builder, &program, &targets)?;
            if Unit::new(source, options, &reflection.branches)
                .is_ok_and(|unit| rewrite(&unit) == text)
            {
                let measured =
                    Layout::read_all(builder, &program, types.len())?.into_iter().flatten();
                let layouts = types
                    .iter()
                    .zip(measured)
                    .map(|(&name, layout)| (name.to_owned(), Some(layout)))
                    .collect();
                return Ok(Some(Self {
                    source: source.to_owned(),
                    reflection,
                    layouts,
                    text,
                    program,
                }));
            }
            branches = reflection.branches;
        }
        Ok(None)
    }
}

fn explained(error: Error, source: &str) -> Error {
    let is_cuda = |word: &String| {
        matches!(word.as_str(), "__global__" | "__device__" | "threadIdx" | "blockIdx")
    };
    match vaddr_clc::words(source).into_iter().find(is_cuda) {
        Some(word) if error.kind() == ErrorKind::Build => error.context(format_args!(
            "`{word}` is CUDA C, and an OpenCL device takes OpenCL C; docs/porting.md shows how to write one kernel for both"
        )),
        _ => error,
    }
}
