#include "base/json.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/utf8.h"

namespace nextloc {
namespace {

constexpr int kMaxNestingDepth = 16;  // bounds the parser's stack usage
// Each array element copies this prefix of the array's key, for error messages.
constexpr size_t kMaxInheritedKeyBytes = 32;

}  // namespace

class Json::Parser {
 public:
  Parser(std::string_view text, const char* name)
      : remaining_(text), total_size_(text.size()), name_(name) {}

  Json parse_document() {
    check_argument(is_utf8(remaining_), name_, " is not valid JSON: invalid UTF-8");
    Json root = parse_value(name_, 0);
    check_syntax(remaining_.empty());
    return root;
  }

 private:
  void check_syntax(bool condition) const {
    if (!condition) throw_syntax_error();
  }

  [[noreturn, gnu::noinline]] void throw_syntax_error() const {
    throw_invalid_argument(name_, " is not valid JSON: parse error near byte ",
                           total_size_ - remaining_.size());
  }

  // Returns false, and consumes nothing, unless the input continues with `token`.
  bool consume_token(std::string_view token) {
    if (!remaining_.starts_with(token)) return false;
    remaining_.remove_prefix(token.size());
    return true;
  }

  char consume_char() {
    check_syntax(!remaining_.empty());
    const char character = remaining_.front();
    remaining_.remove_prefix(1);
    return character;
  }

  void skip_whitespace() {
    remaining_.remove_prefix(std::min(remaining_.find_first_not_of(" \n\r\t"), remaining_.size()));
  }

  Json parse_value(const std::string& key, int depth) {
    check_syntax(depth < kMaxNestingDepth);
    Json value;
    value.key_ = key;
    skip_whitespace();
    if (consume_token("{")) {
      value.type_ = kObject;
      parse_sequence("}", [&] { value.children_.push_back(parse_value(parse_key(), depth + 1)); });
    } else if (consume_token("[")) {
      value.type_ = kArray;
      const std::string element_key = key.substr(0, kMaxInheritedKeyBytes);
      parse_sequence("]", [&] { value.children_.push_back(parse_value(element_key, depth + 1)); });
    } else if (remaining_.starts_with('"')) {
      value.type_ = kString;
      value.string_ = parse_string();
    } else if (const bool is_true = consume_token("true"); is_true || consume_token("false")) {
      value.type_ = kBoolean;
      value.number_ = is_true;
    } else if (!consume_token("null")) {
      parse_number(value);
    }
    skip_whitespace();
    return value;
  }

  // Parses comma-separated items, up to and including `closing_bracket`.
  void parse_sequence(std::string_view closing_bracket, auto parse_item) {
    skip_whitespace();
    if (consume_token(closing_bracket)) return;
    do parse_item();
    while (consume_token(","));
    check_syntax(consume_token(closing_bracket));
  }

  std::string parse_key() {
    skip_whitespace();
    std::string key = parse_string();
    skip_whitespace();
    check_syntax(consume_token(":"));
    return key;
  }

  std::string parse_string() {
    constexpr std::string_view kEscapeCodes = "\"\\/bfnrt", kEscapedChars = "\"\\/\b\f\n\r\t";
    check_syntax(consume_token("\""));
    std::string text;
    while (!consume_token("\"")) {
      if (consume_token("\\u")) {
        append_utf8(text, parse_code_point());
      } else if (consume_token("\\")) {
        const size_t index = kEscapeCodes.find(consume_char());
        check_syntax(index < kEscapeCodes.size());
        text += kEscapedChars[index];
      } else {
        text += consume_char();
        check_syntax(static_cast<unsigned char>(text.back()) >= ' ');
      }
    }
    return text;
  }

  // A UTF-16 code unit, as four hexadecimal digits.
  uint32_t parse_code_unit() {
    check_syntax(remaining_.size() >= 4);
    const char* end = remaining_.data() + 4;
    uint32_t code_unit = 0;
    check_syntax(std::from_chars(remaining_.data(), end, code_unit, 16).ptr == end);
    remaining_.remove_prefix(4);
    return code_unit;
  }

  // A code point above 0xFFFF is encoded as a surrogate pair.
  uint32_t parse_code_point() {
    const uint32_t high = parse_code_unit();
    if (high < kHighSurrogateBegin || high >= kSurrogateEnd) return high;
    check_syntax(high < kLowSurrogateBegin && consume_token("\\u"));
    const uint32_t low = parse_code_unit();
    check_syntax(low >= kLowSurrogateBegin && low < kSurrogateEnd);
    return 0x10000 + ((high - kHighSurrogateBegin) << 10 | (low - kLowSurrogateBegin));
  }

  // Appends one or more decimal digits to `value`. Returns the digit count.
  int parse_digits(double& value) {
    int count = 0;
    for (; !remaining_.empty() && remaining_.front() >= '0' && remaining_.front() <= '9'; ++count)
      value = 10 * value + (consume_char() - '0');
    check_syntax(count);
    return count;
  }

  // Integers below 2^53 are exact. strtod is not used because it depends on the locale.
  void parse_number(Json& value) {
    const double sign = consume_token("-") ? -1 : 1;
    double significand = 0, exponent = 0;
    if (!consume_token("0")) parse_digits(significand);
    const int decimal_count = consume_token(".") ? parse_digits(significand) : 0;
    const bool has_exponent = consume_token("e") || consume_token("E");
    const bool is_exponent_negative = has_exponent && !consume_token("+") && consume_token("-");
    if (has_exponent) parse_digits(exponent);
    if (is_exponent_negative) exponent = -exponent;
    value.type_ = decimal_count || has_exponent ? kNumber : kInteger;
    value.number_ = sign * significand / std::pow(10.0, decimal_count - exponent);
  }

  std::string_view remaining_;
  size_t total_size_;
  const char* name_;
};

Json Json::parse(std::string_view text, const char* name) {
  return Parser(text, name).parse_document();
}

void Json::check_type(Type expected) const {
  static constexpr const char* kTypeNames[] = {"null",   "boolean", "integer", "number",
                                               "string", "array",   "object"};
  check_argument(type_ == expected, key_, " has type ", kTypeNames[type_], "; expected ",
                 kTypeNames[expected]);
}

bool Json::get_boolean() const {
  check_type(kBoolean);
  return number_ != 0;
}

int64_t Json::get_integer(int64_t min_value, int64_t max_value) const {
  check_type(kInteger);
  check_argument(number_ >= min_value && number_ <= max_value, key_, " is ", number_,
                 "; expected an integer from ", min_value, " to ", max_value);
  return static_cast<int64_t>(number_);
}

double Json::get_number() const {
  if (type_ != kInteger) check_type(kNumber);
  return number_;
}

const std::string& Json::get_string() const {
  check_type(kString);
  return string_;
}

const std::vector<Json>& Json::get_elements() const {
  check_type(kArray);
  return children_;
}

const std::vector<Json>& Json::get_members() const {
  check_type(kObject);
  return children_;
}

// For a duplicate key the last member is returned, as in Python's json module.
const Json* Json::find(std::string_view key) const {
  const Json* match = nullptr;
  for (const Json& member : get_members())
    if (member.key_ == key) match = &member;
  return match;
}

const Json& Json::operator[](std::string_view key) const {
  const Json* member = find(key);
  check_argument(member, "key \"", key, "\" is missing from ", key_);
  return *member;
}

}  // namespace nextloc
