// Compiler vector types of kLanes lanes. Each instruction set's header defines kLanes first.
#pragma once

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));

template <class Vector = Floats>
inline Vector load(const void* source) {
  Vector value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class Vector>
inline void store(void* destination, Vector value) {
  __builtin_memcpy(destination, &value, sizeof value);
}

// x - 0 equals x for every float, so this compiles to a plain broadcast. x + 0 would change -0.
inline Floats splat(float x) { return x - Floats{}; }

constexpr int kUnboundedDepth = 1 << 20;  // exceeds the depth of every matrix

// A Dot policy defines how an instruction set computes dot products in one precision. Each
// instruction set's header derives Int8Dot and Int4Dot from the classes below, and defines:
//
//   kRows                                 the tile height, limited by the register count
//   add_products(sums, input, part, w)    adds the products of one part of an input group; or an
//                                         overload of add_group, to schedule a whole group by hand
//
// A policy that first accumulates in another type also defines kMaxPartialGroups, make_partial(),
// which returns zeros, and widen_partial(partial), which returns each lane's int32 sum. An int4
// policy that defines kUnpacksPanels gets compute_unpacked_tiles for large batches.
struct IntegerDot {
  using Input = int8_t;
  using Sums = Ints;
  static constexpr int kGroupSize = kIntegerPadding;  // inputs per group
  static constexpr int kPartCount = 2;                // parts per group, of four inputs each
  static constexpr int kUnrollFactor = 1;             // groups per iteration of the inner loop
  // A tile with fewer accumulators is latency-bound, so it alternates between two sets. With
  // AVX-VNNI that saves 20% for a single window.
  static constexpr int kMinAccumulators = 0;
  // The number of groups that a partial sum holds without overflow, or 0 for no partial sums.
  static constexpr int kMaxPartialGroups = 0;
  static constexpr int kStateOffset = 0;

  // Copies one part's four inputs to every lane.
  static Ints broadcast_inputs(const int8_t* input, int part) {
    return load<int32_t>(input + 4 * part) + Ints{};
  }
};

// load_weights returns one part's weights for vector v of a panel that is vector_count wide.
struct Int8Weights : IntegerDot {
  static constexpr Precision kPrecision = kInt8;
  static Ints load_weights(const char* words, int v, int vector_count, int part) {
    return load<Ints>(words + (part * vector_count + v) * sizeof(Ints));
  }
};

// The weights stay unsigned, from 0 to 15, so unpacking takes one or two instructions.
struct Int4Weights : IntegerDot {
  static constexpr Precision kPrecision = kInt4;
  static Ints unpack_nibbles(Ints word, int part) {
    return (Ints)(part ? (Bytes)word >> 4 : (Bytes)word & 15);
  }
  static Ints load_weights(const char* words, int v, int, int part) {
    return unpack_nibbles(load<Ints>(words + v * sizeof(Ints)), part);
  }
};
