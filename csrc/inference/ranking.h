// Ranks the locations of a distribution by probability.
#pragma once

#include <span>
#include <vector>

#include "inference/query.h"
#include "math/kernels.h"
#include "model/distribution.h"

namespace nextloc {

struct Prediction {
  int32_t code;
  float probability;
};

// Holds one thread's buffers. A distribution has explicit entries, and a tail that the prior
// spreads over the other known locations. A tie goes to the earlier entry, and to an entry over a
// tail location.
class Ranker {
 public:
  struct TargetRank {
    int rank;  // 1-based; 0 for a location that is in neither the entries nor the tail
    float probability;
  };

  Ranker(const Kernels& kernels, const Prior& prior);

  // Locations with nonzero probability, in descending order. Valid until the next call.
  std::span<const Prediction> select_top(const Distribution& distribution, const Query& query);

  TargetRank rank_target(const Distribution& distribution, int32_t code) const;

 private:
  int sort_entries(const Distribution& distribution, int max_count);
  void merge_with_tail(const Distribution& distribution, int sorted_count, int max_count,
                       const Query& query);
  void select_allowed(const Distribution& distribution, const Query& query);
  void set_entry_flags(const Distribution& distribution, bool value);
  bool append_result(int32_t code, float probability, const Query& query);

  const Kernels& kernels_;
  const Prior& prior_;
  std::vector<int32_t> entry_order_;
  std::vector<bool> is_entry_;  // (location_count) all false between calls
  std::vector<Prediction> results_;
  double cumulative_probability_ = 0;  // of results_
  bool is_limit_reached_ = false;      // the query's coverage or min_probability ended results_
};

}  // namespace nextloc
