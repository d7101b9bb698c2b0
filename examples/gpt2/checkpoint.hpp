// Reads and writes the file that export.py makes: a header, the text of each token, and then all parameters.
#pragma once

#include <vaddr.hpp>

#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

struct Config {
  std::int32_t vocabulary, positions, layers, heads, channels;

  static constexpr int kLargest = 1 << 20;

  // Throws unless these are the sizes of a model. `origin` says where they are from.
  void check(const std::string& origin) const {
    for (const int size : {vocabulary, positions, layers, heads, channels}) {
      if (size < 1 || size > kLargest) throw std::runtime_error(origin + " has a size of " + std::to_string(size));
    }
    if (channels % heads != 0) throw std::runtime_error(origin + " has heads that do not divide its channels");
  }
};

class Checkpoint {
 public:
  explicit Checkpoint(const std::string& path) : path_(path), file_(path, std::ios::binary) {
    if (!file_) throw std::runtime_error("cannot open " + path);
    const auto magic = read<char>(4);
    if (std::string(magic.begin(), magic.end()) != "GPT2") throw std::runtime_error(path + " is not from export.py");
    config = read<Config>(1)[0];
    config.check(path);
    for (const auto length : read<std::uint16_t>(config.vocabulary)) {
      const auto text = read<char>(length);
      texts.emplace_back(text.begin(), text.end());
    }
  }

  template <class T>
  std::vector<T> read(std::size_t count) {
    std::vector<T> values(count);
    if (!file_.read(reinterpret_cast<char*>(values.data()), count * sizeof(T))) throw std::runtime_error(path_ + " ends too early");
    return values;
  }

  // Gives the next `count` values a range on the device, which reads them when it needs them.
  template <class T>
  vaddr::allocation<T> map(const vaddr::device& device, std::size_t count) {
    const std::uint64_t offset = file_.tellg();
    if (std::uint64_t(file_.seekg(0, std::ios::end).tellg()) < offset + count * sizeof(T)) throw std::runtime_error(path_ + " ends too early");
    return device.map_file<T>(path_, offset, count);
  }

  Config config;
  std::vector<std::string> texts;

 private:
  std::string path_;
  std::ifstream file_;
};

// Writes the header and the texts. The caller then writes all parameters.
class CheckpointWriter {
 public:
  CheckpointWriter(const std::string& path, const Config& config, const std::vector<std::string>& texts)
      : path_(path), file_(path, std::ios::binary) {
    std::vector<std::uint16_t> lengths;
    std::string joined;
    for (const std::string& text : texts) lengths.push_back(text.size()), joined += text;
    write(std::string("GPT2"));
    write(std::vector{config});
    write(lengths);
    write(joined);
  }

  template <class Values>
  void write(const Values& values) {
    file_.write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof values[0]);
    if (!file_.flush()) throw std::runtime_error("cannot write " + path_);
  }

 private:
  std::string path_;
  std::ofstream file_;
};

// The texts for a model that has no tokenizer.
inline std::vector<std::string> numbered_texts(const Config& config) {
  std::vector<std::string> texts;
  for (int token = 0; token < config.vocabulary; token++) texts.push_back("<" + std::to_string(token) + ">");
  return texts;
}
