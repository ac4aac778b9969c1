// Greedy decoding of a route: a sequence of locations, with the dwell time at each.
#pragma once

#include "inference/workspace.h"

namespace nextloc {

constexpr int kMaxRouteLength = 1000;  // locations

struct RouteLeg {
  int32_t code;
  int64_t seconds;  // the median remaining dwell time, or kNoTime if the model cannot predict it
};

// The route starts at the current location, and consecutive legs have different locations. It is
// shorter than `length` if the model predicts no other location. `context` must be answerable, and
// its arrays must be those of `buffer`, which is overwritten. `now_seconds` is used only if the
// context has times.
std::vector<RouteLeg> predict_route(Context context, ContextBuffer buffer, int64_t now_seconds,
                                    int length, Workspace& workspace);

}  // namespace nextloc
