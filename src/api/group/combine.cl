// Combines a chunk of another member's into ours. reduce.rs gives the macros, and has the same steps for the host.
#ifdef DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

// The 16-bit floats come as their bits, since many devices have no type for them. Both round to the nearest, and ties to even.
#if defined(HALF)
float widen(ushort bits) {
    uint shifted = (uint)(bits & 0x7fff) << 13, exponent = bits & 0x7c00;
    uint magnitude = exponent == 0 ? as_uint((float)(bits & 0x3ff) * 0x1p-24f) : shifted + (exponent == 0x7c00 ? 0x70000000u : 0x38000000u);
    return as_float(magnitude | (uint)(bits & 0x8000) << 16);
}

ushort narrow(float value) {
    uint magnitude = as_uint(value) & 0x7fffffffu;
    uint normal = (magnitude - 0x38000000u + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Beside 0.5, a float's last bit is that of a subnormal half.
    uint subnormal = as_uint(as_float(magnitude) + 0.5f) - 0x3f000000u;
    uint bits = magnitude > 0x7f800000u ? 0x7e00 : magnitude >= 0x47800000u ? 0x7c00 : magnitude < 0x38800000u ? subnormal : normal;
    return (ushort)(bits | (as_uint(value) >> 16 & 0x8000));
}
#elif defined(BFLOAT)
float widen(ushort bits) { return as_float((uint)bits << 16); }

ushort narrow(float value) {
    uint bits = as_uint(value);
    return (ushort)(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
#else
#define widen(value) (value)
#define narrow(value) (value)
#endif

// A CPU core wants one long run, and a GPU one element for each work-item.
kernel void combine(uint len, uint step, uint members, global const T *restrict theirs, global T *restrict ours,
                    global WIDE *restrict partial) {
    size_t first = get_global_id(0) * RUN, end = first + RUN < len ? first + RUN : len;
    int is_last = step + 2 == members;
    int loads_partial = sizeof(T) < sizeof(WIDE) && step > 0, stores_partial = sizeof(T) < sizeof(WIDE) && !is_last;
    for (size_t i = first; i < end; i++) {
        WIDE a = widen(theirs[i]), b = loads_partial ? partial[i] : widen(ours[i]);
#if defined(MAXIMUM)
        WIDE result = a != a || a > b ? a : b;
#elif defined(MINIMUM)
        WIDE result = a != a || a < b ? a : b;
#else
        WIDE result = (WIDE)((WRAPPING)a + (WRAPPING)b);
#endif
#ifdef AVERAGE
        if (is_last) result /= (WIDE)members;
#endif
        if (stores_partial) partial[i] = result;
        else ours[i] = narrow(result);
    }
}
