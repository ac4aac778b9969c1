// Binds what the reader, training and evaluation need: windows, transitions, features, baselines.
#include "python/convert.h"  // first: Python.h must precede every standard header

#include "evaluation/baselines.h"
#include "features/local_time.h"
#include "tracking/segment_records.h"

namespace nextloc {
namespace {

NamedTupleType segmented_records_type, transition_updates_type, training_batch_type;

py::object convert_records_to_steps(const Array<int32_t>& users, const Array<int32_t>& locations,
                                    const OptionalArray<int64_t>& times, int64_t slot_seconds,
                                    int64_t max_gap_seconds, bool moves_only, bool skip_missing,
                                    size_t max_step_count, bool with_details) {
  SegmentedRecords result = segment_records(
      {.users = to_span(users), .locations = to_span(locations), .times = to_span(times)},
      {.rule = {.slot_ms = 1000 * slot_seconds,
                .max_gap_ms = 1000 * max_gap_seconds,
                .moves = moves_only,
                .skips_missing = skip_missing},
       .max_step_count = max_step_count,
       .with_details = with_details});
  return segmented_records_type.create(
      {move_to_array(result.steps), move_to_array(result.path_starts),
       move_to_array(result.path_users), py::int_(result.repeated_count),
       move_to_array(result.step_seconds), move_to_array(result.record_indices)});
}

Array<int32_t> cut_window_matrix(const Array<int32_t>& steps, const Array<int64_t>& begins,
                                 const Array<int64_t>& ends, int width) {
  auto windows = allocate_matrix<int32_t>(ends.size(), width);
  cut_windows(to_span(steps), to_span(begins), to_span(ends), width, windows.mutable_data());
  return windows;
}

// In place. `utc_offsets` has a column for each step, and one for the query.
void align_windows(Array<int32_t> codes, Array<int64_t> seconds, Array<int64_t> query_seconds,
                   const Array<int8_t>& utc_offsets, int64_t slot_seconds) {
  const py::ssize_t row_count = codes.shape(0), width = codes.shape(1);
  check_argument(width <= kMaxWindow && seconds.size() == codes.size() &&
                     query_seconds.size() == row_count &&
                     utc_offsets.size() == codes.size() + row_count,
                 "the arrays do not match codes of shape (", row_count, ", ", width, ")");
  align_padded_windows({.slot_ms = 1000 * slot_seconds}, row_count, static_cast<int>(width),
                       utc_offsets.data(), {codes.mutable_data(), seconds.mutable_data()},
                       query_seconds.mutable_data());
}

BoundWindows create_windows(const Array<int32_t>& codes, const OptionalArray<int64_t>& seconds,
                            const OptionalArray<int64_t>& query_seconds,
                            const OptionalArray<int32_t>& fixes,
                            const OptionalArray<int32_t>& unknown_positions,
                            const OptionalArray<bool>& has_positions) {
  check_argument(codes.ndim() == 2, "codes has ", codes.ndim(), " dimensions; expected 2");
  return {CodedWindows({.row_count = static_cast<size_t>(codes.shape(0)),
                        .width = static_cast<int>(codes.shape(1)),
                        .codes = to_span(codes),
                        .seconds = to_span(seconds),
                        .query_seconds = to_span(query_seconds),
                        .fixes = to_span(fixes),
                        .unknown_positions = to_span(unknown_positions),
                        .has_positions = to_span(has_positions)}),
          py::make_tuple(codes, seconds, query_seconds, fixes, unknown_positions, has_positions)};
}

py::object compute_transition_updates(const BoundWindows& windows, const Array<int32_t>& targets,
                                      int location_count) {
  auto keys = allocate_matrix<uint64_t>(windows.view.size(), kUpdatesPerStep);
  auto locations = allocate_matrix<int32_t>(windows.view.size(), kUpdatesPerStep);
  collect_transition_updates(windows.view, to_span(targets), location_count, keys.mutable_data(),
                             locations.mutable_data());
  return transition_updates_type.create({keys, locations});
}

std::unique_ptr<FoldStatistics> create_fold_statistics(
    std::string_view header, const Array<uint64_t>& keys, const Array<uint8_t>& sizes,
    const Array<int32_t>& locations, const Array<uint16_t>& counts,
    const Array<uint16_t>& user_counts, const Array<int32_t>& positions,
    const Array<uint8_t>& is_eligible) {
  const FoldStatistics::Arrays arrays{.keys = to_span(keys),
                                      .sizes = to_span(sizes),
                                      .locations = to_span(locations),
                                      .counts = to_span(counts),
                                      .user_counts = to_span(user_counts),
                                      .positions = to_span(positions),
                                      .is_eligible = to_span(is_eligible)};
  return std::make_unique<FoldStatistics>(header, arrays);
}

// (code, share) of the location with the largest prior.
std::pair<int32_t, float> get_top_prior(const FoldStatistics& fold) {
  const int32_t code = fold.prior.sorted_codes.empty() ? 0 : fold.prior.sorted_codes[0];
  return {code, fold.prior.get_probability(code)};
}

// step_features and counts have a row per window; the other arrays are flat.
py::object extract_features(const std::vector<FoldStatistics*>& folds,
                            const Array<int32_t>& fold_indices, const BoundWindows& windows,
                            const Array<int32_t>& targets) {
  TrainingBatch batch;
  {
    const py::gil_scoped_release gil_release;
    batch = build_training_batch(folds, to_span(fold_indices), windows.view, to_span(targets));
  }
  const size_t row_count = windows.view.size();
  return training_batch_type.create(
      {move_to_array(batch.step_features).reshape({row_count, batch.step_feature_count}),
       move_to_array(batch.counts).reshape({row_count, TrainingBatch::kCountsPerWindow}),
       move_to_array(batch.target_priors), move_to_array(batch.codes), move_to_array(batch.priors),
       move_to_array(batch.candidate_features), move_to_array(batch.geography_features),
       move_to_array(batch.fix_features), move_to_array(batch.ages),
       move_to_array(batch.attention_indices)});
}

// Both functions return (windows, 2 x baselines): each baseline's rank, then its list length.
Array<int32_t> rank_by_history(const BoundWindows& windows, const Array<int32_t>& targets,
                               int location_count) {
  auto results = allocate_matrix<int32_t>(targets.size(), 2 * kHistoryBaselineCount);
  rank_history_baselines(windows.view, to_span(targets), location_count,
                         reinterpret_cast<BaselineResult*>(results.mutable_data()));
  return results;
}

// `arrays` has the fields of TransitionCounts for the first order, then for the second.
Array<int32_t> rank_by_markov(const std::vector<Array<int64_t>>& arrays,
                              const Array<int32_t>& targets) {
  const auto get_table = [&](size_t i) -> TransitionCounts {
    return {to_span(arrays.at(i)), to_span(arrays.at(i + 1)), to_span(arrays.at(i + 2)),
            to_span(arrays.at(i + 3))};
  };
  auto results = allocate_matrix<int32_t>(targets.size(), 2 * kMarkovOrderCount);
  rank_markov_baselines(get_table(0), get_table(4), to_span(targets),
                        reinterpret_cast<BaselineResult*>(results.mutable_data()));
  return results;
}

// {group: (names of its candidate features, names of its step features)}
py::dict list_feature_names() {
  py::dict groups;
  for (int group = 0; group < kGroupCount; ++group) {
    const FeatureGroupNames names = get_feature_names(group);
    groups[py::cast(names.group)] = py::make_tuple(names.candidate_names, names.step_names);
  }
  return groups;
}

std::pair<int32_t, int32_t> parse_grid_cell(std::string_view id) {
  const Position cell = parse_grid_position(IdView(id));
  return {cell.lat, cell.lon};
}

}  // namespace

void bind_training(py::module_& module) {
  segmented_records_type.define(
      module, "SegmentedRecords",
      {"steps", "path_starts", "path_users", "repeated_count", "step_seconds", "record_indices"});
  transition_updates_type.define(module, "TransitionUpdates", {"keys", "locations"});
  training_batch_type.define(
      module, "TrainingBatch",
      {"step_features", "counts", "target_priors", "codes", "priors", "candidate_features",
       "geography_features", "fix_features", "ages", "attention_indices"});
  const py::none none;
  py::class_<BoundWindows>(module, "CodedWindows")
      .def(py::init(&create_windows), "codes"_a, "seconds"_a = none, "query_seconds"_a = none,
           "fixes"_a = none, "unknown_positions"_a = none, "has_positions"_a = none);
  py::class_<FoldStatistics>(module, "FoldStatistics")
      .def(py::init(&create_fold_statistics), "header"_a, "keys"_a, "sizes"_a, "locations"_a,
           "counts"_a, "user_counts"_a, "positions"_a, "is_eligible"_a)
      .def_property_readonly("top_prior", get_top_prior);
  py::class_<CopyHeadLayout>(module, "CopyHeadLayout")
      .def(py::init<int, int>(), "embedding_size"_a, "scorer_size"_a)
      .def_readonly("query", &CopyHeadLayout::query)
      .def_readonly("scorer_bias", &CopyHeadLayout::scorer_bias)
      .def_readonly("scorer_weights", &CopyHeadLayout::scorer_weights)
      .def_readonly("prior_mass", &CopyHeadLayout::prior_mass)
      .def_readonly("novel_location", &CopyHeadLayout::novel_location)
      .def_readonly("size", &CopyHeadLayout::size);
  module.def("segment_records", convert_records_to_steps, "users"_a, "locations"_a, "times"_a,
             "slot_seconds"_a, "max_gap_seconds"_a, "moves_only"_a, "skip_missing"_a,
             "max_step_count"_a, "with_details"_a);
  module.def("cut_windows", cut_window_matrix, "steps"_a, "begins"_a, "ends"_a, "width"_a);
  module.def("align_windows", align_windows, "codes"_a, "seconds"_a, "query_seconds"_a,
             "utc_offsets"_a, "slot_seconds"_a);
  module.def("pack_local_time", LocalTime::pack, "time"_a, "offset_seconds"_a);
  module.def("compute_transition_updates", compute_transition_updates, "windows"_a, "targets"_a,
             "location_count"_a);
  module.def("extract_features", extract_features, "folds"_a, "fold_indices"_a, "windows"_a,
             "targets"_a);
  module.def("rank_by_history", rank_by_history, "windows"_a, "targets"_a, "location_count"_a);
  module.def("rank_by_markov", rank_by_markov, "arrays"_a, "targets"_a);
  module.def("get_feature_names", list_feature_names);
  module.def("parse_grid_cell", parse_grid_cell, "id"_a);
}

}  // namespace nextloc
