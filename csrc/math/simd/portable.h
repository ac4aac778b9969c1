// The fallback for any CPU: 128-bit compiler vectors and no intrinsics.
#pragma once

constexpr int kLanes = 4, kFloatRows = 4, kTileVectors = 2;
#include "vectors.h"

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline void store_bytes(Ints v, int8_t* output) {
  for (int i = 0; i < kLanes; ++i) output[i] = static_cast<int8_t>(v[i]);
}

// Bit i of the result is set if lane i exceeds `threshold`.
inline unsigned mask_greater(Floats v, float threshold) {
  const Ints bits = (v > threshold) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

// Adds adjacent products of signed bytes. A sum is at most 2 * 127 * 127 < 2^15.
inline Shorts dot2(Ints a, Ints b) {
  typedef uint16_t UnsignedShorts __attribute__((vector_size(16)));
  const Shorts a_low = (Shorts)((UnsignedShorts)a << 8) >> 8, a_high = (Shorts)a >> 8;
  const Shorts b_low = (Shorts)((UnsignedShorts)b << 8) >> 8, b_high = (Shorts)b >> 8;
  return a_low * b_low + a_high * b_high;
}

inline Ints add_pairs(Shorts pairs) {
  return ((Ints)((Bits)pairs << 16) >> 16) + ((Ints)pairs >> 16);
}

struct Int8Dot : Int8Weights {
  static constexpr int kRows = 4;
  static Ints add_products(Ints sums, const int8_t* input, int part, Ints w) {
    return sums + add_pairs(dot2(broadcast_inputs(input, part), w));
  }
};

struct Int4Dot : Int4Weights {
  static constexpr int kRows = 4;
  // 4 products per lane and group: 16 * 15 * 127 < 2^15
  static constexpr int kMaxPartialGroups = 4;
  static Shorts add_products(Shorts pairs, const int8_t* input, int part, Ints w) {
    return pairs + dot2(broadcast_inputs(input, part), w);
  }
  static Shorts make_partial() { return Shorts{}; }
  static Ints widen_partial(Shorts pairs) { return add_pairs(pairs); }
};
