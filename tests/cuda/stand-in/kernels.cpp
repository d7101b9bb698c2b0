// Runs kernels on the host. The threads of a block take turns, and change over at barriers.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>

#include "stand_in.hpp"

namespace {

// Where this library is, with its headers.
std::filesystem::path own_folder() {
  Dl_info info;
  dladdr(reinterpret_cast<void*>(&own_folder), &info);
  return std::filesystem::canonical(info.dli_fname).parent_path();
}

// `__shared__` means `static` on the host, which cannot follow `extern` or `static`.
std::string for_host(const std::string& source) {
  std::string text = source;
  for (size_t at; (at = text.find("static __shared__")) != text.npos;) text.replace(at, 17, "static");
  for (size_t at; (at = text.find("extern __shared__")) != text.npos;) {
    text.insert(text.find("[]", at) + 2, " asm(\"stand_in_dynamic_shared\")");
    text.replace(at, 17, "extern");
  }
    // The host's compiler refuses `const const`, and NVRTC has checked the qualifiers already.
  for (const char* pair : {"const __constant ", "const constant ", "constant const "}) {
    for (size_t at = text.find("#line 1"); (at = text.find(pair, at)) != text.npos;) {
      const size_t start = text.rfind("__", at) == at - 2 ? at - 2 : at;
      text.replace(start, at - start + strlen(pair), "const ");
    }
  }
  return text;
}

bool run(std::vector<std::string> words) {
  std::vector<char*> argv;
  for (auto& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  pid_t child;
  int status = 1;
  return posix_spawnp(&child, argv[0], nullptr, nullptr, argv.data(), environ) == 0 &&
         waitpid(child, &status, 0) == child && status == 0;
}

constexpr size_t kStackBytes = 64 << 10;

struct Fiber {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  bool ended;
};

// The driver's lock is held while a kernel runs.
ucontext_t scheduler;
Fiber* running;
const Entry* running_entry;
void** running_values;

void fiber_main() {
  running_entry->call(running_values);
  running->ended = true;
}

void barrier() {
  if (!running) misuse("cuLaunchKernel", "a thread met a barrier that the block's first did not");
  swapcontext(&running->context, &scheduler);
}

void start(Fiber& fiber) {
  getcontext(&fiber.context);
  fiber.context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  fiber.context.uc_link = &scheduler;
  fiber.ended = false;
  makecontext(&fiber.context, fiber_main, 0);
}

void run_block(Machine& machine) {
  static auto& fibers = *new std::vector<Fiber>(1024);
  const Dim3 size = machine.threads;
  const unsigned count = size.x * size.y * size.z;
  auto enter = [&](unsigned n) { machine.thread = {n % size.x, n / size.x % size.y, n / size.x / size.y}; };
  auto resume = [&](unsigned n) {
    enter(n);
    running = &fibers[n];
    swapcontext(&scheduler, &running->context);
    running = nullptr;
  };
  start(fibers[0]);
  resume(0);
  // Without barriers the rest need no stacks of their own.
  const bool has_barriers = !fibers[0].ended;
  for (unsigned n = 1; n < count; n++) {
    if (has_barriers) {
      start(fibers[n]);
      resume(n);
    } else {
      enter(n);
      running_entry->call(running_values);
    }
  }
  for (bool waiting = has_barriers; waiting;) {
    waiting = false;
    for (unsigned n = count; n-- > 0;) {
      if (!fibers[n].ended) resume(n);
      waiting |= !fibers[n].ended;
    }
  }
}

}  // namespace

const Entry* compile_for_host(const std::string& source, const std::string& expression) {
  const std::string text = for_host(source) + "\n\nextern \"C\" const Entry* stand_in_kernel() { return &StandIn<&" +
                           expression + ">::stand_in_entry; }\n";
  const auto folder = own_folder();
  const auto library = folder / "kernels" / (std::to_string(std::hash<std::string>()(text)) + ".so");
  if (!exists(library)) {
    const std::string scratch = library.string() + "." + std::to_string(getpid());
    std::ofstream(scratch + ".cpp") << text;
    if (!run({"c++", "-std=gnu++17", "-O1", "-w", "-fPIC", "-shared", "-Wl,-Bsymbolic", "-fno-gnu-unique", "-I.",
              "-include", folder / "device.hpp", scratch + ".cpp", "-o", scratch})) {
      misuse("cuModuleGetFunction", "the stand-in cannot run " + scratch + ".cpp");
    }
    std::filesystem::remove(scratch + ".cpp");
    std::filesystem::rename(scratch, library);
  }
  void* loaded = dlopen(library.c_str(), RTLD_NOW);
  if (!loaded) misuse("cuModuleGetFunction", dlerror());
  return reinterpret_cast<const Entry* (*)()>(dlsym(loaded, "stand_in_kernel"))();
}

bool run_grid(const Entry& entry, Dim3 blocks, Dim3 threads, size_t shared_bytes, void** values) {
  Machine& machine = *entry.machine;
  machine = {{}, {}, threads, blocks, barrier, false};
  running_entry = &entry;
  running_values = values;
  char *end = entry.dynamic_shared + shared_bytes, *guard_end = std::min(end + 64, entry.dynamic_shared + kMaxSharedBytes);
  for (unsigned z = 0; z < blocks.z; z++) {
    for (unsigned y = 0; y < blocks.y; y++) {
      for (unsigned x = 0; x < blocks.x; x++) {
        std::fill(entry.dynamic_shared, guard_end, '\x7f');
        machine.block = {x, y, z};
        run_block(machine);
        if (std::count(end, guard_end, '\x7f') != guard_end - end) misuse("cuLaunchKernel", "shared memory was overrun");
      }
    }
  }
  return !machine.trapped;
}
