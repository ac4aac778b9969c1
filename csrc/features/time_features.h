// The feature group "times": each step's time relative to the reference time, which is the query
// time, or without one the time of the last step.
#pragma once

#include "config/model_config.h"
#include "features/context.h"
#include "features/feature_view.h"

namespace nextloc {

// Writes the attention indices, and TimeFeatures at `offset` in each RNN step's features.
void extract_time_features(const ModelConfig& config, const Context& context, int offset,
                           FeatureView& view);

}  // namespace nextloc
