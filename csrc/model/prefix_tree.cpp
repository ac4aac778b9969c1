#include "model/prefix_tree.h"

#include <algorithm>

namespace nextloc {

PrefixTree::PrefixTree(int step_count, int block_size, bool shares_prefixes)
    : step_count_(step_count),
      shares_prefixes_(shares_prefixes),
      common_lengths_(block_size),
      step_offsets_(step_count + 1),
      rows_(block_size * step_count),
      parents_(rows_.size()) {}

void PrefixTree::build(const Context* contexts, int context_count) {
  for (int row = 1; row < context_count && shares_prefixes_; ++row) {
    const int32_t* codes = contexts[row].codes;
    const int32_t* mismatch =
        std::mismatch(codes, codes + step_count_ - 1, contexts[row - 1].codes).first;
    common_lengths_[row] = static_cast<int32_t>(mismatch - codes);
  }
  // A row adds a node at each step beyond its common prefix. The loop is branchless: it writes a
  // node for every row, and advances node_count only for a new one.
  int node_count = 0;
  for (int step = 0; step < step_count_; ++step) {
    for (int row = 0, parent = -1; row < context_count; ++row) {
      parent += common_lengths_[row] < step;
      rows_[node_count] = row;
      parents_[node_count] = parent;
      node_count += common_lengths_[row] <= step;
    }
    step_offsets_[step + 1] = node_count;
  }
}

}  // namespace nextloc
