// The names of a model file's tensors. Stored files depend on them; see docs/formats.md.
#pragma once

#include <string>

#include "base/error.h"

namespace nextloc::tensors {

// A linear layer's tensors are named by the layer and one of these suffixes.
constexpr char kWeightSuffix[] = ".weight", kBiasSuffix[] = ".bias", kScaleSuffix[] = ".scale";

constexpr char kLocations[] = "locations";

// The encoder.
constexpr char kEmbedding[] = "embedding";
constexpr char kProjectionLayer[] = "head";
inline std::string format_input_layer(int index) {
  return format_message("layer", index, ".input");
}
inline std::string format_recurrent_layer(int index) {
  return format_message("layer", index, ".recurrent");
}

// The copy head. `mode` is an element of kAttentionModes.
constexpr char kCandidateLayer[] = "scorer";
constexpr char kGeographyLayer[] = "scorer.geography";
constexpr char kFixLayer[] = "scorer.fixes";
constexpr char kAgeVectors[] = "ages";
constexpr char kPriorLogits[] = "prior";
constexpr char kPositions[] = "positions";
constexpr char kTransitionKeys[] = "tables.keys";
constexpr char kTransitionRowSizes[] = "tables.sizes";
constexpr char kTransitionCodes[] = "tables.places";
constexpr char kTransitionCounts[] = "tables.counts";
constexpr char kVisitorCounts[] = "tables.people";
inline std::string format_attention_table(const char* mode) {
  return format_message("attention.", mode);
}
inline std::string format_attention_layer(const char* mode) {
  return format_message("scorer.", mode);
}

// The dwell head.
constexpr char kDwellHiddenLayer[] = "stay.hidden";
constexpr char kDwellHazardLayer[] = "stay.hazard";
constexpr char kDwellBinEnds[] = "stay.seconds";

}  // namespace nextloc::tensors
