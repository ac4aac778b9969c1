#include "base/utf8.h"

namespace nextloc {
namespace {

// Element n is the exclusive upper bound of the code points that have n continuation bytes.
constexpr uint32_t kCodePointEnd[] = {0x80, 0x800, 0x10000, 0x110000};

}  // namespace

bool is_utf8(std::string_view text) {
  for (size_t i = 0; i < text.size();) {
    const unsigned char lead_byte = text[i++];
    if (lead_byte < 0x80) continue;
    if (lead_byte < 0xC0 || lead_byte >= 0xF8) return false;
    const int continuation_count = 1 + (lead_byte >= 0xE0) + (lead_byte >= 0xF0);
    uint32_t code_point = lead_byte & 0x3F >> continuation_count;
    for (int n = 0; n < continuation_count; ++n, ++i) {
      if (i == text.size() || (text[i] & 0xC0) != 0x80) return false;
      code_point = code_point << 6 | (text[i] & 0x3F);
    }
    if (code_point < kCodePointEnd[continuation_count - 1]) return false;  // overlong
    if (code_point >= kCodePointEnd[continuation_count]) return false;
    if (code_point >= kHighSurrogateBegin && code_point < kSurrogateEnd) return false;
  }
  return true;
}

void append_utf8(std::string& text, uint32_t code_point) {
  int continuation_count = 0;
  while (code_point >= kCodePointEnd[continuation_count]) ++continuation_count;
  // A lead byte starts with one 1 bit per byte of the sequence. A continuation byte holds 6 bits.
  const uint32_t length_bits = continuation_count ? 0xFF80 >> continuation_count : 0;
  text += static_cast<char>(length_bits | code_point >> 6 * continuation_count);
  while (continuation_count--)
    text += static_cast<char>(0x80 | (code_point >> 6 * continuation_count & 0x3F));
}

}  // namespace nextloc
