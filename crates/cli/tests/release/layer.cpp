// Uses every public name of the released C++ layer, with its type. It is compiled and never run.
// Do not edit it to make a change compile.
#include <vaddr.hpp>

// Evaluating the expression instantiates the templates behind it.
#define IS(type, ...)                                          \
  static_assert(std::is_same_v<decltype(__VA_ARGS__), type>); \
  (void)(__VA_ARGS__)

using namespace vaddr;
using std::size_t, std::uint32_t, std::uint64_t;

void errors(const error& failure) {
  IS(int, error(VADDR_OK, "").status());
  IS(const char*, static_cast<const std::runtime_error&>(failure).what());
  IS(void, check(VADDR_OK));
}

void pointers(ptr<float> p, float* plain) {
  static_assert(sizeof p == 8 && std::is_trivially_copyable_v<ptr<float>> && (ptr<int>(8) + 1).addr() == 12);
  for (ptr<const float> each : {ptr<const float>(), ptr<const float>(nullptr)}) each = p, each = plain;
  IS(float*, p.get());
  IS(vaddr_t, p.addr());
  IS(bool, static_cast<bool>(p));
  IS(ptr<int>, p.cast<int>());
  IS(ptr<float>, 1 + (p + 1) - 1);
  IS(ptr<float>&, ++--((p += 1) -= 1));
  IS(ptr<float>, (p++)--);
  IS(std::int64_t, p - p);
  IS(bool, p == p && p != p && p < p && p > p && p <= p && p >= p);
}

void arguments(ptr<float> p, vaddr_grid shape) {
  const grid items = {1, 2u, size_t{3}};
  IS(grid, grid(shape).with_local(1).with_local(1, 1).with_local(1, 1, 1));
  IS(uint32_t, items.dims());
  IS(const size_t*, items.global());
  IS(const size_t*, items.local());
  IS(size_t, items.items());
  IS(local_bytes, local<int>(1));
  IS(size_t, local_bytes{1}.size);
  IS(void*, handle{nullptr}.raw);
  IS(extent, reads(p, 1));
  IS(extent, writes(p.get(), 1));
  IS(vaddr_t, extent{0, 0, VADDR_ARG_READ}.addr);
  IS(uint64_t, extent{}.bytes);
  IS(uint32_t, extent{}.access);
}

template <class Handle, class Raw>
void handles(Handle shared, Raw* raw) {
  shared = Handle();
  IS(bool, static_cast<bool>(shared) && shared.raw() == raw);
}

void devices(const device& on, float* plain, vaddr_device* raw) {
  handles(device(raw), raw);
  IS(device, device(std::string("cpu")));
  IS(device, device::adopt_opencl(plain, plain), device::adopt_opencl(plain, plain, "pool=off"));
  IS(vaddr_properties, on.properties());
  IS(vaddr_stats, on.stats());
  IS(void, on.trim());
  IS(uint64_t, on.compact(on.compact()));
  IS(std::string, on.report());
  IS(stream, on.create_stream());
  IS(stream, on.adopt_stream(plain));
  IS(allocation<int>, on.allocate<int>(1), on.allocate<int>(1, 64));
  IS(allocation<int>, on.adopt_cl_mem<int>(plain));
  IS(allocation<float>, on.adopt_host(plain, 1));
  IS(allocation<float>, on.adopt_cuda(plain, 1));
  IS(void, on.free(plain), on.free(nullptr), on.set_label(plain, "label"));
  IS(vaddr_range, on.range_of(plain));
  IS(host_buffer<int>, on.create_host_buffer<int>(1));
  IS(kernel, on.compile("source", "options", "name"));
  IS(kernel, on.host_kernel("name", std::function<void(const grid&, int, float, const float*, void*, vaddr_range, local_bytes)>()));
}

void owners(allocation<float> memory, const device& on, vaddr_kernel* function, vaddr_event* point, vaddr_host_buffer* raw) {
  memory = allocation<float>();
  memory = allocation<float>(on, vaddr_t{});
  IS(ptr<float>, memory.ptr());
  IS(float*, memory.get());
  IS(ptr<float>, memory + 1);
  IS(uint64_t, memory.size());
  IS(ptr<float>, memory.release());
  handles(kernel(function), function);
  handles(event(point), point);
  IS(bool, event().is_done());
  IS(void, event().wait());
  const host_buffer<int> buffer(raw, 1);
  handles(buffer, raw);
  IS(int*, buffer.data() + (buffer.end() - buffer.begin()));
  IS(size_t, buffer.size());
  IS(bool, buffer.is_done());
  IS(void, buffer.wait());
}

// P is a vaddr::ptr<float> or a float*.
template <class P>
void streams(const stream& queue, P p, float* host, const host_buffer<float>& buffer, vaddr_stream* raw, vaddr_pin* pin) {
  handles(stream(queue.device(), raw), raw);
  IS(const device&, queue.device());
  IS(void*, queue.raw_queue());
  IS(event, queue.record());
  IS(void, queue.sync(), queue.wait_for(event()), queue.prefetch(p));
  IS(allocation<int>, queue.allocate<int>(1), queue.allocate<int>(1, 64));
  IS(allocation<int>, queue.upload(std::vector<int>()));
  IS(void, queue.write(p, host, 1), queue.read(host, p, 1), queue.set(p, 1), queue.fill(p, 1, 1));
  IS(void, queue.write(static_cast<void*>(host), &pin, 1), queue.copy(static_cast<void*>(host), p, 1));
  IS(std::vector<float>, queue.read_vector(p, 1));
  IS(float, queue.get(p));
  IS(void, queue.copy(p, p, 1), queue.copy_from(p, queue, p, 1));
  IS(void, queue.write_async(p, buffer, 1), queue.read_async(buffer, p, 1));
  for (const vaddr::access mode : {access::read, access::write, access::read_write}) {
    IS(pinned<float>, queue.pin(p, 1, mode));
  }
  const pinned<float> place(pin);
  IS(void*, place.buffer(), place.queue());
  IS(int*, place.buffer<int*>(), place.queue<int*>());
  IS(uint64_t, place.offset_bytes());
  IS(size_t, place.offset_elements());
  IS(void, queue.launch(kernel(), 1, 1, 1.0f, vaddr_range{}, p, nullptr, reads(p, 1), local<int>(1), handle{}));
}

template void streams(const stream&, ptr<float>, float*, const host_buffer<float>&, vaddr_stream*, vaddr_pin*);
template void streams(const stream&, float*, float*, const host_buffer<float>&, vaddr_stream*, vaddr_pin*);
