// Errors and typed pointers. Include <vaddr.hpp>.
#pragma once

#include <vaddr.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <stdexcept>
#include <type_traits>

namespace vaddr {

// A failed call. status() is one of VADDR_ERROR_*.
class error : public std::runtime_error {
 public:
  error(int status, const char* message, std::optional<vaddr_shortage> shortage = {})
      : std::runtime_error(message), status_(status), shortage_(shortage) {}
  int status() const noexcept { return status_; }
  // The numbers of a shortage on the device.
  const std::optional<vaddr_shortage>& shortage() const noexcept { return shortage_; }

 private:
  int status_;
  std::optional<vaddr_shortage> shortage_;
};

// Throws if a C call failed.
inline void check(int status) {
  if (status == VADDR_OK) return;
  vaddr_shortage numbers;
  throw error(status, vaddr_last_error(), vaddr_last_shortage(&numbers) ? std::optional(numbers) : std::nullopt);
}

// The bits of a 16-bit float. A launch tells pointers to these from others, and a group combines them.
struct f16 {
  std::uint16_t bits;
};
struct bf16 {
  std::uint16_t bits;
};

namespace detail {

template <class T>
inline constexpr bool is_half = std::is_same_v<T, f16>;
#ifdef __FLT16_MAX__
__extension__ template <>
inline constexpr bool is_half<_Float16> = true;
#endif

}  // namespace detail

// A device address that steps by elements, and cannot be dereferenced by mistake. On 64-bit hosts
// get() gives the same address as a plain T*, and every call here takes either.
template <class T>
class ptr {
 public:
  constexpr ptr() noexcept = default;
  constexpr ptr(std::nullptr_t) noexcept {}
  constexpr explicit ptr(vaddr_t addr) noexcept : addr_(addr) {}

  template <class U, std::enable_if_t<std::is_same_v<const U, T>, int> = 0>
  constexpr ptr(ptr<U> other) noexcept : addr_(other.addr()) {}

  template <class U, std::enable_if_t<std::is_same_v<const U, const T> && std::is_convertible_v<U*, T*>, int> = 0>
  ptr(U* plain) noexcept : addr_(reinterpret_cast<std::uintptr_t>(plain)) {
    static_assert(sizeof(U*) == sizeof(vaddr_t), "a plain pointer is too narrow here; use vaddr::ptr");
  }

  T* get() const noexcept {
    static_assert(sizeof(T*) == sizeof(vaddr_t), "a plain pointer is too narrow here; use vaddr::ptr");
    return reinterpret_cast<T*>(static_cast<std::uintptr_t>(addr_));
  }

  constexpr vaddr_t addr() const noexcept { return addr_; }
  constexpr explicit operator bool() const noexcept { return addr_ != 0; }

  template <class U>
  constexpr ptr<U> cast() const noexcept {
    return ptr<U>(addr_);
  }

  constexpr ptr operator+(std::int64_t n) const noexcept { return ptr(addr_ + step(n)); }
  constexpr ptr operator-(std::int64_t n) const noexcept { return ptr(addr_ - step(n)); }
  constexpr ptr& operator+=(std::int64_t n) noexcept { return *this = *this + n; }
  constexpr ptr& operator-=(std::int64_t n) noexcept { return *this = *this - n; }
  constexpr ptr& operator++() noexcept { return *this += 1; }
  constexpr ptr& operator--() noexcept { return *this -= 1; }
  constexpr ptr operator++(int) noexcept { return ++*this - 1; }
  constexpr ptr operator--(int) noexcept { return --*this + 1; }

  friend constexpr ptr operator+(std::int64_t n, ptr p) noexcept { return p + n; }
  friend constexpr std::int64_t operator-(ptr a, ptr b) noexcept {
    return static_cast<std::int64_t>(a.addr_ - b.addr_) / static_cast<std::int64_t>(sizeof(T));
  }
  friend constexpr bool operator==(ptr a, ptr b) noexcept { return a.addr_ == b.addr_; }
  friend constexpr bool operator!=(ptr a, ptr b) noexcept { return a.addr_ != b.addr_; }
  friend constexpr bool operator<(ptr a, ptr b) noexcept { return a.addr_ < b.addr_; }
  friend constexpr bool operator>(ptr a, ptr b) noexcept { return b < a; }
  friend constexpr bool operator<=(ptr a, ptr b) noexcept { return !(b < a); }
  friend constexpr bool operator>=(ptr a, ptr b) noexcept { return !(a < b); }

 private:
  static constexpr vaddr_t step(std::int64_t n) noexcept { return static_cast<vaddr_t>(n) * sizeof(T); }

  vaddr_t addr_ = 0;
};

namespace detail {

template <class T>
ptr<T> as_ptr(ptr<T> typed) noexcept {
  return typed;
}

// A void* counts in bytes.
template <class T>
auto as_ptr(T* plain) noexcept {
  using byte = std::conditional_t<std::is_const_v<T>, const unsigned char, unsigned char>;
  using counted = std::conditional_t<std::is_void_v<T>, byte, T>;
  return ptr<counted>(static_cast<counted*>(plain));
}

inline ptr<unsigned char> as_ptr(std::nullptr_t) noexcept { return nullptr; }

template <class T>
T* element_of(ptr<T>);

// The type that a ptr<T> or a T* points at, with its const.
template <class P>
using pointee = std::remove_pointer_t<decltype(element_of(as_ptr(std::declval<P>())))>;

template <class P>
using element = std::remove_const_t<pointee<P>>;

// The host's side of a transfer: the same element, or anything beside a void*.
template <class P>
using host = std::conditional_t<std::is_void_v<std::remove_pointer_t<P>>, void, element<P>>;

template <class Dst, class Src>
constexpr bool can_copy = std::is_void_v<host<Dst>> || std::is_same_v<element<Dst>, element<Src>>;

// The product saturates, so that an overflow fails the call's bounds check.
template <class T>
constexpr std::uint64_t bytes_of(std::uint64_t count) noexcept {
  static_assert(std::is_trivially_copyable_v<T>, "device memory holds plain data");
  constexpr auto most = std::numeric_limits<std::uint64_t>::max();
  return count > most / sizeof(T) ? most : count * sizeof(T);
}

template <class P>
vaddr_t source(P pointer) noexcept {
  return as_ptr(pointer).addr();
}

template <class P>
vaddr_t destination(P pointer) noexcept {
  static_assert(!std::is_const_v<pointee<P>>, "cannot write through a pointer to const");
  return source(pointer);
}

}  // namespace detail
}  // namespace vaddr
