// Reads ids from a Python sequence, or from a numpy array of any memory layout.
#pragma once

#include "python/ids.h"  // first: Python.h must precede every standard header

#include <cstring>

namespace nextloc {

// A sequence of ids or, with `dimensions` 2, the selected row of an array of ids.
class IdSequence {
 public:
  static constexpr py::ssize_t kUnlimited = PY_SSIZE_T_MAX;

  // The caller reads only the last `max_length` ids, so conversion may skip the earlier ones.
  // `argument_name` is for error messages.
  IdSequence(py::handle values, const char* argument_name, const IdConverters& converters,
             py::ssize_t max_length = kUnlimited, int dimensions = 1)
      : values_(py::reinterpret_borrow<py::object>(values)),
        source_(values_),
        argument_name_(argument_name),
        dimensions_(dimensions),
        converters_(converters) {
    if (PyList_Check(values.ptr()) || PyTuple_Check(values.ptr()))
      size_ = original_size_ = PySequence_Fast_GET_SIZE(values.ptr());
    else if (py::isinstance<py::array>(values) || py::hasattr(values, "__array__"))
      open_array(argument_name, max_length, dimensions);
    else
      open_sequence(argument_name, max_length);
  }

  size_t size() const { return size_; }
  size_t original_size() const { return original_size_; }  // including skipped ids
  void restore_truncated_ids();                            // lifts `max_length`
  void select_row(py::ssize_t row) {
    check_argument(row < row_count_, "an array of ids changed size during the call");
    row_ = row;
  }

  // The id's text is valid until the next call. The int64 case is inlined.
  IdView get_id(py::ssize_t index) const {
    const bool is_int64 = dtype_kind_ == 'i' && item_size_ == sizeof(int64_t);
    return is_int64 ? IdView(load_unaligned<int64_t>(get_address(index))) : read_any_id(index);
  }

  bool has_fixes() const { return !data_ || dtype_kind_ == 'O'; }
  LocationRecord get_record(py::ssize_t index) const {
    if (!has_fixes()) return {get_id(index)};
    current_item_ = get_item(index);
    return read_location(current_item_, converters_.encode_location);
  }

  // Calls visit(i, the IdKey at first + i) for i below `count`. Common dtypes have their own loops.
  template <class Visitor>
  void for_each_key(py::ssize_t first, int count, Visitor visit) const {
    if (dtype_kind_ == 'i' && item_size_ == sizeof(int64_t))
      return for_each_integer<int64_t>(first, count, visit);
    if (dtype_kind_ == 'i' && item_size_ == sizeof(int32_t))
      return for_each_integer<int32_t>(first, count, visit);
    for (int i = 0; i < count; ++i)
      visit(i, data_ ? get_id(first + i).key : read_list_key(first + i));
  }

 private:
  static constexpr size_t kMaxAsciiLength = 64;  // longer strings go through a Python object

  template <class T>
  static T load_unaligned(const char* address) {
    T value;
    std::memcpy(&value, address, sizeof value);
    return value;
  }

  const char* get_address(py::ssize_t index) const {
    return data_ + row_ * row_stride_ + index * stride_;
  }

  template <class Int8, class Int16, class Int32, class Int64>
  Int64 load_integer(const char* address) const {
    if (item_size_ == sizeof(Int64)) return load_unaligned<Int64>(address);
    if (item_size_ == sizeof(Int32)) return load_unaligned<Int32>(address);
    if (item_size_ == sizeof(Int16)) return load_unaligned<Int16>(address);
    return load_unaligned<Int8>(address);
  }

  template <class Integer, class Visitor>
  void for_each_integer(py::ssize_t first, int count, Visitor visit) const {
    const char* address = get_address(first);
    const py::ssize_t stride = stride_;
    for (int i = 0; i < count; ++i)
      visit(i, IdKey::from_integer(int64_t{load_unaligned<Integer>(address + i * stride)}));
  }

  // The fast path reads an int without taking a reference to it.
  IdKey read_list_key(py::ssize_t index) const {
    if (index < PySequence_Fast_GET_SIZE(values_.ptr())) {
      PyObject* item = PySequence_Fast_GET_ITEM(values_.ptr(), index);
      if (PyLong_CheckExact(item)) {
        int overflow;
        const int64_t number = PyLong_AsLongLongAndOverflow(item, &overflow);
        if (!overflow) return IdKey::from_integer(number);
      }
    }
    return read_any_id(index).key;
  }

  IdView read_any_id(py::ssize_t index) const;
  // Both strip the zeros with which numpy pads strings.
  std::string_view read_utf8(const char* address) const;
  std::optional<std::string_view> try_read_ascii(const char* address) const;  // from UCS-4

  py::object get_item(py::ssize_t index) const;
  void open_array(const char* argument_name, py::ssize_t max_length, int dimensions);
  void open_sequence(const char* argument_name, py::ssize_t max_length);

  py::object values_;  // a list, a tuple or an array
  py::object source_;  // the constructor's `values`
  const char* argument_name_;
  int dimensions_;
  const IdConverters& converters_;
  py::ssize_t size_ = 0, original_size_ = 0;

  // Set only for an array.
  const char* data_ = nullptr;
  char dtype_kind_ = 0;  // i, u, S (bytes), U (strings) or O (objects)
  size_t item_size_ = 0;
  py::ssize_t stride_ = 0, row_stride_ = 0, row_ = 0, row_count_ = 0;

  // One of these owns the text of the most recently read id.
  mutable py::object current_item_;
  mutable char ascii_buffer_[kMaxAsciiLength];
};

}  // namespace nextloc
