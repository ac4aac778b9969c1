#include "model/rnn.h"

#include <algorithm>

#include "config/tensor_names.h"

namespace nextloc {

RnnEncoder::State::State(const RnnEncoder& encoder, int block_size, bool shares_prefixes)
    : prefixes(encoder.config_.rnn_step_count, block_size, shares_prefixes) {
  const uint64_t row_count = block_size, node_count = row_count * encoder.config_.rnn_step_count;
  const uint64_t stride = encoder.hidden_stride_;
  inputs = AlignedBuffer<float>(node_count * encoder.get_input_size());
  sums =
      AlignedBuffer<float>(std::max(node_count * stride, row_count * encoder.get_output_stride()));
  hidden_states = AlignedBuffer<float>(node_count * stride);
  recurrent_sums = AlignedBuffer<float>(row_count * stride);
  partial_sums = AlignedBuffer<int32_t>(stride);
}

[[gnu::cold]] RnnEncoder::RnnEncoder(const ModelConfig& config, const Weights& weights)
    : config_(config),
      hidden_stride_(round_up(config.hidden_size, kFloatPadding)),
      projection_(weights.get_matrix(tensors::kProjectionLayer)) {
  if (config.embedding_size)
    embedding_ = weights.decode_float_rows(tensors::kEmbedding,
                                           round_up(config.embedding_size, kFloatPadding));
  for (int i = 0; i < config.layer_count; ++i)
    layers_.push_back({weights.get_matrix(tensors::format_input_layer(i)),
                       weights.get_matrix(tensors::format_recurrent_layer(i))});
}

size_t RnnEncoder::estimate_cost(int step_count) const {
  size_t weight_bytes = projection_.get_packed_bytes();
  for (const auto& [input, recurrent] : layers_)
    weight_bytes += step_count * (input.get_packed_bytes() + recurrent.get_packed_bytes());
  // A byte of weights costs about one int8 multiply-add, or two for int4.
  return config_.precision == kInt4 ? 2 * weight_bytes : weight_bytes;
}

void RnnEncoder::embed_locations(const Context* contexts, int context_count, State& state) const {
  state.prefixes.build(contexts, context_count);
  const int embedding_size = config_.embedding_size, step_count = config_.rnn_step_count;
  if (!embedding_size) return;
  const int unknown_code = config_.location_count;
  const size_t input_size = get_input_size(), stride = round_up(embedding_size, kFloatPadding);
  float* input = state.inputs.get();
  for (int step = 0; step < step_count; ++step) {
    for (int32_t row : state.prefixes.get_rows(step)) {
      const int index = contexts[row].length - step_count + step;  // negative for a short window
      const size_t code =
          index < 0 ? unknown_code : std::min(contexts[row].codes[index], unknown_code);
      std::copy_n(embedding_.get() + code * stride, embedding_size, input);
      input += input_size;
    }
  }
}

float* RnnEncoder::encode_inputs(int context_count, State& state) const {
  const void* inputs = state.inputs.get();
  size_t input_stride = get_input_size();
  for (const auto& [input, recurrent] : layers_) {
    // One product covers all steps, so the new states can overwrite those of the previous layer.
    input.multiply(inputs, input_stride, state.prefixes.get_total_node_count(), state.sums.get());
    run_recurrence(recurrent, context_count, state);
    inputs = state.hidden_states.get();
    input_stride = hidden_stride_;
  }
  GemmArgs args = projection_.make_gemm_args(get_hidden_states(config_.rnn_step_count - 1, state),
                                             hidden_stride_, context_count, state.sums.get());
  args.reverse_panels = state.reverse_panels;
  state.reverse_panels = !state.reverse_panels;
  projection_.run_gemm(args);
  return state.sums.get();
}

inline int8_t* RnnEncoder::get_hidden_states(int step, const State& state) const {
  const size_t element_size = config_.precision == kFloat32 ? sizeof(float) : 1;
  return reinterpret_cast<int8_t*>(state.hidden_states.get()) +
         state.prefixes.get_first_node(step) * hidden_stride_ * element_size;
}

// Computes one layer's hidden states from its input sums.
inline void RnnEncoder::run_recurrence(const Matrix& recurrent, int context_count,
                                       State& state) const {
  const KernelSet& kernels = recurrent.get_kernel_set();
  const PrefixTree& prefixes = state.prefixes;
  const int step_count = config_.rnn_step_count, stride = hidden_stride_;
  float* const sums = state.sums.get();
  if (kernels.run_recurrence && context_count == 1) {
    int8_t* states = get_hidden_states(0, state);
    kernels.run_recurrence({recurrent.make_gemm_args(states, stride, 1, sums), step_count, states,
                            state.partial_sums.get()});
    return;
  }
  for (int step = 0; step < step_count; ++step) {
    float* const recurrent_sums = step ? state.recurrent_sums.get() : nullptr;
    if (step) {  // the initial state is zero
      GemmArgs args = recurrent.make_gemm_args(get_hidden_states(step - 1, state), stride,
                                               prefixes.get_node_count(step - 1), recurrent_sums);
      args.reverse_panels = step % 2;
      recurrent.run_gemm(args);
    }
    kernels.apply_tanh({.input_sums = sums + prefixes.get_first_node(step) * stride,
                        .recurrent_sums = recurrent_sums,
                        .parents = prefixes.get_parents(step),
                        .states = get_hidden_states(step, state),
                        .row_count = prefixes.get_node_count(step),
                        .column_count = stride});
  }
}

}  // namespace nextloc
