#include "base/error.h"

#include <cinttypes>
#include <cstdio>

namespace nextloc {

[[gnu::cold]] void MessagePart::append_to(std::string& message) const {
  char number[32] = "";
  switch (type_) {
    case kCString:
      message += c_string_;
      break;
    case kString:
      message += *string_;
      break;
    case kStringView:
      message += *string_view_;
      break;
    case kSigned:
      std::snprintf(number, sizeof number, "%" PRId64, signed_);
      break;
    case kUnsigned:
      std::snprintf(number, sizeof number, "%" PRIu64, unsigned_);
      break;
    case kFloat:
      std::snprintf(number, sizeof number, "%.7g", real_);
      break;
    case kDouble:
      std::snprintf(number, sizeof number, "%.15g", real_);
      break;
  }
  message += number;
}

[[gnu::noinline]] std::string join_parts(std::initializer_list<MessagePart> parts) {
  std::string message;
  for (const MessagePart& part : parts) part.append_to(message);
  return message;
}

[[gnu::noinline]] void throw_joined(Error::Kind kind, std::initializer_list<MessagePart> parts) {
  throw Error(kind, join_parts(parts));
}

}  // namespace nextloc
