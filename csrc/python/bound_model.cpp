#include "python/bound_model.h"

#include "inference/forecast.h"

namespace nextloc {
namespace {

// Releasing and reacquiring the GIL costs about as much as this many int8 multiply-adds.
constexpr uint64_t kGilReleaseCost = 1'000'000;

void check_signals() {
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

}  // namespace

py::tuple create_location_tuple(const Vocabulary& vocabulary) {
  py::tuple locations(vocabulary.size());
  for (int32_t code = 0; code < vocabulary.size(); ++code)
    locations[code] = to_python(vocabulary.get_id(code));
  return locations;
}

BoundModel::PooledWorkspace::PooledWorkspace(BoundModel& owner)
    : owner_(owner), node_(std::move(owner.free_workspaces_)) {
  if (node_)
    owner.free_workspaces_ = std::move(node_->next);
  else
    node_.reset(new Node{Workspace(*owner.model), nullptr});
}

BoundModel::PooledWorkspace::~PooledWorkspace() {
  if (!node_) return;
  node_->next = std::move(owner_.free_workspaces_);
  owner_.free_workspaces_ = std::move(node_);
}

BoundModel::BoundModel(std::shared_ptr<const Model> loaded_model, int max_thread_count,
                       IdConverters converters)
    : model(std::move(loaded_model)),
      converters(std::move(converters)),
      locations(create_location_tuple(model->get_vocabulary())),
      max_thread_count_(std::max(max_thread_count, 1)) {}

py::object BoundModel::decode_location(const LocationIndex& index, int32_t code) const {
  return code < index.get_known_count() ? locations[code] : to_python(index.get_id(code));
}

py::list BoundModel::decode_predictions(const LocationIndex& index,
                                        std::span<const Prediction> predictions) const {
  py::list pairs(predictions.size());
  for (size_t i = 0; i < predictions.size(); ++i) {
    py::tuple pair(2);
    PyTuple_SET_ITEM(pair.ptr(), 0, decode_location(index, predictions[i].code).release().ptr());
    PyTuple_SET_ITEM(pair.ptr(), 1, py::float_(predictions[i].probability).release().ptr());
    // The pair cannot be part of a cycle, and GC traversal would be much of a long list's cost.
    PyObject_GC_UnTrack(pair.ptr());
    PyList_SET_ITEM(pairs.ptr(), i, pair.release().ptr());
  }
  return pairs;
}

py::dict BoundModel::decode_occupancy(const LocationIndex& index, const Occupancy& occupancy,
                                      size_t unanswered_count) const {
  py::dict counts;
  for (int32_t code = 0; code < index.get_code_limit(); ++code)
    if (const double count = occupancy.get_expected_count(code);
        count || code < index.get_known_count())
      counts[decode_location(index, code)] = count;
  if (model->get_config().head_type == HeadType::kCopy || unanswered_count)
    counts[py::none()] = occupancy.get_novel_count() + static_cast<double>(unanswered_count);
  return counts;
}

void BoundModel::complete_query(Query& query, py::handle allowed,
                                const LocationIndex& index) const {
  query.validate();
  if (!allowed.is_none())
    query.allowed = read_allowed_codes(IdSequence(allowed, "allowed", converters), index);
}

py::list BoundModel::forecast(const Context& context, const LocationIndex& index, int step_count,
                              int k, Workspace& workspace) const {
  Query{.max_results = k}.validate();
  check_argument(step_count <= kMaxForecastSteps, "steps is ", step_count, "; expected at most ",
                 kMaxForecastSteps);
  Forecast forecast(context, index.get_code_limit(), k, workspace);
  py::list steps;
  for (int step = 0; step < step_count; ++step) {
    check_signals();
    std::span<const Prediction> predictions;
    {
      const py::gil_scoped_release gil_release;
      predictions = forecast.predict_next_step();
    }
    steps.append(decode_predictions(index, predictions));
  }
  return steps;
}

std::optional<py::gil_scoped_release> BoundModel::release_gil_for_prediction() const {
  if (model->get_cost() <= kGilReleaseCost) return std::nullopt;
  return std::optional<py::gil_scoped_release>(std::in_place);
}

void BoundModel::run_batches(size_t row_count, const BatchFunction& process,
                             const ContextReader& read_contexts) {
  const size_t batch_size = max_batch_rows(model->get_config());
  const int thread_count =
      choose_thread_count(*model, std::min(row_count, batch_size), max_thread_count_);
  std::vector<PooledWorkspace> workspaces;
  Batch batch;
  batch.is_stored = static_cast<bool>(read_contexts);
  batch.check_interrupt = [] {
    const py::gil_scoped_acquire gil;
    check_signals();
  };
  for (int i = 0; i < thread_count; ++i)
    batch.workspaces.push_back(&*workspaces.emplace_back(*this));
  for (batch.begin = 0; batch.begin < row_count; batch.begin = batch.end) {
    check_signals();
    batch.end = std::min(batch.begin + batch_size, row_count);
    if (read_contexts) batch.get_context = read_contexts(batch.begin, batch.end);
    const py::gil_scoped_release gil_release;
    process(batch);
  }
}

TopK::TopK(size_t row_count, int k)
    : codes(allocate_matrix<int32_t>(row_count, k)),
      probabilities(allocate_matrix<float>(row_count, k)) {
  Query{.max_results = k}.validate();
  std::fill_n(codes.mutable_data(), codes.size(), -1);
  std::fill_n(probabilities.mutable_data(), probabilities.size(), 0.0f);
}

py::object TopK::to_named_tuple(const LocationIndex& index) {
  const int32_t known_count = index.get_known_count();
  std::vector<int32_t*> extra_codes;
  for (int32_t& code : std::span(codes.mutable_data(), codes.size()))
    if (code < 0 || code >= known_count) extra_codes.push_back(&code);
  IdTable extra_indices;  // code -> index in extra_ids
  if (!extra_codes.empty())
    extra_indices.reserve_slots(std::min(2 * extra_codes.size(), kMaxReservedSlots));
  py::list extra_ids;
  for (int32_t* code : extra_codes) {
    const IdKey key = IdKey::from_integer(int64_t{*code});
    int32_t extra_index = extra_indices.find(key);
    if (extra_index < 0) {
      extra_index = extra_indices.insert(key);
      extra_ids.append(*code < 0 ? py::none() : to_python(index.get_id(*code)));
    }
    *code = known_count + extra_index;
  }
  return tuple_type.create({codes, probabilities, extra_ids});
}

}  // namespace nextloc
