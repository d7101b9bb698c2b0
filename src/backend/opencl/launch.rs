//! Sets a kernel's arguments, and queues it.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use vaddr_clc::Obstacle;

use super::cl::{
    CL_INVALID_GLOBAL_WORK_SIZE, CL_INVALID_WORK_GROUP_SIZE, CL_INVALID_WORK_ITEM_SIZE,
    CL_MEM_READ_ONLY, enqueue_nd_range_kernel, set_kernel_arg, set_kernel_arg_svm_pointer,
};
use super::commands::OpenClQueue;
use super::memory;
use super::raw::{ClKernel, ClMem, DriverResult, buffer_epoch, driver_error};
use super::signature::{Signature, Space};
use super::svm::Svm;
use crate::backend::{Analysis, BoundArg, Function, Place, Queue, RawHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{Grid, Param, ParamKind};

/// How a kernel learns its pointers' offsets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Offsets {
    /// As extra arguments after its own, one for each pointer.
    Appended,
    /// The kernel is unchanged, and gets sub-buffers.
    SubBuffers,
    /// The kernel is unchanged, and gets real pointers.
    None,
}

pub(super) struct OpenClFunction {
    pub kernel: ClKernel,
    pub offsets: Offsets,
    pub signature: Signature,
    pub params: Vec<Param>,
    pub bound: BoundArgs,
    pub max_group_items: u64,
    /// Why it gets sub-buffers, if it does.
    pub obstacle: Obstacle,
    pub analysis: Analysis,
}

/// The buffer or the short value that each argument was last set to. With pooling a buffer rarely changes, and setting an
/// argument again costs PoCL a heap allocation. Relaxed throughout: one thread at a time submits.
pub(super) struct BoundArgs {
    epoch: AtomicU64,
    handles: Box<[AtomicU64]>,
    /// For [`Svm::expose`](super::svm::Svm::expose).
    told: AtomicU64,
}

impl BoundArgs {
    const UNKNOWN: u64 = u64::MAX;

    /// Each of the kernel's own `args` may have an offset after them.
    pub fn new(args: usize) -> Self {
        Self {
            epoch: AtomicU64::new(0),
            told: AtomicU64::new(0),
            handles: (0..2 * args).map(|_| AtomicU64::new(Self::UNKNOWN)).collect(),
        }
    }

    /// # Safety
    ///
    /// As [`ClKernel::set_arg`], and `buffer` is null or a live [`ClMem`], or with `is_address` points into live SVM.
    #[inline]
    unsafe fn set(
        &self,
        kernel: &ClKernel,
        index: usize,
        buffer: RawHandle,
        is_address: bool,
    ) -> Result<()> {
        let epoch = buffer_epoch();
        if self.epoch.load(Relaxed) != epoch {
            self.epoch.store(epoch, Relaxed);
            self.handles.iter().for_each(|handle| handle.store(Self::UNKNOWN, Relaxed));
        }
        // SAFETY: the caller's promises are passed on.
        self.unless_set(index, buffer.0, || unsafe {
            if is_address {
                set_kernel_arg_svm_pointer(kernel.0, index as u32, buffer.as_ptr())
                    .called("clSetKernelArgSVMPointer")
            } else {
                kernel.set_arg(index, &buffer.as_ptr())
            }
        })
    }

    /// # Safety
    ///
    /// As [`ClKernel::set_arg`].
    #[inline]
    unsafe fn set_value(&self, kernel: &ClKernel, index: usize, bytes: &[u8]) -> Result<()> {
        let word = match *bytes {
            [a, b, c, d] => u32::from_ne_bytes([a, b, c, d]).into(),
            _ => bytes.try_into().map_or(Self::UNKNOWN, u64::from_ne_bytes),
        };
        // SAFETY: the caller's promises are passed on.
        self.unless_set(index, word, || unsafe { kernel.set_arg(index, bytes) })
    }

    #[inline]
    fn unless_set(&self, index: usize, word: u64, set: impl FnOnce() -> Result<()>) -> Result<()> {
        let last = &self.handles[index];
        if last.load(Relaxed) != word || word == Self::UNKNOWN {
            last.store(Self::UNKNOWN, Relaxed);
            set()?;
            last.store(word, Relaxed);
        }
        Ok(())
    }
}

impl Function for OpenClFunction {
    fn params(&self) -> Option<&[Param]> {
        Some(&self.params)
    }

    fn max_group_items(&self) -> Option<u64> {
        Some(self.max_group_items)
    }

    fn analysis(&self) -> Option<&Analysis> {
        Some(&self.analysis)
    }
}

impl OpenClFunction {
    /// # Safety
    ///
    /// As [`Queue::launch`].
    pub unsafe fn launch(
        &self,
        queue: &OpenClQueue,
        grid: &Grid,
        args: &[BoundArg<'_>],
    ) -> Result<()> {
        let facts = &queue.context.facts;
        let mut sub_buffers = Vec::new();
        let mut local_bytes = self.signature.own_local_bytes;
        let mut offset_index = args.len();
        for (index, arg) in args.iter().enumerate() {
            let in_arg = |error: Error| {
                error.context(format_args!(
                    "argument {index} (`{}`)",
                    self.params[index].declaration
                ))
            };
            let place = match *arg {
                BoundArg::Null => Place { buffer: RawHandle(0), offset: 0 },
                BoundArg::Pointer { place, shift_bytes, .. } if self.offsets == Offsets::None => {
                    let addr = (place.buffer.0 + place.offset).wrapping_add_signed(shift_bytes);
                    Place { buffer: RawHandle(addr), offset: 0 }
                }
                BoundArg::Pointer { .. } if self.offsets == Offsets::SubBuffers => {
                    let sub_buffer =
                        sub_buffer(queue, args, index, &self.obstacle).map_err(in_arg)?;
                    let place = Place { buffer: RawHandle::from_ptr(sub_buffer.0), offset: 0 };
                    sub_buffers.push(sub_buffer);
                    place
                }
                BoundArg::Pointer { place, behind_bytes, len_bytes, shift_bytes, .. } => {
                    let place = if facts.properties.is_cpu
                        || self.signature.args[index].space != Space::Constant
                    {
                        place
                    } else {
                        // SAFETY: the caller vouches for the range.
                        unsafe { copy_constant(queue, index, place, behind_bytes, len_bytes) }
                            .map_err(in_arg)?
                    };
                    // The kernel adds this to the buffer's address, so a pointer before the buffer wraps back into it.
                    Place { offset: place.offset.wrapping_add_signed(shift_bytes), ..place }
                }
                _ => {
                    if let BoundArg::Local(len_bytes) = *arg {
                        local_bytes = local_bytes.saturating_add(len_bytes as u64);
                        check_local_memory(local_bytes, facts.local_memory_bytes)
                            .map_err(in_arg)?;
                    }
                    // SAFETY: the caller vouches for the argument, and is the only one submitting.
                    unsafe { self.set_plain_arg(index, arg) }.map_err(in_arg)?;
                    continue;
                }
            };
            // SAFETY: the buffer is live or null, and the caller is the only one submitting. The
            // rewrite declared the offsets with the type that is chosen here.
            unsafe {
                self.bound.set(
                    &self.kernel,
                    index,
                    place.buffer,
                    self.offsets == Offsets::None && place.buffer.0 != 0,
                )?;
                match (self.offsets, facts.has_32_bit_addresses) {
                    (Offsets::SubBuffers | Offsets::None, _) => {}
                    (_, true) => self.bound.set_value(
                        &self.kernel,
                        offset_index,
                        &(place.offset as u32).to_ne_bytes(),
                    )?,
                    (_, false) => self.bound.set_value(
                        &self.kernel,
                        offset_index,
                        &place.offset.to_ne_bytes(),
                    )?,
                }
            }
            offset_index += 1;
        }
        check_local_memory(local_bytes, facts.local_memory_bytes)?;
        // SAFETY: the caller is the only one submitting.
        let expose = |svm| unsafe { Svm::expose(svm, &self.kernel, &self.bound.told) };
        let _blocks = queue.context.svm.as_ref().map(expose).transpose()?;
        // SAFETY: every argument has just been set, and the caller vouches for the kernel.
        unsafe { self.enqueue(queue, grid) }
    }

    /// # Safety
    ///
    /// As [`ClKernel::set_arg`].
    #[inline]
    unsafe fn set_plain_arg(&self, index: usize, arg: &BoundArg<'_>) -> Result<()> {
        // SAFETY: the caller's promises are passed on, and local memory takes no value.
        unsafe {
            match *arg {
                // The driver checks the size of a struct, which a value of another size must not escape.
                BoundArg::Value(bytes) if self.has_stated_size(index) => {
                    self.bound.set_value(&self.kernel, index, bytes)
                }
                BoundArg::Value(bytes) => self.kernel.set_arg(index, bytes),
                BoundArg::Handle(handle) => self.kernel.set_arg(index, &handle.as_ptr()),
                BoundArg::Local(len_bytes) => {
                    set_kernel_arg(self.kernel.0, index as u32, len_bytes, ptr::null())
                        .called("clSetKernelArg")
                }
                BoundArg::Pointer { .. } | BoundArg::Unknown(_) | BoundArg::Null => {
                    unreachable!("pointers are not plain")
                }
            }
        }
    }

    #[inline]
    fn has_stated_size(&self, index: usize) -> bool {
        matches!(self.params[index].kind, ParamKind::Value { len_bytes: Some(_), .. })
    }

    /// # Safety
    ///
    /// The arguments are set, and the kernel is sound with them.
    #[inline]
    unsafe fn enqueue(&self, queue: &OpenClQueue, grid: &Grid) -> Result<()> {
        const CALL: &str = "clEnqueueNDRangeKernel";
        let (global, required) = (grid.global(), self.signature.required_group.as_ref());
        if let Some(required) =
            required.filter(|required| required[global.len()..].iter().any(|&size| size != 1))
        {
            return Err(Error::invalid(format!(
                "the grid {global:?} has too few dimensions for the required group {required:?}"
            )));
        }
        let local = grid.local().or(required.map(|required| &required[..global.len()]));
        // PoCL counts groups in 32 bits, and crashes beyond. Left to itself, it may make groups of one item.
        let group_items =
            || local.into_iter().flatten().fold(1usize, |items, &size| items.saturating_mul(size));
        if grid.items() > u32::MAX as usize
            && grid.items() / group_items().max(1) > u32::MAX as usize
        {
            return Err(Error::invalid(format!(
                "the grid {global:?} needs a local size that leaves fewer than 2^32 work-groups"
            )));
        }
        let (dims, group) = (global.len() as u32, local.map_or(ptr::null(), <[_]>::as_ptr));
        let offset = if grid.has_offset() { grid.offset().as_ptr() } else { ptr::null() };
        // SAFETY: all three lists have `dims` entries, and the caller vouches for the rest.
        let queued = unsafe {
            enqueue_nd_range_kernel(
                queue.handle.0,
                self.kernel.0,
                dims,
                offset,
                global.as_ptr(),
                group,
                0,
                ptr::null(),
            )
        };
        match queued {
            Err(
                code @ (CL_INVALID_WORK_GROUP_SIZE
                | CL_INVALID_WORK_ITEM_SIZE
                | CL_INVALID_GLOBAL_WORK_SIZE),
            ) => {
                let groups =
                    local.map_or(String::new(), |local| format!(" in groups of {local:?}"));
                let rule = match required {
                    Some(required) => {
                        format!("must divide it, and the kernel requires {required:?}")
                    }
                    None => "must divide it, and both must fit the device".to_owned(),
                };
                let context =
                    format!("the grid {global:?}{groups} was refused (the group size {rule})");
                Err(driver_error(CALL, code, ErrorKind::InvalidInput).context(context))
            }
            queued => queue.track(CALL, queued),
        }
    }
}

/// PoCL would abort the process instead.
#[inline]
fn check_local_memory(needed_bytes: u64, limit_bytes: u64) -> Result<()> {
    if needed_bytes <= limit_bytes {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{needed_bytes} bytes of local memory exceed the device's {limit_bytes}"
    )))
}

/// A whole block is usually too large for constant memory, and a sub-buffer may not be used beside its parent, so a
/// `__constant` argument gets a copy of the bytes that the kernel can reach.
///
/// # Safety
///
/// The range lies in a live buffer.
unsafe fn copy_constant(
    queue: &OpenClQueue,
    index: usize,
    place: Place,
    behind_bytes: u64,
    len_bytes: u64,
) -> Result<Place> {
    let (reach_bytes, limit) = (behind_bytes + len_bytes, queue.context.facts.max_constant_bytes);
    if reach_bytes > limit {
        return Err(Error::unsupported(format!(
            "it reaches {reach_bytes} bytes, and the device has {limit} of constant memory; \
             state the extent that the kernel reads"
        )));
    }
    let copies = &mut queue.constants.lock().0;
    if copies.len() <= index {
        copies.resize_with(index + 1, || None);
    }
    // Sized exactly, because a launch's constant buffers share one limit.
    let (copy, _) = match &mut copies[index] {
        Some(kept) if kept.1 == reach_bytes => kept,
        other => {
            let copy =
                queue.context.create_buffer(CL_MEM_READ_ONLY, reach_bytes.max(1) as usize)?;
            other.insert((copy, reach_bytes))
        }
    };
    let start = Place { buffer: RawHandle::from_ptr(copy.0), offset: 0 };
    if reach_bytes > 0 {
        // SAFETY: the copy is this long, and the caller vouches for the source.
        unsafe {
            queue.copy(start, Place { offset: place.offset - behind_bytes, ..place }, reach_bytes)
        }?;
    }
    Ok(Place { offset: behind_bytes, ..start })
}

/// The last resort, for a kernel that could be neither rewritten nor wrapped.
fn sub_buffer(
    queue: &OpenClQueue,
    args: &[BoundArg<'_>],
    index: usize,
    obstacle: &str,
) -> Result<ClMem> {
    let BoundArg::Pointer { place, behind_bytes, len_bytes, access, .. } = args[index] else {
        unreachable!("only pointers get sub-buffers");
    };
    let conflicts = |other: &BoundArg<'_>| {
        matches!(*other, BoundArg::Pointer { place: at, len_bytes: len, access: theirs, .. }
            if at.buffer == place.buffer
                && (access.writes() || theirs.writes())
                && at.offset < place.offset + len_bytes
                && place.offset < at.offset + len)
    };
    let facts = &queue.context.facts;
    let alignment = facts.properties.alignment;
    let need = if place.offset % alignment != 0 {
        format!("a pointer at a multiple of {alignment} bytes")
    } else if len_bytes == 0 {
        "at least one byte behind the pointer".to_owned()
    } else if behind_bytes > 0 && !facts.properties.is_cpu {
        "a stated extent for an interior pointer".to_owned()
    } else if args[..index].iter().any(conflicts) {
        "arguments that do not overlap where one is written (state their extents)".to_owned()
    } else {
        // Sub-buffers cannot nest, and the argument's place is usually in one already.
        let (root, start) = memory::root_of(place.buffer)?;
        let start = start + place.offset;
        // SAFETY: the range lies in the live root, and is aligned as the sub-buffer that holds it is.
        return unsafe { memory::sub_buffer(root, start..start + len_bytes) };
    };
    Err(Error::unsupported(format!(
        "this kernel cannot be given offsets ({obstacle}), so it needs {need}"
    )))
}
