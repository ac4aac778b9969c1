// Computes the features of config/feature_schema.h, for both training and inference.
#pragma once

#include <optional>
#include <vector>

#include "features/spatial_features.h"
#include "features/transitions.h"

namespace nextloc {

// Storage for the features of several contexts, whose candidates are packed contiguously.
class FeatureBuffers {
 public:
  FeatureBuffers(const ModelConfig& config, int context_count);

  // `candidate_offset` is the total candidate count of the preceding contexts. `step_features` is
  // the caller's storage for the RNN steps, oldest first and `step_stride` floats apart.
  FeatureView get_view(int context_index, size_t candidate_offset, float* step_features,
                       size_t step_stride) const {
    return {.last_step_features = step_features + (rnn_step_count_ - 1) * step_stride,
            .step_stride = step_stride,
            .codes = codes_.get() + candidate_offset,
            .candidates = candidates_.get() + candidate_offset,
            .geography = geography_.get() + candidate_offset,
            .fixes = fixes_.get() + candidate_offset,
            .visits = visits_.get() + context_index * (window_size_ + 1),
            .attention_indices = attention_indices_.get() + context_index * window_size_};
  }

 private:
  size_t window_size_, rnn_step_count_, candidate_capacity_;
  AlignedBuffer<int32_t> codes_;
  AlignedBuffer<CandidateFeatures> candidates_;
  AlignedBuffer<GeographyFeatures> geography_;
  AlignedBuffer<FixFeatures> fixes_;
  AlignedBuffer<Visit> visits_;
  AlignedBuffer<AttentionIndices> attention_indices_;
};

// Not thread-safe. The constructor's arguments must outlive it.
class FeatureExtractor {
 public:
  FeatureExtractor(const ModelConfig& config, const Transitions& transitions,
                   const SpatialIndex& spatial_index);

  static int get_max_candidate_count(const ModelConfig& config) {
    return config.window_size + kLookupCount * kMaxRowEntries + SpatialIndex::kNeighborCount;
  }

  void extract_features(const Context& context, FeatureView& output);

 private:
  using Rows = std::array<const Transitions::Row*, kLookupCount>;

  int32_t& find_unknown_slot(int32_t code, const int32_t* candidate_codes);
  int write_window_features(const FeatureView& view);
  void write_step_features(const FeatureView& view, int successor_count, const Rows& rows) const;

  const ModelConfig& config_;
  const Transitions& transitions_;
  const SpatialIndex& spatial_index_;
  std::optional<SpatialFeatureExtractor> spatial_extractor_;
  int rnn_step_count_, location_count_;
  // A slot is a location's candidate index, or -1. All slots are -1 between calls.
  std::vector<int32_t> known_slots_;    // (location_count) indexed by code
  std::vector<int32_t> unknown_slots_;  // a hash table with linear probing
  std::vector<int32_t> recent_visits_;  // (window_size + 1) the visits to kCurrent and kPrevious
  std::vector<float> decay_tail_sums_;  // (window_size + 1) the total weight of this age and older
  std::vector<float> powers_of_half_;   // (window_size + 1)
};

}  // namespace nextloc
