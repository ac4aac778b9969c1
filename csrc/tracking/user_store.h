// The tracked users: an LRU table of their histories and open slots.
#pragma once

#include <memory>
#include <vector>

#include "model/model.h"
#include "tracking/history.h"
#include "tracking/location_store.h"
#include "tracking/options.h"
#include "tracking/segmentation.h"

namespace nextloc {

// The fields of a user that contain no location code. A snapshot stores these bytes verbatim, and
// packing also lets them use History's tail padding.
struct [[gnu::packed]] UserMetadata {
  static constexpr uint16_t kLongJump = UINT16_MAX - 1, kFirstEvent = UINT16_MAX;

  uint16_t pending_predictions[2] = {};  // for the next two steps to close; see PredictionScorer
  // The last large gap between the user's timestamps, which may be a clock error. kLongJump and
  // kFirstEvent have no lower bound.
  uint16_t jump_minutes = 0, minutes_since_jump = 0;
  int8_t utc_offset = 0;            // of the latest event, in quarter hours; 0 if not given
  uint8_t idle_ticks : 6 = 0;       // the watermark's advance since the user's last event
  uint8_t is_ignored : 1 = 0;       // that event was late or repeated
  uint8_t is_contradicted : 1 = 0;  // a late event suggested that the latest timestamp is wrong

  void add_idle_ticks(int64_t tick_count) {
    idle_ticks = std::clamp<int64_t>(idle_ticks + tick_count, 0, 63) & 63;
  }
  void clear_predictions() { pending_predictions[0] = pending_predictions[1] = 0; }
};
static_assert(sizeof(UserMetadata) == 10, "snapshot format 2 depends on this layout");

struct User {
  SegmenterState segment;
  [[no_unique_address]] History history;  // of packed steps; see UserStore::pack_step
  UserMetadata metadata;
  int32_t older_row = -1, newer_row = -1;  // the LRU list, by arrival of each user's latest event
};
static_assert(sizeof(User) <= 48, "the documented memory per user depends on this size");

// Allocated only for a model that uses times or fixes.
struct MotionState {
  int64_t last_step_seconds = kNoTime;
  Fixes fixes = {};
};

// A user in a form that is independent of the model. Its locations are indices into a list that
// accompanies the records, or kMissing. In `steps`, the length of that list stands for kMissing.
struct UserRecord {
  IdView id;
  int64_t time;  // of the latest record
  int32_t location;
  std::vector<SlotDwell> dwells;            // in reverse order of entry
  std::vector<int32_t> supplied_locations;  // whose positions this user supplied, latest first
  UserMetadata metadata;
  MotionState motion;
  uint16_t step_count;
  uint64_t steps[kMaxWindow];  // oldest first: location << kGapBits | gap in seconds
};

// What is stored for each user. It covers every model that the tracker has had, so that a model
// swap loses nothing.
struct StorageLayout {
  int32_t max_history_size = 0;
  bool has_gaps = false;    // whether steps store the time since the previous one
  bool has_motion = false;  // whether users have a MotionState
};

// A user keeps the same row until erased. Each location code in a history or an open slot holds a
// reference in get_locations().
class UserStore {
 public:
  static constexpr size_t kMaxPrefetchCount = 64;

  // `model` must outlive the store. Throws if limits.history is too short for it. `previous` is
  // extended to what the model needs, and only limits.history shortens it.
  UserStore(const Model& model, const TrackerLimits& limits, StorageLayout previous = {});

  size_t size() const { return ids_.size(); }
  // This includes free rows.
  int32_t get_row_count() const { return static_cast<int32_t>(ids_.get_index_limit()); }
  int32_t find_row(const IdKey& id) const { return ids_.find(id); }  // or -1
  IdView get_id(int32_t row) const { return ids_.get_id(row); }
  int32_t get_oldest_row() const { return oldest_row_; }  // or -1
  int32_t get_newest_row() const { return newest_row_; }  // or -1
  User& operator[](int32_t row) { return user_pages_[row / kPageRows][row % kPageRows]; }
  const User& operator[](int32_t row) const {
    return user_pages_[row / kPageRows][row % kPageRows];
  }

  const Segmenter& get_segmenter() const { return segmenter_; }
  LocationStore& get_locations() { return locations_; }
  const LocationStore& get_locations() const { return locations_; }
  StorageLayout get_layout() const { return {max_history_size_, gap_bits_ > 0, has_motion_}; }

  // Makes this the most recent user, and returns their row. `row` is the result of find_row. A new
  // user is inserted, and any evictions for that are added to `evicted_count`.
  int32_t touch_user(int32_t row, const IdView& id, uint64_t& evicted_count);
  void erase_user(int32_t row);
  // Also erases the positions of the user's locations whose supplier is unknown.
  void forget_user(int32_t row);
  // Prefetches the users with these id hashes, at most kMaxPrefetchCount, for their updates.
  void prefetch_users(std::span<const uint32_t> id_hashes) const;

  // Calls on_step(location) before appending each step that the record completes.
  template <class OnStep>
  UpdateResult add_record(int32_t row, int32_t location, int64_t time, Position fix,
                          OnStep on_step) {
    SegmenterState& segment = (*this)[row].segment;
    const SegmenterState previous = segment;
    closed_dwell_codes_.clear();
    bool has_step = false;
    const UpdateResult result = segmenter_.add_record(segment, location, time, [&](int32_t step) {
      if (!std::exchange(has_step, true))  // the first step closes the open slot
        segmenter_.for_each_dwell(
            segment, [&](SlotDwell dwell) { closed_dwell_codes_.push_back(dwell.location); });
      on_step(step);
      append_step(row, step, time, fix);
    });
    locations_.retain_location(segment.location);
    // A new dwell is at the previous record's location, and takes over that reference.
    const bool has_new_dwell = segment.dwell_head != (has_step ? -1 : previous.dwell_head);
    if (!has_new_dwell) locations_.release_location(previous.location);
    for (int32_t code : closed_dwell_codes_) locations_.release_location(code);
    return result;
  }

  // Call it after adding a record at `time`. It edits the history as align_steps edits a window.
  void change_utc_offset(int32_t row, int64_t previous_time, LocalTime time);

  // Discards the user's latest timestamp, which `correct_time` showed to be too far ahead.
  void rewind_time(int32_t row, int64_t correct_time);

  // The location of the last closed step, or kMissing.
  int32_t get_last_location(int32_t row) const {
    const History& history = (*this)[row].history;
    return history.size() ? get_step_location(history.back()) : kMissing;
  }
  // The result may contain kMissing; see remove_missing_steps.
  Context get_closed_steps(int32_t row, ContextBuffer buffer) const;
  // The closed steps, then the open slot if there is one, then `empty_slot_count` more slots.
  Context build_window(int32_t row, int64_t empty_slot_count, ContextBuffer buffer) const;

  // `indices` maps codes to the record's locations, and ends with their count.
  void export_user(int32_t row, std::span<const int32_t> indices, UserRecord& record) const;
  // `codes` is the inverse mapping. Validates `record`, and overwrites its steps.
  void import_user(UserRecord& record, std::span<const int32_t> codes, uint64_t& evicted_count);

 private:
  static constexpr int kPageRows = 1024;  // rows are allocated in pages, so growth never moves them

  MotionState& get_motion(int32_t row) const {
    return motion_pages_[row / kPageRows][row % kPageRows];
  }
  uint64_t pack_step(int32_t location, uint64_t gap_seconds) const {
    return static_cast<uint64_t>(location - kMissing) << gap_bits_ | get_step_gap(gap_seconds);
  }
  int32_t get_step_location(uint64_t step) const {
    return static_cast<int32_t>(step >> gap_bits_) + kMissing;
  }
  uint32_t get_step_gap(uint64_t step) const { return step & ((uint32_t{1} << gap_bits_) - 1); }

  void unlink_row(int32_t row);
  void append_step(int32_t row, int32_t location, int64_t time, Position fix);
  void clear_history(int32_t row);
  void reset_user(int32_t row);

  const ModelConfig* config_;
  size_t capacity_;
  int window_size_;  // the steps that a query reads, at most max_history_size_
  int max_history_size_;
  int gap_bits_;  // kGapBits or 0
  bool has_motion_;
  Segmenter segmenter_;
  LocationStore locations_;

  IdViewTable ids_;
  std::vector<std::unique_ptr<User[]>> user_pages_;
  std::vector<std::unique_ptr<MotionState[]>> motion_pages_;  // empty unless has_motion_
  int32_t oldest_row_ = -1, newest_row_ = -1;
  std::vector<int32_t> closed_dwell_codes_;  // add_record's buffer
};

}  // namespace nextloc
