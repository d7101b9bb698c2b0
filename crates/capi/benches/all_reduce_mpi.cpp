// A group's all-reduce beside MPI's own on host memory, under mpirun. The argument is this process's device.
#include <algorithm>
#include <functional>
#include <vaddr/mpi.hpp>

namespace {

using Work = std::function<void()>;

// The seconds of one run, on the slower process.
double time_of(const Work& work, int repeats) {
  work();
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (int done = 0; done < repeats; done++) work();
  double seconds = (MPI_Wtime() - start) / repeats;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

void compare(const vaddr::group& group, const std::string& name, int repeats, const Work& ours, const Work& peer) {
  constexpr int kTurns = 21;
  std::vector<double> own, ratios;
  for (int turn = 0; turn < kTurns; turn++) {
    own.push_back(time_of(ours, repeats));
    ratios.push_back(own.back() / time_of(peer, repeats));
  }
  for (auto* values : {&own, &ratios}) std::sort(values->begin(), values->end());
  if (group.first_rank() > 0) return;
  std::printf("| %s | %.1f us | %.2f× the time (%.2f to %.2f) |\n", name.c_str(), 1e6 * own[kTurns / 2], ratios[kTurns / 2],
              ratios[kTurns / 10], ratios[kTurns * 9 / 10]);
}

void nothing(const vaddr::grid&, float*) {}

void measure(const std::string& spec) {
  const vaddr::device device(spec);
  const vaddr::stream stream = device.create_stream();
  const vaddr::group group = vaddr::mpi_group({stream}, MPI_COMM_WORLD);
  const vaddr::kernel kernel =
      spec == "cpu" ? device.host_kernel("nothing", nothing) : device.compile("kernel void nothing(global float *x) {}", "", "nothing");
  const std::size_t most = 16 << 20, small = 1 << 10;
  std::vector<float> host(most);
  const auto buffer = device.allocate<float>(most);
  stream.fill(buffer.get(), 0, most);
  const auto ours = [&](auto* pointer, std::size_t count) -> Work {
    return [&, pointer, count] {
      group.all_reduce(std::vector{pointer}, count);
      stream.sync();
    };
  };
  const auto plain = [&](int count) -> Work {
    return [&, count] { MPI_Allreduce(MPI_IN_PLACE, host.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); };
  };
  const std::string on = " on " + spec;
  compare(group, "64 MiB" + on + ", over MPI_Allreduce", 2, ours(buffer.get(), most), plain(most));
  compare(group, "as many halves" + on + ", over that", 2, ours(reinterpret_cast<vaddr::f16*>(buffer.get()), most), plain(most));
  compare(group, "as many bfloat16s" + on + ", over that", 2, ours(reinterpret_cast<vaddr::bf16*>(buffer.get()), most), plain(most));
  compare(group, "1 MiB" + on + ", over MPI_Allreduce", 20, ours(buffer.get(), most / 64), plain(most / 64));
  compare(group, "4 KiB" + on + ", over MPI_Allreduce and two launches with a sync", 500, ours(buffer.get(), small), [&] {
    plain(small)();
    for (int launch = 0; launch < 2; launch++) stream.launch(kernel, vaddr::grid(1), buffer.get());
    stream.sync();
  });
}

}  // namespace

int main(int argc, char** argv) {
  int level;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  measure(argv[1]);
  MPI_Finalize();
}
