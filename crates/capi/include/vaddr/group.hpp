// Collectives, over those of vaddr.h, which describes each. Include <vaddr.hpp>.
#pragma once

#include <vaddr/handle.hpp>

#include <memory>
#include <utility>
#include <vector>

namespace vaddr {

class stream;

enum class reduce : std::uint32_t { sum = VADDR_REDUCE_SUM, max = VADDR_REDUCE_MAX, min = VADDR_REDUCE_MIN, avg = VADDR_REDUCE_AVG };

namespace detail {

template <class P>
constexpr std::uint32_t reduced_type() noexcept {
  using T = element<P>;
  static_assert((std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8)) || is_half<T> || std::is_same_v<T, bf16>,
                "a group combines numbers of 32 or 64 bits, vaddr::f16 and vaddr::bf16");
  if (sizeof(T) == 2) return is_half<T> ? VADDR_TYPE_F16 : VADDR_TYPE_BF16;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? VADDR_TYPE_F32 : VADDR_TYPE_F64;
  if (std::is_signed_v<T>) return sizeof(T) == 4 ? VADDR_TYPE_I32 : VADDR_TYPE_I64;
  return sizeof(T) == 4 ? VADDR_TYPE_U32 : VADDR_TYPE_U64;
}

}  // namespace detail

// A group's calls for one thread's own buffer. Move it into that thread: once it is gone, the other members' calls fail and do
// not wait for it.
class member {
 public:
  // Takes over a handle from the C interface.
  explicit member(vaddr_member* raw) noexcept : raw_(raw, vaddr_member_destroy) {}

  vaddr_member* raw() const noexcept { return raw_.get(); }

  template <class P>
  void all_reduce(const P& pointer, std::uint64_t count, reduce op = reduce::sum) {
    check(vaddr_member_all_reduce(raw(), detail::destination(pointer), count, detail::reduced_type<P>(), static_cast<std::uint32_t>(op)));
  }
  template <class P>
  void reduce_scatter(const P& pointer, std::uint64_t count, reduce op = reduce::sum) {
    check(vaddr_member_reduce_scatter(raw(), detail::destination(pointer), count, detail::reduced_type<P>(), static_cast<std::uint32_t>(op)));
  }
  template <class P>
  void all_gather(const P& pointer, std::uint64_t count) {
    check(vaddr_member_all_gather(raw(), detail::destination(pointer), count, sizeof(detail::element<P>)));
  }
  template <class P>
  void broadcast(const P& pointer, std::uint64_t count, std::uint32_t root) {
    check(vaddr_member_broadcast(raw(), detail::destination(pointer), detail::bytes_of<detail::element<P>>(count), root));
  }

 private:
  std::unique_ptr<vaddr_member, int (*)(vaddr_member*)> raw_;
};

// Each call takes a vector with one pointer for each stream in this process.
class group : public detail::shared_handle<vaddr_group, vaddr_group_destroy> {
 public:
  group() noexcept = default;
  explicit group(const std::vector<stream>& streams) : group(streams, vaddr_group_create) {}
  // `create` is called as vaddr_group_create is.
  template <class Create>
  group(const std::vector<stream>& streams, Create create);

  // The number of members in all processes, and the rank of this process's first.
  std::size_t size() const noexcept { return size_; }
  std::uint32_t first_rank() const { return detail::output<std::uint32_t>(vaddr_group_first_rank, raw()); }
  // The first of a member's elements, and the one after its last.
  std::pair<std::uint64_t, std::uint64_t> share(std::uint32_t rank, std::uint64_t count) const {
    std::pair<std::uint64_t, std::uint64_t> ends{count, count};
    check(vaddr_group_share(raw(), rank, count, &ends.first));
    if (rank < size_) check(vaddr_group_share(raw(), rank + 1, count, &ends.second));
    return ends;
  }
  // One for each stream, in the order of the ranks.
  std::vector<member> members() const {
    std::vector<vaddr_member*> handles(streams_);
    std::vector<member> all;
    all.reserve(streams_);
    check(vaddr_group_members(raw(), handles.data()));
    for (vaddr_member* handle : handles) all.emplace_back(handle);
    return all;
  }

  template <class P>
  void all_reduce(const std::vector<P>& pointers, std::uint64_t count, reduce op = reduce::sum) const {
    check(vaddr_all_reduce(raw(), addresses(pointers).data(), count, detail::reduced_type<P>(), static_cast<std::uint32_t>(op)));
  }
  template <class P>
  void reduce_scatter(const std::vector<P>& pointers, std::uint64_t count, reduce op = reduce::sum) const {
    check(vaddr_reduce_scatter(raw(), addresses(pointers).data(), count, detail::reduced_type<P>(), static_cast<std::uint32_t>(op)));
  }
  template <class P>
  void all_gather(const std::vector<P>& pointers, std::uint64_t count) const {
    check(vaddr_all_gather(raw(), addresses(pointers).data(), count, sizeof(detail::element<P>)));
  }
  template <class P>
  void broadcast(const std::vector<P>& pointers, std::uint64_t count, std::uint32_t root) const {
    check(vaddr_broadcast(raw(), addresses(pointers).data(), detail::bytes_of<detail::element<P>>(count), root));
  }

 private:
  template <class P>
  std::vector<vaddr_t> addresses(const std::vector<P>& pointers) const {
    if (pointers.size() != streams_) {
      const char* const reason = "a collective needs one pointer for each stream";
      vaddr_group_decline(raw(), reason);
      throw error(VADDR_ERROR_INVALID_INPUT, reason);
    }
    std::vector<vaddr_t> all;
    for (const P& pointer : pointers) all.push_back(detail::destination(pointer));
    return all;
  }

  std::size_t streams_ = 0, size_ = 0;
};

}  // namespace vaddr
