// The options of one ranked prediction.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace nextloc {

// The result list ends after `max_results` locations, once its probabilities sum to `coverage`, or
// before the first probability below `min_probability`, whichever comes first.
struct Query {
  int max_results;                                   // the public argument `k`, `cap` or `capacity`
  std::optional<double> coverage = {};               // in (0, 1]
  std::optional<std::vector<int32_t>> allowed = {};  // sorted, distinct location codes
  double min_probability = 0;                        // the public argument `least`; in [0, 1]

  // Throws kBadArgument if a field is out of range. `max_results_name` is the name of the public
  // argument that set `max_results`.
  void validate(const char* max_results_name = "k") const;
};

}  // namespace nextloc
