#include "ids/vocabulary.h"

#include <algorithm>

namespace nextloc {

Vocabulary::Vocabulary(IdViewTable locations, IdViewTable missing_ids, int part_count)
    : locations_(std::move(locations)),
      missing_ids_(std::move(missing_ids)),
      part_count_(part_count) {
  for (int32_t code = 0; code < size() && has_integer_ids_; ++code) {
    const IdView id = get_id(code);
    has_integer_ids_ = !id.key.is_text() || parse_id(id.text).kind == ParsedId::kInteger;
  }
}

int32_t Vocabulary::resolve_unmatched_id(IdView& id) const {
  const bool is_stored = id.is_stored;
  if (id.key.is_text()) {
    const IdKey unmatched_key = id.key;
    id = normalize_id(id, has_integer_ids_);
    const int32_t code = id.key == unmatched_key ? -1 : find(id.key);
    if (code >= 0) return code;
    if (!is_stored) check_id(id);
    if (has_integer_ids_ && size() && id.key.is_text()) check_thousands_separators(id);
  }
  if (!is_missing(id) && !(part_count_ > 1 && has_missing_part(id))) return kUnknown;
  // A stored step was a location under an earlier model, and a model swap must not discard it.
  return is_stored && !id.key.is_none() ? kUnknown : kMissing;
}

// Throws if `id` has too few parts.
bool Vocabulary::has_missing_part(const IdView& id) const {
  IdView::DigitBuffer buffer;
  const std::string_view text = id.to_string(buffer);
  int part_count = 0;
  bool is_any_missing = false;
  for (size_t begin = 0; begin <= text.size(); ++part_count) {
    const size_t end = std::min(text.find(kPartSeparator, begin), text.size());
    is_any_missing |= is_missing(normalize_id(IdView(text.substr(begin, end - begin)), false));
    begin = end + 1;
  }
  if (part_count < part_count_)
    throw_invalid_argument("the location ", id.format_for_error(), " has ", part_count,
                           " of this model's ", part_count_, " parts; pass them all, joined by '",
                           std::string_view(&kPartSeparator, 1), "'");
  return is_any_missing;
}

// A spreadsheet may export the known id 10007 as 10,007, which must not silently become unknown.
void Vocabulary::check_thousands_separators(const IdView& id) const {
  constexpr std::string_view kSeparators = ",.' \u00A0\u202F";
  constexpr size_t kDigitsPerGroup = 3;
  const size_t index = id.text.find_first_of(kSeparators);
  if (index == std::string_view::npos || index + kDigitsPerGroup >= id.text.size()) return;
  std::string digits;
  for (char byte : id.text)
    if (kSeparators.find(byte) == std::string_view::npos) digits += byte;
  if (find(IdKey::from_text(digits)) >= 0)
    throw_invalid_argument("the id ", id.format_for_error(), " has thousands separators; expected ",
                           digits);
}

}  // namespace nextloc
