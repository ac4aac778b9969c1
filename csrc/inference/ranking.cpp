#include "inference/ranking.h"

#include <algorithm>

namespace nextloc {
namespace {

constexpr int kMaxInsertionCount = 64;  // above this, a sort is faster than the kernel's top_k
// Lists that end by coverage are usually short, so their length limit starts low and grows.
constexpr int kInitialLimit = 12, kLimitGrowthFactor = 5;

}  // namespace

Ranker::Ranker(const Kernels& kernels, const Prior& prior)
    : kernels_(kernels),
      prior_(prior),
      entry_order_(kMaxInsertionCount),
      is_entry_(prior.probabilities.size()) {}

// Writes the indices of the top entries with nonzero mass to entry_order_, and returns their count.
int Ranker::sort_entries(const Distribution& distribution, int max_count) {
  const float* mass = distribution.mass;
  if (max_count <= kMaxInsertionCount)
    return kernels_.top_k(mass, round_up(distribution.count, kFloatPadding), max_count,
                          entry_order_.data());
  entry_order_.resize(std::max<size_t>(entry_order_.size(), distribution.count));
  int32_t *begin = entry_order_.data(), *end = begin;
  for (int i = 0; i < distribution.count; ++i)
    if (mass[i] > 0) *end++ = i;
  const int sorted_count = std::min(max_count, static_cast<int>(end - begin));
  const auto ranks_before = [mass](int left, int right) {
    return mass[left] > mass[right] || (mass[left] == mass[right] && left < right);
  };
  std::nth_element(begin, begin + sorted_count, end, ranks_before);
  std::sort(begin, begin + sorted_count, ranks_before);
  return sorted_count;
}

void Ranker::set_entry_flags(const Distribution& distribution, bool value) {
  for (int i = 0; i < distribution.count; ++i)
    if (prior_.contains(distribution.get_code(i))) is_entry_[distribution.get_code(i)] = value;
}

// Returns whether the query accepts further results.
inline bool Ranker::append_result(int32_t code, float probability, const Query& query) {
  is_limit_reached_ = probability < query.min_probability;
  if (is_limit_reached_) return false;
  results_.push_back({code, probability});
  cumulative_probability_ += probability;
  is_limit_reached_ = query.coverage && cumulative_probability_ >= *query.coverage;
  return !is_limit_reached_;
}

// A two-way merge of the sorted entries and the tail, which is sorted by the prior.
void Ranker::merge_with_tail(const Distribution& distribution, int sorted_count, int max_count,
                             const Query& query) {
  const int32_t *entry = entry_order_.data(), *entry_end = entry + sorted_count;
  const int32_t *tail_code = prior_.sorted_codes.data(),
                *tail_end = tail_code + prior_.sorted_codes.size();
  // Reserved so that nothing can throw while is_entry_ has flags set.
  results_.reserve(std::min<size_t>(max_count, sorted_count + prior_.sorted_codes.size()));
  bool are_flags_set = false;  // set lazily, since short lists seldom reach the tail
  for (bool accepts_more = true;
       accepts_more && results_.size() < static_cast<size_t>(max_count);) {
    const float tail_mass =
        tail_code < tail_end ? distribution.prior_mass * prior_.probabilities[*tail_code] : 0;
    if (entry < entry_end && distribution.mass[*entry] >= tail_mass) {
      accepts_more = append_result(distribution.get_code(*entry),
                                   distribution.normalize_mass(distribution.mass[*entry]), query);
      ++entry;
    } else if (tail_mass > 0) {
      if (!are_flags_set) set_entry_flags(distribution, true);
      are_flags_set = true;
      if (!is_entry_[*tail_code])
        accepts_more = append_result(*tail_code, distribution.normalize_mass(tail_mass), query);
      ++tail_code;
    } else {
      break;
    }
  }
  if (are_flags_set) set_entry_flags(distribution, false);
}

void Ranker::select_allowed(const Distribution& distribution, const Query& query) {
  const std::vector<int32_t>& allowed = *query.allowed;
  struct Candidate {
    int32_t code;
    float mass;
  };
  // Collected in tie-breaking order: the entries, then the tail in the prior's order.
  std::vector<Candidate> candidates;
  candidates.reserve(allowed.size());
  if (!distribution.codes) {
    for (int32_t code : allowed)
      if (code < distribution.count) candidates.push_back({code, distribution.mass[code]});
  } else {
    for (int i = 0; i < distribution.count; ++i)
      if (std::ranges::binary_search(allowed, distribution.codes[i]))
        candidates.push_back({distribution.codes[i], distribution.mass[i]});
    const size_t entry_count = candidates.size();
    set_entry_flags(distribution, true);
    for (int32_t code : allowed)
      if (prior_.contains(code) && !is_entry_[code])
        candidates.push_back({code, distribution.prior_mass * prior_.probabilities[code]});
    set_entry_flags(distribution, false);
    std::sort(candidates.begin() + entry_count, candidates.end(),
              [&](Candidate left, Candidate right) {
                return prior_.ranks_before(left.code, right.code);
              });
  }
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::mass);
  candidates.resize(std::min<size_t>(candidates.size(), query.max_results));
  for (const auto& [code, mass] : candidates)
    if (!(mass > 0) || !append_result(code, distribution.normalize_mass(mass), query)) break;
}

std::span<const Prediction> Ranker::select_top(const Distribution& distribution,
                                               const Query& query) {
  int limit = query.coverage ? std::min(query.max_results, kInitialLimit) : query.max_results;
  while (true) {
    results_.clear();
    cumulative_probability_ = 0;
    is_limit_reached_ = false;
    if (query.allowed) {
      select_allowed(distribution, query);
      return results_;
    }
    const int sorted_count = sort_entries(distribution, limit);
    // If every entry is sorted, a single merge gives the whole list.
    if (sorted_count < limit) limit = query.max_results;
    merge_with_tail(distribution, sorted_count, limit, query);
    if (is_limit_reached_ || limit == query.max_results) return results_;
    limit =
        static_cast<int>(std::min<int64_t>(query.max_results, int64_t{kLimitGrowthFactor} * limit));
  }
}

Ranker::TargetRank Ranker::rank_target(const Distribution& distribution, int32_t code) const {
  const int32_t* codes = distribution.codes;
  const int entry_count = distribution.count;
  const int index = codes ? static_cast<int>(std::find(codes, codes + entry_count, code) - codes)
                          : std::min(code, entry_count);
  const bool is_entry = index < entry_count;
  if (!is_entry && !prior_.contains(code)) return {0, distribution.novel_probability};
  const float mass =
      is_entry ? distribution.mass[index] : distribution.prior_mass * prior_.probabilities[code];
  int rank = 1;
  for (int i = 0; i < index; ++i) rank += distribution.mass[i] >= mass;
  for (int i = index + 1; i < entry_count; ++i) rank += distribution.mass[i] > mass;
  if (distribution.prior_mass) {
    const auto outranks_target = [&](int32_t tail_code) {
      return is_entry ? distribution.prior_mass * prior_.probabilities[tail_code] > mass
                      : prior_.ranks_before(tail_code, code);
    };
    rank += static_cast<int>(std::ranges::partition_point(prior_.sorted_codes, outranks_target) -
                             prior_.sorted_codes.begin());
    // The entries are in the prior too, and were already counted above.
    for (int i = 0; i < entry_count; ++i)
      rank -= prior_.contains(codes[i]) && outranks_target(codes[i]);
  }
  return {rank, distribution.normalize_mass(mass)};
}

}  // namespace nextloc
