// Features for a batch of training windows, from the same extractor that inference uses.
#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "features/extractor.h"
#include "model/distribution.h"

namespace nextloc {

// A view of windows of location codes, as training and evaluation cut them from paths.
class CodedWindows {
 public:
  // All but `codes` are optional: a null span means that the input is absent.
  struct Arrays {
    size_t row_count;
    int width;
    std::span<const int32_t> codes;    // (rows, width) padded on the left with -1
    std::span<const int64_t> seconds;  // (rows, width) a row that ends in kNoTime has no times
    std::span<const int64_t> query_seconds;      // (rows)
    std::span<const int32_t> fixes;              // (rows, 3, 2)
    std::span<const int32_t> unknown_positions;  // (unknown locations, 2)
    std::span<const bool> has_positions;         // (rows) which rows see unknown_positions
  };

  explicit CodedWindows(const Arrays& arrays);  // the data must outlive it

  size_t size() const { return arrays_.row_count; }
  int width() const { return arrays_.width; }
  Context operator[](size_t row) const;

  // Each throws an error of kind kBadArgument on a mismatch.
  void check_width(const ModelConfig& config) const;
  void check_row_count(const char* name, size_t length) const;

 private:
  Arrays arrays_;
};

// A model's statistics of all users or, in training, of the users outside one fold.
class FoldStatistics {
 public:
  struct Arrays {
    // The transition table, as the constructor of Transitions takes it.
    std::span<const uint64_t> keys;
    std::span<const uint8_t> sizes;
    std::span<const int32_t> locations;
    std::span<const uint16_t> counts;
    std::span<const uint16_t> user_counts;
    std::span<const int32_t> positions;  // (locations, 2)
    // (locations) whether the location may be a candidate though nobody visited it
    std::span<const uint8_t> is_eligible;
  };

  FoldStatistics(std::string_view header, const Arrays& arrays);  // copies the data
  FoldStatistics(const FoldStatistics&) = delete;

  const ModelConfig config;
  const Transitions transitions;
  const SpatialIndex spatial_index;
  const Prior prior;
  std::mutex extractor_mutex;
  FeatureExtractor extractor;  // has mutable buffers
};

// Row-major arrays. Those with a row per candidate or per attended step concatenate all windows.
struct TrainingBatch {
  static constexpr size_t kCountsPerWindow = 3;

  size_t step_feature_count = 0;     // per window, over all of its RNN steps
  std::vector<float> step_features;  // (windows, step_feature_count)
  std::vector<int32_t> counts;       // (windows, 3) candidates, window candidates, attended steps
  std::vector<float> target_priors;  // (windows) the target's share of the prior
  std::vector<int32_t> codes;        // (candidates)
  std::vector<float> priors;         // (candidates)
  // (candidates, features). The last two are empty if the model lacks their feature group.
  std::vector<float> candidate_features, geography_features, fix_features;
  // (window candidates, age_count) 1 at each age at which the candidate occurs in the window.
  std::vector<float> ages;
  // (attended steps, 1 + kAttentionFactorCount) the step's candidate, and then its row for each
  // factor. The rows of the attention mode with a query time follow those of the mode without.
  std::vector<int32_t> attention_indices;
};

// Window i uses the statistics in folds[fold_indices[i]]. Threads may share the folds.
TrainingBatch build_training_batch(std::span<FoldStatistics* const> folds,
                                   std::span<const int32_t> fold_indices,
                                   const CodedWindows& windows, std::span<const int32_t> targets);

// Fills `keys` and `locations`, both (windows, kUpdatesPerStep), with the entries of the transition
// table that each window's target increments.
void collect_transition_updates(const CodedWindows& windows, std::span<const int32_t> targets,
                                int location_count, uint64_t* keys, int32_t* locations);

}  // namespace nextloc
