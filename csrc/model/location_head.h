// The interface of the two output heads, which turn the encoder's output into a Distribution.
#pragma once

#include <memory>

#include "config/position.h"
#include "features/context.h"
#include "model/distribution.h"

namespace nextloc {

class LocationHead {
 public:
  // One thread's buffers for a block of contexts.
  struct State {
    virtual ~State() = default;
  };

  // The properties that determine how contexts are batched.
  struct Traits {
    int max_block_size;
    size_t cost;           // per context, in int8 multiply-adds
    bool shares_prefixes;  // whether a step's RNN input depends only on that step's location
  };

  virtual ~LocationHead() = default;

  const Prior& get_prior() const { return prior_; }
  virtual Traits get_traits() const = 0;
  // The position of a known location. Empty if the head stores no positions.
  virtual Position get_position(int32_t /*code*/) const { return {}; }

  virtual std::unique_ptr<State> create_state(int /*block_size*/) const {
    return std::make_unique<State>();
  }

  // Runs before the encoder, and writes the step features in its `inputs`, which has the shape
  // (rnn_step_count, context_count, input_size).
  virtual void extract_features(const Context* /*contexts*/, int /*context_count*/,
                                float* /*inputs*/, size_t /*input_size*/, State&) const {}

  // `outputs` is the encoder's output for the context at `row`, and may be overwritten. The result
  // is valid until `state` is used again.
  virtual Distribution compute_distribution(int row, float* outputs, State& state) const = 0;

 protected:
  Prior prior_;  // empty if every Distribution lists all known locations
};

}  // namespace nextloc
