#include "features/time_features.h"

#include <cmath>
#include <numbers>

namespace nextloc {
namespace {

constexpr uint32_t kSecondsPerQuarterHour = 900, kSecondsPerHalfHour = 1800;
constexpr int kMaxGapRatio = 15;                      // in half octaves, in either direction
constexpr uint32_t kEpochWeekday = 3, kSaturday = 5;  // Monday is 0
constexpr double kTwoPi = 2 * std::numbers::pi;

// Approximates floor(2 log2(1 + seconds)) by a float's exponent and first mantissa bit. The value
// is converted in two parts because SSE2 has no vector conversion from unsigned integers.
inline int to_half_octaves(uint32_t seconds) {
  const float value = static_cast<float>(static_cast<int32_t>(seconds >> 1)) * 2 +
                      static_cast<float>(1 + (seconds & 1));
  return (std::bit_cast<int32_t>(value) >> 22) - (kBitsOfOne >> 22);
}

// Returns 0 for 0 seconds, and about 1.4 for a day.
inline float to_log_duration(uint32_t seconds) {
  return 0.25f * approx_log2p1(static_cast<float>(seconds));
}

inline uint32_t to_quarter_hour_of_day(uint32_t seconds) {
  return (seconds + kSecondsPerQuarterHour / 2) / kSecondsPerQuarterHour % kQuarterHoursPerDay;
}

inline bool is_weekend(uint32_t second_of_week) {
  return second_of_week >= kSaturday * kSecondsPerDay;
}

struct Phase {
  float cos, sin;
};

// The period is one day.
Phase get_phase(uint32_t quarter_hour) {
  static const auto phases = [] {
    std::array<Phase, kQuarterHoursPerDay> table;
    for (int i = 0; i < kQuarterHoursPerDay; ++i)
      table[i] = {static_cast<float>(std::cos(kTwoPi * i / kQuarterHoursPerDay)),
                  static_cast<float>(std::sin(kTwoPi * i / kQuarterHoursPerDay))};
    return table;
  }();
  return phases[quarter_hour % kQuarterHoursPerDay];
}

// floor(value / divisor), for 0 <= value < 2^21. SSE2 has no 32-bit multiplication to divide with.
inline int divide_small(int value, int divisor) {
  return static_cast<int>((static_cast<float>(value) + 0.5f) * (1.0f / divisor));
}

// The steps of a window by age, with a sentinel after the oldest.
struct StepTimes {
  uint32_t elapsed[kMaxWindow + 1];         // seconds to the reference time; at most 1025 * 2^21
  int32_t elapsed_in_week[kMaxWindow + 1];  // the same, modulo a week
  int32_t candidates[kMaxWindow + 2];
};

// Returns the sum of the gaps between the steps, in half octaves. The loop is auto-vectorized,
// which saves 4% of a query on 192 steps.
template <bool kHasQueryTime>
int write_attention_indices(const StepTimes& steps, int length, int second_of_week,
                            AttentionIndices* __restrict output) {
  constexpr int kDay = kSecondsPerDay, kWeek = kSecondsPerWeek, kWeekend = kSaturday * kDay;
  const auto wrap_once = [](int value, int period) {
    return value - (value >= period ? period : 0);
  };
  // Rounds a duration modulo a day to `unit` seconds.
  const auto round_time_of_day = [](int seconds, int unit) {
    const int rounded = seconds + unit / 2;
    const float days = static_cast<float>(divide_small(rounded, kDay));
    return divide_small(rounded, unit) - static_cast<int>(days * (kDay / unit));
  };
  const int query_gap = to_half_octaves(steps.elapsed[0]);
  const int32_t* candidates = steps.candidates;
  const int32_t second_last = candidates[1];
  int gap_sum = 0;
  for (int age = 0; age < length; ++age) {
    const int seconds = steps.elapsed_in_week[age];
    const int step_second_of_week = wrap_once(second_of_week + kWeek - seconds, kWeek);
    const bool is_other_day_type = (step_second_of_week >= kWeekend) ^ (second_of_week >= kWeekend);
    const int gap = to_half_octaves(steps.elapsed[age + 1] - steps.elapsed[age]);
    gap_sum += gap;  // 0 for the oldest step
    int rows[kAttentionFactorCount];
    rows[kTimeOfDay] = round_time_of_day(seconds, kSecondsPerQuarterHour);
    rows[kDayOfWeek] =
        wrap_once(divide_small(seconds + kDay / 2, kDay), 7) + (is_other_day_type ? 0 : 7);
    rows[kElapsed] = std::min(to_half_octaves(steps.elapsed[age]), kFactorRows[kElapsed] - 1);
    rows[kPredecessorTime] =
        kHasQueryTime ? std::clamp(gap - query_gap, -kMaxGapRatio, kMaxGapRatio) + kMaxGapRatio
                      : round_time_of_day(steps.elapsed_in_week[age + 1], kSecondsPerHalfHour);
    rows[kTransitionType] = (candidates[age + 1] == kCurrent ? 1 : 0) +
                            (candidates[age + 2] == second_last ? 2 : 0) +
                            (candidates[age + 1] == candidates[age] ? 4 : 0);
    const auto get_byte = [&](int factor, int byte_index) {
      return static_cast<uint32_t>(get_first_row(factor) + rows[factor]) << 8 * byte_index;
    };
    // The bytes of AttentionIndices, in little-endian order. Byte stores are not vectorized.
    const uint32_t low = candidates[age] | get_byte(0, 2) | get_byte(1, 3);
    const uint32_t high = get_byte(2, 0) | get_byte(3, 1) | get_byte(4, 2);
    std::memcpy(&output[age], &low, sizeof low);
    std::memcpy(&output[age].rows[2], &high, sizeof high);
  }
  output[length - 1].rows[kPredecessorTime] = get_first_row(kPredecessorTime + 1) - 1;
  return gap_sum;
}

// A dwell time runs from the start of a visit to the start of the next. The oldest visit is
// excluded, because it may have started before the window.
void write_dwell_features(const FeatureView& view, const uint32_t* elapsed, TimeFeatures& output) {
  const auto get_start = [&](int visit) { return elapsed[view.visits[visit + 1].age - 1]; };
  float sum = 0, last = 0, count = 0;
  for (int visit = view.visit_count - 2; visit > 0; --visit) {
    if (view.visits[visit].candidate != kCurrent) continue;
    last = to_log_duration(get_start(visit) - get_start(visit - 1));
    sum += last;
    count += 1;
  }
  output.current_dwell_time = to_log_duration(get_start(0) - elapsed[0]);
  output.completed_visit_count = approx_log2p1(count);
  output.mean_dwell_time = count ? sum / count : 0;
  output.last_dwell_time = last;
}

}  // namespace

void extract_time_features(const ModelConfig& config, const Context& context, int offset,
                           FeatureView& view) {
  view.has_times = context.seconds;
  if (!view.has_times) {
    for (int age = 0; age < config.rnn_step_count; ++age)
      view.write_step_features(age, offset, TimeFeatures{});
    return;
  }
  const int length = context.length;
  const int64_t* last = context.seconds + length - 1;
  // With time slots, the query time is always the next slot.
  const int64_t query_seconds =
      config.rule.slot_ms ? *last + config.rule.slot_ms / 1000 : context.query_seconds;
  view.has_query_time = query_seconds != kNoTime;
  const int64_t reference_seconds = view.has_query_time ? query_seconds : *last;
  const uint32_t query_gap = clamp_gap_seconds(reference_seconds - *last);
  const uint32_t second_of_week = static_cast<uint32_t>(
      (reference_seconds % kSecondsPerWeek + kSecondsPerWeek + kEpochWeekday * kSecondsPerDay) %
      kSecondsPerWeek);

  StepTimes steps;
  const uint32_t* elapsed = steps.elapsed;
  const int32_t* last_code = context.codes + length - 1;
  const Visit* visit = view.visits;
  uint32_t seconds = query_gap;
  for (int age = 0;; ++age) {
    steps.elapsed[age] = seconds;
    steps.elapsed_in_week[age] = seconds % kSecondsPerWeek;
    steps.candidates[age] = visit->candidate;
    if (age + 1 == length) break;
    seconds += clamp_gap_seconds(last[-age] - last[-age - 1]);
    visit += last_code[-age] != last_code[-age - 1];
  }
  steps.elapsed[length] = seconds;
  steps.elapsed_in_week[length] = 0;
  steps.candidates[length] = steps.candidates[length + 1] = -1;
  const auto write_indices =
      view.has_query_time ? write_attention_indices<true> : write_attention_indices<false>;
  const int gap_sum = write_indices(steps, length, second_of_week, view.attention_indices);

  TimeFeatures features{};
  features.has_times = 1;
  // Dividing half octaves by 24 gives the scale of to_log_duration.
  features.mean_gap = length > 1 ? static_cast<float>(gap_sum) / (24.0f * (length - 1)) : 0;
  features.window_duration = to_log_duration(elapsed[length - 1] - query_gap);
  if (view.has_query_time) {
    features.has_query_time = 1;
    features.query_gap = to_log_duration(query_gap);
    features.relative_query_gap = length > 1 ? 3 * (features.query_gap - features.mean_gap) : 0;
    features.query_gap_cos = get_phase(to_quarter_hour_of_day(query_gap)).cos;
  }
  const uint32_t quarter_hour = to_quarter_hour_of_day(second_of_week);
  const Phase day_phase = get_phase(quarter_hour), half_day_phase = get_phase(2 * quarter_hour);
  features.day_cos = day_phase.cos;
  features.day_sin = day_phase.sin;
  features.half_day_cos = half_day_phase.cos;
  features.half_day_sin = half_day_phase.sin;
  features.is_weekend = is_weekend(second_of_week);
  write_dwell_features(view, elapsed, features);
  for (int age = 0; age < config.rnn_step_count; ++age) {
    features.gap = age < length ? to_log_duration(elapsed[age + 1] - elapsed[age]) : 0;
    view.write_step_features(age, offset, features);
  }
}

}  // namespace nextloc
