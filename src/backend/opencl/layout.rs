//! The sizes and alignments of OpenCL C types: known for built-in ones, measured for the user's.

use std::fmt::Write;

use vaddr_clc::append;

use super::build::Builder;
use super::cl::CL_KERNEL_COMPILE_WORK_GROUP_SIZE;
use super::raw::ClProgram;
use crate::error::Result;
use crate::kernel::ValueClass;

/// Each fact is spelled in the required work-group sizes of empty kernels, which the driver reports without
/// running anything: a probe that ran would be code under the source's control. A kernel holds one digit of six
/// bits, since any device has groups of 4 by 4 by 4.
const PROBE_START: &str = "
#pragma pack()
#ifdef __clang__
#define VADDR_CLASS(T) __builtin_classify_type(*(T*)0)
#else
#define VADDR_CLASS(T) 0
#endif
#define VADDR_DIGIT(name, n) __kernel \\
    __attribute__((reqd_work_group_size(1 + (n) % 4, 1 + (n) / 4 % 4, 1 + (n) / 16 % 4))) void name(void) {}
";

/// Enough for any type that can be passed by value.
const SIZE_DIGITS: usize = 3;

/// The digits of the size, then the logarithm of the alignment, then the class.
const DIGITS: usize = SIZE_DIGITS + 2;

pub(super) const LAYOUT_PROBE: &str = "vaddr_layout_";

fn digit_name(type_index: usize, place: usize) -> String {
    format!("{LAYOUT_PROBE}{type_index}_{place}")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "disk-cache", derive(borsh::BorshSerialize, borsh::BorshDeserialize))]
pub(super) struct Layout {
    pub len_bytes: usize,
    pub alignment: u64,
    #[cfg_attr(
        feature = "disk-cache",
        borsh(serialize_with = "class::write", deserialize_with = "class::read")
    )]
    pub class: ValueClass,
    pub is_pointer: bool,
}

/// Stores a `ValueClass`, whose public type must not depend on the cache's format.
#[cfg(feature = "disk-cache")]
mod class {
    use std::io;

    use borsh::{BorshDeserialize, BorshSerialize};

    use crate::kernel::ValueClass;

    const CLASSES: [ValueClass; 2] = [ValueClass::Integer, ValueClass::Float];

    pub fn write(class: &ValueClass, to: &mut impl io::Write) -> io::Result<()> {
        CLASSES.iter().position(|it| it == class).serialize(to)
    }

    pub fn read(from: &mut impl io::Read) -> io::Result<ValueClass> {
        let position = Option::<usize>::deserialize_reader(from)?;
        Ok(position.and_then(|at| CLASSES.get(at).copied()).unwrap_or(ValueClass::Other))
    }
}

impl Layout {
    pub fn of_built_in(type_name: &str) -> Option<Self> {
        let scalar = type_name.trim_end_matches(|c: char| c.is_ascii_digit());
        let lanes = match &type_name[scalar.len()..] {
            "" => 1,
            "2" => 2,
            "3" | "4" => 4,
            "8" => 8,
            "16" => 16,
            _ => return None,
        };
        let (scalar_bytes, class) = match scalar {
            "void" if lanes == 1 => (1, ValueClass::Other),
            "char" | "uchar" | "unsigned char" | "signed char" => (1, ValueClass::Integer),
            "short" | "ushort" | "unsigned short" => (2, ValueClass::Integer),
            "int" | "uint" | "unsigned int" => (4, ValueClass::Integer),
            "long" | "ulong" | "unsigned long" => (8, ValueClass::Integer),
            "half" if lanes == 1 => (2, ValueClass::Float),
            "float" => (4, ValueClass::Float),
            // Where a device lacks these two types, source may give their vectors' names to others.
            "double" if lanes == 1 => (8, ValueClass::Float),
            _ => return None,
        };
        let class = if lanes == 1 { class } else { ValueClass::Other };
        Some(Self {
            len_bytes: scalar_bytes * lanes,
            alignment: (scalar_bytes * lanes) as u64,
            class,
            is_pointer: false,
        })
    }

    /// Has the compiler measure types that `source` declares, as they are named inside `namespaces`.
    /// `None` if one cannot be named in source, or is incomplete.
    pub fn measure(
        builder: &Builder,
        source: &str,
        namespaces: &[String],
        types: &[&str],
    ) -> Result<Option<Vec<Self>>> {
        let program = builder.attempt(&Self::with_probes(source, namespaces, types))?;
        program.map_or(Ok(None), |program| Self::read_all(builder, &program, types.len()))
    }

    /// The source with the kernels that [`Self::read_all`] asks.
    pub fn with_probes(source: &str, namespaces: &[String], types: &[&str]) -> String {
        let mut probe = namespaces.join(" ") + PROBE_START;
        for (index, name) in types.iter().enumerate() {
            // A member's distance from a leading byte is its alignment. An over-aligned typedef leaves
            // padding behind the member too, so the logarithm rounds down.
            let _ = writeln!(
                probe,
                "struct vaddr_padded_{index} {{ vaddr_byte vaddr_a; {name} vaddr_b; }};"
            );
            let distance = format!("sizeof(struct vaddr_padded_{index}) - sizeof({name})");
            let logarithm: Vec<_> =
                (1..20).map(|bit| format!("({distance} >= {})", 1 << bit)).collect();
            let size = (0..SIZE_DIGITS).map(|place| format!("sizeof({name}) >> {}", 6 * place));
            for (place, fact) in
                size.chain([logarithm.join(" + "), format!("VADDR_CLASS({name}) & 63")]).enumerate()
            {
                let _ = writeln!(probe, "VADDR_DIGIT({}, {fact})", digit_name(index, place));
            }
        }
        probe += &"}".repeat(namespaces.len());
        append(source, types.iter().copied(), &probe)
    }

    pub fn read_all(
        builder: &Builder,
        program: &ClProgram,
        types: usize,
    ) -> Result<Option<Vec<Self>>> {
        (0..types).map(|index| Self::read(builder, program, index)).collect()
    }

    fn read(builder: &Builder, program: &ClProgram, type_index: usize) -> Result<Option<Self>> {
        let mut digits = [0; DIGITS];
        for (place, digit) in digits.iter_mut().enumerate() {
            let Some(kernel) = program.kernel(&digit_name(type_index, place))? else {
                return Ok(None);
            };
            let device = builder.context.facts.device;
            let group: Vec<usize> = kernel.group_info(device, CL_KERNEL_COMPILE_WORK_GROUP_SIZE)?;
            let [x @ 1..=4, y @ 1..=4, z @ 1..=4] = group[..] else {
                return Ok(None);
            };
            *digit = (x - 1) + 4 * (y - 1) + 16 * (z - 1);
        }
        let [size @ .., alignment_bits, class] = digits;
        let len_bytes = size.iter().rfold(0, |higher, digit| higher << 6 | digit);
        // Clang has this number for arrays too, but those are larger than they are aligned.
        let is_pointer = class == 5 && len_bytes >= 4 && len_bytes == 1 << alignment_bits;
        let class = match class {
            // Clang's numbers for integers, characters and enums, and for real numbers.
            1..=3 => ValueClass::Integer,
            8 => ValueClass::Float,
            _ => ValueClass::Other,
        };
        Ok(Some(Self { len_bytes, alignment: 1 << alignment_bits, class, is_pointer }))
    }
}
