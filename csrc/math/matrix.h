// A linear layer's weights, packed at load time in the layout that the kernels read.
#pragma once

#include "base/memory.h"
#include "math/kernels.h"

namespace nextloc {

// The size of one output's weights in a model file. An int4 row is padded to whole words.
constexpr size_t compute_row_bytes(Precision precision, int input_size) {
  const size_t count = precision == kInt4 ? round_up(input_size, kIntegerPadding) : input_size;
  return count * kWeightBits[precision] / 8;
}

class Matrix {
 public:
  // The weights start as zeros. Output columns from output_size on evaluate to `padding_value`.
  Matrix(const Kernels& kernels, int output_size, int input_size, Precision precision,
         float padding_value = 0);

  // Packs one output's get_row_bytes() bytes of weights. Integer weights are in units of `scale`,
  // and an int8 weight must not be -128.
  void set_row(int row, const void* weights, float bias, float scale);
  void get_row(int row, void* weights) const;

  // Selects the kernels, after the last set_row. Matrices that read the same states must get the
  // same argument, which may be true only if is_bounded() holds for all of them.
  void select_kernel_set(bool uses_bounded_kernels);
  // Whether every row is bounded int8, and the instruction set has a path for that.
  bool is_bounded() const { return is_bounded_; }

  const KernelSet& get_kernel_set() const { return *kernel_set_; }
  Precision get_precision() const { return precision_; }
  int get_output_size() const { return output_size_; }
  int get_input_size() const { return input_size_; }
  int get_padded_output_size() const { return round_up(output_size_, kFloatPadding); }
  int get_padded_input_size() const {
    return precision_ == kFloat32 ? input_size_ : round_up(input_size_, kIntegerPadding);
  }
  size_t get_row_bytes() const { return compute_row_bytes(precision_, input_size_); }
  size_t get_packed_bytes() const { return get_padded_row_bytes() * get_padded_output_size(); }

  // output = input x weights + bias. The input is floats or, for integer weights, quantized states
  // whose padding up to get_padded_input_size() represents 0.
  void multiply(const void* input, size_t input_stride, int row_count, float* output) const {
    run_gemm(make_gemm_args(input, input_stride, row_count, output));
  }
  // The two halves of multiply(), for callers that set other fields of GemmArgs.
  GemmArgs make_gemm_args(const void* input, size_t input_stride, int row_count,
                          float* output) const {
    return {.input = input,
            .input_stride = input_stride,
            .weights = packed_weights_.get(),
            .bias = bias_.get(),
            .scale = scale_.get(),
            .compensation = compensation_.get(),
            .addend = nullptr,
            .output = output,
            .row_count = row_count,
            .depth = get_padded_input_size(),
            .column_count = get_padded_output_size(),
            .reverse_panels = false,
            .is_sparse = false};
  }
  void run_gemm(const GemmArgs& args) const { get_kernel_set().multiply_matrices(args); }

 private:
  // Calls copy_word(byte offset in the row, packed word, byte count) for each word of a row.
  template <class CopyWord>
  void for_each_word(int row, CopyWord copy_word) const;

  size_t get_padded_row_bytes() const {
    return compute_row_bytes(precision_, get_padded_input_size());
  }

  const Kernels* kernels_;
  const KernelSet* kernel_set_ = nullptr;
  int output_size_, input_size_;
  Precision precision_;
  bool is_bounded_;
  AlignedBuffer<char> packed_weights_;
  AlignedBuffer<float> bias_, scale_;    // (padded output size)
  AlignedBuffer<int32_t> compensation_;  // (padded output size)
};

}  // namespace nextloc
