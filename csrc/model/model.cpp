#include "model/model.h"

#include <algorithm>

#include "math/dispatch.h"
#include "model/copy_head.h"
#include "model/loader.h"
#include "model/softmax_head.h"

namespace nextloc {
namespace {

// A block's activations should roughly fit in a core's L2 cache. With half this budget, a large
// batch recomputes more prefixes and is 3% slower.
constexpr size_t kBlockBytes = 1200 << 10;
constexpr size_t kTileRowMultiple = 30;  // a common multiple of most kernels' tile heights
constexpr size_t kMinBlockSize = 6;

std::unique_ptr<const LocationHead> create_head(const ModelConfig& config, const Weights& weights,
                                                const Vocabulary& vocabulary,
                                                const RnnEncoder& encoder) {
  if (config.head_type == HeadType::kSoftmax) return std::make_unique<SoftmaxHead>(config, weights);
  return std::make_unique<CopyHead>(config, weights, vocabulary, encoder.get_embedding());
}

// A block reads each weight once. Small blocks keep their activations in the cache. If the weights
// far exceed the cache anyway, larger blocks amortize fetching them, so the activations may then
// take an eighth of the weights' size.
int choose_block_size(const ModelConfig& config, const RnnEncoder& encoder, int max_block_size) {
  const size_t bytes_per_context =
      sizeof(float) * (static_cast<size_t>(config.rnn_step_count) * config.hidden_size +
                       encoder.get_output_stride());
  size_t block_size = std::max(kBlockBytes, encoder.estimate_cost(1) / 8) / bytes_per_context;
  if (block_size >= kTileRowMultiple) block_size -= block_size % kTileRowMultiple;
  return static_cast<int>(std::clamp<size_t>(block_size, kMinBlockSize, max_block_size));
}

}  // namespace

// The kernels are selected outside the try block, because an invalid `isa` is not a file error.
Model::Model(ByteSource source, const std::string& file_name, std::string_view isa)
    : Model(std::move(source), file_name, select_kernels(isa)) {}

Model::Model(ByteSource source, const std::string& file_name, const Kernels& kernels) try
    : Model(NpzArchive(std::move(source)), kernels) {
} catch (const Error& error) {
  throw_load_error(file_name, error);
}

[[gnu::cold]] Model::Model(const NpzArchive& archive, const Kernels& kernels)
    : header_(load_header(archive)),
      config_(ModelConfig::parse(header_)),
      weights_(archive, config_, kernels),
      vocabulary_(load_vocabulary(config_, weights_)),
      encoder_(config_, weights_),
      head_(create_head(config_, weights_, vocabulary_, encoder_)),
      block_size_(choose_block_size(config_, encoder_, head_->get_traits().max_block_size)),
      cost_(encoder_.estimate_cost(config_.rnn_step_count) + head_->get_traits().cost) {
  if (config_.has_dwell_head) dwell_head_.emplace(weights_);
}

Position Model::get_position(IdView location) const {
  const int32_t code = vocabulary_.resolve_id(location);
  if (config_.geometry == Geometry::kNone || code == kMissing) return {};
  if (code >= 0) return head_->get_position(code);
  return config_.geometry == Geometry::kGrid ? parse_grid_position(location) : Position{};
}

Model::State::State(const Model& model)
    : encoder(model.encoder_, model.block_size_, model.head_->get_traits().shares_prefixes),
      head(model.head_->create_state(model.block_size_)) {}

void Model::compute_distributions(const Context* contexts, int context_count, State& state,
                                  const DistributionCallback& callback) const {
  encoder_.embed_locations(contexts, context_count, state.encoder);
  head_->extract_features(contexts, context_count, state.encoder.inputs.get(),
                          encoder_.get_input_size(), *state.head);
  float* outputs = encoder_.encode_inputs(context_count, state.encoder);
  const size_t stride = encoder_.get_output_stride();
  for (int row = 0; row < context_count; ++row)
    callback(row, head_->compute_distribution(row, outputs + row * stride, *state.head));
}

int64_t Model::predict_median_dwell(int64_t elapsed_seconds, State& state) const {
  const float* last_step =
      state.encoder.inputs.get() + (config_.rnn_step_count - 1) * encoder_.get_input_size();
  return dwell_head_->predict_median(last_step + config_.embedding_size, elapsed_seconds);
}

}  // namespace nextloc
