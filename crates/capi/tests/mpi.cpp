// Groups under mpirun. The first argument names a case, and the others are this process's devices.
#include <chrono>
#include <csignal>
#include <cstring>
#include <numeric>
#include <thread>
#include <vaddr/mpi.hpp>

#define CHECK(condition) ((condition) ? void() : fail(#condition, __LINE__))

namespace {

int process, processes;
std::vector<vaddr::stream> streams;

[[noreturn]] void fail(const char* what, int line) {
  std::fprintf(stderr, "process %d, line %d: %s\n", process, line, what);
  MPI_Abort(MPI_COMM_WORLD, 3);
  std::abort();
}

// The error of a call, or else of the sync after it.
template <class Call>
bool fails_with(const char* cause, Call call) {
  try {
    call();
    streams[0].sync();
  } catch (const vaddr::error& error) {
    for (const auto& stream : streams) vaddr_stream_sync(stream.raw());
    if (!std::strstr(error.what(), cause)) fail(error.what(), __LINE__);
    return true;
  }
  return false;
}

// Element i of member r starts as i + r.
struct Buffers {
  Buffers(const vaddr::group& group, std::size_t count) : count(count) {
    for (const auto& stream : streams) {
      std::vector<int> values(count);
      std::iota(values.begin(), values.end(), int(group.first_rank() + pointers.size()));
      owners.push_back(stream.device().allocate<int>(count + 1));
      pointers.push_back(owners.back().get() + 1);
      stream.write(pointers.back(), values.data(), count);
    }
  }

  template <class Expected>
  void check(Expected expected) const {
    for (std::size_t index = 0; index < streams.size(); index++) {
      const auto values = streams[index].read_vector(pointers[index], count);
      for (std::size_t at = 0; at < count; at++) CHECK(values[at] == expected(int(at)));
    }
  }

  std::size_t count;
  std::vector<vaddr::allocation<int>> owners;
  std::vector<int*> pointers;
};

void check_collectives(const vaddr::group& group, std::size_t count) {
  const int size = group.size();
  const Buffers summed(group, count), greatest(group, count), gathered(group, count), copied(group, count);
  group.all_reduce(summed.pointers, count);
  group.reduce_scatter(greatest.pointers, count, vaddr::reduce::max);
  group.all_gather(greatest.pointers, count);
  group.all_gather(gathered.pointers, count);
  group.broadcast(copied.pointers, count, size - 1);
  // The program's own messages pass meanwhile.
  MPI_Barrier(MPI_COMM_WORLD);
  summed.check([&](int at) { return size * at + size * (size - 1) / 2; });
  greatest.check([&](int at) { return at + size - 1; });
  gathered.check([&](int at) { return at + int((std::int64_t(at + 1) * size - 1) / count); });
  copied.check([&](int at) { return at + size - 1; });
}

void collectives() {
  const vaddr::group group = vaddr::mpi_group(streams, MPI_COMM_WORLD);
  for (const std::size_t count : {0, 1, 1000, 3'000'001}) check_collectives(group, count);

  const Buffers x(group, 8);
  const bool is_last = process == processes - 1;
  CHECK(fails_with("of 7 i32", [&] { group.all_reduce(x.pointers, is_last ? 7 : 8); }));
  CHECK(fails_with("Min", [&] { group.all_reduce(x.pointers, 8, is_last ? vaddr::reduce::min : vaddr::reduce::sum); }));
  CHECK(fails_with("no VADDR_REDUCE", [&] { group.all_reduce(x.pointers, 8, vaddr::reduce(is_last ? 99 : 0)); }));
  if (streams.size() == 1) {
    CHECK(fails_with("no VADDR_REDUCE", [&] { group.members()[0].all_reduce(x.pointers[0], 8, vaddr::reduce(is_last ? 99 : 0)); }));
  } else {
    CHECK(fails_with("no VADDR_REDUCE", [&] { group.all_reduce(x.pointers, 8); }));
  }
  CHECK(fails_with("one pointer for each", [&] { group.all_reduce(is_last ? std::vector<int*>() : x.pointers, 8); }));
  CHECK(fails_with("at least one stream", [&] { vaddr::mpi_group(is_last ? decltype(streams)() : streams, MPI_COMM_WORLD); }));
  CHECK(fails_with("MPI_COMM_NULL", [&] { vaddr::mpi_group(streams, MPI_COMM_NULL); }));
  // MPI reuses the communicators of groups that have gone, so none of their messages may be left.
  for (int round = 0; round < 30; round++) {
    check_collectives(vaddr::mpi_group(streams, MPI_COMM_WORLD), 5);
    if (round % processes == process) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  check_collectives(group, 8);
}

// The last process finalises MPI with a collective queued and its group alive, and the others go on.
void leaves() {
  const vaddr::group group = vaddr::mpi_group(streams, MPI_COMM_WORLD);
  const Buffers x(group, 2'000'000);
  group.broadcast(x.pointers, x.count, group.size() - 1);
  if (process < processes - 1) {
    x.check([&](int at) { return at + int(group.size()) - 1; });
    CHECK(fails_with("has left", [&] { group.all_reduce(x.pointers, 8); }));
  }
  MPI_Finalize();
  CHECK(fails_with("has left", [&] { group.all_reduce(x.pointers, 8); }));
}

void dies() {
  const vaddr::group group = vaddr::mpi_group(streams, MPI_COMM_WORLD);
  const Buffers x(group, 8);
  if (process == processes - 1) std::raise(SIGKILL);
  group.all_reduce(x.pointers, 8);
  streams[0].sync();
}

}  // namespace

int main(int argc, char** argv) {
  const std::string name = argv[1];
  int level;
  MPI_Init_thread(&argc, &argv, name == "funneled" ? MPI_THREAD_FUNNELED : MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &process);
  MPI_Comm_size(MPI_COMM_WORLD, &processes);
  for (int index = 2; index < argc; index++) streams.push_back(vaddr::device(argv[index]).create_stream());
  if (name == "collectives") collectives();
  else if (name == "leaves") leaves();
  else if (name == "dies") dies();
  else CHECK(fails_with("needs MPI_THREAD_MULTIPLE, and MPI was started with MPI_THREAD_FUNNELED", [] { vaddr::mpi_group(streams, MPI_COMM_WORLD); }));
  if (name != "leaves") MPI_Finalize();
  streams.clear();
}
