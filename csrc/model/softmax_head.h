// The head of the "paper" preset: a softmax over all known locations.
#pragma once

#include <algorithm>

#include "model/location_head.h"
#include "model/weights.h"

namespace nextloc {

class SoftmaxHead final : public LocationHead {
 public:
  SoftmaxHead(const ModelConfig& config, const Weights& weights)
      : kernels_(weights.get_kernels()), location_count_(config.location_count) {}

  Traits get_traits() const override {
    return {.max_block_size = 120, .cost = 0, .shares_prefixes = true};
  }

  Distribution compute_distribution(int /*row*/, float* logits, State&) const override {
    const int padded_count = round_up(location_count_, kFloatPadding);
    const float total = kernels_.exponentiate_logits(logits, padded_count);
    std::fill(logits + location_count_, logits + padded_count, 0.0f);
    return {.mass = logits, .codes = nullptr, .count = location_count_, .scale = 1 / total};
  }

 private:
  const Kernels& kernels_;
  int location_count_;
};

}  // namespace nextloc
