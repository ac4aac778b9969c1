// The extension module: its exceptions, its constants, and the functions that need no model.
#include "python/ids.h"  // first: Python.h must precede every standard header

#include "inference/forecast.h"
#include "math/dispatch.h"
#include "model/loader.h"
#include "tracking/segment_records.h"
#include "tracking/snapshot.h"

namespace nextloc {
namespace {

constexpr char kModulePrefix[] = "nextloc_min._kernel.";

// Subclasses of ValueError, which are never released.
PyObject *bad_model_type, *old_model_type, *bad_snapshot_type, *too_many_steps_type;

PyObject* define_exception(py::module_& module, const char* name) {
  const std::string qualified_name = format_message(kModulePrefix, name);
  PyObject* type = PyErr_NewException(qualified_name.c_str(), PyExc_ValueError, nullptr);
  if (!type) throw py::error_already_set();
  module.attr(name) = py::handle(type);
  return type;
}

void translate_exception(std::exception_ptr exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const TooManySteps& error) {
    PyErr_SetString(too_many_steps_type, error.what());
  } catch (const Error& error) {
    PyObject* type = PyExc_ValueError;
    if (error.kind == Error::kBadModel) type = bad_model_type;
    if (error.kind == Error::kOldModel) type = old_model_type;
    if (error.kind == Error::kBadSnapshot) type = bad_snapshot_type;
    // The message may contain a file name that is not valid UTF-8.
    const auto message = py::reinterpret_steal<py::object>(
        PyUnicode_DecodeUTF8(error.what(), std::strlen(error.what()), "surrogateescape"));
    if (message && error.system_error)
      PyErr_SetObject(PyExc_OSError, py::make_tuple(error.system_error, message).ptr());
    else if (message)
      PyErr_SetObject(type, message.ptr());
  }
}

// The id's normalized text, as the file reader produces it, or None if the id is missing.
std::optional<std::string> normalize_to_string(py::object value, bool normalize_numbers) {
  const IdView view = normalize_id(read_id(value), normalize_numbers);
  if (view.key.is_none()) return {};
  return view.to_string();
}

void check_text_id(std::string_view text) { check_id(IdView(text)); }

bool is_integral_text(std::string_view text) { return parse_id(text).is_integral(); }

// Whether the text is the canonical form of an integer of up to 64 bits. "0012" is not.
bool is_integer_id(std::string_view text) { return !IdKey::from_text(text).is_text(); }

// False for the "no fix" position 0, 0. Throws if a coordinate is out of range.
bool is_fix(double lat, double lon) { return Position::from_degrees(lat, lon).is_known(); }

py::list get_supported_isas() {
  py::list names;
  for (const Kernels* kernels : get_supported_kernels()) names.append(kernels->name);
  return names;
}

// An integer matrix product in isolation, so that tests can compare its sums with a reference.
// `weights` is packed as in a model file.
Array<float> multiply_integers(std::string_view isa, bool is_int4, const Array<uint8_t>& weights,
                               const Array<int8_t>& inputs) {
  check_argument(weights.ndim() == 2 && inputs.ndim() == 2 && weights.size(),
                 "weights and inputs must be 2-D, and weights must not be empty");
  Matrix matrix(select_kernels(isa), static_cast<int>(weights.shape(0)),
                static_cast<int>(inputs.shape(1)), is_int4 ? kInt4 : kInt8);
  check_argument(matrix.get_row_bytes() == static_cast<size_t>(weights.shape(1)),
                 "weights.shape[1] is ", weights.shape(1), "; expected ", matrix.get_row_bytes(),
                 " for inputs.shape[1]=", inputs.shape(1));
  for (int row = 0; row < matrix.get_output_size(); ++row)
    matrix.set_row(row, weights.data(row), 0, 127);
  matrix.select_kernel_set(matrix.is_bounded());
  const size_t stride = matrix.get_padded_input_size(), row_count = inputs.shape(0);
  std::vector<uint8_t> states(row_count * stride,
                              static_cast<uint8_t>(matrix.get_kernel_set().state_offset));
  for (size_t row = 0; row < row_count; ++row)
    for (int i = 0; i < matrix.get_input_size(); ++i)
      states[row * stride + i] += *inputs.data(row, i);
  auto outputs = allocate_matrix<float>(row_count, matrix.get_padded_output_size());
  matrix.multiply(states.data(), stride, static_cast<int>(row_count), outputs.mutable_data());
  return outputs;
}

void bind_constants(py::module_& module) {
  const std::pair<const char*, int64_t> integers[] = {
      {"MODEL_FORMAT", kModelFormat},
      {"BOUNDED_BLOCK_SIZE", kBoundedBlockSize},
      {"MAX_LANE_SUM", kMaxLaneSum},
      {"SNAPSHOT_FORMAT", kSnapshotFormat},
      {"MISSING_CODE", kMissing},
      {"NO_POSITION", Position::kNone},
      {"NO_TIME", kNoTime},
      {"DEFAULT_CAPACITY", TrackerOptions::kDefaultCapacity},
      {"MAX_CAPACITY", TrackerOptions::kMaxCapacity},
      {"MAX_FORECAST_STEPS", kMaxForecastSteps},
      {"MAX_GAP_SECONDS", kMaxGapSeconds},
      {"MAX_ID_BYTES", kMaxIdBytes},
      {"MAX_LATITUDE", Position::kMaxLatitude},
      {"MAX_LAYERS", kMaxLayers},
      {"MAX_LOCATIONS", kMaxLocations},
      {"MAX_LONGITUDE", Position::kMaxLongitude},
      {"MAX_MODEL_BYTES", kMaxModelBytes},
      {"MAX_ROUTE_LENGTH", kMaxRouteLength},
      {"MAX_SLOT_SECONDS", kMaxSlotSeconds},
      {"MAX_UNITS", kMaxUnits},
      {"MAX_WINDOW", kMaxWindow},
      {"ATTENTION_HEAD_COUNT", kAttentionHeadCount},
      {"DWELL_HIDDEN_SIZE", kDwellHiddenSize},
      {"DWELL_BIN_COUNT", kDwellBinCount},
      {"MAX_ROW_ENTRIES", kMaxRowEntries},
      {"LOCATION_BITS", kLocationBits},
  };
  for (const auto& [name, value] : integers) module.attr(name) = value;
  module.attr("NO_KEY") = kNoKey;
  module.attr("FIRST_DWELL_KEY") = kFirstDwellKey;
  module.attr("UNITS_PER_DEGREE") = Position::kPerDegree;
  module.attr("MAX_ATTENTION_LOGIT") = kMaxAttentionLogit;
  module.attr("PART_SEPARATOR") = kPartSeparator;
  module.attr("ID_TERMINATOR") = py::bytes(&kIdTerminator, 1);
  module.attr("ATTENTION_MODES") = py::make_tuple(kAttentionModes[0], kAttentionModes[1]);

  py::list missing_tokens;
  for (const std::string_view token : kMissingTokens) missing_tokens.append(token);
  module.attr("MISSING_TOKENS") = py::tuple(missing_tokens);
  py::dict factor_rows;
  for (int factor = 0; factor < kAttentionFactorCount; ++factor)
    factor_rows[kFactorNames[factor]] = kFactorRows[factor];
  module.attr("ATTENTION_FACTORS") = factor_rows;
}

}  // namespace

void NamedTupleType::define(py::module_& module, const char* name,
                            std::initializer_list<const char*> fields) {
  std::vector<PyStructSequence_Field> members(fields.size() + 1);  // with a null terminator
  for (size_t i = 0; const char* field : fields) members[i++].name = field;
  const std::string qualified_name = format_message(kModulePrefix, name);
  PyStructSequence_Desc description{qualified_name.c_str(), nullptr, members.data(),
                                    static_cast<int>(fields.size())};
  type_ = PyStructSequence_NewType(&description);
  if (!type_) throw py::error_already_set();
  module.attr(name) = py::handle(reinterpret_cast<PyObject*>(type_));
}

py::object NamedTupleType::create(std::initializer_list<py::handle> values) const {
  auto tuple = py::reinterpret_steal<py::object>(PyStructSequence_New(type_));
  if (!tuple) throw py::error_already_set();
  for (py::ssize_t i = 0; const py::handle value : values)
    PyStructSequence_SetItem(tuple.ptr(), i++, value.inc_ref().ptr());
  return tuple;
}

}  // namespace nextloc

PYBIND11_MODULE(_kernel, module) {
  using namespace nextloc;
  module.doc() = "The native runtime of nextloc-min. Not a public interface.";
  bad_model_type = define_exception(module, "BadModel");
  old_model_type = define_exception(module, "OldModel");
  bad_snapshot_type = define_exception(module, "BadSnapshot");
  too_many_steps_type = define_exception(module, "TooManySteps");
  py::register_local_exception_translator(translate_exception);

  module.def("normalize_id", normalize_to_string, "value"_a, "normalize_numbers"_a);
  module.def("check_id", check_text_id, "text"_a);
  module.def("is_integral_text", is_integral_text, "text"_a);
  module.def("is_integer_id", is_integer_id, "text"_a);
  module.def("is_fix", is_fix, "lat"_a, "lon"_a);
  module.def("get_supported_isas", get_supported_isas);
  module.def("multiply_integers", multiply_integers, "isa"_a, "is_int4"_a, "weights"_a, "inputs"_a);
  bind_constants(module);
  bind_model_file(module);
  bind_model(module);
  bind_tracker(module);
  bind_training(module);
}
