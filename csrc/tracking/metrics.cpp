#include "tracking/metrics.h"

namespace nextloc {
namespace {

constexpr uint16_t kDeferredPrediction = UINT16_MAX;  // computed when its step closes

// Hashes the id, because the code may be reused. One wrong prediction in 65,534 collides, and is
// scored as correct.
uint16_t compute_fingerprint(const UserStore& users, int32_t location) {
  const uint64_t hash = users.get_locations().get_index().get_id(location).key.hash();
  return static_cast<uint16_t>(1 + hash % (kDeferredPrediction - 1));
}

}  // namespace

void PredictionScorer::record_prediction(UserStore& users, int32_t row, int32_t location) {
  User& user = users[row];
  // An open slot closes first, so the predicted step is then the second to close.
  const int index = users.get_segmenter().has_open_slot(user.segment) ? 1 : 0;
  user.metadata.pending_predictions[index] = compute_fingerprint(users, location);
}

void PredictionScorer::score_step(UserStore& users, int32_t row, int32_t location, int64_t slot,
                                  bool is_empty_slot, TrackerMetrics& metrics) {
  UserMetadata& user = users[row].metadata;
  uint16_t prediction = user.pending_predictions[0];
  user.pending_predictions[0] = user.pending_predictions[1];
  user.pending_predictions[1] = 0;
  if (!prediction || location < 0) return;
  // Callers predict only when an event arrives, but validation also scores empty slots, which are
  // easier. To stay comparable, an empty slot marks the next prediction as deferred.
  if (is_empty_slot && !user.pending_predictions[0])
    user.pending_predictions[0] = kDeferredPrediction;
  if (prediction == kDeferredPrediction) {
    if (!workspace_) workspace_ = std::make_unique<Workspace>(*model_);
    const ModelConfig& config = model_->get_config();
    Context context = users.get_closed_steps(row, workspace_->buffers[0]);
    if (!config.rule.slot_ms) return;
    fill_slot_times(config, slot - 1, context, workspace_->buffers[0]);
    remove_missing_steps(config.rule, context, workspace_->buffers[0]);
    if (!is_answerable(config, context)) return;
    const std::span<const Prediction> top = workspace_->predict(context, {1});
    prediction = top.empty() ? 0 : compute_fingerprint(users, top[0].code);
  }
  metrics.accuracy.add_observation(prediction == compute_fingerprint(users, location));
  metrics.stay_rate.add_observation(users.get_last_location(row) == location);
}

}  // namespace nextloc
