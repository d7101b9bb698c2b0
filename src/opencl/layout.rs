//! The sizes and alignments of OpenCL C types: known for built-in ones, measured for the user's.

use std::ptr;

use opencl3::command_queue::{enqueue_nd_range_kernel, enqueue_read_buffer};
use opencl3::memory::CL_MEM_WRITE_ONLY;
use opencl3::types::CL_FALSE;

use super::build::Builder;
use super::raw::{ClEvent, DriverResult};
use crate::source::append;

use crate::error::Result;
use crate::kernel::ValueClass;

const PROBE: &str = "vaddr_layout";

const PROBE_START: &str = "
#pragma pack()
#ifdef __clang__
#define VADDR_CLASS(T) __builtin_classify_type(*(T*)0)
#else
#define VADDR_CLASS(T) 0
#endif
__kernel void vaddr_layout(__global vaddr_word* vaddr_out) {
";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub len_bytes: usize,
    pub alignment: u64,
    pub class: ValueClass,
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
            // Rust has no half type, so its bits come as an integer.
            "half" if lanes == 1 => (2, ValueClass::Other),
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
        })
    }

    /// Has the device measure types that `source` declares. `None` if one cannot be named in
    /// source, or is incomplete.
    pub fn measure(builder: &Builder, source: &str, types: &[&str]) -> Result<Option<Vec<Self>>> {
        let mut probe = PROBE_START.to_owned();
        for (index, name) in types.iter().enumerate() {
            // A member's distance from a leading byte is its alignment.
            let padded = format!("struct {{ vaddr_byte vaddr_a; {name} vaddr_b; }}");
            let facts = [
                format!("sizeof({name})"),
                format!("sizeof({padded}) - sizeof({name})"),
                format!("VADDR_CLASS({name})"),
            ];
            for (column, fact) in facts.iter().enumerate() {
                probe += &format!("vaddr_out[{}] = {fact};\n", facts.len() * index + column);
            }
        }
        probe += "}\n";
        let Some(program) = builder.attempt(&append(source, types.iter().copied(), &probe))? else {
            return Ok(None);
        };
        let Some(kernel) = program.kernel(PROBE)? else {
            return Ok(None);
        };
        let mut results = vec![[0u32; 3]; types.len()];
        let len_bytes = size_of_val(&*results);
        let buffer = builder.context.create_buffer(CL_MEM_WRITE_ONLY, len_bytes)?;
        // SAFETY: the kernel is this thread's own and writes only `buffer`, which is as long as
        // `results`. That is not touched until the read has been waited for.
        let read = unsafe {
            kernel.set_arg(0, &buffer.0)?;
            let service = builder.context.service.lock();
            let queue = service.0;
            let ran =
                enqueue_nd_range_kernel(queue, kernel.0, 1, ptr::null(), &1, &1, 0, ptr::null());
            drop(ClEvent(ran.called("clEnqueueNDRangeKernel")?));
            let into = results.as_mut_ptr().cast();
            enqueue_read_buffer(queue, buffer.0, CL_FALSE, 0, len_bytes, into, 0, ptr::null())
        };
        ClEvent(read.called("clEnqueueReadBuffer")?).complete("clEnqueueReadBuffer")?;
        let layout = |[len_bytes, distance, class]: [u32; 3]| {
            let class = match class {
                // Clang's numbers for integers, characters and enums, and for real numbers.
                1..=3 => ValueClass::Integer,
                8 if len_bytes > 2 => ValueClass::Float,
                _ => ValueClass::Other,
            };
            // An over-aligned typedef leaves padding behind the member too, so round down.
            Some(Self {
                len_bytes: len_bytes as usize,
                alignment: 1 << distance.checked_ilog2()?,
                class,
            })
        };
        Ok(results.into_iter().map(layout).collect())
    }
}
