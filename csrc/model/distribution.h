// The model's output for one context: a probability distribution over locations.
#pragma once

#include <algorithm>
#include <vector>

#include "base/memory.h"

namespace nextloc {

// A context-independent distribution over the known locations. The copy head uses it to spread the
// probability of its "any known location" class.
struct Prior {
  explicit Prior(const std::vector<double>& weights = {});

  // Orders by descending probability, then by ascending code.
  bool ranks_before(int32_t a, int32_t b) const {
    return probabilities[a] > probabilities[b] || (probabilities[a] == probabilities[b] && a < b);
  }
  bool contains(int32_t code) const { return static_cast<size_t>(code) < probabilities.size(); }
  float get_probability(int32_t code) const { return contains(code) ? probabilities[code] : 0; }
  // Inverse transform sampling: maps `quantile`, from 0 to 1, to a location code.
  int32_t sample_code(double quantile) const {
    const auto position = std::lower_bound(cumulative.begin(), cumulative.end() - 1, quantile);
    return sorted_codes[position - cumulative.begin()];
  }

  std::vector<float> probabilities;   // (location_count) indexed by code; sums to 1
  std::vector<int32_t> sorted_codes;  // (location_count) the codes, sorted by ranks_before
  std::vector<float> cumulative;      // (location_count) cumulative probabilities in that order
};

// Unnormalized probabilities ("masses") of a list of entries: every location for the softmax head,
// the context's candidates for the copy head. Each known location also gets a part of `prior_mass`
// in proportion to the Prior. An entry's mass already includes that part.
struct Distribution {
  const float* mass;     // (count), zero-padded to a multiple of kFloatPadding
  const int32_t* codes;  // (count), or null if entry i has code i
  int count;
  float scale;  // converts a mass to a probability
  float prior_mass = 0;
  float novel_probability = 0;  // of any location that is neither known nor listed

  int32_t get_code(int index) const { return codes ? codes[index] : index; }
  float get_mass_without_prior(int index, const Prior& prior) const {
    return mass[index] - prior_mass * prior.get_probability(get_code(index));
  }
  float normalize_mass(float value) const { return std::min(value * scale, 1.0f); }
};

}  // namespace nextloc
