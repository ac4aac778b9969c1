// Binds _kernel.Tracker.
#include "python/bound_model.h"
#include "tracking/snapshot.h"
#include "tracking/transfer.h"

namespace nextloc {
namespace {

using OptionalDegrees = std::optional<std::pair<double, double>>;
using OptionalInteger = std::optional<int64_t>;
using PooledWorkspace = BoundModel::PooledWorkspace;

// A position passed with a location id is both the location's position and the record's GPS fix.
void attach_position(LocationRecord& record, double lat, double lon) {
  const Position position = Position::from_degrees(lat, lon);
  if (!record.fix.is_known()) record.position = record.fix = position;
}

void check_length(const char* name, size_t length, size_t user_count) {
  check_argument(length == user_count, name, " has length ", length, " and users has ", user_count,
                 "; expected equal lengths");
}

int64_t read_now(OptionalTime now) { return LocalTime::unpack(now.value_or(kNoTime)).time; }

class BoundTracker {
 public:
  BoundTracker(std::shared_ptr<BoundModel> model, Tracker tracker)
      : model_(std::move(model)),
        user_converters_{model_->converters.convert_array, {}},
        tracker_(std::move(tracker)) {}

  std::shared_ptr<BoundModel> get_model() const { return model_; }

  void set_model(std::shared_ptr<BoundModel> model) {
    const ExclusiveAccess tracker(*this);
    Tracker migrated = [&] {
      const py::gil_scoped_release gil_release;
      return migrate_tracker(tracker_, model->model);
    }();
    std::swap(tracker_, migrated);
    model_ = std::move(model);
  }

  void save(const std::string& path) {
    const ExclusiveAccess tracker(*this);
    const py::gil_scoped_release gil_release;
    save_snapshot(tracker_, path);
  }

  py::bytes to_bytes() {
    const ExclusiveAccess tracker(*this);
    std::string snapshot;
    write_snapshot(tracker_, [&](const void* bytes, size_t size) {
      snapshot.append(static_cast<const char*>(bytes), size);
    });
    return snapshot;
  }

  py::list list_users() {
    py::list users;
    ExclusiveAccess(*this)->for_each_user([&](const IdView& id) { users.append(to_python(id)); });
    return users;
  }

  size_t size() const { return tracker_.size(); }

  bool contains(py::object user) { return ExclusiveAccess(*this)->find_row(read_id(user)) >= 0; }

  bool forget(py::object user) { return ExclusiveAccess(*this)->forget(read_id(user)); }

  bool update(py::object user, py::object location, OptionalTime time, OptionalDegrees position) {
    const ExclusiveAccess tracker(*this);
    Event event{read_id(user), read_location(location, model_->converters.encode_location),
                time.value_or(kNoTime)};
    if (position) attach_position(event.location, position->first, position->second);
    return tracker->update(event) == UpdateResult::kAccepted;
  }

  size_t update_batch(py::handle users, py::handle locations, const OptionalTimes& times,
                      const OptionalArray<double>& positions) {
    const ExclusiveAccess tracker(*this);
    const IdSequence user_ids(users, "users", user_converters_);
    const IdSequence location_ids(locations, "locations", model_->converters);
    const size_t event_count = user_ids.size();
    check_length("locations", location_ids.size(), event_count);
    if (times) check_length("times", times->size(), event_count);
    if (positions) check_length("positions", positions->size() / 2, event_count);
    const int64_t* milliseconds = to_span(times).data();
    const double* degrees = to_span(positions).data();
    return tracker->update_batch(event_count, [&](size_t i) {
      return translate_value_errors([&] {
        Event event{user_ids.get_id(i), location_ids.get_record(i),
                    milliseconds ? milliseconds[i] : kNoTime};
        if (degrees) attach_position(event.location, degrees[2 * i], degrees[2 * i + 1]);
        return event;
      });
    });
  }

  py::list build_window(py::object user, OptionalTime now) {
    const ExclusiveAccess tracker(*this);
    const PooledWorkspace workspace(*model_);
    const Context context =
        tracker->build_window(read_id(user), read_now(now), workspace->buffers[0]);
    py::list locations;
    for (const int32_t code : std::span(context.codes, context.length))
      locations.append(model_->decode_location(tracker->get_location_index(), code));
    return locations;
  }

  py::list predict_with_options(py::object user, int max_results, py::handle allowed,
                                OptionalTime query_time, std::optional<double> coverage,
                                double min_probability) {
    const ExclusiveAccess tracker(*this);
    const PooledWorkspace workspace(*model_);
    const IdView user_id = read_id(user);
    Query query{
        .max_results = max_results, .coverage = coverage, .min_probability = min_probability};
    model_->complete_query(query, allowed, tracker->get_location_index());
    std::span<const Prediction> predictions;
    {
      const auto gil_release = model_->release_gil_for_prediction();
      predictions = tracker->predict(user_id, query, query_time.value_or(kNoTime), *workspace);
    }
    return model_->decode_predictions(tracker->get_location_index(), predictions);
  }

  // A separate binding, because pybind11's cost per argument is measurable in a 2 µs call.
  py::list predict(py::object user, int k) {
    return predict_with_options(std::move(user), k, Py_None, {}, {}, 0);
  }

  py::list forecast(py::object user, int step_count, int k, OptionalTime now) {
    const ExclusiveAccess tracker(*this);
    const PooledWorkspace workspace(*model_);
    const Context context =
        tracker->build_answerable_window(read_id(user), read_now(now), workspace->buffers[0]);
    return model_->forecast(context, tracker->get_location_index(), step_count, k, *workspace);
  }

  py::list predict_route(py::object user, int length, OptionalTime now) {
    const ExclusiveAccess tracker(*this);
    const PooledWorkspace workspace(*model_);
    py::list legs;
    for (const auto& [code, seconds] :
         tracker->predict_route(read_id(user), length, read_now(now), *workspace))
      legs.append(py::make_tuple(model_->decode_location(tracker->get_location_index(), code),
                                 seconds == kNoTime ? OptionalInteger() : seconds));
    return legs;
  }

  py::object predict_batch(py::handle users, int k, const OptionalTimes& query_times) {
    const ExclusiveAccess tracker(*this);
    const IdSequence user_ids(users, "users", user_converters_);
    if (query_times) check_length("at", query_times->size(), user_ids.size());
    std::vector<int32_t> rows(user_ids.size());
    for (size_t i = 0; i < rows.size(); ++i)
      prefix_errors("user", i, [&] { rows[i] = tracker->find_row(user_ids.get_id(i)); });
    TopK top(rows.size(), k);
    const int64_t* milliseconds = to_span(query_times).data();
    int32_t* codes = top.codes.mutable_data();
    float* probabilities = top.probabilities.mutable_data();
    model_->run_batches(rows.size(), [&](const Batch& batch) {
      tracker->predict_batch(batch, rows.data(), milliseconds, k, codes, probabilities);
    });
    return top.to_named_tuple(tracker->get_location_index());
  }

  py::dict compute_occupancy(OptionalTime now) {
    const ExclusiveAccess tracker(*this);
    const int64_t time = tracker->resolve_occupancy_time(read_now(now));
    Occupancy occupancy(tracker->get_model().get_prior());
    size_t unanswered_count = 0;
    model_->run_batches(tracker->get_row_count(), [&](const Batch& batch) {
      unanswered_count += tracker->accumulate_occupancy(batch, time, occupancy);
    });
    return model_->decode_occupancy(tracker->get_location_index(), occupancy, unanswered_count);
  }

  [[gnu::cold]] py::dict get_stats() {
    const TrackerStats stats = ExclusiveAccess(*this)->get_stats();
    const std::pair<const char*, uint64_t> counts[] = {
        {"users", stats.users},       {"events", stats.events},   {"late", stats.late},
        {"repeated", stats.repeated}, {"evicted", stats.evicted}, {"expired", stats.expired},
        {"scored", stats.scored}};
    const std::pair<const char*, double> rates[] = {{"accuracy", stats.accuracy},
                                                    {"stay_put", stats.stay_put},
                                                    {"unknown_share", stats.unknown_share}};
    py::dict result;
    for (const auto& [key, count] : counts) result[key] = count;
    for (const auto& [key, rate] : rates)
      result[key] = std::isnan(rate) ? py::none() : py::cast(rate);
    return result;
  }

 private:
  // Guards tracker_ and model_ for one call, which must acquire it before it uses either. Releasing
  // the GIL or converting an id can run any Python code, including a call that replaces the model.
  class ExclusiveAccess {
   public:
    explicit ExclusiveAccess(BoundTracker& owner) : owner_(owner) {
      check_argument(!owner.is_in_use_,
                     "the tracker is in use by another thread or by an enclosing call; guard it "
                     "with a lock, and do not call it from a callback");
      owner.is_in_use_ = true;
    }
    ExclusiveAccess(const ExclusiveAccess&) = delete;
    ~ExclusiveAccess() { owner_.is_in_use_ = false; }
    Tracker* operator->() const { return &owner_.tracker_; }

   private:
    BoundTracker& owner_;
  };

  std::shared_ptr<BoundModel> model_;
  IdConverters user_converters_;
  Tracker tracker_;
  bool is_in_use_ = false;
};

[[gnu::cold]] BoundTracker create_tracker(std::shared_ptr<BoundModel> model,
                                          OptionalInteger capacity, OptionalInteger idle_seconds,
                                          OptionalInteger history) {
  const TrackerOptions options{
      .capacity = capacity, .idle_seconds = idle_seconds, .history = history};
  return {model, Tracker(model->model, options)};
}

[[gnu::cold]] BoundTracker restore_from_path(std::shared_ptr<BoundModel> model,
                                             const std::string& path, OptionalInteger capacity,
                                             OptionalInteger idle_seconds,
                                             OptionalInteger history) {
  const TrackerOptions options{
      .capacity = capacity, .idle_seconds = idle_seconds, .history = history};
  return {model, load_snapshot(ByteSource::from_file(path), path, model->model, options)};
}

[[gnu::cold]] BoundTracker restore_from_bytes(std::shared_ptr<BoundModel> model,
                                              std::string_view snapshot) {
  const ByteSource source = ByteSource::from_memory(snapshot.data(), snapshot.size());
  return {model, load_snapshot(source, "the tracker", model->model, {})};
}

}  // namespace

void bind_tracker(py::module_& module) {
  const py::none none;
  const py::arg model = "model"_a.none(false);
  // pybind11 searches the module-local types first, so each call saves a hash table lookup.
  py::class_<BoundTracker>(module, "Tracker", py::module_local())
      .def(py::init(&create_tracker), model, "capacity"_a, "idle_seconds"_a, "history"_a)
      .def_static("from_path", restore_from_path, model, "path"_a, "capacity"_a, "idle_seconds"_a,
                  "history"_a)
      .def_static("from_bytes", restore_from_bytes, model, "snapshot"_a)
      .def("get_model", &BoundTracker::get_model)
      .def("set_model", &BoundTracker::set_model, model)
      .def("save", &BoundTracker::save, "path"_a)
      .def("to_bytes", &BoundTracker::to_bytes)
      .def("list_users", &BoundTracker::list_users)
      .def("__len__", &BoundTracker::size)
      .def("__contains__", &BoundTracker::contains, "user"_a)
      .def("forget", &BoundTracker::forget, "user"_a)
      .def("update", &BoundTracker::update, "user"_a, "location"_a, "time"_a, "position"_a)
      .def("update_batch", &BoundTracker::update_batch, "users"_a, "locations"_a, "times"_a,
           "positions"_a)
      .def("build_window", &BoundTracker::build_window, "user"_a, "now"_a)
      .def("predict", &BoundTracker::predict, "user"_a, "k"_a)
      .def("predict_with_options", &BoundTracker::predict_with_options, "user"_a, "max_results"_a,
           "allowed"_a = none, "query_time"_a = none, "coverage"_a = none,
           "min_probability"_a = 0.0)
      .def("predict_batch", &BoundTracker::predict_batch, "users"_a, "k"_a, "query_times"_a)
      .def("forecast", &BoundTracker::forecast, "user"_a, "step_count"_a, "k"_a, "now"_a)
      .def("predict_route", &BoundTracker::predict_route, "user"_a, "length"_a, "now"_a)
      .def("compute_occupancy", &BoundTracker::compute_occupancy, "now"_a)
      .def("get_stats", &BoundTracker::get_stats);
}

}  // namespace nextloc
