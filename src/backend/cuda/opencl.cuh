// OpenCL C's built-in types and functions, as far as docs/cuda.md lists them. Most of the maths is
// CUDA's own, which has the same names and is overloaded for float and double.

// These warnings say nothing about OpenCL C: a repeated `const` (83), which `constant` makes, an
// unknown pragma (161), as `#pragma OPENCL` is, and a built-in that is not used (177, 550).
#pragma nv_diag_suppress 83, 161, 177, 550

static_assert(sizeof(long) == 8, "OpenCL's long has 64 bits");

// `Range` in geometry.rs.
struct vaddr_range {
  unsigned long items[3], offset[3];
  unsigned folded[2];
  unsigned long dims;
};
typedef unsigned long vaddr_offset;

template <int Index, class> struct vaddr_nth;
template <class First, class... Rest> struct vaddr_nth<0, void (*)(First, Rest...)> { typedef First type; };
template <int Index, class First, class... Rest>
struct vaddr_nth<Index, void (*)(First, Rest...)> : vaddr_nth<Index - 1, void (*)(Rest...)> {};
template <int Index, class Kernel> using vaddr_param = typename vaddr_nth<Index, Kernel>::type;

constexpr unsigned vaddr_product(unsigned x, unsigned y, unsigned z) { return x * y * z; }
constexpr unsigned long vaddr_larger(unsigned long a, unsigned long b) { return a < b ? b : a; }

extern __shared__ __align__(16) char vaddr_local[];

// Where any function can find the grid. Each thread stores the same values before it reads them, so no barrier is
// needed, and the compiler drops the unused ones.
static __shared__ unsigned long vaddr_items_x, vaddr_items_y, vaddr_items_z, vaddr_first_x, vaddr_first_y, vaddr_first_z;
static __shared__ unsigned vaddr_group_x, vaddr_group_y, vaddr_group_z, vaddr_dims;

namespace vaddr_cl {

typedef unsigned char uchar;
typedef signed char vaddr_schar;  // The members of CUDA's char2 and char4.
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef long intptr_t;
typedef unsigned long uintptr_t;

// A shift wraps its count. cuda_integers.rs writes `a << b` as `a << vaddr_shift() << b`, and `a <<= b` as
// `a <<= vaddr_count<...>() = b`. A left shift is unsigned, since C++17 has no constant that shifts into the sign.
struct vaddr_shift {};
template <class T> struct vaddr_shifted {
  T value;
  static constexpr int mask = 8 * sizeof(T) - 1;
  template <class Count> constexpr T operator<<(Count count) const { return (T)((ulong)value << (count & mask)); }
  template <class Count> constexpr T operator>>(Count count) const { return value >> (count & mask); }
};
#define VADDR_SHIFTED(T) constexpr vaddr_shifted<T> operator<<(T value, vaddr_shift) { return {value}; }
VADDR_SHIFTED(int) VADDR_SHIFTED(uint) VADDR_SHIFTED(long) VADDR_SHIFTED(ulong) VADDR_SHIFTED(long long) VADDR_SHIFTED(unsigned long long)
template <class Shifted> struct vaddr_count {
  template <class Count> constexpr int operator=(Count count) const { return count & Shifted::mask; }
};

#define VADDR_INLINE static __device__ __forceinline__
#define VADDR_PICK(dim, x, y, z, beyond) (dim == 0 ? x : dim == 1 ? y : dim == 2 ? z : beyond)

VADDR_INLINE uint get_work_dim() { return vaddr_dims; }
VADDR_INLINE size_t get_global_offset(uint dim) { return VADDR_PICK(dim, vaddr_first_x, vaddr_first_y, vaddr_first_z, 0); }
VADDR_INLINE size_t get_global_size(uint dim) { return VADDR_PICK(dim, vaddr_items_x, vaddr_items_y, vaddr_items_z, 1); }
VADDR_INLINE size_t get_group_id(uint dim) { return VADDR_PICK(dim, vaddr_group_x, vaddr_group_y, vaddr_group_z, 0); }
VADDR_INLINE size_t get_local_id(uint dim) { return VADDR_PICK(dim, threadIdx.x, threadIdx.y, threadIdx.z, 0); }
VADDR_INLINE size_t get_enqueued_local_size(uint dim) { return VADDR_PICK(dim, blockDim.x, blockDim.y, blockDim.z, 1); }
VADDR_INLINE size_t vaddr_item(uint dim) { return get_group_id(dim) * get_enqueued_local_size(dim) + get_local_id(dim); }
VADDR_INLINE size_t get_global_id(uint dim) { return get_global_offset(dim) + vaddr_item(dim); }
VADDR_INLINE size_t get_num_groups(uint dim) { return (get_global_size(dim) - 1) / get_enqueued_local_size(dim) + 1; }
// The last group may be smaller, as in OpenCL 2.0.
VADDR_INLINE size_t get_local_size(uint dim) {
  size_t whole = get_enqueued_local_size(dim), left = get_global_size(dim) - get_group_id(dim) * whole;
  return left < whole ? left : whole;
}

// Whether this thread is a work-item. A barrier does not wait for threads that have ended.
VADDR_INLINE bool vaddr_enter(const vaddr_range &range) {
  unsigned x = blockIdx.x, y = blockIdx.y, z = blockIdx.z;
  if (range.folded[0] != 0) {
    unsigned row = x / range.folded[0];
    x %= range.folded[0], y = row % range.folded[1], z = row / range.folded[1];
  }
  vaddr_items_x = range.items[0], vaddr_items_y = range.items[1], vaddr_items_z = range.items[2];
  vaddr_group_x = x, vaddr_group_y = y, vaddr_group_z = z, vaddr_dims = range.dims;
  vaddr_first_x = range.offset[0], vaddr_first_y = range.offset[1], vaddr_first_z = range.offset[2];
  return vaddr_item(0) < range.items[0] && vaddr_item(1) < range.items[1] && vaddr_item(2) < range.items[2];
}

VADDR_INLINE void barrier(uint) { __syncthreads(); }
VADDR_INLINE void work_group_barrier(uint) { __syncthreads(); }
VADDR_INLINE void mem_fence(uint) { __threadfence(); }
VADDR_INLINE void read_mem_fence(uint) { __threadfence(); }
VADDR_INLINE void write_mem_fence(uint) { __threadfence(); }

#define VADDR_COMPARE(T, name, op) VADDR_INLINE int name(T a, T b) { return a op b; }

#define VADDR_REAL(T, least)                                                                  \
  VADDR_INLINE T mad(T a, T b, T c) { return a * b + c; }                                     \
  VADDR_INLINE T min(T a, T b) { return ::fmin(a, b); }                                       \
  VADDR_INLINE T max(T a, T b) { return ::fmax(a, b); }                                       \
  VADDR_INLINE T clamp(T x, T low, T high) { return min(max(x, low), high); }                 \
  VADDR_INLINE T mix(T a, T b, T share) { return a + (b - a) * share; }                       \
  VADDR_INLINE T step(T edge, T x) { return x < edge ? 0 : 1; }                               \
  VADDR_INLINE T sign(T x) { return x > 0 ? 1 : x < 0 ? -1 : x == 0 ? x : 0; }                \
  VADDR_INLINE T pown(T x, int n) { return ::pow(x, (T)n); }                                  \
  VADDR_INLINE T powr(T x, T y) { return x < 0 ? ::log(x) : ::pow(x, y); } \
  VADDR_INLINE T copysign(T x, T y) { return ::copysign(x, y); }                              \
  VADDR_INLINE int isnormal(T x) { return isfinite(x) && ::fabs(x) >= least; }                \
  VADDR_INLINE int isunordered(T a, T b) { return a != a || b != b; }                         \
  VADDR_INLINE int islessgreater(T a, T b) { return a < b || a > b; }                         \
  VADDR_COMPARE(T, isless, <) VADDR_COMPARE(T, islessequal, <=) VADDR_COMPARE(T, isequal, ==) \
  VADDR_COMPARE(T, isgreater, >) VADDR_COMPARE(T, isgreaterequal, >=)                         \
  VADDR_COMPARE(T, isnotequal, !=)                                                            \
  VADDR_INLINE T degrees(T x) { return x * (T)57.295779513082320877; }                        \
  VADDR_INLINE T radians(T x) { return x * (T)0.017453292519943295769; }                      \
  VADDR_INLINE T smoothstep(T low, T high, T x) {                                             \
    T t = clamp((x - low) / (high - low), (T)0, (T)1);                                        \
    return t * t * (3 - 2 * t);                                                               \
  }                                                                                           \
  template <class Flag> VADDR_INLINE T select(T a, T b, Flag flag) { return flag ? b : a; }   \
  template <class From> VADDR_INLINE T convert_##T(From x) { return (T)x; }                   \
  template <class From> VADDR_INLINE T as_##T(From x) { return vaddr_bits<T>(x); }

#define VADDR_WHOLE(T, Unsigned)                                                              \
  VADDR_INLINE T min(T a, T b) { return b < a ? b : a; }                                      \
  VADDR_INLINE T max(T a, T b) { return a < b ? b : a; }                                      \
  VADDR_INLINE T clamp(T x, T low, T high) { return min(max(x, low), high); }                 \
  VADDR_INLINE Unsigned abs(T x) { return x > 0 ? (Unsigned)x : -(Unsigned)x; }               \
  VADDR_INLINE T mul_hi(T a, T b) {                                                           \
    if (sizeof(T) == 8) return (T)-1 < 0 ? __mul64hi(a, b) : __umul64hi(a, b);                \
    return (ulong)a * b >> 8 * sizeof(T) % 64;                                                \
  }                                                                                           \
  VADDR_INLINE T popcount(T x) { return __popcll((Unsigned)x); }                              \
  VADDR_INLINE T clz(T x) { return __clzll((Unsigned)x) - (64 - 8 * sizeof(T)); }             \
  VADDR_INLINE T rotate(T x, T by) {                                                          \
    const uint last = 8 * sizeof(T) - 1;                                                      \
    return (Unsigned)x << (by & last) | (Unsigned)x >> (-(Unsigned)by & last);                \
  }                                                                                           \
  template <class Flag> VADDR_INLINE T select(T a, T b, Flag flag) { return flag ? b : a; }   \
  template <class From> VADDR_INLINE T convert_##T(From x) { return (T)x; }                   \
  template <class From> VADDR_INLINE T as_##T(From x) { return vaddr_bits<T>(x); }

#define VADDR_ATOMIC(T, name, cuda) \
  VADDR_INLINE T atomic_##name(volatile T *p, T x) { return cuda((T *)p, x); }

#define VADDR_WORD(T)                                                                         \
  VADDR_INLINE T mul24(T a, T b) { return a * b; }                                            \
  VADDR_INLINE T mad24(T a, T b, T c) { return a * b + c; }                                   \
  VADDR_ATOMIC(T, add, atomicAdd) VADDR_ATOMIC(T, sub, atomicSub) VADDR_ATOMIC(T, xchg, atomicExch) \
  VADDR_ATOMIC(T, min, atomicMin) VADDR_ATOMIC(T, max, atomicMax) VADDR_ATOMIC(T, and, atomicAnd)   \
  VADDR_ATOMIC(T, or, atomicOr) VADDR_ATOMIC(T, xor, atomicXor)                               \
  VADDR_INLINE T atomic_inc(volatile T *p) { return atomic_add(p, 1); }                       \
  VADDR_INLINE T atomic_dec(volatile T *p) { return atomic_sub(p, 1); }                       \
  VADDR_INLINE T atomic_cmpxchg(volatile T *p, T old, T x) { return atomicCAS((T *)p, old, x); }

// These may be of any precision, so they are the precise ones.
#define VADDR_QUICK(name, params, value) \
  VADDR_INLINE float native_##name params { return value; } VADDR_INLINE float half_##name params { return value; }
#define VADDR_QUICK_1(name) VADDR_QUICK(name, (float x), ::name##f(x))

template <class To, class From> VADDR_INLINE To vaddr_bits(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

VADDR_REAL(float, 0x1p-126f) VADDR_REAL(double, 0x1p-1022)
VADDR_WHOLE(vaddr_schar, uchar) VADDR_WHOLE(char, uchar) VADDR_WHOLE(short, ushort) VADDR_WHOLE(int, uint) VADDR_WHOLE(long, ulong)
VADDR_WHOLE(uchar, uchar) VADDR_WHOLE(ushort, ushort) VADDR_WHOLE(uint, uint) VADDR_WHOLE(ulong, ulong)
VADDR_WORD(int) VADDR_WORD(uint) VADDR_ATOMIC(float, xchg, atomicExch)
VADDR_QUICK_1(sqrt) VADDR_QUICK_1(rsqrt) VADDR_QUICK_1(sin) VADDR_QUICK_1(cos) VADDR_QUICK_1(tan)
VADDR_QUICK_1(exp) VADDR_QUICK_1(exp2) VADDR_QUICK_1(exp10) VADDR_QUICK_1(log) VADDR_QUICK_1(log2) VADDR_QUICK_1(log10)
VADDR_QUICK(recip, (float x), 1 / x) VADDR_QUICK(divide, (float x, float y), x / y)
VADDR_QUICK(powr, (float x, float y), powr(x, y))

}  // namespace vaddr_cl
