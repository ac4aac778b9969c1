#include "python/id_sequence.h"

#include "base/utf8.h"

namespace nextloc {
namespace {

// Whether the array can be read in place. A subclass, such as a masked array, may hide values.
bool is_directly_readable(const py::array& array) {
  const py::dtype dtype = array.dtype();
  const bool is_subclass = Py_TYPE(array.ptr()) != py::detail::npy_api::get().PyArray_Type_;
  return !is_subclass && dtype.byteorder() != '>' && std::strchr("iuSUO", dtype.kind());
}

}  // namespace

IdView IdSequence::read_any_id(py::ssize_t index) const {
  if (dtype_kind_ == 'i')
    return IdView(load_integer<int8_t, int16_t, int32_t, int64_t>(get_address(index)));
  if (dtype_kind_ == 'u')
    return IdView(load_integer<uint8_t, uint16_t, uint32_t, uint64_t>(get_address(index)));
  if (dtype_kind_ == 'S') return IdView(read_utf8(get_address(index)));
  if (dtype_kind_ == 'U')
    if (const auto text = try_read_ascii(get_address(index))) return IdView(*text);
  current_item_ = get_item(index);
  return read_id(current_item_, converters_.encode_location);
}

std::string_view IdSequence::read_utf8(const char* address) const {
  std::string_view text(address, item_size_);
  while (!text.empty() && !text.back()) text.remove_suffix(1);
  check_argument(is_utf8(text), "an id in an array of bytes is not UTF-8; decode the array first");
  return text;
}

std::optional<std::string_view> IdSequence::try_read_ascii(const char* address) const {
  constexpr char32_t kMaxAscii = 127;
  const auto get_code_point = [&](size_t i) {
    return load_unaligned<char32_t>(address + i * sizeof(char32_t));
  };
  size_t length = item_size_ / sizeof(char32_t);
  while (length && !get_code_point(length - 1)) --length;
  if (length > kMaxAsciiLength) return {};
  for (size_t i = 0; i < length; ++i) {
    if (get_code_point(i) > kMaxAscii) return {};
    ascii_buffer_[i] = static_cast<char>(get_code_point(i));
  }
  return std::string_view(ascii_buffer_, length);
}

py::object IdSequence::get_item(py::ssize_t index) const {
  if (dtype_kind_ == 'O') {
    PyObject* item = load_unaligned<PyObject*>(get_address(index));
    return py::reinterpret_borrow<py::object>(item ? item : Py_None);
  }
  if (data_) return values_.attr("item")(row_ * size_ + index);
  check_argument(index < PySequence_Fast_GET_SIZE(values_.ptr()),
                 "a list of ids changed size during the call");
  return py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(values_.ptr(), index));
}

void IdSequence::restore_truncated_ids() {
  if (size_ == original_size_) return;
  values_ = source_;
  if (data_)
    open_array(argument_name_, kUnlimited, dimensions_);
  else
    open_sequence(argument_name_, kUnlimited);
  if (dimensions_ == 2) select_row(row_);  // validates it again
}

void IdSequence::open_array(const char* argument_name, py::ssize_t max_length, int dimensions) {
  py::ssize_t skipped_count = 0;
  if (!py::isinstance<py::array>(values_) || !is_directly_readable(values_))
    std::tie(values_, skipped_count) = converters_.convert_array(values_, dimensions, max_length)
                                           .cast<std::pair<py::object, py::ssize_t>>();
  const auto array = values_.cast<py::array>();
  if (array.ndim() != dimensions || !is_directly_readable(array))
    throw_invalid_argument(argument_name, " has shape ", format_for_error(array.attr("shape")),
                           "; expected a ", dimensions, "-D array of ids");
  data_ = static_cast<const char*>(array.data());
  dtype_kind_ = array.dtype().kind();
  item_size_ = array.itemsize();
  size_ = array.shape(dimensions - 1);
  original_size_ = skipped_count + size_;
  stride_ = array.strides(dimensions - 1);
  row_count_ = array.shape(0);
  row_stride_ = array.strides(0);
}

void IdSequence::open_sequence(const char* argument_name, py::ssize_t max_length) {
  PyObject* object = values_.ptr();
  if (!PySequence_Check(object) || PyUnicode_Check(object) || PyBytes_Check(object))
    throw_invalid_argument(argument_name, " is ", format_for_error(values_),
                           "; expected a list or an array of ids");
  const py::sequence sequence = values_;
  original_size_ = py::len(sequence);
  py::list suffix = original_size_ <= max_length ? py::list(sequence) : py::list();
  if (original_size_ > max_length)  // by index, because a deque does not support slicing
    for (py::ssize_t i = original_size_ - max_length; i < original_size_; ++i)
      suffix.append(sequence[i]);
  size_ = py::len(suffix);
  values_ = std::move(suffix);
}

}  // namespace nextloc
