// Location and user ids, which are integers or text.
#pragma once

#include <charconv>
#include <cstring>
#include <string>
#include <string_view>

#include "base/memory.h"

namespace nextloc {

constexpr int kMaxIdBytes = 256;  // of UTF-8; see check_id

// A fixed-size key. It is exact for integers and short text; for long text it is a 120-bit hash.
struct IdKey {
  // Stored in the top byte of `high`. For short text the byte is kShortText plus the length.
  enum Kind : uint64_t { kPositive, kNegative, kNone, kShortText, kLongText = 255 };
  static constexpr int kKindShift = 56;
  static constexpr size_t kMaxShortTextBytes = 15;

  uint64_t low = 0, high = kNone << kKindShift;

  bool operator==(const IdKey&) const = default;

  uint64_t get_kind() const { return high >> kKindShift; }
  bool is_integer() const { return get_kind() < kNone; }
  bool is_none() const { return get_kind() == kNone; }
  bool is_text() const { return get_kind() >= kShortText; }

  // Snapshots store these hashes, so the function must not change. The multiplier is an arbitrary
  // large odd number.
  uint64_t hash() const { return hash_mix(low + high * 0xD6E8FEB86659FD93u); }

  static IdKey from_integer(uint64_t value) { return {value, 0}; }
  static IdKey from_integer(int64_t value) {
    return {static_cast<uint64_t>(value), (value < 0 ? kNegative : kPositive) << kKindShift};
  }

  // The canonical decimal form of a 64-bit integer has that integer's key: "857", but not "0012".
  static IdKey from_text(std::string_view text) {
    const char *begin = text.data(), *end = begin + text.size();
    const bool is_negative = !text.empty() && text[0] == '-';
    if (text.size() > is_negative && (text[is_negative] != '0' || text.size() == 1)) {
      int64_t negative = 0;
      uint64_t positive = 0;
      const auto result = is_negative ? std::from_chars(begin, end, negative)
                                      : std::from_chars(begin, end, positive);
      if (result.ec == std::errc() && result.ptr == end)
        return is_negative ? from_integer(negative) : from_integer(positive);
    }
    IdKey key{0, 0};
    if (text.size() <= kMaxShortTextBytes) {
      for (size_t i = 0; i < text.size(); ++i)
        (i < 8 ? key.low : key.high) |= uint64_t{static_cast<uint8_t>(text[i])} << 8 * (i % 8);
      key.high |= (kShortText + text.size()) << kKindShift;
      return key;
    }
    key.high = text.size();
    for (size_t i = 0; i < text.size(); i += 8) {
      uint64_t word;  // the last word may overlap its predecessor
      std::memcpy(&word, i + 8 <= text.size() ? begin + i : end - 8, 8);
      key.low = hash_mix(hash_mix(key.low ^ word) + key.high);
      key.high = hash_mix(hash_mix(key.high + word) ^ key.low);
    }
    key.high |= kLongText << kKindShift;
    return key;
  }
};

// A key and the caller's original representation of the id. It does not own its text.
struct IdView {
  using DigitBuffer = char[20];  // fits any 64-bit integer

  IdKey key;
  std::string_view text;   // required only if key.is_text()
  bool is_string = false;  // the caller passed a string, even if the key is an integer
  bool is_stored = false;  // it comes from a snapshot, which may predate check_id

  IdView() = default;  // a missing id
  explicit IdView(int64_t value) : key(IdKey::from_integer(value)) {}
  explicit IdView(uint64_t value) : key(IdKey::from_integer(value)) {}
  explicit IdView(std::string_view value)
      : key(IdKey::from_text(value)), text(value), is_string(true) {}

  // An integer is formatted into `buffer`.
  std::string_view to_string(DigitBuffer& buffer) const {
    if (key.is_text() || key.is_none()) return text;
    char* const end = std::end(buffer);
    return {buffer, key.get_kind() == IdKey::kNegative
                        ? std::to_chars(buffer, end, static_cast<int64_t>(key.low)).ptr
                        : std::to_chars(buffer, end, key.low).ptr};
  }
  std::string to_string() const {
    DigitBuffer buffer;
    return std::string(to_string(buffer));
  }

  // Truncates a long id, escapes NUL, and quotes a string.
  std::string format_for_error() const {
    constexpr size_t kMaxBytes = 60;
    std::string result = to_string();
    if (result.size() > kMaxBytes) {
      size_t end = kMaxBytes;
      while (end && (result[end] & 0xC0) == 0x80) --end;  // do not split a UTF-8 sequence
      result.replace(end, result.size(), "...");
    }
    for (size_t index; (index = result.find('\0')) != std::string::npos;)
      result.replace(index, 1, "\\0");
    return is_string ? format_message("'", result, "'") : result;
  }
};

}  // namespace nextloc
