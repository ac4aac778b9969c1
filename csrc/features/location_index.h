// Maps location ids to codes. A known location's code is its vocabulary index. An unknown location
// is assigned a free code above those when it is inserted.
#pragma once

#include "config/position.h"
#include "ids/vocabulary.h"

namespace nextloc {

// A location id, with the optional positions that the caller passed with it.
struct LocationRecord {
  IdView id;
  Position position = {};  // of the location
  Position fix = {};       // of this record
};

class LocationIndex {
 public:
  LocationIndex(const Vocabulary& vocabulary, Geometry geometry)
      : vocabulary_(&vocabulary), geometry_(geometry), known_count_(vocabulary.size()) {}

  const Vocabulary& get_vocabulary() const { return *vocabulary_; }
  int32_t get_known_count() const { return known_count_; }
  int32_t get_code_limit() const {  // exceeds every assigned code
    return known_count_ + static_cast<int32_t>(unknown_ids_.get_index_limit());
  }

  // The results of these two are valid until the index is modified.
  IdView get_id(int32_t code) const {
    return code < known_count_ ? vocabulary_->get_id(code)
                               : unknown_ids_.get_id(code - known_count_);
  }
  std::span<const Position> get_unknown_positions() const { return unknown_positions_; }

  // The fast path: returns the code of an exact match, without normalization, or -1.
  int32_t find_exact(const IdKey& key) const {
    if (const int32_t code = vocabulary_->find(key); code >= 0) return code;
    const int32_t index = unknown_ids_.find(key);
    return index < 0 ? -1 : known_count_ + index;
  }

  // Returns the location's code, kMissing, or kUnknown if it has not been inserted.
  int32_t find(IdView id) const {
    const int32_t code = vocabulary_->resolve_id(id);
    const int32_t index = code == kUnknown ? unknown_ids_.find(id.key) : -1;
    return index < 0 ? code : known_count_ + index;
  }

  // Returns the location's code, or kMissing. An unknown location keeps its first known position.
  int32_t find_or_insert(LocationRecord record) {
    const int32_t code = vocabulary_->resolve_id(record.id);
    if (code != kUnknown) return code;
    const size_t index = unknown_ids_.find_or_insert(record.id);
    if (geometry_ != Geometry::kNone) {
      if (index >= unknown_positions_.size()) unknown_positions_.resize(index + 1);
      if (Position& position = unknown_positions_[index]; !position.is_known())
        position = geometry_ == Geometry::kGrid ? parse_grid_position(record.id) : record.position;
    }
    return known_count_ + static_cast<int32_t>(index);
  }

  // Has no effect on a known location, or unless the geometry is kDegrees.
  void set_position(int32_t code, Position position) {
    if (geometry_ == Geometry::kDegrees && code >= known_count_)
      unknown_positions_[code - known_count_] = position;
  }

  // These three apply to unknown locations only.
  void erase(int32_t code) {
    if (geometry_ != Geometry::kNone) unknown_positions_[code - known_count_] = {};
    unknown_ids_.erase(code - known_count_);
  }
  void clear() {
    unknown_ids_.clear();
    unknown_positions_.clear();
  }
  void reserve_slots(size_t slot_count) { unknown_ids_.reserve_slots(slot_count); }

 private:
  const Vocabulary* vocabulary_;
  Geometry geometry_;
  int32_t known_count_;
  IdViewTable unknown_ids_;
  std::vector<Position> unknown_positions_;  // indexed like unknown_ids_
};

}  // namespace nextloc
