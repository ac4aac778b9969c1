#include "model/loader.h"

#include <algorithm>

#include "base/utf8.h"
#include "config/tensor_names.h"

namespace nextloc {
namespace {

constexpr char kHeaderMember[] = "header";
constexpr size_t kMaxHeaderBytes = 1 << 20;
constexpr size_t kSlotsPerLocation = 16, kMaxInitialSlots = 1 << 21;

// Removes the first id and its terminator from `data`. `index` is for error messages.
IdView consume_text_id(std::string_view& data, bool is_text, size_t index) {
  const size_t length = data.find(kIdTerminator);
  check_argument(length && length < data.size() && is_utf8(data.substr(0, length)), "locations[",
                 index, "] is empty, unterminated or not UTF-8");
  IdView location(data.substr(0, length));
  location.is_string = is_text;
  check_argument(is_text || !location.key.is_text(), "locations[", index, "] is not an integer");
  data.remove_prefix(length + 1);
  return location;
}

}  // namespace

std::string load_header(const NpzArchive& archive) {
  if (archive.is_compressed(kHeaderMember))
    throw_error(Error::kOldModel, "the archive is compressed, which indicates format 1");
  return archive.read_byte_array(kHeaderMember, kMaxHeaderBytes);
}

Vocabulary load_vocabulary(const ModelConfig& config, const Weights& weights) {
  const size_t expected_count = config.location_count;
  const std::span<const char> bytes = weights.get_array<char>(tensors::kLocations);
  IdViewTable locations, missing_ids;
  // A low load factor means fewer collisions, and so fewer branch mispredictions. The tensor's size
  // also bounds the slot count, so that a corrupt header cannot cause a large allocation.
  const size_t max_count = std::min(expected_count, bytes.size());
  locations.reserve_slots(std::min(kSlotsPerLocation * max_count, kMaxInitialSlots));
  locations.reserve_keys(max_count);
  const auto add_location = [&](const IdView& location) {
    const size_t index = locations.size();
    check_argument(index < expected_count, "locations has too many ids; expected ", expected_count);
    check_argument(locations.find(location.key) < 0, "locations[", index, "] is a duplicate id");
    locations.insert(location);
  };
  if (config.id_encoding == ModelConfig::kInt64) {
    for (int64_t id : weights.get_array<int64_t>(tensors::kLocations)) add_location(IdView(id));
  } else {
    const bool is_text = config.id_encoding == ModelConfig::kText;
    for (std::string_view data(bytes.data(), bytes.size()); !data.empty();)
      add_location(consume_text_id(data, is_text, locations.size()));
  }
  check_argument(locations.size() == expected_count, "locations has ", locations.size(),
                 " ids; expected ", expected_count);
  for (const std::string& id : config.missing_ids) missing_ids.find_or_insert(IdView(id));
  return {std::move(locations), std::move(missing_ids), config.location_part_count};
}

void throw_load_error(const std::string& file_name, const Error& cause) {
  if (cause.kind == Error::kCannotRead) throw cause;
  if (cause.kind == Error::kOldModel)
    throw_error(Error::kOldModel, file_name, " must be upgraded: ", cause.what(),
                ". Run `nextloc-min upgrade OLD -o NEW`.");
  throw_error(Error::kBadModel, file_name, " is not a usable nextloc-min model: ", cause.what(),
              ". Copy it again, or create one with `nextloc-min train`.");
}

}  // namespace nextloc
