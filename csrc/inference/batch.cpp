#include "inference/batch.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>

namespace nextloc {
namespace {

// Work is measured in int8 multiply-adds.
constexpr double kThreadStartupWork = 2e7;
constexpr uint64_t kWorkPerInterruptCheck = uint64_t{1} << 33;
// Duplicates of a context add no network work, so they are counted separately.
constexpr uint32_t kDuplicatesPerInterruptCheck = 1024;
constexpr int kMinRowsPerThread = 4;  // with fewer, loading the weights dominates the time
constexpr size_t kMaxBatchRows = 1 << 16, kMaxBatchSteps = 1 << 20;  // under 20 MB of contexts

using BlockCallback = std::function<void(size_t thread_index, size_t begin, size_t end)>;

// Splits [0, item_count) into blocks, and distributes them over the batch's threads.
void for_each_block(const Batch& batch, size_t item_count, const BlockCallback& process_block) {
  const Model& model = batch.workspaces[0]->model;
  const size_t thread_count = batch.workspaces.size();
  const size_t block_size =
      std::clamp<size_t>((item_count + thread_count - 1) / thread_count, 1, model.get_block_size());
  std::atomic<size_t> next_item{0};
  std::vector<std::exception_ptr> errors(thread_count);
  const auto run_worker = [&](size_t thread_index) {
    try {
      uint64_t work_since_check = 0;
      for (size_t begin; (begin = next_item.fetch_add(block_size)) < item_count;) {
        process_block(thread_index, begin, std::min(begin + block_size, item_count));
        work_since_check += uint64_t{model.get_cost()} * block_size;
        if (thread_index != 0 || !batch.check_interrupt ||
            work_since_check < kWorkPerInterruptCheck)
          continue;
        batch.check_interrupt();
        work_since_check = 0;
      }
    } catch (...) {
      next_item = item_count;  // stops the other workers
      errors[thread_index] = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> threads;  // joined at the end of this scope
    threads.reserve(thread_count - 1);
    try {
      for (size_t i = 1; i < thread_count; ++i) threads.emplace_back(run_worker, i);
    } catch (const std::exception&) {
      // Thread creation failed. The threads that did start process the whole batch.
    }
    run_worker(0);
  }
  for (const std::exception_ptr& error : errors)
    if (error) std::rethrow_exception(error);
}

// Returns whether the row needs the network. Otherwise this emits its answer, if it has one.
bool resolve_row(const Model& model, const Context& context, size_t thread_index, size_t row,
                 const RowCallback& callback) {
  if (!is_answerable(model.get_config(), context)) return false;
  if (context.is_last_step_queried)
    callback(thread_index, row, get_last_step_distribution(context));
  return !context.is_last_step_queried;
}

// Builds each block's contexts just before running them.
void run_streaming(const Batch& batch, const RowCallback& callback) {
  const Model& model = batch.workspaces[0]->model;
  const auto process_block = [&](size_t thread_index, size_t begin, size_t end) {
    Workspace& workspace = *batch.workspaces[thread_index];
    int context_count = 0;
    for (size_t row = batch.begin + begin; row < batch.begin + end; ++row) {
      workspace.contexts[context_count] = batch.get_context(row, workspace.buffers[context_count]);
      workspace.rows[context_count] = row;
      // A context that does not need the network is overwritten by the next one.
      context_count +=
          resolve_row(model, workspace.contexts[context_count], thread_index, row, callback);
    }
    const auto emit_row = [&](int index, const Distribution& distribution) {
      callback(thread_index, workspace.rows[index], distribution);
    };
    if (context_count)
      model.compute_distributions(workspace.contexts.data(), context_count, workspace.state,
                                  std::cref(emit_row));
  };
  for_each_block(batch, batch.end - batch.begin, std::cref(process_block));
}

// Builds all the contexts first, and runs one for each group of equal contexts.
void run_deduplicated(const Batch& batch, const RowCallback& callback) {
  const Model& model = batch.workspaces[0]->model;
  const size_t row_count = batch.end - batch.begin;
  const ContextBuffers buffers(batch.is_stored ? 0 : row_count, model.get_config().window_size);
  std::vector<Context> contexts;
  std::vector<uint32_t> order;
  contexts.reserve(row_count);
  order.reserve(row_count);
  for (uint32_t i = 0; i < row_count; ++i) {
    contexts.push_back(batch.get_context(batch.begin + i, buffers[batch.is_stored ? 0 : i]));
    if (resolve_row(model, contexts[i], 0, batch.begin + i, callback)) order.push_back(i);
  }
  const std::vector<uint32_t> group_offsets =
      batch.workspaces[0]->deduplicator.group_contexts(contexts.data(), order);

  const auto process_block = [&](size_t thread_index, size_t begin, size_t end) {
    Workspace& workspace = *batch.workspaces[thread_index];
    for (size_t group = begin; group < end; ++group)
      workspace.contexts[group - begin] = contexts[order[group_offsets[group]]];
    const auto emit_group = [&](int index, const Distribution& distribution) {
      const uint32_t group_begin = group_offsets[begin + index];
      const uint32_t group_end = group_offsets[begin + index + 1];
      for (uint32_t i = group_begin; i < group_end; ++i) {
        callback(thread_index, batch.begin + order[i], distribution);
        const bool is_check_due = (i + 1 - group_begin) % kDuplicatesPerInterruptCheck == 0;
        if (is_check_due && thread_index == 0 && batch.check_interrupt) batch.check_interrupt();
      }
    };
    model.compute_distributions(workspace.contexts.data(), static_cast<int>(end - begin),
                                workspace.state, std::cref(emit_group));
  };
  for_each_block(batch, group_offsets.size() - 1, std::cref(process_block));
}

}  // namespace

size_t max_batch_rows(const ModelConfig& config) {
  return std::min(kMaxBatchRows, kMaxBatchSteps / config.window_size);
}

int choose_thread_count(const Model& model, size_t row_count, int max_thread_count) {
  const double rows = static_cast<double>(row_count);
  const double useful_thread_count =
      std::min(rows * model.get_cost() / kThreadStartupWork, rows / kMinRowsPerThread);
  return static_cast<int>(std::clamp<double>(useful_thread_count, 1, max_thread_count));
}

void for_each_distribution(const Batch& batch, const RowCallback& callback) {
  if (batch.is_stored || batch.workspaces[0]->deduplicator.groups_by_prefix())
    run_deduplicated(batch, callback);
  else
    run_streaming(batch, callback);
}

void compute_top_k(const Batch& batch, int k, int32_t* codes, float* probabilities) {
  const Query query{k};
  const auto write_row = [&](size_t thread_index, size_t row, const Distribution& distribution) {
    const std::span<const Prediction> top =
        batch.workspaces[thread_index]->ranker.select_top(distribution, query);
    const Prediction padding{top.empty() ? distribution.get_code(0) : top[0].code, 0};
    for (size_t i = 0; i < static_cast<size_t>(k); ++i) {
      const Prediction& prediction = i < top.size() ? top[i] : padding;
      codes[row * k + i] = prediction.code;
      probabilities[row * k + i] = prediction.probability;
    }
  };
  for_each_distribution(batch, std::cref(write_row));
}

void compute_probabilities(const Batch& batch, float* probabilities) {
  const Model& model = batch.workspaces[0]->model;
  const auto write_row = [&](size_t, size_t row, const Distribution& original) {
    const Distribution distribution = original;  // a local copy, which the stores cannot alias
    const int location_count = model.get_config().location_count;
    float* output = probabilities + row * location_count;
    // A sparse distribution gets the prior's tail first, which its entries then overwrite.
    const bool is_sparse = distribution.codes;
    const float* dense_mass =
        is_sparse ? model.get_prior().probabilities.data() : distribution.mass;
    const float factor = is_sparse ? distribution.prior_mass : 1;
    for (int i = 0; i < location_count; ++i)
      output[i] = distribution.normalize_mass(factor * dense_mass[i]);
    for (int i = 0; is_sparse && i < distribution.count; ++i)
      if (distribution.codes[i] < location_count)
        output[distribution.codes[i]] = distribution.normalize_mass(distribution.mass[i]);
  };
  for_each_distribution(batch, std::cref(write_row));
}

void score_targets(const Batch& batch, const int32_t* targets, TargetScore* scores) {
  const auto score_row = [&](size_t thread_index, size_t row, const Distribution& distribution) {
    Ranker& ranker = batch.workspaces[thread_index]->ranker;
    const Ranker::TargetRank target = ranker.rank_target(distribution, targets[row]);
    const std::span<const Prediction> top = ranker.select_top(distribution, {1});
    const Prediction best = top.empty() ? Prediction{distribution.get_code(0), 0} : top[0];
    scores[row] = {target.rank, target.probability, best.code, best.probability};
  };
  for_each_distribution(batch, std::cref(score_row));
}

}  // namespace nextloc
