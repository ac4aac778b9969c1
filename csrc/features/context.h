// The input of one prediction.
#pragma once

#include <algorithm>
#include <array>

#include "base/memory.h"
#include "config/position.h"
#include "config/timestamps.h"

namespace nextloc {

// Clamps the gap between two steps to kGapBits, the width that a tracker stores. A gap of over 24
// days is reduced by whole weeks, which preserves the time of day and the weekday.
constexpr int kGapBits = 21;
inline uint32_t clamp_gap_seconds(int64_t seconds) {
  constexpr int64_t kMaxSeconds = (1 << kGapBits) - 1;
  if (seconds > kMaxSeconds)
    seconds = kMaxSeconds - (kSecondsPerWeek - 1 - (seconds - kMaxSeconds - 1) % kSecondsPerWeek);
  return static_cast<uint32_t>(std::max<int64_t>(seconds, 0));
}

// The exact positions of the last steps' records, newest first.
using Fixes = std::array<Position, 3>;

// It does not own its arrays.
struct Context {
  const int32_t* codes = nullptr;  // (length) LocationIndex codes, oldest first
  int length = 0;                  // from 1 to window_size
  // Set by read_window if it skipped ids. Until read_times, ContextBuffer::seconds then holds each
  // step's age: its distance from the end of the caller's ids.
  bool has_skipped_ids = false;
  // The query time is in the last step's time slot, so that step is the answer.
  bool is_last_step_queried = false;

  // Optional inputs. A model ignores those for which it has no feature group.
  const int64_t* seconds = nullptr;  // (length) the steps' timestamps
  int64_t query_seconds = kNoTime;   // the timestamp to predict for; requires `seconds`
  Fixes fixes = {};
  std::span<const Position> unknown_positions = {};  // indexed by code - location_count
};

// Storage for one context's arrays.
struct ContextBuffer {
  int32_t* codes;    // (window_size)
  int64_t* seconds;  // (window_size)
};

// Both arrays share one allocation. With two, glibc returns the memory to the OS after each batch,
// and the page faults take up to 10% of the batch's time.
class ContextBuffers {
 public:
  ContextBuffers(size_t context_count, size_t window_size)
      : window_size_(window_size),
        step_count_(context_count * window_size),
        storage_(uint64_t{step_count_} * (sizeof(int64_t) + sizeof(int32_t))) {}

  ContextBuffer operator[](size_t index) const {
    int64_t* seconds = reinterpret_cast<int64_t*>(storage_.get());
    int32_t* codes = reinterpret_cast<int32_t*>(seconds + step_count_);
    return {codes + index * window_size_, seconds + index * window_size_};
  }

 private:
  size_t window_size_, step_count_;
  AlignedBuffer<char> storage_;
};

}  // namespace nextloc
