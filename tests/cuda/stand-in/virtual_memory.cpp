// The virtual memory calls, with the rules that cuda.h states for them. Addresses with no access fault, as on a GPU.
#include <sys/mman.h>

#include <cstring>
#include <span>

#include "state.hpp"

namespace {

constexpr size_t kPageBytes = size_t{2} << 20;

// Memory of cuMemCreate. The stand-in maps it at most once.
struct Physical {
  CUcontext context;
  size_t size;
};

void* host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

void check_location(const Call& call, CUmemLocation location) {
  call.require(location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == current_context() - state.contexts,
               "the location is not the context's device");
}

void check_properties(const Call& call, const CUmemAllocationProp* properties) {
  const decltype(properties->allocFlags) none{};
  call.require(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, "the type is not pinned memory");
  call.require(!properties->requestedHandleTypes && !properties->win32HandleMetaData, "the stand-in exports nothing");
  call.require(!memcmp(&properties->allocFlags, &none, sizeof none), "the stand-in knows no flags");
  check_location(call, properties->location);
}

bool is_unmapped(CUdeviceptr start, size_t size) {
  const auto next = state.mappings.lower_bound(start);
  return containing(state.mappings, start) == state.mappings.end() &&
         (next == state.mappings.end() || next->first >= start + size);
}

}  // namespace

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags) {
  ENTER(kInContext);
  if (setting("STAND_IN_WITHOUT_VIRTUAL_MEMORY", 0)) return CUDA_ERROR_NOT_SUPPORTED;
  check_properties(call, properties);
  *granularity = kPageBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr, unsigned long long flags) {
  ENTER(kInContext);
  call.require(size > 0 && size % kPageBytes == 0 && flags == 0, "the size is no whole number of pages, or flags are set");
  call.require(alignment == 0 || alignment == kPageBytes, "the stand-in aligns only to pages");
  void* const found = mmap(nullptr, size + kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (found == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  const auto first = reinterpret_cast<CUdeviceptr>(found);
  *start = (first + kPageBytes - 1) / kPageBytes * kPageBytes;
  munmap(found, *start - first);
  munmap(host(*start + size), first + kPageBytes - *start);
  state.reservations.emplace(*start, Memory{current_context(), size});
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  ENTER(kRelease);
  call.require(state.reservations.count(start) && state.reservations.at(start).size == size, "that is no reservation");
  call.require(is_unmapped(start, size), "some of it is still mapped");
  state.reservations.erase(start);
  munmap(host(start), size);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
  ENTER(kInContext);
  check_properties(call, properties);
  call.require(size > 0 && size % kPageBytes == 0 && flags == 0, "the size is no whole number of pages, or flags are set");
  size_t taken = 0;
  for (const auto& [start, memory] : state.device_memory) taken += memory.context == current_context() ? memory.size : 0;
  for (const auto& [start, memory] : state.mappings) taken += state.device_memory.count(start) ? 0 : memory.size;
  if (taken + size > kDeviceBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(created(Physical{current_context(), size}));
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  ENTER(kRelease);
  return destroyed(call.own(reinterpret_cast<Physical*>(handle)));
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
  ENTER(kInContext);
  const auto reservation = containing(state.reservations, start);
  call.require(reservation != state.reservations.end() && start + size <= reservation->first + reservation->second.size,
               "the addresses are not reserved");
  call.require(start % kPageBytes == 0 && offset == 0 && flags == 0, "the address is no page, or an offset or flags are set");
  call.require(size == call.own(reinterpret_cast<Physical*>(handle))->size, "the stand-in maps only whole allocations");
  call.require(is_unmapped(start, size), "some of it is mapped already");
  state.mappings.emplace(start, Memory{current_context(), size});
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* access, size_t count) {
  ENTER(kInContext);
  for (CUdeviceptr at = start; at != start + size; at += state.mappings.at(at).size) {
    call.require(at < start + size && state.mappings.count(at), "the range is no run of whole mappings");
    Memory& mapping = state.mappings.at(at);
    const CUdevice owner = mapping.context - state.contexts;
    for (const auto& [location, flags] : std::span(access, count)) {
      call.require(flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, "the stand-in gives only full access");
      call.require(location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id >= 0 && location.id < kDevices, "that is no device");
      if (location.id != owner && !can_access_peer(location.id, owner)) return CUDA_ERROR_INVALID_DEVICE;
      mapping.granted.insert(&state.contexts[location.id]);
    }
    if (!state.device_memory.emplace(at, mapping).second) continue;
    mprotect(host(at), mapping.size, PROT_READ | PROT_WRITE);
    memset(host(at), 0xcd, mapping.size);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  ENTER(kRelease);
  call.require(state.mappings.count(start) && state.mappings.at(start).size == size, "that is not one whole mapping");
  state.device_memory.erase(start);
  call.require(state.mappings.at(start).uses.use_count() == 1 || current_context()->fault, "work on the memory is still queued");
  state.mappings.erase(start);
  mmap(host(start), size, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return CUDA_SUCCESS;
}
