// Converts a table of records to paths of steps, and paths to windows, for training and evaluation.
// It applies the same Segmenter as the tracker, so offline and live steps are identical.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/error.h"
#include "config/model_config.h"

namespace nextloc {

// Columns of equal length, grouped by user and in time order within each user.
struct RecordColumns {
  std::span<const int32_t> users;
  std::span<const int32_t> locations;  // codes, or kMissing
  std::span<const int64_t> times;      // milliseconds since 1970; a null span if there are none
};

struct SegmentationOptions {
  StepRule rule;
  size_t max_step_count;
  bool with_details;  // fill step_seconds and record_indices
};

// A path is a run of one user's steps with no gap over the rule's limit and, unless the rule skips
// them, no missing location.
struct SegmentedRecords {
  std::vector<int32_t> steps;           // (steps) location codes of all paths, concatenated
  std::vector<int64_t> path_starts;     // (paths) index of each path's first step
  std::vector<int32_t> path_users;      // (paths)
  int64_t repeated_count = 0;           // records dropped as duplicates of the previous record
  std::vector<int64_t> step_seconds;    // (steps) seconds since 1970, if the records have times
  std::vector<int32_t> record_indices;  // (steps) the record that each step derives from
};

// The records produce more than SegmentationOptions::max_step_count steps.
struct TooManySteps : Error {
  using Error::Error;
};

SegmentedRecords segment_records(const RecordColumns& records, const SegmentationOptions& options);

// Fills `windows`, of shape (begins.size(), width). Row i gets the last `width` elements of
// steps[begins[i]:ends[i]], padded on the left with -1.
void cut_windows(std::span<const int32_t> steps, std::span<const int64_t> begins,
                 std::span<const int64_t> ends, int width, int32_t* windows);

}  // namespace nextloc
