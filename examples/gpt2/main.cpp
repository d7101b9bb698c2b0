// Greedy decoding with GPT-2. `run` in this folder fetches a model, builds this and starts it.
#include <chrono>
#include <cstdio>

#include "model.hpp"

namespace {

void decode(const char* path, const char* spec, const char* wanted, const std::vector<const char*>& prompt) {
  Checkpoint checkpoint(path);
  const Config config = checkpoint.config;
  std::vector<int> tokens;
  for (const char* token : prompt) tokens.push_back(number(token, "a token", 0, config.vocabulary - 1));
  const int given = number(std::to_string(tokens.size()), "the tokens of the prompt", 1, config.positions - 1);
  const int total = given + number(wanted, "the number of new tokens", 1, config.positions - given);

  const vaddr::device device(spec);
  Model model(device.create_stream(), checkpoint);
  std::chrono::steady_clock::time_point start;
  for (int position = 0; position < total; position++) {
    std::printf("%s", checkpoint.texts[tokens[position]].c_str());
    std::fflush(stdout);
    // The prompt has had every kernel compiled by now.
    if (position == given) start = std::chrono::steady_clock::now();
    if (position + 1 < total) model.forward(tokens[position], position);
    if (position + 1 < total && position + 1 >= given) tokens.push_back(model.next_token());
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;

  std::printf("\n\ntokens:");
  for (const int token : tokens) std::printf(" %d", token);
  std::printf("\ndevice: %s\n", device.info().name);
  if (total - given > 1) std::printf("tokens a second: %.2f\n", (total - given - 1) / seconds.count());
  print_memory(device.stats());
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 5) {
    std::fprintf(stderr, "usage: gpt2 CHECKPOINT DEVICE NEW_TOKENS TOKEN...\n");
    return 2;
  }
  try {
    decode(argv[1], argv[2], argv[3], {argv + 4, argv + argc});
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "gpt2: %s\n", failure.what());
    return 1;
  }
}
