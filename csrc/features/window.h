// Converts a caller's window to a Context. The Python and C APIs share this code.
//
// The template parameter `Ids` is the API's id sequence. It has size(), get_id(index),
// get_record(index), has_fixes(), restore_truncated_ids(), and for_each_key(begin, count,
// callback), which calls callback(i, the IdKey at begin + i) for each i below count.
#pragma once

#include "config/model_config.h"
#include "features/context.h"
#include "features/local_time.h"
#include "features/location_index.h"

namespace nextloc {

// The softmax head requires a full window of known locations.
inline bool is_answerable(const ModelConfig& config, const Context& context) {
  if (config.head_type == HeadType::kCopy) return context.length > 0;
  return context.length == config.window_size &&
         std::all_of(context.codes, context.codes + context.length,
                     [&](int32_t code) { return code < config.location_count; });
}

// Throws kNoAnswer with the reason why is_answerable is false.
void throw_no_answer(const ModelConfig& config, const LocationIndex& locations,
                     const Context& context);

// read_window's slow path, for ids that include a missing location. It gives the steps that a
// tracker would: a missing id is no step, except that its time slot continues the previous location
// for up to max_gap. Unless the rule skips missing ids, the window starts after the last one.
template <class Ids>
[[gnu::noinline]] Context read_located_steps(const ModelConfig& config, Ids& ids,
                                             LocationIndex& locations, ContextBuffer buffer) {
  const StepRule& rule = config.rule;
  const bool reads_earlier_ids = rule.skips_missing && !rule.slot_ms;
  if (reads_earlier_ids) ids.restore_truncated_ids();
  const int64_t id_count = ids.size();
  const int64_t age_limit =
      reads_earlier_ids ? id_count : std::min<int64_t>(id_count, config.window_size);
  int length = 0;
  int64_t missing_count = 0;  // of consecutive ids after the current one
  for (int64_t age = 0; age < age_limit && length < config.window_size; ++age) {
    const int32_t code = locations.find_or_insert(ids.get_record(id_count - 1 - age));
    if (code == kMissing) {
      if (!rule.skips_missing) break;
      ++missing_count;
      continue;
    }
    const bool is_filled = rule.slot_ms && missing_count * rule.slot_ms < rule.max_gap_ms;
    if (rule.slot_ms && !is_filled && !length) break;  // the last slot is empty
    if (rule.moves && missing_count && length && buffer.codes[length - 1] == code) --length;
    for (int64_t step_age = is_filled ? age - missing_count : age; step_age <= age; ++step_age) {
      buffer.codes[length] = code;
      buffer.seconds[length++] = step_age;
    }
    missing_count = 0;
  }
  std::reverse(buffer.codes, buffer.codes + length);
  std::reverse(buffer.seconds, buffer.seconds + length);
  return {.codes = buffer.codes, .length = length, .has_skipped_ids = true};
}

// The age of step `index` in the result of read_window.
inline size_t get_step_age(const Context& context, ContextBuffer buffer, int index) {
  return context.has_skipped_ids ? buffer.seconds[index] : context.length - 1 - index;
}

// Encodes the last window_size steps, and inserts unknown ids into `locations`. Throws kNoAnswer
// unless the result is answerable.
template <class Ids>
Context read_window(const ModelConfig& config, Ids&& ids, LocationIndex& locations,
                    ContextBuffer buffer) {
  const int count = static_cast<int>(std::min<size_t>(ids.size(), config.window_size));
  if (!count) throw_error(Error::kNoAnswer, "the window is empty; expected at least one location");
  const size_t begin = ids.size() - count;
  int32_t* const codes = buffer.codes;

  bool has_missing_id = false;
  const auto encode_unmatched_id = [&](int i) __attribute__((noinline)) {
    codes[i] = locations.find_or_insert(ids.get_record(begin + i));
    has_missing_id |= codes[i] == kMissing;
  };
  // Without forced inlining GCC emits a call per id, which makes a batch of long windows 8% slower.
  const auto encode_id = [&](int i, const IdKey& key) __attribute__((always_inline, flatten)) {
    codes[i] = locations.find_exact(key);
    if (codes[i] < 0) [[unlikely]]
      encode_unmatched_id(i);
  };
  ids.for_each_key(begin, count, encode_id);

  Context context =
      has_missing_id ? read_located_steps(config, ids, locations, buffer) : Context{codes, count};
  context.unknown_positions = locations.get_unknown_positions();
  if (config.groups[kFixes] && ids.has_fixes())
    for (int i = 0; i < std::min<int>(context.fixes.size(), context.length); ++i) {
      const size_t age = get_step_age(context, buffer, context.length - 1 - i);
      context.fixes[i] = ids.get_record(ids.size() - 1 - age).fix;
    }
  if (!is_answerable(config, context)) throw_no_answer(config, locations, context);
  return context;
}

// Adds timestamps to the result of read_window. `times` is null or has the times of the caller's
// last `id_count` ids, which include every step. `query_time` may be kNoTime. Any time may be a
// packed LocalTime.
void read_times(const ModelConfig& config, const int64_t* times, size_t id_count,
                int64_t query_time, Context& context, ContextBuffer buffer);

// Appends `step_count` steps at the location `code`. The caller sets their timestamps.
void append_repeated_step(int32_t code, int64_t step_count, int window_size, Context& context,
                          ContextBuffer buffer);

// Removes a stored history's kMissing steps. The result starts after the last one unless the rule
// skips them, and is empty if the last time slot is. The context's arrays must be those of
// `buffer`.
void remove_missing_steps(const StepRule& rule, Context& context, ContextBuffer buffer);

// Sets the steps' timestamps to the starts of the consecutive time slots that end with `last_slot`.
void fill_slot_times(const ModelConfig& config, int64_t last_slot, Context& context,
                     ContextBuffer buffer);

constexpr int64_t kSameSlot = -1;
struct ResolvedQuery {
  int64_t time;  // on the user's clock, or kNoTime
  // The number of time slots strictly between those of the latest record and the query. It is
  // kSameSlot if they share one, and 0 if the rule has no slots.
  int64_t empty_slot_count;
};
// Validates `query_time`, which may be a packed LocalTime or kNoTime.
ResolvedQuery resolve_query_time(const ModelConfig& config, int64_t latest_time, int8_t user_offset,
                                 int64_t query_time);

// Returns the sorted, distinct codes of `ids`, and ignores ids that have no code.
template <class Ids>
std::vector<int32_t> read_allowed_codes(const Ids& ids, const LocationIndex& locations) {
  std::vector<int32_t> codes;
  for (size_t i = 0; i < ids.size(); ++i)
    if (const int32_t code = locations.find(ids.get_id(i)); code >= 0) codes.push_back(code);
  std::sort(codes.begin(), codes.end());
  codes.erase(std::unique(codes.begin(), codes.end()), codes.end());
  return codes;
}

}  // namespace nextloc
