// Groups a batch's equal contexts, so that each distinct one is computed once.
#pragma once

#include <vector>

#include "config/model_config.h"
#include "features/context.h"

namespace nextloc {

// An MSD radix sort, whose time depends on the number of contexts and not on the number of
// locations. No result is cached between calls.
class ContextDeduplicator {
 public:
  explicit ContextDeduplicator(const ModelConfig& config);

  // If true, the sort key is the sequence of codes, so contexts with a common prefix also become
  // adjacent and can share RNN states. Otherwise it is a hash of the whole context.
  bool groups_by_prefix() const { return groups_by_prefix_; }

  // Permutes `order`, which holds indices of answerable contexts, so that equal contexts are
  // adjacent. Returns the offset of each group in `order`, followed by order.size().
  std::vector<uint32_t> group_contexts(const Context* contexts, std::vector<uint32_t>& order);

 private:
  uint32_t get_digit(uint32_t context_index, int level) const;
  void sort_range(uint32_t begin, uint32_t end, int level);

  bool groups_by_prefix_;
  int radix_, digit_count_;
  std::vector<uint32_t> digit_counts_;  // (radix_) all 0 between calls

  // The state of the current call.
  const Context* contexts_ = nullptr;
  uint32_t* order_ = nullptr;
  std::vector<uint64_t> hashes_;  // by context index; unused if groups_by_prefix_
  std::vector<uint32_t> sort_buffer_, group_offsets_;
};

}  // namespace nextloc
