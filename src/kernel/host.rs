//! Rust functions as kernels. The function's own parameter types give the kernel's signature.

use std::any::type_name;
use std::ffi::c_void;

use bytemuck::Pod;

use super::{Access, Grid, Param, ParamKind, ValueClass};
use crate::error::Result;
use crate::sync::Arc;

type Untyped = dyn Fn(&Grid, &[*const c_void]) -> Result<()> + Send + Sync;

/// A host kernel without its types. Clones share the function.
#[derive(Clone)]
pub struct HostFunction(Arc<Untyped>);

impl HostFunction {
    /// `run` gets the grid and a pointer to each argument's value: a host pointer, a value's bytes,
    /// or local memory's size as a `usize`. Each is aligned to 16 bytes. An error that it returns
    /// is reported by the stream's next sync or read.
    pub fn new(
        run: impl Fn(&Grid, &[*const c_void]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(run))
    }

    /// Runs the function, for a backend.
    ///
    /// # Safety
    ///
    /// `values` are as [`HostFunction::new`] describes, and fit the kernel's parameters.
    pub unsafe fn call(&self, grid: &Grid, values: &[*const c_void]) -> Result<()> {
        (self.0)(grid, values)
    }
}

impl std::fmt::Debug for HostFunction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HostFunction").finish_non_exhaustive()
    }
}

/// A host kernel's parameter for a struct, which the launch gives as [`Arg::value`](crate::Arg::value).
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct ByValue<T>(pub T);

/// A host kernel's parameter for [`Arg::local`](crate::Arg::local): the size in bytes. The function
/// runs the whole grid, so it brings its own scratch memory.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct LocalBytes(pub usize);

mod sealed {
    /// Implemented only for types whose every bit pattern is valid, with a kind of their own size.
    pub trait Sealed: Copy {
        const KIND: super::ParamKind;

        fn param() -> super::Param {
            super::Param::new(super::type_name::<Self>(), Self::KIND)
        }
    }

    pub trait Kernel<Params> {
        fn into_parts(self) -> (Vec<super::Param>, super::HostFunction);
    }
}

use sealed::Sealed;

/// The types that a host kernel can take: a number, `*const T` to read, `*mut T` to write, [`ByValue`] or
/// [`LocalBytes`].
pub trait HostParam: Sealed {}

impl<T: Sealed> HostParam for T {}

macro_rules! pointer_params {
    ($($pointer:ty: $access:ident),*) => {$(
        impl<T: 'static> Sealed for $pointer {
            const KIND: ParamKind =
                ParamKind::Pointer { alignment: align_of::<T>() as u64, access: Access::$access };

            fn param() -> Param {
                Param::new(type_name::<Self>(), Self::KIND).pointing_at(ValueClass::of::<T>(), size_of::<T>())
            }
        }
    )*};
}

pointer_params!(*const T: Read, *mut T: ReadWrite);

impl<T: Pod> Sealed for ByValue<T> {
    const KIND: ParamKind =
        ParamKind::Value { len_bytes: Some(size_of::<T>()), class: ValueClass::Other };
}

impl Sealed for LocalBytes {
    const KIND: ParamKind = ParamKind::Local;
}

macro_rules! number_params {
    ($class:ident: $($number:ty)*) => {$(
        impl Sealed for $number {
            const KIND: ParamKind =
                ParamKind::Value { len_bytes: Some(size_of::<$number>()), class: ValueClass::$class };
        }
    )*};
}

number_params!(Integer: u8 i8 u16 i16 u32 i32 u64 i64);
number_params!(Float: f32 f64);

/// A function of a [`Grid`] and up to 16 [`HostParam`]s. See
/// [`Device::host_kernel`](crate::Device::host_kernel).
pub trait HostKernel<Params>: sealed::Kernel<Params> {}

impl<Params, Run: sealed::Kernel<Params>> HostKernel<Params> for Run {}

macro_rules! host_kernel {
    ($($arg:ident: $type:ident),*) => {
        impl<Run, $($type: HostParam),*> sealed::Kernel<($($type,)*)> for Run
        where
            Run: Fn(&Grid, $($type),*) + Send + Sync + 'static,
        {
            fn into_parts(self) -> (Vec<Param>, HostFunction) {
                let params = vec![$($type::param()),*];
                let run = move |grid: &Grid, values: &[*const c_void]| {
                    let &[$($arg),*] = values else {
                        unreachable!("the launch checked the number of arguments");
                    };
                    // SAFETY: by the contract of `call` the value fits `KIND`, so it has this
                    // type's size, and `Sealed` types have no invalid bit patterns.
                    $(let $arg = unsafe { $arg.cast::<$type>().read_unaligned() };)*
                    self(grid, $($arg),*);
                    Ok(())
                };
                (params, HostFunction::new(run))
            }
        }
    };
}

for_each_arity!(host_kernel);
