// The table of compute kernels. kernels.cpp defines one table per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nextloc {

// Every float row is padded to a multiple of this, the lane count of the widest vector.
constexpr int kFloatPadding = 16;

// The type of a matrix's weights. An integer matrix takes quantized states, as written by
// `apply_tanh`, as its input.
enum Precision { kFloat32, kInt8, kInt4 };
constexpr int kPrecisionCount = 3;
constexpr int kWeightBits[kPrecisionCount] = {32, 8, 4};

// Weights are packed in 4-byte words: one float, four int8 or eight int4. In an int4 word the low
// nibbles hold the first four weights, and each weight is stored plus kInt4Offset.
constexpr int kWordBytes = 4, kInt4Offset = 8;
// A row of integer weights is padded to a multiple of this many inputs.
constexpr int kIntegerPadding = 8;

// A row of int8 weights is bounded if 16-bit lanes can sum its products with unsigned states. In
// each block of kBoundedBlockSize inputs, one lane has the first two of every four inputs, and one
// the other two. A lane's positive weights must sum to at most kMaxLaneSum, and so must the
// magnitudes of its negative weights: 255 * 128 < 2^15.
constexpr int kBoundedBlockSize = 16, kMaxLaneSum = 128;

constexpr int kSparseDepth = 32;  // the bits of a mask

// output[r] = input[r] x weights + bias (+ addend[r]), for each row r.
//
// Weights are packed in panels of Kernels::panel_width columns (the last may be narrower). A panel
// has shape (words, columns), so a tile reads memory sequentially.
struct GemmArgs {
  const void* input;
  size_t input_stride;  // in elements
  const void* weights;
  const float* bias;            // (column_count)
  const float* scale;           // (column_count) integers only: dequantizes the accumulators
  const int32_t* compensation;  // (column_count) integers only: cancels KernelSet::state_offset
  const float* addend;          // floats only: null, or the shape of `output`, which it may alias
  float* output;                // (row_count, column_count)
  int row_count, depth, column_count;
  bool reverse_panels;  // start with the last panel, which a forward pass leaves in the cache
  // Floats only: each input row has kSparseDepth values >= 0. A tile skips the columns in which all
  // its rows are 0, which changes no sum. That saves 6% of a query on 192 timed steps.
  bool is_sparse;
};

// states[r] = tanh(input_sums[r] + recurrent_sums[parents[r]]), for each row r. With integer
// weights a state is quantized to a byte: round(127 tanh) + KernelSet::state_offset.
struct ActivationArgs {
  const float* input_sums;      // (row_count, column_count)
  const float* recurrent_sums;  // (any, column_count), or null at the first step
  const int32_t* parents;       // (row_count)
  void* states;                 // (row_count, column_count)
  int row_count, column_count;
};

// All steps of one integer layer for a single window.
struct RecurrenceArgs {
  // The recurrent product. `input` is the first step's states and `output` is its input sums; later
  // steps follow with a stride of column_count.
  GemmArgs gemm;
  int step_count;
  int8_t* states;         // a mutable alias of gemm.input
  int32_t* partial_sums;  // (column_count) scratch space for the next step's accumulators
};

// The kernels for weights of one precision.
struct KernelSet {
  int state_offset;  // 128 if the instruction set needs unsigned states, otherwise 0
  void (*multiply_matrices)(const GemmArgs&);
  void (*apply_tanh)(const ActivationArgs&);
  void (*run_recurrence)(const RecurrenceArgs&);  // null for floats
};

// A run of consecutive steps at one location. It covers the ages from `age` up to, but excluding,
// the age of the next older visit.
struct Visit {
  int32_t candidate, age;
};

// One history step's candidate, and the attention table rows whose product is the step's weight.
constexpr int kAttentionFactorCount = 5, kAttentionHeadCount = 16;
struct AttentionIndices {
  int16_t candidate;
  uint8_t rows[kAttentionFactorCount + 1];  // the last element is padding
};

// scores[c] = relu(hidden[c]) . weights + embedding[min(codes[c], unknown_code)] . query
struct ScoringArgs {
  const float *hidden, *weights;
  int hidden_size;
  const float *embedding, *query;
  int embedding_stride;
  const int32_t* codes;
  int32_t unknown_code;
  int candidate_count;
  float* scores;
};

struct Kernels {
  const char* name;
  int panel_width;
  KernelSet by_precision[kPrecisionCount];
  KernelSet bounded_int8;  // a faster path if every row is bounded; null pointers if there is none

  // For each visit, hidden[candidate] += age_sums[next visit's age] - age_sums[age]. Both arrays
  // have hidden_size columns.
  void (*add_age_vectors)(const float* age_sums, const Visit* visits, int visit_count,
                          int hidden_size, float* hidden);
  // table: (rows, kAttentionHeadCount). output: (candidate_count, 2, kAttentionHeadCount), which
  // holds approx_log2p1 of each candidate's summed weights, then their fraction of the total.
  void (*compute_attention)(const float* table, const AttentionIndices* steps, int step_count,
                            int candidate_count, float* output);
  void (*score_candidates)(const ScoringArgs&);

  // Replaces each value x by exp(x - maximum). Returns the sum of the results.
  float (*exponentiate_logits)(float* values, int count);
  // Writes the indices of the k largest positive values in descending order of value, with ties
  // broken by the lower index. Returns the number of indices written.
  int (*top_k)(const float* values, int count, int k, int32_t* indices);
};

}  // namespace nextloc
