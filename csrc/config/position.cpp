#include "config/position.h"

namespace nextloc {

Position Position::from_degrees(double lat, double lon) {
  if ((std::isnan(lat) && std::isnan(lon)) || (lat == 0 && lon == 0)) return {};
  check_argument(std::abs(lat) <= kMaxLatitude && std::abs(lon) <= kMaxLongitude, "the position ",
                 lat, ", ", lon,
                 " is not a latitude and a longitude in degrees; expected magnitudes of at most ",
                 kMaxLatitude, " and ", kMaxLongitude);
  return {static_cast<int32_t>(std::llround(lat * kPerDegree)),
          static_cast<int32_t>(std::llround(lon * kPerDegree))};
}

Position parse_grid_position(const IdView& id) {
  if (!id.key.is_text() || !id.text.starts_with('x')) return {};
  const char* end = id.text.data() + id.text.size();
  Position cell;
  const auto x = std::from_chars(id.text.data() + 1, end, cell.lat);
  if (x.ec != std::errc() || x.ptr == end || *x.ptr != 'y') return {};
  const auto y = std::from_chars(x.ptr + 1, end, cell.lon);
  return y.ec == std::errc() && y.ptr == end ? cell : Position{};
}

}  // namespace nextloc
