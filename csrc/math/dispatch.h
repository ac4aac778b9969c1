// Run-time selection of the kernels by CPU features.
#pragma once

#include <string_view>
#include <vector>

#include "math/kernels.h"

namespace nextloc {

// Ordered fastest first. The portable kernels are always last.
std::vector<const Kernels*> get_supported_kernels();

// An empty `isa` selects the fastest kernels. Throws if this CPU does not support `isa`.
const Kernels& select_kernels(std::string_view isa);

}  // namespace nextloc
