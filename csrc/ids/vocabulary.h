// A model's known locations, and the rules that match a caller's id to one of them.
#pragma once

#include "ids/id_table.h"
#include "ids/normalize.h"

namespace nextloc {

// A known location's code is its index in the vocabulary. These two codes are sentinels.
constexpr int32_t kMissing = -1;  // the record has no location
constexpr int32_t kUnknown = -2;  // out of vocabulary; LocationIndex assigns it a code

// Joins the parts of a location id that has several columns.
constexpr char kPartSeparator = ':';

class Vocabulary {
 public:
  // `missing_ids` denote a missing location. A location id has `part_count` parts.
  Vocabulary(IdViewTable locations, IdViewTable missing_ids, int part_count);

  int32_t size() const { return static_cast<int32_t>(locations_.size()); }
  IdView get_id(int32_t code) const { return locations_.get_id(code); }

  // Returns the code of an exact match, without normalization, or -1.
  int32_t find(const IdKey& key) const { return locations_.find(key); }

  // Returns the location's code, kMissing or kUnknown. For kUnknown, `id` is normalized in place.
  // An id is missing if any of its parts is.
  int32_t resolve_id(IdView& id) const {
    const int32_t code = find(id.key);
    return code >= 0 ? code : resolve_unmatched_id(id);
  }

 private:
  int32_t resolve_unmatched_id(IdView& id) const;
  bool is_missing(const IdView& id) const {
    return id.key.is_none() || missing_ids_.find(id.key) >= 0;
  }
  bool has_missing_part(const IdView& id) const;
  void check_thousands_separators(const IdView& id) const;

  IdViewTable locations_, missing_ids_;
  int part_count_;
  bool has_integer_ids_ = true;  // true only if every location id is an integer
};

}  // namespace nextloc
