// The transition table: sparse counts of next locations, keyed by the most recent visits.
#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "features/context.h"
#include "math/kernels.h"

namespace nextloc {

// The rows that a context reads, with the contents of their keys.
enum Lookup {
  kFirstOrderRow,        // the current location
  kDwellRow,             // the last two visits, and the step count of the current one
  kSecondOrderRow,       // the last two visits; counts only moves
  kThirdOrderRow,        // the last three visits; counts only moves
  kNeighborRow,          // the current location; counts locations within two moves, symmetrically
  kPreviousNeighborRow,  // the same for the previous location
  kLookupCount
};
constexpr int kUpdatesPerStep = kLookupCount + 2;  // the neighbor rows also have reverse updates
constexpr int kMaxRowEntries = 16;

// A key has a RowKind in its top 4 bits, and up to three codes. Model files store keys, so these
// values must not change. The kinds from kDwellKey up are for dwells of 1, 2, ... steps.
enum RowKind { kNeighborKey, kFirstOrderKey, kSecondOrderKey, kThirdOrderKey, kDwellKey };
constexpr int kLocationBits = 20, kRowKindShift = 3 * kLocationBits;
constexpr uint64_t kFirstDwellKey = uint64_t{kDwellKey} << kRowKindShift;
constexpr uint64_t kNoKey = ~uint64_t{0};

// Run-length encodes the window, newest first, with each visit's code in `candidate`. Returns the
// visit count, and appends a sentinel whose age is the window's length.
inline int find_visits(const Context& context, Visit* visits) {
  int count = 0, age = 0;
  for (int32_t newer_code = -1; age < context.length; ++age) {
    const int32_t code = context.codes[context.length - 1 - age];
    // One scalar store. GCC would build {code, age} in a vector, which makes a batch 4% slower.
    const uint64_t packed = static_cast<uint32_t>(code) | static_cast<uint64_t>(age) << 32;
    std::memcpy(&visits[count], &packed, sizeof packed);
    count += code != newer_code;
    newer_code = code;
  }
  visits[count] = {-1, age};
  return count;
}

// The codes of the last three visits, with -1 for one that does not exist.
struct LastMoves {
  int32_t current, previous, second_previous;
  int dwell_steps;  // of the current visit

  LastMoves(const Visit* visits, int visit_count)
      : current(visits[0].candidate),
        previous(visits[1].candidate),
        second_previous(visit_count > 2 ? visits[2].candidate : -1),
        dwell_steps(visits[1].age) {}
};

// A key that would contain an unknown or absent location is kNoKey.
uint64_t get_neighbor_key(int32_t code, int location_count);
std::array<uint64_t, kLookupCount> get_lookup_keys(const LastMoves& moves, int location_count);

// Writes the kUpdatesPerStep (key, code) entries whose counts a step to `target` increments. An
// unused entry has kNoKey.
void get_transition_updates(const LastMoves& moves, int32_t target, int location_count,
                            uint64_t* keys, int32_t* codes);

class Transitions {
 public:
  struct Entry {
    int32_t code;
    float log_count;         // ln(1 + count) / 2
    float sqrt_probability;  // sqrt(count / the row's total count)
  };
  struct Row {
    uint64_t key = kNoKey;
    uint32_t offset = 0, size = 0;
    float log_count = 0;  // of the total count
  };

  // keys, row_sizes: (rows). codes, counts: (entries). visitor_counts: (at most location_count).
  Transitions(std::span<const uint64_t> keys, std::span<const uint8_t> row_sizes,
              std::span<const int32_t> codes, std::span<const uint16_t> counts,
              std::span<const uint16_t> visitor_counts, int location_count);

  float get_popularity(int32_t code) const { return popularities_[code]; }

  // Returns each location's smoothed visitor count, or 0 if a non-empty `is_eligible` excludes it.
  std::vector<double> compute_prior_weights(std::span<const uint8_t> is_eligible = {}) const;

  void prefetch_row(uint64_t key) const { prefetch(&rows_[hash_mix(key) & get_mask()]); }

  // Returns an empty row if `key` is absent.
  const Row& find_row(uint64_t key) const { return rows_[find_slot(key)]; }

  std::span<const Entry> get_entries(const Row& row) const {
    return {entries_.data() + row.offset, row.size};
  }

 private:
  size_t get_mask() const { return rows_.size() - 1; }

  size_t find_slot(uint64_t key) const {
    size_t slot = hash_mix(key) & get_mask();
    while (rows_[slot].key != key && rows_[slot].key != kNoKey) slot = (slot + 1) & get_mask();
    return slot;
  }

  std::vector<Row> rows_;  // a hash table with linear probing and a load factor of at most 0.5
  std::vector<Entry> entries_;
  std::vector<uint16_t> visitor_counts_;  // (location_count)
  std::vector<float> popularities_;       // (location_count)
};

}  // namespace nextloc
