// A discrete-time survival model of the dwell time at the current location.
#pragma once

#include <span>

#include "model/weights.h"

namespace nextloc {

class DwellHead {
 public:
  explicit DwellHead(const Weights& weights);  // `weights` must outlive the head

  // Returns the median time in seconds from the last step until the user leaves, conditional on not
  // having left within `elapsed_seconds`. `step_features` are those of the last step.
  int64_t predict_median(const float* step_features, int64_t elapsed_seconds) const;

 private:
  const Matrix& hidden_layer_;  // (kDwellHiddenSize, step features)
  const Matrix& hazard_layer_;  // (kDwellBinCount, kDwellHiddenSize): log odds of leaving per bin
  std::span<const int32_t> bin_ends_;  // (kDwellBinCount), in seconds after the last step
};

}  // namespace nextloc
