// Trains on all members of a group, which may be one. Each takes some sequences of the batch, and gets the sum of the gradients
// only for its share of the parameters. It updates those, so it needs the optimizer's moments of no others, and passes them on.
#pragma once

#include "trainer.hpp"

class Team {
 public:
  // Only the member of rank 0 calls `initial`; see Trainer::load.
  template <class Initial>
  Team(const std::vector<vaddr::stream>& streams, const vaddr::group& group, const Config& config, const Recipe& recipe, Initial initial)
      : streams_(streams), group_(group), count_(Weights::count(config)) {
    if (std::size_t(recipe.batch) < group.size()) {
      throw std::runtime_error("--batch must give a sequence to each of the " + std::to_string(group.size()) + " devices");
    }
    for (const vaddr::stream& stream : streams) {
      const std::uint32_t rank = group.first_rank() + trainers_.size();
      const auto [first_sequence, sequences_end] = group.share(rank, recipe.batch);
      const auto [first, end] = group.share(rank, count_);
      trainers_.emplace_back(stream, config, recipe, Shard{first_sequence, sequences_end - first_sequence, first, end - first});
      parameters_.push_back(trainers_.back().parameters());
      gradients_.push_back(trainers_.back().gradients());
      losses_.push_back(stream.device().allocate<float>(1));
    }
    if (group.first_rank() == 0) trainers_[0].load(initial);
    group.broadcast(parameters_, count_, 0);
    sync();
  }

  // Learns from a batch, and returns its mean loss before the update.
  double step(const int* text) {
    for (Trainer& trainer : trainers_) trainer.start_step(text);
    const double loss = sum_losses();
    for (Trainer& trainer : trainers_) trainer.find_gradients();
    group_.reduce_scatter(gradients_, count_);
    for (Trainer& trainer : trainers_) trainer.update();
    group_.all_gather(parameters_, count_);
    sync();
    return loss;
  }

  // These are on the first stream's device. Every process must call gather_gradients, for those of the last step.
  const float* parameters() const { return parameters_[0]; }
  const float* gather_gradients() const {
    group_.all_gather(gradients_, count_);
    return gradients_[0];
  }

 private:
  double sum_losses() const {
    if (group_.size() == 1) return trainers_[0].loss();
    std::vector<float*> parts;
    for (std::size_t index = 0; index < streams_.size(); index++) {
      parts.push_back(losses_[index].get());
      streams_[index].set(parts.back(), float(trainers_[index].loss()));
    }
    group_.all_reduce(parts, 1);
    return streams_[0].get(parts[0]);
  }

  void sync() const {
    for (const vaddr::stream& stream : streams_) stream.sync();
  }

  std::vector<vaddr::stream> streams_;
  vaddr::group group_;
  std::size_t count_;
  std::vector<Trainer> trainers_;
  std::vector<float*> parameters_, gradients_;
  std::vector<vaddr::allocation<float>> losses_;
};
