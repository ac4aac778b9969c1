// Vectorized exp and tanh, and horizontal reductions. Included by kernels.cpp.
#pragma once

// Adding this constant rounds a float to the nearest integer, which is left in its low bits.
constexpr float kRoundingBias = 0x1.8p23f;

// Requires x <= 80. Computes 2^n e^r with n = round(x log2(e)) and r = x - n ln(2), where ln(2) is
// split in two so that the first product is exact. For |r| <= ln(2) / 2, the Taylor series of
// degree 6 is within 2e-7 of e^r. NaN and x < -64 are treated as -64, so no result is subnormal.
// Interleaving four vectors makes a softmax 1.5 times as fast on Zen 1.
template <int kCount>
INLINE void exponentiate_vectors(Floats (&values)[kCount]) {
  constexpr float kCoefficients[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Floats biased[kCount], r[kCount];
  UNROLL for (int i = 0; i < kCount; ++i) {
    r[i] = max(values[i], splat(-64.0f));
    biased[i] = multiply_add(r[i], splat(1.44269504f), splat(kRoundingBias));
    values[i] = splat(1.0f / 720);
  }
  UNROLL for (int i = 0; i < kCount; ++i) {
    const Floats n = biased[i] - kRoundingBias;
    r[i] = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), r[i]));
  }
  UNROLL for (float coefficient : kCoefficients) {
    UNROLL for (int i = 0; i < kCount; ++i) {
      values[i] = multiply_add(values[i], r[i], splat(coefficient));
    }
  }
  UNROLL for (int i = 0; i < kCount; ++i) {
    values[i] = (Floats)((Bits)values[i] + ((Bits)biased[i] << 23));  // adds n to the exponent
  }
}

template <Floats (*combine)(Floats, Floats)>
inline float reduce_lanes(Floats values) {
  UNROLL for (int distance = kLanes / 2; distance; distance /= 2) {
    Floats shuffled;
    UNROLL for (int i = 0; i < kLanes; ++i) shuffled[i] = values[i ^ distance];
    values = combine(values, shuffled);
  }
  return values[0];
}

inline Floats add_vectors(Floats a, Floats b) { return a + b; }

// tanh x = 1 - 2 / (e^2x + 1), which rounds to 1.0f for x >= 10.
template <int>  // float states have no offset
inline void store_tanh(Floats sums, float* output) {
  Floats values[] = {min(2.0f * sums, splat(20.0f))};
  exponentiate_vectors(values);
  store(output, 1.0f - 2.0f / (values[0] + 1.0f));
}

// A quantized state needs less precision. This rational function is within 0.02 of 127 tanh x for
// |x| <= 3.2, where the result already rounds to 127.
template <int kOffset>
inline void store_tanh(Floats sums, int8_t* output) {
  const Floats x = min(max(sums, splat(-3.2f)), splat(3.2f)), square = x * x;
  const Floats numerator = multiply_add(square, splat(1514.21f), splat(17601.31f));
  const Floats denominator = multiply_add(square + 57.96464f, square, splat(138.6473f));
  store_bytes((Ints)multiply_add(x, numerator / denominator, splat(kRoundingBias + kOffset)),
              output);
}
