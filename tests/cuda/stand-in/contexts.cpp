// Devices and contexts, and the controls that tests use.
#include <cstdio>
#include <cstdlib>

#include "state.hpp"

// Never destroyed, since handles may be released at exit.
State& state = *new State;

namespace {
// Plain data, so that it still works while the thread's destructors run.
thread_local CUcontext stack[16];
thread_local int depth;

CUcontext primary(const Call& call, CUdevice device) {
  call.require(device >= 0 && device < kDevices, "there is no such device");
  return &state.contexts[device];
}
}  // namespace

void misuse(const char* call, const std::string& what) {
  fprintf(stderr, "CUDA stand-in: %s: %s\n", call, what.c_str());
  abort();
}

long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

bool can_access_peer(CUdevice device, CUdevice peer) { return device != peer && !setting("STAND_IN_WITHOUT_LINKS", 0); }

CUcontext current_context() { return depth ? stack[depth - 1] : nullptr; }

Call::Call(const char* name, Kind kind) : name_(name) {
  require(state.initialised, "cuInit has not succeeded");
  auto count = state.calls.find(name);
  (count == state.calls.end() ? state.calls[name] : count->second)++;
  if (kind != kAnyContext) require(current_context() && current_context()->references, "no live context is current");
  if (kind == kInContext) result = current_context()->fault;
  if (kind != kRelease && state.calls_until_failure >= 0 && state.calls_until_failure-- == 0) result = state.failure;
}

CUresult cuDriverGetVersion(int* version) {
  *version = setting("STAND_IN_DRIVER_VERSION", 12090);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAMED(code) {code, #code}
  static const auto& names = *new std::map<CUresult, const char*>{
      NAMED(CUDA_ERROR_UNKNOWN), NAMED(CUDA_ERROR_OUT_OF_MEMORY), NAMED(CUDA_ERROR_NO_DEVICE),
      NAMED(CUDA_ERROR_LAUNCH_FAILED), NAMED(CUDA_ERROR_INVALID_PTX)};
  *name = names.count(error) ? names.at(error) : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned) {
  std::lock_guard held(state.lock);
  const auto result = static_cast<CUresult>(setting("STAND_IN_INIT_RESULT", CUDA_SUCCESS));
  state.initialised = result == CUDA_SUCCESS;
  return result;
}

CUresult cuDeviceGetCount(int* count) {
  *count = setting("STAND_IN_DEVICES", kDevices);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  ENTER(kAnyContext);
  primary(call, index);
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice) {
  ENTER(kAnyContext);
  snprintf(name, len, "stand-in, not a GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  ENTER(kAnyContext);
  *bytes = kDeviceBytes;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  ENTER(kAnyContext);
  const long architecture = setting("STAND_IN_ARCHITECTURE", 90);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = architecture / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = architecture % 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = kMaxSharedBytes; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 1; break;
    default: call.require(false, "the stand-in does not know that attribute");
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER(kAnyContext);
  (*context = primary(call, device))->references++;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  std::lock_guard held(state.lock);
  if (state.contexts[device].references-- == 0) misuse(__func__, "the context is not retained");
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (!context || depth == 16) misuse(__func__, "the context is null, or contexts are never popped");
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (depth == 0) misuse(__func__, "no context is current");
  *context = stack[--depth];
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* possible, CUdevice device, CUdevice peer) {
  ENTER(kAnyContext);
  *possible = can_access_peer(device, peer);
  return CUDA_SUCCESS;
}

#ifndef STAND_IN_WITHOUT_PEER_ACCESS
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned) {
  ENTER(kInContext);
  call.require(peer != current_context(), "a context is no peer of its own");
  return current_context()->peers.insert(peer).second ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}
#endif

// Makes one call fail, after this many that succeed; none if negative. Returns the number that was left.
extern "C" long stand_in_fail_call(long skipped) {
  std::lock_guard held(state.lock);
  std::swap(skipped, state.calls_until_failure);
  return skipped;
}

// Chooses the result of the calls that are made to fail.
extern "C" void stand_in_fail_with(long result) {
  std::lock_guard held(state.lock);
  state.failure = static_cast<CUresult>(result);
}

extern "C" long stand_in_live_objects() {
  std::lock_guard held(state.lock);
  long count = state.handles.size() + state.device_memory.size() + state.host_memory.size();
  count += state.reservations.size() + state.mappings.size();
  for (auto& context : state.contexts) count += context.references;
  return count;
}

extern "C" long stand_in_calls(const char* name) {
  std::lock_guard held(state.lock);
  return state.calls[name];
}
