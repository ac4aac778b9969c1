// Converts a single user id or location id from and to a Python object.
#pragma once

#include "python/convert.h"  // first: Python.h must precede every standard header

#include <cmath>
#include <string>

#include "features/location_index.h"

namespace nextloc {

// Python callbacks for the inputs that the native fast paths do not handle.
struct IdConverters {
  // (array-like, dimensions, max_length) -> (array, skipped_count). The array has a dtype that
  // IdSequence supports, and the last max_length ids of each row.
  py::object convert_array;
  // Any other object -> a scalar id; see read_location. Null for user ids.
  py::object encode_location;
};

inline std::string format_for_error(py::handle value) {
  constexpr py::ssize_t kMaxLength = 60;
  const py::str text = py::repr(value);
  if (py::len(text) <= kMaxLength) return text;
  return py::str(text[py::slice(0, kMaxLength, 1)]).cast<std::string>() + "...";
}

// Reads an integer, a string, an integral float, or None or NaN as the missing id. A string id
// borrows its text from `value`. Returns false for any other object.
inline bool try_read_scalar_id(py::handle value, IdView& id) {
  PyObject* object = value.ptr();
  if (PyLong_CheckExact(object)) {
    int overflow;
    const int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
    id = overflow ? IdView(uint64_t{PyLong_AsUnsignedLongLong(object)}) : IdView(number);
    if (!overflow || !PyErr_Occurred()) return true;
  } else if (PyUnicode_Check(object)) {
    Py_ssize_t size;
    if (const char* text = PyUnicode_AsUTF8AndSize(object, &size)) {
      id = IdView(std::string_view(text, size));
      return true;
    }
  } else if (PyFloat_Check(object)) {
    // From 2^53 up, a double may have been rounded to a different id.
    const double number = PyFloat_AS_DOUBLE(object);
    const bool is_exact = std::fabs(number) < 0x1p53 && number == std::floor(number);
    id = is_exact ? IdView(static_cast<int64_t>(number)) : IdView();
    return is_exact || std::isnan(number);
  } else if (value.is_none()) {
    id = IdView();
    return true;
  } else if (!PyBool_Check(object) && PyIndex_Check(object)) {
    if (const auto number = py::reinterpret_steal<py::object>(PyNumber_Index(object)))
      if (PyLong_CheckExact(number.ptr())) return try_read_scalar_id(number, id);
  }
  PyErr_Clear();
  return false;
}

// An object that is not a scalar id goes through `encode_location`. Its result replaces `value`,
// which keeps the id's text alive: a scalar id or, for a GPS fix, (H3 cell, cell centre, fix).
inline LocationRecord read_location(py::object& value, py::handle encode_location) {
  LocationRecord record;
  if (try_read_scalar_id(value, record.id)) return record;
  if (encode_location) {
    const py::object original = std::exchange(value, encode_location(value));
    if (try_read_scalar_id(value, record.id)) return record;
    if (!value.is(original)) {
      using Degrees = std::pair<double, double>;
      const auto [cell, centre, fix] = value.cast<std::tuple<std::string_view, Degrees, Degrees>>();
      return {IdView(cell), Position::from_degrees(centre.first, centre.second),
              Position::from_degrees(fix.first, fix.second)};
    }
  }
  throw_invalid_argument(format_for_error(value),
                         " is not an id; expected a string or an integer of up to 64 bits");
}

inline IdView read_id(py::object& value, py::handle encode_location = {}) {
  IdView id;
  return try_read_scalar_id(value, id) ? id : read_location(value, encode_location).id;
}

inline py::object to_python(const IdView& view) {
  if (view.key.is_none()) return py::none();
  if (view.is_string) return py::str(view.to_string());
  if (view.key.get_kind() == IdKey::kNegative) return py::int_(static_cast<int64_t>(view.key.low));
  return py::int_(view.key.low);
}

// Calls function(), and rethrows a ValueError from a Python callback as an Error.
template <class Function>
[[gnu::always_inline]] inline auto translate_value_errors(Function function) {
  try {
    return function();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    throw_invalid_argument(std::string(py::str(error.value())));
  }
}

// Calls function(), and prefixes an error's message with its batch index, as in "window 3: ".
template <class Function>
void prefix_errors(const char* item_name, size_t index, Function function) {
  try {
    translate_value_errors(function);
  } catch (const Error& error) {
    throw_error(error.kind, item_name, " ", index, ": ", error.what());
  }
}

}  // namespace nextloc
