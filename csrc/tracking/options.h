// A tracker's options, for construction and for restoring a snapshot.
#pragma once

#include <algorithm>
#include <optional>

#include "config/model_config.h"

namespace nextloc {

// An unset option takes its default in a new tracker, and its saved value in a restored one.
struct TrackerOptions {
  static constexpr int64_t kDefaultCapacity = 2'500'000, kMaxCapacity = 1 << 30;

  std::optional<int64_t> capacity = {};      // beyond it, the least recent user is evicted
  std::optional<int64_t> idle_seconds = {};  // a user expires after this timeout; 0 for never
  std::optional<int64_t> history = {};       // steps per user; the model's window also limits it

  void validate() const {
    if (capacity)
      check_argument(*capacity >= 1 && *capacity <= kMaxCapacity, "capacity is ", *capacity,
                     "; expected 1 to ", kMaxCapacity, " users");
    if (idle_seconds)
      check_argument(*idle_seconds >= 0, "idle is ", *idle_seconds, "; expected >= 0 seconds");
    if (history) check_argument(*history >= 1, "history is ", *history, "; expected >= 1 step");
  }
};

// The options in effect, in the types that a snapshot stores.
struct TrackerLimits {
  uint32_t capacity = TrackerOptions::kDefaultCapacity;
  int64_t idle_seconds = 0;
  int32_t history = kMaxWindow;

  // Idle time is measured in ticks, so a user expires at most one tick late.
  static constexpr int kTicksPerIdleTimeout = 32;
  int64_t get_tick_ms() const { return 1000 * idle_seconds / kTicksPerIdleTimeout; }

  // Replaces the limits that `options` sets, and validates all three.
  void apply_options(const TrackerOptions& options) {
    const TrackerOptions merged{options.capacity.value_or(capacity),
                                options.idle_seconds.value_or(idle_seconds),
                                options.history.value_or(history)};
    merged.validate();
    capacity = static_cast<uint32_t>(*merged.capacity);
    idle_seconds = std::min<int64_t>(*merged.idle_seconds, UINT32_MAX);
    history = static_cast<int32_t>(std::min<int64_t>(*merged.history, kMaxWindow));
  }
};

}  // namespace nextloc
