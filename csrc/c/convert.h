// Validating conversions between the structs of nextloc.h and the runtime's types.
#pragma once

#include <climits>

#include "base/utf8.h"
#include "inference/workspace.h"
#include "nextloc.h"
#include "tracking/options.h"

struct nextloc_model {
  std::shared_ptr<const nextloc::Model> shared;
};

namespace nextloc {

template <class T>
T& require_non_null(T* pointer, const char* argument_name) {
  check_argument(pointer, argument_name, " is NULL");
  return *pointer;
}

inline IdView convert_id(const nextloc_id& id) {
  if (!id.text) return IdView(id.number);
  const std::string_view text = id.text;
  check_argument(is_utf8(text), "an id is not valid UTF-8; convert it, for example with iconv");
  return IdView(text);
}

inline int64_t convert_time(const int64_t* time) {
  if (time) validate_time(LocalTime::unpack(*time).time);
  return time ? *time : kNoTime;
}

// `position` is both the location's position and the record's fix. It may be null.
inline LocationRecord convert_location(const nextloc_id& id, const nextloc_position* position) {
  const Position converted =
      position ? Position::from_degrees(position->lat, position->lon) : Position{};
  return {convert_id(id), converted, converted};
}

// Adapts a C array to the id sequence interface of read_window and read_allowed_codes.
class IdArray {
 public:
  IdArray(const nextloc_id* ids, size_t count, const char* argument_name,
          const nextloc_position* positions = nullptr)
      : ids_(count ? &require_non_null(ids, argument_name) : nullptr, count),
        positions_(positions) {}

  size_t size() const { return ids_.size(); }
  IdView get_id(size_t i) const { return convert_id(ids_[i]); }

  void restore_truncated_ids() const {}

  bool has_fixes() const { return positions_; }
  LocationRecord get_record(size_t i) const {
    return convert_location(ids_[i], positions_ ? positions_ + i : nullptr);
  }

  template <class Visit>
  void for_each_key(size_t first, int count, Visit visit) const {
    for (int i = 0; i < count; ++i) visit(i, get_id(first + i).key);
  }

 private:
  std::span<const nextloc_id> ids_;
  const nextloc_position* positions_;
};

// The context's arrays and location codes belong to `workspace`.
inline Context convert_window(const nextloc_window& window, int64_t query_time,
                              Workspace& workspace) {
  const ModelConfig& config = workspace.model.get_config();
  const IdArray ids(window.locations, window.length, "locations", window.positions);
  workspace.location_index.clear();
  Context context = read_window(config, ids, workspace.location_index, workspace.buffers[0]);
  // Validates every position, and sets that of an unknown location which first occurred without
  // one.
  for (size_t i = window.length - context.length; window.positions && i < window.length; ++i)
    workspace.location_index.find_or_insert(ids.get_record(i));
  read_times(config, window.times, window.length, query_time, context, workspace.buffers[0]);
  return context;
}

inline int64_t convert_query_time(const nextloc_query* query) {
  return convert_time(query ? query->at : nullptr);
}

inline Query convert_query(const nextloc_query* query, std::optional<double> coverage,
                           size_t capacity, const LocationIndex& index) {
  Query result{.max_results = static_cast<int>(std::min<size_t>(capacity, INT_MAX)),
               .coverage = coverage,
               .min_probability = query ? query->least : 0};
  result.validate("capacity");
  if (query && (query->allowed || query->allowed_count))
    result.allowed =
        read_allowed_codes(IdArray(query->allowed, query->allowed_count, "allowed"), index);
  return result;
}

// A null pointer, or a field that is 0, leaves the option unset.
inline TrackerOptions convert_options(const nextloc_tracker_options* options) {
  TrackerOptions result;
  if (!options) return result;
  if (options->capacity) result.capacity = std::min<uint64_t>(options->capacity, INT64_MAX);
  if (options->idle_seconds) result.idle_seconds = options->idle_seconds;
  if (options->history) result.history = std::min<uint64_t>(options->history, INT64_MAX);
  return result;
}

// The caller's output arguments. Construction sets the count to 0, which it keeps after an error.
struct PredictionOutput {
  PredictionOutput(nextloc_prediction* out, size_t capacity, size_t* count_pointer)
      : predictions(out), capacity(capacity), count(require_non_null(count_pointer, "count")) {
    count = 0;
    require_non_null(out, "out");
  }

  nextloc_prediction* predictions;
  size_t capacity;
  size_t& count;
};

// Owns the id strings of the predictions that it last wrote.
class PredictionWriter {
 public:
  // A call's arguments may point into those strings, so convert every argument before this.
  void write_predictions(std::span<const Prediction> predictions, const LocationIndex& index,
                         const PredictionOutput& output) {
    text_.clear();
    text_offsets_.clear();
    for (size_t i = 0; i < predictions.size(); ++i) {
      const IdView id = index.get_id(predictions[i].code);
      if (id.text.find('\0') != std::string_view::npos) check_id(id);  // from an old file
      const int64_t number = static_cast<int64_t>(id.key.low);
      output.predictions[i] = {{nullptr, id.key == IdKey::from_integer(number) ? number : 0},
                               predictions[i].probability};
      IdView::DigitBuffer digits;
      text_offsets_.push_back(text_.size());
      text_.append(id.to_string(digits)).push_back('\0');
    }
    // The pointers are set last, because text_ may reallocate above.
    for (size_t i = 0; i < predictions.size(); ++i)
      output.predictions[i].location.text = &text_[text_offsets_[i]];
    output.count = predictions.size();
  }

 private:
  std::string text_;  // concatenated NUL-terminated strings
  std::vector<size_t> text_offsets_;
};

}  // namespace nextloc
