// Tracker's queries: windows, predictions, routes and occupancy.
#include <atomic>

#include "tracking/tracker.h"

namespace nextloc {
namespace {

void validate_now(const StepRule& rule, int64_t now, int64_t latest_time) {
  if (now == kNoTime) return;
  check_argument(rule.slot_ms,
                 "`now` needs a model with time slots; omit `now`, or train with --step");
  if (latest_time == kNoTime) return;
  check_argument(
      rule.get_slot_index(validate_time(now)) >= rule.get_slot_index(latest_time - kMaxClockSkewMs),
      "`now` is in a slot before a user's latest event, which is ", (latest_time - now) / 1000,
      " seconds later; pass a later time");
}

void require_answerable(const ModelConfig& config, const Context& context, const IdView& user,
                        bool has_now) {
  if (!context.length)
    throw_error(Error::kNoAnswer, "the latest location of user ", user.format_for_error(),
                " is missing", has_now ? ", or the gap until `now` exceeds max_gap" : "");
  if (!is_answerable(config, context))
    throw_error(Error::kNoAnswer, "user ", user.format_for_error(), " has no full window of ",
                config.window_size,
                " known locations, which this paper-preset model needs; a compact model answers "
                "any window");
}

// False where build_query_context would throw for this query time.
bool is_query_time_usable(const StepRule& rule, int64_t latest_time, int64_t query_time) {
  if (latest_time == kNoTime) return !rule.slot_ms;
  if (query_time < latest_time - kMaxClockSkewMs) return false;
  return !rule.slot_ms || (query_time <= latest_time + rule.max_gap_ms &&
                           rule.get_slot_index(query_time) >= rule.get_slot_index(latest_time));
}

}  // namespace

// Windows

Context Tracker::build_row_window(int32_t row, int64_t now, ContextBuffer buffer) const {
  const SegmenterState& segment = users_[row].segment;
  int64_t empty_slot_count = 0;
  if (now != kNoTime && users_.get_segmenter().has_open_slot(segment)) {
    if (users_.get_segmenter().exceeds_max_gap(segment, now)) return {};
    empty_slot_count = get_rule().get_slot_index(now) - get_rule().get_slot_index(segment.time);
  }
  return users_.build_window(row, std::max<int64_t>(empty_slot_count, 0), buffer);
}

Context Tracker::build_window(const IdView& user, int64_t now, ContextBuffer buffer) const {
  const int32_t row = get_row(user);
  validate_now(get_rule(), now, users_[row].segment.time);
  return build_row_window(row, now, buffer);
}

Context Tracker::build_answerable_window(const IdView& user, int64_t now,
                                         ContextBuffer buffer) const {
  const Context context = build_window(user, now, buffer);
  require_answerable(model_->get_config(), context, user, now != kNoTime);
  return context;
}

// Predictions

Context Tracker::build_query_context(int32_t row, int64_t query_time, ContextBuffer buffer) const {
  const int64_t latest_time = users_[row].segment.time;
  const auto [aligned_time, empty_slot_count] = resolve_query_time(
      model_->get_config(), latest_time, users_[row].metadata.utc_offset, query_time);
  Context context = users_.build_window(row, std::max<int64_t>(empty_slot_count, 0), buffer);
  context.is_last_step_queried = empty_slot_count == kSameSlot;
  if (query_time != kNoTime && context.seconds)
    context.query_seconds = floor_to_seconds(std::max(aligned_time, latest_time));
  return context;
}

std::span<const Prediction> Tracker::predict(const IdView& user, const Query& query,
                                             int64_t query_time, Workspace& workspace) {
  const int32_t row = get_row(user);
  // A user whose records were all skipped has no time either, so `query_time` cannot be resolved.
  const bool is_empty = users_[row].segment.time == kNoTime && !users_[row].history.size();
  const Context context =
      is_empty ? Context{} : build_query_context(row, query_time, workspace.buffers[0]);
  require_answerable(model_->get_config(), context, user, false);
  const Distribution distribution = workspace.compute_distribution(context);
  // Live accuracy scores the unfiltered top-1 location, and only as a prediction of the next step.
  const bool is_filtered = query.allowed || query.min_probability;
  const std::span<const Prediction> top =
      workspace.ranker.select_top(distribution, is_filtered ? Query{1} : query);
  if (!top.empty() && query_time == kNoTime)
    PredictionScorer::record_prediction(users_, row, top[0].code);
  return is_filtered ? workspace.ranker.select_top(distribution, query) : top;
}

void Tracker::predict_batch(Batch batch, const int32_t* rows, const int64_t* query_times, int k,
                            int32_t* codes, float* probabilities) {
  batch.get_context = [&](size_t i, ContextBuffer buffer) {
    if (rows[i] < 0) return Context{};
    if (!query_times) return build_query_context(rows[i], kNoTime, buffer);
    // An unusable time leaves this user without a result, but must not fail the batch.
    const bool is_usable = is_query_time_usable(get_rule(), users_[rows[i]].segment.time,
                                                LocalTime::unpack(query_times[i]).time);
    return is_usable ? build_query_context(rows[i], query_times[i], buffer) : Context{};
  };
  compute_top_k(batch, k, codes, probabilities);
  for (size_t i = batch.begin; i < batch.end; ++i)
    if (probabilities[i * k] > 0 && (!query_times || query_times[i] == kNoTime))
      PredictionScorer::record_prediction(users_, rows[i], codes[i * k]);
}

std::vector<RouteLeg> Tracker::predict_route(const IdView& user, int length, int64_t now,
                                             Workspace& workspace) const {
  const int32_t row = get_row(user);
  const SegmenterState& segment = users_[row].segment;
  const bool has_times = segment.time != kNoTime;
  if (now != kNoTime && has_times && validate_time(now) < segment.time - kMaxClockSkewMs)
    throw_invalid_argument("`now` is ", (segment.time - now) / 1000,
                           " seconds before the user's latest event; pass a later time");
  const int64_t start_time = has_times ? std::max(now, segment.time) : kNoTime;
  const ContextBuffer buffer = workspace.buffers[0];
  const Context context = users_.get_segmenter().exceeds_max_gap(segment, start_time)
                              ? Context{}
                              : build_row_window(row, start_time, buffer);
  require_answerable(model_->get_config(), context, user, now != kNoTime);
  return nextloc::predict_route(context, buffer, has_times ? floor_to_seconds(start_time) : kNoTime,
                                length, workspace);
}

// Occupancy

int64_t Tracker::resolve_occupancy_time(int64_t now) const {
  const StepRule& rule = get_rule();
  const int64_t watermark = rule.slot_ms ? compute_watermark(rule.max_gap_ms).get_time() : kNoTime;
  validate_now(rule, now, watermark);
  return now == kNoTime ? watermark : now;
}

size_t Tracker::accumulate_occupancy(Batch batch, int64_t now, Occupancy& occupancy) const {
  std::atomic<size_t> unanswerable_count{0};
  batch.get_context = [&](size_t row, ContextBuffer buffer) {
    const Context context = build_row_window(static_cast<int32_t>(row), now, buffer);
    if (context.length && !is_answerable(model_->get_config(), context)) ++unanswerable_count;
    return context;
  };
  occupancy.add_batch(batch, get_location_index().get_code_limit());
  return unanswerable_count;
}

}  // namespace nextloc
