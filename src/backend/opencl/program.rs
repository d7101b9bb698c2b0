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

use super::build::Builder;
use super::context::Context;
use super::launch::{BoundBuffers, Offsets, OpenClFunction};
use super::layout::Layout;
use super::raw::{ClKernel, ClProgram};
use super::signature::{ArgInfo, Signature, Space, attributes_of, source_name};
use crate::backend::{Function, Program};
use crate::error::{Error, Result};
use crate::source::{self, EMPTY_PROBE, Obstacle, Shift, StoredPointers, Target, TypedParam, Unit};

const WRAPPER: &str = "vaddr_wrapper";

pub(super) struct OpenClProgram {
    builder: Builder,
    source: String,
    /// By the name that the source uses, with the name that the driver does.
    kernels: BTreeMap<String, (String, Signature)>,
    /// What the driver reports for a kernel with no `__local` variable.
    base_local_bytes: u64,
    unit: Result<Unit, Obstacle>,
    /// Every kernel rewritten at once, so that a library of kernels usually costs two builds.
    rewritten: Option<ClProgram>,
    layouts: Mutex<HashMap<String, Option<Layout>>>,
}

/// The text that all further builds start from, and its program with probes.
fn build_with_probes(builder: &Builder, given: &str, options: &str) -> Result<(String, ClProgram)> {
    let flattened = source::with_includes(given, options, &|directives, probes| {
        let program = builder.attempt(&source::append(directives, [], probes))?;
        program.map(|program| program.kernel_names()).transpose()
    })?;
    if let Some(probed) = builder.attempt(&source::with_probes(&flattened))? {
        return Ok((flattened, probed));
    }
    // For the log, with the user's own lines.
    builder.build(given)?;
    if let Some(name) = source::reserved_name(&flattened) {
        return Err(Error::unsupported(format!(
            "the source uses `{name}`, and names that start with `vaddr_` or `VADDR_` are reserved"
        )));
    }
    // Some header works only from its own folder, so the driver has to include them all.
    let source = source::without_trigraphs(given, options);
    let probed = builder.build_generated(&source::with_probes(&source));
    Ok((
        source,
        probed.map_err(|error| error.context("with the empty kernels that vaddr appends"))?,
    ))
}

impl OpenClProgram {
    pub fn new(context: Arc<Context>, source: &str, options: &str) -> Result<Self> {
        let source = source::cleaned(source)?;
        let builder = Builder::new(context, options)?;
        let (source, probed) = build_with_probes(&builder, source, options)?;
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
        if let Ok(text) = program.rewrite(&targets, Shift::Assign) {
            program.rewritten = program.builder.attempt(&text)?;
        }
        Ok(program)
    }

    fn rewrite(&self, targets: &[Target], shift: Shift) -> Result<String, Obstacle> {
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

    /// The kernel `name` of `text`, if that compiles and [`Self::verified`] accepts it.
    fn built(&self, text: &str, name: &str, original: &Signature) -> Result<Option<ClKernel>> {
        let program = self.builder.attempt(text)?;
        program.map_or(Ok(None), |program| self.verified(&program, name, original))
    }

    /// The kernel rewritten or wrapped, or the reason why it can be neither.
    fn with_appended_offsets(
        &self,
        name: &str,
        original: &Signature,
    ) -> Result<Result<ClKernel, Obstacle>> {
        if let Some(program) = &self.rewritten
            && let Some(kernel) = self.verified(program, name, original)?
        {
            return Ok(Ok(kernel));
        }
        let target = [original.target(source_name(name))];
        let mut rewrites =
            Vec::from([Shift::Assign, Shift::Redeclare].map(|shift| self.rewrite(&target, shift)));
        rewrites.dedup();
        for text in rewrites.iter().flatten() {
            if let Some(kernel) = self.built(text, name, original)? {
                return Ok(Ok(kernel));
            }
        }
        let obstacle =
            rewrites.swap_remove(0).err().unwrap_or("the driver refused the rewritten text".into());
        if self.has_local_variables(original) {
            return Ok(Err(format!("{obstacle}, and its __local variables rule out a wrapper")));
        }
        let wrapped = self.built(&self.with_wrapper(name, original)?, WRAPPER, original)?;
        Ok(wrapped.ok_or_else(|| format!("{obstacle}, and the driver refused a wrapper")))
    }

    fn with_wrapper(&self, name: &str, original: &Signature) -> Result<String> {
        // A driver may leave attributes out of its report, and the source may be partly out of sight.
        let (mut attributes, mut macros) = (Vec::new(), Vec::new());
        if let Ok(unit) = &self.unit {
            attributes = unit.kernel_attributes(source_name(name));
            macros.extend(attributes.iter().flat_map(|one| unit.macros_in(&one.to_string())));
        }
        attributes.extend(attributes_of(&self.unchanged(name)?)?);
        let types = original.args.iter().map(|arg| &arg.type_name);
        let expanded = types.chain(&macros).map(String::as_str).chain([name]);
        let wrapper = original.wrapper(WRAPPER, name, attributes, self.builder.is_cpp);
        Ok(source::append(&self.source, expanded, &wrapper))
    }

    /// OpenCL leaves this to the implementation, and PoCL silently gets it wrong.
    fn refuse_calls_to_local_variables(&self, name: &str) -> Result<()> {
        let callees =
            self.unit.as_ref().map_err(Clone::clone).and_then(|unit| unit.reachable_from(name));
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
            Ok(_) => format!(
                "it calls the kernel `{callee}`, which declares __local variables, and drivers get that \
                 wrong; declare them in `{name}`, and pass pointers to a plain function"
            ),
            Err(obstacle) => format!(
                "{obstacle}, so this may call the kernel `{callee}`, which declares __local variables, \
                 and drivers get that wrong; compile the two apart"
            ),
        }))
    }

    /// Each parameter's layout. One build measures the types of all kernels, unless one spoils it.
    fn layouts(&self, name: &str, kernel: &Signature) -> Result<Vec<Option<Layout>>> {
        let namespaces = self.unit.as_ref().map_or(Vec::new(), |unit| unit.namespaces_of(name));
        if !namespaces.is_empty() {
            return kernel.args.iter().map(|arg| self.layout_inside(&namespaces, arg)).collect();
        }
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
            if let Some(layouts) = Layout::measure(&self.builder, &self.source, &[], &all)? {
                known.extend(
                    all.iter().zip(layouts).map(|(&name, layout)| (name.to_owned(), Some(layout))),
                );
            } else {
                for name in needed {
                    let layout = Layout::measure(&self.builder, &self.source, &[], &[name])?;
                    known.insert(name.to_owned(), layout.map(|layouts| layouts[0]));
                }
            }
        }
        let layout_of = |name: &str| Layout::of_built_in(name).or_else(|| known[name]);
        Ok(kernel.args.iter().map(|arg| arg.checked_type().and_then(layout_of)).collect())
    }

    /// In a namespace a name may mean another type than for other kernels, so it is measured alone.
    fn layout_inside(&self, namespaces: &[String], arg: &ArgInfo) -> Result<Option<Layout>> {
        let Some(name) = arg.checked_type() else { return Ok(None) };
        if let Some(layout) = Layout::of_built_in(name) {
            return Ok(Some(layout));
        }
        Ok(Layout::measure(&self.builder, &self.source, namespaces, &[name])?.map(|one| one[0]))
    }

    /// The parameters that hold pointers which the kernel may follow.
    fn stored_pointer_hazards(
        &self,
        name: &str,
        kernel: &Signature,
        layouts: &[Option<Layout>],
    ) -> Vec<(usize, String)> {
        let is_built_in = |name| Layout::of_built_in(name).is_some();
        if kernel.args.iter().all(|arg| arg.checked_type().is_none_or(is_built_in)) {
            return Vec::new();
        }
        let params = kernel.args.iter().zip(layouts).map(|(arg, layout)| TypedParam {
            name: &arg.name,
            // Only a kernel can fill local memory, and its pointers are real ones.
            type_name: if arg.space == Space::Local { "" } else { &arg.type_name },
            measured_as_table: layout.is_some_and(|layout| layout.is_pointer),
        });
        let hazards =
            StoredPointers::new(self.unit.as_ref()).hazards(name, &params.collect::<Vec<_>>());
        hazards
            .into_iter()
            .enumerate()
            .filter_map(|(index, hazard)| Some((index, hazard?)))
            .collect()
    }

    fn unchanged(&self, name: &str) -> Result<ClKernel> {
        self.builder.build(&self.source)?.kernel(name)?.ok_or_else(|| self.no_such_kernel())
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
        let (kernel, offsets, obstacle) = match self.with_appended_offsets(name, signature)? {
            Ok(kernel) => (kernel, Offsets::Appended, Obstacle::new()),
            Err(obstacle) => (self.unchanged(name)?, Offsets::SubBuffers, obstacle),
        };
        let alignment = self.builder.context.facts.properties.alignment;
        let layouts = self.layouts(in_source, signature)?;
        let hazards = self.stored_pointer_hazards(in_source, signature, &layouts);
        let with_layouts = signature.args.iter().zip(layouts);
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
            obstacle,
            hazards,
        }))
    }
}
