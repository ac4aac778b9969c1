// Dot policies for VNNI, whose dot4 multiplies unsigned by signed bytes and accumulates in int32.
#pragma once

struct Int8Dot : Int8Weights {
  static constexpr int kRows = kInt8Rows, kMinAccumulators = 8, kStateOffset = 128;
  static Ints add_products(Ints sums, const int8_t* input, int part, Ints w) {
    return dot4(sums, broadcast_inputs(input, part), w);  // at most 255 * 127 * 65,536 < 2^31
  }
};

struct Int4Dot : Int4Weights {
  static constexpr int kRows = kInt4Rows, kMinAccumulators = 8;
  static Ints add_products(Ints sums, const int8_t* input, int part, Ints w) {
    return dot4(sums, w, broadcast_inputs(input, part));  // the weights are the unsigned operand
  }
};
