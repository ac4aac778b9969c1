// The expected number of users at each location: the sum of their predicted distributions.
#pragma once

#include <vector>

#include "inference/batch.h"

namespace nextloc {

class Occupancy {
 public:
  // `prior` must outlive this object.
  explicit Occupancy(const Prior& prior) : prior_(prior) {}

  // Every code in the batch must be below `code_count`.
  void add_batch(const Batch& batch, int32_t code_count);

  double get_expected_count(int32_t code) const;
  // The expected number of users at a location that the model cannot name.
  double get_novel_count() const;

 private:
  // Fixed-point addition is associative, so the result is independent of the thread count.
  struct alignas(64) Sums {
    std::vector<int64_t> by_code;  // excludes the location's share of tail_mass
    int64_t tail_mass = 0, novel_mass = 0;
  };

  const Prior& prior_;
  std::vector<Sums> thread_sums_;
};

}  // namespace nextloc
