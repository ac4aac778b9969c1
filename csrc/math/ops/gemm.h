// Register-tiled matrix multiplication for every precision. Included by kernels.cpp.
#pragma once

constexpr int kPanelWidth = kTileVectors * kLanes;
// Otherwise the padding makes every panel full, and narrower tiles are not compiled.
constexpr bool kHasNarrowPanels = kFloatPadding % kPanelWidth != 0;

// simd/vectors.h documents the members of a Dot policy.
struct FloatDot {
  using Input = float;
  using Sums = Floats;
  static constexpr Precision kPrecision = kFloat32;
  static constexpr int kRows = kFloatRows, kGroupSize = 1, kPartCount = 1, kUnrollFactor = 1,
                       kMinAccumulators = 0, kMaxPartialGroups = 0, kStateOffset = 0;
  static Floats load_weights(const char* words, int v, int, int) {
    return load(words + v * sizeof(Floats));
  }
  static Floats add_products(Floats sums, const float* input, int, Floats w) {
    return multiply_add(splat(*input), w, sums);
  }
};

// The size of one column's weights for one input group.
template <class Dot>
constexpr size_t kGroupBytes = Dot::kGroupSize * kWeightBits[Dot::kPrecision] / 8;

// The policy for an int4 panel whose weights have been unpacked to a byte each.
template <class Dot>
struct Unpacked : Dot {
  static constexpr auto load_weights = Int8Weights::load_weights;
};
template <class Dot>
constexpr size_t kGroupBytes<Unpacked<Dot>> = Dot::kGroupSize;

// Adds the products of one input group. The summation order along the depth is the same for every
// tile shape, so a row's result does not depend on the other rows in the batch.
template <class Dot, class Sum, int kRows, int kVectors>
INLINE void add_group(Dot, Sum (&sums)[kRows][kVectors], const typename Dot::Input* input,
                      size_t stride, const char* weights) {
  UNROLL for (int part = 0; part < Dot::kPartCount; ++part) {
    typename Dot::Sums w[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) w[v] = Dot::load_weights(weights, v, kVectors, part);
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = Dot::add_products(sums[r][v], input + r * stride, part, w[v]);
      }
    }
  }
}

// Adds the products of a panel's input groups [begin, end) to `sums`.
template <class Dot, int kRows, int kVectors>
INLINE void accumulate_groups(typename Dot::Sums (&sums)[kRows][kVectors],
                              const typename Dot::Input* input, size_t stride, const char* panel,
                              size_t begin, size_t end) {
  constexpr size_t kGroupStride = kGroupBytes<Dot> * kVectors * kLanes;
  // Narrow panels are rare, so they are not unrolled.
  constexpr size_t kUnrollFactor = kVectors == kTileVectors ? Dot::kUnrollFactor : 1;
  const char* weights = panel + begin * kGroupStride;
  input += begin * Dot::kGroupSize;
  const auto add_next_group = [&](auto& accumulators) ALWAYS_INLINE {
    add_group(Dot{}, accumulators, input, stride, weights);
    input += Dot::kGroupSize;
    weights += kGroupStride;
  };
  const auto add_groups = [&](auto& accumulators, size_t group_count) ALWAYS_INLINE {
    NO_UNROLL for (size_t remaining = group_count / kUnrollFactor; remaining > 0; --remaining) {
      UNROLL for (size_t i = 0; i < kUnrollFactor; ++i) add_next_group(accumulators);
    }
    NO_UNROLL for (size_t remaining = group_count % kUnrollFactor; remaining > 0; --remaining) {
      add_next_group(accumulators);
    }
  };
  // Three strategies: two alternating accumulator sets, direct accumulation, or partial sums.
  if constexpr (kVectors == kTileVectors && kRows * kVectors < Dot::kMinAccumulators) {
    Ints odd_sums[kRows][kVectors] = {};
    for (; begin + 1 < end; begin += 2) {
      add_next_group(sums);
      add_next_group(odd_sums);
    }
    if (begin < end) add_next_group(sums);
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += odd_sums[r][v];
    }
  } else if constexpr (Dot::kMaxPartialGroups == 0) {
    add_groups(sums, end - begin);
  } else {
    const auto add_and_widen = [&](size_t group_count) ALWAYS_INLINE {
      decltype(Dot::make_partial()) partials[kRows][kVectors];
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) partials[r][v] = Dot::make_partial();
      }
      add_groups(partials, group_count);
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += Dot::widen_partial(partials[r][v]);
      }
    };
    if constexpr (Dot::kMaxPartialGroups < kUnboundedDepth)
      for (size_t remaining = (end - begin) / Dot::kMaxPartialGroups; remaining; --remaining)
        add_and_widen(Dot::kMaxPartialGroups);
    if (const size_t remainder = (end - begin) % Dot::kMaxPartialGroups) add_and_widen(remainder);
  }
}

template <class Dot>
const char* get_panel(const GemmArgs& args, int column) {
  return static_cast<const char*>(args.weights) +
         kGroupBytes<Dot> * (args.depth / Dot::kGroupSize) * column;
}

// The amount that kInt4Offset adds to every accumulator of one input row. It is 0 unless int4.
template <class Dot>
int32_t compute_row_offset(const typename Dot::Input* input, int depth) {
  if constexpr (Dot::kPrecision != kInt4) return 0;
  // Shifts sign-extend the bytes to 16 bits and then to 32. A scalar loop takes twice as long.
  Ints lane_sums{};
  int i = 0;
  for (; i + 4 * kLanes <= depth; i += 4 * kLanes) {
    const Shorts pairs =
        (load<Shorts>(input + i) >> 8) + ((Shorts)(load<Bits>(input + i) << 8) >> 8);
    lane_sums += ((Ints)((Bits)pairs << 16) >> 16) + ((Ints)pairs >> 16);
  }
  int32_t sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += lane_sums[lane];
  NO_UNROLL for (; i < depth; i += kIntegerPadding) {
    UNROLL for (int j = 0; j < kIntegerPadding; ++j) sum += input[i + j];
  }
  return kInt4Offset * sum;
}

// Returns a mask of the input columns that are positive in any of the rows.
inline int32_t find_nonzero_columns(const float* input, size_t stride, int row_count) {
  uint32_t mask = 0;
  UNROLL for (int i = 0; i < kSparseDepth; i += kLanes) {
    Floats maxima{};
    NO_UNROLL for (int r = 0; r < row_count; ++r) maxima =
        max(maxima, load(input + r * stride + i));
    mask |= mask_greater(maxima, 0) << i;
  }
  return static_cast<int32_t>(mask);
}

// Applies the scale and the bias to the integer accumulators that start at `column`.
inline Floats dequantize_sums(const GemmArgs& args, Ints sums, int column) {
  return multiply_add(__builtin_convertvector(sums, Floats), load(args.scale + column),
                      load(args.bias + column));
}

// The position of a tile in the output.
struct Tile {
  const char* panel;
  int row, column;
  int begin_group, end_group;  // only float products split the depth into several ranges
  // For int4, compute_row_offset of each row. For a sparse input, the tile's find_nonzero_columns.
  const int32_t* row_summaries;

  void advance_rows(int count) { row += count, row_summaries += count; }
};

template <class Dot, int kRows, int kVectors>
__attribute__((noinline)) void compute_tile(const GemmArgs& args, const Tile& tile) {
  const int column = tile.column;
  const size_t column_count = args.column_count, origin = tile.row * column_count + column;
  typename Dot::Sums sums[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const size_t vector_column = column + v * kLanes;
      const size_t index = origin + r * column_count + v * kLanes;
      if constexpr (Dot::kPrecision == kInt8)
        sums[r][v] = load<Ints>(args.compensation + vector_column);
      else if constexpr (Dot::kPrecision == kInt4)
        sums[r][v] = Ints{} - tile.row_summaries[r];
      else if (tile.begin_group)
        sums[r][v] = load(args.output + index);
      else
        sums[r][v] = args.addend ? load(args.bias + vector_column) + load(args.addend + index)
                                 : load(args.bias + vector_column);
    }
  }
  const size_t stride = args.input_stride;
  const auto* input = static_cast<const typename Dot::Input*>(args.input) + tile.row * stride;
  const char* panel = tile.panel;
  if (tile.begin_group >= tile.end_group) __builtin_unreachable();  // omits the empty-loop path
  if (Dot::kPrecision == kFloat32 && args.is_sparse) {
    if constexpr (Dot::kPrecision == kFloat32)
      for (uint32_t mask = *tile.row_summaries; mask; mask &= mask - 1) {
        const size_t i = __builtin_ctz(mask);
        add_group(Dot{}, sums, input + i, stride, panel + i * kVectors * sizeof(Floats));
      }
  } else {
    accumulate_groups<Dot>(sums, input, stride, panel, tile.begin_group, tile.end_group);
  }

  const GemmArgs local_args = args;  // a copy that the stores below cannot alias
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      float* output = local_args.output + origin + r * column_count + v * kLanes;
      if constexpr (Dot::kPrecision == kFloat32)
        store(output, sums[r][v]);
      else
        store(output, dequantize_sums(local_args, sums[r][v], column + v * kLanes));
    }
  }
}

// Calls the largest instantiation of compute_tile that fits the remaining rows and columns.
template <class Dot, int kRows = Dot::kRows, int kVectors = kTileVectors>
void dispatch_tile(const GemmArgs& args, const Tile& tile) {
  if constexpr (kRows > 1)
    if (args.row_count - tile.row < kRows)
      return dispatch_tile<Dot, kRows - 1, kVectors>(args, tile);
  if constexpr (kHasNarrowPanels && kVectors > 1)
    if (args.column_count - tile.column < kVectors * kLanes)
      return dispatch_tile<Dot, kRows, kVectors - 1>(args, tile);
  compute_tile<Dot, kRows, kVectors>(args, tile);
}

// Unpacks the tile's panel once for all the full tiles in `row_count` rows, and advances `tile`
// past them. On Zen 1 that is 4% faster for 64 rows, but 7% slower for 8.
constexpr int kMinUnpackedRows = 30, kMaxUnpackedDepth = 1024;
template <class Dot>
void compute_unpacked_tiles(const GemmArgs& args, Tile& tile, int row_count) {
  static_assert(Dot::kUnpacksPanels && !kHasNarrowPanels);
  Ints words[kMaxUnpackedDepth / Dot::kGroupSize][Dot::kPartCount][kTileVectors];
  const char* packed = tile.panel;
  for (int group = 0; group < tile.end_group; ++group, packed += kTileVectors * sizeof(Ints)) {
    UNROLL for (int part = 0; part < Dot::kPartCount; ++part) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        words[group][part][v] = Dot::load_weights(packed, v, kTileVectors, part);
      }
    }
  }
  packed = tile.panel;
  tile.panel = reinterpret_cast<const char*>(words);
  for (; row_count >= Dot::kRows; row_count -= Dot::kRows, tile.advance_rows(Dot::kRows))
    compute_tile<Unpacked<Dot>, Dot::kRows, kTileVectors>(args, tile);
  tile.panel = packed;
}

template <class Dot>
void multiply_matrices(const GemmArgs& args) {
  // Cache blocking. A deep float panel exceeds the cache, so its depth is split, with the partial
  // sums in `output`. A block of input rows stays in the cache while every panel is applied to it.
  constexpr int kBlockDepth = Dot::kPrecision == kFloat32 ? 1024 : kUnboundedDepth;
  constexpr int kBlockRows = 120;
  static_assert(kBlockRows % Dot::kRows == 0);
  const auto* input = static_cast<const typename Dot::Input*>(args.input);
  const int panel_count = (args.column_count + kPanelWidth - 1) / kPanelWidth;
  const int group_count = args.depth / Dot::kGroupSize;
  int32_t row_summaries[kBlockRows];
  for (int first_row = 0; first_row < args.row_count; first_row += kBlockRows) {
    const int row_count =
        args.row_count - first_row < kBlockRows ? args.row_count - first_row : kBlockRows;
    for (int r = 0; Dot::kPrecision == kInt4 && r < row_count; ++r)
      row_summaries[r] =
          compute_row_offset<Dot>(input + (first_row + r) * args.input_stride, args.depth);
    if constexpr (Dot::kPrecision == kFloat32)
      for (int r = 0; args.is_sparse && r < row_count; r += Dot::kRows)
        row_summaries[r] =
            find_nonzero_columns(input + (first_row + r) * args.input_stride, args.input_stride,
                                 row_count - r < Dot::kRows ? row_count - r : Dot::kRows);
    for (int begin = 0; begin < group_count; begin += kBlockDepth) {
      const int end = group_count - begin < kBlockDepth ? group_count : begin + kBlockDepth;
      for (int i = 0; i < panel_count; ++i) {
        const int column = kPanelWidth * (args.reverse_panels ? panel_count - 1 - i : i);
        Tile tile{get_panel<Dot>(args, column), first_row, column, begin, end, row_summaries};
        if constexpr (requires { Dot::kUnpacksPanels; })
          if (row_count >= kMinUnpackedRows && args.depth <= kMaxUnpackedDepth)
            compute_unpacked_tiles<Dot>(args, tile, row_count);
        for (; tile.row < first_row + row_count; tile.advance_rows(Dot::kRows))
          dispatch_tile<Dot>(args, tile);
      }
    }
  }
}
