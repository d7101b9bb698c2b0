//! A kernel's signature as the driver reports it, after all macros and conditionals.

use std::collections::HashSet;

use vaddr_clc::{
    Attribute, OFFSET_PREFIX, PointerParam, RENAMED_PREFIX, Target, reported_attributes,
};

use super::cl;
use super::layout::Layout;
use super::raw::{ClKernel, DeviceHandle, DriverResult};
use crate::error::{Error, Result};
use crate::kernel::{Access, Param, ParamKind, ValueClass};

/// The address space that a parameter points into, or the kind of value that it is.
#[derive(Clone, PartialEq, Eq)]
#[cfg_attr(feature = "disk-cache", derive(borsh::BorshSerialize, borsh::BorshDeserialize))]
pub(super) enum Space {
    Global,
    Constant,
    Local,
    Value,
    /// An image, pipe, sampler or queue, with its access qualifier.
    Handle(String),
}

#[derive(Clone, PartialEq, Eq)]
#[cfg_attr(feature = "disk-cache", derive(borsh::BorshSerialize, borsh::BorshDeserialize))]
pub(super) struct ArgInfo {
    pub name: String,
    pub type_name: String,
    pub space: Space,
    points_to_const: bool,
}

#[derive(Clone)]
#[cfg_attr(feature = "disk-cache", derive(borsh::BorshSerialize, borsh::BorshDeserialize))]
pub(super) struct Signature {
    pub args: Vec<ArgInfo>,
    /// The `__local` variables of its body. Some drivers add a few bytes to every kernel.
    pub own_local_bytes: u64,
    pub required_group: Option<[usize; 3]>,
}

/// PoCL renames built-in functions with macros, which also hit a kernel or parameter of that name.
pub(super) fn source_name(reported: &str) -> &str {
    reported.strip_prefix("_cl_").unwrap_or(reported)
}

/// The attributes that the driver admits to. Intel's CPU runtime gives `intel_reqd_sub_group_size` as
/// `intel_vec_len_hint`.
pub(super) fn attributes_of(kernel: &ClKernel) -> Result<Vec<Attribute>> {
    let reported = cl::get_kernel_info::<String>(kernel.0, cl::CL_KERNEL_ATTRIBUTES);
    Ok(reported_attributes(&reported.called("clGetKernelInfo")?))
}

impl Signature {
    /// The kernel must be new: arguments that have been set count towards its local memory.
    pub fn query(kernel: &ClKernel, device: DeviceHandle) -> Result<Self> {
        let count: u32 =
            cl::get_kernel_info(kernel.0, cl::CL_KERNEL_NUM_ARGS).called("clGetKernelInfo")?;
        let required: Vec<usize> =
            kernel.group_info(device, cl::CL_KERNEL_COMPILE_WORK_GROUP_SIZE)?;
        Ok(Self {
            args: (0..count).map(|index| ArgInfo::query(kernel, index)).collect::<Result<_>>()?,
            own_local_bytes: kernel.group_info(device, cl::CL_KERNEL_LOCAL_MEM_SIZE)?,
            required_group: required.try_into().ok().filter(|sizes: &[usize; 3]| sizes[0] != 0),
        })
    }

    /// The signature as the user wrote it, for a kernel that may have been rewritten as `target`.
    pub fn without_offsets(mut self, target: &Target) -> Self {
        self.args.retain(|arg| !arg.name.starts_with(OFFSET_PREFIX));
        for pointer in &target.pointers {
            if let Some(arg) =
                self.args.get_mut(pointer.index).filter(|arg| arg.name.starts_with(RENAMED_PREFIX))
            {
                arg.name.clone_from(&pointer.name);
            }
        }
        self
    }

    /// Whether this signature is `original` with an offset for each pointer.
    pub fn has_offsets_for(&self, original: &Self) -> bool {
        let (own, offsets) = self.args.split_at(original.args.len().min(self.args.len()));
        let expected =
            original.target("").pointers.into_iter().map(|pointer| pointer.offset_name());
        own.iter().map(|arg| &arg.space).eq(original.args.iter().map(|arg| &arg.space))
            && offsets.iter().map(|arg| arg.name.clone()).eq(expected)
    }

    pub fn target(&self, name: &str) -> Target {
        let pointer = |(index, arg): (usize, &ArgInfo)| {
            Some(PointerParam { index, name: arg.name.clone(), space: arg.pointer_space()? })
        };
        let pointers = self.args.iter().enumerate().filter_map(pointer).collect();
        Target { name: name.to_owned(), params: self.args.len(), pointers }
    }

    /// A kernel `name` that shifts the pointers, and calls `original`. Of `attributes` with one name,
    /// it gets the first.
    pub fn wrapper(
        &self,
        name: &str,
        original: &str,
        attributes: Vec<Attribute>,
        is_cpp: bool,
    ) -> String {
        let (mut params, mut offsets, mut call) = (Vec::new(), String::new(), Vec::new());
        for (index, arg) in self.args.iter().enumerate() {
            let (param, type_name) = (format!("vaddr_arg_{index}"), &arg.type_name);
            // Pointers travel as `char*` and `void*`: a reported type is not always valid source. C++
            // does not convert from `void*`, so there it has to be.
            let cast = |space: &str| match (is_cpp, type_name.strip_suffix('&')) {
                (false, _) => format!("({space} void*)"),
                (true, Some(referent)) => format!("*({referent}*)"),
                (true, None) => format!("({space} {type_name})"),
            };
            let (declared, passed) = match (arg.pointer_space(), &arg.space) {
                (Some(space), _) => {
                    offsets += &format!(", vaddr_offset vaddr_offset_{index}");
                    let shifted = format!("{}({param} + vaddr_offset_{index})", cast(space));
                    (format!("{space} vaddr_byte*"), shifted)
                }
                (_, Space::Local) => ("__local long16*".to_owned(), cast("__local") + &param),
                (_, Space::Handle(access)) => (format!("{access} {type_name}"), param.clone()),
                _ => (type_name.clone(), param.clone()),
            };
            params.push(format!("{declared} {param}"));
            call.push(passed);
        }
        let group = self.required_group.map(|[x, y, z]| Attribute {
            name: "reqd_work_group_size".into(),
            arguments: Some(format!("{x}, {y}, {z}")),
        });
        let mut named = HashSet::new();
        let attributes = group.into_iter().chain(attributes);
        let attributes = attributes.filter(|attribute| named.insert(attribute.name.clone()));
        let attributes: String = attributes.map(|attribute| format!("{attribute} ")).collect();
        let (params, call) = (params.join(", "), call.join(", "));
        format!("__kernel {attributes}void {name}({params}{offsets}) {{ {original}({call}); }}\n")
    }
}

impl ArgInfo {
    fn query(kernel: &ClKernel, index: u32) -> Result<Self> {
        const CALL: &str = "clGetKernelArgInfo";
        let number = |what| cl::get_kernel_arg_info::<u32>(kernel.0, index, what).called(CALL);
        let string = |what| cl::get_kernel_arg_info::<String>(kernel.0, index, what).called(CALL);
        let type_name = string(cl::CL_KERNEL_ARG_TYPE_NAME)?;
        let qualifiers: u64 =
            cl::get_kernel_arg_info(kernel.0, index, cl::CL_KERNEL_ARG_TYPE_QUALIFIER)
                .called(CALL)?;
        let access = number(cl::CL_KERNEL_ARG_ACCESS_QUALIFIER)?;
        let address = number(cl::CL_KERNEL_ARG_ADDRESS_QUALIFIER)?;
        let refers_to = |space| type_name.ends_with('&') && type_name.contains(space);
        let space = match (access, address) {
            (cl::CL_KERNEL_ARG_ACCESS_READ_ONLY, _) if !type_name.ends_with('*') => {
                Space::Handle("__read_only".into())
            }
            (cl::CL_KERNEL_ARG_ACCESS_WRITE_ONLY, _) if !type_name.ends_with('*') => {
                Space::Handle("__write_only".into())
            }
            (cl::CL_KERNEL_ARG_ACCESS_READ_WRITE, _) if !type_name.ends_with('*') => {
                Space::Handle("__read_write".into())
            }
            _ if matches!(&*type_name, "sampler_t" | "queue_t") => Space::Handle("".into()),
            // Clang calls any C++ reference private, and has the address space in its type.
            _ if refers_to("__global ") => Space::Global,
            _ if refers_to("__constant ") => Space::Constant,
            _ if refers_to("__local ") => Space::Local,
            (_, cl::CL_KERNEL_ARG_ADDRESS_GLOBAL) => Space::Global,
            (_, cl::CL_KERNEL_ARG_ADDRESS_CONSTANT) => Space::Constant,
            (_, cl::CL_KERNEL_ARG_ADDRESS_LOCAL) => Space::Local,
            _ => Space::Value,
        };
        let points_to_const = qualifiers & u64::from(cl::CL_KERNEL_ARG_TYPE_CONST) != 0;
        Ok(Self {
            name: source_name(&string(cl::CL_KERNEL_ARG_NAME)?).to_owned(),
            type_name,
            space,
            points_to_const,
        })
    }

    fn pointer_space(&self) -> Option<&'static str> {
        match self.space {
            Space::Global => Some("__global"),
            Space::Constant => Some("__constant"),
            _ => None,
        }
    }

    /// The type whose layout a launch checks: a value's own, or the element that a pointer reaches.
    pub fn checked_type(&self) -> Option<&str> {
        let spaces = ["__global ", "__constant ", "const ", "volatile "];
        let name =
            spaces.iter().fold(self.type_name.as_str(), |name, word| name.trim_start_matches(word));
        let name = name.trim_start_matches(spaces[0]).trim_start_matches(spaces[1]);
        if self.space == Space::Value {
            return Some(name);
        }
        self.pointer_space()?;
        // A pointer to an array is spelled `T[4]*` or `T(*)[4]`, and is aligned as `T` is.
        let array = [name.find("(*"), name.find('[')].into_iter().flatten().min();
        Some(
            array
                .map_or(name.strip_suffix(['*', '&']).unwrap_or(name), |start| &name[..start])
                .trim(),
        )
    }

    /// A pointee of unknown layout must have `safe_alignment`, which suits any type.
    pub fn param(&self, layout: Option<Layout>, safe_alignment: u64) -> Result<Param> {
        let kind = match self.space {
            Space::Global | Space::Constant => {
                let read_only = self.points_to_const || self.space == Space::Constant;
                ParamKind::Pointer {
                    alignment: layout.map_or(safe_alignment, |layout| layout.alignment),
                    access: if read_only { Access::Read } else { Access::ReadWrite },
                }
            }
            // No struct can hold a sampler, so a typedef of one ends up here. PoCL crashes on those.
            Space::Value if layout.is_none() && !self.type_name.contains(' ') => {
                return Err(Error::unsupported(format!(
                    "the type of `{} {}` cannot be a member of a struct, so it cannot be measured; \
                     only `sampler_t` and the image types may be such, under their own names",
                    self.type_name, self.name
                )));
            }
            Space::Value => ParamKind::Value {
                len_bytes: layout.map(|layout| layout.len_bytes),
                class: layout.map_or(ValueClass::Other, |layout| layout.class),
            },
            Space::Local => ParamKind::Local,
            Space::Handle(_) => ParamKind::Handle,
        };
        let unknown = layout.is_none() && self.pointer_space().is_some();
        let remark = if unknown { " /* alignment unknown */" } else { "" };
        let param = Param::new(format!("{} {}{remark}", self.type_name, self.name), kind);
        Ok(match (kind, layout) {
            (ParamKind::Pointer { .. }, Some(layout)) => {
                param.pointing_at(layout.class, layout.len_bytes)
            }
            _ => param,
        })
    }
}
