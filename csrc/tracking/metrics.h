// A tracker's live metrics: event counts, and the accuracy of its predictions.
#pragma once

#include <bit>
#include <cmath>

#include "inference/workspace.h"
#include "tracking/user_store.h"

namespace nextloc {

// The fraction of true values in a sliding window of observations.
class RollingRate {
 public:
  // Only before the first observation, unless `window_size` is unchanged.
  void set_window_size(size_t window_size) { bits_.resize(window_size / 8); }

  void add_observation(bool value) {
    if (next_index_ >= 8 * bits_.size()) next_index_ = 0;
    const size_t index = next_index_++;
    uint8_t& byte = bits_[index / 8];
    const int bit = 1 << index % 8;
    true_count_ += value - ((byte & bit) != 0);
    byte = static_cast<uint8_t>(value ? byte | bit : byte & ~bit);
    size_ = std::max(size_, next_index_);
  }
  size_t size() const { return size_; }
  double get_rate() const { return size_ ? static_cast<double>(true_count_) / size_ : NAN; }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(next_index_, size_);
    archive.process_bytes(bits_.data(), bits_.size());
    true_count_ = 0;
    for (uint8_t byte : bits_) true_count_ += std::popcount(byte);
  }

 private:
  static constexpr size_t kDefaultWindowSize = 10'000;

  std::vector<uint8_t> bits_ = std::vector<uint8_t>(kDefaultWindowSize / 8);  // a ring buffer
  uint32_t next_index_ = 0, size_ = 0;
  int32_t true_count_ = 0;
};

// The fields of the public Tracker.stats(). A rate is NaN before its first observation.
struct TrackerStats {
  uint64_t users, events, late, repeated, evicted, expired, scored;
  double accuracy, stay_put, unknown_share;
};

struct TrackerMetrics {
  uint64_t event_count = 0, late_count = 0, repeated_count = 0;
  uint64_t evicted_count = 0, expired_count = 0;
  RollingRate accuracy, stay_rate, unknown_rate;

  // With time slots every user has a step per slot, so a day spans many more observations.
  void resize_for_rule(const StepRule& rule) {
    constexpr size_t kSlotWindowSize = 100'000;
    if (!rule.slot_ms) return;
    accuracy.set_window_size(kSlotWindowSize);
    stay_rate.set_window_size(kSlotWindowSize);
  }

  TrackerStats to_stats(size_t user_count) const {
    return {.users = user_count,
            .events = event_count,
            .late = late_count,
            .repeated = repeated_count,
            .evicted = evicted_count,
            .expired = expired_count,
            .scored = accuracy.size(),
            .accuracy = accuracy.get_rate(),
            .stay_put = stay_rate.get_rate(),
            .unknown_share = unknown_rate.get_rate()};
  }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(event_count, late_count, repeated_count, evicted_count, expired_count);
    for (RollingRate* rate : {&accuracy, &stay_rate, &unknown_rate}) rate->serialize(archive);
  }
};

// Scores top-1 predictions when the steps that they predict close. A user's pending_predictions
// each hold a location's fingerprint, kDeferredPrediction, or 0 for none.
class PredictionScorer {
 public:
  // `model` must outlive the scorer.
  explicit PredictionScorer(const Model& model) : model_(&model) {}

  // Registers `location` as the prediction for the user's next step.
  static void record_prediction(UserStore& users, int32_t row, int32_t location);

  // Call this before the step is appended. `slot` is its index, under time slots.
  void score_step(UserStore& users, int32_t row, int32_t location, int64_t slot, bool is_empty_slot,
                  TrackerMetrics& metrics);

 private:
  const Model* model_;
  std::unique_ptr<Workspace> workspace_;  // created for the first deferred prediction
};

}  // namespace nextloc
