// The mutable buffers that one thread needs to run a model.
#pragma once

#include "inference/deduplication.h"
#include "inference/ranking.h"
#include "model/model.h"

namespace nextloc {

// The answer to a context with is_last_step_queried: all the probability is on its last step.
Distribution get_last_step_distribution(const Context& context);

struct Workspace {
  // `model` must outlive the workspace.
  explicit Workspace(const Model& model);

  // `context` must be answerable. Both results are valid until the workspace is next used.
  Distribution compute_distribution(const Context& context);
  std::span<const Prediction> predict(const Context& context, const Query& query) {
    return ranker.select_top(compute_distribution(context), query);
  }

  const Model& model;
  Model::State state;
  Ranker ranker;
  LocationIndex location_index;  // the codes of a single window that is read into this workspace
  // One block of a batch: its contexts, their row numbers, and storage for their arrays.
  std::vector<Context> contexts;
  std::vector<size_t> rows;
  ContextBuffers buffers;
  ContextDeduplicator deduplicator;
};

}  // namespace nextloc
