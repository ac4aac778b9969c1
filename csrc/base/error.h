// The runtime's only exception type besides std::bad_alloc, and helpers that format its messages.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

namespace nextloc {

class Error : public std::runtime_error {
 public:
  enum Kind {
    kBadArgument,
    kCannotRead,
    kBadModel,
    kOldModel,
    kNoUser,
    kNoAnswer,
    kCannotWrite,
    kBadSnapshot
  };

  Error(Kind kind, const std::string& message, int system_error = 0)
      : std::runtime_error(message), kind(kind), system_error(system_error) {}

  Kind kind;
  int system_error;  // errno, for kCannotRead and kCannotWrite
};

// A borrowed string or a number. Type erasure keeps the formatting code out of the call sites: each
// of the hundreds of checks compiles to a few stores and one call.
class MessagePart {
 public:
  MessagePart(const char* text) : type_(kCString), c_string_(text) {}
  MessagePart(const std::string& text) : type_(kString), string_(&text) {}
  MessagePart(const std::string_view& text) : type_(kStringView), string_view_(&text) {}
  MessagePart(std::signed_integral auto value) : type_(kSigned), signed_(value) {}
  MessagePart(std::unsigned_integral auto value) : type_(kUnsigned), unsigned_(value) {}
  MessagePart(float value) : type_(kFloat), real_(value) {}
  MessagePart(double value) : type_(kDouble), real_(value) {}

  void append_to(std::string& message) const;

 private:
  enum Type : uint8_t { kCString, kString, kStringView, kSigned, kUnsigned, kFloat, kDouble };

  Type type_;
  union {
    const char* c_string_;
    const std::string* string_;
    const std::string_view* string_view_;
    int64_t signed_;
    uint64_t unsigned_;
    double real_;
  };
};

[[gnu::cold]] std::string join_parts(std::initializer_list<MessagePart> parts);
[[noreturn, gnu::cold]] void throw_joined(Error::Kind kind,
                                          std::initializer_list<MessagePart> parts);

// Concatenates strings and numbers, as in format_message("k is ", k).
[[gnu::always_inline]] inline std::string format_message(const auto&... parts) {
  return join_parts({parts...});
}

[[noreturn, gnu::always_inline]] inline void throw_error(Error::Kind kind, const auto&... parts) {
  throw_joined(kind, {parts...});
}

[[noreturn, gnu::always_inline]] inline void throw_invalid_argument(const auto&... parts) {
  throw_joined(Error::kBadArgument, {parts...});
}

// The parts are evaluated even if `condition` is true. Where one is costly, such as a temporary
// std::string, use `if (...) throw_invalid_argument(...)`.
[[gnu::always_inline]] inline void check_argument(bool condition, const auto&... parts) {
  if (!condition) throw_joined(Error::kBadArgument, {parts...});
}

}  // namespace nextloc
