// Makes the compiler spell out a kernel's signature, as numbers in the name of a symbol.
// signature.rs reads them: the low three bits are a kind, the next two the kind of a pointee that is a
// number, and the rest is a size or an alignment.

template <unsigned long long...> struct vaddr_numbers {};

template <class T, class = void> struct vaddr_alignment {
  enum : unsigned long long { vaddr_value = 1 };
};
template <class T> struct vaddr_alignment<T, decltype(void(sizeof(T)))> {
  enum : unsigned long long { vaddr_value = alignof(T) };
};

template <class T> struct vaddr_class {
  enum : unsigned long long { vaddr_value = 0 };
};
template <class T> struct vaddr_code {
  enum : unsigned long long { vaddr_value = sizeof(T) << 5 | vaddr_class<T>::vaddr_value % 3 };
};
template <class T> struct vaddr_code<T *> {
  enum : unsigned long long { vaddr_value = vaddr_alignment<T>::vaddr_value << 5 | vaddr_class<T>::vaddr_value << 3 | 3 };
};
template <class T> struct vaddr_code<const T *> {
  enum : unsigned long long { vaddr_value = vaddr_alignment<T>::vaddr_value << 5 | vaddr_class<T>::vaddr_value << 3 | 4 };
};
#define VADDR_NUMBER(T, kind) \
  template <> struct vaddr_class<T> { enum : unsigned long long { vaddr_value = kind }; };
#define VADDR_INTEGER(T) VADDR_NUMBER(signed T, 1) VADDR_NUMBER(unsigned T, 1)
VADDR_NUMBER(bool, 1) VADDR_NUMBER(char, 1) VADDR_NUMBER(float, 2) VADDR_NUMBER(double, 2)
VADDR_INTEGER(char) VADDR_INTEGER(short) VADDR_INTEGER(int) VADDR_INTEGER(long) VADDR_INTEGER(long long)
// cuda_fp16.h and cuda_bf16.h define these. The kind of a bfloat16 fits only a pointee's bits.
struct __half;
struct __nv_bfloat16;
VADDR_NUMBER(__half, 2) VADDR_NUMBER(__nv_bfloat16, 3)

template <unsigned long long... First, class... Params>
__device__ vaddr_numbers<First..., vaddr_code<Params>::vaddr_value...> vaddr_describe(void (*)(Params...));

template <class> __global__ void vaddr_signature() {}
