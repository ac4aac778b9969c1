// Ranks each window's target under the history baselines and the Markov baselines.
#pragma once

#include "model/training_batch.h"

namespace nextloc {

// A rank counts from 1, and is 0 if the target is not on the baseline's list.
struct BaselineResult {
  int32_t rank, list_length;
};

// In the order of the labels in nextloc_min/evaluation/baselines.py.
enum HistoryBaseline { kStay, kPreviousFirst, kMostRecent, kMostFrequent, kOwnMarkov };
constexpr int kHistoryBaselineCount = 5, kMarkovOrderCount = 2;

// `results` is (windows, kHistoryBaselineCount). Ties are broken by step count, then by recency.
void rank_history_baselines(const CodedWindows& windows, std::span<const int32_t> targets,
                            int location_count, BaselineResult* results);

// Transition counts in compressed sparse rows, with ascending codes in each row.
struct TransitionCounts {
  std::span<const int64_t> rows;  // (windows) the row that each window reads
  std::span<const int64_t> row_offsets, codes, counts;
};

// `results` is (windows, kMarkovOrderCount). Order 2 backs off to order 1, that to the current
// location, and that to the lower code. The first-order row of a window is its current location.
void rank_markov_baselines(const TransitionCounts& first_order,
                           const TransitionCounts& second_order, std::span<const int32_t> targets,
                           BaselineResult* results);

}  // namespace nextloc
