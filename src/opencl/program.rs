//! Turns unmodified OpenCL C into kernels that take offset pointers.
//!
//! The source is first built as it is, so that the driver says what its kernels and parameters
//! are. Then the first of these that works is used:
//!
//! 1. Rewrite in place: append an offset for each pointer, and shift first thing in the body.
//! 2. Call it from a wrapper. With `__local` variables in its body PoCL would compute wrong results.
//! 3. Leave it unchanged and pass sub-buffers, which a launch refuses where they cannot be right.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Context;
use super::build::Builder;
use super::launch::{BoundBuffers, Offsets, OpenClFunction};
use super::layout::Layout;
use super::raw::{ClKernel, ClProgram};
use super::signature::{Signature, source_name};
use crate::backend::{Function, Program};
use crate::error::{Error, Result};
use crate::source::{self, EMPTY_PROBE, Shift, Target, Unit};

const WRAPPER: &str = "vaddr_wrapper";

pub(super) struct OpenClProgram {
    builder: Builder,
    source: String,
    /// By the name that the source uses, with the name that the driver does.
    kernels: BTreeMap<String, (String, Signature)>,
    /// What the driver reports for a kernel with no `__local` variable.
    base_local_bytes: u64,
    /// `None` if the macros were too many to follow.
    unit: Option<Unit>,
    /// Every kernel rewritten at once, so that a library of kernels usually costs two builds.
    rewritten: Option<ClProgram>,
    layouts: Mutex<HashMap<String, Option<Layout>>>,
}

impl OpenClProgram {
    pub fn new(context: Arc<Context>, source: &str, options: &str) -> Result<Self> {
        let source = source::cleaned(source)?;
        let builder = Builder::new(context, options)?;
        let (given, source) = (source, source::with_includes(source, options));
        let Some(probed) = builder.attempt(&source::with_probes(&source))? else {
            // For the log, with the user's own lines.
            builder.build(given)?;
            return Err(Error::unsupported(
                "the source uses a name that starts with `vaddr_` or `VADDR_`",
            ));
        };
        let names = probed.kernel_names()?;
        let (mut kernels, mut base_local_bytes) = (BTreeMap::new(), 0);
        for name in names.iter().filter(|name| !source::is_branch_probe(name)) {
            let Some(kernel) = probed.kernel(name)? else { continue };
            let signature = Signature::query(&kernel, builder.context.facts.device)?;
            match name.as_str() {
                EMPTY_PROBE => base_local_bytes = signature.own_local_bytes,
                _ => drop(kernels.insert(source_name(name).to_owned(), (name.clone(), signature))),
            }
        }
        let unit = Unit::new(&source, options, &names);
        let layouts = Mutex::default();
        let mut program =
            Self { builder, source, kernels, base_local_bytes, unit, rewritten: None, layouts };
        let targets: Vec<Target> =
            program.kernels.iter().map(|(name, (_, kernel))| kernel.target(name)).collect();
        if let Some(text) = program.rewrite(&targets, Shift::Assign) {
            program.rewritten = program.builder.attempt(&text)?;
        }
        Ok(program)
    }

    fn rewrite(&self, targets: &[Target], shift: Shift) -> Option<String> {
        self.unit.as_ref()?.rewrite(&self.source, targets, shift)
    }

    fn has_local_variables(&self, kernel: &Signature) -> bool {
        kernel.own_local_bytes > self.base_local_bytes
    }

    /// The kernel `name` of `program`, if the driver confirms that it is `original` plus offsets.
    fn verified(
        &self,
        program: &ClProgram,
        name: &str,
        original: &Signature,
    ) -> Result<Option<ClKernel>> {
        let Some(kernel) = program.kernel(name)? else {
            return Ok(None);
        };
        let args = Signature::query(&kernel, self.builder.context.facts.device)?.args;
        let (own, offsets) = args.split_at(original.args.len().min(args.len()));
        let expected =
            original.target(name).pointers.into_iter().map(|pointer| pointer.offset_name());
        let fits = own.iter().map(|arg| arg.space).eq(original.args.iter().map(|arg| arg.space))
            && offsets.iter().map(|arg| arg.name.clone()).eq(expected);
        Ok(fits.then_some(kernel))
    }

    fn with_appended_offsets(&self, name: &str, original: &Signature) -> Result<Option<ClKernel>> {
        if let Some(program) = &self.rewritten
            && let Some(kernel) = self.verified(program, name, original)?
        {
            return Ok(Some(kernel));
        }
        let target = [original.target(source_name(name))];
        let shifts = [Shift::Assign, Shift::Redeclare];
        let mut attempts: Vec<(String, &str)> = shifts
            .iter()
            .filter_map(|&shift| Some((self.rewrite(&target, shift)?, name)))
            .collect();
        attempts.dedup();
        if !self.has_local_variables(original) {
            let used = original.args.iter().map(|arg| arg.type_name.as_str()).chain([name]);
            let wrapper = original.wrapper(WRAPPER, name);
            attempts.push((source::append(&self.source, used, &wrapper), WRAPPER));
        }
        for (text, entry) in attempts {
            if let Some(program) = self.builder.attempt(&text)?
                && let Some(kernel) = self.verified(&program, entry, original)?
            {
                return Ok(Some(kernel));
            }
        }
        Ok(None)
    }

    /// OpenCL leaves this to the implementation, and PoCL silently gets it wrong.
    fn refuse_calls_to_local_variables(&self, name: &str) -> Result<()> {
        let callees = self.unit.as_ref().and_then(|unit| unit.reachable_from(name));
        let may_call = |other: &str| {
            callees.as_ref().map_or(other != name, |callees| callees.contains(&other))
        };
        let mut kernels = self.kernels.iter();
        let Some((callee, _)) = kernels
            .find(|(other, (_, kernel))| self.has_local_variables(kernel) && may_call(other))
        else {
            return Ok(());
        };
        Err(Error::unsupported(match callees {
            Some(_) => format!(
                "it calls the kernel `{callee}`, which declares __local variables, and drivers get that \
                 wrong; declare them in `{name}`, and pass pointers to a plain function"
            ),
            None => format!(
                "not all of its source can be followed, so it may call the kernel `{callee}`, which \
                 declares __local variables, and drivers get that wrong; compile the two apart"
            ),
        }))
    }

    /// Each parameter's layout. One build measures the types of all kernels, unless one spoils it.
    fn layouts(&self, kernel: &Signature) -> Result<Vec<Option<Layout>>> {
        let mut known = self.layouts.lock();
        let unknown = |kernel| -> Vec<&str> {
            let Signature { args, .. }: &Signature = kernel;
            let types = args.iter().filter_map(|arg| arg.checked_type());
            types
                .filter(|name| Layout::of_built_in(name).is_none() && !known.contains_key(*name))
                .collect()
        };
        let needed = unknown(kernel);
        let mut all: Vec<&str> =
            self.kernels.values().flat_map(|(_, kernel)| unknown(kernel)).collect();
        all.sort_unstable();
        all.dedup();
        if !needed.is_empty() {
            if let Some(layouts) = Layout::measure(&self.builder, &self.source, &all)? {
                known.extend(
                    all.iter().zip(layouts).map(|(&name, layout)| (name.to_owned(), Some(layout))),
                );
            } else {
                for name in needed {
                    let layout = Layout::measure(&self.builder, &self.source, &[name])?;
                    known.insert(name.to_owned(), layout.map(|layouts| layouts[0]));
                }
            }
        }
        let layout_of = |name: &str| Layout::of_built_in(name).or_else(|| known[name]);
        Ok(kernel.args.iter().map(|arg| arg.checked_type().and_then(layout_of)).collect())
    }

    fn no_such_kernel(&self) -> Error {
        source::no_such_kernel(self.kernels.keys())
    }
}

impl Program for OpenClProgram {
    fn function(&self, name: &str) -> Result<Box<dyn Function>> {
        let found = self.kernels.get_key_value(source_name(name));
        let (in_source, (name, signature)) = found.ok_or_else(|| self.no_such_kernel())?;
        self.refuse_calls_to_local_variables(in_source)?;
        let (kernel, offsets) = match self.with_appended_offsets(name, signature)? {
            Some(kernel) => (kernel, Offsets::Appended),
            None => {
                let unchanged = self.builder.build(&self.source)?.kernel(name)?;
                (unchanged.ok_or_else(|| self.no_such_kernel())?, Offsets::SubBuffers)
            }
        };
        let alignment = self.builder.context.facts.properties.alignment;
        let with_layouts = signature.args.iter().zip(self.layouts(signature)?);
        let params = with_layouts
            .map(|(arg, layout)| arg.param(layout, alignment))
            .collect::<Result<_>>()?;
        let bound = BoundBuffers::new(signature.args.len());
        Ok(Box::new(OpenClFunction {
            kernel,
            offsets,
            signature: signature.clone(),
            params,
            bound,
        }))
    }
}
