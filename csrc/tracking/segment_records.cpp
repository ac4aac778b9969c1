#include "tracking/segment_records.h"

#include <algorithm>

#include "tracking/segmentation.h"

namespace nextloc {

SegmentedRecords segment_records(const RecordColumns& records, const SegmentationOptions& options) {
  const std::span<const int32_t> users = records.users, locations = records.locations;
  const int64_t* const times = records.times.data();
  check_argument(
      locations.size() == users.size() && (!times || records.times.size() == users.size()),
      "users, locations and times have lengths ", users.size(), ", ", locations.size(), " and ",
      records.times.size(), "; expected equal lengths");
  const StepRule& rule = options.rule;
  const bool has_slots = rule.slot_ms && times;
  const int64_t slot_seconds = rule.slot_ms / 1000;
  Segmenter segmenter(rule);
  SegmentedRecords result;
  result.steps.reserve(users.size());

  for (size_t i = 0; i < users.size();) {
    const int32_t user = users[i];
    bool is_path_open = false;
    // Record i closes the slot of the previous record first, and then any empty slots after it.
    size_t previous = i;
    int64_t closed_slot_count = 0;
    const auto append_step = [&](int32_t location) {
      const int64_t slot =
          has_slots ? rule.get_slot_index(times[previous]) + closed_slot_count++ : 0;
      if (location >= 0) {
        if (result.steps.size() >= options.max_step_count)
          throw TooManySteps(
              Error::kBadArgument,
              "the records produce too many steps; use a longer --step or a shorter --max-gap");
        if (!is_path_open) {
          result.path_starts.push_back(static_cast<int64_t>(result.steps.size()));
          result.path_users.push_back(user);
        }
        result.steps.push_back(location);
        if (options.with_details)
          result.record_indices.push_back(static_cast<int32_t>(has_slots ? previous : i));
        if (options.with_details && times)
          result.step_seconds.push_back(has_slots ? slot * slot_seconds
                                                  : floor_to_seconds(times[i]));
      }
      is_path_open = location >= 0;
    };
    SegmenterState state;
    for (; i < users.size() && users[i] == user; ++i, closed_slot_count = 0) {
      const int64_t time = times ? validate_time(times[i]) : kNoTime;
      const UpdateResult update = segmenter.add_record(state, locations[i], time, append_step);
      check_argument(update != UpdateResult::kLate, "record ", i,
                     " precedes the user's previous record; expected time order");
      result.repeated_count += update == UpdateResult::kRepeated;
      if (!segmenter.is_skipped(locations[i])) previous = i;
    }
    segmenter.close_slot(state, append_step);
  }
  return result;
}

void cut_windows(std::span<const int32_t> steps, std::span<const int64_t> begins,
                 std::span<const int64_t> ends, int width, int32_t* windows) {
  check_argument(begins.size() == ends.size(), "begins and ends have lengths ", begins.size(),
                 " and ", ends.size(), "; expected equal lengths");
  check_argument(width > 0, "width is ", width, "; expected at least 1");
  for (size_t i = 0; i < ends.size(); ++i, windows += width) {
    const int64_t begin = begins[i], end = ends[i];
    check_argument(0 <= begin && begin <= end && end <= std::ssize(steps), "range ", begin, ":",
                   end, " is outside the ", steps.size(), " steps");
    const int64_t length = std::min<int64_t>(end - begin, width);
    std::copy_n(steps.data() + end - length, length, std::fill_n(windows, width - length, -1));
  }
}

}  // namespace nextloc
