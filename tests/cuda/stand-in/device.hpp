// As much of CUDA C++ as lets the host's compiler build a kernel for the stand-in driver.
#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "entry.hpp"

static Machine stand_in_machine;
alignas(16) char stand_in_dynamic_shared[kMaxSharedBytes];

#define __CUDACC__ 1
#define __global__
#define __device__
#define __host__
#define __constant__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

static const Dim3 &threadIdx = stand_in_machine.thread, &blockIdx = stand_in_machine.block;
static const Dim3 &blockDim = stand_in_machine.threads, &gridDim = stand_in_machine.blocks;

inline void __syncthreads() { stand_in_machine.barrier(); }
inline void __threadfence() {}
inline void __trap() { stand_in_machine.trapped = true; }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline long long __mul64hi(long long a, long long b) { return (__int128)a * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float exp10(float x) { return exp10f(x); }

#define STAND_IN_VECTORS(name, T) \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; }; \
  struct __align__(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };
#define STAND_IN_INTEGERS(T) STAND_IN_VECTORS(T, signed T) STAND_IN_VECTORS(u##T, unsigned T)
STAND_IN_INTEGERS(char) STAND_IN_INTEGERS(short) STAND_IN_INTEGERS(int) STAND_IN_INTEGERS(long)
STAND_IN_VECTORS(float, float) STAND_IN_VECTORS(double, double)

#define STAND_IN_ATOMIC(name, value) \
  template <class T> T atomic##name(T* p, T x) { T old = *p; *p = value; return old; }
STAND_IN_ATOMIC(Add, old + x) STAND_IN_ATOMIC(Sub, old - x) STAND_IN_ATOMIC(Exch, x)
STAND_IN_ATOMIC(Min, x < old ? x : old) STAND_IN_ATOMIC(Max, x > old ? x : old)
STAND_IN_ATOMIC(And, old & x) STAND_IN_ATOMIC(Or, old | x) STAND_IN_ATOMIC(Xor, old ^ x)
template <class T> T atomicCAS(T* p, T expected, T x) { T old = *p; *p = old == expected ? x : old; return old; }

template <auto Kernel> struct StandIn;
template <class... Params, void (*Kernel)(Params...)> struct StandIn<Kernel> {
  template <unsigned... Index> static void call(void** values) { Kernel(*static_cast<Params*>(values[Index])...); }
  static constexpr unsigned long sizes[] = {sizeof(Params)..., 0};
  static constexpr Entry stand_in_entry = {call<__integer_pack(sizeof...(Params))...>, sizeof...(Params), sizes,
                                           &stand_in_machine, stand_in_dynamic_shared};
};
