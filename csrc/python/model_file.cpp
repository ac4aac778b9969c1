// Binds _kernel.ModelFile, the result of the loader, and the tensor specs of a header.
#include "python/bound_model.h"  // first: Python.h must precede every standard header

#include <cerrno>

namespace nextloc {
namespace {

std::shared_ptr<Model> open_path(const py::bytes& path, std::string_view isa) {
  try {
    return std::make_shared<Model>(ByteSource::from_file(path), path, isa);
  } catch (const Error& error) {
    if (error.kind != Error::kCannotRead) throw;
    errno = error.system_error;
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, std::string(path).c_str());
    throw py::error_already_set();
  }
}

// `name` is for error messages.
std::shared_ptr<Model> open_bytes(const py::bytes& data, const py::bytes& name,
                                  std::string_view isa) {
  const std::string_view bytes = data;
  return std::make_shared<Model>(ByteSource::from_memory(bytes.data(), bytes.size()), name, isa);
}

// {name: array} for every archive member except the header.
py::dict copy_tensors(const Model& model) {
  py::dict tensors;
  for (const auto& [name, type] : model.get_config().get_tensor_specs()) {
    py::array tensor(py::dtype(type.dtype),
                     std::vector<py::ssize_t>(type.shape.begin(), type.shape.end()));
    model.copy_tensor(name, static_cast<char*>(tensor.mutable_data()));
    tensors[py::str(name)] = tensor;
  }
  return tensors;
}

// {name: (dtype, shape)} for a file with this header.
py::dict get_tensor_specs(std::string_view header) {
  py::dict specs;
  for (const auto& [name, type] : ModelConfig::parse(header).get_tensor_specs())
    specs[py::str(name)] = py::make_tuple(type.dtype, py::tuple(py::cast(type.shape)));
  return specs;
}

}  // namespace

void bind_model_file(py::module_& module) {
  py::class_<Model, std::shared_ptr<Model>>(module, "ModelFile")
      .def_static("from_path", open_path, "path"_a, "isa"_a)
      .def_static("from_bytes", open_bytes, "data"_a, "name"_a, "isa"_a)
      .def_property_readonly("header", &Model::get_header)
      .def_property_readonly("isa", [](const Model& model) { return model.get_kernels().name; })
      .def("get_locations",
           [](const Model& model) { return create_location_tuple(model.get_vocabulary()); })
      .def("copy_tensors", copy_tensors);
  module.def("get_tensor_specs", get_tensor_specs, "header"_a);
}

}  // namespace nextloc
