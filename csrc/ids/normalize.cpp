#include "ids/normalize.h"

#include <algorithm>
#include <array>

namespace nextloc {
namespace {

constexpr size_t kMaxExponentDigits = 3;  // as in any double
// From 2^53, a double cannot represent every integer.
constexpr double kMinInexactDouble = 0x1p53;
// Spreadsheets round numbers of 12 or more digits to 1.23457E+11, whereas R's 1e+05 is exact.
constexpr double kMinRoundedBySpreadsheet = 1e11;

// Unicode's non-ASCII whitespace, in UTF-8.
constexpr std::string_view kUnicodeSpaces[] = {"\u0085", "\u00A0", "\u1680", "\u2000", "\u2001",
                                               "\u2002", "\u2003", "\u2004", "\u2005", "\u2006",
                                               "\u2007", "\u2008", "\u2009", "\u200A", "\u2028",
                                               "\u2029", "\u202F", "\u205F", "\u3000"};

// Returns the byte count of the first or last character if it is whitespace, otherwise 0.
size_t get_space_size(std::string_view text, bool is_suffix) {
  if (text.empty()) return 0;
  const unsigned char byte = is_suffix ? text.back() : text.front();
  // As in Python's str.isspace, which includes the separators 0x1C to 0x1F.
  if (byte < 0x80) return (byte >= '\t' && byte <= '\r') || (byte >= 0x1C && byte <= ' ');
  for (std::string_view space : kUnicodeSpaces)
    if (is_suffix ? text.ends_with(space) : text.starts_with(space)) return space.size();
  return 0;
}

// By first byte. Most ids skip the search of kMissingTokens, which saves 10% of a tracker update.
constexpr std::array<bool, 256> kStartsMissingToken = [] {
  std::array<bool, 256> table{};
  for (std::string_view token : kMissingTokens)
    if (!token.empty()) table[static_cast<uint8_t>(token[0])] = true;
  return table;
}();

bool is_missing_token(std::string_view text) {
  return (text.empty() || kStartsMissingToken[static_cast<uint8_t>(text[0])]) &&
         std::ranges::find(kMissingTokens, text) != std::end(kMissingTokens);
}

bool consume_char(std::string_view& text, char expected) {
  const bool is_match = text.starts_with(expected);
  text.remove_prefix(is_match);
  return is_match;
}

std::string_view consume_digits(std::string_view& text) {
  size_t count = 0;
  while (count < text.size() && text[count] >= '0' && text[count] <= '9') ++count;
  const std::string_view digits = text.substr(0, count);
  text.remove_prefix(count);
  return digits;
}

// The result is exact below 2^53, and at least 2^53 otherwise.
double append_digits(double value, std::string_view digits) {
  for (char digit : digits) value = 10 * value + (digit - '0');
  return value;
}

}  // namespace

ParsedId parse_id(std::string_view text) {
  using enum ParsedId::Kind;
  while (const size_t size = get_space_size(text, false)) text.remove_prefix(size);
  while (const size_t size = get_space_size(text, true)) text.remove_suffix(size);

  std::string_view remaining = text;
  const bool is_negative = consume_char(remaining, '-');
  const std::string_view digits = consume_digits(remaining);
  if (digits.empty()) return {is_missing_token(text) ? kMissingToken : kText, text};
  if (remaining.empty()) return {kInteger, text};

  const bool has_point = consume_char(remaining, '.');
  const std::string_view fraction = consume_digits(remaining);
  if (has_point && fraction.empty()) return {kText, text};
  const bool has_exponent = !remaining.empty();
  size_t exponent = 0;
  if (has_exponent) {
    if (digits.size() != 1 || !(consume_char(remaining, 'e') || consume_char(remaining, 'E')))
      return {kText, text};
    // Java omits the sign. Without a sign or a point, as in 1e5, the id may be hexadecimal.
    if (!consume_char(remaining, '+') && !has_point) return {kText, text};
    const std::string_view exponent_digits = consume_digits(remaining);
    if (exponent_digits.empty() || exponent_digits.size() > kMaxExponentDigits ||
        !remaining.empty())
      return {kText, text};
    exponent = static_cast<size_t>(append_digits(0, exponent_digits));
  }

  // The exponent shifts digits from the fraction to the integer part, and then appends zeros.
  const size_t shift = std::min(exponent, fraction.size());
  if (fraction.find_first_not_of('0', shift) != std::string_view::npos) return {kText, text};
  double value = append_digits(append_digits(0, digits), fraction.substr(0, shift));
  for (size_t zero_count = exponent - shift; zero_count; --zero_count) value *= 10;
  if (value >= (exponent > shift ? kMinRoundedBySpreadsheet : kMinInexactDouble))
    return {kInexactFloat, text};
  return {kExactFloat, text, has_exponent ? "" : text.substr(0, is_negative + digits.size()),
          static_cast<int64_t>(is_negative ? -value : value)};
}

IdView normalize_id(const IdView& id, bool normalize_numbers) {
  if (!id.key.is_text()) return id;
  const ParsedId parsed = parse_id(id.text);
  if (parsed.kind == ParsedId::kMissingToken) return {};
  if (normalize_numbers && parsed.kind == ParsedId::kInexactFloat)
    throw_invalid_argument("the id ", IdView(parsed.text).format_for_error(),
                           " was converted to floating point and has lost digits; "
                           "export it again as text or an integer");
  if (normalize_numbers && parsed.kind == ParsedId::kExactFloat) {
    IdView integer =
        parsed.integer_part.empty() ? IdView(parsed.value) : IdView(parsed.integer_part);
    integer.is_string = true;
    return integer;
  }
  return parsed.text.size() == id.text.size() ? id : IdView(parsed.text);
}

void check_id(const IdView& id) {
  if (id.text.size() > kMaxIdBytes)
    throw_invalid_argument("the id ", id.format_for_error(), " has ", id.text.size(),
                           " bytes; expected at most ", kMaxIdBytes,
                           ". Shorten it, or use a hash of it");
  if (id.text.find('\0') != std::string_view::npos)
    throw_invalid_argument("the id ", id.format_for_error(), " has a NUL character; remove it");
}

IdView normalize_user_id(const IdView& id) {
  const IdView user = normalize_id(id, true);
  check_argument(!user.key.is_none(), "the user is missing; expected text or an integer");
  check_id(user);
  return user;
}

}  // namespace nextloc
