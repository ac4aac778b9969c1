// The distinct window prefixes in a block of contexts.
#pragma once

#include <span>
#include <vector>

#include "features/context.h"

namespace nextloc {

// A trie of a block's windows, stored level by level. The RNN state after a step depends only on
// the inputs up to that step, so it is computed once per trie node.
class PrefixTree {
 public:
  // Without `shares_prefixes`, every context has its own node at every step.
  PrefixTree(int step_count, int block_size, bool shares_prefixes);

  // Compares only adjacent contexts. Every context has its own node at the last step.
  void build(const Context* contexts, int context_count);

  // Nodes are indexed by step, and within a step in the order of the contexts.
  size_t get_first_node(int step) const { return step_offsets_[step]; }
  int get_node_count(int step) const { return step_offsets_[step + 1] - step_offsets_[step]; }
  int get_total_node_count() const { return step_offsets_.back(); }

  // For each node of `step`, the index of a context that has its prefix.
  std::span<const int32_t> get_rows(int step) const {
    return {&rows_[step_offsets_[step]], static_cast<size_t>(get_node_count(step))};
  }
  // For each node of `step`, its parent's index among the nodes of the previous step.
  const int32_t* get_parents(int step) const { return &parents_[step_offsets_[step]]; }

 private:
  int step_count_;
  bool shares_prefixes_;
  std::vector<int32_t> common_lengths_;  // (block_size) of the prefix shared with the previous row
  std::vector<int32_t> step_offsets_;    // (step_count + 1)
  std::vector<int32_t> rows_, parents_;  // (step_count * block_size)
};

}  // namespace nextloc
