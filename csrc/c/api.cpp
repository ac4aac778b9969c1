// Implements nextloc.h. Each function converts its arguments, and turns exceptions into statuses.
#include <cstdio>

#include "c/convert.h"
#include "tracking/snapshot.h"

using namespace nextloc;

struct nextloc_scratch {
  std::shared_ptr<const Model> model;
  Workspace workspace{*model};
  PredictionWriter writer = {};
};

struct nextloc_tracker {
  Tracker tracker;
  Workspace workspace{tracker.get_model()};
  PredictionWriter writer = {};
};

namespace {

thread_local char last_error_message[2048];

nextloc_status convert_error_kind(Error::Kind kind) {
  switch (kind) {
    case Error::kBadArgument:
      return NEXTLOC_BAD_ARGUMENT;
    case Error::kCannotRead:
      return NEXTLOC_CANNOT_READ;
    case Error::kBadModel:
      return NEXTLOC_BAD_MODEL;
    case Error::kOldModel:
      return NEXTLOC_OLD_MODEL;
    case Error::kNoUser:
      return NEXTLOC_NO_USER;
    case Error::kNoAnswer:
      return NEXTLOC_NO_ANSWER;
    case Error::kCannotWrite:
      return NEXTLOC_CANNOT_WRITE;
    case Error::kBadSnapshot:
      return NEXTLOC_BAD_SNAPSHOT;
  }
  return NEXTLOC_INTERNAL;
}

// Stores the message for nextloc_error(). It must not allocate, since memory may be exhausted.
[[gnu::cold]] nextloc_status record_error(const std::exception& error) noexcept {
  const bool is_out_of_memory = dynamic_cast<const std::bad_alloc*>(&error);
  std::snprintf(last_error_message, sizeof last_error_message, "%s",
                is_out_of_memory ? "out of memory" : error.what());
  if (const auto* own = dynamic_cast<const Error*>(&error)) return convert_error_kind(own->kind);
  return is_out_of_memory ? NEXTLOC_NO_MEMORY : NEXTLOC_INTERNAL;
}

// Avoids `catch (...)`: glibc cancels a thread by unwinding it, and aborts if that is caught.
template <class Function>
nextloc_status translate_exceptions(Function function) {
  try {
    function();
    return NEXTLOC_OK;
  } catch (const std::exception& error) {
    return record_error(error);
  }
}

void predict_for_window(nextloc_scratch* scratch, const nextloc_window* window,
                        const nextloc_query* query, std::optional<double> coverage,
                        const PredictionOutput& output) {
  Workspace& workspace = require_non_null(scratch, "scratch").workspace;
  const LocationIndex& index = workspace.location_index;
  const Context context =
      convert_window(require_non_null(window, "window"), convert_query_time(query), workspace);
  const std::span<const Prediction> predictions =
      workspace.predict(context, convert_query(query, coverage, output.capacity, index));
  scratch->writer.write_predictions(predictions, index, output);
}

void predict_for_user(nextloc_tracker* handle, const nextloc_id& user, const nextloc_query* query,
                      std::optional<double> coverage, const PredictionOutput& output) {
  Tracker& tracker = require_non_null(handle, "tracker").tracker;
  const LocationIndex& index = tracker.get_location_index();
  const std::span<const Prediction> predictions =
      tracker.predict(convert_id(user), convert_query(query, coverage, output.capacity, index),
                      convert_query_time(query), handle->workspace);
  handle->writer.write_predictions(predictions, index, output);
}

}  // namespace

const char* nextloc_error(void) { return last_error_message; }

int64_t nextloc_local_time(int64_t time, int32_t utc_offset_seconds) {
  return LocalTime::pack(time, utc_offset_seconds);
}

// Models

nextloc_status nextloc_load(const char* path, nextloc_model** model) {
  return translate_exceptions([&] {
    require_non_null(model, "model") = nullptr;
    require_non_null(path, "path");
    *model = new nextloc_model{std::make_shared<Model>(ByteSource::from_file(path), path)};
  });
}

nextloc_status nextloc_load_memory(const void* bytes, size_t size, nextloc_model** model) {
  return translate_exceptions([&] {
    require_non_null(model, "model") = nullptr;
    check_argument(bytes, "bytes is NULL");
    *model = new nextloc_model{
        std::make_shared<Model>(ByteSource::from_memory(bytes, size), "the file")};
  });
}

void nextloc_model_free(nextloc_model* model) { delete model; }

size_t nextloc_model_locations(const nextloc_model* model) {
  return model ? model->shared->get_config().location_count : 0;
}

size_t nextloc_model_window(const nextloc_model* model) {
  return model ? model->shared->get_config().window_size : 0;
}

const char* nextloc_model_header(const nextloc_model* model) {
  return model ? model->shared->get_header().c_str() : "";
}

const char* nextloc_model_kernel(const nextloc_model* model) {
  return model ? model->shared->get_kernels().name : "";
}

// Prediction

nextloc_status nextloc_scratch_new(const nextloc_model* model, nextloc_scratch** scratch) {
  return translate_exceptions([&] {
    require_non_null(scratch, "scratch") = nullptr;
    *scratch = new nextloc_scratch{require_non_null(model, "model").shared};
  });
}

void nextloc_scratch_free(nextloc_scratch* scratch) { delete scratch; }

nextloc_status nextloc_predict(nextloc_scratch* scratch, const nextloc_window* window,
                               const nextloc_query* query, nextloc_prediction* out, size_t capacity,
                               size_t* count) {
  return translate_exceptions(
      [&] { predict_for_window(scratch, window, query, std::nullopt, {out, capacity, count}); });
}

nextloc_status nextloc_candidates(nextloc_scratch* scratch, const nextloc_window* window,
                                  const nextloc_query* query, double coverage,
                                  nextloc_prediction* out, size_t capacity, size_t* count) {
  return translate_exceptions(
      [&] { predict_for_window(scratch, window, query, coverage, {out, capacity, count}); });
}

// Tracking

nextloc_status nextloc_tracker_new(const nextloc_model* model,
                                   const nextloc_tracker_options* options,
                                   nextloc_tracker** tracker) {
  return translate_exceptions([&] {
    require_non_null(tracker, "tracker") = nullptr;
    require_non_null(model, "model");
    *tracker = new nextloc_tracker{Tracker(model->shared, convert_options(options))};
  });
}

void nextloc_tracker_free(nextloc_tracker* tracker) { delete tracker; }

nextloc_status nextloc_tracker_save(const nextloc_tracker* tracker, const char* path) {
  return translate_exceptions([&] {
    require_non_null(path, "path");
    save_snapshot(require_non_null(tracker, "tracker").tracker, path);
  });
}

nextloc_status nextloc_tracker_restore(const char* path, const nextloc_model* model,
                                       const nextloc_tracker_options* options,
                                       nextloc_tracker** tracker) {
  return translate_exceptions([&] {
    require_non_null(tracker, "tracker") = nullptr;
    require_non_null(path, "path");
    require_non_null(model, "model");
    *tracker = new nextloc_tracker{
        load_snapshot(ByteSource::from_file(path), path, model->shared, convert_options(options))};
  });
}

nextloc_status nextloc_tracker_update(nextloc_tracker* tracker, const nextloc_event* event,
                                      int* taken) {
  return translate_exceptions([&] {
    if (taken) *taken = 0;
    const auto& [user, location, time, position] = require_non_null(event, "event");
    const UpdateResult result =
        require_non_null(tracker, "tracker")
            .tracker.update(
                {convert_id(user), convert_location(location, position), convert_time(time)});
    if (taken) *taken = result == UpdateResult::kAccepted;
  });
}

nextloc_status nextloc_tracker_predict(nextloc_tracker* tracker, nextloc_id user,
                                       const nextloc_query* query, nextloc_prediction* out,
                                       size_t capacity, size_t* count) {
  return translate_exceptions(
      [&] { predict_for_user(tracker, user, query, std::nullopt, {out, capacity, count}); });
}

nextloc_status nextloc_tracker_candidates(nextloc_tracker* tracker, nextloc_id user,
                                          const nextloc_query* query, double coverage,
                                          nextloc_prediction* out, size_t capacity, size_t* count) {
  return translate_exceptions(
      [&] { predict_for_user(tracker, user, query, coverage, {out, capacity, count}); });
}

nextloc_status nextloc_tracker_forget(nextloc_tracker* handle, nextloc_id user) {
  return translate_exceptions([&] {
    Tracker& tracker = require_non_null(handle, "tracker").tracker;
    const IdView id = convert_id(user);
    tracker.get_row(id);  // throws kNoUser if the user is not tracked
    tracker.forget(id);
  });
}

nextloc_status nextloc_tracker_stats(const nextloc_tracker* tracker, nextloc_stats* out) {
  return translate_exceptions([&] {
    const TrackerStats stats = require_non_null(tracker, "tracker").tracker.get_stats();
    require_non_null(out, "stats") = {
        stats.users,   stats.events, stats.late,     stats.repeated, stats.evicted,
        stats.expired, stats.scored, stats.accuracy, stats.stay_put, stats.unknown_share};
  });
}
