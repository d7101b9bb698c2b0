// Grids, kernel arguments, and C++ functions as kernels. Include <vaddr.hpp>.
#pragma once

#include <vaddr/pointer.hpp>

#include <array>
#include <cstring>
#include <functional>
#include <new>
#include <string>
#include <utility>
#include <vector>

namespace vaddr {

// The work-items of a launch in all, not CUDA's number of blocks.
class grid {
 public:
  // One to three integers of any type.
  template <class... Sizes, std::enable_if_t<(std::is_integral_v<Sizes> && ...) && sizeof...(Sizes) - 1 < 3, int> = 0>
  grid(Sizes... sizes) : shape_{sizeof...(Sizes), {1, 1, 1}, {}} {
    std::size_t* next = shape_.global;
    ((*next++ = checked(sizes)), ...);
  }
  explicit grid(const vaddr_grid& shape) noexcept : shape_(shape), has_local_(shape.local[0] != 0) {}

  grid with_local(std::size_t x, std::size_t y = 1, std::size_t z = 1) const {
    if ((dims() < 2 && y != 1) || (dims() < 3 && z != 1)) {
      throw error(VADDR_ERROR_INVALID_INPUT, "the local size has more dimensions than the grid");
    }
    grid result = *this;
    result.shape_.local[0] = x, result.shape_.local[1] = y, result.shape_.local[2] = z;
    result.has_local_ = true;
    return result;
  }
  // Sets the first work-item's global id.
  grid with_offset(std::size_t x, std::size_t y = 0, std::size_t z = 0) const {
    if ((dims() < 2 && y != 0) || (dims() < 3 && z != 0)) {
      throw error(VADDR_ERROR_INVALID_INPUT, "the offset has more dimensions than the grid");
    }
    grid result = *this;
    result.offset_ = {x, y, z};
    return result;
  }

  std::uint32_t dims() const noexcept { return shape_.dims; }
  const std::size_t* global() const noexcept { return shape_.global; }
  const std::size_t* offset() const noexcept { return offset_.data(); }
  // Null if the driver chooses.
  const std::size_t* local() const noexcept { return has_local_ ? shape_.local : nullptr; }
  std::size_t items() const noexcept { return shape_.global[0] * shape_.global[1] * shape_.global[2]; }

 private:
  template <class Size>
  static std::size_t checked(Size size) {
    if constexpr (std::is_signed_v<Size>) {
      if (size < 0) throw error(VADDR_ERROR_INVALID_INPUT, "a grid size is negative");
    }
    return static_cast<std::size_t>(size);
  }

  vaddr_grid shape_;
  bool has_local_ = false;
  std::array<std::size_t, 3> offset_{};
};

// __local memory, as an argument and as a host function's parameter.
struct local_bytes {
  std::size_t size;
};

template <class T>
local_bytes local(std::size_t count) noexcept {
  constexpr auto most = std::numeric_limits<std::size_t>::max();
  return {count > most / sizeof(T) ? most : count * sizeof(T)};
}

// An image or a sampler.
struct handle {
  void* raw;
};

// A pointer argument whose extent the launch checks.
struct extent {
  vaddr_t addr;
  std::uint64_t bytes;
  std::uint32_t access;
  // One of VADDR_POINTEE_*, or 0 for a pointer that fits any parameter.
  std::uint32_t pointee = 0;
};

namespace detail {

// Only plain numbers are checked. Bytes, enums, vectors and structs may stand for anything.
template <class T>
constexpr std::uint32_t pointee_kind() noexcept {
  using plain = std::remove_cv_t<T>;
  if constexpr (std::is_integral_v<plain>) {
    if (sizeof(T) == 2) return VADDR_POINTEE_I16;
    if (sizeof(T) == 4) return VADDR_POINTEE_I32;
    if (sizeof(T) == 8) return VADDR_POINTEE_I64;
  }
  if (std::is_same_v<plain, float>) return VADDR_POINTEE_F32;
  if (std::is_same_v<plain, double>) return VADDR_POINTEE_F64;
  if (is_half<plain>) return VADDR_POINTEE_F16;
  if (std::is_same_v<plain, bf16>) return VADDR_POINTEE_BF16;
  return 0;
}

}  // namespace detail

template <class P>
extent reads(P pointer, std::uint64_t count) noexcept {
  using T = detail::element<P>;
  return {detail::source(pointer), detail::bytes_of<T>(count), VADDR_ARG_READ, detail::pointee_kind<T>()};
}

template <class P>
extent writes(P pointer, std::uint64_t count) noexcept {
  using T = detail::element<P>;
  return {detail::destination(pointer), detail::bytes_of<T>(count), VADDR_ARG_READ_WRITE, detail::pointee_kind<T>()};
}

// The kernel writes all of these elements, and reads none that it has not written. See VADDR_ARG_OVERWRITE.
template <class P>
extent overwrites(P pointer, std::uint64_t count) noexcept {
  extent marked = writes(pointer, count);
  if (count > 0) marked.access = VADDR_ARG_OVERWRITE;
  return marked;
}

namespace detail {

template <class T>
constexpr std::uint32_t value_kind() noexcept {
  static_assert(std::is_trivially_copyable_v<T>, "a kernel takes plain data; pass an allocation's ptr()");
  if constexpr (std::is_floating_point_v<T>) return VADDR_ARG_FLOAT;
  return std::is_integral_v<T> || std::is_enum_v<T> ? VADDR_ARG_INTEGER : VADDR_ARG_SCALAR;
}

// Every kind of pointer becomes an extent, which holds the vaddr_t that the C argument points at.
template <class T>
extent stage(ptr<T> typed) noexcept {
  return {typed.addr(), 0, VADDR_ARG_POINTER, pointee_kind<T>()};
}

inline extent stage(std::nullptr_t) noexcept { return {0, 0, VADDR_ARG_POINTER}; }

template <class T>
decltype(auto) stage(const T& other) noexcept {
  static_assert(!std::is_array_v<T>, "a host array is no kernel argument");
  if constexpr (std::is_pointer_v<T>) {
    return stage(as_ptr(other));
  } else {
    return (other);
  }
}

inline vaddr_arg describe(const extent& pointer) noexcept {
  return {&pointer.addr, sizeof pointer.addr, pointer.access | pointer.pointee, pointer.bytes};
}

inline vaddr_arg describe(const local_bytes& memory) noexcept { return {nullptr, memory.size, VADDR_ARG_LOCAL, 0}; }

inline vaddr_arg describe(const handle& object) noexcept { return {&object.raw, sizeof object.raw, VADDR_ARG_HANDLE, 0}; }

template <class T>
vaddr_arg describe(const T& value) noexcept {
  return {&value, sizeof value, value_kind<T>(), 0};
}

template <class Staged>
void append(std::vector<vaddr_arg>& args, const Staged& one) {
  args.push_back(describe(one));
}

inline void append(std::vector<vaddr_arg>& args, const std::vector<extent>& list) {
  for (const extent& pointer : list) append(args, pointer);
}

template <class T>
constexpr vaddr_param param_of() noexcept {
  if constexpr (std::is_pointer_v<T>) {
    using target = std::remove_pointer_t<T>;
    constexpr std::uint32_t access = std::is_const_v<target> ? VADDR_ARG_READ : VADDR_ARG_READ_WRITE;
    return {access | pointee_kind<target>(), alignof(std::conditional_t<std::is_void_v<target>, char, target>)};
  } else if constexpr (std::is_same_v<T, local_bytes>) {
    return {VADDR_ARG_LOCAL, 0};
  } else {
    return {value_kind<T>(), sizeof(T)};
  }
}

template <class T>
T load(const void* bytes) noexcept {
  alignas(T) unsigned char value[sizeof(T)];
  std::memcpy(value, bytes, sizeof value);
  return *std::launder(reinterpret_cast<T*>(value));
}

// Null, or the message of the exception that `code` throws.
template <class Code>
const char* message_of(Code code) noexcept {
  // The message must outlive the exception.
  thread_local std::array<char, 512> message;
  try {
    code();
    return nullptr;
  } catch (const std::exception& failure) {
    message.fill(0);
    return std::strncpy(message.data(), failure.what(), message.size() - 1);
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

// Adapts a function of a grid and typed parameters to vaddr_kernel_create_host.
template <class... Params>
struct host_function {
  std::function<void(const grid&, Params...)> function;

  static constexpr std::array<vaddr_param, sizeof...(Params)> params{param_of<std::decay_t<Params>>()...};

  static const char* run(void* user, const vaddr_grid* shape, const void* const* args) noexcept {
    return message_of([&] {
      std::size_t first[3];
      check(vaddr_grid_offset(shape, first));
      const grid whole = grid(*shape).with_offset(first[0], first[1], first[2]);
      static_cast<host_function*>(user)->call(whole, args, std::index_sequence_for<Params...>());
    });
  }

  static void release(void* user) noexcept { delete static_cast<host_function*>(user); }

  template <std::size_t... Index>
  void call(const grid& shape, [[maybe_unused]] const void* const* args, std::index_sequence<Index...>) {
    function(shape, load<std::decay_t<Params>>(args[Index])...);
  }
};

template <class... Params>
host_function<Params...> adapt(std::function<void(const grid&, Params...)> function) {
  return {std::move(function)};
}

}  // namespace detail

// Memory that a kernel reaches through a stored pointer: a pointer, or the result of reads() or writes(). Any number
// of these, or vectors of them, may follow the kernel's own arguments. They are not passed, but order the launch.
template <class P>
extent indirect(const P& pointer) noexcept {
  extent named = detail::stage(pointer);
  if constexpr (!std::is_same_v<P, extent>) {
    if (std::is_const_v<detail::pointee<P>>) named.access = VADDR_ARG_READ;
  }
  named.access |= VADDR_ARG_INDIRECT;
  return named;
}

}  // namespace vaddr
