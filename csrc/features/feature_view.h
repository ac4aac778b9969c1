// The output of feature extraction for one context.
#pragma once

#include <bit>
#include <cstring>

#include "config/feature_schema.h"
#include "math/kernels.h"

namespace nextloc {

// The candidates are the window's distinct locations, newest first, followed by those from the
// transition table and the spatial index. kPrevious applies only if the window has two locations.
constexpr int kCurrent = 0, kPrevious = 1;

// FeatureBuffers sets the pointers, and FeatureExtractor writes the arrays and the other fields.
struct FeatureView {
  float* last_step_features;      // the newest RNN step's features, with the groups concatenated
  size_t step_stride;             // in floats; older steps have lower addresses
  int32_t* codes;                 // (max_candidate_count + 1)
  CandidateFeatures* candidates;  // (max_candidate_count)
  GeographyFeatures* geography;   // (max_candidate_count) if has_geography
  FixFeatures* fixes;             // (max_candidate_count) if has_fixes
  Visit* visits;                  // (window_size + 1) as written by find_visits
  AttentionIndices* attention_indices;  // (window_size) per step, newest first, if has_times

  int candidate_count = 0, window_candidate_count = 0, visit_count = 0;
  bool has_times = false, has_query_time = false, has_geography = false, has_fixes = false;

  int get_window_length() const { return visits[visit_count].age; }

  float* get_step_features(int age) const { return last_step_features - age * step_stride; }

  // Copies one group's features to `offset` floats into the features of the step with this age.
  void write_step_features(int age, int offset, const auto& features) const {
    std::memcpy(get_step_features(age) + offset, &features, sizeof features);
  }
};

// A positive float's bits, as an integer less kBitsOfOne, approximate 2^23 times its log2.
constexpr int32_t kBitsOfOne = std::bit_cast<int32_t>(1.0f);
constexpr float kLogScalePerBit = 0x1p-23f / 3;

// log2(1 + value) / 3, exact where 1 + value is a power of two and linear in between.
inline float approx_log2p1(float value) {
  return static_cast<float>(std::bit_cast<int32_t>(1 + value) - kBitsOfOne) * kLogScalePerBit;
}

}  // namespace nextloc
