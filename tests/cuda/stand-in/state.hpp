// The stand-in driver's objects, and the checks that all of its calls share.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "stand_in.hpp"

struct CUctx_st {
  int references = 0;
  // After a kernel has trapped, every call in the context fails with this.
  CUresult fault = CUDA_SUCCESS;
  std::set<CUcontext> peers;
  CUstream legacy = nullptr;
};

// The commands of a stream, which outlive it.
struct Work {
  struct Command {
    std::function<void()> run;
    bool outlives_faults = false;
  };

  CUcontext context;
  std::deque<Command> pending;
  size_t queued = 0, done = 0;

  void run_until(size_t count);
};

struct CUstream_st {
  CUcontext context;
  std::shared_ptr<Work> work;
};

struct CUevent_st {
  CUcontext context;
  std::shared_ptr<Work> work;
  size_t position = 0;
  int polls = 0;
  // The time at which the event was reached, or null for an event with no timing.
  std::shared_ptr<std::chrono::steady_clock::time_point> time = nullptr;
};

struct CUfunc_st {
  CUmodule module;
  const Entry* entry;
  int max_dynamic_shared_bytes = 48 << 10;
};

struct CUmod_st {
  CUcontext context;
  std::string image;
  std::map<std::string, CUfunc_st> functions;
  // Each queued launch holds a copy.
  std::shared_ptr<int> launches = std::make_shared<int>();
};

struct Memory {
  CUcontext context;
  size_t size;
  // Each queued command that uses it holds a copy.
  std::shared_ptr<int> uses = std::make_shared<int>();
  // For a mapping, the contexts whose devices cuMemSetAccess has named.
  std::set<CUcontext> granted = {};
};

constexpr int kDevices = 2;
constexpr size_t kDeviceBytes = size_t{1} << 30;

struct State {
  std::recursive_mutex lock;
  bool initialised = false;
  CUctx_st contexts[kDevices];
  std::set<const void*> handles;
  std::map<CUdeviceptr, Memory> device_memory, host_memory;
  // A mapping is device memory as well, once it has been given access.
  std::map<CUdeviceptr, Memory> reservations, mappings;
  std::vector<std::weak_ptr<Work>> all_work;
  long calls_until_failure = -1;
  CUresult failure = CUDA_ERROR_UNKNOWN;
  std::map<std::string, long, std::less<>> calls;
};

extern State& state;

// The calling thread's context, or null.
CUcontext current_context();
long setting(const char* name, long otherwise);
bool can_access_peer(CUdevice device, CUdevice peer);

// One driver call, from its checks to its return.
class Call {
 public:
  enum Kind {
    kAnyContext,
    kInContext,
    // Needs a context, but is never made to fail, since a caller can do nothing about that.
    kRelease,
  };
  Call(const char* name, Kind kind);

  CUresult result = CUDA_SUCCESS;

  void require(bool holds, const char* otherwise) const {
    if (!holds) misuse(name_, otherwise);
  }
  // A live object, of whatever context.
  template <class Handle> Handle live(Handle handle) const {
    require(state.handles.count(handle), "the handle is not live");
    return handle;
  }
  // A live object of the current context.
  template <class Handle> Handle own(Handle handle) const {
    require(live(handle)->context == current_context(), "the handle is not of the current context");
    return handle;
  }
  CUstream stream(CUstream handle) const;

 private:
  std::lock_guard<std::recursive_mutex> held_{state.lock};
  const char* name_;
};

#define ENTER(kind)                      \
  const Call call(__func__, Call::kind); \
  if (call.result != CUDA_SUCCESS) return call.result

template <class Object> Object* created(Object object) {
  auto* handle = new Object(std::move(object));
  state.handles.insert(handle);
  return handle;
}

template <class Object> CUresult destroyed(Object* handle) {
  state.handles.erase(handle);
  delete handle;
  return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, std::function<void()> command);
// The allocation that holds an address, or the map's end.
std::map<CUdeviceptr, Memory>::iterator containing(std::map<CUdeviceptr, Memory>& memory, CUdeviceptr address);
