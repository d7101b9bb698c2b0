// vaddr_range_of beside a mutex-guarded std::map, for random interior addresses of 10,000 live
// allocations on the first OpenCL device. The two take turns, and the ratio is the median of the turns.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <vaddr.hpp>

constexpr std::size_t kLive = 10000, kLookups = 1 << 19, kTurns = 41;

int main() {
  // As in any runtime that needs the mutex: glibc skips the atomics until a thread has been made.
  std::thread([] {}).join();
  const vaddr::device device("opencl");
  std::mt19937_64 random(1);
  std::vector<vaddr::allocation<char>> live;
  std::map<vaddr_t, std::uint64_t> sizes;
  std::mutex mutex;
  for (std::size_t i = 0; i < kLive; ++i) {
    live.push_back(device.allocate<char>(16 + random() % 4080));
    sizes[live.back().ptr().addr()] = live.back().size();
  }
  std::vector<vaddr_t> addresses(kLookups);
  for (auto& addr : addresses) {
    const auto& picked = live[random() % kLive];
    addr = picked.ptr().addr() + random() % picked.size();
  }

  // Returns nanoseconds for each lookup, and a sum of the results.
  const auto measure = [&](auto lookup) {
    std::uint64_t sum = 0;
    const auto start = std::chrono::steady_clock::now();
    for (const vaddr_t addr : addresses) {
      const vaddr_range range = lookup(addr);
      sum += range.base ^ range.size;
    }
    return std::pair(std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / kLookups, sum);
  };
  std::vector<double> ours, theirs, ratios;
  for (std::size_t turn = 0; turn < kTurns; ++turn) {
    const auto [own_time, own_sum] = measure([&](vaddr_t addr) { return device.range_of(vaddr::ptr<char>(addr)); });
    const auto [map_time, map_sum] = measure([&](vaddr_t addr) {
      const std::lock_guard lock(mutex);
      const auto found = std::prev(sizes.upper_bound(addr));
      return vaddr_range{found->first, found->second};
    });
    if (own_sum != map_sum) return std::fputs("the lookups disagree\n", stderr), 1;
    ours.push_back(own_time);
    theirs.push_back(map_time);
    ratios.push_back(map_time / own_time);
  }
  for (auto* values : {&ours, &theirs, &ratios}) std::sort(values->begin(), values->end());
  std::printf("| `vaddr_range_of` from C++, %zu live | %.1f | `std::map` under a mutex | %.1f | %.2f× the rate (%.2f to %.2f) | at least 5: %s |\n",
              kLive, ours[kTurns / 2], theirs[kTurns / 2], ratios[kTurns / 2], ratios[kTurns / 10], ratios[kTurns * 9 / 10],
              ratios[kTurns / 2] >= 5 ? "met" : "MISSED");
}
