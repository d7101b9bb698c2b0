// The calls that a ported runtime needs beside memory and BLAS, through the C++ layer. The argument is a device spec.
#include <unistd.h>
#include <vaddr.hpp>

#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

#include "expect.h"

namespace {

const char* const kSource = R"(
kernel void number(global int *out) { out[get_global_id(0)] = get_global_id(0); }
kernel void bump(global const ulong *table) { *(global int *)table[get_global_id(0)] += 1; })";

template <class Code>
bool fails(int status, const char* naming, Code code) {
  try {
    code();
  } catch (const vaddr::error& failure) {
    return failure.status() == status && std::strstr(failure.what(), naming);
  }
  return false;
}

bool is_host(const vaddr::stream& stream) { return stream.device().info().kernels == VADDR_KERNELS_HOST; }

void lists_devices(const vaddr::device& device, const std::string& spec) {
  const vaddr_device_info own = device.info();
  EXPECT(own.spec == spec && own.alignment == device.properties().alignment);
  int found = 0;
  for (const vaddr_device_info& listed : vaddr::devices()) {
    if (listed.spec != spec.substr(0, spec.find(',')) + ":0") continue;
    found++;
    EXPECT(!std::strcmp(listed.name, own.name) && !std::strcmp(listed.driver, own.driver) && *listed.driver);
    EXPECT(listed.kernels == own.kernels && listed.max_group_items == own.max_group_items);
    EXPECT(own.kernels == VADDR_KERNELS_HOST || (listed.memory_bytes && listed.compute_units && listed.max_group_sizes[2]));
  }
  vaddr_device_info beyond;
  EXPECT(found == 1 && vaddr_device_info_at(vaddr::devices().size(), &beyond) == VADDR_ERROR_NO_DEVICE);
}

void copies_rows(const vaddr::stream& stream) {
  const int matrix[3][4] = {{1, 2, 3, 4}, {5, 6, 7, 8}, {9, 10, 11, 12}};
  auto wide = stream.upload(std::vector<int>(15)), narrow = stream.upload(std::vector<int>(4));
  stream.write_2d(wide + 1, 20, &matrix[0][1], 16, 12, 3);
  stream.copy_2d(narrow.ptr(), 8, wide + 7, 20, 8, 2);
  EXPECT(stream.read_vector(narrow.ptr(), 4) == (std::vector{7, 8, 11, 12}));
  std::vector<int> column(5, -1);
  stream.read_2d(column.data(), 8, wide + 1, 20, 4, 3);
  EXPECT(column == (std::vector{2, -1, 6, -1, 10}));
  EXPECT(fails(VADDR_ERROR_OUT_OF_BOUNDS, "destination", [&] { stream.copy_2d(narrow.ptr(), 8, wide.ptr(), 20, 8, 3); }));
  EXPECT(fails(VADDR_ERROR_INVALID_INPUT, "src", [&] { stream.write_2d(narrow.ptr(), 8, matrix[0], UINT64_MAX, 8, 2); }));
  EXPECT(stream.read_vector(narrow.ptr(), 4) == (std::vector{7, 8, 11, 12}));
}

void transfers_parts_at_once(const vaddr::stream& stream) {
  auto host = stream.device().create_host_buffer<int>(30);
  std::iota(host.begin(), host.end(), 0);
  auto x = stream.allocate<int>(10), y = stream.allocate<int>(10);
  std::atomic<bool> may_go{false};
  stream.call([&] {
    while (!may_go) std::this_thread::yield();
  });
  stream.write_async(x.ptr(), host, 5, 10);
  stream.write_async(y.ptr(), host, 0, 10);
  stream.read_async(host, 20, x.ptr(), 10);
  const bool is_refused = fails(VADDR_ERROR_INVALID_INPUT, "80..120", [&] { stream.write_async(y.ptr(), host, 15, 6); });
  may_go = true;
  EXPECT(is_refused);
  EXPECT(fails(VADDR_ERROR_INVALID_INPUT, "120", [&] { stream.read_async(host, 30, y.ptr(), 1); }));
  EXPECT(fails(VADDR_ERROR_INVALID_INPUT, "wait first", [&] { stream.read_async(host, y.ptr(), 1); }));
  host.wait();
  EXPECT(host.is_done() && host.data()[19] == 19 && host.data()[20] == 5 && host.data()[29] == 14 && stream.get(y + 9) == 9);
}

void times_and_calls(const vaddr::stream& stream) {
  using namespace std::chrono_literals;
  const auto start = stream.record_timed();
  stream.call([owned = std::make_unique<int>(), memory = stream.allocate<int>(1)] { std::this_thread::sleep_for(20ms); });
  EXPECT(stream.record_timed().elapsed_since(start) >= 18ms);
  EXPECT(fails(VADDR_ERROR_INVALID_INPUT, "record_timed", [&] { stream.record().elapsed_since(start); }));
  stream.call([] { throw std::runtime_error("no paper"); });
  EXPECT(fails(VADDR_ERROR_EXECUTION, "no paper", [&] { stream.device().sync(); }));
  stream.sync();
}

void marks_spans(const std::string& spec) {
  const auto path = std::filesystem::temp_directory_path() / ("vaddr-spans-" + std::to_string(getpid()) + ".json");
  {
    const auto stream = vaddr::device(spec + ",trace=" + path.string()).create_stream();
    const auto x = stream.allocate<int>(4);
    const auto step = stream.span("the step");
    vaddr_span* layer = nullptr;
    REFUSED(vaddr_span_begin(stream.raw(), nullptr, &layer), INVALID_INPUT, "name");
    vaddr::check(vaddr_span_begin(stream.raw(), "a layer", &layer));
    stream.fill(x.ptr(), 1, 4);
    vaddr::check(vaddr_span_end(layer));
  }
  std::string text;
  std::getline(std::ifstream(path), text, '\0');
  std::filesystem::remove(path);
  EXPECT(text.find(R"("cat":"span","name":"a layer")") < text.find(R"("cat":"span","name":"the step")"));
  EXPECT(text.find(R"("cat":"span","name":"the step")") != std::string::npos);
}

void launches_at_an_offset(const vaddr::stream& stream) {
  const auto on_host = [](const vaddr::grid& shape, int* out) {
    std::iota(out + *shape.offset(), out + *shape.offset() + shape.items(), *shape.offset());
  };
  const auto number = is_host(stream) ? stream.device().host_kernel("number", on_host) : stream.device().compile(kSource, "", "number");
  auto out = stream.upload(std::vector<int>(7));
  stream.launch(number, vaddr::grid(4).with_offset(2).with_local(2), out.ptr());
  EXPECT(stream.read_vector(out.ptr(), 7) == (std::vector{0, 0, 2, 3, 4, 5, 0}));
  EXPECT((number.max_group_items() == 0) == is_host(stream) && number.max_group_items() <= stream.device().info().max_group_items);
}

void follows_stored_pointers(const vaddr::stream& stream) {
  const auto on_host = [](const vaddr::grid& shape, int* const* table) {
    for (std::size_t i = 0; i < shape.items(); i++) *table[i] += 1;
  };
  const auto& device = stream.device();
  const auto bump = is_host(stream) ? device.host_kernel("bump", on_host) : device.compile(kSource, "", "bump");
  auto a = stream.upload(std::vector{1, 2}), b = stream.upload(std::vector{3, 4});
  EXPECT(device.offset_from(a.ptr(), a + 2) == -2);
  EXPECT(fails(VADDR_ERROR_OUT_OF_BOUNDS, "no difference", [&] { device.offset_from(a.get(), b.get()); }));
  auto table = stream.upload(std::vector{a.get() + 1, b.get()});
  const auto launch = [&] {
    stream.launch(bump, 2, table.ptr(), vaddr::indirect(a.get()), std::vector{vaddr::indirect(vaddr::writes(b.ptr(), 1))});
  };
  if (device.info().addressing == VADDR_ADDRESSING_PSEUDO) {
    EXPECT(fails(VADDR_ERROR_UNSUPPORTED, "pointers=real", launch));
    return;
  }
  launch();
  const auto other = device.create_stream();
  EXPECT(other.get(a + 1) == 3 && other.get(b.ptr()) == 4);
}

void reduces_with_other_devices(const vaddr::stream& stream, const char* spec) {
  const std::vector streams{stream, vaddr::device("cpu").create_stream(), vaddr::device(spec).create_stream()};
  const vaddr::group group(streams);
  std::vector<vaddr::allocation<std::int64_t>> owned;
  std::vector<std::int64_t*> all;
  for (const auto& member : streams) {
    const std::int64_t rank = all.size();
    all.push_back(owned.emplace_back(member.upload(std::vector<std::int64_t>{0, rank, -rank, 5, 7 * rank})).get() + 1);
  }
  const auto holds = [&](int rank, const std::vector<std::int64_t>& values) { return streams[rank].read_vector(all[rank], 4) == values; };
  group.reduce_scatter(all, 4, vaddr::reduce::min);
  EXPECT((group.share(2, 4) == std::pair<std::uint64_t, std::uint64_t>(2, 4)) && streams[1].get(all[1] + 1) == -2);
  group.all_gather(all, 4);
  group.all_reduce(all, 3);
  EXPECT(holds(0, {0, -6, 15, 0}) && holds(2, {0, -6, 15, 0}));
  streams[1].set(all[1], 9);
  group.broadcast(all, 2, 1);
  EXPECT(holds(0, {9, -6, 15, 0}));
  EXPECT(fails(VADDR_ERROR_OUT_OF_BOUNDS, "member 2", [&] { group.all_reduce(std::vector{all[0], all[1], all[2] + 1}, 4); }));
  const vaddr_t none[3] = {};
  REFUSED(vaddr_all_reduce(group.raw(), none, 0, 99, VADDR_REDUCE_SUM), INVALID_INPUT, "VADDR_TYPE_");
  REFUSED(vaddr_all_reduce(group.raw(), none, 0, VADDR_TYPE_F32, 99), INVALID_INPUT, "VADDR_REDUCE_");
  REFUSED(vaddr_broadcast(group.raw(), nullptr, 0, 0), INVALID_INPUT, "addrs");
  EXPECT(holds(0, {9, -6, 15, 0}));

  // The halves are 1, 2 and 6, whose average is 3. The last thread then gives up, which the others must learn.
  std::vector<std::thread> threads;
  for (auto& own : group.members()) {
    threads.emplace_back([&, rank = threads.size(), member = std::move(own)]() mutable {
      const std::uint16_t halves[] = {0x3c00, 0x4000, 0x4600};
      const auto x = streams[rank].upload(std::vector(3, vaddr::f16{halves[rank]}));
      member.reduce_scatter(x.ptr(), 3, vaddr::reduce::avg);
      member.all_gather(x.ptr(), 3);
      member.all_reduce(x + 1, 1, vaddr::reduce::max);
      EXPECT(streams[rank].get(x + 1).bits == 0x4200);
      streams[rank].set(x.ptr(), vaddr::f16{halves[rank]});
      member.broadcast(x.ptr(), 1, 1);
      EXPECT(streams[rank].get(x.ptr()).bits == 0x4000);
      EXPECT(fails(VADDR_ERROR_INVALID_INPUT, "member 1", [&] { member.all_reduce(x.ptr(), rank + 1); }));
      if (rank < 2) EXPECT(fails(VADDR_ERROR_EXECUTION, "dropped", [&] { member.all_reduce(x.ptr(), 1); }));
    });
  }
  for (auto& thread : threads) thread.join();
  REFUSED(vaddr_group_members(group.raw(), nullptr), INVALID_INPUT, "out");
  REFUSED(vaddr_member_broadcast(nullptr, 0, 0, 0), INVALID_INPUT, "member");
}

}  // namespace

int main(int, char** argv) {
  const vaddr::device device(argv[1]);
  const auto stream = device.create_stream();
  lists_devices(device, argv[1]);
  copies_rows(stream);
  transfers_parts_at_once(stream);
  times_and_calls(stream);
  marks_spans(argv[1]);
  launches_at_an_offset(stream);
  follows_stored_pointers(stream);
  reduces_with_other_devices(stream, argv[1]);
}
