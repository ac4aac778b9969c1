#include "model/distribution.h"

#include <numeric>

namespace nextloc {

Prior::Prior(const std::vector<double>& weights) : sorted_codes(weights.size()) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  probabilities.reserve(weights.size());
  cumulative.reserve(weights.size());
  for (double weight : weights)
    probabilities.push_back(total ? static_cast<float>(weight / total) : 0);
  std::iota(sorted_codes.begin(), sorted_codes.end(), 0);
  std::ranges::sort(sorted_codes, [&](int32_t a, int32_t b) { return ranks_before(a, b); });
  double sum = 0;
  for (int32_t code : sorted_codes)
    cumulative.push_back(static_cast<float>(sum += probabilities[code]));
}

}  // namespace nextloc
