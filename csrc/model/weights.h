// A model file's tensors, validated and indexed by name.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "config/model_config.h"
#include "math/matrix.h"

namespace nextloc {

// The logit of a padding column or an impossible class. Its softmax probability is negligible.
constexpr float kMaskedLogit = -1e30f;

class Weights {
 public:
  // Loads every tensor in config.get_tensor_specs(). A tensor "LAYER.weight" is packed into a
  // Matrix, with "LAYER.bias" and "LAYER.scale" if those exist. The other tensors are stored
  // unchanged.
  Weights(const NpzArchive& archive, const ModelConfig& config, const Kernels& kernels);

  const Kernels& get_kernels() const { return kernels_; }
  const ArrayType& get_type(const std::string& name) const { return tensors_.at(name).type; }

  const Matrix& get_matrix(const std::string& layer_name) const;
  const Matrix* find_matrix(const std::string& layer_name) const;  // null if there is no such layer

  // T must match the tensor's dtype, or be char. Empty if there is no such tensor.
  template <class T>
  std::span<const T> get_array(const std::string& name) const {
    const std::span<const char> bytes = get_bytes(name);
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  // Converts a two-dimensional float16 or float32 tensor to float32 rows, zero-padded to `stride`.
  AlignedBuffer<float> decode_float_rows(const std::string& name, size_t stride) const;

  // Writes a tensor's data in the layout of the file, unpacking it if it is a Matrix.
  void copy_tensor(const std::string& name, char* output) const;

 private:
  struct Tensor {
    ArrayType type;
    std::vector<char> bytes;         // empty for a matrix
    std::unique_ptr<Matrix> matrix;  // null for other tensors
  };

  std::span<const char> get_bytes(const std::string& name) const;
  std::unique_ptr<Matrix> load_matrix(const NpzArchive& archive, const std::string& name,
                                      const ModelConfig& config) const;

  const Kernels& kernels_;
  std::map<std::string, Tensor> tensors_;
};

// Throws unless every value is finite and at most `max_magnitude` in absolute value.
template <class T>
void check_range(const std::string& name, std::span<const T> values, T max_magnitude) {
  int is_invalid = 0;  // an integer and no early exit, so that the loop vectorizes
  for (T value : values) is_invalid |= !(value >= -max_magnitude && value <= max_magnitude);
  check_argument(!is_invalid, name, " has a value that is not finite or is out of range; expected ",
                 -max_magnitude, " to ", max_magnitude);
}

}  // namespace nextloc
