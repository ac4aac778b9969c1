#include "tracking/user_store.h"

namespace nextloc {
namespace {

// Fewer users fit in the CPU's cache, where prefetching would only add about 15 ns per update.
constexpr size_t kMinUsersToPrefetch = 1 << 16;
constexpr uint64_t kGapMask = (1 << kGapBits) - 1;

// The object may straddle two cache lines.
template <class T>
void prefetch_object(const T& object) {
  prefetch(&object);
  prefetch(reinterpret_cast<const char*>(&object + 1) - 1);
}

}  // namespace

UserStore::UserStore(const Model& model, const TrackerLimits& limits, StorageLayout previous)
    : config_(&model.get_config()),
      capacity_(limits.capacity),
      window_size_(std::min(limits.history, config_->window_size)),
      max_history_size_(std::clamp(previous.max_history_size, window_size_, limits.history)),
      gap_bits_((previous.has_gaps || config_->groups[kTimes]) && !config_->rule.slot_ms ? kGapBits
                                                                                         : 0),
      has_motion_(previous.has_motion || gap_bits_ || config_->groups[kFixes]),
      segmenter_(config_->rule),
      locations_(model.create_location_index()) {
  check_argument(config_->head_type == HeadType::kCopy || limits.history >= config_->window_size,
                 "history is ", limits.history, "; expected at least the ", config_->window_size,
                 " steps that this paper-preset model needs");
}

// The LRU table

inline void UserStore::unlink_row(int32_t row) {
  const User& user = (*this)[row];
  (user.older_row < 0 ? oldest_row_ : (*this)[user.older_row].newer_row) = user.newer_row;
  (user.newer_row < 0 ? newest_row_ : (*this)[user.newer_row].older_row) = user.older_row;
}

int32_t UserStore::touch_user(int32_t row, const IdView& id, uint64_t& evicted_count) {
  if (row >= 0) {
    unlink_row(row);
  } else {
    for (; size() >= capacity_; ++evicted_count) erase_user(oldest_row_);
    if (has_motion_ && size() == motion_pages_.size() * kPageRows)
      motion_pages_.push_back(std::make_unique<MotionState[]>(kPageRows));
    if (size() == user_pages_.size() * kPageRows)
      user_pages_.push_back(std::make_unique<User[]>(kPageRows));
    row = ids_.insert(id);
  }
  User& user = (*this)[row];
  user.older_row = newest_row_;
  user.newer_row = -1;
  (newest_row_ < 0 ? oldest_row_ : (*this)[newest_row_].newer_row) = row;
  return newest_row_ = row;
}

void UserStore::erase_user(int32_t row) {
  ids_.erase(row);
  unlink_row(row);
  locations_.erase_supplied_positions(row);
  reset_user(row);
}

void UserStore::forget_user(int32_t row) {
  const auto erase_position = [&](int32_t code) {
    locations_.erase_position_of_unknown_supplier(code);
  };
  const User& user = (*this)[row];
  segmenter_.for_each_location(user.segment, erase_position);
  user.history.for_each([&](uint64_t step) { erase_position(get_step_location(step)); });
  erase_user(row);
}

// In a large store, an update has four dependent cache misses: the hash slot, the id, the row, and
// the row's pointees. Each loop overlaps one of these misses across all the users.
void UserStore::prefetch_users(std::span<const uint32_t> id_hashes) const {
  if (size() < kMinUsersToPrefetch) return;
  for (uint32_t hash : id_hashes) ids_.prefetch_slot(hash);
  for (uint32_t hash : id_hashes) ids_.prefetch_keys(hash);
  const User* users[kMaxPrefetchCount];
  size_t user_count = 0;
  for (uint32_t hash : id_hashes) {
    const int32_t row = ids_.find_by_hash(hash);
    if (row < 0) continue;
    users[user_count++] = &(*this)[row];
    prefetch_object((*this)[row]);
    if (has_motion_) prefetch_object(get_motion(row));
  }
  for (const User* user : std::span(users, user_count)) {
    user->history.prefetch_back(max_history_size_);
    if (user->older_row >= 0) prefetch(&(*this)[user->older_row].newer_row);
    if (user->newer_row >= 0) prefetch(&(*this)[user->newer_row].older_row);
  }
}

// Writing histories

void UserStore::append_step(int32_t row, int32_t location, int64_t time, Position fix) {
  if (location == kEndOfHistory) return clear_history(row);
  // The earlier steps stay, even if this model cannot read past a missing one: the next model may.
  if (location == kMissing && !config_->rule.slot_ms && get_last_location(row) == kMissing) return;
  uint32_t gap_seconds = 0;
  if (has_motion_) {
    MotionState& motion = get_motion(row);
    motion.fixes = {fix, motion.fixes[0], motion.fixes[1]};
    if (gap_bits_ && time != kNoTime) {
      const int64_t previous = std::exchange(motion.last_step_seconds, floor_to_seconds(time));
      if (previous != kNoTime) gap_seconds = clamp_gap_seconds(motion.last_step_seconds - previous);
    }
  }
  History& history = (*this)[row].history;
  const bool is_full = history.size() == max_history_size_;
  const int32_t dropped_location = is_full ? get_step_location(history.front()) : kMissing;
  history.push_back(pack_step(location, gap_seconds), max_history_size_);
  locations_.retain_location(location);
  locations_.release_location(dropped_location);
}

void UserStore::clear_history(int32_t row) {
  User& user = (*this)[row];
  user.history.for_each(
      [&](uint64_t step) { locations_.release_location(get_step_location(step)); });
  user.history.clear();
  user.metadata.clear_predictions();
  if (has_motion_) get_motion(row) = {};
}

// Keeps only the user's id and LRU position.
void UserStore::reset_user(int32_t row) {
  User& user = (*this)[row];
  segmenter_.for_each_location(user.segment,
                               [&](int32_t code) { locations_.release_location(code); });
  segmenter_.close_slot(user.segment, [](int32_t) {});
  clear_history(row);
  user.segment = {};
  user.metadata = {};
}

[[gnu::cold]] void UserStore::rewind_time(int32_t row, int64_t correct_time) {
  // Empty slots were synthesized up to the wrong time. Any other step is a real record, and stays.
  User& user = (*this)[row];
  if (const StepRule& rule = segmenter_.get_rule(); rule.slot_ms) {
    const int64_t kept_count = user.history.size() - rule.get_slot_index(user.segment.time) +
                               rule.get_slot_index(correct_time);
    std::vector<uint64_t> steps;
    user.history.for_each([&](uint64_t step) {
      if (std::ssize(steps) >= kept_count) return;
      steps.push_back(step);
      locations_.retain_location(get_step_location(step));
    });
    reset_user(row);
    return user.history.assign(steps.data(), static_cast<int>(steps.size()), max_history_size_);
  }
  user.segment.time = kNoTime;
  if (!gap_bits_ || !user.history.size()) return;
  int64_t& step_seconds = get_motion(row).last_step_seconds;
  const int64_t correct_seconds = floor_to_seconds(correct_time);
  if (step_seconds <= correct_seconds) return;
  const uint64_t step = user.history.back();
  user.history.replace_back(step -
                            std::min<int64_t>(get_step_gap(step), step_seconds - correct_seconds));
  step_seconds = correct_seconds;
}

[[gnu::cold]] void UserStore::change_utc_offset(int32_t row, int64_t previous_time,
                                                LocalTime time) {
  User& user = (*this)[row];
  int64_t change = update_utc_offset(user.metadata.utc_offset, previous_time, time);
  if (!change || !user.history.size()) return;
  std::vector<uint64_t> steps;
  user.history.for_each([&](uint64_t step) { steps.push_back(step); });
  if (const int64_t slot_seconds = config_->rule.slot_ms / 1000) {
    if (!config_->groups[kTimes]) return;
    for (; change >= slot_seconds; change -= slot_seconds)
      append_step(row, get_step_location(steps.back()), kNoTime, {});
    if (change > -slot_seconds) return;
    for (; change <= -slot_seconds && steps.size() > 1; change += slot_seconds) {
      locations_.release_location(get_step_location(steps.end()[-2]));
      steps.erase(steps.end() - 2);
    }
  } else {
    if (!gap_bits_ || get_motion(row).last_step_seconds == kNoTime) return;
    int64_t& step_seconds = get_motion(row).last_step_seconds;
    if (const int64_t seconds = floor_to_seconds(time.time); step_seconds != seconds) {
      const int64_t shifted = step_seconds - change;  // the record was not a step
      step_seconds = std::min(shifted, seconds);
      change = step_seconds - shifted;
    }
    // A gap cannot be negative, so the earlier gaps absorb the remainder.
    for (size_t i = steps.size(); i-- && change;) {
      const int64_t gap_seconds = get_step_gap(steps[i]) + change;
      steps[i] = pack_step(get_step_location(steps[i]), clamp_gap_seconds(gap_seconds));
      change = std::min<int64_t>(gap_seconds, 0);
    }
  }
  user.history.clear();
  user.history.assign(steps.data(), static_cast<int>(steps.size()), max_history_size_);
}

// Reading histories

Context UserStore::get_closed_steps(int32_t row, ContextBuffer buffer) const {
  const History& history = (*this)[row].history;
  Context context{buffer.codes, std::min(history.size(), window_size_)};
  const int skip_count = history.size() - context.length;
  context.unknown_positions = locations_.get_index().get_unknown_positions();
  int32_t* next_code = buffer.codes;
  if (gap_bits_ && config_->groups[kTimes] && get_motion(row).last_step_seconds != kNoTime) {
    int64_t* next_seconds = buffer.seconds;
    int64_t elapsed_seconds = 0;
    history.for_each_after(skip_count, [&](uint64_t step) {
      elapsed_seconds += step & kGapMask;
      *next_code++ = static_cast<int32_t>(step >> kGapBits) + kMissing;
      *next_seconds++ = elapsed_seconds;
    });
    const int64_t start_seconds = get_motion(row).last_step_seconds - elapsed_seconds;
    for (int i = 0; i < context.length; ++i) buffer.seconds[i] += start_seconds;
    context.seconds = buffer.seconds;
  } else {
    // The shift is captured by value, or the compiler would reload it after each store.
    history.for_each_after(skip_count, [&, shift = gap_bits_](uint64_t step) {
      *next_code++ = static_cast<int32_t>(step >> shift) + kMissing;
    });
  }
  if (has_motion_) context.fixes = get_motion(row).fixes;
  return context;
}

Context UserStore::build_window(int32_t row, int64_t empty_slot_count, ContextBuffer buffer) const {
  const SegmenterState& segment = (*this)[row].segment;
  Context context = get_closed_steps(row, buffer);
  if (segmenter_.has_open_slot(segment)) {
    append_repeated_step(segmenter_.get_dominant_location(segment), 1, window_size_, context,
                         buffer);
    append_repeated_step(segment.location, empty_slot_count, window_size_, context, buffer);
    const int64_t open_slot = segmenter_.get_rule().get_slot_index(segment.time);
    fill_slot_times(*config_, open_slot + empty_slot_count, context, buffer);
  }
  remove_missing_steps(config_->rule, context, buffer);
  return context;
}

// Export and import

void UserStore::export_user(int32_t row, std::span<const int32_t> indices,
                            UserRecord& record) const {
  const auto get_index = [&](int32_t code) { return code < 0 ? kMissing : indices[code]; };
  const User& user = (*this)[row];
  record.id = get_id(row);
  record.time = user.segment.time;
  record.location = get_index(user.segment.location);
  record.dwells.clear();
  segmenter_.for_each_dwell(user.segment, [&](SlotDwell dwell) {
    record.dwells.push_back({get_index(dwell.location), dwell.duration_ms});
  });
  record.supplied_locations.clear();
  locations_.for_each_supplied_code(
      row, [&](int32_t code) { record.supplied_locations.push_back(indices[code]); });
  record.metadata = user.metadata;
  record.motion = has_motion_ ? get_motion(row) : MotionState{};
  record.step_count = static_cast<uint16_t>(user.history.size());
  uint64_t* next_step = record.steps;
  user.history.for_each([&](uint64_t step) {
    const int32_t code = get_step_location(step);
    const uint64_t index = code < 0 ? indices.back() : indices[code];
    *next_step++ = index << kGapBits | get_step_gap(step);
  });
}

void UserStore::import_user(UserRecord& record, std::span<const int32_t> codes,
                            uint64_t& evicted_count) {
  const auto get_code = [&](int64_t index) {
    check_argument(index >= kMissing && index < std::ssize(codes), "location index ", index,
                   " is out of range for ", codes.size(), " locations");
    return index < 0 ? kMissing : codes[static_cast<size_t>(index)];
  };
  check_argument(find_row(record.id.key) < 0, "two users have the same id");
  const int32_t row = touch_user(-1, record.id, evicted_count);
  User& user = (*this)[row];
  user.metadata = record.metadata;
  for (size_t i = record.supplied_locations.size(); i--;)
    locations_.claim_position(get_code(record.supplied_locations[i]), row);
  user.segment = {record.time, get_code(record.location)};
  check_argument(record.dwells.empty() || segmenter_.has_open_slot(user.segment),
                 "a user has dwell times but no open slot");
  for (auto dwell = record.dwells.rbegin(); dwell != record.dwells.rend(); ++dwell)
    segmenter_.add_dwell(user.segment, get_code(dwell->location), dwell->duration_ms);
  segmenter_.for_each_location(user.segment,
                               [&](int32_t code) { locations_.retain_location(code); });

  const int begin = std::max(record.step_count - max_history_size_, 0);
  for (int i = record.step_count - 1; i >= begin; --i) {
    const int64_t index = static_cast<int64_t>(record.steps[i] >> kGapBits);
    const int32_t code = index == std::ssize(codes) ? kMissing : get_code(index);
    locations_.retain_location(code);
    record.steps[i] = pack_step(code, record.steps[i]);
  }
  user.history.assign(record.steps + begin, record.step_count - begin, max_history_size_);
  if (has_motion_ && user.history.size())
    get_motion(row) = {gap_bits_ ? record.motion.last_step_seconds : kNoTime, record.motion.fixes};
}

}  // namespace nextloc
