#include "config/model_config.h"

#include <algorithm>

#include "base/json.h"
#include "config/tensor_names.h"
#include "math/matrix.h"

namespace nextloc {
namespace {

constexpr int kMaxScorerSize = 1024;
constexpr int kMaxH3Resolution = 15;
constexpr const char* kUpgradeHint = "; if a later release wrote the file, upgrade nextloc-min";

// Returns the index of `value` in `names`, as an Enum.
template <class Enum>
Enum parse_enum(const Json& value, const std::vector<std::string_view>& names) {
  const auto match = std::ranges::find(names, value.get_string());
  check_argument(match != names.end(), "the value \"", value.get_string(), "\" of ",
                 value.get_key(), " is unknown", kUpgradeHint);
  return static_cast<Enum>(match - names.begin());
}

void check_format(const Json& header) {
  const int64_t format = header["format"].get_integer(1, INT32_MAX);
  const bool is_old = format < kModelFormat;
  if (format != kModelFormat)
    throw_error(is_old ? Error::kOldModel : Error::kBadArgument, "the file has format ", format,
                " and this release reads format ", kModelFormat, is_old ? "" : kUpgradeHint);
}

void parse_heads(const Json& header, ModelConfig& config) {
  const std::string& preset = header["preset"].get_string();
  config.head_type = parse_enum<HeadType>(header["preset"], {"paper", "compact"});
  config.precision = parse_enum<Precision>(header["precision"], {"float32", "int8", "int4"});
  check_argument(config.precision != kInt4 || config.head_type == HeadType::kSoftmax,
                 "precision int4 is invalid for preset ", preset);

  const std::vector<std::string_view> names = {"softmax", "copy", "stay"};  // HeadType's come first
  const size_t location_head = static_cast<size_t>(config.head_type), dwell_head = names.size() - 1;
  const std::vector<Json>& heads = header["heads"].get_elements();
  config.has_dwell_head = heads.size() == 2;
  bool is_valid = heads.size() == 1 || config.has_dwell_head;
  for (size_t i = 0; i < heads.size(); ++i)
    is_valid &= parse_enum<size_t>(heads[i], names) == (i ? dwell_head : location_head);
  check_argument(is_valid, "heads is invalid for preset ", preset, "; expected ",
                 names[location_head], ", optionally followed by stay");
}

void parse_feature_groups(const Json& header, ModelConfig& config) {
  std::vector<std::string_view> names;
  for (int group = 0; group < kGroupCount; ++group) names.push_back(get_feature_names(group).group);
  auto& groups = config.groups;
  for (const Json& name : header["features"].get_elements())
    groups.set(parse_enum<size_t>(name, names));
  if (config.head_type == HeadType::kCopy)
    check_argument(
        groups[kWindow] && groups[kTransitions] && (groups[kGeography] || !groups[kFixes]),
        "features is invalid for preset compact; expected window and transitions, and "
        "fixes only with geography");
  else
    check_argument(groups[kEmbedding] && groups.count() == 1,
                   "features is invalid for preset paper; expected only embedding");
  check_argument(groups[kTimes] || !config.has_dwell_head,
                 "heads has stay, which requires times in features");
  config.geometry = parse_enum<Geometry>(header["geometry"], {"none", "degrees", "grid"});
  check_argument(groups[kGeography] == (config.geometry != Geometry::kNone), "geometry ",
                 header["geometry"].get_string(), " is invalid ",
                 groups[kGeography] ? "with" : "without", " geography in features");
}

void parse_sizes(const Json& header, ModelConfig& config) {
  const auto get_size = [&](const char* key, int min_size, int max_size) {
    return static_cast<int>(header[key].get_integer(min_size, max_size));
  };
  const bool has_copy_head = config.head_type == HeadType::kCopy;
  config.location_count = get_size("locations", has_copy_head ? 0 : 1, kMaxLocations);
  config.window_size = get_size("window", 1, kMaxWindow);
  config.rnn_step_count = get_size("steps", 1, config.window_size);
  config.embedding_size =
      config.groups[kEmbedding] ? get_size("embedding", 1, kMaxUnits) : get_size("embedding", 0, 0);
  config.hidden_size = get_size("hidden", 1, kMaxUnits);
  config.layer_count = get_size("layers", 1, kMaxLayers);
  config.scorer_size = has_copy_head ? get_size("units", kFloatPadding, kMaxScorerSize) : 0;
  check_argument(config.scorer_size % kFloatPadding == 0, "units is ", config.scorer_size,
                 "; expected a multiple of ", kFloatPadding);
  config.visited_count = get_size("visited", 0, config.location_count);
  config.age_count = get_size("ages", 0, config.window_size);
  config.table_row_count = get_size("table_rows", 0, kMaxModelBytes);
  config.table_entry_count = get_size("table_entries", 0, kMaxModelBytes);
  config.id_encoding =
      parse_enum<ModelConfig::IdEncoding>(header["ids"], {"int64", "digits", "text"});
  config.id_bytes = get_size("id_bytes", 0, kMaxIdBytes * kMaxLocations);
}

void parse_step_rule(const Json& rule, ModelConfig& config) {
  const int64_t slot_seconds = rule["slot"].get_integer(0, kMaxSlotSeconds);
  config.rule = {.slot_ms = 1000 * slot_seconds,
                 .max_gap_ms = 1000 * rule["max_gap"].get_integer(slot_seconds, kMaxGapSeconds),
                 .moves = rule["moves"].get_boolean(),
                 .skips_missing = config.head_type == HeadType::kCopy};
  if (const Json* spans_gaps = rule.find("spans_gaps"))
    config.rule.spans_gaps = spans_gaps->get_boolean() && slot_seconds;
  check_argument(!slot_seconds || !config.rule.moves, "slot is ", slot_seconds,
                 "; expected 0 when moves is true");
  check_argument(!slot_seconds || !config.groups[kFixes], "slot is ", slot_seconds,
                 "; expected 0 with fixes in features, because slots have no fixes");
  if (const Json& resolution = rule["resolution"]; !resolution.is_null())
    config.rule.resolution = static_cast<int32_t>(resolution.get_integer(0, kMaxH3Resolution));
}

// Only Python uses the values that are discarded here. The accessors validate their types.
void parse_record_schema(const Json& schema, ModelConfig& config) {
  for (const Json& id : schema["missing"].get_elements())
    config.missing_ids.push_back(id.get_string());
  for (const Json& role : schema["columns"].get_members())
    for (const Json& name : role.get_elements()) name.get_string();
  const Json* parts = schema["columns"].find("location");
  config.location_part_count = parts ? static_cast<int>(parts->get_elements().size()) : 1;
  schema["time_format"].get_string();
  schema["clock_digits"].get_string();
  schema["slot_length"].get_integer(0, kMaxGapSeconds);
}

// The runtime does not use the metadata, but callers display it.
void check_metadata(const Json& header) {
  for (const Json& count : header["parameters"].get_members()) count.get_integer(0, kMaxModelBytes);
  for (const Json& score : header["validation"].get_members())
    check_argument(score.get_number() >= 0 && score.get_number() <= 1, "the validation score ",
                   score.get_key(), " is ", score.get_number(), "; expected 0 to 1");
  for (const Json& note : header["notes"].get_elements()) note.get_string();
  if (const Json* networks = header.find("distillation"))
    for (const Json& network : networks->get_members()) {
      network["precision"].get_string();
      for (const char* key : {"hidden", "parameters", "weight_bytes", "accuracy"})
        network[key].get_number();
    }
}

}  // namespace

[[gnu::cold]] ModelConfig ModelConfig::parse(std::string_view text) {
  const Json header = Json::parse(text, "the header");
  ModelConfig config{};
  check_format(header);
  parse_heads(header, config);
  parse_feature_groups(header, config);
  parse_sizes(header, config);
  parse_step_rule(header["rule"], config);
  parse_record_schema(header["conventions"], config);
  check_metadata(header);
  uint64_t byte_count = 0;
  for (const TensorSpec& spec : config.get_tensor_specs())
    if (spec.name != tensors::kLocations) byte_count += spec.type.get_byte_count();
  check_argument(byte_count <= kMaxModelBytes, "the tensors have ", byte_count,
                 " bytes, which is over the size limit of ", kMaxModelBytes);
  return config;
}

int ModelConfig::get_rnn_input_size() const {
  size_t input_size = embedding_size;
  for (int group = 0; group < kGroupCount; ++group)
    if (groups[group]) input_size += get_feature_names(group).step_names.size();
  return static_cast<int>(input_size);
}

[[gnu::cold]] std::vector<TensorSpec> ModelConfig::get_tensor_specs() const {
  std::vector<TensorSpec> specs;
  const auto add_tensor = [&](const std::string& name, const char* dtype, auto... shape) {
    specs.push_back({name, {dtype, {static_cast<uint64_t>(shape)...}}});
  };
  const auto add_matrix = [&](const std::string& name, int output_size, int input_size,
                              Precision type = kFloat32) {
    if (type == kInt4)
      add_tensor(name + tensors::kWeightSuffix, "|u1", output_size,
                 compute_row_bytes(type, input_size));
    else
      add_tensor(name + tensors::kWeightSuffix, type == kInt8 ? "|i1" : "<f4", output_size,
                 input_size);
    if (type != kFloat32) add_tensor(name + tensors::kScaleSuffix, "<f4", output_size);
  };
  const auto add_linear = [&](const std::string& name, int output_size, int input_size,
                              Precision type = kFloat32) {
    add_matrix(name, output_size, input_size, type);
    add_tensor(name + tensors::kBiasSuffix, "<f4", output_size);
  };

  if (id_encoding == kInt64)
    add_tensor(tensors::kLocations, "<i8", location_count);
  else
    add_tensor(tensors::kLocations, "|u1", id_bytes);
  if (head_type == HeadType::kSoftmax)
    add_tensor(tensors::kEmbedding, "<f4", location_count, embedding_size);
  else if (groups[kEmbedding])  // the last row is for unknown locations
    add_tensor(tensors::kEmbedding, "<f2", location_count + 1, embedding_size);
  // Only a matrix whose input is a tanh output can be quantized, because that input is bounded.
  for (int i = 0; i < layer_count; ++i) {
    add_linear(tensors::format_input_layer(i), hidden_size, i ? hidden_size : get_rnn_input_size(),
               i ? precision : kFloat32);
    add_matrix(tensors::format_recurrent_layer(i), hidden_size, hidden_size, precision);
  }
  add_linear(tensors::kProjectionLayer, get_head_output_size(), hidden_size, precision);
  if (head_type == HeadType::kSoftmax) return specs;

  add_matrix(tensors::kCandidateLayer, scorer_size, kFeatureCount<CandidateFeatures>);
  add_tensor(tensors::kAgeVectors, "<f4", age_count, scorer_size);
  if (groups[kPrior]) add_tensor(tensors::kPriorLogits, "<f4", location_count);
  if (groups[kTimes]) {
    for (const char* mode : kAttentionModes) {
      add_tensor(tensors::format_attention_table(mode), "<f2", kAttentionRowCount,
                 kAttentionHeadCount);
      add_matrix(tensors::format_attention_layer(mode), scorer_size, 2 * kAttentionHeadCount);
    }
  }
  if (groups[kGeography])
    add_matrix(tensors::kGeographyLayer, scorer_size, kFeatureCount<GeographyFeatures>);
  if (groups[kFixes]) add_matrix(tensors::kFixLayer, scorer_size, kFeatureCount<FixFeatures>);
  if (has_dwell_head) {
    add_linear(tensors::kDwellHiddenLayer, kDwellHiddenSize, get_rnn_input_size() - embedding_size);
    add_linear(tensors::kDwellHazardLayer, kDwellBinCount, kDwellHiddenSize);
    add_tensor(tensors::kDwellBinEnds, "<i4", kDwellBinCount);
  }
  if (geometry == Geometry::kDegrees) add_tensor(tensors::kPositions, "<i4", location_count, 2);
  add_tensor(tensors::kTransitionKeys, "<u8", table_row_count);
  add_tensor(tensors::kTransitionRowSizes, "|u1", table_row_count);
  add_tensor(tensors::kTransitionCodes, visited_count <= 1 << 16 ? "<u2" : "<i4",
             table_entry_count);
  add_tensor(tensors::kTransitionCounts, "<u2", table_entry_count);
  add_tensor(tensors::kVisitorCounts, "<u2", visited_count);
  return specs;
}

}  // namespace nextloc
