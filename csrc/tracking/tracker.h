// Maintains many users' windows from a stream of events, and runs the model on them.
// It is not thread-safe. tracker.cpp implements the updates, and queries.cpp the queries.
#pragma once

#include <memory>
#include <vector>

#include "inference/occupancy.h"
#include "inference/route.h"
#include "tracking/metrics.h"
#include "tracking/user_store.h"
#include "tracking/watermark.h"

namespace nextloc {

struct Event {
  IdView user;
  LocationRecord location;
  int64_t time = kNoTime;
};

// Expiry scans all users, so it runs only when the watermark may have reached another tick. A user
// is therefore scanned a bounded number of times per event.
struct ExpirySchedule {
  int64_t time = kNoTime;  // the watermark at the last scan, rounded down to a tick
  // The next scan is due when either of these runs out.
  int64_t quorum_deficit = 0;  // decreases when a user reaches the next tick
  int64_t event_budget = 0;    // decreases with every event, in case the watermark moves otherwise
};

// A tracker's persistent state, apart from its users.
struct TrackerState {
  TrackerLimits limits;
  ExpirySchedule expiry;
  TrackerMetrics metrics;
};

// Times are in milliseconds since 1970 UTC, and kNoTime means that none was given. An event's time
// and a query time may be a packed LocalTime, but `now` may not.
class Tracker {
 public:
  Tracker(std::shared_ptr<const Model> model, const TrackerOptions& options);
  // `users` must have been created for `model` and state.limits.
  Tracker(std::shared_ptr<const Model> model, TrackerState state, UserStore users);

  const Model& get_model() const { return *model_; }
  const TrackerState& get_state() const { return state_; }
  const UserStore& get_users() const { return users_; }
  const LocationIndex& get_location_index() const { return users_.get_locations().get_index(); }
  size_t size() const { return users_.size(); }
  int32_t get_row_count() const { return users_.get_row_count(); }
  TrackerStats get_stats() const { return state_.metrics.to_stats(size()); }

  // For a user who is not tracked, find_row returns -1 and get_row throws kNoUser.
  int32_t find_row(const IdView& user) const {
    const IdView id = normalize_id(user, true);
    const int32_t row = users_.find_row(id.key);
    if (row < 0) check_id(id);  // only now, so that any user of an old snapshot can be forgotten
    return row;
  }
  int32_t get_row(const IdView& user) const;

  // Calls visit(id) for each user, least recent first.
  template <class Visit>
  void for_each_user(Visit visit) const {
    for (int32_t row = users_.get_oldest_row(); row >= 0; row = users_[row].newer_row)
      visit(users_.get_id(row));
  }

  // Updates

  UpdateResult update(const Event& event);

  // Applies get_event(0), get_event(1) and so on, and returns the number accepted. All are
  // validated first, so an invalid event leaves the tracker unchanged.
  template <class GetEvent>
  size_t update_batch(size_t event_count, GetEvent get_event) {
    std::vector<uint32_t> id_hashes(event_count);
    for (size_t i = 0; i < event_count; ++i) {
      try {
        id_hashes[i] = validate_event(get_event(i));
      } catch (const Error& error) {
        throw_error(error.kind, "event ", i, ": ", error.what());
      }
    }
    constexpr size_t kGroupSize = UserStore::kMaxPrefetchCount;
    size_t accepted_count = 0;
    for (size_t i = 0; i < event_count; ++i) {
      if (i % kGroupSize == 0)
        users_.prefetch_users({&id_hashes[i], std::min(kGroupSize, event_count - i)});
      accepted_count += update(get_event(i)) == UpdateResult::kAccepted;
    }
    return accepted_count;
  }

  // Returns false if the user was not tracked.
  bool forget(const IdView& user);

  // Queries

  // The user's window, with the open slot as its last step. `now` extends it with empty slots up to
  // that time; the window is empty if this exceeds the maximum gap. The second function throws
  // kNoAnswer if the model cannot answer the window.
  Context build_window(const IdView& user, int64_t now, ContextBuffer buffer) const;
  Context build_answerable_window(const IdView& user, int64_t now, ContextBuffer buffer) const;

  // Without a query time, both also record the top-1 location for the live accuracy.
  std::span<const Prediction> predict(const IdView& user, const Query& query, int64_t query_time,
                                      Workspace& workspace);
  // `rows` and `query_times` are indexed by batch row. A user's row may be -1, and `query_times`
  // may be null. The outputs are those of compute_top_k, and `probabilities` must be zeroed.
  void predict_batch(Batch batch, const int32_t* rows, const int64_t* query_times, int k,
                     int32_t* codes, float* probabilities);

  // `now` defaults to the time of the user's latest event.
  std::vector<RouteLeg> predict_route(const IdView& user, int length, int64_t now,
                                      Workspace& workspace) const;

  // Validates `now`, which defaults to the watermark. The result is the argument for
  // accumulate_occupancy, and is kNoTime if the model has no time slots.
  int64_t resolve_occupancy_time(int64_t now) const;
  // Adds the users in the batch's rows, and returns the number that the model cannot answer.
  size_t accumulate_occupancy(Batch batch, int64_t now, Occupancy& occupancy) const;

 private:
  const StepRule& get_rule() const { return users_.get_segmenter().get_rule(); }

  uint32_t validate_event(const Event& event) const;  // returns the hash of the user's id
  Watermark compute_watermark(int64_t timeout_ms) const;
  void schedule_expiry(int64_t previous_time, int64_t latest_time, int64_t event_time);
  void expire_idle_users();
  bool contradicts_latest_time(int32_t row, int64_t time) const;
  UpdateResult apply_record(int32_t row, int32_t location, int64_t time, Position fix);

  Context build_row_window(int32_t row, int64_t now, ContextBuffer buffer) const;
  Context build_query_context(int32_t row, int64_t query_time, ContextBuffer buffer) const;

  std::shared_ptr<const Model> model_;
  TrackerState state_;
  UserStore users_;
  PredictionScorer scorer_;
};

}  // namespace nextloc
