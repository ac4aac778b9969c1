// Tracker's updates: idle expiry, recovery from wrong timestamps, and applying an event.
#include "tracking/tracker.h"

namespace nextloc {
namespace {

constexpr int kTicksPerIdleTimeout = TrackerLimits::kTicksPerIdleTimeout;
// ExpirySchedule::event_budget per user. An event behind the watermark costs this much, others 1.
constexpr int kBudgetPerUser = 32;
// After a scan in which the watermark did not advance, one user in this many must reach the tick.
constexpr int kRetryDivisor = 64;
constexpr int kMaxWitnessCount = 16;   // the recent users with whom a late event is compared
constexpr int kLargeGapMinutes = 120;  // such a gap always replaces the user's recorded jump

TrackerState create_initial_state(const StepRule& rule, const TrackerOptions& options) {
  TrackerState state;
  state.limits.apply_options(options);
  state.metrics.resize_for_rule(rule);
  return state;
}

int64_t count_elapsed_minutes(int64_t begin_time, int64_t end_time) {
  return floor_divide(end_time, 60'000) - floor_divide(begin_time, 60'000);
}

// A smaller gap replaces the recorded jump only as the time since that jump approaches its length.
void record_gap(UserMetadata& user, int64_t previous_time, int64_t time) {
  int64_t minutes = UserMetadata::kFirstEvent;
  if (previous_time != kNoTime)
    minutes =
        std::min<int64_t>(count_elapsed_minutes(previous_time, time), UserMetadata::kLongJump);
  if (!minutes) return;
  const bool is_jump =
      user.jump_minutes == UserMetadata::kFirstEvent ||
      minutes >= std::min(user.jump_minutes - user.minutes_since_jump, kLargeGapMinutes);
  if (is_jump) user.jump_minutes = static_cast<uint16_t>(minutes);
  user.minutes_since_jump = static_cast<uint16_t>(is_jump ? 0 : user.minutes_since_jump + minutes);
}

}  // namespace

Tracker::Tracker(std::shared_ptr<const Model> model, const TrackerOptions& options)
    : model_(std::move(model)),
      state_(create_initial_state(model_->get_config().rule, options)),
      users_(*model_, state_.limits),
      scorer_(*model_) {}

Tracker::Tracker(std::shared_ptr<const Model> model, TrackerState state, UserStore users)
    : model_(std::move(model)),
      state_(std::move(state)),
      users_(std::move(users)),
      scorer_(*model_) {}

int32_t Tracker::get_row(const IdView& user) const {
  const int32_t row = find_row(user);
  if (row >= 0) return row;
  normalize_user_id(user);  // throws for a missing id
  throw_error(Error::kNoUser, "the tracker holds no user ", user.format_for_error(),
              ": never updated, or forgotten, expired (idle) or evicted (capacity)");
}

bool Tracker::forget(const IdView& user) {
  const int32_t row = find_row(user);
  if (row < 0) return false;
  users_.forget_user(row);
  return true;
}

// Idle expiry

Watermark Tracker::compute_watermark(int64_t timeout_ms) const {
  std::vector<int64_t> times;
  times.reserve(size());
  for (int32_t row = users_.get_newest_row(); row >= 0; row = users_[row].older_row)
    if (const int64_t time = users_[row].segment.time; time != kNoTime) times.push_back(time);
  return {std::move(times), timeout_ms};
}

// An event at `event_time` has changed its user's timestamp from `previous_time` to `latest_time`.
void Tracker::schedule_expiry(int64_t previous_time, int64_t latest_time, int64_t event_time) {
  ExpirySchedule& expiry = state_.expiry;
  const int64_t next_tick = expiry.time + state_.limits.get_tick_ms();
  expiry.quorum_deficit -= previous_time < next_tick && latest_time >= next_tick;
  expiry.event_budget -= event_time < expiry.time ? kBudgetPerUser : 1;
  if (expiry.quorum_deficit <= 0 || expiry.event_budget <= 0) expire_idle_users();
}

// A user expires once the watermark has advanced by the timeout since their last event, unless
// their timestamp is within the timeout of it.
void Tracker::expire_idle_users() {
  const int64_t timeout_ms = 1000 * state_.limits.idle_seconds;
  const int64_t tick_ms = state_.limits.get_tick_ms();
  const Watermark watermark = compute_watermark(timeout_ms);
  ExpirySchedule& expiry = state_.expiry;
  int64_t elapsed_ticks = 0;
  if (watermark.get_time() != kNoTime) {
    const int64_t now = floor_divide(watermark.get_time(), tick_ms) * tick_ms;
    if (expiry.time != kNoTime) elapsed_ticks = (now - expiry.time) / tick_ms;
    expiry.time = now;
  }
  // The newest user sent the current event.
  int32_t next_row = users_[users_.get_newest_row()].older_row;
  for (size_t rank = 1; elapsed_ticks && next_row >= 0; ++rank) {
    const int32_t row = std::exchange(next_row, users_[next_row].older_row);
    UserMetadata& user = users_[row].metadata;
    const int64_t time = users_[row].segment.time;
    // A timestamp ahead of the watermark may be correct: the user is recent, or the stream is a
    // replay by user, in which the watermark moves erratically. Only steady advances age it.
    if (time > expiry.time && (rank < watermark.get_recent_count() || elapsed_ticks < 0)) {
      user.idle_ticks = 0;
      continue;
    }
    const bool is_far_ahead = time > expiry.time + timeout_ms;
    user.add_idle_ticks(is_far_ahead ? std::min<int64_t>(elapsed_ticks, 1) : elapsed_ticks);
    const bool is_active = !is_far_ahead && time >= expiry.time - timeout_ms;
    if (is_active || user.idle_ticks <= kTicksPerIdleTimeout) continue;
    users_.erase_user(row);
    ++state_.metrics.expired_count;
  }
  const int64_t user_count = static_cast<int64_t>(size());
  expiry.quorum_deficit = std::max(watermark.compute_quorum_deficit(expiry.time + tick_ms),
                                   elapsed_ticks > 0 ? 1 : 1 + user_count / kRetryDivisor);
  expiry.event_budget = kBudgetPerUser * user_count;
}

// Events

// Whether a late event at `time` suggests that the user's latest timestamp is too far ahead, as
// opposed to being delayed or redelivered. Call this before the user is touched.
bool Tracker::contradicts_latest_time(int32_t row, int64_t time) const {
  const int64_t latest_time = users_[row].segment.time, lateness = latest_time - time;
  if (lateness <= kMaxClockSkewMs) return false;
  int vote_sum = 0;                // of recent users near `time`, minus those near `latest_time`
  bool has_later_support = false;  // from the users who were updated after this one
  int32_t other = users_.get_newest_row();
  bool is_later = true;
  for (int i = 0; i < kMaxWitnessCount && other >= 0; ++i, other = users_[other].older_row) {
    const int64_t other_time = users_[other].segment.time;
    is_later &= other != row;
    if (other == row || other_time == kNoTime || users_[other].metadata.is_ignored) continue;
    vote_sum += (2 * std::abs(other_time - time) < lateness) -
                (2 * std::abs(other_time - latest_time) < lateness);
    if (is_later) has_later_support = vote_sum > 0;
  }
  // A redelivered event is never inside a gap between accepted ones.
  const UserMetadata& user = users_[row].metadata;
  const int64_t depth = count_elapsed_minutes(time, latest_time) - user.minutes_since_jump;
  const bool is_inside_jump =
      depth > 0 && (depth < user.jump_minutes || user.jump_minutes >= UserMetadata::kLongJump);
  if (vote_sum > 0 && (has_later_support || user.is_contradicted)) return true;
  return vote_sum >= 0 && is_inside_jump;
}

// Scores each step that the record closes. Every slot after the open one is empty.
UpdateResult Tracker::apply_record(int32_t row, int32_t location, int64_t time, Position fix) {
  const SegmenterState& segment = users_[row].segment;
  const int64_t open_slot =
      users_.get_segmenter().has_open_slot(segment) ? get_rule().get_slot_index(segment.time) : 0;
  int64_t slot = open_slot;
  return users_.add_record(row, location, time, fix, [&](int32_t step_location) {
    scorer_.score_step(users_, row, step_location, slot, slot > open_slot, state_.metrics);
    ++slot;
  });
}

uint32_t Tracker::validate_event(const Event& event) const {
  const IdKey& key = event.user.key;
  const uint64_t hash = key.is_integer() ? key.hash() : normalize_user_id(event.user).key.hash();
  const LocationIndex& index = get_location_index();
  if (const int32_t code = index.find_exact(event.location.id.key); code < 0)
    index.find(event.location.id);  // throws for an invalid id
  else if (code >= index.get_known_count())
    check_id(event.location.id);  // it may come from an old snapshot
  if (event.time != kNoTime) validate_time(LocalTime::unpack(event.time).time);
  return static_cast<uint32_t>(hash);
}

UpdateResult Tracker::update(const Event& event) {
  const IdView user_id = normalize_user_id(event.user);
  const bool has_time = event.time != kNoTime;
  const LocalTime local_time = LocalTime::unpack(event.time);
  const int64_t time = has_time ? validate_time(local_time.time) : kNoTime;
  // This reference keeps the code valid while other users expire or are evicted.
  const int32_t location = users_.get_locations().acquire_location(event.location);
  TrackerMetrics& metrics = state_.metrics;

  int32_t row = users_.find_row(user_id.key);
  const bool is_contradiction = row >= 0 && has_time && time < users_[row].segment.time &&
                                !users_.get_segmenter().is_skipped(location) &&
                                contradicts_latest_time(row, time);
  row = users_.touch_user(row, user_id, metrics.evicted_count);
  users_.get_locations().supply_position(location, event.location, row);
  User& user = users_[row];
  if (is_contradiction && user.metadata.is_contradicted) users_.rewind_time(row, time);
  const int64_t previous_time = user.segment.time;
  const UpdateResult result = apply_record(row, location, time, event.location.fix);
  user.metadata.idle_ticks = 0;
  user.metadata.is_ignored = result != UpdateResult::kAccepted;
  user.metadata.is_contradicted |= is_contradiction;
  if (user.segment.time != previous_time) {
    user.metadata.is_contradicted = false;
    record_gap(user.metadata, previous_time, user.segment.time);
    if (local_time.utc_offset != user.metadata.utc_offset)
      users_.change_utc_offset(row, previous_time, local_time);
  }
  if (state_.limits.idle_seconds && has_time)
    schedule_expiry(previous_time, user.segment.time, time);

  ++metrics.event_count;
  metrics.late_count += result == UpdateResult::kLate;
  metrics.repeated_count += result == UpdateResult::kRepeated;
  if (location != kMissing)
    metrics.unknown_rate.add_observation(location >= get_location_index().get_known_count());
  users_.get_locations().release_location(location);
  return result;
}

}  // namespace nextloc
