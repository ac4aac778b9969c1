// A reference-counted LocationIndex. An unknown location's id and code, and any location's supplied
// position, are kept only while a user refers to the location. A position is personal data, so it
// is also erased with the user who supplied it.
#pragma once

#include <vector>

#include "features/location_index.h"

namespace nextloc {

class LocationStore {
 public:
  // A position's supplier is a user's row, or one of these.
  static constexpr int32_t kUnknownSupplier = -1;  // a snapshot of format 1 does not name it
  static constexpr int32_t kNoSupplier = -2;       // it is the center of an H3 cell

  explicit LocationStore(LocationIndex index) : index_(std::move(index)) {}

  const LocationIndex& get_index() const { return index_; }

  // Returns the location's code, or kMissing. The caller owns one reference to it.
  int32_t acquire_location(const LocationRecord& record) {
    reference_counts_.resize(index_.get_code_limit() + 1);
    int32_t code = index_.get_vocabulary().find(record.id.key);  // the fast path copies no record
    if (code < 0) code = index_.find_or_insert({record.id});
    retain_location(code);
    return code;
  }

  // A location keeps its first position. Whoever supplies the same one again becomes its supplier,
  // so that a tower's position outlasts its earlier visitors.
  void supply_position(int32_t code, const LocationRecord& record, int32_t supplier) {
    if (code < 0 || !record.position.is_known()) return;
    if (code >= std::ssize(positions_)) positions_.resize(reference_counts_.size());
    SuppliedPosition& entry = positions_[code];
    if (!entry.position.is_known()) index_.set_position(code, entry.position = record.position);
    if (entry.position == record.position && entry.supplier != kNoSupplier)
      set_supplier(code, record.position == record.fix ? supplier : kNoSupplier);
  }

  // Does nothing for a location without a position.
  void claim_position(int32_t code, int32_t row) {
    if (code >= 0 && code < std::ssize(positions_) && positions_[code].position.is_known())
      set_supplier(code, row);
  }

  // Calls visit(code) for each location whose position the user supplied.
  template <class Visit>
  void for_each_supplied_code(int32_t row, Visit visit) const {
    if (row >= std::ssize(first_codes_)) return;
    for (int32_t code = first_codes_[row]; code >= 0;)
      visit(std::exchange(code, positions_[code].next_code));
  }

  void erase_supplied_positions(int32_t row) {
    for_each_supplied_code(row, [&](int32_t code) { erase_position(code); });
  }
  void erase_position_of_unknown_supplier(int32_t code) {
    if (code >= 0 && code < std::ssize(positions_) && positions_[code].supplier == kUnknownSupplier)
      erase_position(code);
  }

  // Both ignore kMissing.
  void retain_location(int32_t code) {
    if (code >= 0) ++reference_counts_[code];
  }
  void release_location(int32_t code) {
    if (code >= 0 && !--reference_counts_[code]) erase_location(code);
  }

  // Calls visit(code, record) for each location that has a reference, in order of code. As in an
  // event, the record's fix equals its position if that is personal data.
  template <class Visit>
  void for_each_location(Visit visit) const {
    for (int32_t code = 0; code < std::ssize(reference_counts_); ++code) {
      if (!reference_counts_[code]) continue;
      const auto entry = code < std::ssize(positions_) ? positions_[code] : SuppliedPosition{};
      visit(code, LocationRecord{index_.get_id(code), entry.position,
                                 entry.supplier == kNoSupplier ? Position{} : entry.position});
    }
  }

 private:
  struct SuppliedPosition {
    Position position;
    int32_t supplier = kUnknownSupplier;
    int32_t previous_code = -1, next_code = -1;  // in the supplier's linked list
  };

  [[gnu::noinline]] void set_supplier(int32_t code, int32_t supplier) {
    SuppliedPosition& entry = positions_[code];
    if (entry.supplier == supplier) return;
    if (supplier >= std::ssize(first_codes_)) first_codes_.resize(supplier + 1, -1);
    if (entry.supplier >= 0) {
      (entry.previous_code < 0 ? first_codes_[entry.supplier]
                               : positions_[entry.previous_code].next_code) = entry.next_code;
      if (entry.next_code >= 0) positions_[entry.next_code].previous_code = entry.previous_code;
    }
    entry = {entry.position, supplier, -1,
             supplier < 0 ? -1 : std::exchange(first_codes_[supplier], code)};
    if (entry.next_code >= 0) positions_[entry.next_code].previous_code = code;
  }

  void erase_position(int32_t code) {
    set_supplier(code, kUnknownSupplier);
    index_.set_position(code, positions_[code].position = {});
  }

  [[gnu::noinline]] void erase_location(int32_t code) {
    if (code < std::ssize(positions_)) erase_position(code);
    if (code >= index_.get_known_count()) index_.erase(code);
  }

  LocationIndex index_;
  std::vector<uint32_t> reference_counts_;  // by code
  // By code. A later model may need a position, even if the current one does not.
  std::vector<SuppliedPosition> positions_;
  std::vector<int32_t> first_codes_;  // by row: the head of the user's linked list, or -1
};

}  // namespace nextloc
