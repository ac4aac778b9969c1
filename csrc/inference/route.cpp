#include "inference/route.h"

namespace nextloc {
namespace {

// `seconds` is the step's time, which is used only if the context has times.
void append_simulated_step(const ModelConfig& config, int32_t code, int64_t seconds,
                           Context& context, ContextBuffer buffer) {
  append_repeated_step(code, 1, config.window_size, context, buffer);
  context.fixes = {};
  if (context.seconds) buffer.seconds[context.length - 1] = seconds;
}

// The median seconds between consecutive steps at one location, or 0 if the context has none.
int64_t compute_median_step_interval(const ModelConfig& config, const Context& context) {
  if (config.rule.slot_ms || !context.seconds) return config.rule.slot_ms / 1000;
  std::vector<int64_t> intervals;
  for (int i = 1; i < context.length; ++i)
    if (context.codes[i] == context.codes[i - 1])
      intervals.push_back(context.seconds[i] - context.seconds[i - 1]);
  if (intervals.empty()) return 0;
  const auto median = intervals.begin() + intervals.size() / 2;
  std::ranges::nth_element(intervals, median);
  return *median;
}

}  // namespace

std::vector<RouteLeg> predict_route(Context context, ContextBuffer buffer, int64_t now_seconds,
                                    int length, Workspace& workspace) {
  check_argument(length > 0 && length <= kMaxRouteLength, "length is ", length, "; expected 1 to ",
                 kMaxRouteLength);
  const ModelConfig& config = workspace.model.get_config();
  // Simulated steps get their times from the slots or from the dwell head.
  if (!config.has_dwell_head && !config.rule.slot_ms) context.seconds = nullptr;
  const int64_t step_interval = compute_median_step_interval(config, context);
  std::vector<RouteLeg> legs;
  while (true) {
    const int32_t current_code = context.codes[context.length - 1];
    const int64_t last_step_time = context.seconds ? context.seconds[context.length - 1] : 0;
    int64_t departure_time = last_step_time + step_interval;
    legs.push_back({current_code, kNoTime});
    if (config.has_dwell_head && context.seconds) {
      now_seconds = std::max(now_seconds, last_step_time);
      workspace.compute_distribution(context);  // the dwell head reads the resulting state
      const int64_t dwell_seconds =
          workspace.model.predict_median_dwell(now_seconds - last_step_time, workspace.state);
      departure_time = last_step_time + dwell_seconds;
      legs.back().seconds = departure_time - now_seconds;
      context.query_seconds = departure_time;  // the next location is predicted for this time
      // The network also expects the steps during the stay, unless it can use the last fix.
      const bool has_fix = config.groups[kFixes] && context.fixes[0].is_known();
      const int64_t stay_step_count =
          step_interval && !has_fix ? dwell_seconds / step_interval - 1 : 0;
      for (int64_t i = std::min<int64_t>(stay_step_count, config.window_size); i > 0; --i)
        append_simulated_step(config, current_code, departure_time - i * step_interval, context,
                              buffer);
    }
    if (legs.size() == static_cast<size_t>(length)) return legs;

    const std::span<const Prediction> top = workspace.predict(context, {2});
    const size_t next_index = !top.empty() && top[0].code == current_code ? 1 : 0;
    if (next_index == top.size()) return legs;
    append_simulated_step(config, top[next_index].code, departure_time, context, buffer);
    context.query_seconds = kNoTime;
  }
}

}  // namespace nextloc
