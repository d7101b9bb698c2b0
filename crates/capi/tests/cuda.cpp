// A CUDA runtime's own memory and stream, through the C and C++ interfaces.
#include <cuda.h>

#include <vaddr.hpp>

#include "expect.h"

#define CU(call) EXPECT((call) == CUDA_SUCCESS)

static const char* const kReverse = R"(
__global__ void reverse(int by, int* p) {
  extern __shared__ int tile[];
  tile[threadIdx.x] = p[threadIdx.x];
  __syncthreads();
  p[threadIdx.x] = by + tile[blockDim.x - 1 - threadIdx.x];
})";

int main() {
  CUcontext context, current;
  CUstream queue;
  CUdeviceptr memory;
  CU(cuInit(0));
  CU(cuDevicePrimaryCtxRetain(&context, 0));
  CU(cuCtxPushCurrent(context));
  CU(cuStreamCreate(&queue, CU_STREAM_NON_BLOCKING));
  CU(cuMemAlloc(&memory, 8 * sizeof(int)));
  const std::vector<int> ramp{0, 1, 2, 3, 4, 5, 6, 7};
  CU(cuMemcpyHtoDAsync(memory, ramp.data(), 8 * sizeof(int), queue));
  int* const p = reinterpret_cast<int*>(memory);
  {
    vaddr::device device("cuda");
    EXPECT(device.properties().kernels == VADDR_KERNELS_CUDA && device.properties().raw_context == context);
    auto theirs = device.adopt_stream(queue);
    auto reverse = device.compile(kReverse, "", "reverse");
    theirs.launch(reverse, vaddr::grid(3), 10, p + 1, vaddr::local<int>(3));

    int value;
    REFUSED(vaddr_read(theirs.raw(), &value, memory, sizeof value), UNALLOCATED, "cuda:0");
    auto adopted = device.adopt_cuda(p, 8);
    EXPECT(adopted.get() == p);
    auto ours = device.create_stream();
    EXPECT((ours.read_vector(p, 5) == std::vector<int>{0, 13, 12, 11, 4}));

    const int by = 100;
    const vaddr_t at = memory + 6 * sizeof(int);
    const size_t two = 2;
    const vaddr_arg args[] = {{&by, sizeof by, 0, 0}, {&at, sizeof at, 0, 8}, {nullptr, 8, 0, 0}};
    OK(vaddr_launch(ours.raw(), reverse.raw(), 1, &two, nullptr, 3, args));
    REFUSED(vaddr_launch(ours.raw(), reverse.raw(), 1, &two, nullptr, 1, args), INVALID_INPUT, "expected 2");
    EXPECT((theirs.read_vector(p + 5, 3) == std::vector<int>{5, 107, 106}));
    vaddr_t unset = 1;
    REFUSED(vaddr_adopt_cuda(device.raw(), memory, 4, &unset), INVALID_INPUT, "already has an address");
    REFUSED(vaddr_adopt_cuda(device.raw(), 0, 4, &unset), INVALID_INPUT, "no device memory");
    EXPECT(unset == 1);
  }
  CU(cuCtxGetCurrent(&current));
  EXPECT(current == context);
  CU(cuStreamDestroy(queue));
  CU(cuMemFree(memory));
  CU(cuDevicePrimaryCtxRelease(0));
}
