// The encoder: a location embedding, stacked tanh RNN layers and a linear output projection.
#pragma once

#include <vector>

#include "model/prefix_tree.h"
#include "model/weights.h"

namespace nextloc {

class RnnEncoder {
 public:
  // One thread's buffers for a block of contexts. There is a row for each node of `prefixes`.
  struct State {
    State(const RnnEncoder& encoder, int block_size, bool shares_prefixes);

    PrefixTree prefixes;
    AlignedBuffer<float> inputs;         // (nodes, input size): the embedding, then step features
    AlignedBuffer<float> sums;           // (nodes, hidden size); reused for the projection's output
    AlignedBuffer<float> hidden_states;  // (nodes, hidden size), as floats or quantized to bytes
    AlignedBuffer<float> recurrent_sums;  // (block_size, hidden size), for one step
    AlignedBuffer<int32_t> partial_sums;  // (hidden size)
    // Alternates between calls, so that the projection starts with the cached panels.
    bool reverse_panels = false;
  };

  // Both arguments must outlive the encoder.
  RnnEncoder(const ModelConfig& config, const Weights& weights);

  // Rows are zero-padded to a multiple of kFloatPadding. With the copy head, the last row is for
  // unknown locations.
  const float* get_embedding() const { return embedding_.get(); }
  int get_input_size() const { return layers_[0].input.get_input_size(); }
  int get_output_stride() const { return projection_.get_padded_output_size(); }

  // Costs are estimates, in int8 multiply-adds. This one is for applying the recurrent layers
  // step_count times and the projection once.
  size_t estimate_cost(int step_count) const;

  // Builds state.prefixes, and writes the embedding columns of state.inputs.
  void embed_locations(const Context* contexts, int context_count, State& state) const;
  // Runs the network on state.inputs. Returns (context_count, get_output_stride()) outputs.
  float* encode_inputs(int context_count, State& state) const;

 private:
  struct Layer {
    const Matrix& input;      // (hidden size, input size), with the layer's only bias
    const Matrix& recurrent;  // (hidden size, hidden size)
  };

  int8_t* get_hidden_states(int step, const State& state) const;
  void run_recurrence(const Matrix& recurrent, int context_count, State& state) const;

  const ModelConfig& config_;
  int hidden_stride_;
  AlignedBuffer<float> embedding_;
  std::vector<Layer> layers_;
  // (head output size, hidden size). For the softmax head, the batch norm is folded into it.
  const Matrix& projection_;
};

}  // namespace nextloc
