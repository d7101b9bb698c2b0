//! Turns unmodified OpenCL C into kernels that take offset pointers.
//!
//! Once the driver has reported the kernels and their parameters, the first of these that works is used. With real
//! pointers none is needed.
//!
//! 1. Rewrite in place: append an offset for each pointer, and shift first thing in the body.
//! 2. Call it from a wrapper. With `__local` variables in its body PoCL would compute wrong results.
//! 3. Leave it unchanged and pass sub-buffers, which a launch refuses where they cannot be right.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use vaddr_clc::{Dialect, Headers, Obstacle, Shift, Target, Unit, Variables};

use super::build::Builder;
use super::cl::CL_KERNEL_WORK_GROUP_SIZE;
use super::context::Context;
use super::exit::{self, LastTask};
use super::launch::{BoundArgs, Offsets, OpenClFunction};
use super::layout::Layout;
use super::raw::{ClKernel, ClProgram};
use super::reflection::{FirstBuild, Layouts, Reflection};
use super::saved::{self, Saved};
use super::signature::{ArgInfo, Signature, Space, attributes_of, source_name};
use crate::backend::disk_cache::Entry;
use crate::backend::program_scope::ProgramScope;
use crate::backend::{Function, Program};
use crate::error::{Error, Result};
use crate::kernel::{Analysis, Declared, Param};

const WRAPPER: &str = "vaddr_wrapper";

struct OpenClProgram {
    builder: Builder,
    source: Arc<str>,
    options: String,
    reflection: Reflection,
    unit: Result<Arc<Unit>, Obstacle>,
    headers: Headers,
    scope: ProgramScope,
    ready: Option<Ready>,
    layouts: Mutex<Layouts>,
    /// Where the program is still to be saved, with the kernels that have been asked for.
    unsaved: Mutex<Option<(Entry, BTreeSet<String>)>>,
}

/// Every kernel rewritten at once, so that a library of kernels usually costs one build.
struct Ready {
    text: String,
    program: ClProgram,
    /// The kernels that the driver confirms to take the arguments that a launch gives them.
    confirmed: BTreeSet<String>,
    /// Whether each is called through its [wrapper](OpenClProgram::wrapper_of).
    is_wrapped: bool,
}

pub(super) fn compile(
    context: Arc<Context>,
    source: &str,
    options: &str,
) -> Result<Box<dyn Program>> {
    let (given, builder) = (vaddr_clc::cleaned(source)?, Builder::new(context, options)?);
    let (flattened, headers) = vaddr_clc::with_includes(given, options, &|directives, probes| {
        let program = builder.attempt(&vaddr_clc::append(directives, [], probes))?;
        program.map(|program| program.kernel_names()).transpose()
    })?;
    let entry = saved::entry(&builder.context, &flattened, options);
    if let Some(Saved { reflection, layouts, text, confirmed, binary }) =
        entry.as_ref().and_then(Entry::load)
    {
        let mut restored =
            OpenClProgram::new(builder.clone(), flattened.clone(), options, reflection, layouts);
        // Another build of this library may rewrite differently, and the driver may refuse an old binary.
        if restored.scope.variables == Variables::None
            && restored.text_of_all().is_some_and(|wanted| wanted == text)
            && let Ok(program) = builder.load(&binary)
        {
            restored.headers = headers;
            restored.ready = Some(Ready { text, program, confirmed, is_wrapped: false });
            return Ok(Box::new(Arc::new(restored)));
        }
    }
    let FirstBuild { source, reflection, layouts, text, program: first } =
        FirstBuild::new(&builder, given, flattened.clone(), options)?;
    let is_flattened = source == flattened;
    let mut program = OpenClProgram::new(builder, source, options, reflection, layouts);
    program.headers = headers;
    if !program.unit.as_ref().is_ok_and(|unit| unit.check_complete().is_ok())
        && program.builder.has_variables(&first)
    {
        program.scope = ProgramScope::new(Variables::Mutable);
    }
    if let Some(wanted) = program.text_of_all() {
        let built = if wanted == text { Some(first) } else { program.builder.attempt(&wanted)? };
        program.ready = built.map(|built| program.confirm(wanted, built)).transpose()?;
    }
    if program.ready.is_none()
        && program.scope.variables == Variables::Mutable
        && !program.has_real_pointers()
    {
        program.ready = program.all_wrapped()?;
    }
    // PoCL 7.1 does not initialise the variables of a program that is asked for its binary before its first launch.
    if is_flattened && program.scope.variables == Variables::None {
        *program.unsaved.get_mut() = entry.map(|entry| (entry, BTreeSet::new()));
    }
    let program = Arc::new(program);
    if saved::is_slow(&program.builder.context) {
        exit::do_last(Arc::downgrade(&program) as _);
    }
    Ok(Box::new(program))
}

impl OpenClProgram {
    fn new(
        builder: Builder,
        source: String,
        options: &str,
        reflection: Reflection,
        layouts: Layouts,
    ) -> Self {
        let unit = Unit::new(&source, options, &reflection.branches);
        Self {
            builder,
            source: source.into(),
            options: options.to_owned(),
            reflection,
            headers: Headers::default(),
            scope: ProgramScope::new(unit.as_ref().map_or(Variables::None, Unit::variables)),
            unit: unit.map(Arc::new),
            ready: None,
            layouts: Mutex::new(layouts),
            unsaved: Mutex::default(),
        }
    }

    fn has_real_pointers(&self) -> bool {
        self.builder.context.svm.is_some()
    }

    fn text_of_all(&self) -> Option<String> {
        if self.has_real_pointers() {
            return Some(self.source.to_string());
        }
        let targets: Vec<Target> =
            self.reflection.kernels.iter().map(|(name, (_, kernel))| kernel.target(name)).collect();
        self.rewrite(&targets, Shift::Assign).ok()
    }

    fn confirm(&self, text: String, program: ClProgram) -> Result<Ready> {
        let mut confirmed = BTreeSet::new();
        for (name, original) in self.reflection.kernels.values() {
            if self.has_real_pointers() || self.verified(&program, name, original)?.is_some() {
                confirmed.insert(name.clone());
            }
        }
        Ok(Ready { text, program, confirmed, is_wrapped: false })
    }

    /// One build with a wrapper for each kernel that may have one, so that they share the source's variables.
    fn all_wrapped(&self) -> Result<Option<Ready>> {
        let kernels = self.reflection.kernels.values();
        let kernels =
            Vec::from_iter(kernels.filter(|(_, kernel)| !self.has_local_variables(kernel)));
        let unchanged = self.builder.build(&self.source)?;
        let mut text = self.source.to_string();
        for (name, original) in &kernels {
            text = self.with_wrapper(&text, &unchanged, name, original)?;
        }
        let Some(program) = self.builder.attempt(&text)? else { return Ok(None) };
        let mut confirmed = BTreeSet::new();
        for (name, original) in kernels {
            if self.verified(&program, &self.wrapper_of(name), original)?.is_some() {
                confirmed.insert(name.clone());
            }
        }
        Ok(Some(Ready { text, program, confirmed, is_wrapped: true }))
    }

    /// The name of a kernel's wrapper. It has the kernel's number, since a mangled name may be no identifier.
    fn wrapper_of(&self, name: &str) -> String {
        let earlier = self.reflection.kernels.values().take_while(|(other, _)| other != name);
        format!("{WRAPPER}{}", earlier.count())
    }

    fn save(&self) {
        let (Some((entry, used)), Some(Ready { text, program, confirmed, .. })) =
            (self.unsaved.lock().take(), &self.ready)
        else {
            return;
        };
        if !used.is_empty()
            && let Some(binary) = saved::binary(
                &self.builder,
                program,
                text,
                [self.reflection.kernels.len(), used.len()],
            )
        {
            let (reflection, layouts) = (self.reflection.clone(), self.layouts.lock().clone());
            entry.store(&Saved {
                reflection,
                layouts,
                text: text.clone(),
                confirmed: confirmed.clone(),
                binary,
            });
        }
    }

    fn rewrite(&self, targets: &[Target], shift: Shift) -> Result<String, Obstacle> {
        self.unit.as_ref()?.rewrite(&self.source, targets, shift)
    }

    fn has_local_variables(&self, kernel: &Signature) -> bool {
        kernel.own_local_bytes > self.reflection.base_local_bytes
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
        let found = Signature::query(&kernel, self.builder.context.facts.device)?;
        Ok(found.has_offsets_for(original).then_some(kernel))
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
        let text =
            self.with_wrapper(&self.source, &self.builder.build(&self.source)?, name, original)?;
        let wrapped = self.built(&text, &self.wrapper_of(name), original)?;
        Ok(wrapped.ok_or_else(|| format!("{obstacle}, and the driver refused a wrapper")))
    }

    /// Appends the wrapper of a kernel to `text`. `unchanged` is the build of the source as it is.
    fn with_wrapper(
        &self,
        text: &str,
        unchanged: &ClProgram,
        name: &str,
        original: &Signature,
    ) -> Result<String> {
        // A driver may leave attributes out of its report, and the source may be partly out of sight.
        let (mut attributes, mut macros) = (Vec::new(), Vec::new());
        if let Ok(unit) = &self.unit {
            attributes = unit.kernel_attributes(source_name(name));
            macros.extend(attributes.iter().flat_map(|one| unit.macros_in(&one.to_string())));
        }
        attributes
            .extend(attributes_of(&unchanged.kernel(name)?.ok_or_else(|| self.no_such_kernel())?)?);
        let types = original.args.iter().map(|arg| &arg.type_name);
        let expanded = types.chain(&macros).map(String::as_str).chain([name]);
        let wrapper =
            original.wrapper(&self.wrapper_of(name), name, attributes, self.builder.is_cpp);
        Ok(vaddr_clc::append(text, expanded, &wrapper))
    }

    /// OpenCL leaves this to the implementation, and PoCL silently gets it wrong.
    fn refuse_calls_to_local_variables(&self, name: &str) -> Result<()> {
        let callees =
            self.unit.as_ref().map_err(Clone::clone).and_then(|unit| unit.reachable_from(name));
        let may_call = |other: &str| {
            callees.as_ref().map_or(other != name, |callees| callees.contains(&other))
        };
        let mut kernels = self.reflection.kernels.iter();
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
            self.reflection.kernels.values().flat_map(|(_, kernel)| unknown(kernel)).collect();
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

    /// Reads a kernel, unless it has an `obstacle`.
    fn analysis(
        &self,
        name: &str,
        kernel: &Signature,
        (params, layouts): (&[Param], &[Option<Layout>]),
        obstacle: Option<Obstacle>,
    ) -> Analysis {
        let address_bits = if self.builder.context.facts.has_32_bit_addresses { 32 } else { 64 };
        let unit = obstacle.map_or_else(|| self.unit.clone(), Err);
        let read = unit.and_then(|unit| {
            vaddr_clc::Analysis::new(unit, name, Dialect { address_bits, is_cuda: false })
        });
        let declared = |index: usize| {
            let (arg, layout) = (&kernel.args[index], layouts[index]);
            let is_record =
                |name| self.unit.as_ref().is_ok_and(|unit| unit.may_hold_pointers(name));
            Declared {
                is_constant: arg.space == Space::Constant,
                may_hold_pointers: layout.is_some_and(|it| it.is_pointer)
                    || arg.checked_type().is_some_and(is_record),
            }
        };
        let mut analysis =
            Analysis::of(read, (self.source.clone(), &self.options), params, declared);
        analysis.required_group = kernel.required_group;
        analysis
    }

    fn unchanged(&self, name: &str) -> Result<ClKernel> {
        self.builder.build(&self.source)?.kernel(name)?.ok_or_else(|| self.no_such_kernel())
    }

    fn no_such_kernel(&self) -> Error {
        Error::no_such_kernel(self.reflection.kernels.keys())
    }
}

impl Program for Arc<OpenClProgram> {
    fn function(&self, name: &str) -> Result<Box<dyn Function>> {
        let found = self.reflection.kernels.get_key_value(source_name(name));
        let (in_source, (name, signature)) = found.ok_or_else(|| self.no_such_kernel())?;
        self.refuse_calls_to_local_variables(in_source)?;
        let ready = self.ready.as_ref().filter(|ready| ready.confirmed.contains(name));
        let in_ready = match ready {
            Some(Ready { program, is_wrapped: true, .. }) => {
                program.kernel(&self.wrapper_of(name))?
            }
            Some(Ready { program, .. }) => program.kernel(name)?,
            None => None,
        };
        let (kernel, offsets, obstacle) = match in_ready {
            Some(kernel) if self.has_real_pointers() => (kernel, Offsets::None, Obstacle::new()),
            None if self.has_real_pointers() => {
                (self.unchanged(name)?, Offsets::None, Obstacle::new())
            }
            Some(kernel) => (kernel, Offsets::Appended, Obstacle::new()),
            None => match self.with_appended_offsets(name, signature)? {
                Ok(kernel) => (kernel, Offsets::Appended, Obstacle::new()),
                Err(obstacle) => (self.unchanged(name)?, Offsets::SubBuffers, obstacle),
            },
        };
        let (facts, layouts) = (&self.builder.context.facts, self.layouts(in_source, signature)?);
        let with_layouts = signature.args.iter().zip(&layouts);
        let params: Vec<Param> = with_layouts
            .map(|(arg, layout)| arg.param(*layout, facts.properties.alignment))
            .collect::<Result<_>>()?;
        let most_items = kernel.group_info::<usize>(facts.device, CL_KERNEL_WORK_GROUP_SIZE)?;
        let max_group_items =
            signature.required_group.map_or(most_items, |sizes| sizes.iter().product()) as u64;
        if self.scope.variables == Variables::Mutable && !self.headers.are_known() {
            return Err(Error::unsupported(
                "the source has program-scope variables, and a header whose name vaddr cannot work out. So it is built \
                 anew for each kernel, and they would not share the variables; name the header in full",
            ));
        }
        let apart = "vaddr could not rewrite it together with the source's other kernels";
        self.scope.admit(name, ready.is_none().then_some(apart))?;
        self.unsaved.lock().iter_mut().for_each(|(_, used)| _ = used.insert(name.clone()));
        if !saved::is_slow(&self.builder.context) {
            self.save();
        }
        // A sub-buffer starts at its pointer, so such a kernel cannot take a window elsewhere.
        let unmovable = (offsets == Offsets::SubBuffers).then(|| obstacle.clone());
        let analysis = self.analysis(in_source, signature, (&params, &layouts), unmovable);
        let (bound, signature) = (BoundArgs::new(signature.args.len()), signature.clone());
        Ok(Box::new(OpenClFunction {
            kernel,
            offsets,
            signature,
            params,
            bound,
            max_group_items,
            obstacle,
            analysis,
        }))
    }

    fn is_current(&self) -> bool {
        self.headers.are_unchanged()
    }

    fn has_variables(&self) -> bool {
        self.scope.variables == Variables::Mutable
    }
}

impl LastTask for OpenClProgram {
    fn run(&self) {
        self.save();
    }
}

impl Drop for OpenClProgram {
    fn drop(&mut self) {
        if !exit::has_begun() {
            self.save();
        }
    }
}
