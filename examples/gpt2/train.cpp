// Trains GPT-2, and compares the time and the result in smaller budgets. `run --train` in this folder builds this and starts it.
#include <chrono>
#include <cinttypes>
#include <cstring>
#include <optional>
#include <random>

#include "job.hpp"
#include "team.hpp"

namespace {

const char* const kUsage = R"(usage: gpt2-train DEVICE (--checkpoint FILE | --shape SHAPE) [OPTION VALUE]...
  --checkpoint FILE       start from a file of export.py or of --save
  --shape SHAPE           start from random weights: 124M, or VOCABULARY,POSITIONS,LAYERS,HEADS,CHANNELS
  --device DEVICE         one more device, which shares the batch and the optimizer; so do the processes under mpirun
  --tokens FILE           the text, as token numbers with white space between them (default: random tokens)
  --seed N                for random weights and tokens (1)
  --batch N               sequences in a step, on all devices together (4)
  --sequence N            tokens in a sequence (64)
  --steps N               (10)
  --learning-rate X       (0.0001)
  --weight-decay X        (0.01)
  --save FILE             write the trained checkpoint
  --save-gradients FILE   write the last step's gradients, in the form of a checkpoint
  --budgets PERCENT,...   train again with spill=on in these parts of the memory, and compare times and bits
)";

struct Options {
  std::vector<std::string> devices;
  std::string checkpoint, tokens, save, save_gradients;
  // The shape, or that of the checkpoint.
  Config config{};
  Recipe recipe;
  int seed = 1, steps = 10;
  std::vector<int> budgets;
};

struct Outcome {
  std::vector<double> losses, seconds;
  std::uint64_t hash;
  vaddr_stats stats;
};

std::vector<int> numbers(const std::string& list, const std::string& what, long most) {
  std::vector<int> values;
  for (std::size_t start = 0; start <= list.size();) {
    const std::size_t end = std::min(list.find(',', start), list.size());
    values.push_back(number(list.substr(start, end - start), what, 1, most));
    start = end + 1;
  }
  return values;
}

float fraction(const std::string& text, const std::string& what) {
  char* end;
  const float value = std::strtof(text.c_str(), &end);
  if (end != text.c_str() && *end == 0 && 0 <= value && value <= 1) return value;
  throw std::runtime_error(what + " must be from 0 to 1, not " + text);
}

Config parse_shape(const std::string& text) {
  if (text == "124M") return {50257, 1024, 12, 12, 768};
  if (std::count(text.begin(), text.end(), ',') != 4) {
    throw std::runtime_error("--shape must be 124M or VOCABULARY,POSITIONS,LAYERS,HEADS,CHANNELS, not " + text);
  }
  const auto sizes = numbers(text, "each size of --shape", Config::kLargest);
  const Config config{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
  config.check("--shape");
  return config;
}

Options parse(const std::vector<std::string>& words, bool is_first_process) {
  Options options;
  options.devices = {words[0]};
  std::string shape;
  for (std::size_t index = 1; index < words.size(); index += 2) {
    const std::string& name = words[index];
    const auto value = [&] {
      if (index + 1 == words.size() || words[index + 1].empty()) throw std::runtime_error(name + " needs a value");
      return words[index + 1];
    };
    if (name == "--checkpoint") options.checkpoint = value();
    else if (name == "--device") options.devices.push_back(value());
    else if (name == "--shape") shape = value();
    else if (name == "--tokens") options.tokens = value();
    else if (name == "--seed") options.seed = number(value(), name, 0, INT32_MAX);
    else if (name == "--batch") options.recipe.batch = number(value(), name, 1, Config::kLargest);
    else if (name == "--sequence") options.recipe.sequence = number(value(), name, 1, Config::kLargest);
    else if (name == "--steps") options.steps = number(value(), name, 1, INT32_MAX);
    else if (name == "--learning-rate") options.recipe.learning_rate = fraction(value(), name);
    else if (name == "--weight-decay") options.recipe.weight_decay = fraction(value(), name);
    else if (name == "--save") options.save = value();
    else if (name == "--save-gradients") options.save_gradients = value();
    else if (name == "--budgets") options.budgets = numbers(value(), "each percentage of --budgets", 100);
    else throw std::runtime_error(name + " is not an option; --help lists them");
  }

  if (shape.empty() == options.checkpoint.empty()) throw std::runtime_error("give either --checkpoint or --shape");
  options.config = shape.empty() ? Checkpoint(options.checkpoint).config : parse_shape(shape);
  number(std::to_string(options.recipe.sequence), "for this model, --sequence", 1, options.config.positions);
  Trainer::checked_rows(options.config, options.recipe);
  if (!options.budgets.empty()) {
    if (options.steps < 2) throw std::runtime_error("--budgets needs at least 2 steps, since the first compiles the kernels");
    if (!options.save.empty() || !options.save_gradients.empty()) throw std::runtime_error("--budgets saves nothing");
    for (const std::string& device : options.devices) {
      if (device.find(",budget=") != std::string::npos || device.find(",spill=") != std::string::npos) {
        throw std::runtime_error("--budgets sets budget and spill itself, so leave them out of " + device);
      }
    }
  }
  // A path that cannot be written should fail before the training.
  for (const std::string& path : {options.save, options.save_gradients}) {
    if (is_first_process && !path.empty() && !std::ofstream(path, std::ios::app)) throw std::runtime_error("cannot write " + path);
  }
  return options;
}

// The tokens of each step in turn. A file starts again when it has too few left for a step.
class Text {
 public:
  explicit Text(const Options& options)
      : rows_(options.recipe.batch * options.recipe.sequence), vocabulary_(options.config.vocabulary) {
    const std::string& path = options.tokens;
    if (path.empty()) {
      random_.emplace(options.seed);
      tokens_.resize(rows_ + 1);
      return;
    }
    std::ifstream file(path);
    if (!file) throw std::runtime_error("cannot open " + path);
    const std::string what = "a token in " + path;
    for (std::string word; file >> word;) tokens_.push_back(number(word, what, 0, vocabulary_ - 1));
    if (tokens_.size() <= rows_) {
      throw std::runtime_error(path + " has " + std::to_string(tokens_.size()) + " tokens, and a step needs " + std::to_string(rows_ + 1));
    }
  }

  const int* next() {
    if (random_) {
      for (int& token : tokens_) token = (*random_)() % vocabulary_;
    }
    if (start_ + rows_ >= tokens_.size()) start_ = 0;
    return &tokens_[std::exchange(start_, start_ + rows_)];
  }

 private:
  std::size_t rows_, start_ = 0;
  int vocabulary_;
  std::optional<std::mt19937> random_;
  std::vector<int> tokens_;
};

// Biases are 0, and the weights of a normalisation 1. The others are uniform, with GPT-2's standard deviation of 0.02.
// The standard's distributions differ between libraries, and its generators do not.
std::vector<float> random_tensor(std::mt19937_64& random, const std::string& name, std::size_t count) {
  if (name.find(".bias") != std::string::npos) return std::vector<float>(count, 0);
  if (name.find("ln_") != std::string::npos) return std::vector<float>(count, 1);
  std::vector<float> values(count);
  const float unit = 0.02f * std::sqrt(3.0f) / (1 << 23);
  for (float& value : values) value = (int(random() >> 40) - (1 << 23)) * unit;
  return values;
}

// Reads a flat buffer in parts, so that the host needs no second copy of it.
template <class Use>
void read_parts(const vaddr::stream& stream, const float* flat, std::size_t count, Use use) {
  for (std::size_t start = 0; start < count; start += kPart) use(stream.read_vector(flat + start, std::min(kPart, count - start)));
}

// FNV-1a, on whole floats.
std::uint64_t hash_of(const vaddr::stream& stream, const float* flat, std::size_t count) {
  std::uint64_t hash = 0xcbf29ce484222325;
  read_parts(stream, flat, count, [&](const std::vector<float>& values) {
    for (const float& value : values) {
      std::uint32_t bits;
      std::memcpy(&bits, &value, sizeof bits);
      hash = (hash ^ bits) * 0x100000001b3;
    }
  });
  return hash;
}

Outcome train(const Options& options, const std::string& limits) {
  const Config& config = options.config;
  Text text(options);
  std::optional<Checkpoint> checkpoint;
  if (!options.checkpoint.empty()) checkpoint.emplace(options.checkpoint);
  std::mt19937_64 random(options.seed);

  std::vector<vaddr::stream> streams;
  for (const std::string& spec : options.devices) {
    streams.push_back(vaddr::device(spec + limits).create_stream());
    std::printf("device: %s (%s)\n", (spec + limits).c_str(), streams.back().device().info().name);
  }
  const vaddr::stream& stream = streams[0];
  const vaddr::group group = job::group_of(streams);
  Team team(streams, group, config, options.recipe, [&](const std::string& name, std::size_t count) {
    return checkpoint ? checkpoint->read<float>(count) : random_tensor(random, name, count);
  });

  Outcome outcome{};
  for (int done = 0; done < options.steps; done++) {
    const int* tokens = text.next();
    const auto start = std::chrono::steady_clock::now();
    outcome.losses.push_back(team.step(tokens));
    outcome.seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    std::printf("step %d: loss %.6f, %.1f ms\n", done + 1, outcome.losses.back(), 1000 * outcome.seconds.back());
    std::fflush(stdout);
    if (!std::isfinite(outcome.losses.back())) throw std::runtime_error("the loss is not finite");
  }
  outcome.stats = stream.device().stats();
  outcome.hash = hash_of(stream, team.parameters(), Weights::count(config));
  std::printf("hash of the parameters: %016" PRIx64 "\n", outcome.hash);
  print_memory(outcome.stats);

  const auto save = [&](const std::string& path, const float* flat) {
    if (group.first_rank() > 0) return;
    CheckpointWriter file(path, config, checkpoint ? checkpoint->texts : numbered_texts(config));
    read_parts(stream, flat, Weights::count(config), [&](const std::vector<float>& values) { file.write(values); });
  };
  if (!options.save.empty()) save(options.save, team.parameters());
  if (!options.save_gradients.empty()) save(options.save_gradients, team.gather_gradients());
  return outcome;
}

// The median of the later half of the steps. In the earlier ones, the driver compiles and the device learns the loop.
double warm_seconds(const Outcome& outcome) {
  std::vector<double> warm(outcome.seconds.begin() + outcome.seconds.size() / 2, outcome.seconds.end());
  std::sort(warm.begin(), warm.end());
  return (warm[(warm.size() - 1) / 2] + warm[warm.size() / 2]) / 2;
}

void compare_budgets(const Options& options, const Outcome& unlimited) {
  std::vector<Outcome> outcomes;
  for (const int percent : options.budgets) {
    std::printf("\n");
    const std::uint64_t budget = unlimited.stats.peak_live_bytes * percent / 100;
    outcomes.push_back(train(options, ",spill=on,budget=" + std::to_string(budget)));
  }

  bool are_all_same = true;
  const auto print_row = [&](const std::string& budget, const Outcome& outcome) {
    const bool is_same = outcome.hash == unlimited.hash && outcome.losses == unlimited.losses;
    are_all_same &= is_same;
    std::printf("| %s | %.1f | %.1f | %.1f | %.1f | %.2f | %s |\n", budget.c_str(), mib(outcome.stats.peak_reserved_bytes),
                mib(outcome.stats.spilled_bytes), mib(outcome.stats.restored_bytes), 1000 * warm_seconds(outcome),
                warm_seconds(outcome) / warm_seconds(unlimited), is_same ? "the same" : "DIFFERENT");
  };
  std::printf("\n| Budget | On the device, MiB | Spilled, MiB | Brought back, MiB | ms a warm step | Time over no budget | Bits |\n");
  std::printf("|---|---|---|---|---|---|---|\n");
  print_row("none", unlimited);
  for (std::size_t index = 0; index < outcomes.size(); index++) print_row(std::to_string(options.budgets[index]) + "%", outcomes[index]);
  if (!are_all_same) throw std::runtime_error("a budget has changed the result");
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (std::find(words.begin(), words.end(), "--help") != words.end()) {
    std::fputs(kUsage, stdout);
    return 0;
  }
  if (words.empty() || words[0][0] == '-') {
    std::fputs(kUsage, stderr);
    return 2;
  }
  try {
    const bool is_first_process = job::start();
    if (!is_first_process && !std::freopen("/dev/null", "w", stdout)) throw std::runtime_error("cannot open /dev/null");
    const Options options = parse(words, is_first_process);
    const Outcome outcome = train(options, "");
    if (!options.budgets.empty()) compare_budgets(options, outcome);
  } catch (const std::exception& failure) {
    std::fflush(stdout);
    std::fprintf(stderr, "gpt2-train: %s\n", failure.what());
    return job::end(1);
  }
  return job::end(0);
}
