// UTF-8 validation and encoding.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace nextloc {

// High surrogates are [kHighSurrogateBegin, kLowSurrogateBegin); low ones follow, to kSurrogateEnd.
constexpr uint32_t kHighSurrogateBegin = 0xD800;
constexpr uint32_t kLowSurrogateBegin = 0xDC00;
constexpr uint32_t kSurrogateEnd = 0xE000;

// Rejects overlong encodings and surrogates too.
bool is_utf8(std::string_view text);

// `code_point` must be at most 0x10FFFF.
void append_utf8(std::string& text, uint32_t code_point);

}  // namespace nextloc
