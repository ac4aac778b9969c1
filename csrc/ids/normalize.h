// Parsing and normalization of ids. The file reader, the Python API and the C API share this code.
#pragma once

#include "ids/id.h"

namespace nextloc {

// The placeholders that databases and spreadsheets export for a missing value.
inline constexpr std::string_view kMissingTokens[] = {
    "",     "-",    "NA",  "N/A",  "n/a",     "<NA>",   "NaN",   "nan",   "NULL",
    "null", "None", "\\N", "#N/A", "#DIV/0!", "#NAME?", "#NUM!", "#REF!", "#VALUE!"};

struct ParsedId {
  enum Kind {
    kMissingToken,  // one of kMissingTokens
    kText,          // anything else that has no integral value
    kInteger,       // such as 857, -5 or 0012
    kExactFloat,    // an integer in floating-point notation, such as 3.0 or 1e+05
    kInexactFloat,  // the same, but large enough to have been rounded, such as 1.37E+18
  };
  Kind kind;
  std::string_view text;               // without leading and trailing whitespace
  std::string_view integer_part = {};  // kExactFloat only; empty if the text has an exponent
  int64_t value = 0;                   // kExactFloat only

  bool is_integral() const { return kind != kMissingToken && kind != kText; }
};

ParsedId parse_id(std::string_view text);

// Strips whitespace, and maps kMissingTokens to a missing id. With `normalize_numbers`, it also
// maps an exact float such as 3.0 to the integer, and throws for an inexact one.
IdView normalize_id(const IdView& id, bool normalize_numbers);

// Throws if a normalized id has more than kMaxIdBytes, or a NUL, at which C would truncate it.
void check_id(const IdView& id);

// Normalizes numbers too, and throws if the id is missing or check_id refuses it.
IdView normalize_user_id(const IdView& id);

}  // namespace nextloc
