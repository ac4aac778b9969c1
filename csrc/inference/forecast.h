// Multi-step prediction: a beam search with resampling, which approximates each step's marginal
// distribution.
#pragma once

#include "inference/batch.h"

namespace nextloc {

constexpr int kMaxForecastSteps = 1000;

class Forecast {
 public:
  // `context` must be answerable, and every code in it must be below `code_count`.
  Forecast(const Context& context, int32_t code_count, int k, Workspace& workspace);

  // Advances one step, and returns its top k locations, summed over the hypotheses. The result is
  // valid until the workspace is next used.
  std::span<const Prediction> predict_next_step();

 private:
  // The pseudo-code of a distribution's tail, which the prior spreads over the known locations.
  static constexpr int32_t kTailCode = -1;
  // Indices into marginals_. The first two each aggregate many locations.
  enum { kTailIndex, kNovelIndex, kFirstLocationIndex };

  // The initial window, followed by simulated steps.
  struct Hypothesis {
    std::vector<int32_t> codes;
    double weight;
    std::vector<int32_t> sampled_locations = {};  // drawn from the prior for kTailCode
    bool is_sample = false;                       // it represents the pruned locations
    size_t branch_begin = 0, branch_end = 0;      // its range in branches_
  };
  // One possible next step of a hypothesis.
  struct Branch {
    int32_t hypothesis_index = 0, code = 0;
    float weight = 0;  // the joint probability of the hypothesis and this step
  };
  // One location's totals over all hypotheses.
  struct Marginal {
    int32_t code;
    double pruned_weight = 0;    // its merged weight at the previous step, if it was pruned there
    double probability = 0;      // at the current step
    double merged_weight = 0;    // the sum of the minor branches to this location
    Branch largest_branch = {};  // among those minor branches
  };

  void append_branches(size_t hypothesis_index, const Distribution& distribution);
  void expand_hypotheses();
  Marginal& get_marginal(const Hypothesis& hypothesis, int32_t code);
  void accumulate_marginals();
  std::span<const Prediction> rank_marginals();

  int get_beam_width() const;
  double get_major_branch_threshold() const;
  double compute_sampling_interval() const;
  Hypothesis extend_hypothesis(const Branch& branch, double weight, double quantile = 0) const;
  void select_hypotheses();

  Workspace& workspace_;
  const Prior& prior_;
  Context initial_context_;
  int32_t code_count_;  // code_count_ + i is the novel location of step i; it is never returned
  int k_;
  std::vector<int64_t> slot_seconds_;  // the initial and simulated steps' times, under time slots
  int step_ = 0;                       // the number of steps predicted so far

  std::vector<Hypothesis> hypotheses_;
  std::vector<Branch> branches_, major_branches_;
  std::vector<Marginal> marginals_;        // one per location that any branch has reached so far
  std::vector<int32_t> marginal_indices_;  // (code_count_) an index into marginals_, or 0 for none
};

}  // namespace nextloc
