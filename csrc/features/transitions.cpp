#include "features/transitions.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace nextloc {
namespace {

constexpr int kMaxDwellSteps = 4;            // longer visits use this value's row
constexpr double kVisitorPseudocount = 0.5;  // gives unvisited locations a positive prior

uint64_t make_key(int kind, int location_count, auto... codes) {
  uint64_t key = 0;
  for (int32_t code : {codes...}) {
    if (code < 0 || code >= location_count) return kNoKey;
    key = key << kLocationBits | static_cast<uint64_t>(code);
  }
  return key | static_cast<uint64_t>(kind) << kRowKindShift;
}

float to_log_count(float count) { return 0.5f * std::log1p(count); }

}  // namespace

uint64_t get_neighbor_key(int32_t code, int location_count) {
  return make_key(kNeighborKey, location_count, code);
}

std::array<uint64_t, kLookupCount> get_lookup_keys(const LastMoves& moves, int location_count) {
  const auto [current, previous, second_previous, dwell_steps] = moves;
  const int dwell_kind = kDwellKey + std::min(dwell_steps, kMaxDwellSteps) - 1;
  return {make_key(kFirstOrderKey, location_count, current),
          make_key(dwell_kind, location_count, previous, current),
          make_key(kSecondOrderKey, location_count, previous, current),
          make_key(kThirdOrderKey, location_count, second_previous, previous, current),
          get_neighbor_key(current, location_count),
          get_neighbor_key(previous, location_count)};
}

void get_transition_updates(const LastMoves& moves, int32_t target, int location_count,
                            uint64_t* keys, int32_t* codes) {
  std::fill_n(keys, kUpdatesPerStep, kNoKey);
  std::fill_n(codes, kUpdatesPerStep, target);
  if (target >= location_count) return;
  const auto lookup_keys = get_lookup_keys(moves, location_count);
  keys[kFirstOrderRow] = lookup_keys[kFirstOrderRow];
  keys[kDwellRow] = lookup_keys[kDwellRow];
  if (target == moves.current) return;
  keys[kSecondOrderRow] = lookup_keys[kSecondOrderRow];
  keys[kThirdOrderRow] = lookup_keys[kThirdOrderRow];
  const auto add_neighbor_updates = [&](Lookup lookup, int reverse_index, int32_t code) {
    if (lookup_keys[lookup] == kNoKey || code == target) return;
    keys[lookup] = lookup_keys[lookup];
    keys[reverse_index] = get_neighbor_key(target, location_count);
    codes[reverse_index] = code;
  };
  add_neighbor_updates(kNeighborRow, kLookupCount, moves.current);
  add_neighbor_updates(kPreviousNeighborRow, kLookupCount + 1, moves.previous);
}

Transitions::Transitions(std::span<const uint64_t> keys, std::span<const uint8_t> row_sizes,
                         std::span<const int32_t> codes, std::span<const uint16_t> counts,
                         std::span<const uint16_t> visitor_counts, int location_count)
    : rows_(next_power_of_two(2 * keys.size())),
      visitor_counts_(visitor_counts.begin(), visitor_counts.end()) {
  const size_t visited_count = visitor_counts.size();
  check_argument(keys.size() == row_sizes.size() && codes.size() == counts.size(),
                 "the transition table's arrays differ in length: ", keys.size(), " keys for ",
                 row_sizes.size(), " rows, and ", codes.size(), " codes for ", counts.size(),
                 " counts");
  check_argument(
      std::cmp_less_equal(visited_count, location_count) && location_count <= 1 << kLocationBits,
      "location_count is ", location_count, "; expected ", visited_count, " to ",
      1 << kLocationBits);
  entries_.reserve(codes.size());
  for (size_t row_index = 0; row_index < keys.size(); ++row_index) {
    const uint8_t size = row_sizes[row_index];
    const size_t begin = entries_.size(), end = begin + size;
    const size_t max_size = std::min<size_t>(kMaxRowEntries, codes.size() - begin);
    check_argument(size <= max_size, "a transition row is too long: row ", row_index, " has ", size,
                   " entries; expected at most ", max_size);
    float total = 0;
    for (size_t i = begin; i < end; ++i) total += counts[i];
    for (size_t i = begin; i < end; ++i) {
      check_argument(static_cast<size_t>(codes[i]) < visited_count && counts[i] > 0,
                     "a transition entry is out of range: code ", codes[i], " has count ",
                     counts[i], "; expected a code from 0 to below ", visited_count,
                     " and a positive count");
      entries_.push_back({codes[i], to_log_count(counts[i]), std::sqrt(counts[i] / total)});
    }
    const uint64_t key = keys[row_index];
    Row& row = rows_[find_slot(key)];
    check_argument(row.key != key, "the transition key ", key, " is repeated or reserved");
    row = {key, static_cast<uint32_t>(begin), size, to_log_count(total)};
  }
  check_argument(entries_.size() == codes.size(), "the transition row sizes sum to ",
                 entries_.size(), "; expected ", codes.size());
  visitor_counts_.resize(location_count);
  for (uint16_t count : visitor_counts_) popularities_.push_back(0.5f * to_log_count(count));
}

std::vector<double> Transitions::compute_prior_weights(std::span<const uint8_t> is_eligible) const {
  std::vector<double> weights;
  for (size_t code = 0; code < visitor_counts_.size(); ++code) {
    const bool is_included = is_eligible.empty() || is_eligible[code];
    weights.push_back(is_included ? visitor_counts_[code] + kVisitorPseudocount : 0);
  }
  return weights;
}

}  // namespace nextloc
