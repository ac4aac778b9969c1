#include "evaluation/baselines.h"

#include <algorithm>

namespace nextloc {
namespace {

struct CountRow {
  const int64_t *code, *end, *count;

  CountRow(const TransitionCounts& table, size_t window) {
    const size_t row = table.rows[window];
    check_argument(row < table.row_offsets.size() - 1, "rows has the invalid index ", row);
    const size_t begin = table.row_offsets[row], end_offset = table.row_offsets[row + 1];
    check_argument(begin <= end_offset && end_offset <= table.codes.size(),
                   "row_offsets has the invalid range ", begin, ":", end_offset);
    code = table.codes.data() + begin;
    end = table.codes.data() + end_offset;
    count = table.counts.data() + begin;
  }

  int64_t find_count(int64_t target) const {
    const int64_t* match = std::lower_bound(code, end, target);
    return match < end && *match == target ? count[match - code] : 0;
  }
};

}  // namespace

void rank_history_baselines(const CodedWindows& windows, std::span<const int32_t> targets,
                            int location_count, BaselineResult* results) {
  windows.check_row_count("targets", targets.size());
  struct Location {
    int32_t code, step_count;
    int64_t markov_score;  // the successor count in the high half, and step_count in the low
  };
  std::vector<Location> locations;  // the window's distinct ones, most recent first
  std::vector<int32_t> indices(location_count, -1);  // into `locations`, by code
  for (size_t row = 0; row < windows.size(); ++row, results += kHistoryBaselineCount) {
    const Context context = windows[row];
    const int32_t current = context.codes[context.length - 1];
    locations.clear();
    for (int i = context.length - 1; i >= 0; --i) {
      int32_t& index = indices.at(context.codes[i]);
      if (index < 0) {
        index = static_cast<int32_t>(locations.size());
        locations.push_back({context.codes[i], 0, 0});
      }
      ++locations[index].step_count;
      locations[index].markov_score += 1 + (int64_t{i && context.codes[i - 1] == current} << 32);
    }
    const int count = static_cast<int>(locations.size()), index = indices.at(targets[row]);
    const auto rank_by = [&](auto Location::* score) {
      int rank = index >= 0;
      for (int i = 0; index >= 0 && i < count; ++i)
        rank += locations[i].*score + (i < index) > locations[index].*score;
      return BaselineResult{rank, count};
    };
    results[kStay] = {index == 0, 1};
    const bool is_swapped = count > 1 && (index == 0 || index == 1);
    results[kPreviousFirst] = {is_swapped ? 2 - index : index + 1, count};
    results[kMostRecent] = {index + 1, count};
    results[kMostFrequent] = rank_by(&Location::step_count);
    results[kOwnMarkov] = rank_by(&Location::markov_score);
    for (const Location& location : locations) indices[location.code] = -1;
  }
}

void rank_markov_baselines(const TransitionCounts& first_order,
                           const TransitionCounts& second_order, std::span<const int32_t> targets,
                           BaselineResult* results) {
  for (const TransitionCounts* table : {&first_order, &second_order})
    check_argument(table->rows.size() == targets.size() && !table->row_offsets.empty() &&
                       table->codes.size() == table->counts.size(),
                   "a table has ", table->rows.size(), " rows for ", targets.size(),
                   " targets, and ", table->codes.size(), " codes for ", table->counts.size(),
                   " counts");
  for (size_t window = 0; window < targets.size(); ++window, results += kMarkovOrderCount) {
    const CountRow first(first_order, window);
    CountRow second(second_order, window);
    const int64_t current = first_order.rows[window], target = targets[window];
    // Doubling a count leaves one bit for "is the current location".
    const auto get_score = [&](int64_t code, int64_t count) {
      return 2 * count + (code == current);
    };
    const int64_t target_score = get_score(target, first.find_count(target));
    const int64_t target_second_count = second.find_count(target);
    const int length = static_cast<int>(first.end - first.code) + !first.find_count(current);
    int first_rank = 1, second_rank = 1;
    // The current location needs no entry: without one, it outranks no listed location.
    for (int64_t i = 0; target_score && i < first.end - first.code; ++i) {
      const int64_t code = first.code[i];
      const bool is_ahead = get_score(code, first.count[i]) + (code < target) > target_score;
      const bool is_match = second.code < second.end && *second.code == code;
      first_rank += is_ahead;
      second_rank += (is_match ? *second.count : 0) + is_ahead > target_second_count;
      second.code += is_match;
      second.count += is_match;
    }
    results[0] = {target_score ? first_rank : 0, length};
    results[1] = {target_score ? second_rank : 0, length};
  }
}

}  // namespace nextloc
