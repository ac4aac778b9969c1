#include "math/matrix.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>

namespace nextloc {
namespace {

bool is_row_bounded(const int8_t* weights, int size) {
  for (int begin = 0; begin < size; begin += kBoundedBlockSize) {
    int8_t block[kBoundedBlockSize] = {};
    std::memcpy(block, weights + begin, std::min(size - begin, kBoundedBlockSize));
    for (int lane = 0; lane < 2; ++lane) {
      int sum = 0, magnitude_sum = 0;
      for (int i = 2 * lane; i < kBoundedBlockSize; i += 4) {
        sum += block[i] + block[i + 1];
        magnitude_sum += std::abs(block[i]) + std::abs(block[i + 1]);
      }
      // The left side is twice the larger of the positive and the negative weights' sums.
      if (magnitude_sum + std::abs(sum) > 2 * kMaxLaneSum) return false;
    }
  }
  return true;
}

}  // namespace

Matrix::Matrix(const Kernels& kernels, int output_size, int input_size, Precision precision,
               float padding_value)
    : kernels_(&kernels),
      output_size_(output_size),
      input_size_(input_size),
      precision_(precision),
      is_bounded_(precision == kInt8 && kernels.bounded_int8.multiply_matrices),
      packed_weights_(uint64_t{get_padded_row_bytes()} * get_padded_output_size()),
      bias_(get_padded_output_size()),
      scale_(get_padded_output_size()),
      compensation_(get_padded_output_size()) {
  std::memset(packed_weights_.get(), 0, get_packed_bytes());
  std::fill_n(bias_.get(), get_padded_output_size(), padding_value);
  std::fill_n(scale_.get(), get_padded_output_size(), 0.0f);
  std::fill_n(compensation_.get(), get_padded_output_size(), 0);
}

template <class CopyWord>
void Matrix::for_each_word(int row, CopyWord copy_word) const {
  // The row is one column of a panel, so its words are `width` words apart.
  const int panel_begin = row - row % kernels_->panel_width;
  const size_t width = std::min(kernels_->panel_width, get_padded_output_size() - panel_begin);
  char* column = packed_weights_.get() + panel_begin * get_padded_row_bytes() +
                 (row - panel_begin) * kWordBytes;
  const size_t size = get_row_bytes();
  size_t offset = 0;
  for (; offset + kWordBytes <= size; offset += kWordBytes)
    copy_word(offset, column + offset * width, kWordBytes);
  if (offset < size) copy_word(offset, column + offset * width, size - offset);
}

void Matrix::set_row(int row, const void* weights, float bias, float scale) {
  const int8_t* source = static_cast<const int8_t*>(weights);
  for_each_word(row, [source](size_t offset, char* packed_word, size_t size) {
    std::memcpy(packed_word, source + offset, size);
  });
  bias_.get()[row] = bias;
  scale_.get()[row] = scale / 127;  // a quantized state of 127 represents 1
  is_bounded_ = is_bounded_ && is_row_bounded(source, input_size_);
  if (is_bounded_ || kernels_->by_precision[precision_].state_offset)
    compensation_.get()[row] = std::accumulate(source, source + input_size_, 0);
}

void Matrix::select_kernel_set(bool uses_bounded_kernels) {
  kernel_set_ =
      uses_bounded_kernels ? &kernels_->bounded_int8 : &kernels_->by_precision[precision_];
  for (int32_t& weight_sum : std::span(compensation_.get(), output_size_))
    weight_sum *= -kernel_set_->state_offset;
}

void Matrix::get_row(int row, void* weights) const {
  for_each_word(row, [weights](size_t offset, const char* packed_word, size_t size) {
    std::memcpy(static_cast<char*>(weights) + offset, packed_word, size);
  });
}

}  // namespace nextloc
