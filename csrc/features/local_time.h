// Daylight saving. Ordering, expiry and time slots use UTC. Where a user's UTC offset changes, the
// features see the earlier steps shifted by that change, so that equal local times stay days apart.
#pragma once

#include "config/model_config.h"
#include "features/context.h"

namespace nextloc {

constexpr int kSecondsPerOffsetUnit = 900;

// A time argument of either API: plain milliseconds, or the result of pack. A packed value has
// kTag in its top 7 bits, then the offset's byte, then the time plus kTimeBias.
struct LocalTime {
  static constexpr int kOffsetShift = 49, kTagShift = kOffsetShift + 8;
  static constexpr int64_t kTag = 0x3E, kTimeBias = int64_t{1} << (kOffsetShift - 1);

  int64_t time;       // milliseconds since 1970 UTC, or kNoTime
  int8_t utc_offset;  // in quarter hours; 0 also if it is not given

  // If an argument is out of range, validate_time rejects the result.
  static int64_t pack(int64_t time, int32_t offset_seconds);

  static LocalTime unpack(int64_t value) {
    if (value >> kTagShift != kTag) return {value, 0};
    return {(value & (2 * kTimeBias - 1)) - kTimeBias, static_cast<int8_t>(value >> kOffsetShift)};
  }
};

// Updates a user's offset for a record at `time`, and returns the seconds by which their clock was
// advanced since `previous_time`. A change of over an hour is travel or another client, and gives
// 0.
int update_utc_offset(int8_t& user_offset, int64_t previous_time, LocalTime time);

// The query time on the clock of a user whose latest record is at `latest_time`. A repeated hour
// moves it no earlier than that record, nor out of a later time slot into the record's.
int64_t align_query_time(const StepRule& rule, int8_t user_offset, int64_t latest_time,
                         LocalTime query);

// Shifts the steps onto the last one's clock, and returns the user's offset. `utc_offsets` has one
// element per step, and the context's arrays must be those of `buffer`. A step in a repeated hour
// is clamped to its successor's time. Time slots are dropped instead, and fill a skipped hour.
int8_t align_steps(const StepRule& rule, int max_length, const int8_t* utc_offsets,
                   Context& context, ContextBuffer buffer);

// Aligns training's windows, of shape (row_count, width) and padded on the left with -1, and their
// query times. `utc_offsets` has one more column, for the query.
void align_padded_windows(const StepRule& rule, size_t row_count, int width,
                          const int8_t* utc_offsets, ContextBuffer windows, int64_t* query_seconds);

}  // namespace nextloc
