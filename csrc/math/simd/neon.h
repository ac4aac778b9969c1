// 64-bit Arm, with or without the dot product instruction.
#pragma once

constexpr int kLanes = 4, kFloatRows = 4, kTileVectors = 4;
#include "vectors.h"

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats max(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
inline Floats min(Floats a, Floats b) { return vminnmq_f32(a, b); }
inline unsigned mask_greater(Floats v, float threshold) {
  return vaddvq_s32((v > threshold) & Ints{1, 2, 4, 8});
}

inline void store_bytes(Ints v, int8_t* output) {
  const int16x4_t shorts = vmovn_s32(v);
  store(output, vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(shorts, shorts)), 0));
}

// The Cortex-A53 and A55 are in-order cores, which stall on an operand that is not ready. The loops
// below are therefore scheduled by hand, and volatile asm statements stop the compiler reordering
// them. Small edits change the throughput, so check each with bench/arm_loops.py.
template <class Vector>
INLINE Vector pin_order(Vector value) {
  asm volatile("" : "+w"(value));
  return value;
}

INLINE Ints load_word(const char* weights, int i) {
  return pin_order(load<Ints>(weights + i * sizeof(Ints)));
}

template <int kWordCount>
INLINE void load_words(const char* weights, Ints (&words)[kWordCount]) {
  UNROLL for (int i = 0; i < kWordCount; ++i) words[i] = load_word(weights, i);
}

// Writes part 0 of each word to `first`, and overwrites `words` with part 1.
template <int kVectors>
INLINE void unpack_words(Ints (&words)[kVectors], Ints (&first)[kVectors]) {
  UNROLL for (int v = 0; v < kVectors; ++v) first[v] =
      pin_order(Int4Weights::unpack_nibbles(words[v], 0));
  UNROLL for (int v = 0; v < kVectors; ++v) words[v] =
      pin_order(Int4Weights::unpack_nibbles(words[v], 1));
}

#ifdef __ARM_FEATURE_DOTPROD

struct Int8Dot : Int8Weights {
  static constexpr int kRows = 5, kUnrollFactor = 2;
};

struct Int4Dot : Int4Weights {
  static constexpr int kRows = 5, kUnrollFactor = 2;
};

// One load fetches a row's inputs for the whole group, and sdot selects each part by lane index.
template <int kPart>
INLINE Ints dot4(Ints sums, int8x8_t x, Ints w) {
  asm volatile("sdot %0.4s, %1.16b, %2.4b[%c3]" : "+w"(sums) : "w"(w), "w"(x), "i"(kPart));
  return sums;
}

template <int kRows, int kVectors>
INLINE void add_group(Int8Dot, Ints (&sums)[kRows][kVectors], const int8_t* input, size_t stride,
                      const char* weights) {
  int8x8_t x[kRows];
  Ints w[kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) x[r] = pin_order(vld1_s8(input + r * stride));
  load_words(weights, w);
  UNROLL for (int v = 0; v < kVectors; ++v) {
    UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] = dot4<0>(sums[r][v], x[r], w[v]);
    w[v] = load_word(weights, kVectors + v);
  }
  UNROLL for (int v = 0; v < kVectors; ++v) {
    UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] = dot4<1>(sums[r][v], x[r], w[v]);
  }
}

template <int kRows, int kVectors>
INLINE void add_group(Int4Dot, Ints (&sums)[kRows][kVectors], const int8_t* input, size_t stride,
                      const char* weights) {
  Ints first[kVectors], second[kVectors];
  load_words(weights, second);
  int8x8_t next = pin_order(vld1_s8(input));
  unpack_words(second, first);
  UNROLL for (int r = 0; r < kRows; ++r) {
    const int8x8_t x = next;
    UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = dot4<0>(sums[r][v], x, first[v]);
    if (r + 1 < kRows) next = pin_order(vld1_s8(input + (r + 1) * stride));
    UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = dot4<1>(sums[r][v], x, second[v]);
  }
}

#else

// Byte products are 16 bits wide, so two columns fill one vector and four columns need a pair.
template <class Vector>
struct VectorPair {
  Vector low, high;
};

// Broadcasts the inputs into x[part][row], and calls load_weights(i) for i in [0, kLoadCount). A
// broadcast needs its address in a register, so the addresses are computed between those loads.
template <int kLoadCount, int kRows, class LoadWeights>
INLINE void load_inputs(const int8_t* input, size_t stride, Ints (&x)[2][kRows],
                        LoadWeights load_weights) {
  const int8_t* addresses[2 * kRows];
  UNROLL for (int i = 0; i < 2 * kRows + kLoadCount; ++i) {
    if (i < kLoadCount) load_weights(i);
    if (i >= 2 * kRows) continue;
    addresses[i] = input + i % kRows * stride + i / kRows * 4;
    asm volatile("" : "+r"(addresses[i]));
  }
  UNROLL for (int i = 0; i < 2 * kRows; ++i) {
    const auto& part_inputs = *reinterpret_cast<const int8_t (*)[4]>(addresses[i]);
    Ints lanes;
    asm volatile("ld1r {%0.4s}, %1" : "=w"(lanes) : "Q"(part_inputs));
    x[i / kRows][i % kRows] = lanes;
  }
}

struct Int8Dot : Int8Weights {
  using Partial = VectorPair<Ints>;
  static constexpr int kRows = 2, kUnrollFactor = 4, kMaxPartialGroups = kUnboundedDepth;
  static Partial make_partial() { return {Ints{}, Ints{}}; }
  static Ints widen_partial(Partial sums) { return vpaddq_s32(sums.low, sums.high); }
};

// Widens once per two products, whose sum fits in int16: 2 * 127 * 127 < 2^15.
template <int kRows, int kVectors>
INLINE void add_group(Int8Dot, VectorPair<Ints> (&sums)[kRows][kVectors], const int8_t* input,
                      size_t stride, const char* weights) {
  // The registers can hold the products of four vectors at once.
  constexpr int kBlockVectors = kRows * kVectors <= 4 ? kVectors : kVectors % 2 ? 1 : 2;
  constexpr int kProductCount = kBlockVectors * kRows;
  Ints x[2][kRows];
  UNROLL for (int first = 0; first < kVectors; first += kBlockVectors) {
    int8x16_t w[2][kBlockVectors];
    const auto load_weights = [&](int i) ALWAYS_INLINE {
      const int part = i / kBlockVectors, v = i % kBlockVectors;
      w[part][v] = (int8x16_t)load_word(weights, part * kVectors + first + v);
    };
    if (first == 0) {
      load_inputs<2 * kBlockVectors>(input, stride, x, load_weights);
    } else {
      UNROLL for (int i = 0; i < 2 * kBlockVectors; ++i) load_weights(i);
    }
    Shorts low[kProductCount], high[kProductCount];
    UNROLL for (int i = 0; i < kProductCount; ++i) {
      const int8x16_t a = (int8x16_t)x[0][i % kRows], b = w[0][i / kRows];
      low[i] = pin_order(vmull_s8(vget_low_s8(a), vget_low_s8(b)));
      high[i] = pin_order(vmull_high_s8(a, b));
    }
    UNROLL for (int i = 0; i < kProductCount; ++i) {
      const int8x16_t a = (int8x16_t)x[1][i % kRows], b = w[1][i / kRows];
      low[i] = pin_order(vmlal_s8(low[i], vget_low_s8(a), vget_low_s8(b)));
      high[i] = pin_order(vmlal_high_s8(high[i], a, b));
    }
    UNROLL for (int i = 0; i < kProductCount; ++i) {
      VectorPair<Ints>& sum = sums[i % kRows][first + i / kRows];
      sum = {pin_order(vpadalq_s16(sum.low, low[i])), pin_order(vpadalq_s16(sum.high, high[i]))};
    }
  }
}

struct Int4Dot : Int4Weights {
  using Partial = VectorPair<Shorts>;
  static constexpr int kRows = 2, kUnrollFactor = 8;
  // 2 products per lane and group: 16 * 15 * 127 < 2^15
  static constexpr int kMaxPartialGroups = 8;
  static Partial make_partial() { return {pin_order(Shorts{}), pin_order(Shorts{})}; }
  static Ints widen_partial(Partial sums) {
    return vpaddq_s32(vpaddlq_s16(sums.low), vpaddlq_s16(sums.high));
  }
};

// Uses locals, because GCC spills struct members that an asm statement writes directly.
INLINE void multiply_accumulate(VectorPair<Shorts>& sums, Ints input, Ints w) {
  Shorts low = sums.low, high = sums.high;
  asm volatile("smlal %0.8h, %2.8b, %3.8b \n smlal2 %1.8h, %2.16b, %3.16b"
               : "+&w"(low), "+w"(high)
               : "w"(input), "w"(w));
  sums = {low, high};
}

template <int kRows, int kVectors>
INLINE void add_group(Int4Dot, VectorPair<Shorts> (&sums)[kRows][kVectors], const int8_t* input,
                      size_t stride, const char* weights) {
  Ints x[2][kRows], w[2][kVectors];
  load_inputs<kVectors>(input, stride, x,
                        [&](int v) ALWAYS_INLINE { w[1][v] = load_word(weights, v); });
  unpack_words(w[1], w[0]);
  UNROLL for (int part = 0; part < 2; ++part) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      UNROLL for (int r = 0; r < kRows; ++r)
          multiply_accumulate(sums[r][v], x[part][r], w[part][v]);
    }
  }
}

#endif
