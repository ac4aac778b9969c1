// The parameters that segment records into steps.
#pragma once

#include "config/timestamps.h"

namespace nextloc {

constexpr int64_t kMaxSlotSeconds = 31 * kSecondsPerDay;  // slot_ms must fit 32 bits
constexpr int64_t kMaxGapSeconds = 10'000'000'000;

// By default, every record is a step.
struct StepRule {
  int64_t slot_ms = 0;      // if positive, every time slot of this duration is a step
  int64_t max_gap_ms = 0;   // if positive, a longer gap between records ends the path
  bool moves = false;       // only a change of location is a step
  int32_t resolution = -1;  // of the H3 cells that fixes are mapped to, or -1

  // A tracker's state is valid under any values of these two, so they are not compared.
  bool skips_missing = false;  // a record without a location is ignored, instead of ending the path
  bool spans_gaps = false;  // a gap over max_gap_ms leaves its slots empty, but keeps the history

  bool operator==(const StepRule& other) const {
    return slot_ms == other.slot_ms && max_gap_ms == other.max_gap_ms && moves == other.moves &&
           resolution == other.resolution;
  }

  int64_t get_slot_index(int64_t time) const { return floor_divide(time, slot_ms); }
};

}  // namespace nextloc
