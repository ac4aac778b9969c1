// The head of the "compact" preset. It scores a context's candidate locations from their features,
// and takes one softmax over them and two more classes: "any known location" and "novel location".
#pragma once

#include <vector>

#include "features/extractor.h"
#include "ids/vocabulary.h"
#include "model/location_head.h"
#include "model/weights.h"

namespace nextloc {

class CopyHead final : public LocationHead {
 public:
  // `config`, `weights` and `embedding`, which is the encoder's, must outlive the head.
  CopyHead(const ModelConfig& config, const Weights& weights, const Vocabulary& vocabulary,
           const float* embedding);

  Traits get_traits() const override;
  Position get_position(int32_t code) const override;
  std::unique_ptr<State> create_state(int block_size) const override;
  void extract_features(const Context* contexts, int context_count, float* inputs,
                        size_t input_size, State& state) const override;
  Distribution compute_distribution(int row, float* outputs, State& state) const override;

 private:
  struct CopyState;
  struct Attention {
    AlignedBuffer<float> table;  // (kAttentionRowCount, kAttentionHeadCount), exponentiated
    const Matrix& scorer;        // (scorer_size, 2 * kAttentionHeadCount)
  };

  void compute_hidden_sums(const FeatureView& features, const float* bias, CopyState& state) const;

  const ModelConfig& config_;
  const Kernels& kernels_;
  const float* embedding_;
  Transitions transitions_;
  SpatialIndex spatial_index_;

  // The scorer's hidden layer is a sum of one term per feature group.
  const Matrix& candidate_scorer_;  // (scorer_size, CandidateFeatures)
  const Matrix* geography_scorer_;  // (scorer_size, GeographyFeatures), or null
  const Matrix* fix_scorer_;        // (scorer_size, FixFeatures), or null
  // (window_size + 1, scorer_size): row n is the sum of the vectors of ages 0 to n - 1.
  AlignedBuffer<float> age_sums_;
  std::vector<Attention> attention_;  // indexed like kAttentionModes; empty without time features
};

}  // namespace nextloc
