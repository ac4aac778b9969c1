// A model file's validated header, and the tensors that it implies.
#pragma once

#include <bitset>
#include <string>
#include <vector>

#include "base/npz.h"
#include "config/feature_schema.h"
#include "config/position.h"
#include "config/step_rule.h"
#include "ids/id.h"
#include "math/kernels.h"

namespace nextloc {

constexpr int kModelFormat = 2;

// A model that exceeds one of these limits is rejected. docs/limits.md lists them.
constexpr int kMaxLocations = 1'000'000;  // three codes must fit one 64-bit transition key
constexpr int kMaxWindow = 1024;
constexpr int kMaxLayers = 16;
constexpr int kMaxUnits = 65'536;  // an int8 sum is at most 255 * 127 * 65,536 < 2^31
constexpr int64_t kMaxModelBytes = 1'500'000'000;  // below the 2 GiB limit of a zip without ZIP64

// The dwell head's hidden units, and the duration bins for which it outputs a hazard.
constexpr int kDwellHiddenSize = 32, kDwellBinCount = 32;

// The output layer. The "paper" preset has kSoftmax, which scores every location in the vocabulary.
// The "compact" preset has kCopy, which scores a set of candidates.
enum class HeadType { kSoftmax, kCopy };

// Offsets into the copy head's output vector.
struct CopyHeadLayout {
  int query;           // (embedding_size) multiplied with each candidate's embedding
  int scorer_bias;     // (scorer_size)
  int scorer_weights;  // (scorer_size)
  int prior_mass;      // the logit of "any known location"
  int novel_location;  // the logit of a location outside both the vocabulary and the window
  int size;

  CopyHeadLayout(int embedding_size, int scorer_size)
      : query(0),
        scorer_bias(query + embedding_size),
        scorer_weights(scorer_bias + scorer_size),
        prior_mass(scorer_weights + scorer_size),
        novel_location(prior_mass + 1),
        size(novel_location + 1) {}
};

struct TensorSpec {
  std::string name;
  ArrayType type;
};

struct ModelConfig {
  // The encoding of the tensor "locations". kDigits is for integers that do not fit int64.
  enum IdEncoding { kInt64, kDigits, kText };

  HeadType head_type;
  bool has_dwell_head;  // a second head predicts the remaining dwell time
  Precision precision;  // of the matrices whose input is a tanh output
  std::bitset<kGroupCount> groups;
  Geometry geometry;  // kNone unless groups[kGeography]
  int location_count;
  int visited_count;   // the first locations, which have visitor counts; the rest are from --places
  int window_size;     // the maximum number of steps in a context
  int rnn_step_count;  // the newest steps, which the RNN reads
  int embedding_size;  // 0 unless groups[kEmbedding]
  int hidden_size;
  int layer_count;
  int scorer_size;  // the hidden units of the copy head's scorer
  int age_count;    // the newest steps, which have a learned vector per age
  uint64_t table_row_count, table_entry_count;
  IdEncoding id_encoding;
  uint64_t id_bytes;  // the size of "locations", unless id_encoding is kInt64

  StepRule rule;
  std::vector<std::string> missing_ids;  // ids that denote a missing location
  int location_part_count;

  // Throws kOldModel for an earlier format, and kBadArgument for any other invalid header.
  static ModelConfig parse(std::string_view header);

  int get_rnn_input_size() const;  // of the first layer
  int get_head_output_size() const {
    return head_type == HeadType::kCopy ? CopyHeadLayout(embedding_size, scorer_size).size
                                        : location_count;
  }
  std::vector<TensorSpec> get_tensor_specs() const;  // every archive member except the header
};

}  // namespace nextloc
