// The parts that decoding and training share: the order of the parameters, compiling, and the command line.
#pragma once

#include <sys/resource.h>
#include <vaddr.hpp>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "checkpoint.hpp"

// A weight of inputs by outputs, or of one row for a normalisation.
struct Affine {
  float *weight, *bias;
  int inputs, outputs;
};

// Pointers to the tensors in a flat buffer of parameters, or of their gradients.
struct Weights {
  struct Layer {
    Affine first_norm, qkv, projection, second_norm, expansion, contraction;
  };

  static std::size_t count(const Config& config) {
    const std::size_t c = config.channels;
    return (config.vocabulary + config.positions + 2) * c + config.layers * (12 * c + 13) * c;
  }

  Weights() = default;
  Weights(const Config& config, float* flat) : Weights(config, flat, [](const std::string&, float*, std::size_t) {}) {}

  // Calls visit(name, start, count) for each tensor, in the order of a checkpoint.
  template <class Visit>
  Weights(const Config& config, float* flat, Visit visit) {
    const int c = config.channels;
    const auto take = [&](const std::string& name, std::size_t rows, std::size_t columns) {
      visit(name, flat, rows * columns);
      return std::exchange(flat, flat + rows * columns);
    };
    const auto affine = [&](const std::string& name, int inputs, int outputs) {
      return Affine{take(name + ".weight", inputs, outputs), take(name + ".bias", 1, outputs), inputs, outputs};
    };
    tokens = take("wte.weight", config.vocabulary, c);
    positions = take("wpe.weight", config.positions, c);
    for (int index = 0; index < config.layers; index++) {
      const std::string name = "h." + std::to_string(index) + ".";
      layers.push_back({affine(name + "ln_1", 1, c), affine(name + "attn.c_attn", c, 3 * c), affine(name + "attn.c_proj", c, c),
                        affine(name + "ln_2", 1, c), affine(name + "mlp.c_fc", c, 4 * c), affine(name + "mlp.c_proj", 4 * c, c)});
    }
    last_norm = affine("ln_f", 1, c);
  }

  float *tokens = nullptr, *positions = nullptr;
  std::vector<Layer> layers;
  Affine last_norm{};
};

// The size of the work-group that reduces one row.
constexpr int kGroup = 32;

inline vaddr::grid groups(std::size_t rows) { return vaddr::grid(rows * kGroup).with_local(kGroup); }

// Compiles a kernel of kernels.cl, or of `more`, which may call its functions.
inline vaddr::kernel compile(const vaddr::stream& stream, const std::string& name, const std::string& more = "") {
  const char* const source =
#include "kernels.inc"
      ;
  return stream.device().compile(source + more, "-DGROUP=" + std::to_string(kGroup), name);
}

inline int number(const std::string& text, const std::string& what, long least, long most) {
  char* end;
  const long value = std::strtol(text.c_str(), &end, 10);
  if (end != text.c_str() && *end == 0 && least <= value && value <= most) return value;
  throw std::runtime_error(what + " must be from " + std::to_string(least) + " to " + std::to_string(most) + ", not " + text);
}

inline double mib(std::uint64_t bytes) { return bytes / 1048576.0; }

inline void print_memory(const vaddr_stats& stats) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::printf("host, MiB: %.1f resident at most; %.1f written to files, %.1f read\n", usage.ru_maxrss / 1024.0,
              mib(stats.file_written_bytes), mib(stats.file_read_bytes));
  std::printf("memory, MiB: %.1f live and %.1f on the device at most; %.1f moved, %.1f spilled, %.1f brought back\n",
              mib(stats.peak_live_bytes), mib(stats.peak_reserved_bytes), mib(stats.moved_bytes), mib(stats.spilled_bytes),
              mib(stats.restored_bytes));
}
