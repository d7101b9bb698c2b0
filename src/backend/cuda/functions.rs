//! Tables of NVIDIA's functions.
//!
//! cudarc's own functions return Rust enums, so a result that a later library adds would be undefined behaviour.
//! Here a result is an integer, and cudarc's enums only go into calls.

/// Defines `Functions`, with a field for each function, and a way to find them all in a library.
macro_rules! functions {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[expect(non_snake_case, reason = "these are NVIDIA's names")]
        pub(super) struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Functions {
            /// Fails with the name of a function that is missing.
            fn find(library: &libloading::Library) -> Result<Self, &'static str> {
                Ok(Self {$(
                    // SAFETY: the field has the function's type.
                    $name: *unsafe { library.get(stringify!($name)) }.or(Err(stringify!($name)))?,
                )*})
            }
        }
    };
}
