//! The values of options: switches and sizes.

use crate::error::{Error, Result};

pub(crate) fn parse_switch(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "on" => Ok(true),
        "off" => Ok(false),
        _ => Err(Error::invalid("expected on or off")),
    }
}

/// Bytes, or a number with a binary unit. `MB` is refused, since people mean two things by it.
pub(crate) fn parse_size(text: &str) -> Result<u64> {
    let malformed = || Error::invalid("expected bytes, or a number with KiB, MiB, GiB or TiB");
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let shift = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" if !number.contains('.') => 0,
        "kib" => 10,
        "mib" => 20,
        "gib" => 30,
        "tib" => 40,
        _ => return Err(malformed()),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scaled: u128 = format!("{whole}{fraction}").parse().map_err(|_| malformed())?;
    let scale = u32::try_from(fraction.len()).ok().and_then(|places| 10u128.checked_pow(places));
    let bytes = scaled.checked_mul(1 << shift).zip(scale).map(|(scaled, scale)| scaled / scale);
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| Error::invalid("exceeds 64 bits"))
}
