// The C++ layer, on the device that its argument names.
#include <algorithm>
#include <vaddr.hpp>

#include "expect.h"

#define THROWS(call, wanted, naming)                                                     \
  try {                                                                                  \
    call;                                                                                \
    EXPECT(!"an exception");                                                             \
  } catch (const vaddr::error& failure) {                                                \
    EXPECT(failure.status() == VADDR_ERROR_##wanted && strstr(failure.what(), naming)); \
  }

using floats = std::vector<float>;

static_assert(sizeof(vaddr::ptr<float>) == 8 && std::is_trivially_copyable_v<vaddr::ptr<float>>);
static_assert((vaddr::ptr<double>(64) + 3 - 1).addr() == 80 && vaddr::ptr<int>(8) - vaddr::ptr<int>(20) == -3);
static_assert((1 + vaddr::ptr<int>(8))++ >= --vaddr::ptr<int>(16) && vaddr::ptr<int>(8) <= vaddr::ptr<int>(8));
static_assert(std::is_convertible_v<float*, vaddr::ptr<const float>> && !std::is_convertible_v<const float*, vaddr::ptr<float>>);
static_assert(!std::is_convertible_v<vaddr::ptr<const int>, vaddr::ptr<int>> && !std::is_convertible_v<int*, vaddr::ptr<float>>);
static_assert(!std::is_copy_constructible_v<vaddr::allocation<int>> && std::is_nothrow_move_constructible_v<vaddr::allocation<int>>);

struct Shift {
  float by[3];
};

static vaddr::kernel axpy_kernel(const vaddr::device& device) {
  if (device.properties().kernels == VADDR_KERNELS_OPENCL_C) {
    return device.compile(R"(
      typedef struct { float by[3]; } Shift;
      kernel void axpy(int n, float a, global const float* x, global float* y, Shift s, local int* t) {
        int i = get_global_id(0);
        if (i < n) y[i] += (x ? a * x[i] : 0) + s.by[2];
      })", "", "axpy");
  }
  return device.host_kernel("axpy", [](const vaddr::grid&, int n, float a, const float* x, float* y, Shift s, vaddr::local_bytes) {
    for (int i = 0; i < n; ++i) y[i] += (x ? a * x[i] : 0) + s.by[2];
  });
}

static void test_launches(const vaddr::stream& stream) {
  const auto axpy = axpy_kernel(stream.device());
  const auto data = stream.upload(floats{0, 1, 2, 3, 4, 5});
  const auto scratch = vaddr::local<int>(4);
  const float* x = data.get();
  float* y = data.get();
  stream.launch(axpy, 2, 2, 10.0f, x + 1, y + 4, Shift{}, scratch);
  stream.launch(axpy, vaddr::grid(4).with_local(2), 1, 1.0f, data + 2, vaddr::writes(y, 1), Shift{}, scratch);
  stream.launch(axpy, {1, 1}, 1, 1.0f, nullptr, data + 3, Shift{{0, 0, 100}}, scratch);
  EXPECT(stream.read_vector(x, 6) == (floats{2, 1, 2, 103, 14, 25}));
  THROWS(stream.launch(axpy, 1, 1, 1.0, x, y, Shift{}, scratch), INVALID_INPUT, "float of 8 bytes")
  THROWS(stream.launch(axpy, 1, 1, 1, x, y, Shift{}, scratch), INVALID_INPUT, "found an integer")
  THROWS(stream.launch(axpy, 1, 1, 1.0f, vaddr::reads(x + 3, 4), y, Shift{}, scratch), OUT_OF_BOUNDS, "argument 2")
  THROWS(stream.launch(axpy, vaddr::grid(1).with_local(0), 1, 1.0f, x, y, Shift{}, scratch), INVALID_INPUT, "zero")
  try {
    stream.allocate<char>(1ull << 42);
    EXPECT(!"an exception");
  } catch (const vaddr::error& failure) {
    EXPECT(failure.shortage() && failure.shortage()->short_bytes + failure.shortage()->limit_bytes == 1ull << 42);
  }
  THROWS(vaddr::grid(64).with_local(8, 8), INVALID_INPUT, "more dimensions")
  THROWS(vaddr::grid(2, -1), INVALID_INPUT, "negative")
  THROWS(stream.launch(axpy, 1), INVALID_INPUT, "expected 6")
}

// Launches a kernel whose parameter points at Declared with each form of a pointer to Given.
template <class Declared, class Given>
static void expect_pointee(const vaddr::stream& stream, const std::string& type, const char* refusal) {
  const auto& device = stream.device();
  const auto kernel = device.properties().kernels == VADDR_KERNELS_HOST
                          ? device.host_kernel("takes", [](const vaddr::grid&, const Declared*) {})
                          : device.compile("kernel void takes(global const " + type + "* p) {}", "", "takes");
  const auto data = device.allocate<Given>(8, 64);
  const auto launch = [&](auto pointer) {
    // An empty grid is checked like any other, and runs nothing.
    if (!refusal) return stream.launch(kernel, 0, pointer);
    THROWS(stream.launch(kernel, 0, pointer), INVALID_INPUT, refusal)
  };
  launch(data.ptr());
  launch(static_cast<const Given*>(data.get()));
  launch(vaddr::ptr<Given>());
  launch(vaddr::reads(data.ptr(), 0));
  launch(vaddr::writes(data.get(), 8));
  launch(vaddr::overwrites(data.get(), 8));
  stream.launch(kernel, 0, data.ptr().template cast<Declared>());
  stream.launch(kernel, 0, static_cast<void*>(data.get()));
}

static void test_pointees(const vaddr::stream& stream) {
  expect_pointee<float, unsigned short>(stream, "float", "a float of 4 bytes, found one to an integer of 2 bytes");
  expect_pointee<float, int>(stream, "float", "found one to an integer of 4 bytes");
  expect_pointee<float, double>(stream, "float", "found one to a float of 8 bytes");
  expect_pointee<int, float>(stream, "int", "found one to a float of 4 bytes");
  expect_pointee<short, std::uint64_t>(stream, "short", "an integer of 2 bytes, found one to an integer of 8 bytes");
  expect_pointee<float, vaddr::f16>(stream, "float", "found one to a float of 2 bytes");
  expect_pointee<vaddr::f16, float>(stream, "half", "a float of 2 bytes, found one to a float of 4 bytes");
  expect_pointee<vaddr::f16, vaddr::bf16>(stream, "half", "found one to a bfloat");
  expect_pointee<vaddr::f16, unsigned short>(stream, "half", nullptr);
  expect_pointee<unsigned short, vaddr::bf16>(stream, "ushort", nullptr);
  expect_pointee<int, unsigned>(stream, "int", nullptr);
  expect_pointee<std::int64_t, unsigned long long>(stream, "long", nullptr);
  expect_pointee<float, char>(stream, "float", nullptr);
  expect_pointee<float, Shift>(stream, "float", nullptr);
  expect_pointee<char, float>(stream, "char", nullptr);
  expect_pointee<Shift, int>(stream, "float4", nullptr);
}

static void test_memory(const vaddr::stream& stream) {
  const auto& device = stream.device();
  const auto budget_bytes = device.stats().budget_bytes;
  device.set_budget(1 << 20);
  EXPECT(device.stats().budget_bytes == 1 << 20);
  device.set_budget(budget_bytes);

  auto first = device.allocate<float>(6, 256);
  device.set_label(first + 1, "first");
  stream.fill(first.get(), 1, 6);
  stream.set(first + 2, 7);
  stream.copy(first + 3, first.get() + 1, 2);
  EXPECT(first.size() == 6 && stream.get(first + 4) == 7 && device.range_of(first + 6).base == first.ptr().addr());
  THROWS(stream.fill(first.ptr(), 0, std::uint64_t{1} << 62), OUT_OF_BOUNDS, "\"first\"")
  THROWS(device.allocate<float>(std::uint64_t{1} << 62), TOO_LARGE, "too large")

  const auto buffer = device.create_host_buffer<float>(3);
  stream.read_async(buffer, first + 2, 3);
  buffer.wait();
  EXPECT(buffer.is_done() && floats(buffer.begin(), buffer.end()) == (floats{7, 1, 7}));
  stream.write_async(first.ptr(), buffer, 1);
  const auto other = vaddr::device("cpu").create_stream();
  const auto copy = other.allocate<float>(2);
  other.wait_for(stream.record());
  other.copy_from(copy.ptr(), stream, first.ptr(), 2);
  EXPECT(other.read_vector(copy.ptr(), 2) == (floats{7, 1}));
  other.copy_from_async(copy.ptr(), stream, first.ptr() + 1, 1);
  EXPECT(other.read_vector(copy.ptr(), 2) == (floats{1, 1}));
  EXPECT(stream.pin(first + 5, 1, vaddr::access::read).offset_elements() == stream.pin(first.get(), 1, vaddr::access::read).offset_elements() + 5);

  void* untyped = first.get();
  float host[2] = {3, 4};
  stream.write(untyped, host, sizeof host);
  stream.copy(static_cast<void*>(first.get() + 2), first.get(), sizeof host);
  stream.fill(untyped, 0, sizeof(float));
  stream.read(host, static_cast<const void*>(first.get() + 2), sizeof host);
  EXPECT(host[1] == 4 && stream.get(first.ptr()) == 0);
  if (device.properties().addressing == VADDR_ADDRESSING_PSEUDO) THROWS(stream.write(untyped, untyped, 4), INVALID_INPUT, "device address")
  const auto odd = stream.pin((first + 1).cast<Shift>(), 1, vaddr::access::read);
  EXPECT(odd.offset_bytes() % 64 == 4);
  device.free(nullptr);

  auto second = std::move(first);
  second = device.allocate<float>(1);
  EXPECT(first.size() == 0 && device.stats().live_bytes == 4);
  device.free(second.release());
  EXPECT(device.stats().live_allocations == 0 && device.compact() == 0);
  EXPECT(device.report().find("\"live_bytes\": 0") != std::string::npos);
}

static void test_ranges(const vaddr::stream& stream) {
  const auto flat = stream.device().reserve<float>(1 << 28);
  stream.device().set_region(flat + 100, 3, "y");
  stream.launch(axpy_kernel(stream.device()), 3, 3, 1.0f, nullptr, flat + 100, Shift{{0, 0, 7}}, vaddr::local<int>(4));
  stream.discard(flat + 101, 1);
  EXPECT(stream.read_vector(flat + 99, 5) == (floats{0, 7, 0, 7, 0}) && flat.size() == 1 << 28);
  THROWS(stream.device().set_region(flat + 102, 1), INVALID_INPUT, "\"y\"")
}

static void test_host_kernels() {
  const auto stream = vaddr::device("cpu").create_stream();
  const auto token = std::make_shared<int>();
  stream.launch(stream.device().host_kernel("thrower", [token](const vaddr::grid&) { throw std::runtime_error("no luck"); }), 1);
  THROWS(stream.sync(), EXECUTION, "kernel `thrower` failed: no luck")
  EXPECT(token.use_count() == 1);
  THROWS(vaddr::stream().sync(), INVALID_INPUT, "null")
  THROWS(vaddr::device("cpu,budget"), INVALID_INPUT, "option=value")
}

int main(int argc, char** argv) {
  EXPECT(argc == 2);
  const auto stream = vaddr::device(argv[1]).create_stream();
  test_launches(stream);
  test_memory(stream);
  test_pointees(stream);
  test_ranges(stream);
  test_host_kernels();
}
