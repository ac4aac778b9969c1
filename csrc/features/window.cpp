#include "features/window.h"

#include <utility>

namespace nextloc {

void throw_no_answer(const ModelConfig& config, const LocationIndex& locations,
                     const Context& context) {
  if (!context.length)
    throw_error(Error::kNoAnswer,
                "the window's last location is missing; wait for a record that has one");
  if (context.length < config.window_size)
    throw_error(Error::kNoAnswer, "the window has ", context.length,
                " locations, and this paper-preset model needs ", config.window_size,
                "; a compact model accepts shorter windows");
  for (int i = context.length - 1; i >= 0; --i)
    if (context.codes[i] >= config.location_count)
      throw_error(Error::kNoAnswer, "the location ",
                  locations.get_id(context.codes[i]).format_for_error(),
                  " is not in this paper-preset model's vocabulary; a compact model accepts "
                  "unknown locations");
}

void append_repeated_step(int32_t code, int64_t step_count, int window_size, Context& context,
                          ContextBuffer buffer) {
  if (step_count <= 0) return;
  const int new_count = static_cast<int>(std::min<int64_t>(step_count, window_size));
  const int old_count = std::min(context.length, window_size - new_count);
  const int dropped_count = context.length - old_count;
  std::memmove(buffer.codes, context.codes + dropped_count, old_count * sizeof(int32_t));
  if (context.seconds)
    std::memmove(buffer.seconds, context.seconds + dropped_count, old_count * sizeof(int64_t));
  std::fill_n(buffer.codes + old_count, new_count, code);
  context.codes = buffer.codes;
  context.length = old_count + new_count;
}

void remove_missing_steps(const StepRule& rule, Context& context, ContextBuffer buffer) {
  const std::span codes(buffer.codes, context.length);
  int32_t used_bits = 0;  // unlike a search, this loop is vectorized
  for (int32_t code : codes) used_bits |= code;
  if (used_bits >= 0) return;
  context.length = 0;
  if (rule.slot_ms && codes.back() == kMissing) return;
  for (size_t i = 0; i < codes.size(); ++i) {
    if (codes[i] != kMissing) {
      if (rule.moves && context.length && codes[context.length - 1] == codes[i]) continue;
      if (context.seconds) buffer.seconds[context.length] = buffer.seconds[i];
      codes[context.length++] = codes[i];
    } else if (!rule.skips_missing) {
      context.length = 0;
    }
  }
}

void fill_slot_times(const ModelConfig& config, int64_t last_slot, Context& context,
                     ContextBuffer buffer) {
  if (!config.groups[kTimes]) return;
  for (int i = 0; i < context.length; ++i)
    buffer.seconds[i] = (last_slot - (context.length - 1 - i)) * (config.rule.slot_ms / 1000);
  context.seconds = buffer.seconds;
}

static int64_t count_empty_slots(const StepRule& rule, int64_t latest_time, int64_t query_time) {
  if (query_time == kNoTime) return 0;
  validate_time(query_time);
  if (latest_time == kNoTime) {
    check_argument(!rule.slot_ms, "`at` needs the steps' times, because this model has time slots");
    return 0;
  }
  const int64_t gap_ms = query_time - latest_time;
  if (gap_ms < -kMaxClockSkewMs)
    throw_invalid_argument("`at` is before the latest record by ", -gap_ms / 1000.0,
                           " s; the tolerance is ", kMaxClockSkewMs / 1000, " s");
  if (!rule.slot_ms) return 0;
  if (gap_ms > rule.max_gap_ms)
    throw_error(Error::kNoAnswer, "`at` is ", gap_ms / 1000.0,
                " s after the latest record, which exceeds this slot model's max_gap of ",
                rule.max_gap_ms / 1000, " s; pass an earlier time, or train without --step");
  const int64_t count = rule.get_slot_index(query_time) - rule.get_slot_index(latest_time) - 1;
  if (count < kSameSlot)
    throw_error(Error::kNoAnswer, "`at` is ", -gap_ms / 1000.0,
                " s before the latest record, in an earlier time slot; pass a later time");
  return count;
}

ResolvedQuery resolve_query_time(const ModelConfig& config, int64_t latest_time, int8_t user_offset,
                                 int64_t query_time) {
  const StepRule& rule = config.rule;
  const LocalTime query = LocalTime::unpack(query_time);
  ResolvedQuery result{query.time, count_empty_slots(rule, latest_time, query.time)};
  if (query.utc_offset == user_offset || query.time == kNoTime || !config.groups[kTimes])
    return result;
  result.time = align_query_time(rule, user_offset, latest_time, query);
  if (rule.slot_ms) result.empty_slot_count += (result.time - query.time) / rule.slot_ms;
  return result;
}

void read_times(const ModelConfig& config, const int64_t* times, size_t id_count,
                int64_t query_time, Context& context, ContextBuffer buffer) {
  const StepRule& rule = config.rule;
  if (!times) {
    resolve_query_time(config, kNoTime, 0, query_time);  // validates it
    return;
  }
  const auto get_time = [&](int i) {
    return LocalTime::unpack(times[id_count - 1 - get_step_age(context, buffer, i)]);
  };
  const LocalTime latest = get_time(context.length - 1);
  const int64_t latest_time = validate_time(latest.time);
  const int64_t latest_slot = rule.slot_ms ? rule.get_slot_index(latest_time) : 0;
  const int64_t slot_seconds = rule.slot_ms / 1000;
  int64_t previous_time = kNoTime;
  int8_t utc_offsets[kMaxWindow], offset_differences = 0;
  for (int i = 0; i < context.length; ++i) {
    const LocalTime step = get_time(i);
    const int64_t age = get_step_age(context, buffer, i), time = validate_time(step.time);
    utc_offsets[i] = step.utc_offset;
    offset_differences |= step.utc_offset ^ latest.utc_offset;
    if (time < std::exchange(previous_time, time))
      throw_invalid_argument("the times are out of order at index ", id_count - 1 - age,
                             "; expected the oldest step first");
    buffer.seconds[i] = rule.slot_ms ? (latest_slot - age) * slot_seconds : floor_to_seconds(time);
  }
  context.seconds = buffer.seconds;
  const int8_t user_offset =
      offset_differences && config.groups[kTimes]
          ? align_steps(rule, config.window_size, utc_offsets, context, buffer)
          : latest.utc_offset;
  const auto [aligned_time, empty_slot_count] =
      resolve_query_time(config, latest_time, user_offset, query_time);
  if (rule.slot_ms) {
    append_repeated_step(context.codes[context.length - 1], empty_slot_count, config.window_size,
                         context, buffer);
    for (int age = 0; age < std::min<int64_t>(empty_slot_count, context.length); ++age)
      buffer.seconds[context.length - 1 - age] =
          (latest_slot + empty_slot_count - age) * slot_seconds;
    if (!config.groups[kTimes]) context.seconds = nullptr;
    context.is_last_step_queried = empty_slot_count == kSameSlot;
  } else if (query_time != kNoTime) {
    context.query_seconds = floor_to_seconds(std::max(aligned_time, latest_time));
  }
}

}  // namespace nextloc
