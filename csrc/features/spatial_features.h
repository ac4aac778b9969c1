// The feature groups "geography" and "fixes": the candidates' positions relative to the user.
#pragma once

#include "config/model_config.h"
#include "features/feature_view.h"
#include "features/spatial_index.h"

namespace nextloc {

// Not thread-safe. `spatial_index` must outlive it.
class SpatialFeatureExtractor {
 public:
  SpatialFeatureExtractor(const ModelConfig& config, const SpatialIndex& spatial_index,
                          int max_candidate_count);

  // A cached SpatialIndex::find_nearest. The result is valid until the next call.
  const SpatialIndex::Neighbors& find_nearest(Position center);

  // Writes "geography", and "fixes" if the model has it. Their step features start at `offset`.
  // `anchor` is the window's newest known position, if any.
  void extract_features(const Context& context, Position anchor, int offset, FeatureView& view);

 private:
  GeographyStepFeatures extract_geography_features(const FeatureView& view);
  MotionFeatures extract_fix_features(const Context& context, const LocalProjection& project,
                                      const FeatureView& view);

  const SpatialIndex& spatial_index_;
  int rnn_step_count_;
  bool has_fix_group_;

  // A direct-mapped cache. A search costs as much as a prediction, and users revisit locations.
  std::vector<Position> cached_centers_;
  AlignedBuffer<SpatialIndex::Neighbors> cached_neighbors_;

  // (max_candidate_count) relative to the anchor; NaN for a candidate without a position
  std::vector<LocalProjection::Point> points_;
};

}  // namespace nextloc
