// Defines one table of kernels. Both builds compile this file once per line of
// instruction_sets.txt, with NEXTLOC_ISA as the namespace. It must use no library templates: the
// linker keeps one instantiation of each, which might contain instructions that the CPU lacks.
#include "math/kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(NEXTLOC_NEON)
#include <arm_neon.h>
#endif

// Unless every loop over a tile is unrolled, GCC spills the accumulators, which halves the speed.
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
#define STRINGIFY(token) #token
#define EXPAND_AND_STRINGIFY(macro) STRINGIFY(macro)

namespace nextloc::NEXTLOC_ISA {
namespace {

#if defined(__AVX512VNNI__)
#include "simd/avx512.h"
#elif defined(__AVX2__)
#include "simd/avx2.h"
#elif defined(NEXTLOC_NEON)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

// Each header depends on the preceding ones.
// clang-format off
#include "math/ops/gemm.h"
#include "math/ops/activations.h"
#include "math/ops/rnn.h"
// clang-format on

void add_age_vectors(const float* age_sums, const Visit* visits, int visit_count, int hidden_size,
                     float* hidden) {
  for (int v = 0; v < visit_count; ++v) {
    float* row = hidden + visits[v].candidate * hidden_size;
    const float* begin_sum = age_sums + visits[v].age * hidden_size;
    const float* end_sum = age_sums + visits[v + 1].age * hidden_size;
    for (int i = 0; i < hidden_size; i += kLanes)
      store(row + i, load(row + i) + (load(end_sum + i) - load(begin_sum + i)));
  }
}

void compute_attention(const float* table, const AttentionIndices* steps, int step_count,
                       int candidate_count, float* output) {
  constexpr int kVectors = kAttentionHeadCount / kLanes;
  const auto get_sums = [output](size_t candidate, int v) {
    return output + 2 * kAttentionHeadCount * candidate + v * kLanes;
  };
  for (int c = 0; c < candidate_count; ++c) {
    UNROLL for (int v = 0; v < kVectors; ++v) store(get_sums(c, v), Floats{});
  }
  Floats totals[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) totals[v] = splat(1e-6f);  // avoids 0 / 0
  for (const AttentionIndices* step = steps; step < steps + step_count; ++step) {
    const size_t candidate = step->candidate;
    Floats weights[kVectors];
    UNROLL for (int factor = 0; factor < kAttentionFactorCount; ++factor) {
      const float* row = table + size_t{kAttentionHeadCount} * step->rows[factor];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        weights[v] = factor ? weights[v] * load(row + v * kLanes) : load(row + v * kLanes);
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      store(get_sums(candidate, v), load(get_sums(candidate, v)) + weights[v]);
      totals[v] += weights[v];
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) totals[v] = 1.0f / totals[v];
  for (int c = 0; c < candidate_count; ++c) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats sum = load(get_sums(c, v));
      const Ints exponent = (Ints)(sum + 1.0f) - (127 << 23);  // as in approx_log2p1
      store(get_sums(c, v), __builtin_convertvector(exponent, Floats) * (0x1p-23f / 3));
      store(get_sums(c, v) + kAttentionHeadCount, sum * totals[v]);
    }
  }
}

void score_candidates(const ScoringArgs& caller_args) {
  const ScoringArgs args = caller_args;  // a copy that the stores cannot alias
  for (int c = 0; c < args.candidate_count; ++c) {
    const size_t code = args.codes[c] < args.unknown_code ? args.codes[c] : args.unknown_code;
    const float* hidden = args.hidden + c * args.hidden_size;
    const float* embedding = args.embedding + code * args.embedding_stride;
    Floats sum{};
    for (int i = 0; i < args.embedding_stride; i += kLanes)
      sum = multiply_add(load(embedding + i), load(args.query + i), sum);
    for (int i = 0; i < args.hidden_size; i += kLanes)
      sum = multiply_add(max(load(hidden + i), Floats{}), load(args.weights + i), sum);
    args.scores[c] = reduce_lanes<add_vectors>(sum);
  }
}

// Four independent dependency chains hide the latency of the comparisons.
inline Floats compute_lane_maxima(const float* values, int count) {
  Floats maxima[4] = {load(values), load(values), load(values), load(values)};
  int i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    UNROLL for (int j = 0; j < 4; ++j) maxima[j] = max(maxima[j], load(values + i + j * kLanes));
  }
  for (; i < count; i += kLanes) maxima[0] = max(maxima[0], load(values + i));
  return max(max(maxima[0], maxima[1]), max(maxima[2], maxima[3]));
}

template <int kCount>
INLINE void exponentiate_block(float* values, float max_value, Floats& sum) {
  Floats block[kCount];
  UNROLL for (int i = 0; i < kCount; ++i) block[i] = load(values + i * kLanes) - max_value;
  exponentiate_vectors(block);
  UNROLL for (int i = 0; i < kCount; ++i) {
    store(values + i * kLanes, block[i]);
    sum += block[i];
  }
}

float exponentiate_logits(float* values, int count) {
  constexpr int kChunkSize = 2048;  // a float sum of more terms would lose the small ones
  const float max_value = reduce_lanes<max>(compute_lane_maxima(values, count));
  double total = 0;
  for (int begin = 0; begin < count; begin += kChunkSize) {
    const int end = count - begin < kChunkSize ? count : begin + kChunkSize;
    Floats sum{};
    int i = begin;
    for (; i + 4 * kLanes <= end; i += 4 * kLanes)
      exponentiate_block<4>(values + i, max_value, sum);
    for (; i < end; i += kLanes) exponentiate_block<1>(values + i, max_value, sum);
    total += reduce_lanes<add_vectors>(sum);
  }
  return static_cast<float>(total);
}

int select_top_k(const float* values, int count, int k, int32_t* indices) {
  // At least k values reach the k-th largest lane maximum, so smaller values can be skipped. The
  // threshold is slightly below that maximum, because the comparison with it is strict.
  float threshold = 0;
  if (k <= kLanes) {
    const Floats maxima = compute_lane_maxima(values, count);
    Ints ranks{};  // per lane, the number of maxima that are >= its own; a true comparison is -1
    UNROLL for (int i = 0; i < kLanes; ++i) ranks -= splat(maxima[i]) >= maxima;
    threshold = reduce_lanes<max>(ranks >= k ? maxima : Floats{}) * 0.999f;
  }
  int result_count = 0;
  for (int i = 0; i < count; i += kLanes) {
    for (unsigned mask = mask_greater(load(values + i), threshold); mask; mask &= mask - 1) {
      const int index = i + __builtin_ctz(mask);
      if (!(values[index] > threshold)) continue;
      int slot = result_count < k ? result_count++ : k - 1;
      for (; slot && values[indices[slot - 1]] < values[index]; --slot)
        indices[slot] = indices[slot - 1];
      indices[slot] = index;
      if (result_count == k) threshold = values[indices[k - 1]];
    }
  }
  return result_count;
}

template <class Dot>
constexpr KernelSet kIntegerKernels = {Dot::kStateOffset, multiply_matrices<Dot>, apply_tanh<Dot>,
                                       run_recurrence<Dot>};

#ifdef NEXTLOC_HAS_BOUNDED_INT8
constexpr KernelSet kBoundedInt8Kernels = kIntegerKernels<BoundedInt8Dot>;
#else
constexpr KernelSet kBoundedInt8Kernels = {};
#endif

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels = {EXPAND_AND_STRINGIFY(NEXTLOC_ISA),
                          kPanelWidth,
                          {{0, multiply_matrices<FloatDot>, apply_tanh<FloatDot>, nullptr},
                           kIntegerKernels<Int8Dot>,
                           kIntegerKernels<Int4Dot>},
                          kBoundedInt8Kernels,
                          add_age_vectors,
                          compute_attention,
                          score_candidates,
                          exponentiate_logits,
                          select_top_k};

}  // namespace nextloc::NEXTLOC_ISA
