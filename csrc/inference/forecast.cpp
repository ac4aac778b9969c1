// Each hypothesis costs one prediction per step, so the beam is narrow:
// - A major branch, whose weight reaches a threshold, becomes a hypothesis of its own.
// - The minor branches to one location are merged, and continue with the largest one's history.
// - Locations whose merged weight is still too low are pruned and resampled systematically. The
//   samples carry the pruned weight, so that no probability mass is lost.
#include "inference/forecast.h"

namespace nextloc {
namespace {

// The beam widths for the second step, the third and all later ones, for k up to kBaseResultCount.
// They scale linearly for a larger k. They were tuned on real validation data.
constexpr int kBeamWidths[] = {6, 11, 18};
constexpr int kBaseResultCount = 5, kMaxBeamWidth = 128;
// In units of 1 / beam width: the minimum weight of a major branch, and of any hypothesis.
constexpr double kMajorBranchWeight = 2, kMinHypothesisWeight = 0.25;
constexpr size_t kTypicalBranchCount = 128;  // per hypothesis; reserved to avoid reallocation

}  // namespace

Forecast::Forecast(const Context& context, int32_t code_count, int k, Workspace& workspace)
    : workspace_(workspace),
      prior_(workspace.model.get_prior()),
      initial_context_(context),
      code_count_(code_count),
      k_(k),
      hypotheses_{{{context.codes, context.codes + context.length}, 1}},
      marginals_(kFirstLocationIndex, {kTailCode}),
      marginal_indices_(code_count) {
  branches_.reserve(kBeamWidths[0] * kTypicalBranchCount);
  marginals_.reserve(kTypicalBranchCount);
  // The times of simulated steps are known only under time slots.
  if (workspace.model.get_config().rule.slot_ms && context.seconds)
    slot_seconds_.assign(context.seconds, context.seconds + context.length);
}

std::span<const Prediction> Forecast::predict_next_step() {
  if (step_ == 0) {
    step_ = 1;
    const Distribution distribution = workspace_.compute_distribution(initial_context_);
    append_branches(0, distribution);
    return workspace_.ranker.select_top(distribution, {k_});  // identical to a single prediction
  }
  if (step_ == 1) accumulate_marginals();  // deferred, since the first result did not need it
  select_hypotheses();
  ++step_;
  expand_hypotheses();
  accumulate_marginals();
  return rank_marginals();
}

// Expansion

void Forecast::append_branches(size_t hypothesis_index, const Distribution& distribution) {
  Hypothesis& hypothesis = hypotheses_[hypothesis_index];
  const int entry_count = distribution.count;
  hypothesis.branch_begin = branches_.size();
  hypothesis.branch_end = hypothesis.branch_begin + entry_count + 2;
  branches_.resize(hypothesis.branch_end);
  Branch* output = &branches_[hypothesis.branch_begin];
  const int32_t parent = static_cast<int32_t>(hypothesis_index);
  const float weight = static_cast<float>(hypothesis.weight), scale = weight * distribution.scale;
  for (int i = 0; i < entry_count; ++i)
    output[i] = {parent, distribution.get_code(i),
                 scale * distribution.get_mass_without_prior(i, prior_)};
  output[entry_count] = {parent, code_count_ + step_, weight * distribution.novel_probability};
  output[entry_count + 1] = {parent, kTailCode, scale * distribution.prior_mass};
}

void Forecast::expand_hypotheses() {
  const int64_t slot_ms = workspace_.model.get_config().rule.slot_ms;
  if (!slot_seconds_.empty()) slot_seconds_.push_back(slot_seconds_.back() + slot_ms / 1000);
  const auto build_context = [&](size_t row, ContextBuffer) {
    const std::vector<int32_t>& codes = hypotheses_[row].codes;
    Context context{codes.data(), static_cast<int>(codes.size())};
    context.unknown_positions = initial_context_.unknown_positions;
    if (!slot_seconds_.empty())
      context.seconds = &slot_seconds_[slot_seconds_.size() - codes.size()];
    return context;
  };
  branches_.clear();
  for_each_distribution({0, hypotheses_.size(), build_context, {&workspace_}},
                        [&](size_t, size_t row, const Distribution& distribution) {
                          append_branches(row, distribution);
                        });
}

// A location that was sampled from the prior represents the whole tail, so its weight goes to the
// tail. The reference is valid until the next call.
inline Forecast::Marginal& Forecast::get_marginal(const Hypothesis& hypothesis, int32_t code) {
  if (code == kTailCode) return marginals_[kTailIndex];
  if (code >= code_count_) return marginals_[kNovelIndex];
  for (int32_t sampled_code : hypothesis.sampled_locations)
    if (code == sampled_code) return marginals_[kTailIndex];
  if (!marginal_indices_[code]) {
    marginal_indices_[code] = static_cast<int32_t>(marginals_.size());
    marginals_.push_back({code});
  }
  return marginals_[marginal_indices_[code]];
}

// Sums in the order of the hypotheses, so the order in which they were computed has no effect.
void Forecast::accumulate_marginals() {
  double total_pruned_weight = 0, sample_stay_weight = 0;
  for (Marginal& marginal : marginals_) {
    total_pruned_weight += marginal.pruned_weight;
    marginal = {marginal.code, marginal.pruned_weight};
  }
  major_branches_.clear();
  const double major_threshold = get_major_branch_threshold();
  for (const Hypothesis& hypothesis : hypotheses_) {
    const size_t branch_count = hypothesis.branch_end - hypothesis.branch_begin;
    for (const Branch& branch : std::span(&branches_[hypothesis.branch_begin], branch_count)) {
      if (branch.weight <= 0) continue;
      Marginal& marginal = get_marginal(hypothesis, branch.code);
      const bool is_sample_stay = hypothesis.is_sample && branch.code == hypothesis.codes.back();
      (is_sample_stay ? sample_stay_weight : marginal.probability) += branch.weight;
      if (branch.weight >= major_threshold && branch.code != kTailCode) {
        major_branches_.push_back(branch);
      } else {
        marginal.merged_weight += branch.weight;
        if (branch.weight > marginal.largest_branch.weight) marginal.largest_branch = branch;
      }
    }
  }
  // A sample's self-transition represents staying at any pruned location, not only at its own.
  const double stay_rate = sample_stay_weight ? sample_stay_weight / total_pruned_weight : 0;
  for (Marginal& marginal : marginals_) marginal.probability += stay_rate * marginal.pruned_weight;
}

std::span<const Prediction> Forecast::rank_marginals() {
  const double tail_mass = marginals_[kTailIndex].probability;
  const int entry_count = static_cast<int>(marginals_.size()) - kFirstLocationIndex;
  // Never empty, because null codes denote a dense distribution.
  std::vector<int32_t> codes(entry_count + 1);
  std::vector<float> mass(entry_count + kFloatPadding);
  for (int i = 0; i < entry_count; ++i) {
    const Marginal& marginal = marginals_[kFirstLocationIndex + i];
    codes[i] = marginal.code;
    mass[i] = static_cast<float>(marginal.probability +
                                 tail_mass * prior_.get_probability(marginal.code));
  }
  const Distribution distribution{mass.data(), codes.data(), entry_count, 1,
                                  static_cast<float>(tail_mass)};
  return workspace_.ranker.select_top(distribution, {k_});
}

// Pruning and resampling

int Forecast::get_beam_width() const {
  const int64_t base_width = kBeamWidths[std::min<size_t>(step_, std::size(kBeamWidths)) - 1];
  const int64_t width = base_width * std::max(k_, kBaseResultCount) / kBaseResultCount;
  return static_cast<int>(std::min<int64_t>(width, kMaxBeamWidth));
}

// If the vocabulary is so small that every branch fits in the beam, the forecast is exact.
double Forecast::get_major_branch_threshold() const {
  const bool has_novel_locations = workspace_.model.get_config().head_type == HeadType::kCopy;
  const size_t max_branch_count = code_count_ + (has_novel_locations ? step_ : 0);
  const bool is_exact =
      prior_.probabilities.empty() && hypotheses_.size() * max_branch_count <= kMaxBeamWidth;
  return is_exact ? 0 : kMajorBranchWeight / get_beam_width();
}

// A location whose merged weight reaches this interval is kept, and the others are sampled at this
// interval. It is lowered until the major branches, kept locations and samples fill the beam.
double Forecast::compute_sampling_interval() const {
  const double min_weight = kMinHypothesisWeight / get_beam_width();
  double remaining_weight = 0;
  std::vector<double> candidate_weights;  // of the locations that may be kept
  candidate_weights.reserve(marginals_.size());
  for (size_t i = 0; i < marginals_.size(); ++i) {
    const double weight = marginals_[i].merged_weight;
    remaining_weight += weight;
    if (i != kTailIndex && weight >= min_weight) candidate_weights.push_back(weight);
  }
  std::ranges::sort(candidate_weights, std::greater());
  int sample_count = std::max(get_beam_width() - static_cast<int>(major_branches_.size()), 1);
  for (double weight : candidate_weights) {
    if (sample_count == 1 || weight < remaining_weight / sample_count) break;
    remaining_weight -= weight;
    --sample_count;
  }
  return std::max(remaining_weight / sample_count, min_weight);
}

// For a branch to kTailCode, the new step is the location at `quantile` of the prior.
Forecast::Hypothesis Forecast::extend_hypothesis(const Branch& branch, double weight,
                                                 double quantile) const {
  const Hypothesis& parent = hypotheses_[branch.hypothesis_index];
  const int32_t code = branch.code == kTailCode ? prior_.sample_code(quantile) : branch.code;
  const bool is_window_full =
      parent.codes.size() == static_cast<size_t>(workspace_.model.get_config().window_size);
  Hypothesis child{{}, weight, parent.sampled_locations};
  child.codes.reserve(parent.codes.size() + 1);
  child.codes.assign(parent.codes.begin() + is_window_full, parent.codes.end());
  child.codes.push_back(code);
  if (branch.code == kTailCode && !std::ranges::count(parent.codes, code))
    child.sampled_locations.push_back(code);
  return child;
}

void Forecast::select_hypotheses() {
  std::vector<Hypothesis> selected;
  selected.reserve(get_beam_width());
  for (const Branch& branch : major_branches_)
    selected.push_back(extend_hypothesis(branch, branch.weight));

  const double interval = compute_sampling_interval();
  double total_pruned_weight = 0, next_sample = interval / 2;
  int sample_count = 0;
  for (size_t i = 0; i < marginals_.size(); ++i) {
    Marginal& marginal = marginals_[i];
    const bool is_kept = marginal.merged_weight >= interval && i != kTailIndex;
    if (is_kept)
      selected.push_back(extend_hypothesis(marginal.largest_branch, marginal.merged_weight));
    marginal.pruned_weight = is_kept ? 0 : marginal.merged_weight;
    for (; next_sample < total_pruned_weight + marginal.pruned_weight; next_sample += interval) {
      const double quantile = (next_sample - total_pruned_weight) / marginal.pruned_weight;
      selected.push_back(extend_hypothesis(marginal.largest_branch, 0, quantile));
      selected.back().is_sample = true;
      ++sample_count;
    }
    total_pruned_weight += marginal.pruned_weight;
  }

  // If the pruned weight is too small for one sample, the other hypotheses are renormalized.
  const double normalizer = sample_count ? 1 : 1 / (1 - total_pruned_weight);
  for (Hypothesis& hypothesis : selected)
    hypothesis.weight =
        hypothesis.is_sample ? total_pruned_weight / sample_count : normalizer * hypothesis.weight;
  hypotheses_ = std::move(selected);
}

}  // namespace nextloc
