// Binds _kernel.Model: inference on windows of Python ids, and on coded windows for evaluation.
#include "python/bound_model.h"

namespace nextloc {
namespace {

using PooledWorkspace = BoundModel::PooledWorkspace;

NamedTupleType target_scores_type;

void check_time_count(size_t time_count, size_t location_count) {
  check_argument(time_count == location_count, "times has length ", time_count, " and window has ",
                 location_count, "; expected one time for each location");
}

const int64_t* get_range(const OptionalTimes& times, size_t offset, size_t length) {
  check_argument(offset + length <= to_span(times).size(), "times is too short");
  return times->data() + offset;
}

// The optional times of a batch of windows.
struct BatchTimes {
  // Adds the times of row `row`, whose window has `length` locations. Call it in row order.
  void read_row(const ModelConfig& config, size_t row, size_t length, Context& context,
                ContextBuffer buffer) {
    if (!times && !query_times) return;
    size_t used_length = std::min<size_t>(length, config.window_size);
    const int64_t* row_times = nullptr;
    if (times) {
      check_time_count(time_counts.value().at(row), length);
      row_times = get_range(times, std::exchange(offset, offset + used_length), used_length);
      if (get_step_age(context, buffer, 0) >= used_length) {
        if (!all_times) all_times = parse_all_times().cast<OptionalTimes>();
        row_times = get_range(all_times, all_offset, used_length = length);
      }
      all_offset += length;
    }
    const int64_t query_time = query_times ? query_times->at(row) : kNoTime;
    read_times(config, row_times, used_length, query_time, context, buffer);
  }

  OptionalTimes times = {};        // the last window_size times of every window, concatenated
  OptionalTimes time_counts = {};  // (rows) the number of times before truncation
  OptionalTimes query_times = {};  // (rows)
  // Returns `times` without truncation, for windows whose missing locations displace earlier steps.
  py::handle parse_all_times = {};
  OptionalTimes all_times = {};
  size_t offset = 0, all_offset = 0;  // of the next row in `times` and `all_times`
};

// `times` has the last window_size of the `time_count` times that the caller passed.
// `parse_all_times` returns all of them.
Context read_context(const BoundModel& self, py::handle window, Workspace& workspace,
                     OptionalTimes times = {}, size_t time_count = 0, OptionalTime query_time = {},
                     py::handle parse_all_times = {}) {
  const ModelConfig& config = self.model->get_config();
  IdSequence ids(window, "window", self.converters, config.window_size);
  workspace.location_index.clear();
  Context context = read_window(config, ids, workspace.location_index, workspace.buffers[0]);
  if (!times && !query_time) return context;
  size_t used_length = std::min<size_t>(ids.size(), config.window_size);
  if (times) {
    check_time_count(time_count, ids.original_size());
    if (get_step_age(context, workspace.buffers[0], 0) >= used_length) {
      times = parse_all_times().cast<OptionalTimes>();
      used_length = time_count;
    }
    check_time_count(to_span(times).size(), used_length);
  }
  read_times(config, to_span(times).data(), used_length, query_time.value_or(kNoTime), context,
             workspace.buffers[0]);
  return context;
}

// Calls process(batch) for the batches of a 2-D array or a list of windows. `row_count` is the size
// of the caller's output: a callback can change len(windows), so that is evaluated only once.
void run_window_batches(BoundModel& self, const py::object& windows, size_t row_count,
                        BatchTimes times, LocationIndex& index,
                        const BoundModel::BatchFunction& process) {
  const ModelConfig& config = self.model->get_config();
  const bool is_array = py::isinstance<py::array>(windows);
  std::optional<IdSequence> ids;
  if (is_array) ids.emplace(windows, "windows", self.converters, config.window_size, 2);
  std::optional<ContextBuffers> buffers;
  std::vector<Context> contexts;
  size_t first_row = 0;
  if (config.head_type == HeadType::kCopy)
    index.reserve_slots(std::min<size_t>(2 * row_count * config.window_size, kMaxReservedSlots));
  const auto read_contexts = [&](size_t begin, size_t end) -> Batch::ContextProvider {
    if (!buffers) buffers.emplace(end - begin, config.window_size);
    contexts.resize(end - begin);
    first_row = begin;
    for (size_t row = begin; row < end; ++row) {
      prefix_errors("window", row, [&] {
        if (is_array)
          ids->select_row(row);
        else
          ids.emplace(py::reinterpret_borrow<py::sequence>(windows)[row], "window", self.converters,
                      config.window_size);
        const ContextBuffer buffer = (*buffers)[row - begin];
        contexts[row - begin] = read_window(config, *ids, index, buffer);
        times.read_row(config, row, ids->original_size(), contexts[row - begin], buffer);
      });
    }
    return [&](size_t row, ContextBuffer) {
      Context context = contexts[row - first_row];
      // Later rows may have reallocated the positions.
      context.unknown_positions = index.get_unknown_positions();
      return context;
    };
  };
  self.run_batches(row_count, process, std::cref(read_contexts));
}

void run_coded_batches(BoundModel& self, const CodedWindows& windows,
                       const BoundModel::BatchFunction& process) {
  windows.check_width(self.model->get_config());
  const auto get_context = [&](size_t row, ContextBuffer) { return windows[row]; };
  self.run_batches(windows.size(), process, [&](size_t, size_t) { return get_context; });
}

py::list predict_with_options(BoundModel& self, py::handle window, int max_results,
                              py::handle allowed, const OptionalTimes& times, size_t time_count,
                              OptionalTime query_time, std::optional<double> coverage,
                              double min_probability, py::handle parse_all_times) {
  const PooledWorkspace workspace(self);
  const Context context =
      read_context(self, window, *workspace, times, time_count, query_time, parse_all_times);
  Query query{.max_results = max_results, .coverage = coverage, .min_probability = min_probability};
  self.complete_query(query, allowed, workspace->location_index);
  std::span<const Prediction> predictions;
  {
    const auto gil_release = self.release_gil_for_prediction();
    predictions = workspace->predict(context, query);
  }
  return self.decode_predictions(workspace->location_index, predictions);
}

// A separate binding, because pybind11's cost per argument is measurable in a 2 µs call.
py::list predict(BoundModel& self, py::handle window, int k) {
  return predict_with_options(self, window, k, Py_None, {}, 0, {}, {}, 0, {});
}

py::list forecast(BoundModel& self, py::handle window, int step_count, int k) {
  const PooledWorkspace workspace(self);
  const Context context = read_context(self, window, *workspace);
  return self.forecast(context, workspace->location_index, step_count, k, *workspace);
}

py::object predict_batch(BoundModel& self, const py::object& windows, int k,
                         const OptionalTimes& times, const OptionalTimes& time_counts,
                         const OptionalTimes& query_times, py::handle parse_all_times) {
  LocationIndex index = self.model->create_location_index();
  TopK top(py::len(windows), k);
  run_window_batches(
      self, windows, top.codes.shape(0),
      {.times = times,
       .time_counts = time_counts,
       .query_times = query_times,
       .parse_all_times = parse_all_times},
      index,
      [k, codes = top.codes.mutable_data(), probabilities = top.probabilities.mutable_data()](
          const Batch& batch) { compute_top_k(batch, k, codes, probabilities); });
  return top.to_named_tuple(index);
}

Array<float> predict_proba(BoundModel& self, const py::object& windows) {
  LocationIndex index = self.model->create_location_index();
  auto probabilities = allocate_matrix<float>(py::len(windows), index.get_known_count());
  float* output = probabilities.mutable_data();
  run_window_batches(self, windows, probabilities.shape(0), {}, index,
                     [&](const Batch& batch) { compute_probabilities(batch, output); });
  return probabilities;
}

py::dict compute_occupancy(BoundModel& self, const py::object& windows) {
  LocationIndex index = self.model->create_location_index();
  Occupancy occupancy(self.model->get_prior());
  run_window_batches(self, windows, py::len(windows), {}, index, [&](const Batch& batch) {
    occupancy.add_batch(batch, index.get_code_limit());
  });
  return self.decode_occupancy(index, occupancy);
}

// (windows, k) in descending order, padded with zeros.
Array<float> compute_top_probabilities(BoundModel& self, const BoundWindows& windows, int k) {
  TopK top(windows.view.size(), k);
  int32_t* codes = top.codes.mutable_data();
  float* probabilities = top.probabilities.mutable_data();
  run_coded_batches(self, windows.view,
                    [&](const Batch& batch) { compute_top_k(batch, k, codes, probabilities); });
  return top.probabilities;
}

template <class T>
Array<T> extract_column(const std::vector<TargetScore>& scores, T TargetScore::* field) {
  Array<T> column(scores.size());
  std::ranges::transform(scores, column.mutable_data(), field);
  return column;
}

// One array for each field of TargetScore. The top code of a window without an answer is -1.
py::object score_windows(BoundModel& self, const BoundWindows& windows,
                         const Array<int32_t>& target_array) {
  const std::span<const int32_t> targets = to_span(target_array);
  windows.view.check_row_count("targets", targets.size());
  for (const int32_t code : targets)
    check_argument(code >= 0, "targets has the code ", code, "; expected codes >= 0");
  std::vector<TargetScore> scores(targets.size(), {0, 0, -1, 0});
  run_coded_batches(self, windows.view, [&](const Batch& batch) {
    score_targets(batch, targets.data(), scores.data());
  });
  return target_scores_type.create({extract_column(scores, &TargetScore::rank),
                                    extract_column(scores, &TargetScore::probability),
                                    extract_column(scores, &TargetScore::best),
                                    extract_column(scores, &TargetScore::best_probability)});
}

// (lat, lon) in units of 1e-7 degrees, or a grid's (x, y).
std::optional<std::pair<int32_t, int32_t>> get_position(const BoundModel& self,
                                                        py::object location) {
  const Position position =
      self.model->get_position(read_id(location, self.converters.encode_location));
  if (!position.is_known()) return {};
  return std::pair(position.lat, position.lon);
}

// The location's index in the vocabulary, or else kUnknown or kMissing.
int32_t get_code(const BoundModel& self, py::object location) {
  IdView id = read_id(location, self.converters.encode_location);
  return self.model->get_vocabulary().resolve_id(id);
}

std::shared_ptr<BoundModel> create_model(std::shared_ptr<Model> file, int thread_count,
                                         py::object convert_array, py::object encode_location) {
  return std::make_shared<BoundModel>(
      std::move(file), thread_count,
      IdConverters{std::move(convert_array), std::move(encode_location)});
}

}  // namespace

void bind_model(py::module_& module) {
  TopK::tuple_type.define(module, "TopK", {"codes", "probabilities", "extra_ids"});
  target_scores_type.define(module, "TargetScores",
                            {"ranks", "probabilities", "top_codes", "top_probabilities"});
  const py::none none;
  py::class_<BoundModel, std::shared_ptr<BoundModel>>(module, "Model")
      .def(py::init(&create_model), "file"_a.none(false), "thread_count"_a, "convert_array"_a,
           "encode_location"_a)
      .def_readonly("locations", &BoundModel::locations)
      .def("predict", predict, "window"_a, "k"_a)
      .def("predict_with_options", predict_with_options, "window"_a, "max_results"_a,
           "allowed"_a = none, "times"_a = none, "time_count"_a = 0, "query_time"_a = none,
           "coverage"_a = none, "min_probability"_a = 0.0, "parse_all_times"_a = none)
      .def("forecast", forecast, "window"_a, "step_count"_a, "k"_a)
      .def("predict_batch", predict_batch, "windows"_a, "k"_a, "times"_a = none,
           "time_counts"_a = none, "query_times"_a = none, "parse_all_times"_a = none)
      .def("predict_proba", predict_proba, "windows"_a)
      .def("compute_occupancy", compute_occupancy, "windows"_a)
      .def("score_targets", score_windows, "windows"_a, "targets"_a)
      .def("compute_top_probabilities", compute_top_probabilities, "windows"_a, "k"_a)
      .def("get_position", get_position, "location"_a)
      .def("get_code", get_code, "location"_a);
}

}  // namespace nextloc
