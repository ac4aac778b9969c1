#include "model/weights.h"

#include <algorithm>
#include <cmath>

#include "config/tensor_names.h"

namespace nextloc {
namespace {

// A matrix is read in chunks of about this size, so that memory never holds two copies of it.
constexpr size_t kMatrixChunkBytes = 1 << 16;
// Far above any trained weight, yet small enough that no sum of products overflows a float.
constexpr float kMaxWeight = 1e6f;

// IEEE binary16 has a sign, 5 exponent bits and 10 fraction bits. Infinity is decoded as NaN,
// which check_range rejects.
float decode_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  if (exponent == 31) return NAN;
  const float magnitude = exponent ? std::ldexp(1024.0f + fraction, exponent - 25)
                                   : std::ldexp(static_cast<float>(fraction), -24);
  return bits >> 15 ? -magnitude : magnitude;
}

}  // namespace

[[gnu::cold]] Weights::Weights(const NpzArchive& archive, const ModelConfig& config,
                               const Kernels& kernels)
    : kernels_(kernels) {
  for (const auto& [name, type] : config.get_tensor_specs()) {
    Tensor& tensor = tensors_[name];
    tensor.type = type;
    if (name.ends_with(tensors::kWeightSuffix)) continue;  // loaded below, after its bias and scale
    NpzArchive::MemberReader reader = archive.open_array(name, type);
    tensor.bytes.resize(static_cast<size_t>(reader.get_remaining_bytes()));
    reader.read(tensor.bytes.data(), tensor.bytes.size());
    if (type.dtype == "<f4") check_range(name, get_array<float>(name), kMaxWeight);
  }
  bool is_bounded = true;
  for (auto& [name, tensor] : tensors_) {
    if (!name.ends_with(tensors::kWeightSuffix)) continue;
    tensor.matrix = load_matrix(archive, name, config);
    is_bounded &= tensor.matrix->is_bounded() || tensor.matrix->get_precision() == kFloat32;
  }
  for (auto& [name, tensor] : tensors_)
    if (tensor.matrix) tensor.matrix->select_kernel_set(is_bounded && tensor.matrix->is_bounded());
}

// Not inlined into the cold constructor, where its loops would be compiled for size.
[[gnu::noinline, gnu::hot]] std::unique_ptr<Matrix> Weights::load_matrix(
    const NpzArchive& archive, const std::string& name, const ModelConfig& config) const {
  const ArrayType& type = get_type(name);
  NpzArchive::MemberReader reader = archive.open_array(name, type);
  const std::string layer_name = name.substr(0, name.rfind(tensors::kWeightSuffix));
  const std::span<const float> bias = get_array<float>(layer_name + tensors::kBiasSuffix);
  const std::span<const float> scale = get_array<float>(layer_name + tensors::kScaleSuffix);
  // Only quantized matrices have scales, and their input is always an RNN state.
  const Precision precision = scale.empty() ? kFloat32 : config.precision;
  const int output_size = static_cast<int>(type.shape[0]);
  const int input_size = scale.empty() ? static_cast<int>(type.shape[1]) : config.hidden_size;
  auto matrix =
      std::make_unique<Matrix>(kernels_, output_size, input_size, precision,
                               layer_name == tensors::kProjectionLayer ? kMaskedLogit : 0);

  const size_t row_bytes = matrix->get_row_bytes(),
               max_chunk_rows = kMatrixChunkBytes / row_bytes + 1;
  const AlignedBuffer<int8_t> chunk(max_chunk_rows * row_bytes);
  for (int row = 0; row < output_size;) {
    const size_t chunk_rows = std::min<size_t>(max_chunk_rows, output_size - row);
    const size_t value_count = chunk_rows * input_size;
    reader.read(chunk.get(), chunk_rows * row_bytes);
    if (precision == kInt8) check_range<int8_t>(name, {chunk.get(), value_count}, 127);
    if (precision == kFloat32)
      check_range(name, {reinterpret_cast<const float*>(chunk.get()), value_count}, kMaxWeight);
    for (size_t i = 0; i < chunk_rows; ++i, ++row)
      matrix->set_row(row, chunk.get() + i * row_bytes, bias.empty() ? 0 : bias[row],
                      scale.empty() ? 0 : scale[row]);
  }
  return matrix;
}

std::span<const char> Weights::get_bytes(const std::string& name) const {
  const auto iterator = tensors_.find(name);
  if (iterator == tensors_.end()) return {};
  return iterator->second.bytes;
}

const Matrix& Weights::get_matrix(const std::string& layer_name) const {
  return *tensors_.at(layer_name + tensors::kWeightSuffix).matrix;
}

const Matrix* Weights::find_matrix(const std::string& layer_name) const {
  const auto iterator = tensors_.find(layer_name + tensors::kWeightSuffix);
  return iterator == tensors_.end() ? nullptr : iterator->second.matrix.get();
}

AlignedBuffer<float> Weights::decode_float_rows(const std::string& name, size_t stride) const {
  const ArrayType& type = get_type(name);
  const char* data = get_bytes(name).data();
  AlignedBuffer<float> rows(type.shape[0] * stride);
  const size_t row_count = type.shape[0], row_size = type.shape[1];
  const bool is_float16 = type.dtype == "<f2";
  for (size_t row = 0; row < row_count; ++row) {
    float* output = rows.get() + row * stride;
    if (is_float16) {
      const uint16_t* input = reinterpret_cast<const uint16_t*>(data) + row * row_size;
      std::transform(input, input + row_size, output, decode_float16);
      check_range(name, {output, row_size}, kMaxWeight);
    } else {
      std::copy_n(reinterpret_cast<const float*>(data) + row * row_size, row_size, output);
    }
    std::fill(output + row_size, output + stride, 0.0f);
  }
  return rows;
}

void Weights::copy_tensor(const std::string& name, char* output) const {
  const auto& [type, bytes, matrix] = tensors_.at(name);
  std::ranges::copy(bytes, output);
  for (int row = 0; matrix && row < matrix->get_output_size(); ++row)
    matrix->get_row(row, output + row * matrix->get_row_bytes());
}

}  // namespace nextloc
