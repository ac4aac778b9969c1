// Multithreaded inference over a batch of contexts.
//
// Each function uses up to one thread per workspace. The threads are joined before it returns, so a
// forked child inherits no thread pool that could deadlock.
#pragma once

#include <functional>
#include <vector>

#include "inference/workspace.h"

namespace nextloc {

struct Batch {
  // Returns a row's context, whose arrays it may write into `buffer`. Must be thread-safe.
  using ContextProvider = std::function<Context(size_t row, ContextBuffer buffer)>;

  size_t begin, end;  // the half-open range of rows
  ContextProvider get_context;
  std::vector<Workspace*> workspaces;  // all of the same model
  bool is_stored = false;  // the contexts' arrays already exist, so the provider needs no buffer
  // If set, the calling thread runs this about every 20 ms. It may throw to cancel the batch.
  std::function<void()> check_interrupt = {};
};

// The recommended upper limit on a batch's rows. Larger batches share more computation, but use
// more memory.
size_t max_batch_rows(const ModelConfig& config);

// The number of threads, from 1 to `max_thread_count`, whose startup cost these rows amortize.
int choose_thread_count(const Model& model, size_t row_count, int max_thread_count);

using RowCallback = std::function<void(size_t thread_index, size_t row, const Distribution&)>;

// Calls `callback` for each answerable row, in any order.
//
// Equal contexts are computed once, except for contexts of a copy head that are not stored.
// Materializing all of a tracker's long histories costs up to 10%, and they rarely repeat.
void for_each_distribution(const Batch& batch, const RowCallback& callback);

// The outputs below are indexed by row. An unanswerable row's output is left unchanged.

// `codes` and `probabilities` are (rows, k). A row with fewer than k results is padded with its
// top-1 code and probability 0.
void compute_top_k(const Batch& batch, int k, int32_t* codes, float* probabilities);

// `probabilities` is (rows, location_count).
void compute_probabilities(const Batch& batch, float* probabilities);

// The model's result on a row's true next location.
struct TargetScore {
  int32_t rank;       // 1-based; 0 if the target is outside the model's output
  float probability;  // for rank 0, the probability of a novel location
  int32_t best;       // the top-1 code
  float best_probability;
};
void score_targets(const Batch& batch, const int32_t* targets, TargetScore* scores);

}  // namespace nextloc
