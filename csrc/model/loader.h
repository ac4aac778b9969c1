// Reads a model file's header and vocabulary. weights.h reads its tensors.
#pragma once

#include <string>

#include "ids/vocabulary.h"
#include "model/weights.h"

namespace nextloc {

// Terminates each id in the "locations" tensor, unless the ids are int64. UTF-8 never contains it.
constexpr char kIdTerminator = '\xFF';

// Returns the header as JSON text. Throws an Error of kind kOldModel for a format 1 file.
std::string load_header(const NpzArchive& archive);

Vocabulary load_vocabulary(const ModelConfig& config, const Weights& weights);

// Throws `cause` again as kBadModel or kOldModel, with `file_name` and a remedy in its message.
// An I/O error is thrown unchanged.
[[noreturn]] void throw_load_error(const std::string& file_name, const Error& cause);

}  // namespace nextloc
