// GPT-2, one token at a time. It is written as a CUDA runtime would be: plain pointers into three flat buffers.
#pragma once

#include <cmath>

#include "common.hpp"

class Model {
 public:
  Model(const vaddr::stream& stream, Checkpoint& checkpoint) : stream_(stream), config_(checkpoint.config) {
    const auto& device = stream.device();
    const std::size_t c = config_.channels, layers = config_.layers, positions = config_.positions;

    // A mapped file is read as its parts are used, so it may be larger than a driver's buffer, the device or the host. Each
    // tensor is a region, so that errors and reports use its name.
    parameters_ = checkpoint.map<float>(device, Weights::count(config_));
    weights_ = Weights(config_, parameters_.get(), [&](const std::string& name, float* start, std::size_t count) {
      device.set_region(start, count, name);
    });

    // The cache has addresses for the longest text, and gets storage row by row. A row is a key and a value.
    cache_ = device.reserve<float>(layers * positions * 2 * c);

    activations_ = device.allocate<float>(6 * c + config_.heads * positions + config_.vocabulary);
    x_ = activations_.get(), narrow_ = x_ + c, wide_ = narrow_ + c, scores_ = wide_ + 4 * c;
    logits_ = scores_ + config_.heads * positions;
    choice_ = device.allocate<int>(1);
  }

  // Queues the work for the token at a position.
  void forward(int token, int position) {
    const std::size_t c = config_.channels;
    stream_.copy(x_, weights_.tokens + token * c, c);
    stream_.axpy(c, 1, weights_.positions + position * c, 1, x_, 1);
    float* cache = cache_.get();
    for (const Weights::Layer& layer : weights_.layers) {
      normalise(layer.first_norm);
      apply(layer.qkv, narrow_, wide_);
      attend(cache, position);
      cache += config_.positions * 2 * c;
      add(layer.projection, narrow_, x_);
      normalise(layer.second_norm);
      apply(layer.expansion, narrow_, wide_);
      stream_.launch(gelu_, 4 * c, wide_);
      add(layer.contraction, wide_, x_);
    }
  }

  // Waits for the likeliest token after the last one.
  int next_token() {
    const int c = config_.channels;
    normalise(weights_.last_norm);
    stream_.gemv(vaddr::transpose::no, config_.vocabulary, c, 1, weights_.tokens, c, narrow_, 1, 0, logits_, 1);
    stream_.launch(argmax_, groups(1), config_.vocabulary, logits_, choice_.get());
    return stream_.get(choice_.get());
  }

 private:
  void normalise(const Affine& norm) { stream_.launch(layer_norm_, groups(1), config_.channels, x_, norm.weight, norm.bias, narrow_); }

  // out = in * weight + bias
  void apply(const Affine& map, const float* in, float* out) {
    stream_.fill(out, 0, map.outputs);
    add(map, in, out);
  }

  // out += in * weight + bias
  void add(const Affine& map, const float* in, float* out) {
    stream_.axpy(map.outputs, 1, map.bias, 1, out, 1);
    stream_.gemv(vaddr::transpose::yes, map.inputs, map.outputs, 1, map.weight, map.outputs, in, 1, 1, out, 1);
  }

  // From the query, key and value in wide_ to narrow_. Each head is one product of a batch.
  void attend(float* cache, int position) {
    using vaddr::transpose;
    const int c = config_.channels, heads = config_.heads, size = c / heads, rows = position + 1;
    stream_.copy(cache + position * 2 * c, wide_ + c, 2 * c);
    stream_.gemm_strided_batched(transpose::no, transpose::yes, 1, rows, size, 1 / std::sqrt(float(size)), wide_, size, size,
                                 cache, 2 * c, size, 0, scores_, rows, rows, heads);
    stream_.launch(softmax_, groups(heads), rows, scores_);
    stream_.gemm_strided_batched(transpose::no, transpose::no, 1, size, rows, 1, scores_, rows, rows, cache + c, 2 * c, size, 0,
                                 narrow_, size, size, heads);
  }

  vaddr::stream stream_;
  Config config_;
  vaddr::kernel layer_norm_ = compile(stream_, "layer_norm"), softmax_ = compile(stream_, "softmax"),
                gelu_ = compile(stream_, "gelu"), argmax_ = compile(stream_, "argmax");
  vaddr::allocation<float> parameters_, cache_, activations_;
  vaddr::allocation<int> choice_;
  Weights weights_;
  float *x_, *narrow_, *wide_, *scores_, *logits_;
};
