// Ends the process with work still queued: exit SPEC static|atexit|never|thread [MILLISECONDS before main returns]
#include <random>
#include <string>
#include <thread>
#include <vaddr.hpp>

#include "expect.h"

struct Runtime {
  vaddr::stream stream;
  vaddr::kernel kernel;
  vaddr::allocation<int> data;
  vaddr::host_buffer<int> buffer;

  // A runtime's destructor often still syncs, reads, and meets errors.
  ~Runtime() {
    EXPECT(!stream || (stream.get(data + 1) == 50 && vaddr_stream_sync(nullptr) != 0 && vaddr_last_error()[0]));
  }
};

// Constructed before the driver is loaded, and so destroyed after the driver's own statics.
static Runtime early;
static Runtime* on_heap;

static void start(Runtime& runtime, const char* spec) {
  const vaddr::device device(spec);
  // A source that is new to the driver's cache, so that it is still compiling when main returns.
  const auto source = "kernel void add(global int* p) { p[get_global_id(0)] += 1 + 0 * " + std::to_string(std::random_device()()) + "; }";
  const auto add = [](const vaddr::grid& grid, int* p) {
    for (std::size_t i = 0; i < grid.items(); ++i) ++p[i];
  };
  runtime.kernel = device.properties().kernels == VADDR_KERNELS_HOST ? device.host_kernel("add", add) : device.compile(source, "", "add");
  runtime.stream = device.create_stream();
  runtime.data = device.allocate<int>(1 << 16);
  runtime.buffer = device.create_host_buffer<int>(8);
  runtime.stream.fill(runtime.data.ptr(), 0, 1 << 16);
  for (int i = 0; i < 50; ++i) runtime.stream.launch(runtime.kernel, (1 << 16) - 1, runtime.data + 1);
  runtime.stream.read_async(runtime.buffer, runtime.data.ptr(), 8);
}

int main(int argc, char** argv) {
  EXPECT(argc >= 3);
  const std::string how = argv[2];
  if (how == "atexit") std::atexit([] { delete on_heap; });
  Runtime& runtime = how == "static" || how == "thread" ? early : *(on_heap = new Runtime);
  if (how == "thread") {
    std::thread(start, std::ref(runtime), argv[1]).join();
  } else {
    start(runtime, argv[1]);
  }
  if (argc > 3) std::this_thread::sleep_for(std::chrono::milliseconds(std::stoi(argv[3])));
}
