// One device's part in training GPT-2 with AdamW. It is written as a CUDA runtime would be: plain pointers into five flat buffers, which are ordinary
// allocations. Nothing here knows how much of them fits the device.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common.hpp"

struct Recipe {
  // A step learns from `batch` sequences of `sequence` tokens.
  int batch = 4, sequence = 64;
  float learning_rate = 1e-4f, weight_decay = 0.01f;
};

// The part of a step that one device takes.
struct Shard {
  // Its sequences of the batch, and the parameters that it updates and keeps the moments of.
  std::size_t first_sequence, sequences, first_parameter, parameters;
};

// The most floats that pass between the host and the device at once.
constexpr std::size_t kPart = 1 << 22;

class Trainer {
 public:
  // The tokens of a step. It throws if a tensor would be too large for the kernels, which index with an int.
  static int checked_rows(const Config& config, const Recipe& recipe) {
    const double c = config.channels, rows = 1.0 * recipe.batch * recipe.sequence;
    const double widest = std::max({1.0 * config.vocabulary, 4 * c, 1.0 * config.heads * recipe.sequence});
    if (std::max(rows * widest, config.vocabulary * c) > 1 << 30) {
      throw std::runtime_error("the batch or the model is too large: a tensor would have over 2^30 elements");
    }
    return rows;
  }

  Trainer(const vaddr::stream& stream, const Config& config, const Recipe& recipe, const Shard& shard)
      : stream_(stream), config_(config), recipe_(recipe), shard_(shard), rows_(shard.sequences * recipe.sequence),
        count_(Weights::count(config)) {
    parameters_ = allocate("parameters", count_);
    gradients_ = allocate("gradients", count_);
    means_ = allocate("first moments", shard.parameters);
    squares_ = allocate("second moments", shard.parameters);
    weights_ = Weights(config, parameters_.get());
    d_weights_ = Weights(config, gradients_.get());
    stream.fill(means_.get(), 0, shard.parameters);
    stream.fill(squares_.get(), 0, shard.parameters);

    std::size_t total = 0;
    lay_out([&](std::size_t count) -> float* { return total += count, nullptr; });
    activations_ = allocate("activations", total);
    lay_out([next = activations_.get()](std::size_t count) mutable { return std::exchange(next, next + count); });
    text_ = stream.device().allocate<int>(rows_ + 1);
  }

  // initial(name, count) returns the next values of each tensor in turn. They come in parts, so that the host holds few.
  template <class Initial>
  void load(Initial initial) {
    Weights(config_, parameters_.get(), [&](const std::string& name, float* start, std::size_t count) {
      for (std::size_t done = 0; done < count; done += kPart) {
        const auto values = initial(name, std::min(kPart, count - done));
        stream_.write(start + done, values.data(), values.size());
      }
    });
  }

  // The whole batch has batch * sequence + 1 tokens, of which each is the target of the one before.
  void start_step(const int* text) {
    stream_.write(text_.get(), text + shard_.first_sequence * recipe_.sequence, rows_ + 1);
    forward();
  }

  // These two are this shard's parts of the batch's mean loss, and of its gradients.
  double loss() const {
    const auto losses = stream_.read_vector(losses_, rows_);
    return std::accumulate(losses.begin(), losses.end(), 0.0) / batch_rows();
  }
  void find_gradients() {
    stream_.fill(gradients_.get(), 0, count_);
    backward();
  }

  void update() {
    steps_++;
    const auto correction = [&](double beta) { return float(1 / (1 - std::pow(beta, steps_))); };
    const auto [first, count] = std::pair(shard_.first_parameter, std::uint64_t(shard_.parameters));
    stream_.launch(adamw_, items(count), count, parameters() + first, gradients() + first, means_.get(), squares_.get(),
                   recipe_.learning_rate, recipe_.weight_decay, kBeta1, kBeta2, correction(kBeta1), correction(kBeta2), kEpsilon);
  }

  float* parameters() const { return parameters_.get(); }
  float* gradients() const { return gradients_.get(); }

 private:
  using transpose = vaddr::transpose;

  // The activations of a layer, which the backward pass needs again. Each has a row for each token of the batch.
  struct Layer {
    float *input, *first_normed, *qkv, *shares, *attended, *middle, *second_normed, *expanded, *activated, *output;
  };

  // A matrix for each head of one sequence.
  struct Heads {
    float* first;
    int leading_dimension, stride;
  };

  static constexpr int kBlock = 128;
  static constexpr float kBeta1 = 0.9f, kBeta2 = 0.999f, kEpsilon = 1e-8f;

  static std::size_t whole_blocks(std::size_t count) { return (count + kBlock - 1) / kBlock * kBlock; }
  static vaddr::grid items(std::size_t count) { return vaddr::grid(whole_blocks(count)).with_local(kBlock); }
  vaddr::grid items_of_rows(int columns) const { return vaddr::grid(whole_blocks(columns), rows_).with_local(kBlock, 1); }

  vaddr::kernel compile(const std::string& name) const {
    const char* const source =
#include "training.inc"
        ;
    return ::compile(stream_, name, source);
  }

  vaddr::allocation<float> allocate(const std::string& label, std::size_t count) const {
    auto buffer = stream_.device().allocate<float>(count);
    stream_.device().set_label(buffer.get(), label);
    return buffer;
  }

  // take(count) returns the place of the next activation.
  template <class Take>
  void lay_out(Take take) {
    const int c = config_.channels, scores = config_.heads * recipe_.sequence;
    const auto rows_of = [&](std::size_t columns) { return take(rows_ * columns); };
    float* x = rows_of(c);
    layers_.resize(config_.layers);
    for (Layer& layer : layers_) {
      layer = {x,          rows_of(c), rows_of(3 * c), rows_of(scores), rows_of(c),
               rows_of(c), rows_of(c), rows_of(4 * c), rows_of(4 * c),  rows_of(c)};
      x = layer.output;
    }
    last_normed_ = rows_of(c), logits_ = rows_of(config_.vocabulary), losses_ = rows_of(1);
    d_x_ = rows_of(c), d_narrow_ = rows_of(c), d_wide_ = rows_of(4 * c), d_scores_ = rows_of(scores);
    row_means_ = rows_of(1), row_scales_ = rows_of(1);
  }

  void forward() {
    const int c = config_.channels, vocabulary = config_.vocabulary;
    stream_.launch(embed_, items_of_rows(c), c, recipe_.sequence, text_.get(), vaddr::reads(weights_.tokens, vocabulary * c),
                   weights_.positions, layers_[0].input);
    for (int index = 0; index < config_.layers; index++) {
      const Weights::Layer& w = weights_.layers[index];
      const Layer& a = layers_[index];
      normalise(w.first_norm, a.input, a.first_normed);
      apply(w.qkv, a.first_normed, a.qkv);
      attend(a);
      apply(w.projection, a.attended, a.middle);
      stream_.axpy(rows_ * c, 1, a.input, 1, a.middle, 1);
      normalise(w.second_norm, a.middle, a.second_normed);
      apply(w.expansion, a.second_normed, a.expanded);
      stream_.launch(gelu_forward_, items(rows_ * 4 * c), rows_ * 4 * c, a.expanded, a.activated);
      apply(w.contraction, a.activated, a.output);
      stream_.axpy(rows_ * c, 1, a.middle, 1, a.output, 1);
    }
    normalise(weights_.last_norm, layers_.back().output, last_normed_);
    stream_.gemm(transpose::no, transpose::yes, rows_, vocabulary, c, 1, last_normed_, c, weights_.tokens, c, 0, logits_, vocabulary);
    stream_.launch(classify_, groups(rows_), vocabulary, 1.0f / batch_rows(), text_.get() + 1, logits_, losses_);
  }

  // d_x_ is the gradient of the residual path, to which each branch adds. `classify` has left the logits' gradient in their place.
  void backward() {
    const int c = config_.channels, vocabulary = config_.vocabulary;
    stream_.gemm(transpose::no, transpose::no, rows_, c, vocabulary, 1, logits_, vocabulary, weights_.tokens, c, 0, d_narrow_, c);
    stream_.gemm(transpose::yes, transpose::no, vocabulary, c, rows_, 1, logits_, vocabulary, last_normed_, c, 1, d_weights_.tokens, c);
    stream_.fill(d_x_, 0, rows_ * c);
    normalise_backward(weights_.last_norm, d_weights_.last_norm, layers_.back().output, d_narrow_);
    for (int index = config_.layers - 1; index >= 0; index--) {
      const Weights::Layer &w = weights_.layers[index], &d_w = d_weights_.layers[index];
      const Layer& a = layers_[index];
      apply_backward(w.contraction, d_w.contraction, a.activated, d_x_, d_wide_);
      stream_.launch(gelu_backward_, items(rows_ * 4 * c), rows_ * 4 * c, a.expanded, d_wide_);
      apply_backward(w.expansion, d_w.expansion, a.second_normed, d_wide_, d_narrow_);
      normalise_backward(w.second_norm, d_w.second_norm, a.middle, d_narrow_);
      apply_backward(w.projection, d_w.projection, a.attended, d_x_, d_narrow_);
      attend_backward(a, d_narrow_, d_wide_);
      apply_backward(w.qkv, d_w.qkv, a.first_normed, d_wide_, d_narrow_);
      normalise_backward(w.first_norm, d_w.first_norm, a.input, d_narrow_);
    }
    stream_.launch(embed_backward_, items(c), c, recipe_.sequence, rows_, text_.get(), d_x_,
                   vaddr::writes(d_weights_.tokens, vocabulary * c), d_weights_.positions);
  }

  void normalise(const Affine& norm, const float* in, float* out) {
    stream_.launch(layer_norm_, groups(rows_), config_.channels, in, norm.weight, norm.bias, out);
  }

  // Adds the gradient of `in` to d_x_.
  void normalise_backward(const Affine& norm, const Affine& d_norm, const float* in, const float* d_out) {
    const int c = config_.channels;
    stream_.launch(layer_norm_backward_, groups(rows_), c, in, norm.weight, d_out, d_x_, row_means_, row_scales_);
    stream_.launch(layer_norm_weight_backward_, items(c), c, rows_, in, row_means_, row_scales_, d_out, d_norm.weight);
    stream_.launch(bias_backward_, items(c), c, rows_, d_out, d_norm.bias);
  }

  // out = in * weight + bias
  void apply(const Affine& map, const float* in, float* out) {
    const int inputs = map.inputs, outputs = map.outputs;
    stream_.gemm(transpose::no, transpose::no, rows_, outputs, inputs, 1, in, inputs, map.weight, outputs, 0, out, outputs);
    stream_.launch(add_bias_, items_of_rows(outputs), outputs, map.bias, out);
  }

  void apply_backward(const Affine& map, const Affine& d_map, const float* in, const float* d_out, float* d_in) {
    const int inputs = map.inputs, outputs = map.outputs;
    stream_.gemm(transpose::no, transpose::yes, rows_, inputs, outputs, 1, d_out, outputs, map.weight, outputs, 0, d_in, inputs);
    stream_.gemm(transpose::yes, transpose::no, inputs, outputs, rows_, 1, in, inputs, d_out, outputs, 1, d_map.weight, outputs);
    stream_.launch(bias_backward_, items(outputs), outputs, rows_, d_out, d_map.bias);
  }

  void attend(const Layer& a) {
    for (int index = 0; index < int(shard_.sequences); index++) {
      compare(score_scale(), queries(a.qkv, index), keys(a.qkv, index), squares(a.shares, index));
    }
    stream_.launch(causal_softmax_, groups(rows_ * config_.heads), recipe_.sequence, a.shares);
    for (int index = 0; index < int(shard_.sequences); index++) {
      mix(1, transpose::no, squares(a.shares, index), values(a.qkv, index), outputs(a.attended, index));
    }
  }

  void attend_backward(const Layer& a, float* d_attended, float* d_qkv) {
    for (int index = 0; index < int(shard_.sequences); index++) {
      compare(1, outputs(d_attended, index), values(a.qkv, index), squares(d_scores_, index));
      mix(1, transpose::yes, squares(a.shares, index), outputs(d_attended, index), values(d_qkv, index));
    }
    stream_.launch(softmax_backward_, groups(rows_ * config_.heads), recipe_.sequence, a.shares, d_scores_);
    for (int index = 0; index < int(shard_.sequences); index++) {
      mix(score_scale(), transpose::no, squares(d_scores_, index), keys(a.qkv, index), queries(d_qkv, index));
      mix(score_scale(), transpose::yes, squares(d_scores_, index), queries(a.qkv, index), keys(d_qkv, index));
    }
  }

  int batch_rows() const { return recipe_.batch * recipe_.sequence; }
  int head_size() const { return config_.channels / config_.heads; }
  float score_scale() const { return 1 / std::sqrt(float(head_size())); }

  // These find the heads of the sequence `index`. They lie side by side in each row, so no kernel has to permute them.
  Heads side_by_side(float* rows, int columns, int index) const {
    return {rows + index * recipe_.sequence * columns, columns, head_size()};
  }
  Heads queries(float* qkv, int index) const { return side_by_side(qkv, 3 * config_.channels, index); }
  Heads keys(float* qkv, int index) const { return queries(qkv + config_.channels, index); }
  Heads values(float* qkv, int index) const { return queries(qkv + 2 * config_.channels, index); }
  Heads outputs(float* attended, int index) const { return side_by_side(attended, config_.channels, index); }

  // Each head's scores are a square of positions by positions.
  Heads squares(float* scores, int index) const {
    const int area = recipe_.sequence * recipe_.sequence;
    return {scores + index * config_.heads * area, recipe_.sequence, area};
  }

  // square = scale * a * transposed b
  void compare(float scale, Heads a, Heads b, Heads square) {
    multiply(transpose::no, transpose::yes, recipe_.sequence, head_size(), scale, a, b, square);
  }

  // out = scale * op(square) * in
  void mix(float scale, transpose op, Heads square, Heads in, Heads out) {
    multiply(op, transpose::no, head_size(), recipe_.sequence, scale, square, in, out);
  }

  void multiply(transpose op_a, transpose op_b, int n, int k, float scale, Heads a, Heads b, Heads out) {
    stream_.gemm_strided_batched(op_a, op_b, recipe_.sequence, n, k, scale, a.first, a.leading_dimension, a.stride, b.first,
                                 b.leading_dimension, b.stride, 0, out.first, out.leading_dimension, out.stride, config_.heads);
  }

  vaddr::stream stream_;
  Config config_;
  Recipe recipe_;
  Shard shard_;
  int rows_, steps_ = 0;
  std::size_t count_;
  vaddr::kernel embed_ = compile("embed"), embed_backward_ = compile("embed_backward"), add_bias_ = compile("add_bias"),
                bias_backward_ = compile("bias_backward"), layer_norm_ = compile("layer_norm"),
                layer_norm_backward_ = compile("layer_norm_backward"),
                layer_norm_weight_backward_ = compile("layer_norm_weight_backward"), causal_softmax_ = compile("causal_softmax"),
                softmax_backward_ = compile("softmax_backward"), gelu_forward_ = compile("gelu_forward"),
                gelu_backward_ = compile("gelu_backward"), classify_ = compile("classify"), adamw_ = compile("adamw");
  vaddr::allocation<float> parameters_, gradients_, means_, squares_, activations_;
  vaddr::allocation<int> text_;
  Weights weights_, d_weights_;
  std::vector<Layer> layers_;
  float *last_normed_, *logits_, *losses_;
  // The backward pass uses these again in each layer.
  float *d_x_, *d_narrow_, *d_wide_, *d_scores_, *row_means_, *row_scales_;
};
