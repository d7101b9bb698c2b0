//! Learns a kernel's parameters from the compiler, which no driver call would tell.

use super::nvrtc::Compiled;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{Access, Param, ParamKind, ValueClass};

/// The templates that describe a signature, which must come before the user's macros.
pub(super) const PRELUDE: &str = include_str!("signature.cuh");

/// A name expression whose symbol holds the constant expressions `first`, and then a number for
/// each parameter of `function`.
pub(super) fn expression(function: &str, first: &str) -> String {
    format!("vaddr_signature<decltype(vaddr_describe<{first}>(&{function}))>")
}

pub(super) fn numbers(compiled: &Compiled, expression: &str) -> Result<Vec<u64>> {
    let symbol = compiled.lowered_name(expression);
    // The C++ ABI spells an `unsigned long long` as in `Ly35E`.
    let parse = |rest: &str| rest.split('E').next()?.parse().ok();
    let numbers: Option<Vec<u64>> = symbol.split("Ly").skip(1).map(parse).collect();
    numbers.ok_or_else(|| Error::new(ErrorKind::Driver, format!("cannot read the symbol {symbol}")))
}

/// Decodes the number of a parameter. Without a `declaration`, messages name the parameter by its kind.
pub(super) fn param_of(number: u64, declaration: Option<&str>) -> Param {
    let size = number >> 5;
    let class = |bits| match bits {
        1 => ValueClass::Integer,
        2 => ValueClass::Float,
        3 => ValueClass::BFloat,
        _ => ValueClass::Other,
    };
    let kind = match number & 7 {
        3 => ParamKind::Pointer { alignment: size, access: Access::ReadWrite },
        4 => ParamKind::Pointer { alignment: size, access: Access::Read },
        bits => ParamKind::Value { len_bytes: Some(size as usize), class: class(bits) },
    };
    // A number is as large as it is aligned.
    Param::new(declaration.map_or(kind.to_string(), str::to_owned), kind)
        .pointing_at(class(number >> 3 & 3), size as usize)
}
