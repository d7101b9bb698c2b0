//! Tells a forked child from the process that made a value.
//!
//! A child has none of the driver's threads, and may have copied a lock while it was held. So it must neither use nor
//! release the objects that it inherited.

use std::fmt::Display;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::error::{Error, Result};

/// How many forks lie between the first process and this one. Relaxed throughout: it changes only in a
/// new child, which has one thread. Asking for the process id instead would cost every call a system call.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// A process, as far as its descendants need to know it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        #[cfg(unix)]
        count_forks();
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    /// Refuses `what`, which this process made, in a forked child.
    #[inline]
    pub fn check(self, what: &dyn Display) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(inherited(what)) }
    }
}

#[cold]
fn inherited(what: &dyn Display) -> Error {
    Error::unsupported(format!(
        "{what} was inherited through fork, and works only in the parent process; \
         fork before the first use of the driver, or start the child with exec"
    ))
}

#[cfg(unix)]
fn count_forks() {
    type Handler = Option<extern "C" fn()>;
    unsafe extern "C" {
        safe fn pthread_atfork(
            prepare: Handler,
            parent: Handler,
            child: Handler,
        ) -> std::ffi::c_int;
    }
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    static REGISTERED: std::sync::Once = std::sync::Once::new();
    // Registration fails only without memory for one entry, and then forks go unnoticed.
    REGISTERED.call_once(|| _ = pthread_atfork(None, None, Some(in_child)));
}

/// A value that only the process that made it drops. A forked child leaks it.
#[derive(Clone)]
pub(crate) struct ProcessBound<T> {
    value: ManuallyDrop<T>,
    maker: Process,
}

impl<T> ProcessBound<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), maker: Process::current() }
    }

    #[inline]
    pub fn maker(this: &Self) -> Process {
        this.maker
    }
}

impl<T> Deref for ProcessBound<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if self.maker.is_current() {
            // SAFETY: nothing uses the value after this.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// A static value that each forked child makes anew, since the parent's may have been locked.
pub(crate) struct PerProcess<T>(OnceLock<Box<(Process, T, Self)>>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn get(&self) -> &T {
        let (maker, value, in_child) =
            &**self.0.get_or_init(|| Box::new((Process::current(), T::default(), Self::new())));
        if maker.is_current() { value } else { in_child.get() }
    }
}
