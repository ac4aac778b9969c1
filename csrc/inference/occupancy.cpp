#include "inference/occupancy.h"

#include <algorithm>

namespace nextloc {
namespace {

constexpr float kFixedPointOne = 1u << 31;  // one user, so an int64_t holds up to 2^32 users

}  // namespace

void Occupancy::add_batch(const Batch& batch, int32_t code_count) {
  thread_sums_.resize(std::max(thread_sums_.size(), batch.workspaces.size()));
  for (Sums& sums : thread_sums_) sums.by_code.resize(code_count);
  for_each_distribution(batch, [&](size_t thread_index, size_t, const Distribution& distribution) {
    Sums& sums = thread_sums_[thread_index];
    int64_t* by_code = sums.by_code.data();
    const float scale = kFixedPointOne * distribution.scale;
    for (int i = 0; i < distribution.count; ++i)
      by_code[distribution.get_code(i)] +=
          static_cast<int64_t>(distribution.get_mass_without_prior(i, prior_) * scale + 0.5f);
    sums.tail_mass += static_cast<int64_t>(distribution.prior_mass * scale);
    sums.novel_mass += static_cast<int64_t>(distribution.novel_probability * kFixedPointOne);
  });
}

double Occupancy::get_expected_count(int32_t code) const {
  int64_t entry_mass = 0, tail_mass = 0;
  for (const Sums& sums : thread_sums_) {
    entry_mass += sums.by_code[code];
    tail_mass += sums.tail_mass;
  }
  const double tail_share = static_cast<double>(tail_mass) * prior_.get_probability(code);
  return (static_cast<double>(entry_mass) + tail_share) / kFixedPointOne;
}

double Occupancy::get_novel_count() const {
  int64_t total = 0;
  for (const Sums& sums : thread_sums_) total += sums.novel_mass;
  return static_cast<double>(total) / kFixedPointOne;
}

}  // namespace nextloc
