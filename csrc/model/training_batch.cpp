#include "model/training_batch.h"

#include <algorithm>

namespace nextloc {
namespace {

constexpr size_t kTypicalCandidateCount = 96;  // per window, to reserve memory

void check_size(const char* name, size_t size, size_t expected_size) {
  check_argument(size == expected_size, name, " has ", size, " elements; expected ", expected_size);
}

std::vector<Position> read_positions(const FoldStatistics::Arrays& arrays, size_t location_count) {
  check_size("positions", arrays.positions.size(), 2 * location_count);
  check_size("is_eligible", arrays.is_eligible.size(), location_count);
  std::vector<Position> positions;
  for (size_t i = 0; i < location_count; ++i)
    positions.push_back({arrays.positions[2 * i], arrays.positions[2 * i + 1]});
  return positions;
}

// Appends `row_count` rows, or as many rows of zeros if the window lacks the input for them.
template <class Features>
void append_rows(std::vector<float>& output, const Features* rows, size_t row_count,
                 bool is_present) {
  const float* values = reinterpret_cast<const float*>(rows);
  const size_t value_count = row_count * kFeatureCount<Features>;
  if (is_present)
    output.insert(output.end(), values, values + value_count);
  else
    output.resize(output.size() + value_count);
}

void append_ages(std::vector<float>& ages, const FeatureView& view, int age_count) {
  const size_t offset = ages.size();
  ages.resize(offset + view.window_candidate_count * age_count);
  for (const Visit* visit = view.visits; visit < view.visits + view.visit_count; ++visit)
    for (int age = visit->age; age < std::min(visit[1].age, age_count); ++age)
      ages[offset + visit->candidate * age_count + age] = 1;
}

// Per step: its candidate, then a row per factor in the two attention tables, stacked as "times"
// then "at".
void append_attention_indices(std::vector<int32_t>& indices, const FeatureView& view,
                              int step_count) {
  for (const AttentionIndices& step : std::span(view.attention_indices, step_count)) {
    indices.push_back(step.candidate);
    for (int factor = 0; factor < kAttentionFactorCount; ++factor)
      indices.push_back(view.has_query_time * kAttentionRowCount + step.rows[factor]);
  }
}

}  // namespace

CodedWindows::CodedWindows(const Arrays& arrays) : arrays_(arrays) {
  const size_t step_count = size() * width();
  check_argument(width() > 0, "width is ", width(), "; expected at least 1");
  check_size("codes", arrays.codes.size(), step_count);
  for (size_t row = 0; row < size(); ++row)
    check_argument(arrays.codes[(row + 1) * width() - 1] >= 0, "window ", row, " is empty");
  if (arrays.seconds.data()) check_size("seconds", arrays.seconds.size(), step_count);
  if (arrays.query_seconds.data()) check_row_count("query_seconds", arrays.query_seconds.size());
  if (arrays.fixes.data())
    check_size("fixes", arrays.fixes.size(), size() * sizeof(Fixes) / sizeof(int32_t));
  if (arrays.has_positions.data()) check_row_count("has_positions", arrays.has_positions.size());
  check_argument(arrays.unknown_positions.size() % 2 == 0, "unknown_positions has ",
                 arrays.unknown_positions.size(), " elements; expected pairs");
}

Context CodedWindows::operator[](size_t row) const {
  const size_t end = (row + 1) * width();
  int length = 1;
  while (length < width() && arrays_.codes[end - 1 - length] >= 0) ++length;
  Context context{&arrays_.codes[end - length], length};
  if (!arrays_.seconds.empty() && arrays_.seconds[end - 1] != kNoTime) {
    context.seconds = &arrays_.seconds[end - length];
    if (!arrays_.query_seconds.empty()) context.query_seconds = arrays_.query_seconds[row];
  }
  if (!arrays_.fixes.empty())
    context.fixes = reinterpret_cast<const Fixes*>(arrays_.fixes.data())[row];
  if (arrays_.has_positions.empty() || arrays_.has_positions[row])
    context.unknown_positions = {
        reinterpret_cast<const Position*>(arrays_.unknown_positions.data()),
        arrays_.unknown_positions.size() / 2};
  return context;
}

void CodedWindows::check_width(const ModelConfig& config) const {
  check_argument(width() <= config.window_size, "windows has width ", width(),
                 "; expected at most the model's window of ", config.window_size);
}

void CodedWindows::check_row_count(const char* name, size_t length) const {
  check_size(name, length, size());
}

FoldStatistics::FoldStatistics(std::string_view header, const Arrays& arrays)
    : config(ModelConfig::parse(header)),
      transitions(arrays.keys, arrays.sizes, arrays.locations, arrays.counts, arrays.user_counts,
                  config.location_count),
      spatial_index(config.geometry, read_positions(arrays, config.location_count),
                    arrays.is_eligible),
      prior(transitions.compute_prior_weights(arrays.is_eligible)),
      extractor(config, transitions, spatial_index) {}

TrainingBatch build_training_batch(std::span<FoldStatistics* const> folds,
                                   std::span<const int32_t> fold_indices,
                                   const CodedWindows& windows, std::span<const int32_t> targets) {
  check_argument(!folds.empty() && std::ranges::find(folds, nullptr) == folds.end(),
                 "folds is empty or has a null element");
  const ModelConfig& config = folds[0]->config;
  windows.check_width(config);
  windows.check_row_count("fold_indices", fold_indices.size());
  windows.check_row_count("targets", targets.size());

  const FeatureBuffers buffers(config, 1);
  const size_t step_stride = config.get_rnn_input_size() - config.embedding_size;
  TrainingBatch batch;
  batch.step_feature_count = config.rnn_step_count * step_stride;
  batch.step_features.resize(windows.size() * batch.step_feature_count);
  batch.candidate_features.reserve(windows.size() * kTypicalCandidateCount *
                                   kFeatureCount<CandidateFeatures>);

  for (size_t row = 0; row < windows.size(); ++row) {
    const size_t fold_index = fold_indices[row];
    check_argument(fold_index < folds.size(), "fold_indices has the value ", fold_indices[row],
                   "; expected an index below ", folds.size());
    FoldStatistics& fold = *folds[fold_index];
    float* step_features = batch.step_features.data() + row * batch.step_feature_count;
    FeatureView view = buffers.get_view(0, 0, step_features, step_stride);
    {
      const std::lock_guard lock(fold.extractor_mutex);
      fold.extractor.extract_features(windows[row], view);
    }

    const int attended_step_count = view.has_times ? view.get_window_length() : 0;
    batch.counts.insert(batch.counts.end(),
                        {view.candidate_count, view.window_candidate_count, attended_step_count});
    batch.target_priors.push_back(fold.prior.get_probability(targets[row]));
    batch.codes.insert(batch.codes.end(), view.codes, view.codes + view.candidate_count);
    for (const int32_t code : std::span(view.codes, view.candidate_count))
      batch.priors.push_back(fold.prior.get_probability(code));
    append_rows(batch.candidate_features, view.candidates, view.candidate_count,
                /*is_present=*/true);
    if (config.groups[kGeography])
      append_rows(batch.geography_features, view.geography, view.candidate_count,
                  view.has_geography);
    if (config.groups[kFixes])
      append_rows(batch.fix_features, view.fixes, view.candidate_count, view.has_fixes);
    append_ages(batch.ages, view, config.age_count);
    append_attention_indices(batch.attention_indices, view, attended_step_count);
  }
  return batch;
}

void collect_transition_updates(const CodedWindows& windows, std::span<const int32_t> targets,
                                int location_count, uint64_t* keys, int32_t* locations) {
  windows.check_row_count("targets", targets.size());
  std::vector<Visit> visits(windows.width() + 1);
  for (size_t row = 0; row < windows.size(); ++row) {
    const LastMoves moves(visits.data(), find_visits(windows[row], visits.data()));
    get_transition_updates(moves, targets[row], location_count, keys + row * kUpdatesPerStep,
                           locations + row * kUpdatesPerStep);
  }
}

}  // namespace nextloc
