// AVX-512 with VNNI. 24 accumulators, 4 weight vectors and a broadcast fit in the 32 registers.
#pragma once

constexpr int kLanes = 16, kFloatRows = 6, kTileVectors = 4;
#include "vectors.h"

// The masked intrinsics avoid GCC 12's warning about an undefined operand in the unmasked ones.
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
inline Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xFFFF, a, b); }
inline unsigned mask_greater(Floats v, float threshold) {
  return _mm512_cmp_ps_mask(v, splat(threshold), _CMP_GT_OQ);
}
inline void store_bytes(Ints v, int8_t* output) {
  store(output, _mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)v));
}

// sums[i] += the dot product of four unsigned and four signed bytes.
inline Ints dot4(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

constexpr int kInt8Rows = 6, kInt4Rows = 5;  // unpacking needs five more registers
#include "vnni.h"
