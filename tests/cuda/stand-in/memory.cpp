// Memory and copies. Device memory is host memory, packed end to end as the real driver packs it.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "state.hpp"

std::map<CUdeviceptr, Memory>::iterator containing(std::map<CUdeviceptr, Memory>& memory, CUdeviceptr address) {
  auto after = memory.upper_bound(address);
  if (after == memory.begin()) return memory.end();
  auto found = std::prev(after);
  return address - found->first < found->second.size ? found : memory.end();
}

namespace {

using Use = std::shared_ptr<int>;

char* host(CUdeviceptr address) { return reinterpret_cast<char*>(address); }

CUdeviceptr arena_of(CUcontext context) {
  static void* const all =
      mmap(nullptr, kDevices * kDeviceBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return reinterpret_cast<CUdeviceptr>(all) + (context - state.contexts) * kDeviceBytes;
}

Use device_range(const Call& call, CUdeviceptr address, size_t len, CUcontext context = current_context()) {
  const auto found = containing(state.device_memory, address);
  call.require(found != state.device_memory.end() && found->second.context == context, "that is not the context's memory");
  // Mappings that follow each other are one range. The result keeps a use of each.
  auto uses = std::make_shared<std::vector<Use>>(1, found->second.uses);
  CUdeviceptr end = found->first + found->second.size;
  for (; state.mappings.count(found->first) && end < address + len && state.device_memory.count(end); end += state.device_memory.at(end).size) {
    uses->push_back(state.device_memory.at(end).uses);
  }
  call.require(len > 0 && len <= end - address, "the range is empty, or overruns");
  // Enabling peer access does not cover mappings. Without it, the driver copies through the host as the owner.
  const CUcontext user = current_context()->peers.count(context) ? current_context() : context;
  for (auto page = state.mappings.find(found->first); page != state.mappings.end() && page->first < address + len; ++page) {
    call.require(page->second.granted.count(user), "cuMemSetAccess has not named this device");
  }
  return Use(uses, uses->front().get());
}

Use host_range(const void* start) {
  const auto found = containing(state.host_memory, reinterpret_cast<CUdeviceptr>(start));
  return found == state.host_memory.end() ? nullptr : found->second.uses;
}

CUresult copy(CUstream stream, void* dst, const void* src, size_t len, Use to, Use from) {
  return enqueue(stream, [dst, src, len, to, from] { memcpy(dst, src, len); });
}

template <class T>
CUresult set(const Call& call, CUstream stream, CUdeviceptr start, size_t pitch, T value, size_t count) {
  call.require(start % sizeof value == 0 && pitch % sizeof value == 0 && count > 0, "the fill is misaligned or empty");
  const Use use = device_range(call, start, (count - 1) * pitch + sizeof value);
  return enqueue(call.stream(stream), [start, pitch, value, count, use] {
    for (size_t index = 0; index < count; index++) memcpy(host(start + index * pitch), &value, sizeof value);
  });
}

// The real driver would wait here, which vaddr promises not to need.
void release(const Call& call, std::map<CUdeviceptr, Memory>& memory, CUdeviceptr start) {
  call.require(memory.count(start) && memory.at(start).context == current_context(), "that is no allocation of the context");
  call.require(memory.at(start).uses.use_count() == 1 || current_context()->fault, "work on the memory is still queued");
  memory.erase(start);
}

}  // namespace

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  ENTER(kInContext);
  call.require(size > 0, "the size is 0");
  const CUdeviceptr arena = arena_of(current_context());
  CUdeviceptr start = arena;
  for (auto taken = state.device_memory.lower_bound(arena); taken != state.device_memory.end(); ++taken) {
    if (taken->first - start >= size || taken->first >= arena + kDeviceBytes) break;
    start = taken->first + (taken->second.size + 255) / 256 * 256;
  }
  if (size > arena + kDeviceBytes - start) return CUDA_ERROR_OUT_OF_MEMORY;
  memset(host(start), 0xcd, std::min<size_t>(size, 1 << 20));
  state.device_memory.emplace(*address = start, Memory{current_context(), size});
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER(kRelease);
  release(call, state.device_memory, address);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream) { return cuMemAlloc(address, size); }

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) { return cuMemFree(address); }

CUresult cuMemHostAlloc(void** start, size_t size, unsigned) {
  ENTER(kInContext);
  if (size > kDeviceBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  *start = memset(malloc(size), 0xcd, size);
  state.host_memory.emplace(reinterpret_cast<CUdeviceptr>(*start), Memory{current_context(), size});
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* start) {
  ENTER(kRelease);
  release(call, state.host_memory, reinterpret_cast<CUdeviceptr>(start));
  free(start);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers, CUdeviceptr address) {
  ENTER(kInContext);
  const auto found = containing(state.device_memory, address);
  for (unsigned index = 0; index < count && found != state.device_memory.end(); index++) {
    auto answer = [&](auto value) { memcpy(answers[index], &value, sizeof value); };
    switch (attributes[index]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: answer(unsigned{CU_MEMORYTYPE_DEVICE}); break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: answer(int(found->second.context - state.contexts)); break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: answer(found->first); break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE: answer(found->second.size); break;
      default: call.require(false, "the stand-in does not know that attribute");
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void* src, size_t len, CUstream stream) {
  ENTER(kInContext);
  return copy(call.stream(stream), host(dst), src, len, device_range(call, dst, len), host_range(src));
}

CUresult cuMemcpyDtoHAsync(void* dst, CUdeviceptr src, size_t len, CUstream stream) {
  ENTER(kInContext);
  return copy(call.stream(stream), dst, host(src), len, host_range(dst), device_range(call, src, len));
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dst, CUdeviceptr src, size_t len, CUstream stream) {
  ENTER(kInContext);
  call.require(dst + len <= src || src + len <= dst, "the ranges overlap");
  return copy(call.stream(stream), host(dst), host(src), len, device_range(call, dst, len), device_range(call, src, len));
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* given, CUstream stream) {
  ENTER(kInContext);
  const CUDA_MEMCPY2D it = *given;
  call.require(!it.srcXInBytes && !it.srcY && !it.dstXInBytes && !it.dstY, "the stand-in takes no origins");
  call.require(it.Height > 0 && it.WidthInBytes <= std::min(it.srcPitch, it.dstPitch), "the copy is empty, or wider than a pitch");
  if (std::max(it.srcPitch, it.dstPitch) >= size_t{1} << 31) return CUDA_ERROR_INVALID_VALUE;
  const auto side = [&](CUmemorytype type, const void* on_host, CUdeviceptr on_device, size_t pitch) {
    if (type == CU_MEMORYTYPE_HOST) return std::pair(static_cast<char*>(const_cast<void*>(on_host)), host_range(on_host));
    return std::pair(host(on_device), device_range(call, on_device, (it.Height - 1) * pitch + it.WidthInBytes));
  };
  const auto dst = side(it.dstMemoryType, it.dstHost, it.dstDevice, it.dstPitch);
  const auto src = side(it.srcMemoryType, it.srcHost, it.srcDevice, it.srcPitch);
  return enqueue(call.stream(stream), [=] {
    for (size_t row = 0; row < it.Height; row++) memcpy(dst.first + row * it.dstPitch, src.first + row * it.srcPitch, it.WidthInBytes);
  });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext to, CUdeviceptr src, CUcontext from, size_t len, CUstream stream) {
  ENTER(kInContext);
  return copy(call.stream(stream), host(dst), host(src), len, device_range(call, dst, len, to), device_range(call, src, len, from));
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char value, size_t count, CUstream stream) {
  ENTER(kInContext);
  return set(call, stream, start, 1, value, count);
}

CUresult cuMemsetD16Async(CUdeviceptr start, unsigned short value, size_t count, CUstream stream) {
  ENTER(kInContext);
  return set(call, stream, start, 2, value, count);
}

CUresult cuMemsetD32Async(CUdeviceptr start, unsigned value, size_t count, CUstream stream) {
  ENTER(kInContext);
  return set(call, stream, start, 4, value, count);
}

CUresult cuMemsetD2D32Async(CUdeviceptr start, size_t pitch, unsigned value, size_t width, size_t rows, CUstream stream) {
  ENTER(kInContext);
  call.require(width == 1, "the stand-in sets only one column");
  return set(call, stream, start, pitch, value, rows);
}
