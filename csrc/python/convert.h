// Conversions of arrays and named tuples, which all binding files share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "model/training_batch.h"

namespace nextloc {

namespace py = pybind11;
using namespace py::literals;

// Contiguous, aligned and in native byte order: pybind11 copies any array that is not.
template <class T>
using Array = py::array_t<T, int{py::array::c_style} | py::detail::npy_api::NPY_ARRAY_ALIGNED_>;
template <class T>
using OptionalArray = std::optional<Array<T>>;

template <class T>
std::span<const T> to_span(const Array<T>& array) {
  return {array.data(), static_cast<size_t>(array.size())};
}

// None gives a null span.
template <class T>
std::span<const T> to_span(const OptionalArray<T>& array) {
  return array ? to_span(*array) : std::span<const T>();
}

template <class T>
Array<T> allocate_matrix(size_t row_count, size_t column_count) {
  return Array<T>({static_cast<py::ssize_t>(row_count), static_cast<py::ssize_t>(column_count)});
}

// Transfers the vector's memory to a numpy array without copying it.
template <class T>
Array<T> move_to_array(std::vector<T>& values) {
  auto owned = std::make_unique<std::vector<T>>(std::move(values));
  const py::capsule base(owned.get(),
                         [](void* vector) { delete static_cast<std::vector<T>*>(vector); });
  const std::vector<T>& vector = *owned.release();
  return Array<T>(static_cast<py::ssize_t>(vector.size()), vector.data(), base);
}

// A Python named tuple type. Unlike py::class_, it needs no template instantiation per field.
class NamedTupleType {
 public:
  // The strings must have static storage duration.
  void define(py::module_& module, const char* name, std::initializer_list<const char*> fields);
  py::object create(std::initializer_list<py::handle> values) const;

 private:
  PyTypeObject* type_ = nullptr;  // never released
};

// CodedWindows with references to the numpy arrays that it views.
struct BoundWindows {
  CodedWindows view;
  py::tuple arrays;
};

[[gnu::cold]] void bind_model(py::module_& module);
[[gnu::cold]] void bind_model_file(py::module_& module);
[[gnu::cold]] void bind_tracker(py::module_& module);
[[gnu::cold]] void bind_training(py::module_& module);

}  // namespace nextloc
