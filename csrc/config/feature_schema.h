// The compact network's input features. Each list defines both a struct's fields and the names that
// training gets through the bindings.
//
// Stored models depend on the order and the meaning of the features, but not on their names.
// tests/helpers/reference*.py has a reference implementation of each.
#pragma once

#include <string_view>
#include <vector>

#include "math/kernels.h"

namespace nextloc {

// Per candidate, from the window. These counts are log-scaled.
#define NEXTLOC_WINDOW_COUNTS(X)                                                     \
  X(step_count)                                                                      \
  X(visit_count)                                                                     \
  X(age)           /* steps since its last occurrence */                             \
  X(recency_rank)  /* distinct locations since its last occurrence */                \
  X(after_current) /* occurrences one step after the current location */             \
  X(after_last_two_steps)                                                            \
  X(after_last_two_visits)                                                           \
  X(before_current)       /* moves from it to the current location */                \
  X(skip_after_current)   /* visits two or three moves after the current location */ \
  X(adjacent_to_previous) /* moves from or to the previous location */

#define NEXTLOC_WINDOW_FEATURES(X)                          \
  NEXTLOC_WINDOW_COUNTS(X)                                  \
  X(in_window)                                              \
  X(is_current)                                             \
  X(is_previous)                                            \
  X(is_second_previous)                                     \
  X(window_fraction)                                        \
  X(after_current_fraction)                                 \
  X(decayed_after_current) /* by 1/2 per newer successor */ \
  X(decayed_step_count)    /* by 15/16 per step of age */

// Per candidate, from the transition table. Each row that a context reads gives the candidate's
// log-scaled count, and the square root of its probability in that row.
#define NEXTLOC_ROW_FEATURES(X, row) X(row##_log_count) X(row##_sqrt_probability)
#define NEXTLOC_LOOKUP_FEATURES(X)      \
  NEXTLOC_ROW_FEATURES(X, first_order)  \
  NEXTLOC_ROW_FEATURES(X, dwell)        \
  NEXTLOC_ROW_FEATURES(X, second_order) \
  NEXTLOC_ROW_FEATURES(X, third_order)  \
  NEXTLOC_ROW_FEATURES(X, neighbor)     \
  NEXTLOC_ROW_FEATURES(X, previous_neighbor)
#define NEXTLOC_TRANSITION_FEATURES(X) X(popularity) X(has_visitors) NEXTLOC_LOOKUP_FEATURES(X)

// Per RNN step. All are 0 for a padding step before the window's start.
#define NEXTLOC_STEP_FEATURES(X)                      \
  X(is_present)                                       \
  X(is_repeat) /* of the preceding step's location */ \
  X(location_is_current)                              \
  X(location_is_previous)                             \
  X(location_step_count)                              \
  X(location_visit_count)                             \
  X(location_popularity)

// Per window, repeated at every RNN step.
#define NEXTLOC_SUMMARY_FEATURES(X)                                         \
  X(length)                                                                 \
  X(location_count)                                                         \
  X(dwell_steps)     /* of the current visit */                             \
  X(successor_count) /* steps that follow a step at the current location */ \
  X(inverse_length)                                                         \
  X(visits_per_step)                                                        \
  X(locations_per_step)                                                     \
  X(single_visits_per_step)                                                 \
  X(window_self_transition)                                                 \
  X(first_order_self_transition)                                            \
  X(dwell_self_transition)                                                  \
  X(current_popularity)                                                     \
  X(first_order_total)                                                      \
  X(dwell_total)                                                            \
  X(second_order_total)                                                     \
  X(third_order_total)                                                      \
  X(neighbor_total)

// Per RNN step, from the timestamps. Only `gap` varies between steps. Durations are log-scaled.
#define NEXTLOC_TIME_FEATURES(X)                                              \
  X(gap) /* since the preceding step */                                       \
  X(has_times)                                                                \
  X(has_query_time)                                                           \
  X(query_gap) /* from the last step to the query time */                     \
  X(relative_query_gap)                                                       \
  X(query_gap_cos) /* with a period of one day */                             \
  X(mean_gap)                                                                 \
  X(window_duration)                                                          \
  X(day_cos)                                                                  \
  X(day_sin)                                                                  \
  X(half_day_cos)                                                             \
  X(half_day_sin)                                                             \
  X(is_weekend)                                                               \
  X(current_dwell_time)                                                       \
  X(completed_visit_count) /* at the current location, as are the next two */ \
  X(mean_dwell_time)                                                          \
  X(last_dwell_time)

// Per candidate, from the locations' positions. Distances are log-scaled.
#define NEXTLOC_GEOGRAPHY_FEATURES(X)                                              \
  X(has_position)                                                                  \
  X(current_distance)                                                              \
  X(previous_distance)                                                             \
  X(modal_distance)        /* to the location with the most steps in the window */ \
  X(extrapolated_distance) /* to where a repeat of the last move would end */      \
  X(heading_cos)           /* of the angle to the last move */                     \
  X(proximity)             /* from its rank among the nearest known locations */

// Per RNN step, from the locations' positions. Only `step_distance` varies between steps.
#define NEXTLOC_GEOGRAPHY_STEP_FEATURES(X) \
  X(step_distance)                         \
  X(has_anchor)                            \
  X(current_has_position)                  \
  X(anchor_modal_distance)                 \
  X(mean_modal_distance)

// Per candidate, from four points: the last fix, and that fix extrapolated by 0.5 (slow), 1
// (steady) and 1.5 (fast) times the last displacement. Proximity is 1 for a point's nearest
// candidate.
#define NEXTLOC_FIX_FEATURES(X) \
  X(fix_distance)               \
  X(slow_distance)              \
  X(steady_distance)            \
  X(fast_distance)              \
  X(fix_proximity)              \
  X(slow_proximity)             \
  X(steady_proximity)           \
  X(fast_proximity)             \
  X(fix_heading_cos)

// Per window, from the fixes, repeated at every RNN step.
#define NEXTLOC_MOTION_FEATURES(X)                                    \
  X(fix_count)                                                        \
  X(last_displacement)                                                \
  X(previous_displacement)                                            \
  X(turn_cos)                                                         \
  X(anchor_offset) /* the distance from the anchor to the last fix */ \
  X(anchor_offset_cos)

#define NEXTLOC_FIELD(name) float name;
#define NEXTLOC_NAME(name) #name,

struct CandidateFeatures {
  NEXTLOC_WINDOW_FEATURES(NEXTLOC_FIELD)
  NEXTLOC_TRANSITION_FEATURES(NEXTLOC_FIELD)
};
struct StepFeatures {
  NEXTLOC_STEP_FEATURES(NEXTLOC_FIELD)
};
struct SummaryFeatures {
  NEXTLOC_SUMMARY_FEATURES(NEXTLOC_FIELD)
};
struct TimeFeatures {
  NEXTLOC_TIME_FEATURES(NEXTLOC_FIELD)
};
struct GeographyFeatures {
  NEXTLOC_GEOGRAPHY_FEATURES(NEXTLOC_FIELD)
};
struct GeographyStepFeatures {
  NEXTLOC_GEOGRAPHY_STEP_FEATURES(NEXTLOC_FIELD)
};
struct FixFeatures {
  NEXTLOC_FIX_FEATURES(NEXTLOC_FIELD)
};
struct MotionFeatures {
  NEXTLOC_MOTION_FEATURES(NEXTLOC_FIELD)
};

template <class Features>
constexpr int kFeatureCount = sizeof(Features) / sizeof(float);

// The values of the header's "features" list, in the order of the network's input columns.
enum FeatureGroup {
  kEmbedding,  // a learned vector per known location
  kPrior,      // a learned distribution over the known locations, in place of their popularity
  kWindow,
  kTransitions,
  kTimes,  // its candidate features are the outputs of the attention heads
  kGeography,
  kFixes,
  kGroupCount
};

struct FeatureGroupNames {
  std::string_view group;
  std::vector<std::string_view> candidate_names, step_names;
};

inline FeatureGroupNames get_feature_names(int group) {
  switch (group) {
    case kEmbedding:
      return {"embedding", {}, {}};
    case kPrior:
      return {"prior", {}, {}};
    case kWindow:
      return {"window",
              {NEXTLOC_WINDOW_FEATURES(NEXTLOC_NAME)},
              {NEXTLOC_STEP_FEATURES(NEXTLOC_NAME) NEXTLOC_SUMMARY_FEATURES(NEXTLOC_NAME)}};
    case kTransitions:
      return {"transitions", {NEXTLOC_TRANSITION_FEATURES(NEXTLOC_NAME)}, {}};
    case kTimes:
      return {"times", {}, {NEXTLOC_TIME_FEATURES(NEXTLOC_NAME)}};
    case kGeography:
      return {"geography",
              {NEXTLOC_GEOGRAPHY_FEATURES(NEXTLOC_NAME)},
              {NEXTLOC_GEOGRAPHY_STEP_FEATURES(NEXTLOC_NAME)}};
    default:
      return {
          "fixes", {NEXTLOC_FIX_FEATURES(NEXTLOC_NAME)}, {NEXTLOC_MOTION_FEATURES(NEXTLOC_NAME)}};
  }
}

// An attention head weights a step by the product of one learned table row per factor. The
// reference time is the query time, or without one the time of the last step.
enum AttentionFactor {
  kTimeOfDay,  // the time from the step to the reference time modulo a day, in quarter hours
  kDayOfWeek,  // the same in days modulo 7; plus 7 if both or neither are on a weekend
  kElapsed,    // the same in half octaves
  // The ratio of the gap before the step to the query gap; without a query time, the preceding
  // step's time of day in half hours. The last row is for the oldest step.
  kPredecessorTime,
  // Three bits: the preceding step is at the current location; the step before that is at the
  // location of the window's second last step; the step repeats the preceding location.
  kTransitionType,
};
constexpr int kQuarterHoursPerDay = 96;
constexpr int kFactorRows[kAttentionFactorCount] = {kQuarterHoursPerDay, 14, 56, 49, 8};
constexpr const char* kFactorNames[kAttentionFactorCount] = {
    "time_of_day", "day_of_week", "elapsed", "predecessor_time", "transition_type"};

constexpr int get_first_row(int factor) {
  return factor ? get_first_row(factor - 1) + kFactorRows[factor - 1] : 0;
}
constexpr int kAttentionRowCount = get_first_row(kAttentionFactorCount);
static_assert(kAttentionRowCount <= 256, "AttentionIndices stores row indices as bytes");

// The tensor name suffixes of the attention weights without and with a query time.
constexpr const char* kAttentionModes[] = {"times", "at"};
// A product of five factors, summed over 1,024 steps, is at most 1,024 e^75, which fits a float.
constexpr float kMaxAttentionLogit = 15;

}  // namespace nextloc
