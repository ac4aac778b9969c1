// Positions and their coordinate systems.
#pragma once

#include <cmath>
#include <cstdint>

#include "ids/id.h"

namespace nextloc {

enum class Geometry { kNone, kDegrees, kGrid };

// Fixed-point degrees, or with Geometry::kGrid a cell's x and y.
struct Position {
  static constexpr int32_t kNone = INT32_MIN;
  static constexpr double kPerDegree = 1e7;
  static constexpr int kMaxLatitude = 90, kMaxLongitude = 180;

  int32_t lat = kNone, lon = kNone;

  bool operator==(const Position&) const = default;

  bool is_known() const { return lat != kNone; }

  // Returns an unknown position for two NaNs, and for exactly 0, 0, which GPS receivers report when
  // they have no fix. Throws if a coordinate is out of range.
  static Position from_degrees(double lat, double lon);
};

// Parses a grid cell's id, such as x147y100. Returns an unknown position for any other id.
Position parse_grid_position(const IdView& id);

}  // namespace nextloc
