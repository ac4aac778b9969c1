// Timestamps. The APIs take milliseconds since the Unix epoch; features use whole seconds.
#pragma once

#include <cstdint>

#include "base/error.h"

namespace nextloc {

constexpr int64_t kNoTime = INT64_MIN;
constexpr int64_t kMaxTime = int64_t{1} << 53;   // exclusive bound on a timestamp's magnitude
constexpr int64_t kMaxClockSkewMs = 5 * 60'000;  // tolerated between the clocks of two devices
constexpr uint32_t kSecondsPerDay = 86'400, kSecondsPerWeek = 7 * kSecondsPerDay;

// `divisor` must be positive.
constexpr int64_t floor_divide(int64_t value, int64_t divisor) {
  return value / divisor - (value % divisor < 0);
}

constexpr int64_t floor_to_seconds(int64_t time) { return floor_divide(time, 1000); }

// Out of line, so that validate_time is small enough to be inlined into loops.
[[noreturn, gnu::cold, gnu::noinline]] inline void throw_time_out_of_range(int64_t time) {
  throw_invalid_argument("the time ", time, " is out of range; expected milliseconds since 1970");
}

inline int64_t validate_time(int64_t time) {
  if (time <= -kMaxTime || time >= kMaxTime) throw_time_out_of_range(time);
  return time;
}

}  // namespace nextloc
