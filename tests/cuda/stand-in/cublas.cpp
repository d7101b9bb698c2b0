// A stand-in for cuBLAS's batched products: column-major, checked as cuBLAS documents, and queued.
#include <algorithm>

#include "state.hpp"

namespace {

struct Handle {
  CUcontext context;
  CUstream stream;
};

constexpr int kInvalidValue = 7;

template <class T>
int multiply(const Call& call, Handle* handle, bool a_transposed, bool b_transposed, long m, long n, long k, T alpha,
             const T* a, long lda, long a_stride, const T* b, long ldb, long b_stride, T beta, T* c, long ldc, long c_stride,
             long count) {
  if (lda < std::max(1L, a_transposed ? k : m) || ldb < std::max(1L, b_transposed ? n : k) || ldc < std::max(1L, m)) {
    return kInvalidValue;
  }
  return enqueue(call.stream(call.own(handle)->stream), [=] {
    for (long index = 0; index < count * m * n; index++) {
      const long batch = index / (m * n), i = index % m, j = index / m % n;
      T sum = 0, &out = c[batch * c_stride + i + j * ldc];
      for (long p = 0; p < k; p++) {
        sum += a[batch * a_stride + (a_transposed ? p + i * lda : i + p * lda)] *
               b[batch * b_stride + (b_transposed ? j + p * ldb : p + j * ldb)];
      }
      out = alpha * sum + (beta == 0 ? 0 : beta * out);
    }
  });
}

}  // namespace

extern "C" int cublasCreate_v2(Handle** handle) {
  ENTER(kRelease);
  *handle = created(Handle{current_context(), nullptr});
  return 0;
}

extern "C" int cublasDestroy_v2(Handle* handle) {
  ENTER(kRelease);
  call.stream(call.own(handle)->stream);
  return destroyed(handle);
}

extern "C" int cublasSetStream_v2(Handle* handle, CUstream stream) {
  ENTER(kRelease);
  call.own(handle)->stream = stream;
  return 0;
}

#define PRODUCT(name, T)                                                                                              \
  extern "C" int name(Handle* handle, int a_form, int b_form, int m, int n, int k, const T* alpha, const T* a, int lda, \
                      long long a_stride, const T* b, int ldb, long long b_stride, const T* beta, T* c, int ldc,      \
                      long long c_stride, int count) {                                                                \
    ENTER(kRelease);                                                                                                  \
    return multiply(call, handle, a_form, b_form, m, n, k, *alpha, a, lda, a_stride, b, ldb, b_stride, *beta, c, ldc, \
                    c_stride, count);                                                                                 \
  }
PRODUCT(cublasSgemmStridedBatched, float)
PRODUCT(cublasDgemmStridedBatched, double)
