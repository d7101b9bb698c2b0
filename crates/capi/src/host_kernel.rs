//! C functions as the CPU's kernels.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};

use vaddr::{Error, ErrorKind, Grid, HostFunction, Param, ParamKind, Result, ValueClass};

use crate::device::{device_of, vaddr_device};
use crate::kernel::{
    VADDR_ARG_FLOAT, VADDR_ARG_INTEGER, VADDR_ARG_LOCAL, VADDR_ARG_SCALAR, access_of, split_kind,
    vaddr_kernel,
};
use crate::status::{array, guard, optional_text, produce, required, text};

/// A launch's shape, as a host function gets it.
#[repr(C)]
pub struct vaddr_grid {
    pub dims: u32,
    /// 1 beyond `dims`.
    pub global: [usize; 3],
    /// All 0 if none was given, and else 1 beyond `dims`.
    pub local: [usize; 3],
}

/// One parameter of a host function.
#[repr(C)]
pub struct vaddr_param {
    /// VADDR_ARG_SCALAR, _INTEGER, _FLOAT, _LOCAL, _READ, _WRITE or _READ_WRITE. The last three may
    /// include a VADDR_POINTEE_*.
    pub kind: u32,
    /// A value's size; for a pointer, the alignment that it needs, or 0.
    pub size: usize,
}

/// Runs a whole launch, on the stream's thread. `args[i]` points at argument i: a host pointer, a
/// value's bytes, or a size_t for local memory. The function returns NULL, or a failure's message for the
/// stream's next sync. It must not throw, and must not wait for its own device.
pub type vaddr_host_function = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        grid: *const vaddr_grid,
        args: *const *const c_void,
    ) -> *const c_char,
>;

/// Releases a host function's `user` pointer, on any thread.
pub type vaddr_release_function = Option<unsafe extern "C" fn(user: *mut c_void)>;

struct User {
    pointer: *mut c_void,
    /// Set once the kernel exists, since a failed call leaves the pointer with the caller.
    release: OnceLock<unsafe extern "C" fn(*mut c_void)>,
}

// SAFETY: the header says that the function and its release run on other threads.
unsafe impl Send for User {}
// SAFETY: as above.
unsafe impl Sync for User {}

impl Drop for User {
    fn drop(&mut self) {
        if let Some(release) = self.release.get() {
            // SAFETY: the caller gave this function for this pointer, and no launch is left.
            unsafe { release(self.pointer) };
        }
    }
}

impl vaddr_param {
    fn convert(&self, index: usize) -> Result<Param> {
        let value = |class| ParamKind::Value { len_bytes: Some(self.size), class };
        let (kind, pointee) = split_kind(self.kind);
        let kind = match (kind, access_of(kind)) {
            (_, Some(access)) => ParamKind::Pointer { alignment: self.size.max(1) as u64, access },
            (VADDR_ARG_SCALAR, _) => value(ValueClass::Other),
            (VADDR_ARG_INTEGER, _) => value(ValueClass::Integer),
            (VADDR_ARG_FLOAT, _) => value(ValueClass::Float),
            (VADDR_ARG_LOCAL, _) => ParamKind::Local,
            _ => {
                return Err(Error::invalid(format!(
                    "parameter {index} cannot have the kind {}",
                    self.kind
                )));
            }
        };
        let mut param = Param::new(format!("params[{index}]"), kind);
        param.pointee = pointee;
        Ok(param)
    }
}

/// A host function's grid, followed by its offset. `vaddr_grid` itself cannot grow, since C code makes its own.
#[repr(C)]
struct OffsetGrid {
    grid: vaddr_grid,
    offset: [usize; 3],
}

fn c_grid(grid: &Grid) -> OffsetGrid {
    let padded =
        |sizes: &[usize], beyond| std::array::from_fn(|dim| *sizes.get(dim).unwrap_or(&beyond));
    let (dims, local) =
        (grid.global().len() as u32, grid.local().map_or([0; 3], |sizes| padded(sizes, 1)));
    OffsetGrid {
        grid: vaddr_grid { dims, global: padded(grid.global(), 1), local },
        offset: padded(grid.offset(), 0),
    }
}

/// Writes the three global offsets of a launch to `out`. `grid` must be the very pointer that a host function was given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_grid_offset(grid: *const vaddr_grid, out: *mut usize) -> c_int {
    // SAFETY: the caller vouches for the grid, and for three sizes at `out`.
    guard(|| unsafe {
        (*array(out, 3, "out")?)
            .copy_from_slice(&required(grid.cast::<OffsetGrid>().as_ref(), "grid")?.offset);
        Ok(())
    })
}

/// Makes a kernel of a function, for a CPU device. `user` may be NULL. `release` may be NULL, and
/// else is called once the kernel is destroyed and its launches have run; not if this call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_kernel_create_host(
    device: Option<&vaddr_device>,
    name: *const c_char,
    function: vaddr_host_function,
    user: *mut c_void,
    release: vaddr_release_function,
    param_count: u32,
    params: *const vaddr_param,
    out: Option<&mut MaybeUninit<Box<vaddr_kernel>>>,
) -> c_int {
    produce(out, || {
        let (device, function) = (device_of(device)?, required(function, "function")?);
        // SAFETY: the caller vouches for the string and the array.
        let (name, params) =
            unsafe { (text(name, "name")?, &*array(params, param_count.into(), "params")?) };
        let params = params
            .iter()
            .enumerate()
            .map(|(index, param)| param.convert(index))
            .collect::<Result<_>>()?;
        let user = Arc::new(User { pointer: user, release: OnceLock::new() });
        let (kept, kernel_name) = (user.clone(), name.to_string());
        let run = HostFunction::new(move |grid, args| {
            let grid = c_grid(grid);
            // SAFETY: the arguments fit the parameters that the caller declared for this function,
            // which returns null or a string.
            match unsafe {
                optional_text(function(kept.pointer, (&raw const grid).cast(), args.as_ptr()))
            } {
                None => Ok(()),
                Some(message) => Err(Error::new(
                    ErrorKind::Execution,
                    format!("kernel `{kernel_name}` failed: {message}"),
                )),
            }
        });
        let kernel = device.host_kernel_untyped(&name, params, run)?;
        if let Some(release) = release {
            user.release.get_or_init(|| release);
        }
        Ok(Box::new(vaddr_kernel(kernel)))
    })
}
