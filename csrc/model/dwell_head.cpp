#include "model/dwell_head.h"

#include <algorithm>
#include <cmath>

#include "config/tensor_names.h"

namespace nextloc {

[[gnu::cold]] DwellHead::DwellHead(const Weights& weights)
    : hidden_layer_(weights.get_matrix(tensors::kDwellHiddenLayer)),
      hazard_layer_(weights.get_matrix(tensors::kDwellHazardLayer)),
      bin_ends_(weights.get_array<int32_t>(tensors::kDwellBinEnds)) {
  check_argument(bin_ends_[0] >= 0 && std::ranges::is_sorted(bin_ends_), tensors::kDwellBinEnds,
                 " is out of order; expected nonnegative values in ascending order");
}

int64_t DwellHead::predict_median(const float* step_features, int64_t elapsed_seconds) const {
  alignas(64) float hidden[kDwellHiddenSize], log_odds[kDwellBinCount];
  hidden_layer_.multiply(step_features, hidden_layer_.get_input_size(), 1, hidden);
  for (float& value : hidden) value = std::max(value, 0.0f);
  hazard_layer_.multiply(hidden, kDwellHiddenSize, 1, log_odds);
  double survival_probability = 1;
  for (int bin = 0; bin < kDwellBinCount; ++bin) {
    if (bin_ends_[bin] <= elapsed_seconds) continue;
    survival_probability /= 1 + std::exp(static_cast<double>(log_odds[bin]));
    if (survival_probability <= 0.5) return bin_ends_[bin];
  }
  // The median is beyond the bins that training covered, so extrapolate from the elapsed time.
  return std::max<int64_t>(bin_ends_.back(), 2 * elapsed_seconds);
}

}  // namespace nextloc
