// Converts a user's records to steps by a StepRule. The data reader and the tracker share this
// code.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "config/model_config.h"
#include "features/context.h"
#include "ids/vocabulary.h"

namespace nextloc {

// A step that discards the earlier ones. The step kMissing only ends the path.
constexpr int32_t kEndOfHistory = -3;

// One user's state.
struct SegmenterState {
  int64_t time = kNoTime;       // of the latest record
  int32_t location = kMissing;  // of the latest record
  int32_t dwell_head = -1;      // the first node of the open slot's list of SlotDwell, or -1
};

// The time spent at one location in the open slot, up to the latest record.
struct SlotDwell {
  int32_t location;
  uint32_t duration_ms;
};

enum class UpdateResult { kAccepted, kLate, kRepeated };

class Segmenter {
 public:
  explicit Segmenter(StepRule rule) : rule_(rule) {}

  const StepRule& get_rule() const { return rule_; }

  bool is_skipped(int32_t location) const { return location == kMissing && rule_.skips_missing; }
  bool has_open_slot(const SegmenterState& user) const {
    return rule_.slot_ms && user.time != kNoTime;
  }
  bool exceeds_max_gap(const SegmenterState& user, int64_t time) const {
    return rule_.max_gap_ms && user.time != kNoTime && time - user.time > rule_.max_gap_ms;
  }

  // Calls emit(step) for each step that this record completes: a location, kMissing or
  // kEndOfHistory.
  template <class Emit>
  UpdateResult add_record(SegmenterState& user, int32_t location, int64_t time, Emit&& emit) {
    if (time != kNoTime && user.time != kNoTime) {
      if (time < user.time) return UpdateResult::kLate;
      if (time == user.time && location == user.location) return UpdateResult::kRepeated;
    }
    if (is_skipped(location)) return UpdateResult::kAccepted;
    // In an open slot, a record without a time inherits the latest record's.
    if (time == kNoTime && has_open_slot(user)) time = user.time;
    if (time != kNoTime && exceeds_max_gap(user, time)) {
      const int64_t empty_slot_count =
          rule_.spans_gaps ? rule_.get_slot_index(time) - rule_.get_slot_index(user.time) - 1 : 0;
      close_slot(user, emit);
      if (!rule_.spans_gaps || empty_slot_count >= kMaxWindow)
        emit(kEndOfHistory);
      else
        for (int64_t i = 0; i < empty_slot_count; ++i) emit(kMissing);
      user.location = kMissing;
    }
    if (!rule_.slot_ms || time == kNoTime) {
      if (!rule_.moves || location != user.location) emit(location);
    } else if (has_open_slot(user)) {
      int64_t dwell_start = user.time;
      if (int64_t elapsed_slots = rule_.get_slot_index(time) - rule_.get_slot_index(user.time)) {
        close_slot(user, emit);
        while (--elapsed_slots) emit(user.location);
        dwell_start = rule_.get_slot_index(time) * rule_.slot_ms;
      }
      add_dwell(user, user.location, time - dwell_start);
    }
    if (time != kNoTime) user.time = time;
    user.location = location;
    return UpdateResult::kAccepted;
  }

  // The location with the longest dwell time in the open slot, if no further record arrives in it.
  // A tie goes to the latest record's location, then to the location entered last.
  int32_t get_dominant_location(const SegmenterState& user) const {
    if (user.dwell_head < 0) return user.location;
    int64_t duration = (rule_.get_slot_index(user.time) + 1) * rule_.slot_ms - user.time;
    if (const int32_t node = find_node(user, user.location); node >= 0)
      duration += nodes_[node].dwell.duration_ms;
    SlotDwell longest{kMissing, 0};
    if (const DwellIndex* index = get_index(user))
      longest = nodes_[index->nodes[index->longest]].dwell;
    else
      for_each_dwell(user, [&](SlotDwell dwell) {
        if (dwell.duration_ms > longest.duration_ms) longest = dwell;
      });
    return longest.duration_ms > duration ? longest.location : user.location;
  }

  // Emits the open slot's step, if a slot is open.
  template <class Emit>
  void close_slot(SegmenterState& user, Emit&& emit) {
    if (!has_open_slot(user)) return;
    emit(get_dominant_location(user));
    while (user.dwell_head >= 0) {
      const int32_t index = user.dwell_head;
      user.dwell_head = nodes_[index].next;
      nodes_[index] = {{kMissing, 0}, free_head_};
      free_head_ = index;
    }
    user.time = kNoTime;
  }

  // Calls visit(location) for the latest record, and for each dwell in the open slot.
  template <class Visit>
  void for_each_location(const SegmenterState& user, Visit&& visit) const {
    visit(user.location);
    for_each_dwell(user, [&](SlotDwell dwell) { visit(dwell.location); });
  }

  // Calls visit(dwell) for each dwell in the open slot, in reverse order of entry.
  template <class Visit>
  void for_each_dwell(const SegmenterState& user, Visit&& visit) const {
    for (int32_t i = user.dwell_head; i >= 0; i = nodes_[i].next) visit(nodes_[i].dwell);
  }

  void add_dwell(SegmenterState& user, int32_t location, int64_t duration_ms) {
    if (!duration_ms) return;
    int32_t node = find_node(user, location);
    if (node < 0) node = push_node(user, location);
    nodes_[node].dwell.duration_ms += static_cast<uint32_t>(duration_ms);
    if (DwellIndex* index = get_index(user)) update_index(*index, node);
  }

 private:
  static constexpr size_t kMaxUnindexedLength = 16;

  // Gives a long list constant-time operations. Its entries are numbered in order of entry.
  struct DwellIndex {
    IdTable locations;
    std::vector<int32_t> nodes;  // by entry
    int32_t longest = 0;         // the last entry that has the maximum duration
  };
  struct DwellNode {
    SlotDwell dwell;
    int32_t next;
    std::unique_ptr<DwellIndex> index = {};  // only in the head of a long list
  };

  DwellIndex* get_index(const SegmenterState& user) const {
    return user.dwell_head < 0 ? nullptr : nodes_[user.dwell_head].index.get();
  }

  // Returns -1 if the open slot has no dwell at `location`.
  int32_t find_node(const SegmenterState& user, int32_t location) const {
    if (const DwellIndex* index = get_index(user)) {
      const int32_t entry = index->locations.find(IdKey::from_integer(int64_t{location}));
      return entry < 0 ? -1 : index->nodes[entry];
    }
    int32_t node = user.dwell_head;
    while (node >= 0 && nodes_[node].dwell.location != location) node = nodes_[node].next;
    return node;
  }

  [[gnu::noinline]] int32_t push_node(SegmenterState& user, int32_t location) {
    if (free_head_ < 0) {
      nodes_.push_back({{kMissing, 0}, -1});
      free_head_ = static_cast<int32_t>(nodes_.size()) - 1;
    }
    const int32_t next = user.dwell_head, head = std::exchange(free_head_, nodes_[free_head_].next);
    nodes_[head] = {{location, 0}, next, next < 0 ? nullptr : std::move(nodes_[next].index)};
    user.dwell_head = head;
    if (nodes_[head].index) return head;
    int32_t list[kMaxUnindexedLength + 1];
    size_t length = 0;
    for (int32_t node = head; node >= 0; node = nodes_[node].next) list[length++] = node;
    if (length > kMaxUnindexedLength) {
      auto index = std::make_unique<DwellIndex>();
      while (length) update_index(*index, list[--length]);
      nodes_[head].index = std::move(index);
    }
    return head;
  }

  // Call this for a new node, and after a node's duration increases.
  [[gnu::noinline]] void update_index(DwellIndex& index, int32_t node) const {
    const SlotDwell dwell = nodes_[node].dwell;
    const IdKey key = IdKey::from_integer(int64_t{dwell.location});
    int32_t entry = index.locations.find(key);
    if (entry < 0) {
      index.nodes.push_back(node);
      entry = index.locations.insert(key);
    }
    const uint32_t max_duration = nodes_[index.nodes[index.longest]].dwell.duration_ms;
    if (std::pair(dwell.duration_ms, entry) > std::pair(max_duration, index.longest))
      index.longest = entry;
  }

  StepRule rule_;
  std::vector<DwellNode> nodes_;  // one pool for all users' linked lists
  int32_t free_head_ = -1;
};

}  // namespace nextloc
