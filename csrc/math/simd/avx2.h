// AVX2 with FMA, and AVX-VNNI, which differs only in its integer dot products.
#pragma once

constexpr int kLanes = 8, kFloatRows = 4, kTileVectors = 2;
#include "vectors.h"

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline unsigned mask_greater(Floats v, float threshold) {
  return _mm256_movemask_ps((Floats)(v > threshold));
}

inline void store_bytes(Ints v, int8_t* output) {
  const __m256i masked = (__m256i)(v & 255);
  const __m128i shorts =
      _mm_packus_epi32(_mm256_castsi256_si128(masked), _mm256_extracti128_si256(masked, 1));
  _mm_storel_epi64((__m128i*)output, _mm_packus_epi16(shorts, shorts));
}

#ifdef __AVXVNNI__

// sums[i] += the dot product of four unsigned and four signed bytes.
inline Ints dot4(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)unsigned_bytes,
                                       (__m256i)signed_bytes);
}

constexpr int kInt8Rows = 5, kInt4Rows = 4;
#include "vnni.h"

#else

// Adds adjacent products, with saturation to int16.
inline Shorts dot2(Ints unsigned_bytes, Ints signed_bytes) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

inline Ints add_pairs(Shorts pairs) {
  return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}

struct Int8Dot : Int8Weights {
  static constexpr int kRows = 4;
  // Moving each weight's sign to its input bounds a pair's sum by 2 * 127 * 127 < 2^15.
  static Ints add_products(Ints sums, const int8_t* input, int part, Ints w) {
    const Ints signed_inputs =
        (Ints)_mm256_sign_epi8((__m256i)broadcast_inputs(input, part), (__m256i)w);
    return sums + add_pairs(dot2((Ints)_mm256_abs_epi8((__m256i)w), signed_inputs));
  }
};

// The members of a policy that accumulates in int16.
struct ShortPartials {
  static Shorts make_partial() { return Shorts{}; }
  static Ints widen_partial(Shorts pairs) { return add_pairs(pairs); }
  static Shorts add_dot2(Shorts pairs, Ints unsigned_bytes, Ints signed_bytes) {
    pairs += dot2(unsigned_bytes, signed_bytes);
    // Without this barrier GCC reorders the additions and spills registers, which is 33% slower.
    asm("" : "+x"(pairs));
    return pairs;
  }
};

// Needs no sign transfer, and widens once per eight products: 1.8 times as fast on Zen 1.
#define NEXTLOC_HAS_BOUNDED_INT8
struct BoundedInt8Dot : Int8Weights, ShortPartials {
  static constexpr int kRows = 5, kStateOffset = 128;
  static constexpr int kMaxPartialGroups = kBoundedBlockSize / kGroupSize;
  static constexpr int kUnrollFactor = kMaxPartialGroups;
  static_assert(kTileVectors * kLanes % kBoundedBlockSize == 0, "run_recurrence splits at panels");
  static Shorts add_products(Shorts pairs, const int8_t* input, int part, Ints w) {
    return add_dot2(pairs, broadcast_inputs(input, part), w);
  }
};

struct Int4Dot : Int4Weights, ShortPartials {
  static constexpr int kRows = 5, kUnrollFactor = 4;
  static constexpr bool kUnpacksPanels = true;
  // 4 products per lane and group: 16 * 15 * 127 < 2^15
  static constexpr int kMaxPartialGroups = 4;
  static Shorts add_products(Shorts pairs, const int8_t* input, int part, Ints w) {
    return add_dot2(pairs, w, broadcast_inputs(input, part));
  }
};

#endif
