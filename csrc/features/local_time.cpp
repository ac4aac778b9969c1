#include "features/local_time.h"

#include <chrono>

namespace nextloc {
namespace {

constexpr int kSecondsPerHour = 3600;

// From 01:00 UTC on the last Sunday of March to the same in October.
bool is_european_summer(int64_t time) {
  using namespace std::chrono;
  const sys_days day = floor<days>(sys_time<milliseconds>(milliseconds(time)) - 1h);
  const year current_year = year_month_day(day).year();
  return sys_days(current_year / March / Sunday[last]) <= day &&
         day < sys_days(current_year / October / Sunday[last]);
}

// Rounds toward 0 to whole time slots, if the rule has them.
int64_t round_clock_change(const StepRule& rule, int seconds) {
  return rule.slot_ms ? seconds - seconds % (rule.slot_ms / 1000) : seconds;
}

}  // namespace

int64_t LocalTime::pack(int64_t time, int32_t offset_seconds) {
  if (time < -kTimeBias || time >= kTimeBias || std::abs(int64_t{offset_seconds}) >= kSecondsPerDay)
    return INT64_MAX;
  const int64_t offset_byte = offset_seconds / kSecondsPerOffsetUnit & 0xFF;
  return offset_byte ? kTag << kTagShift | offset_byte << kOffsetShift | (time + kTimeBias) : time;
}

int update_utc_offset(int8_t& user_offset, int64_t previous_time, LocalTime time) {
  int change = (time.utc_offset - user_offset) * kSecondsPerOffsetUnit;
  if (previous_time == kNoTime || std::abs(change) > kSecondsPerHour) change = 0;
  // An offset of 0 usually says nothing about the local time. It is also one season of the zones
  // from the Azores to Britain, so it counts across their clock changes.
  if (change && !(user_offset && time.utc_offset) &&
      change !=
          kSecondsPerHour * (is_european_summer(time.time) - is_european_summer(previous_time)))
    change = 0;
  if (change || time.utc_offset) user_offset = time.utc_offset;
  return change;
}

int64_t align_query_time(const StepRule& rule, int8_t user_offset, int64_t latest_time,
                         LocalTime query) {
  const int64_t change =
      round_clock_change(rule, update_utc_offset(user_offset, latest_time, query));
  if (!change) return query.time;
  const int64_t min_time =
      rule.slot_ms ? (rule.get_slot_index(latest_time) + 1) * rule.slot_ms : latest_time;
  return query.time < min_time ? query.time : std::max(query.time + 1000 * change, min_time);
}

int8_t align_steps(const StepRule& rule, int max_length, const int8_t* utc_offsets,
                   Context& context, ContextBuffer buffer) {
  const int length = context.length;
  int8_t user_offset = utc_offsets[0];
  int16_t changes[kMaxWindow] = {};  // after each step
  bool has_change = false;
  for (int i = 1, previous = 0; i < length; ++i) {
    const int8_t old_offset = user_offset;
    if (utc_offsets[i] != old_offset)
      has_change |= changes[i - 1] =
          round_clock_change(rule, update_utc_offset(user_offset, 1000 * buffer.seconds[previous],
                                                     {1000 * buffer.seconds[i], utc_offsets[i]}));
    // An empty slot has the offset of an earlier record, so its own time does not date that offset.
    if (!rule.slot_ms || user_offset != old_offset) previous = i;
  }
  if (!has_change) return user_offset;

  // The result is built backwards from the end of these arrays.
  int32_t codes[kMaxWindow];
  int64_t seconds[kMaxWindow];
  const int64_t slot_seconds = rule.slot_ms / 1000;
  int64_t total_change = 0, next_seconds = buffer.seconds[length - 1] + slot_seconds;
  int begin = max_length;
  for (int i = length - 1; i >= 0 && begin; --i) {
    const bool is_adjacent = buffer.seconds[i] - total_change + slot_seconds == next_seconds;
    total_change += changes[i];
    const int64_t shifted = buffer.seconds[i] - total_change;
    if (slot_seconds && !is_adjacent && shifted >= next_seconds) continue;
    do {
      next_seconds = slot_seconds && is_adjacent ? next_seconds - slot_seconds
                                                 : std::min(shifted, next_seconds);
      codes[--begin] = buffer.codes[i];
      seconds[begin] = next_seconds;
    } while (begin && next_seconds > shifted);
  }
  context.length = max_length - begin;
  std::copy_n(codes + begin, context.length, buffer.codes);
  std::copy_n(seconds + begin, context.length, buffer.seconds);
  return user_offset;
}

void align_padded_windows(const StepRule& rule, size_t row_count, int width,
                          const int8_t* utc_offsets, ContextBuffer windows,
                          int64_t* query_seconds) {
  for (size_t row = 0; row < row_count; ++row, utc_offsets += width + 1) {
    if (std::equal(utc_offsets, utc_offsets + width, utc_offsets + 1)) continue;
    const ContextBuffer buffer{windows.codes + row * width, windows.seconds + row * width};
    const int padding = static_cast<int>(std::count(buffer.codes, buffer.codes + width, -1));
    if (padding == width) continue;
    Context context{buffer.codes, width - padding};
    std::shift_left(buffer.codes, buffer.codes + width, padding);
    std::shift_left(buffer.seconds, buffer.seconds + width, padding);
    const int8_t user_offset = align_steps(rule, width, utc_offsets + padding, context, buffer);
    std::shift_right(buffer.seconds, buffer.seconds + width, width - context.length);
    std::shift_right(buffer.codes, buffer.codes + width, width - context.length);
    std::fill_n(buffer.codes, width - context.length, -1);
    const LocalTime query{1000 * query_seconds[row], utc_offsets[width]};
    query_seconds[row] =
        align_query_time(rule, user_offset, 1000 * buffer.seconds[width - 1], query) / 1000;
  }
}

}  // namespace nextloc
