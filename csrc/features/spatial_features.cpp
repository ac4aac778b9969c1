#include "features/spatial_features.h"

namespace nextloc {
namespace {

using Point = LocalProjection::Point;
typedef float Float32x4 __attribute__((vector_size(16)));
typedef int32_t Int32x4 __attribute__((vector_size(16)));

constexpr size_t kCacheSize = 4096;
constexpr float kMaxExtrapolation = 4;  // in multiples of the last displacement
constexpr float kDistanceScale = 0.25f;
constexpr Point kZero{0, 0};

Point operator-(Point a, Point b) { return {a.north - b.north, a.east - b.east}; }
Point operator+(Point a, Point b) { return {a.north + b.north, a.east + b.east}; }
Point operator*(float factor, Point a) { return {factor * a.north, factor * a.east}; }
float dot(Point a, Point b) { return a.north * b.north + a.east * b.east; }
bool is_known(Point a) { return !std::isnan(a.north); }

// Returns 0 for the zero vector, about 0.9 for 1 km and 1.5 for 10 km.
float compute_log_distance(Point vector) {
  return kDistanceScale * approx_log2p1(dot(vector, vector));
}

Float32x4 compute_log_distances(Float32x4 squared_distances) {
  const Int32x4 bits = std::bit_cast<Int32x4>(1 + squared_distances) - kBitsOfOne;
  return __builtin_convertvector(bits, Float32x4) * (kDistanceScale * kLogScalePerBit);
}

// Returns about a unit vector, which shrinks to zero for lengths below about 20 m.
Point normalize_vector(Point vector) { return 1 / std::sqrt(dot(vector, vector) + 1) * vector; }

// The four points from which each candidate's distance is measured, one per SIMD lane.
struct ReferencePoints {
  Float32x4 north, east;

  ReferencePoints(Point a, Point b, Point c, Point d)
      : north{a.north, b.north, c.north, d.north}, east{a.east, b.east, c.east, d.east} {}

  Float32x4 compute_squared_distances(Point point) const {
    const Float32x4 north_offset = north - point.north, east_offset = east - point.east;
    return north_offset * north_offset + east_offset * east_offset;
  }
};

}  // namespace

SpatialFeatureExtractor::SpatialFeatureExtractor(const ModelConfig& config,
                                                 const SpatialIndex& spatial_index,
                                                 int max_candidate_count)
    : spatial_index_(spatial_index),
      rnn_step_count_(config.rnn_step_count),
      has_fix_group_(config.groups[kFixes]),
      cached_centers_(kCacheSize),
      cached_neighbors_(kCacheSize),
      points_(max_candidate_count) {}

const SpatialIndex::Neighbors& SpatialFeatureExtractor::find_nearest(Position center) {
  const uint64_t key = static_cast<uint64_t>(center.lat) << 32 | static_cast<uint32_t>(center.lon);
  const size_t slot = hash_mix(key) % kCacheSize;
  if (cached_centers_[slot] != center) {
    cached_neighbors_.get()[slot] = spatial_index_.find_nearest(center);
    cached_centers_[slot] = center;
  }
  return cached_neighbors_.get()[slot];
}

void SpatialFeatureExtractor::extract_features(const Context& context, Position anchor, int offset,
                                               FeatureView& view) {
  view.has_geography = anchor.is_known();
  view.has_fixes = view.has_geography && has_fix_group_ && context.fixes[0].is_known();
  GeographyStepFeatures step{};
  MotionFeatures motion{};
  if (view.has_geography) {
    const LocalProjection project(spatial_index_.get_geometry(), anchor);
    for (int i = 0; i < view.candidate_count; ++i) {
      const Position position = spatial_index_.get_position(view.codes[i], context);
      points_[i] = position.is_known() ? project(position) : Point{NAN, NAN};
    }
    step = extract_geography_features(view);
    if (view.has_fixes) motion = extract_fix_features(context, project, view);
  }
  const Visit* visit = view.visits;
  for (int age = 0; age < rnn_step_count_; ++age) {
    step.step_distance = 0;
    if (view.has_geography && age + 1 < view.get_window_length() && visit[1].age == age + 1) {
      const Point move = points_[visit[0].candidate] - points_[visit[1].candidate];
      step.step_distance = is_known(move) ? compute_log_distance(move) : 0;
      ++visit;
    }
    view.write_step_features(age, offset, step);
    if (has_fix_group_)
      view.write_step_features(age, offset + kFeatureCount<GeographyStepFeatures>, motion);
  }
}

// The anchor, which is the origin, substitutes for an unknown current or previous position.
GeographyStepFeatures SpatialFeatureExtractor::extract_geography_features(const FeatureView& view) {
  int modal = -1;  // the candidate with a position and the most steps; the newest one on a tie
  for (int i = 0; i < view.window_candidate_count; ++i)
    if (is_known(points_[i]) &&
        (modal < 0 || view.candidates[i].step_count > view.candidates[modal].step_count))
      modal = i;
  const bool has_move = view.window_candidate_count > kPrevious && is_known(points_[kCurrent]) &&
                        is_known(points_[kPrevious]);
  const Point previous = has_move ? points_[kPrevious] : kZero;
  const Point move = kZero - previous, heading = normalize_vector(move);
  const ReferencePoints references(kZero, previous, points_[modal], move);

  float weighted_distance_sum = 0, weight_sum = 0;
  for (int i = 0; i < view.candidate_count; ++i) {
    GeographyFeatures& features = view.geography[i] = {};
    if (!is_known(points_[i])) continue;
    const Float32x4 squares = references.compute_squared_distances(points_[i]);
    const Float32x4 distances = compute_log_distances(squares);
    features.has_position = 1;
    features.current_distance = distances[0];
    features.previous_distance = distances[1];
    features.modal_distance = distances[2];
    features.extrapolated_distance = distances[3];
    features.heading_cos = dot(points_[i], heading) / std::sqrt(squares[0] + 1);
    weighted_distance_sum += distances[2] * view.candidates[i].window_fraction;
    weight_sum += view.candidates[i].window_fraction;
  }
  return {.step_distance = 0,
          .has_anchor = 1,
          .current_has_position = static_cast<float>(is_known(points_[kCurrent])),
          .anchor_modal_distance = compute_log_distance(points_[modal]),
          .mean_modal_distance = weighted_distance_sum / weight_sum};
}

MotionFeatures SpatialFeatureExtractor::extract_fix_features(const Context& context,
                                                             const LocalProjection& project,
                                                             const FeatureView& view) {
  const Fixes& fixes = context.fixes;
  const bool has_second_fix = context.length > 1 && fixes[1].is_known();
  const bool has_third_fix = has_second_fix && context.length > 2 && fixes[2].is_known();
  const Point fix = project(fixes[0]);
  const Point move = has_second_fix ? fix - project(fixes[1]) : kZero;
  const Point previous_move = has_third_fix ? project(fixes[1]) - project(fixes[2]) : kZero;
  Point next_move = move;
  if (view.has_query_time && has_second_fix) {
    const int64_t* last = context.seconds + context.length - 1;
    const float gap_ratio = static_cast<float>(clamp_gap_seconds(context.query_seconds - *last)) /
                            std::max(clamp_gap_seconds(*last - last[-1]), 1u);
    next_move = std::min(gap_ratio, kMaxExtrapolation) * move;
  }

  const ReferencePoints references(fix, fix + 0.5f * next_move, fix + next_move,
                                   fix + 1.5f * next_move);
  Float32x4 min_squares = Float32x4{} + INFINITY;
  for (int i = 0; i < view.candidate_count; ++i) {
    const Float32x4 squares = references.compute_squared_distances(points_[i]);
    min_squares = squares < min_squares ? squares : min_squares;  // ignores NaN
  }
  const Point heading = normalize_vector(move);
  for (int i = 0; i < view.candidate_count; ++i) {
    FixFeatures& features = view.fixes[i] = {};
    if (!is_known(points_[i])) continue;
    const Float32x4 squares = references.compute_squared_distances(points_[i]);
    const Float32x4 distances = compute_log_distances(squares);
    const Float32x4 proximities = (min_squares + 1) / (squares + 1);
    const float heading_cos = dot(points_[i] - fix, heading) / std::sqrt(squares[0] + 1);
    features = {distances[0],   distances[1],   distances[2],   distances[3], proximities[0],
                proximities[1], proximities[2], proximities[3], heading_cos};
  }
  return {.fix_count = (1 + has_second_fix + has_third_fix) / 3.0f,
          .last_displacement = 2 * compute_log_distance(move),
          .previous_displacement = 2 * compute_log_distance(previous_move),
          .turn_cos = dot(heading, normalize_vector(previous_move)),
          .anchor_offset = 2 * compute_log_distance(fix),
          .anchor_offset_cos = dot(heading, normalize_vector(fix))};
}

}  // namespace nextloc
