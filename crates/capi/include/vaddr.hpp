// vaddr for C++17, over vaddr.h, which describes each call. Failures are thrown as vaddr::error.
// Handles are shared: a copy names the same object, which is released with the last copy. Counts are
// in elements, or in bytes for a void*. Wherever a device pointer is taken, vaddr::ptr<T> and a plain
// T* both work.
#pragma once

#include <vaddr/arguments.hpp>
#include <vaddr/blas.hpp>
#include <vaddr/group.hpp>
#include <vaddr/handle.hpp>
#include <vaddr/pointer.hpp>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

namespace vaddr {

class kernel : public detail::shared_handle<vaddr_kernel, vaddr_kernel_destroy> {
 public:
  using shared_handle::shared_handle;
  // 0 if it has no known limit.
  std::uint64_t max_group_items() const { return detail::output<std::uint64_t>(vaddr_kernel_max_group_items, raw()); }
};

class event : public detail::shared_handle<vaddr_event, vaddr_event_destroy> {
 public:
  using shared_handle::shared_handle;
  bool is_done() const { return detail::output<int>(vaddr_event_is_done, raw()) != 0; }
  void wait() const { check(vaddr_event_wait(raw())); }
  // Waits for both events, which must be from record_timed().
  std::chrono::nanoseconds elapsed_since(const event& start) const {
    return std::chrono::nanoseconds(detail::output<std::uint64_t>(vaddr_event_elapsed, start.raw(), raw()));
  }
};

// A named part of a stream's work in a trace. It ends with its last copy.
class trace_span : public detail::shared_handle<vaddr_span, vaddr_span_end> {
 public:
  using shared_handle::shared_handle;
};

// The devices of all kinds that could be opened.
inline std::vector<vaddr_device_info> devices() {
  std::vector<vaddr_device_info> all(detail::output<std::uint32_t>(vaddr_device_count));
  for (std::uint32_t index = 0; index < all.size(); index++) check(vaddr_device_info_at(index, &all[index]));
  return all;
}

enum class access : std::uint32_t { read = VADDR_ARG_READ, write = VADDR_ARG_WRITE, read_write = VADDR_ARG_READ_WRITE };

// A range that foreign code may use, on queue(), while this lives.
template <class T>
class pinned {
 public:
  explicit pinned(vaddr_pin* raw) : pin_(raw), place_(detail::output<vaddr_place>(vaddr_pin_place, raw)) {}

  // As in buffer<cl_mem>() and queue<cl_command_queue>().
  template <class Handle = void*>
  Handle buffer() const noexcept {
    return static_cast<Handle>(place_.buffer);
  }
  template <class Handle = void*>
  Handle queue() const noexcept {
    return static_cast<Handle>(place_.queue);
  }
  std::uint64_t offset_bytes() const noexcept { return place_.offset; }
  // As BLAS libraries want it.
  std::size_t offset_elements() const {
    if (place_.offset % sizeof(T) != 0) throw error(VADDR_ERROR_MISALIGNED, "the offset is no whole number of elements");
    return static_cast<std::size_t>(place_.offset / sizeof(T));
  }

 private:
  detail::shared_handle<vaddr_pin, vaddr_pin_destroy> pin_;
  vaddr_place place_;
};

// Leave the elements of a transfer alone from its start until wait().
template <class T>
class host_buffer : public detail::shared_handle<vaddr_host_buffer, vaddr_host_buffer_destroy> {
 public:
  host_buffer() noexcept = default;
  host_buffer(vaddr_host_buffer* raw, std::size_t count) : shared_handle(raw), size_(count) {}

  T* data() const { return static_cast<T*>(detail::output<void*>(vaddr_host_buffer_data, raw())); }
  std::size_t size() const noexcept { return size_; }
  T* begin() const { return data(); }
  T* end() const { return data() + size_; }
  bool is_done() const { return detail::output<int>(vaddr_host_buffer_is_done, raw()) != 0; }
  void wait() const { check(vaddr_host_buffer_wait(raw())); }

 private:
  std::size_t size_ = 0;
};

template <class T>
class allocation;
class stream;

class device : public detail::shared_handle<vaddr_device, vaddr_device_close> {
 public:
  using shared_handle::shared_handle;
  device() noexcept = default;
  explicit device(const std::string& spec) : shared_handle(detail::output<vaddr_device*>(vaddr_device_open, spec.c_str())) {}

  static device adopt_opencl(void* context, void* device_id, const std::string& options = "") {
    return device(detail::output<vaddr_device*>(vaddr_device_adopt_opencl, context, device_id, options.c_str()));
  }

  vaddr_properties properties() const { return detail::output<vaddr_properties>(vaddr_device_properties, raw()); }
  vaddr_device_info info() const { return detail::output<vaddr_device_info>(vaddr_device_info_of, raw()); }
  void sync() const { check(vaddr_device_sync(raw())); }
  vaddr_stats stats() const { return detail::output<vaddr_stats>(vaddr_device_stats, raw()); }
  void reset_peaks() const { check(vaddr_device_reset_peaks(raw())); }
  void trim() const { check(vaddr_device_trim(raw())); }
  std::uint64_t compact(std::uint64_t most_bytes = UINT64_MAX) const {
    return detail::output<std::uint64_t>(vaddr_device_compact, raw(), most_bytes);
  }
  void set_budget(std::uint64_t budget_bytes) const { check(vaddr_device_set_budget(raw(), budget_bytes)); }
  std::string report() const {
    return std::unique_ptr<char, int (*)(char*)>(detail::output<char*>(vaddr_device_report, raw()), vaddr_string_destroy).get();
  }

  vaddr::stream create_stream() const;
  vaddr::stream adopt_stream(void* queue) const;

  template <class T>
  allocation<T> allocate(std::uint64_t count, std::uint64_t alignment = alignof(T)) const {
    return {*this, detail::output<vaddr_t>(vaddr_malloc_aligned, raw(), detail::bytes_of<T>(count), alignment)};
  }
  template <class T>
  allocation<T> reserve(std::uint64_t count) const {
    return {*this, detail::output<vaddr_t>(vaddr_reserve, raw(), detail::bytes_of<T>(count))};
  }
  template <class T>
  allocation<T> map_file(const std::string& path, std::uint64_t offset_bytes, std::uint64_t count) const {
    return {*this, detail::output<vaddr_t>(vaddr_map_file, raw(), path.c_str(), offset_bytes, detail::bytes_of<T>(count))};
  }
  // An empty label is none.
  template <class P>
  void set_region(P start, std::uint64_t count, const std::string& label = "") const {
    const auto bytes = detail::bytes_of<detail::element<P>>(count);
    check(vaddr_set_region(raw(), detail::source(start), bytes, label.empty() ? nullptr : label.c_str()));
  }
  template <class T>
  allocation<T> adopt_cl_mem(void* buffer) const {
    return {*this, detail::output<vaddr_t>(vaddr_adopt_cl_mem, raw(), buffer)};
  }
  template <class T>
  allocation<T> adopt_host(T* start, std::size_t count) const {
    return {*this, detail::output<vaddr_t>(vaddr_adopt_host, raw(), start, detail::bytes_of<T>(count))};
  }
  template <class T>
  allocation<T> adopt_cuda(T* start, std::size_t count) const {
    return {*this, detail::output<vaddr_t>(vaddr_adopt_cuda, raw(), detail::source(start), detail::bytes_of<T>(count))};
  }
  // Frees memory that allocation::release() gave up.
  template <class P>
  void free(P pointer) const {
    check(vaddr_free(raw(), detail::source(pointer)));
  }
  template <class P>
  vaddr_range range_of(P pointer) const {
    return detail::output<vaddr_range>(vaddr_range_of, raw(), detail::source(pointer));
  }
  // pointer - origin, which must lie in one allocation.
  template <class P, class Q>
  std::int64_t offset_from(P pointer, Q origin) const {
    static_assert(std::is_same_v<detail::element<P>, detail::element<Q>>, "the two pointers have different elements");
    const auto bytes = detail::output<std::int64_t>(vaddr_offset_from, raw(), detail::source(pointer), detail::source(origin));
    constexpr std::int64_t step = sizeof(detail::element<P>);
    if (bytes % step != 0) throw error(VADDR_ERROR_MISALIGNED, "the pointers are no whole number of elements apart");
    return bytes / step;
  }
  template <class P>
  void set_label(P pointer, const std::string& label) const {
    check(vaddr_set_label(raw(), detail::source(pointer), label.c_str()));
  }
  template <class T>
  host_buffer<T> create_host_buffer(std::size_t count) const {
    static_assert(alignof(T) <= 64, "a host buffer is aligned to 64 bytes");
    return {detail::output<vaddr_host_buffer*>(vaddr_host_buffer_create, raw(), detail::bytes_of<T>(count)), count};
  }

  kernel compile(const std::string& source, const std::string& options, const std::string& name) const {
    return kernel(detail::output<vaddr_kernel*>(vaddr_kernel_create, raw(), source.c_str(), options.c_str(), name.c_str()));
  }
  // `function` takes a const grid& and then numbers, structs, pointers or local_bytes.
  template <class Function>
  kernel host_kernel(const std::string& name, Function function) const {
    using adapted = decltype(detail::adapt(std::function(function)));
    auto user = std::make_unique<adapted>(adapted{std::move(function)});
    const auto count = static_cast<std::uint32_t>(adapted::params.size());
    auto* made = detail::output<vaddr_kernel*>(vaddr_kernel_create_host, raw(), name.c_str(), adapted::run, user.get(),
                                               adapted::release, count, adapted::params.data());
    user.release();
    return kernel(made);
  }
};

// Device memory with one owner, freed on destruction.
template <class T>
class allocation {
 public:
  allocation() noexcept = default;
  allocation(device owner, vaddr_t addr) noexcept : device_(std::move(owner)), ptr_(addr) {}
  allocation(allocation&& other) noexcept : device_(std::move(other.device_)), ptr_(other.release()) {}
  allocation& operator=(allocation other) noexcept {
    std::swap(device_, other.device_);
    std::swap(ptr_, other.ptr_);
    return *this;
  }
  ~allocation() {
    if (ptr_) vaddr_free(device_.raw(), ptr_.addr());
  }

  vaddr::ptr<T> ptr() const noexcept { return ptr_; }
  T* get() const noexcept { return ptr_.get(); }
  vaddr::ptr<T> operator+(std::int64_t n) const noexcept { return ptr_ + n; }
  std::uint64_t size() const { return ptr_ ? device_.range_of(ptr_).size / sizeof(T) : 0; }
  // The memory stays until device::free, or until the device closes.
  [[nodiscard]] vaddr::ptr<T> release() noexcept { return std::exchange(ptr_, nullptr); }

 private:
  device device_;
  vaddr::ptr<T> ptr_;
};

class stream : public detail::shared_handle<vaddr_stream, vaddr_stream_destroy>, public detail::blas_routines<stream> {
 public:
  stream() noexcept = default;
  stream(vaddr::device owner, vaddr_stream* raw) : shared_handle(raw), device_(std::move(owner)) {}

  const vaddr::device& device() const noexcept { return device_; }
  void* raw_queue() const { return detail::output<void*>(vaddr_stream_raw_queue, raw()); }
  void sync() const { check(vaddr_stream_sync(raw())); }
  event record() const { return event(detail::output<vaddr_event*>(vaddr_event_record, raw())); }
  event record_timed() const { return event(detail::output<vaddr_event*>(vaddr_event_record_timed, raw())); }
  [[nodiscard]] trace_span span(const std::string& name) const {
    return trace_span(detail::output<vaddr_span*>(vaddr_span_begin, raw(), name.c_str()));
  }
  void wait_for(const event& point) const { check(vaddr_stream_wait_for(raw(), point.raw())); }
  // `function` takes nothing. An exception that it throws is reported by the next sync.
  template <class Function>
  void call(Function function) const {
    auto user = std::make_unique<Function>(std::move(function));
    const auto run = [](void* given) noexcept {
      return detail::message_of([owned = std::unique_ptr<Function>(static_cast<Function*>(given))] { (*owned)(); });
    };
    check(vaddr_stream_call(raw(), run, user.get()));
    user.release();
  }

  template <class T>
  allocation<T> allocate(std::uint64_t count, std::uint64_t alignment = alignof(T)) const {
    return {device_, detail::output<vaddr_t>(vaddr_stream_malloc, raw(), detail::bytes_of<T>(count), alignment)};
  }
  template <class T>
  allocation<T> upload(const std::vector<T>& values) const {
    auto memory = allocate<T>(values.size());
    write(memory.ptr(), values.data(), values.size());
    return memory;
  }

  template <class P>
  void write(P dst, const detail::host<P>* src, std::size_t count) const {
    check(vaddr_write(raw(), detail::destination(dst), src, bytes<P>(count)));
  }
  template <class P>
  void read(detail::host<P>* dst, P src, std::size_t count) const {
    check(vaddr_read(raw(), dst, detail::source(src), bytes<P>(count)));
  }
  template <class P>
  std::vector<detail::element<P>> read_vector(P src, std::size_t count) const {
    std::vector<detail::element<P>> values(count);
    read(values.data(), src, count);
    return values;
  }
  template <class P>
  detail::element<P> get(P src) const {
    detail::element<P> value;
    read(&value, src, 1);
    return value;
  }
  template <class P>
  void set(P dst, const detail::element<P>& value) const {
    fill(dst, value, 1);
  }
  template <class P>
  void prefetch(P start) const {
    check(vaddr_prefetch(raw(), detail::source(start)));
  }
  template <class P>
  void discard(P start, std::uint64_t count) const {
    check(vaddr_discard(raw(), detail::destination(start), bytes<P>(count)));
  }
  template <class P>
  void fill(P dst, const detail::element<P>& value, std::uint64_t count) const {
    check(vaddr_fill(raw(), detail::destination(dst), &value, sizeof value, bytes<P>(count)));
  }
  template <class P, class Q>
  void copy(P dst, Q src, std::uint64_t count) const {
    copy_from(dst, *this, src, count);
  }
  template <class P, class Q>
  void copy_from(P dst, const stream& src_stream, Q src, std::uint64_t count) const {
    static_assert(detail::can_copy<P, Q>, "the two pointers have different elements");
    check(vaddr_copy_from(raw(), detail::destination(dst), src_stream.raw(), detail::source(src), bytes<P>(count)));
  }
  template <class P, class Q>
  void copy_from_async(P dst, const stream& src_stream, Q src, std::uint64_t count) const {
    static_assert(detail::can_copy<P, Q>, "the two pointers have different elements");
    check(vaddr_copy_from_async(raw(), detail::destination(dst), src_stream.raw(), detail::source(src), bytes<P>(count)));
  }
  template <class P>
  void write_async(P dst, const host_buffer<detail::element<P>>& src, std::size_t count) const {
    check(vaddr_write_async(raw(), detail::destination(dst), src.raw(), bytes<P>(count)));
  }
  template <class P>
  void read_async(const host_buffer<detail::element<P>>& dst, P src, std::size_t count) const {
    check(vaddr_read_async(raw(), dst.raw(), detail::source(src), bytes<P>(count)));
  }
  // These two take `count` elements from `first` on, and a buffer can be in several of them at once.
  template <class P>
  void write_async(P dst, const host_buffer<detail::element<P>>& src, std::size_t first, std::size_t count) const {
    check(vaddr_write_async_at(raw(), detail::destination(dst), src.raw(), bytes<P>(first), bytes<P>(count)));
  }
  template <class P>
  void read_async(const host_buffer<detail::element<P>>& dst, std::size_t first, P src, std::size_t count) const {
    check(vaddr_read_async_at(raw(), dst.raw(), bytes<P>(first), detail::source(src), bytes<P>(count)));
  }
  // As in CUDA, the pitches and the width of these three are in bytes.
  template <class P, class Q>
  void copy_2d(P dst, std::uint64_t dst_pitch, Q src, std::uint64_t src_pitch, std::uint64_t width, std::uint64_t height) const {
    static_assert(detail::can_copy<P, Q>, "the two pointers have different elements");
    check(vaddr_copy_2d(raw(), detail::destination(dst), dst_pitch, detail::source(src), src_pitch, width, height));
  }
  template <class P>
  void write_2d(P dst, std::uint64_t dst_pitch, const detail::host<P>* src, std::uint64_t src_pitch, std::uint64_t width,
                std::uint64_t height) const {
    check(vaddr_write_2d(raw(), detail::destination(dst), dst_pitch, src, src_pitch, width, height));
  }
  template <class P>
  void read_2d(detail::host<P>* dst, std::uint64_t dst_pitch, P src, std::uint64_t src_pitch, std::uint64_t width,
               std::uint64_t height) const {
    check(vaddr_read_2d(raw(), dst, dst_pitch, detail::source(src), src_pitch, width, height));
  }
  template <class P>
  [[nodiscard]] pinned<detail::element<P>> pin(P pointer, std::uint64_t count, access mode) const {
    const auto kind = static_cast<std::uint32_t>(mode);
    return pinned<detail::element<P>>(detail::output<vaddr_pin*>(vaddr_pin_create, raw(), detail::source(pointer), bytes<P>(count), kind));
  }

  // Takes numbers and structs of the kernel's exact types, pointers, nullptr, reads(), writes(), overwrites(),
  // local<T>() and handle{}, and after those indirect().
  template <class... Args>
  void launch(const kernel& function, const grid& shape, const Args&... args) const {
    // The staged values live until the end of this statement.
    submit(function, shape, detail::stage(args)...);
  }

 private:
  template <class P>
  static std::uint64_t bytes(std::uint64_t count) noexcept {
    return detail::bytes_of<detail::element<P>>(count);
  }

  template <class... Staged>
  void submit(const kernel& function, const grid& shape, const Staged&... staged) const {
    const auto queue = [&](const auto& args) {
      const auto count = static_cast<std::uint32_t>(args.size());
      check(vaddr_launch_offset(raw(), function.raw(), shape.dims(), shape.offset(), shape.global(), shape.local(), count, args.data()));
    };
    if constexpr ((std::is_same_v<Staged, std::vector<extent>> || ...)) {
      std::vector<vaddr_arg> args;
      (detail::append(args, staged), ...);
      queue(args);
    } else {
      queue(std::array<vaddr_arg, sizeof...(Staged)>{detail::describe(staged)...});
    }
  }

  vaddr::device device_;
};

template <class Create>
group::group(const std::vector<stream>& streams, Create create) : streams_(streams.size()) {
  std::vector<vaddr_stream*> handles;
  for (const stream& member : streams) handles.push_back(member.raw());
  const auto count = static_cast<std::uint32_t>(streams_);
  shared_handle::operator=(shared_handle(detail::output<vaddr_group*>(create, count, handles.data())));
  size_ = detail::output<std::uint32_t>(vaddr_group_size, raw());
}

inline stream device::create_stream() const { return {*this, detail::output<vaddr_stream*>(vaddr_stream_create, raw())}; }

inline stream device::adopt_stream(void* queue) const {
  return {*this, detail::output<vaddr_stream*>(vaddr_stream_adopt, raw(), queue)};
}

}  // namespace vaddr
