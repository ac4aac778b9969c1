// The known locations' positions, with nearest-neighbor search.
#pragma once

#include <vector>

#include "features/context.h"

namespace nextloc {

// An equirectangular projection around a center, which is accurate enough at the scale of a city.
// Near a pole it is azimuthal instead. Its unit is 20 m. Grid cells are assumed to be 500 m wide.
class LocalProjection {
 public:
  struct Point {
    float north, east;
  };

  LocalProjection(Geometry geometry, Position center);

  Point operator()(Position position) const {
    const int64_t lon_offset = int64_t{position.lon} - center_.lon;
    if (std::abs(lon_offset) > max_flat_offset_) [[unlikely]]
      return project_wrapped(position.lat, lon_offset);
    return scale_offsets(position.lat, lon_offset);
  }

  // A lower bound on the distance to every point beyond the parallel or meridian of `split`.
  float compute_split_distance(Position split, bool is_parallel) const;

 private:
  Point scale_offsets(int64_t lat, int64_t lon_offset) const {
    return {north_scale_ * static_cast<float>(lat - center_.lat),
            east_scale_ * static_cast<float>(lon_offset)};
  }
  Point project_wrapped(int64_t lat, int64_t lon_offset) const;

  Position center_;
  // A larger longitude offset needs project_wrapped. It is negative near a pole.
  int64_t max_flat_offset_ = INT64_MAX;
  float antimeridian_distance_ = INFINITY;  // a lower bound on the distance of such a point
  float north_scale_, east_scale_;          // projected units per Position unit
};

class SpatialIndex {
 public:
  static constexpr int kNeighborCount = 20;
  using Neighbors = std::array<int32_t, kNeighborCount>;  // codes, nearest first, padded with -1

  // Both arrays are indexed by code. A non-empty `is_eligible` restricts find_nearest's results.
  SpatialIndex(Geometry geometry, std::vector<Position> positions,
               std::span<const uint8_t> is_eligible = {});

  Geometry get_geometry() const { return geometry_; }

  // An unknown location's position comes from `context`.
  Position get_position(int32_t code, const Context& context) const {
    if (static_cast<size_t>(code) < positions_.size()) return positions_[code];
    const size_t index = code - positions_.size();
    return index < context.unknown_positions.size() ? context.unknown_positions[index] : Position{};
  }

  // Ties are broken by the lower code.
  Neighbors find_nearest(Position center) const;

 private:
  struct Node {
    Position position;
    int32_t code;
  };
  class Search;

  void build_tree(size_t begin, size_t end, bool split_by_lat);

  Geometry geometry_;
  std::vector<Position> positions_;
  // An implicit k-d tree: the middle node of each range splits it, alternately by lat and lon.
  std::vector<Node> tree_;
};

}  // namespace nextloc
