#include "model/copy_head.h"

#include <algorithm>
#include <cmath>

#include "config/tensor_names.h"

namespace nextloc {
namespace {

// The cost of extracting the features of one window step, in int8 multiply-adds.
constexpr size_t kCostPerStep = 8000;
constexpr int kMaxCostedSteps = 100;  // longer windows have hardly any more candidates
// A block's candidate features must stay in the cache, and time features make them larger.
constexpr int kMaxBlockSize = 12, kMaxBlockSizeWithTimes = 6;
constexpr int kExtraClassCount = 2;  // "any known location" and "novel location"

Transitions load_transitions(const ModelConfig& config, const Weights& weights) {
  const std::string codes_name = tensors::kTransitionCodes;
  std::span<const int32_t> codes;
  std::vector<int32_t> widened_codes;
  if (weights.get_type(codes_name).get_item_size() == sizeof(uint16_t)) {
    const std::span<const uint16_t> narrow_codes = weights.get_array<uint16_t>(codes_name);
    widened_codes.assign(narrow_codes.begin(), narrow_codes.end());
    codes = widened_codes;
  } else {
    codes = weights.get_array<int32_t>(codes_name);
  }
  return {weights.get_array<uint64_t>(tensors::kTransitionKeys),
          weights.get_array<uint8_t>(tensors::kTransitionRowSizes),
          codes,
          weights.get_array<uint16_t>(tensors::kTransitionCounts),
          weights.get_array<uint16_t>(tensors::kVisitorCounts),
          config.location_count};
}

SpatialIndex load_spatial_index(const ModelConfig& config, const Weights& weights,
                                const Vocabulary& vocabulary) {
  std::vector<Position> positions;
  if (config.geometry == Geometry::kGrid)
    for (int32_t code = 0; code < vocabulary.size(); ++code)
      positions.push_back(parse_grid_position(vocabulary.get_id(code)));
  // Only a model with Geometry::kDegrees has this tensor.
  const std::span<const int32_t> coordinates = weights.get_array<int32_t>(tensors::kPositions);
  for (size_t i = 0; i < coordinates.size(); i += 2)
    positions.push_back({coordinates[i], coordinates[i + 1]});
  return {config.geometry, std::move(positions)};
}

AlignedBuffer<float> load_age_sums(const ModelConfig& config, const Weights& weights) {
  const std::span<const float> age_vectors = weights.get_array<float>(tensors::kAgeVectors);
  const size_t row_size = config.scorer_size, size = config.window_size * row_size;
  AlignedBuffer<float> age_sums(row_size + size);
  std::vector<double> running_sums(row_size);
  std::fill_n(age_sums.get(), row_size, 0.0f);
  for (size_t i = 0; i < size; ++i) {
    // Ages from age_count on have no vector.
    if (i < age_vectors.size()) running_sums[i % row_size] += age_vectors[i];
    age_sums.get()[row_size + i] = static_cast<float>(running_sums[i % row_size]);
  }
  return age_sums;
}

AlignedBuffer<float> load_attention_table(const Weights& weights, const std::string& name) {
  AlignedBuffer<float> table = weights.decode_float_rows(name, kAttentionHeadCount);
  const std::span<float> values(table.get(), kAttentionRowCount * kAttentionHeadCount);
  check_range<float>(name, values, kMaxAttentionLogit);
  for (float& value : values) value = std::exp(value);
  return table;
}

std::vector<double> load_prior_weights(const Weights& weights) {
  const std::span<const float> logits = weights.get_array<float>(tensors::kPriorLogits);
  const float max_logit = logits.empty() ? 0 : std::ranges::max(logits);
  std::vector<double> prior_weights;
  for (float logit : logits)
    prior_weights.push_back(std::exp(static_cast<double>(logit - max_logit)));
  return prior_weights;
}

}  // namespace

struct CopyHead::CopyState final : State {
  CopyState(const CopyHead& head, int block_size, uint64_t max_candidate_count)
      : extractor(head.config_, head.transitions_, head.spatial_index_),
        buffers(head.config_, block_size),
        features(block_size),
        attention_outputs(head.config_.window_size * 2 * kAttentionHeadCount),
        hidden_sums(max_candidate_count * head.config_.scorer_size),
        mass(max_candidate_count + kExtraClassCount + kFloatPadding) {}

  FeatureExtractor extractor;
  FeatureBuffers buffers;
  std::vector<FeatureView> features;       // (block_size)
  AlignedBuffer<float> attention_outputs;  // (window_size, 2 * kAttentionHeadCount)
  AlignedBuffer<float> hidden_sums;        // (candidates, scorer_size)
  AlignedBuffer<float> mass;               // (candidates + kExtraClassCount), padded
};

[[gnu::cold]] CopyHead::CopyHead(const ModelConfig& config, const Weights& weights,
                                 const Vocabulary& vocabulary, const float* embedding)
    : config_(config),
      kernels_(weights.get_kernels()),
      embedding_(embedding),
      transitions_(load_transitions(config, weights)),
      spatial_index_(load_spatial_index(config, weights, vocabulary)),
      candidate_scorer_(weights.get_matrix(tensors::kCandidateLayer)),
      geography_scorer_(weights.find_matrix(tensors::kGeographyLayer)),
      fix_scorer_(weights.find_matrix(tensors::kFixLayer)),
      age_sums_(load_age_sums(config, weights)) {
  if (config.groups[kTimes])
    for (const char* mode : kAttentionModes)
      attention_.push_back({load_attention_table(weights, tensors::format_attention_table(mode)),
                            weights.get_matrix(tensors::format_attention_layer(mode))});
  prior_ = Prior(config.groups[kPrior] ? load_prior_weights(weights)
                                       : transitions_.compute_prior_weights());
}

LocationHead::Traits CopyHead::get_traits() const {
  return {.max_block_size = config_.groups[kTimes] ? kMaxBlockSizeWithTimes : kMaxBlockSize,
          .cost = kCostPerStep * std::min(config_.window_size, kMaxCostedSteps),
          .shares_prefixes = false};  // a step's features depend on the whole window
}

Position CopyHead::get_position(int32_t code) const {
  return spatial_index_.get_position(code, {});
}

std::unique_ptr<LocationHead::State> CopyHead::create_state(int block_size) const {
  return std::make_unique<CopyState>(*this, block_size,
                                     FeatureExtractor::get_max_candidate_count(config_));
}

void CopyHead::extract_features(const Context* contexts, int context_count, float* inputs,
                                size_t input_size, State& base_state) const {
  CopyState& state = static_cast<CopyState&>(base_state);
  size_t candidate_offset = 0;
  for (int row = 0; row < context_count; ++row) {
    float* step_features = inputs + row * input_size + config_.embedding_size;
    FeatureView& features = state.features[row];
    features =
        state.buffers.get_view(row, candidate_offset, step_features, input_size * context_count);
    state.extractor.extract_features(contexts[row], features);
    candidate_offset += features.candidate_count;
  }
}

// Computes the scorer's pre-activations for each candidate. Absent feature groups are skipped.
inline void CopyHead::compute_hidden_sums(const FeatureView& features, const float* bias,
                                          CopyState& state) const {
  float* hidden_sums = state.hidden_sums.get();
  GemmArgs candidate_args = candidate_scorer_.make_gemm_args(
      features.candidates, kFeatureCount<CandidateFeatures>, features.candidate_count, hidden_sums);
  candidate_args.bias = bias;
  static_assert(kFeatureCount<CandidateFeatures> == kSparseDepth);
  candidate_args.is_sparse = true;
  candidate_scorer_.run_gemm(candidate_args);
  const auto add_product = [&](const Matrix& scorer, const void* input, int row_count) {
    GemmArgs args = scorer.make_gemm_args(input, scorer.get_input_size(), row_count, hidden_sums);
    args.addend = hidden_sums;
    scorer.run_gemm(args);
  };

  // Visit n is at least n steps old, so those from age_count on have no age vector.
  kernels_.add_age_vectors(age_sums_.get(), features.visits,
                           std::min(features.visit_count, config_.age_count), config_.scorer_size,
                           hidden_sums);
  if (features.has_times) {
    const Attention& attention = attention_[features.has_query_time];
    kernels_.compute_attention(attention.table.get(), features.attention_indices,
                               features.get_window_length(), features.window_candidate_count,
                               state.attention_outputs.get());
    add_product(attention.scorer, state.attention_outputs.get(), features.window_candidate_count);
  }
  if (features.has_geography)
    add_product(*geography_scorer_, features.geography, features.candidate_count);
  if (features.has_fixes) add_product(*fix_scorer_, features.fixes, features.candidate_count);
}

Distribution CopyHead::compute_distribution(int row, float* outputs, State& base_state) const {
  CopyState& state = static_cast<CopyState&>(base_state);
  const FeatureView& features = state.features[row];
  const CopyHeadLayout layout(config_.embedding_size, config_.scorer_size);
  const int candidate_count = features.candidate_count,
            class_count = candidate_count + kExtraClassCount;
  const bool has_known_locations = config_.location_count > 0;
  float* mass = state.mass.get();  // holds logits until they are exponentiated

  compute_hidden_sums(features, outputs + layout.scorer_bias, state);
  kernels_.score_candidates({.hidden = state.hidden_sums.get(),
                             .weights = outputs + layout.scorer_weights,
                             .hidden_size = config_.scorer_size,
                             .embedding = embedding_,
                             .query = outputs + layout.query,
                             .embedding_stride = round_up(config_.embedding_size, kFloatPadding),
                             .codes = features.codes,
                             .unknown_code = config_.location_count,
                             .candidate_count = candidate_count,
                             .scores = mass});
  float &prior_mass = mass[candidate_count], &novel_mass = mass[candidate_count + 1];
  prior_mass = has_known_locations ? outputs[layout.prior_mass] : kMaskedLogit;
  novel_mass = outputs[layout.novel_location];
  std::fill_n(mass + class_count, kFloatPadding, kMaskedLogit);
  const float scale = 1 / kernels_.exponentiate_logits(mass, round_up(class_count, kFloatPadding));

  const Distribution distribution{.mass = mass,
                                  .codes = features.codes,
                                  .count = candidate_count,
                                  .scale = scale,
                                  .prior_mass = has_known_locations ? prior_mass : 0,
                                  .novel_probability = novel_mass * scale};
  for (int i = 0; i < candidate_count; ++i)
    mass[i] += distribution.prior_mass * prior_.get_probability(features.codes[i]);
  std::fill_n(mass + candidate_count, kFloatPadding, 0.0f);
  return distribution;
}

}  // namespace nextloc
