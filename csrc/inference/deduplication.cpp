#include "inference/deduplication.h"

#include <algorithm>
#include <string_view>
#include <utility>

namespace nextloc {
namespace {

constexpr int kHashDigitCount = 5, kHashDigitBits = 12, kHashRadix = 1 << kHashDigitBits;

uint64_t hash_context(const Context& context) {
  const std::string_view code_bytes(reinterpret_cast<const char*>(context.codes),
                                    context.length * sizeof(int32_t));
  const uint64_t last_seconds = context.seconds ? context.seconds[context.length - 1] : 0;
  return hash_mix(std::hash<std::string_view>()(code_bytes) ^
                  hash_mix(last_seconds ^ hash_mix(context.query_seconds)) ^ context.fixes[0].lat);
}

bool are_contexts_equal(const Context& left, const Context& right) {
  const auto are_arrays_equal = [&](auto* first, auto* second) {
    return first && second ? std::equal(first, first + left.length, second) : first == second;
  };
  return left.length == right.length && are_arrays_equal(left.codes, right.codes) &&
         are_arrays_equal(left.seconds, right.seconds) &&
         left.query_seconds == right.query_seconds && left.fixes == right.fixes &&
         left.unknown_positions.data() == right.unknown_positions.data() &&
         left.unknown_positions.size() == right.unknown_positions.size();
}

}  // namespace

// A softmax head reads only the codes, and only full windows of known locations.
ContextDeduplicator::ContextDeduplicator(const ModelConfig& config)
    : groups_by_prefix_(config.head_type == HeadType::kSoftmax),
      radix_(groups_by_prefix_ ? config.location_count : kHashRadix),
      digit_count_(groups_by_prefix_ ? config.window_size : kHashDigitCount) {}

std::vector<uint32_t> ContextDeduplicator::group_contexts(const Context* contexts,
                                                          std::vector<uint32_t>& order) {
  const uint32_t context_count = static_cast<uint32_t>(order.size());
  digit_counts_.resize(radix_);
  contexts_ = contexts;
  order_ = order.data();
  sort_buffer_.resize(context_count);
  group_offsets_.clear();
  // Reserved so that sort_range cannot throw and leave digit_counts_ nonzero.
  group_offsets_.reserve(context_count + 1);
  if (!groups_by_prefix_ && context_count) {
    hashes_.resize(std::ranges::max(order) + 1);
    for (uint32_t index : order) hashes_[index] = hash_context(contexts[index]);
  }
  if (context_count) sort_range(0, context_count, 0);
  group_offsets_.push_back(context_count);
  return std::move(group_offsets_);
}

inline uint32_t ContextDeduplicator::get_digit(uint32_t context_index, int level) const {
  if (groups_by_prefix_) return contexts_[context_index].codes[level];
  return (hashes_[context_index] >> kHashDigitBits * level) % kHashRadix;
}

// The contexts in order_[begin, end) have equal digits at every level before `level`.
[[gnu::noinline]] void ContextDeduplicator::sort_range(uint32_t begin, uint32_t end, int level) {
  if (end - begin == 1 || level == digit_count_) {
    group_offsets_.push_back(begin);
    // Equal codes imply equal contexts, but hashes may collide.
    for (uint32_t i = begin + 1; !groups_by_prefix_ && i < end; ++i)
      if (!are_contexts_equal(contexts_[order_[i]], contexts_[order_[i - 1]]))
        group_offsets_.push_back(i);
    return;
  }
  // A counting sort that visits only the digits that occur, in order of first occurrence. Once a
  // digit's bucket is allocated, its counter holds kAllocated plus the bucket's next free index.
  constexpr uint32_t kAllocated = 1u << 31;
  for (uint32_t i = begin; i < end; ++i) ++digit_counts_[get_digit(order_[i], level)];
  for (uint32_t i = begin, next_bucket = begin; i < end; ++i) {
    uint32_t& counter = digit_counts_[get_digit(order_[i], level)];
    if (counter < kAllocated) next_bucket += std::exchange(counter, kAllocated + next_bucket);
    sort_buffer_[counter++ - kAllocated] = order_[i];
  }
  for (uint32_t i = begin; i < end; ++i) {
    order_[i] = sort_buffer_[i];
    digit_counts_[get_digit(order_[i], level)] = 0;
  }

  for (uint32_t bucket_end = begin; begin < end; begin = bucket_end) {
    const uint32_t digit = get_digit(order_[begin], level);
    while (bucket_end < end && get_digit(order_[bucket_end], level) == digit) ++bucket_end;
    sort_range(begin, bucket_end, level + 1);
  }
}

}  // namespace nextloc
