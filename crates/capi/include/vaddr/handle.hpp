// The code that all handles share. Include <vaddr.hpp>.
#pragma once

#include <vaddr/pointer.hpp>

#include <memory>

namespace vaddr::detail {

// Calls a C function whose last parameter is its output.
template <class Out, class Function, class... Args>
Out output(Function function, Args... args) {
  Out out;
  check(function(args..., &out));
  return out;
}

template <class Raw, int (*Release)(Raw*)>
class shared_handle {
 public:
  // Empty: every call on it throws.
  shared_handle() noexcept = default;
  // Takes over a handle from the C interface.
  explicit shared_handle(Raw* raw) : raw_(raw, Release) {}

  Raw* raw() const noexcept { return raw_.get(); }
  explicit operator bool() const noexcept { return raw() != nullptr; }

 private:
  std::shared_ptr<Raw> raw_;
};

}  // namespace vaddr::detail
