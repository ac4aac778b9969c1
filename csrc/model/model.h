// A loaded model: a vocabulary, an encoder, a location head and an optional dwell head.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "features/window.h"
#include "model/dwell_head.h"
#include "model/location_head.h"
#include "model/rnn.h"

namespace nextloc {

// A model is immutable, so threads can share it.
class Model {
 public:
  // One thread's buffers for a block of contexts.
  struct State {
    explicit State(const Model& model);

    RnnEncoder::State encoder;
    std::unique_ptr<LocationHead::State> head;
  };
  // A distribution is valid until the next one is computed with the same State.
  using DistributionCallback = std::function<void(int row, const Distribution&)>;

  // `file_name` is used in error messages. An empty `isa` selects the fastest instruction set.
  // Throws an Error of kind kBadModel or kOldModel if the file is invalid or has an older format.
  Model(ByteSource source, const std::string& file_name, std::string_view isa = "");
  Model(const Model&) = delete;

  const std::string& get_header() const { return header_; }  // JSON
  const ModelConfig& get_config() const { return config_; }
  const Vocabulary& get_vocabulary() const { return vocabulary_; }
  const Kernels& get_kernels() const { return weights_.get_kernels(); }
  const Prior& get_prior() const { return head_->get_prior(); }
  int get_block_size() const { return block_size_; }
  size_t get_cost() const { return cost_; }      // per context, in int8 multiply-adds
  Position get_position(IdView location) const;  // empty if the model has no position for it

  LocationIndex create_location_index() const { return {vocabulary_, config_.geometry}; }

  // Writes a tensor's data in the layout of the file.
  void copy_tensor(const std::string& name, char* output) const {
    weights_.copy_tensor(name, output);
  }

  // The forward pass. Takes at most get_block_size() contexts, each of which must satisfy
  // is_answerable. Adjacent contexts with a common prefix may share its computation.
  void compute_distributions(const Context* contexts, int context_count, State& state,
                             const DistributionCallback& callback) const;

  // DwellHead::predict_median for the single context that was last computed with `state`. The model
  // must have a dwell head, and the context must have times.
  int64_t predict_median_dwell(int64_t elapsed_seconds, State& state) const;

 private:
  Model(ByteSource source, const std::string& file_name, const Kernels& kernels);
  Model(const NpzArchive& archive, const Kernels& kernels);

  std::string header_;
  ModelConfig config_;
  Weights weights_;
  Vocabulary vocabulary_;
  RnnEncoder encoder_;
  std::unique_ptr<const LocationHead> head_;
  std::optional<DwellHead> dwell_head_;
  int block_size_;
  size_t cost_;
};

}  // namespace nextloc
