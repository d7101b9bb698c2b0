// Streams, events, modules and launches. Work runs only when something waits for it, and then only
// the work that it depends on.
#include <cstdio>
#include <cstring>

#include "state.hpp"

void Work::run_until(size_t count) {
  for (; done < count; done++) {
    const auto command = std::move(pending.front());
    pending.pop_front();
    if (context->fault == CUDA_SUCCESS || command.outlives_faults) command.run();
  }
}

namespace {
CUstream_st new_stream(CUcontext context) {
  auto work = std::make_shared<Work>(Work{context, {}});
  state.all_work.push_back(work);
  return {context, work};
}
}  // namespace

CUstream Call::stream(CUstream handle) const {
  if (handle && handle != CU_STREAM_LEGACY) return own(handle);
  CUstream& legacy = current_context()->legacy;
  return legacy ? legacy : legacy = new CUstream_st(new_stream(current_context()));
}

CUresult enqueue(CUstream stream, std::function<void()> command) {
  stream->work->pending.push_back({std::move(command)});
  stream->work->queued++;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  ENTER(kInContext);
  call.require(flags == CU_STREAM_NON_BLOCKING, "the stand-in has no blocking streams");
  *stream = created(new_stream(current_context()));
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  ENTER(kRelease);
  call.own(stream)->work->run_until(stream->work->queued);
  return destroyed(stream);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  ENTER(kInContext);
  *context = stream && stream != CU_STREAM_LEGACY ? call.live(stream)->context : current_context();
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER(kInContext);
  Work& work = *call.stream(stream)->work;
  work.run_until(work.queued);
  return work.context->fault;
}

CUresult cuCtxSynchronize() {
  ENTER(kRelease);
  std::erase_if(state.all_work, [](auto& work) { return work.expired(); });
  for (auto& weak : state.all_work) {
    if (auto work = weak.lock(); work && work->context == current_context()) work->run_until(work->queued);
  }
  return current_context()->fault;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  ENTER(kInContext);
  *event = created(CUevent_st{current_context(), nullptr});
  if (!(flags & CU_EVENT_DISABLE_TIMING)) (*event)->time = std::make_shared<std::chrono::steady_clock::time_point>();
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  ENTER(kRelease);
  return destroyed(call.own(event));
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER(kInContext);
  call.own(event)->work = call.stream(stream)->work;
  if (event->time) enqueue(call.stream(stream), [time = event->time] { *time = std::chrono::steady_clock::now(); });
  event->position = event->work->queued;
  return CUDA_SUCCESS;
}

// The header names a later version, which drivers before 12.8 lack.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* millis, CUevent start, CUevent end) {
  ENTER(kInContext);
  for (CUevent event : {start, end}) {
    call.require(call.own(event)->time && event->work, "the event has no timing, or was never recorded");
    if (event->work->done < event->position) return CUDA_ERROR_NOT_READY;
  }
  *millis = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return CUDA_SUCCESS;
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback function, void* user, unsigned flags) {
  ENTER(kInContext);
  call.require(flags == 0, "the flags must be 0");
  enqueue(call.stream(stream), [=, context = current_context()] { function(stream, context->fault, user); });
  call.stream(stream)->work->pending.back().outlives_faults = true;
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER(kInContext);
  call.require(call.live(event)->work != nullptr, "the event was never recorded");
  event->work->run_until(event->position);
  return event->context->fault;
}

// Polling gets the work done too, but not at once.
CUresult cuEventQuery(CUevent event) {
  ENTER(kInContext);
  call.require(call.live(event)->work != nullptr, "the event was never recorded");
  if (event->work->done < event->position && event->polls++ < 3) return CUDA_ERROR_NOT_READY;
  event->work->run_until(event->position);
  return event->context->fault;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  ENTER(kInContext);
  call.require(call.live(event)->work != nullptr, "the event was never recorded");
  return enqueue(call.stream(stream), [work = event->work, position = event->position] { work->run_until(position); });
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count, CUjit_option* options, void** values) {
  ENTER(kInContext);
  if (source_of(image).empty()) {
    call.require(count == 2 && options[0] == CU_JIT_ERROR_LOG_BUFFER, "the stand-in wants a log");
    snprintf(static_cast<char*>(values[0]), reinterpret_cast<size_t>(values[1]), "the stand-in cannot run PTX, line 1");
    return CUDA_ERROR_INVALID_PTX;
  }
  *module = created(CUmod_st{current_context(), {static_cast<const char*>(image), image_size(image)}, {}});
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER(kRelease);
  call.require(call.own(module)->launches.use_count() == 1, "a launch from the module is still queued");
  for (auto& [symbol, function] : module->functions) state.handles.erase(&function);
  return destroyed(module);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* symbol) {
  ENTER(kInContext);
  const char* image = call.own(module)->image.data();
  if (!has_kernel(image, symbol)) return CUDA_ERROR_NOT_FOUND;
  const CUfunc_st found{module, compile_for_host(source_of(image), expression_of(symbol))};
  *function = &module->functions.try_emplace(symbol, found).first->second;
  state.handles.insert(*function);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  ENTER(kInContext);
  call.own(call.live(function)->module);
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = 0; break;
    default: call.require(false, "the stand-in does not know that attribute");
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  ENTER(kInContext);
  call.require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "the stand-in does not know that attribute");
  call.require(value >= 0 && size_t(value) <= kMaxSharedBytes, "that is more than the device has");
  call.live(function)->max_dynamic_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height,
                        unsigned depth, unsigned shared_bytes, CUstream stream, void** values, void** extra) {
  ENTER(kInContext);
  const CUmodule module = call.own(call.live(function)->module);
  call.require(x && y && z && x < 1u << 31 && y < 1 << 16 && z < 1 << 16, "the grid is out of range");
  call.require(width && height && depth && depth <= 64 && size_t{width} * height * depth <= 1024, "the block is out of range");
  call.require(shared_bytes <= unsigned(function->max_dynamic_shared_bytes), "that is too much shared memory");
  call.require(!extra, "the stand-in takes no packed arguments");
  const Entry* entry = function->entry;
  std::vector<std::vector<char>> copies;
  std::vector<std::shared_ptr<int>> held{module->launches};
  for (unsigned index = 0; index < entry->params; index++) {
    const char* value = static_cast<const char*>(values[index]);
    copies.emplace_back(value, value + entry->sizes[index]);
    CUdeviceptr address = 0;
    if (entry->sizes[index] == sizeof address) memcpy(&address, value, sizeof address);
    const auto memory = containing(state.device_memory, address);
    if (memory == state.device_memory.end()) continue;
    call.require(memory->second.context == current_context(), "an argument is another device's memory");
    held.push_back(memory->second.uses);
  }
  return enqueue(call.stream(stream), [=, context = current_context(), held = std::move(held)]() mutable {
    std::vector<void*> pointers;
    for (auto& copy : copies) pointers.push_back(copy.data());
    if (!run_grid(*entry, {x, y, z}, {width, height, depth}, shared_bytes, pointers.data())) {
      context->fault = CUDA_ERROR_LAUNCH_FAILED;
    }
  });
}
