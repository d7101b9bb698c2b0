//! The OpenCL functions that the backend calls, each with its status as a `Result`.
//!
//! The bindings on crates.io can be given a library only through the environment, which is not safe to change while
//! other threads run. So only the constants and types come from there, and `loader` supplies the library.
//!
//! The caller of an `unsafe` function keeps OpenCL's rules for it. The others need only live handles, which this
//! backend takes from their owners in `raw`.

use std::ffi::{CStr, c_void};
use std::ptr::{self, null_mut};
use std::sync::OnceLock;

use bytemuck::Pod;
use libloading::Library;
use opencl_sys::cl_function_types::*;
pub(super) use opencl_sys::*;

type Result<T> = std::result::Result<T, cl_int>;
type Handle = *mut c_void;
type Bytes = *const c_void;
type Sizes = *const usize;

/// The status of a function that the library lacks. OpenCL's own codes do not reach this far.
const MISSING_FUNCTION: cl_int = -2001;

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

macro_rules! functions {
    ($($name:ident: $type:ty,)*) => {
        #[expect(non_snake_case, reason = "these are OpenCL's names")]
        struct Functions {
            $($name: $type,)*
            _library: Library,
        }

        /// Makes this library the one that all calls go to. Only the first call counts.
        pub(super) fn bind(library: Library) {
            FUNCTIONS.get_or_init(|| Functions {
                // SAFETY: the field has the function's type.
                $($name: unsafe { library.get::<$type>(stringify!($name)) }.ok().and_then(|it| *it),)*
                _library: library,
            });
        }
    };
}

functions! {
    clBuildProgram: clBuildProgram_t, clCreateBuffer: clCreateBuffer_t,
    clCreateCommandQueue: clCreateCommandQueue_t, clCreateContext: clCreateContext_t,
    clCreateKernel: clCreateKernel_t, clCreateProgramWithBinary: clCreateProgramWithBinary_t,
    clCreateProgramWithSource: clCreateProgramWithSource_t, clCreateSubBuffer: clCreateSubBuffer_t,
    clCreateSubDevices: clCreateSubDevices_t, clCreateUserEvent: clCreateUserEvent_t,
    clEnqueueBarrierWithWaitList: clEnqueueBarrierWithWaitList_t, clEnqueueCopyBuffer: clEnqueueCopyBuffer_t,
    clEnqueueCopyBufferRect: clEnqueueCopyBufferRect_t, clEnqueueFillBuffer: clEnqueueFillBuffer_t,
    clEnqueueMapBuffer: clEnqueueMapBuffer_t, clEnqueueMarkerWithWaitList: clEnqueueMarkerWithWaitList_t,
    clEnqueueNDRangeKernel: clEnqueueNDRangeKernel_t, clEnqueueReadBuffer: clEnqueueReadBuffer_t,
    clEnqueueReadBufferRect: clEnqueueReadBufferRect_t, clEnqueueSVMMemFill: clEnqueueSVMMemFill_t,
    clEnqueueSVMMemcpy: clEnqueueSVMMemcpy_t, clEnqueueUnmapMemObject: clEnqueueUnmapMemObject_t,
    clEnqueueWriteBuffer: clEnqueueWriteBuffer_t, clEnqueueWriteBufferRect: clEnqueueWriteBufferRect_t,
    clFinish: clFinish_t, clFlush: clFlush_t, clGetCommandQueueInfo: clGetCommandQueueInfo_t,
    clGetContextInfo: clGetContextInfo_t, clGetDeviceIDs: clGetDeviceIDs_t, clGetDeviceInfo: clGetDeviceInfo_t,
    clGetEventInfo: clGetEventInfo_t, clGetEventProfilingInfo: clGetEventProfilingInfo_t,
    clGetKernelArgInfo: clGetKernelArgInfo_t, clGetKernelInfo: clGetKernelInfo_t,
    clGetKernelWorkGroupInfo: clGetKernelWorkGroupInfo_t, clGetMemObjectInfo: clGetMemObjectInfo_t,
    clGetPlatformIDs: clGetPlatformIDs_t, clGetPlatformInfo: clGetPlatformInfo_t,
    clGetProgramBuildInfo: clGetProgramBuildInfo_t, clGetProgramInfo: clGetProgramInfo_t,
    clReleaseCommandQueue: clReleaseCommandQueue_t, clReleaseContext: clReleaseContext_t,
    clReleaseDevice: clReleaseDevice_t, clReleaseEvent: clReleaseEvent_t, clReleaseKernel: clReleaseKernel_t,
    clReleaseMemObject: clReleaseMemObject_t, clReleaseProgram: clReleaseProgram_t,
    clRetainCommandQueue: clRetainCommandQueue_t, clRetainContext: clRetainContext_t,
    clRetainDevice: clRetainDevice_t, clRetainMemObject: clRetainMemObject_t, clSVMAlloc: clSVMAlloc_t,
    clSVMFree: clSVMFree_t, clSetKernelArg: clSetKernelArg_t,
    clSetKernelArgSVMPointer: clSetKernelArgSVMPointer_t, clSetKernelExecInfo: clSetKernelExecInfo_t,
    clSetUserEventStatus: clSetUserEventStatus_t, clWaitForEvents: clWaitForEvents_t,
}

/// Calls a function of the library, in an `unsafe` block of the caller's.
macro_rules! call {
    ($name:ident($($arg:expr),*)) => {
        FUNCTIONS.get().and_then(|all| all.$name).ok_or(MISSING_FUNCTION)?($($arg),*)
    };
}

#[inline]
fn check(status: cl_int) -> Result<()> {
    if status == CL_SUCCESS { Ok(()) } else { Err(status) }
}

/// Defines functions that return only a status.
macro_rules! plain {
    ($([$($unsafe:tt)?] $name:ident = $function:ident($($arg:ident: $type:ty),*);)*) => {$(
        #[inline]
        pub(super) $($unsafe)? fn $name($($arg: $type),*) -> Result<()> {
            // SAFETY: the caller keeps the module's rule.
            check(unsafe { call!($function($($arg),*)) })
        }
    )*};
}

plain! {
    [] flush = clFlush(queue: Handle);
    [] finish = clFinish(queue: Handle);
    [] set_user_event_status = clSetUserEventStatus(event: Handle, status: cl_int);
    [unsafe] set_kernel_arg = clSetKernelArg(kernel: Handle, index: u32, len: usize, value: Bytes);
    [unsafe] set_kernel_arg_svm_pointer = clSetKernelArgSVMPointer(kernel: Handle, index: u32, value: Bytes);
    [unsafe] set_kernel_exec_info = clSetKernelExecInfo(kernel: Handle, what: u32, len: usize, value: Bytes);
    [unsafe] retain_context = clRetainContext(context: Handle);
    [unsafe] retain_device = clRetainDevice(device: Handle);
    [unsafe] retain_command_queue = clRetainCommandQueue(queue: Handle);
    [unsafe] retain_mem_object = clRetainMemObject(buffer: Handle);
    [unsafe] release_context = clReleaseContext(context: Handle);
    [unsafe] release_device = clReleaseDevice(device: Handle);
    [unsafe] release_command_queue = clReleaseCommandQueue(queue: Handle);
    [unsafe] release_mem_object = clReleaseMemObject(buffer: Handle);
    [unsafe] release_event = clReleaseEvent(event: Handle);
    [unsafe] release_program = clReleaseProgram(program: Handle);
    [unsafe] release_kernel = clReleaseKernel(kernel: Handle);
}

/// Defines functions that queue a command. Each also takes a wait list, and returns the command's event.
macro_rules! commands {
    ($($name:ident = $function:ident($($arg:ident: $type:ty),*);)*) => {$(
        #[inline]
        #[allow(clippy::too_many_arguments, reason = "these are OpenCL's")]
        pub(super) unsafe fn $name(
            queue: Handle, $($arg: $type,)* waits: u32, wait_list: *const cl_event,
        ) -> Result<cl_event> {
            let mut event = null_mut();
            // SAFETY: the caller keeps the module's rule, and the last argument takes one handle.
            check(unsafe { call!($function(queue, $($arg,)* waits, wait_list, &mut event)) })?;
            Ok(event)
        }
    )*};
}

commands! {
    enqueue_marker_with_wait_list = clEnqueueMarkerWithWaitList();
    enqueue_barrier_with_wait_list = clEnqueueBarrierWithWaitList();
    enqueue_nd_range_kernel = clEnqueueNDRangeKernel(
        kernel: Handle, dimensions: u32, offset: Sizes, global: Sizes, local: Sizes);
    enqueue_read_buffer = clEnqueueReadBuffer(
        src: Handle, blocks: cl_bool, offset: usize, len: usize, dst: *mut c_void);
    enqueue_write_buffer = clEnqueueWriteBuffer(
        dst: Handle, blocks: cl_bool, offset: usize, len: usize, src: Bytes);
    enqueue_copy_buffer = clEnqueueCopyBuffer(
        src: Handle, dst: Handle, src_offset: usize, dst_offset: usize, len: usize);
    enqueue_fill_buffer = clEnqueueFillBuffer(
        dst: Handle, pattern: Bytes, pattern_len: usize, offset: usize, len: usize);
    enqueue_read_buffer_rect = clEnqueueReadBufferRect(
        src: Handle, blocks: cl_bool, src_origin: Sizes, dst_origin: Sizes, region: Sizes,
        src_row: usize, src_slice: usize, dst_row: usize, dst_slice: usize, dst: *mut c_void);
    enqueue_write_buffer_rect = clEnqueueWriteBufferRect(
        dst: Handle, blocks: cl_bool, dst_origin: Sizes, src_origin: Sizes, region: Sizes,
        dst_row: usize, dst_slice: usize, src_row: usize, src_slice: usize, src: Bytes);
    enqueue_copy_buffer_rect = clEnqueueCopyBufferRect(
        src: Handle, dst: Handle, src_origin: Sizes, dst_origin: Sizes, region: Sizes,
        src_row: usize, src_slice: usize, dst_row: usize, dst_slice: usize);
    enqueue_unmap_mem_object = clEnqueueUnmapMemObject(buffer: Handle, start: *mut c_void);
    enqueue_svm_mem_cpy = clEnqueueSVMMemcpy(blocks: cl_bool, dst: *mut c_void, src: Bytes, len: usize);
    enqueue_svm_mem_fill = clEnqueueSVMMemFill(
        dst: *mut c_void, pattern: Bytes, pattern_len: usize, len: usize);
}

/// Defines functions that return a new object. The expressions are all their arguments but the status.
macro_rules! constructors {
    ($([$($unsafe:tt)?] $name:ident($($arg:ident: $type:ty),*) = $function:ident($($value:expr),*);)*) => {$(
        pub(super) $($unsafe)? fn $name($($arg: $type),*) -> Result<Handle> {
            let mut status = CL_INVALID_VALUE;
            // SAFETY: the caller keeps the module's rule, and each slice comes with its length.
            let created = unsafe { call!($function($($value,)* &mut status)) };
            check(status).map(|()| created)
        }
    )*};
}

constructors! {
    [] create_context(platform: isize, devices: &[Handle]) = clCreateContext(
        [CL_CONTEXT_PLATFORM, platform, 0].as_ptr(), devices.len() as u32, devices.as_ptr(), None, null_mut());
    [unsafe] create_command_queue(context: Handle, device: Handle, properties: u64) =
        clCreateCommandQueue(context, device, properties);
    [unsafe] create_buffer(context: Handle, flags: u64, len: usize, host: *mut c_void) =
        clCreateBuffer(context, flags, len, host);
    [unsafe] create_sub_buffer(buffer: Handle, flags: u64, kind: u32, region: Bytes) =
        clCreateSubBuffer(buffer, flags, kind, region);
    [] create_user_event(context: Handle) = clCreateUserEvent(context);
    [] create_kernel(program: Handle, name: &CStr) = clCreateKernel(program, name.as_ptr());
    [] create_program_with_source(context: Handle, source: &str) =
        clCreateProgramWithSource(context, 1, &mut source.as_ptr().cast(), &source.len());
    [unsafe] create_program_with_binary(context: Handle, device: Handle, binary: &[u8]) =
        clCreateProgramWithBinary(context, 1, &device, &binary.len(), &mut binary.as_ptr(), null_mut());
    [unsafe] enqueue_map_buffer(queue: Handle, buffer: Handle, access: u64, len: usize, event: &mut cl_event) =
        clEnqueueMapBuffer(queue, buffer, CL_FALSE, access, 0, len, 0, ptr::null(), event);
}

/// The answer to a query: one value, or as many as the driver has.
pub(super) trait Info: Sized {
    /// `query` takes the room in bytes, the place, and a place for the answer's size.
    fn ask(query: impl Fn(usize, *mut c_void, *mut usize) -> Result<()>) -> Result<Self>;
}

macro_rules! single_values {
    ($($type:ty),*) => {$(
        impl Info for $type {
            #[inline]
            fn ask(query: impl Fn(usize, *mut c_void, *mut usize) -> Result<()>) -> Result<Self> {
                let mut value: Self = 0;
                query(size_of::<Self>(), (&raw mut value).cast(), null_mut()).map(|()| value)
            }
        }
    )*};
}

single_values!(i32, u32, u64, isize, usize);

impl<T: Pod> Info for Vec<T> {
    fn ask(query: impl Fn(usize, *mut c_void, *mut usize) -> Result<()>) -> Result<Self> {
        let mut len_bytes = 0;
        query(0, null_mut(), &mut len_bytes)?;
        let mut values = vec![T::zeroed(); len_bytes / size_of::<T>()];
        if !values.is_empty() {
            query(size_of_val(&*values), values.as_mut_ptr().cast(), null_mut())?;
        }
        Ok(values)
    }
}

/// The text up to its first NUL, without the blanks around it.
impl Info for String {
    fn ask(query: impl Fn(usize, *mut c_void, *mut usize) -> Result<()>) -> Result<Self> {
        let bytes = Vec::<u8>::ask(query)?;
        let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        Ok(String::from_utf8_lossy(text).trim().to_owned())
    }
}

/// Defines queries. `T` must be the type that OpenCL gives for `what`, with `isize` for a handle.
macro_rules! queries {
    ($($name:ident = $function:ident($($arg:ident: $type:ty),*);)*) => {$(
        #[inline]
        pub(super) fn $name<T: Info>($($arg: $type,)* what: u32) -> Result<T> {
            // SAFETY: the handles are live, and `Info` gives the room that it has.
            T::ask(|room, value, size| check(unsafe { call!($function($($arg,)* what, room, value, size)) }))
        }
    )*};
}

queries! {
    get_platform_info = clGetPlatformInfo(platform: Handle);
    get_device_info = clGetDeviceInfo(device: Handle);
    get_context_info = clGetContextInfo(context: Handle);
    get_command_queue_info = clGetCommandQueueInfo(queue: Handle);
    get_mem_object_info = clGetMemObjectInfo(buffer: Handle);
    get_event_info = clGetEventInfo(event: Handle);
    get_event_profiling_info = clGetEventProfilingInfo(event: Handle);
    get_program_info = clGetProgramInfo(program: Handle);
    get_program_build_info = clGetProgramBuildInfo(program: Handle, device: Handle);
    get_kernel_info = clGetKernelInfo(kernel: Handle);
    get_kernel_arg_info = clGetKernelArgInfo(kernel: Handle, index: u32);
    get_kernel_work_group_info = clGetKernelWorkGroupInfo(kernel: Handle, device: Handle);
}

/// Asks for a count, and then for that many handles.
fn handles(list: impl Fn(u32, *mut Handle, *mut u32) -> Result<()>) -> Result<Vec<Handle>> {
    let mut count = 0;
    list(0, null_mut(), &mut count)?;
    let mut handles = vec![null_mut(); count as usize];
    if count > 0 {
        list(count, handles.as_mut_ptr(), null_mut())?;
    }
    Ok(handles)
}

pub(super) fn get_platform_ids() -> Result<Vec<Handle>> {
    // SAFETY: `handles` gives the room that it has.
    handles(|room, ids, count| check(unsafe { call!(clGetPlatformIDs(room, ids, count)) }))
}

pub(super) fn get_device_ids(platform: Handle) -> Result<Vec<Handle>> {
    handles(|room, ids, count| {
        // SAFETY: the platform is live, and `handles` gives the room that it has.
        check(unsafe { call!(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, room, ids, count)) })
    })
}

/// Splits a device into its compute units.
pub(super) fn create_sub_devices(device: Handle) -> Result<Vec<Handle>> {
    let equally = [CL_DEVICE_PARTITION_EQUALLY, 1, 0];
    handles(|room, ids, count| {
        // SAFETY: the device is live, the properties end in 0, and `handles` gives the room that it has.
        check(unsafe { call!(clCreateSubDevices(device, equally.as_ptr(), room, ids, count)) })
    })
}

pub(super) fn wait_for_events(events: &[cl_event]) -> Result<()> {
    // SAFETY: there are this many live events.
    check(unsafe { call!(clWaitForEvents(events.len() as u32, events.as_ptr())) })
}

pub(super) fn build_program(program: Handle, device: Handle, options: &CStr) -> Result<()> {
    // SAFETY: the handles are live, and there is one device.
    check(unsafe { call!(clBuildProgram(program, 1, &device, options.as_ptr(), None, null_mut())) })
}

/// The program's binary for each device of its context.
pub(super) fn get_program_binaries(program: Handle) -> Result<Vec<Vec<u8>>> {
    let sizes: Vec<usize> = get_program_info(program, CL_PROGRAM_BINARY_SIZES)?;
    let mut binaries = Vec::from_iter(sizes.into_iter().map(|size| vec![0u8; size]));
    let mut starts = Vec::from_iter(binaries.iter_mut().map(|binary| binary.as_mut_ptr()));
    let (room, starts) = (size_of_val(&*starts), starts.as_mut_ptr().cast());
    // SAFETY: each place has the size that the driver has asked for.
    check(unsafe {
        call!(clGetProgramInfo(program, CL_PROGRAM_BINARIES, room, starts, null_mut()))
    })?;
    Ok(binaries)
}

pub(super) unsafe fn svm_alloc(context: Handle, flags: u64, len: usize) -> Result<*mut c_void> {
    // SAFETY: the caller keeps the module's rule.
    let start = unsafe { call!(clSVMAlloc(context, flags, len, 0)) };
    if start.is_null() { Err(CL_MEM_OBJECT_ALLOCATION_FAILURE) } else { Ok(start) }
}

pub(super) unsafe fn svm_free(context: Handle, start: *mut c_void) -> Result<()> {
    // SAFETY: the caller keeps the module's rule.
    unsafe { call!(clSVMFree(context, start)) };
    Ok(())
}

pub(super) fn name_of(status: cl_int) -> &'static str {
    macro_rules! named {
        ($($code:ident)*) => {
            match status {
                $($code => stringify!($code),)*
                MISSING_FUNCTION => "a library that lacks this function",
                _ => "an unknown error",
            }
        };
    }
    named! {
        CL_DEVICE_NOT_FOUND CL_DEVICE_NOT_AVAILABLE CL_COMPILER_NOT_AVAILABLE CL_MEM_OBJECT_ALLOCATION_FAILURE
        CL_OUT_OF_RESOURCES CL_OUT_OF_HOST_MEMORY CL_PROFILING_INFO_NOT_AVAILABLE CL_MEM_COPY_OVERLAP
        CL_IMAGE_FORMAT_MISMATCH CL_IMAGE_FORMAT_NOT_SUPPORTED CL_BUILD_PROGRAM_FAILURE CL_MAP_FAILURE
        CL_MISALIGNED_SUB_BUFFER_OFFSET CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST CL_COMPILE_PROGRAM_FAILURE
        CL_LINKER_NOT_AVAILABLE CL_LINK_PROGRAM_FAILURE CL_DEVICE_PARTITION_FAILED
        CL_KERNEL_ARG_INFO_NOT_AVAILABLE CL_INVALID_VALUE CL_INVALID_DEVICE_TYPE CL_INVALID_PLATFORM
        CL_INVALID_DEVICE CL_INVALID_CONTEXT CL_INVALID_QUEUE_PROPERTIES CL_INVALID_COMMAND_QUEUE
        CL_INVALID_HOST_PTR CL_INVALID_MEM_OBJECT CL_INVALID_IMAGE_FORMAT_DESCRIPTOR CL_INVALID_IMAGE_SIZE
        CL_INVALID_SAMPLER CL_INVALID_BINARY CL_INVALID_BUILD_OPTIONS CL_INVALID_PROGRAM
        CL_INVALID_PROGRAM_EXECUTABLE CL_INVALID_KERNEL_NAME CL_INVALID_KERNEL_DEFINITION CL_INVALID_KERNEL
        CL_INVALID_ARG_INDEX CL_INVALID_ARG_VALUE CL_INVALID_ARG_SIZE CL_INVALID_KERNEL_ARGS
        CL_INVALID_WORK_DIMENSION CL_INVALID_WORK_GROUP_SIZE CL_INVALID_WORK_ITEM_SIZE CL_INVALID_GLOBAL_OFFSET
        CL_INVALID_EVENT_WAIT_LIST CL_INVALID_EVENT CL_INVALID_OPERATION CL_INVALID_GL_OBJECT
        CL_INVALID_BUFFER_SIZE CL_INVALID_MIP_LEVEL CL_INVALID_GLOBAL_WORK_SIZE CL_INVALID_PROPERTY
        CL_INVALID_IMAGE_DESCRIPTOR CL_INVALID_COMPILER_OPTIONS CL_INVALID_LINKER_OPTIONS
        CL_INVALID_DEVICE_PARTITION_COUNT CL_INVALID_PIPE_SIZE CL_INVALID_DEVICE_QUEUE CL_INVALID_SPEC_ID
        CL_MAX_SIZE_RESTRICTION_EXCEEDED CL_PLATFORM_NOT_FOUND_KHR
    }
}
