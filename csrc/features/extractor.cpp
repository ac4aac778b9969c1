// The loops here are branchless where possible, because real windows defeat branch prediction.
#include "features/extractor.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "features/time_features.h"

namespace nextloc {
namespace {

constexpr double kDecayPerStep = 15.0 / 16;
constexpr double kDecayTotal = 4;      // decayed_step_count for an infinite window at one location
constexpr int kPowerOfHalfCount = 30;  // higher powers are too small to change a float sum

// The destinations of Entry::log_count and Entry::sqrt_probability for each lookup, interleaved.
#define NEXTLOC_MEMBER(name) &CandidateFeatures::name,
constexpr float CandidateFeatures::* kLookupFeatures[] = {NEXTLOC_LOOKUP_FEATURES(NEXTLOC_MEMBER)};
static_assert(std::size(kLookupFeatures) == 2 * kLookupCount);

}  // namespace

FeatureBuffers::FeatureBuffers(const ModelConfig& config, int context_count)
    : window_size_(config.window_size),
      rnn_step_count_(config.rnn_step_count),
      candidate_capacity_(static_cast<size_t>(context_count) *
                          FeatureExtractor::get_max_candidate_count(config)),
      codes_(candidate_capacity_ + 1),
      candidates_(candidate_capacity_),
      geography_(candidate_capacity_),
      fixes_(candidate_capacity_),
      visits_(context_count * (window_size_ + 1)),
      attention_indices_(context_count * window_size_) {}

FeatureExtractor::FeatureExtractor(const ModelConfig& config, const Transitions& transitions,
                                   const SpatialIndex& spatial_index)
    : config_(config),
      transitions_(transitions),
      spatial_index_(spatial_index),
      rnn_step_count_(config.rnn_step_count),
      location_count_(config.location_count),
      known_slots_(config.location_count, -1),
      unknown_slots_(next_power_of_two(4 * config.window_size), -1),
      recent_visits_(config.window_size + 1) {
  if (config.groups[kGeography])
    spatial_extractor_.emplace(config, spatial_index, get_max_candidate_count(config));
  for (int age = 0; age <= config.window_size; ++age) {
    decay_tail_sums_.push_back(static_cast<float>(kDecayTotal * std::pow(kDecayPerStep, age)));
    powers_of_half_.push_back(age < kPowerOfHalfCount ? std::ldexp(1.0f, -age) : 0);
  }
}

inline int32_t& FeatureExtractor::find_unknown_slot(int32_t code, const int32_t* candidate_codes) {
  const size_t mask = unknown_slots_.size() - 1;
  size_t index = hash_mix(code) & mask;
  while (unknown_slots_[index] >= 0 && candidate_codes[unknown_slots_[index]] != code)
    index = (index + 1) & mask;
  return unknown_slots_[index];
}

void FeatureExtractor::extract_features(const Context& context, FeatureView& output) {
  const Transitions& transitions = transitions_;
  FeatureView view = output;
  view.visit_count = find_visits(context, view.visits);
  const auto keys = get_lookup_keys(LastMoves(view.visits, view.visit_count), location_count_);
  for (uint64_t key : keys) transitions.prefetch_row(key);

  // Returns the candidate index in `slot`, after assigning the next one if the slot is -1. The code
  // is always written past the last candidate, but candidate_count grows only for a new one.
  int candidate_count = 0;
  const auto add_candidate = [&](int32_t& slot, int32_t code) {
    const int32_t new_mask = slot >> 31;  // all ones or all zeros
    const int32_t candidate = (candidate_count & new_mask) | (slot & ~new_mask);
    view.codes[candidate_count] = code;
    candidate_count -= new_mask;
    return slot = candidate;
  };
  bool has_unknown = false;
  for (Visit& visit : std::span(view.visits, view.visit_count)) {
    const int32_t code = visit.candidate;
    has_unknown |= code >= location_count_;
    visit.candidate = add_candidate(
        code < location_count_ ? known_slots_[code] : find_unknown_slot(code, view.codes), code);
  }
  const int distinct_count = view.window_candidate_count = candidate_count;

  Rows rows;
  size_t max_candidate_count = distinct_count;
  for (int lookup = 0, fallback = kPrevious + 1; lookup < kLookupCount; ++lookup) {
    const Transitions::Row* row = &transitions.find_row(keys[lookup]);
    // Replace an empty neighbor row by an older location's, which still indicates the area.
    while (lookup >= kNeighborRow && !row->size && fallback < distinct_count)
      row = &transitions.find_row(get_neighbor_key(view.codes[fallback++], location_count_));
    prefetch(transitions.get_entries(*row).data());
    max_candidate_count += row->size;
    rows[lookup] = row;
  }
  Position anchor;
  for (int i = 0; spatial_extractor_ && i < distinct_count && !anchor.is_known(); ++i)
    anchor = spatial_index_.get_position(view.codes[i], context);
  if (anchor.is_known()) max_candidate_count += SpatialIndex::kNeighborCount;

  std::memset(view.candidates, 0, max_candidate_count * sizeof(CandidateFeatures));
  const int successor_count = write_window_features(view);
  for (int lookup = 0; lookup < kLookupCount; ++lookup) {
    for (const Transitions::Entry& entry : transitions.get_entries(*rows[lookup])) {
      CandidateFeatures& candidate =
          view.candidates[add_candidate(known_slots_[entry.code], entry.code)];
      candidate.*kLookupFeatures[2 * lookup] = entry.log_count;
      candidate.*kLookupFeatures[2 * lookup + 1] = entry.sqrt_probability;
    }
  }
  int nearest_candidates[SpatialIndex::kNeighborCount], nearest_count = 0;
  if (anchor.is_known())
    for (int32_t code : spatial_extractor_->find_nearest(anchor))
      if (code >= 0) nearest_candidates[nearest_count++] = add_candidate(known_slots_[code], code);
  view.candidate_count = candidate_count;

  for (int i = 0; i < candidate_count; ++i) {
    if (view.codes[i] >= location_count_) continue;
    const float popularity = transitions.get_popularity(view.codes[i]);
    view.candidates[i].popularity = popularity;
    view.candidates[i].has_visitors = std::min(100 * popularity, 1.0f);  // one visitor gives > 0.01
    known_slots_[view.codes[i]] = -1;
  }
  // Clear in reverse insertion order, so that no remaining code's probe sequence is interrupted.
  for (int i = distinct_count - 1; has_unknown && i >= 0; --i)
    if (view.codes[i] >= location_count_) find_unknown_slot(view.codes[i], view.codes) = -1;

  write_step_features(view, successor_count, rows);
  int offset = kFeatureCount<StepFeatures> + kFeatureCount<SummaryFeatures>;
  if (config_.groups[kTimes]) {
    extract_time_features(config_, context, offset, view);
    offset += kFeatureCount<TimeFeatures>;
  }
  if (spatial_extractor_) spatial_extractor_->extract_features(context, anchor, offset, view);
  for (int rank = 0; rank < nearest_count; ++rank)
    view.geography[nearest_candidates[rank]].proximity =
        1 - static_cast<float>(rank) / SpatialIndex::kNeighborCount;
  output = view;
}

// Writes NEXTLOC_WINDOW_FEATURES. Returns the number of steps that follow the current location.
inline int FeatureExtractor::write_window_features(const FeatureView& view) {
  const Visit* visits = view.visits;
  const auto get_candidate = [&](int visit_index) -> CandidateFeatures& {
    return view.candidates[visits[visit_index].candidate];
  };
  int recent_count = 0;
  for (int i = view.visit_count - 1; i >= 0; --i) {
    CandidateFeatures& candidate = get_candidate(i);
    const int age = visits[i].age, end_age = visits[i + 1].age;
    candidate.step_count += static_cast<float>(end_age - age);
    candidate.visit_count += 1;
    candidate.age = static_cast<float>(age);
    candidate.decayed_step_count += decay_tail_sums_[age] - decay_tail_sums_[end_age];
    recent_visits_[recent_count] = i;
    recent_count += visits[i].candidate <= kPrevious;
  }

  // Count the transitions around each visit to the current or the previous location, newest first.
  // Where an adjacent visit does not exist, the index is clamped and 0 is added.
  const bool ends_in_repeat = visits[1].age > 1;
  CandidateFeatures& current = view.candidates[kCurrent];
  int successor_count = 0;
  while (recent_count--) {
    const int i = recent_visits_[recent_count];
    const int repeat_count = visits[i + 1].age - visits[i].age - 1;
    const bool has_older = i + 1 < view.visit_count;
    const bool follows_previous = visits[i + 1].candidate == kPrevious;
    if (visits[i].candidate == kPrevious) {
      get_candidate(i + has_older).adjacent_to_previous += has_older;
      get_candidate(i - 1).adjacent_to_previous += 1;
      continue;
    }
    get_candidate(i + has_older).before_current += has_older;
    if (i) {  // the visit ended with a move
      CandidateFeatures& next = get_candidate(i - 1);
      next.after_current += 1;
      next.after_last_two_steps +=
          ends_in_repeat ? repeat_count > 0 : follows_previous & !repeat_count;
      next.after_last_two_visits += follows_previous;
      next.decayed_after_current += powers_of_half_[successor_count++];
      get_candidate(std::max(i - 2, 0)).skip_after_current += i >= 2;
      get_candidate(std::max(i - 3, 0)).skip_after_current += i >= 3;
    }
    // The visit has repeat_count self-transitions, whose decayed weights form a geometric series.
    current.after_current += static_cast<float>(repeat_count);
    current.after_last_two_steps += static_cast<float>(
        ends_in_repeat ? repeat_count - (repeat_count > 0) : follows_previous & !!repeat_count);
    current.decayed_after_current +=
        2 * (powers_of_half_[successor_count] - powers_of_half_[successor_count + repeat_count]);
    successor_count += repeat_count;
  }

  const float inverse_length = 1.0f / view.get_window_length();
  const float inverse_successor_count = 1.0f / std::max(successor_count, 1);
  for (int i = 0; i < view.window_candidate_count; ++i) {
    CandidateFeatures& candidate = view.candidates[i];
    candidate.window_fraction = candidate.step_count * inverse_length;
    candidate.after_current_fraction = candidate.after_current * inverse_successor_count;
    candidate.recency_rank = static_cast<float>(i);
  }
  for (CandidateFeatures& candidate : std::span(view.candidates, view.window_candidate_count)) {
#define NEXTLOC_LOG_SCALE(name) candidate.name = approx_log2p1(candidate.name);
    NEXTLOC_WINDOW_COUNTS(NEXTLOC_LOG_SCALE)
    candidate.in_window = 1;
  }
  get_candidate(0).is_current = 1;
  if (view.visit_count > 1) get_candidate(1).is_previous = 1;
  if (view.visit_count > 2) get_candidate(2).is_second_previous = 1;
  return successor_count;
}

// Writes StepFeatures and SummaryFeatures.
inline void FeatureExtractor::write_step_features(const FeatureView& view, int successor_count,
                                                  const Rows& rows) const {
  const int length = view.get_window_length(), distinct_count = view.window_candidate_count;
  int single_visit_count = 0;
  for (int i = 0; i < distinct_count; ++i)
    single_visit_count += view.candidates[i].visit_count == approx_log2p1(1);
  const CandidateFeatures& current = view.candidates[kCurrent];
  const float inverse_length = 1.0f / length;
  const SummaryFeatures summary{.length = approx_log2p1(length),
                                .location_count = approx_log2p1(distinct_count),
                                .dwell_steps = approx_log2p1(view.visits[1].age),
                                .successor_count = approx_log2p1(successor_count),
                                .inverse_length = inverse_length,
                                .visits_per_step = view.visit_count * inverse_length,
                                .locations_per_step = distinct_count * inverse_length,
                                .single_visits_per_step = single_visit_count * inverse_length,
                                .window_self_transition = current.after_current_fraction,
                                .first_order_self_transition = current.first_order_sqrt_probability,
                                .dwell_self_transition = current.dwell_sqrt_probability,
                                .current_popularity = current.popularity,
                                .first_order_total = 0.5f * rows[kFirstOrderRow]->log_count,
                                .dwell_total = 0.5f * rows[kDwellRow]->log_count,
                                .second_order_total = 0.5f * rows[kSecondOrderRow]->log_count,
                                .third_order_total = 0.5f * rows[kThirdOrderRow]->log_count,
                                .neighbor_total = 0.5f * rows[kNeighborRow]->log_count};

  const Visit* visit = view.visits;
  for (int age = 0; age < rnn_step_count_; ++age) {
    StepFeatures& step = *new (view.get_step_features(age)) StepFeatures{};
    if (age < length) {
      const CandidateFeatures& candidate = view.candidates[visit->candidate];
      const bool is_repeat = visit[1].age > age + 1;
      step.is_present = 1;
      step.is_repeat = is_repeat;
      step.location_is_current = candidate.is_current;
      step.location_is_previous = candidate.is_previous;
      step.location_step_count = candidate.step_count;
      step.location_visit_count = candidate.visit_count;
      step.location_popularity = candidate.popularity;
      visit += !is_repeat;
    }
  }
  for (int age = 0; age < rnn_step_count_; ++age)
    view.write_step_features(age, kFeatureCount<StepFeatures>, summary);
}

}  // namespace nextloc
