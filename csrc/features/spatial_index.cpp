#include "features/spatial_index.h"

#include <numbers>

namespace nextloc {
namespace {

constexpr double kMetersPerUnit = 20, kMetersPerDegree = 111'195, kMetersPerGridCell = 500;
constexpr double kRadiansPerDegree = std::numbers::pi / 180;
constexpr double kUnitScale = kMetersPerDegree / Position::kPerDegree / kMetersPerUnit;
constexpr int64_t kHalfCircle = 180 * Position::kPerDegree;
// At this latitude, the equirectangular projection is wrong by about 1% at 10 km.
constexpr int64_t kPolarLatitude = 85 * Position::kPerDegree;
constexpr size_t kMaxLeafSize = 12;  // a leaf is searched linearly

}  // namespace

LocalProjection::LocalProjection(Geometry geometry, Position center) : center_(center) {
  if (geometry == Geometry::kGrid) {
    north_scale_ = east_scale_ = kMetersPerGridCell / kMetersPerUnit;
    return;
  }
  north_scale_ = static_cast<float>(kUnitScale);
  east_scale_ = static_cast<float>(
      kUnitScale * std::abs(std::cos(center.lat / Position::kPerDegree * kRadiansPerDegree)));
  const bool is_polar = std::abs(int64_t{center.lat}) > kPolarLatitude;
  max_flat_offset_ = is_polar ? -1 : kHalfCircle;
  antimeridian_distance_ =
      is_polar ? 0 : scale_offsets(0, kHalfCircle - std::abs(int64_t{center.lon})).east;
}

[[gnu::noinline]] LocalProjection::Point LocalProjection::project_wrapped(
    int64_t lat, int64_t lon_offset) const {
  if (max_flat_offset_ >= 0)
    return scale_offsets(lat, lon_offset + (lon_offset < 0 ? 2 : -2) * kHalfCircle);
  // Polar coordinates. The radii are signed, so that north is positive at both poles.
  const double pole = std::copysign(kHalfCircle / 2, center_.lat);
  const double angle = lon_offset / Position::kPerDegree * kRadiansPerDegree, radius = pole - lat;
  return {static_cast<float>(kUnitScale * (pole - center_.lat - radius * std::cos(angle))),
          static_cast<float>(kUnitScale * std::abs(radius) * std::sin(angle))};
}

inline float LocalProjection::compute_split_distance(Position split, bool is_parallel) const {
  const auto [north, east] = scale_offsets(split.lat, int64_t{split.lon} - center_.lon);
  return is_parallel ? std::abs(north) : std::min(std::abs(east), antimeridian_distance_);
}

SpatialIndex::SpatialIndex(Geometry geometry, std::vector<Position> positions,
                           std::span<const uint8_t> is_eligible)
    : geometry_(geometry), positions_(std::move(positions)) {
  check_argument(is_eligible.empty() || is_eligible.size() == positions_.size(), "is_eligible has ",
                 is_eligible.size(), " elements; expected ", positions_.size());
  for (size_t code = 0; code < positions_.size(); ++code)
    if (positions_[code].is_known() && (is_eligible.empty() || is_eligible[code]))
      tree_.push_back({positions_[code], static_cast<int32_t>(code)});
  build_tree(0, tree_.size(), true);
}

void SpatialIndex::build_tree(size_t begin, size_t end, bool split_by_lat) {
  if (end - begin <= kMaxLeafSize) return;
  const size_t middle = (begin + end) / 2;
  std::nth_element(tree_.begin() + begin, tree_.begin() + middle, tree_.begin() + end,
                   [split_by_lat](const Node& a, const Node& b) {
                     return split_by_lat ? a.position.lat < b.position.lat
                                         : a.position.lon < b.position.lon;
                   });
  build_tree(begin, middle, !split_by_lat);
  build_tree(middle + 1, end, !split_by_lat);
}

class SpatialIndex::Search {
 public:
  Search(const SpatialIndex& index, Position center)
      : tree_(index.tree_), center_(center), project_(index.geometry_, center) {
    nearest_.fill({INFINITY, -1});
    search_subtree(0, tree_.size(), true);
  }

  Neighbors get_codes() const {
    Neighbors codes;
    for (int i = 0; i < kNeighborCount; ++i) codes[i] = nearest_[i].code;
    return codes;
  }

 private:
  struct Neighbor {
    float squared_distance;
    int32_t code;

    bool operator<(const Neighbor& other) const {
      return squared_distance < other.squared_distance ||
             (squared_distance == other.squared_distance && code < other.code);
    }
  };

  void insert_if_nearer(const Node& node) {
    const auto [north, east] = project_(node.position);
    const Neighbor neighbor{north * north + east * east, node.code};
    if (!(neighbor < nearest_.back())) return;
    int index = kNeighborCount - 1;
    for (; index && neighbor < nearest_[index - 1]; --index) nearest_[index] = nearest_[index - 1];
    nearest_[index] = neighbor;
  }

  // The child that contains the center is searched first, so that the other can usually be pruned.
  void search_subtree(size_t begin, size_t end, bool split_by_lat) {
    if (end - begin <= kMaxLeafSize) {
      for (size_t i = begin; i < end; ++i) insert_if_nearer(tree_[i]);
      return;
    }
    const size_t middle = (begin + end) / 2;
    const Position split = tree_[middle].position;
    const float split_distance = project_.compute_split_distance(split, split_by_lat);
    const auto search_child = [&](bool is_lower) {
      is_lower ? search_subtree(begin, middle, !split_by_lat)
               : search_subtree(middle + 1, end, !split_by_lat);
    };
    const bool is_center_lower = split_by_lat ? center_.lat < split.lat : center_.lon < split.lon;
    search_child(is_center_lower);
    insert_if_nearer(tree_[middle]);
    if (split_distance * split_distance <= nearest_.back().squared_distance)
      search_child(!is_center_lower);
  }

  const std::vector<Node>& tree_;
  Position center_;
  LocalProjection project_;
  std::array<Neighbor, kNeighborCount> nearest_;  // sorted
};

SpatialIndex::Neighbors SpatialIndex::find_nearest(Position center) const {
  return Search(*this, center).get_codes();
}

}  // namespace nextloc
